"""The layer problem of one group of layers, from the passes that are paused before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.fitting.layer_errors import Errors
from jaxoff.fitting.loss import without_outliers
from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.family import is_worth_sketching
from jaxoff.fitting.problems.moments import (
    Moments,
    Sketch,
    Sums,
    add_moments,
    add_to_sketch,
    zero_moments,
    zero_sketch,
)
from jaxoff.models.parts.sublayer import Terms
from jaxoff.parallel.moves import to_numpy
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.matmul import product
from jaxoff.quant.qarray import QArray, round_to_nearest
from jaxoff.quant.solver import OUTPUT_DAMPING, scarcity_of
from jaxoff.runtime.tiers import to_device
from jaxoff_torch.engine.arrays import in_runs, to_jax, usual_count
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.lockstep import Lockstep, Pair
from jaxoff_torch.engine.weighing import positions_key

_HELD_OUT_ROWS = 256
_CHECKED_EVERY = 7  # rows


class _Rows(NamedTuple):
    """A run of tokens. The differences are those of full precision from the quantized stream."""

    inputs: jax.Array
    change: jax.Array | None = None  # of the inputs
    drift: jax.Array | None = None  # of what the output is added to


@dataclass(frozen=True)
class Measuring:
    """What all the groups of a job are measured with.

    Attributes:
        directions: what `weigh` has found. Each G leaves once it is used.
        run_length: the tokens that are summed at once.
        is_thin: the widest inputs may be sketched.
    """

    lockstep: Lockstep
    training: Sequence[Pair]
    held_out: Sequence[Pair]
    kernels: Kernels
    directions: dict[str, np.ndarray]
    submesh: Submesh
    compute: Compute
    run_length: int
    is_thin: bool


class GroupSource(ProblemSource):
    """A solved layer is kept only if it beats plain rounding on the held-out samples.

    Attributes:
        errors: by layer, for the report.
        losses: by layer, its held-out loss after plain rounding, and as it is kept.
    """

    def __init__(self, measuring: Measuring, group: Sequence[Layer]) -> None:
        self._measuring = measuring
        self._layers = {layer.name: layer for layer in group}
        self._first = first = group[0]
        self._has_addend = len(group) == 1 and first.role in measuring.lockstep.survey.addends
        # The smaller of the two forms of the cross moments serves, unless the drift needs this one.
        self._writes = self._has_addend or (len(group) == 1 and first.inputs > first.outputs)
        self._weights = {layer.name: measuring.kernels.exact(layer) for layer in group}
        found = {name: measuring.directions.pop(name, None) for name in self._layers}
        self._directions = {name: to_device(g) for name, g in found.items() if g is not None}
        self.errors = Errors()
        self.losses: dict[str, np.ndarray] = {}

    @property
    def dtype(self) -> DTypeLike:
        return self._measuring.compute.dtype

    def problems(self) -> Iterator[LayerProblem]:
        measuring = self._measuring
        first = self._first
        lanes = (pair.quantized or pair.exact for pair in measuring.training)
        most = sum(measuring.lockstep.count_rows(lane, first) for lane in lanes)
        # The two streams route other tokens to an expert, so its rows have no partners.
        follows = first.expert is None and measuring.training[0].quantized is not None
        size = min(usual_count(most), measuring.run_length)
        weight = self._weights[first.name].astype(self.dtype) if self._writes and follows else None
        sums = self._zeros(most, follows)
        tokens = 0
        for run in in_runs(self._read(measuring.training, follows), size):
            tokens += len(run[0])
            rows = _Rows(*(to_jax(each, size) for each in run))
            sums = jax.block_until_ready(_add(sums, rows, len(run[0]), weight, measuring.compute))
        del weight
        if not tokens:
            return
        width = min(first.inputs, max(layer.outputs for layer in self._layers.values()))
        scarcity = to_device(np.float32(scarcity_of(tokens, width)))
        directions = {name: g[0] if len(g) == 1 else g for name, g in self._directions.items()}
        yield LayerProblem(self._weights, sums, scarcity, self._writes, directions)

    def accept(self, name: str, kernel: QArray) -> None:
        compute = self._measuring.compute
        weight = self._weights[name]
        rows = self._held_out_rows
        inputs = to_device(np.zeros((_HELD_OUT_ROWS, len(weight)), np.float32))
        if rows is not None:
            inputs = rows.inputs
        plain = round_to_nearest(weight, kernel.grid)
        before, after = (_changes(each, weight, inputs, compute) for each in (plain, kernel))
        is_better = np.isfinite(after.of_weight)
        if rows is not None:
            misses = jnp.zeros_like(after.outputs)
            if rows.change is not None:
                misses = _misses(rows, weight, compute)
            loss = partial(_loss, self._directions.get(name), compute)
            whole = float(loss(after.outputs, jnp.zeros_like(after.outputs))) + 1e-30
            losses = np.array([loss(each.of_outputs, misses) for each in (before, after)]) / whole
            is_better = losses[1] <= losses[0]
            self.losses[name] = losses if is_better else losses[[0, 0]]
        kept, changes = (kernel, after) if is_better else (plain, before)
        self.errors[name] = {"error": float(changes.of_weight)}
        if rows is not None:
            self.errors[name]["output_error"] = float(changes.output_error)
        self._measuring.kernels.finished[name] = to_numpy(kept)

    def _zeros(self, tokens: int, follows: bool) -> Sums:
        first = self._first
        submesh = self._measuring.submesh
        may_sketch = self._measuring.is_thin and len(self._layers) == 1
        if may_sketch and is_worth_sketching(first.inputs, first.outputs, tokens):
            return zero_sketch(submesh, first.inputs, first.outputs if follows else 0)
        if follows:
            return zero_moments(submesh, (first.inputs, first.outputs), self._writes)
        return Moments(submesh.partial_sums((first.inputs, first.inputs)))

    def _read(self, pairs: Sequence[Pair], follows: bool) -> Iterator[tuple[torch.Tensor, ...]]:
        """Each batch's part of `_Rows`, with the roots of its positions' weights multiplied in."""
        measuring = self._measuring
        for pair in pairs:
            measuring.lockstep.settle()
            if not (parts := self._read_pair(pair, follows)):
                continue
            samples = len(pair.batch.tensors[0])
            length, rest = divmod(len(parts[0]), samples)
            keys = [positions_key(layer, length) for layer in self._layers.values()]
            if not rest and all(key in measuring.directions for key in keys):
                weights = np.mean([measuring.directions[key] for key in keys], axis=0)
                roots = parts[0].new_tensor(np.tile(np.sqrt(weights), samples))[:, None]
                parts = tuple(each * roots for each in parts)
            yield parts
        measuring.lockstep.settle()

    def _read_pair(self, pair: Pair, follows: bool) -> tuple[torch.Tensor, ...]:
        read = partial(self._measuring.lockstep.read, layer=self._first)
        own = read(pair.quantized or pair.exact)
        if own is None or not len(own.inputs):
            return ()
        if not follows:
            return (own.inputs,)
        exact = read(pair.exact)
        if exact is None or not _are_same_tokens(exact.inputs, own.inputs):
            exact = own
        change = exact.inputs - own.inputs
        if not self._has_addend:
            return own.inputs, change
        if own.addend is None or exact.addend is None:
            return own.inputs, change, change.new_zeros(len(change), self._first.outputs)
        return own.inputs, change, exact.addend - own.addend

    @cached_property
    def _held_out_rows(self) -> _Rows | None:
        measuring = self._measuring
        follows = self._first.expert is None and measuring.training[0].quantized is not None
        total = sum(measuring.lockstep.count_rows(x.exact, self._first) for x in measuring.held_out)
        step = max(-(-total // _HELD_OUT_ROWS), 1)
        read = self._read(measuring.held_out, follows)
        some = (tuple(each[step // 2 :: step].clone() for each in batch) for batch in read)
        run = next(in_runs(list(some), _HELD_OUT_ROWS), None)
        return None if run is None else _Rows(*(to_jax(each, _HELD_OUT_ROWS) for each in run))


def _are_same_tokens(exact: torch.Tensor, own: torch.Tensor) -> bool:
    """A model may choose or order its tokens by their values, and so otherwise in each stream."""
    if exact.shape != own.shape:
        return False
    some = slice(None, None, _CHECKED_EVERY)
    return bool((exact[some] - own[some]).norm() <= exact[some].norm())


@partial(jax.jit, static_argnums=2)
def _misses(rows: _Rows, weight: jax.Array, compute: Compute) -> jax.Array:
    """What the outputs of the unquantized layer lack of those at full precision."""
    assert rows.change is not None
    misses = product(rows.change, weight, compute)
    return misses if rows.drift is None else misses + rows.drift


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _add(sums: Sums, rows: _Rows, count: int, writer: jax.Array | None, compute: Compute) -> Sums:
    """`writer` is the weight, if the sums are of what its outputs miss."""
    is_real = jnp.arange(len(rows.inputs)) < count
    target = rows.inputs  # without a second stream the sums have no use for one
    if rows.change is not None:
        target = rows.change if writer is None else _misses(rows, writer, compute)
        target = without_outliers(target, is_real)
    terms = Terms(rows.inputs[None], target[None], is_real[None])
    if isinstance(sums, Sketch):
        return add_to_sketch(sums, terms, compute)
    return add_moments(sums, terms, compute)


class _Changes(NamedTuple):
    """What a kernel does to a layer. The two errors are relative."""

    of_weight: jax.Array
    output_error: jax.Array
    of_outputs: jax.Array
    outputs: jax.Array  # of the unquantized layer


@partial(jax.jit, static_argnums=3)
def _changes(kernel: QArray, weight: jax.Array, inputs: jax.Array, compute: Compute) -> _Changes:
    def share(part: jax.Array, whole: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(part**2) / (jnp.sum(whole**2) + 1e-30))

    difference = jax.lax.optimization_barrier(kernel.dequantize() - weight)
    change, outputs = (product(inputs, each, compute) for each in (difference, weight))
    return _Changes(share(difference, weight), share(change, outputs), change, outputs)


@partial(jax.jit, static_argnums=1)
def _loss(
    directions: jax.Array | None, compute: Compute, outputs: jax.Array, target: jax.Array
) -> jax.Array:
    """The squares of their difference, weighted by G."""
    is_real = outputs.any(axis=1)
    errors = without_outliers(outputs - target, is_real)
    if directions is None:
        return jnp.sum(errors**2)
    blocks = errors.reshape(len(errors), len(directions), -1).swapaxes(0, 1)
    diagonal = jnp.diagonal(directions, axis1=1, axis2=2)[:, None]
    weighted = product(blocks, directions, compute) + OUTPUT_DAMPING * diagonal * blocks
    return jnp.sum(blocks * weighted)
