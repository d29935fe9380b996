"""The layer problem of one group of layers, from the passes that are paused before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.fitting.layer_errors import Errors
from jaxoff.fitting.loss import output_distance, relative_distance, without_outliers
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

_HELD_OUT_ROWS = 256
# Rows that are further apart than this, for their size, are not of the same tokens.
_MOST_CHANGE = 1.0


class _Rows(NamedTuple):
    """A run of tokens. The differences are those of full precision from the quantized stream."""

    inputs: jax.Array
    change: jax.Array | None = None  # of the inputs
    drift: jax.Array | None = None  # of what the output is added to


@dataclass(frozen=True)
class Measuring:
    """What all the groups of a job are measured with.

    Attributes:
        directions: by layer, G. Each leaves once it is used.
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
        measuring = self._measuring
        weight = self._weights[name]
        plain = round_to_nearest(weight, kernel.grid)
        errors = {}
        if (rows := self._held_out_rows()) is not None:
            losses = _losses(
                (plain, kernel), weight, rows, self._directions.get(name), measuring.compute
            )
            before, after = np.asarray(losses)
            if not after <= before:
                kernel, after = plain, before
            self.losses[name] = np.array([before, after])
            errors["output_error"] = float(_output_distance(kernel, weight, rows.inputs))
        error = float(relative_distance(kernel, weight))
        if not np.isfinite(error):
            kernel = plain
            error = float(relative_distance(kernel, weight))
        self.errors[name] = {"error": error} | errors
        measuring.kernels.finished[name] = to_numpy(kernel)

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
        """Each batch's part of `_Rows`."""
        lockstep = self._measuring.lockstep
        for pair in pairs:
            lockstep.settle()
            own = lockstep.read(pair.quantized or pair.exact, self._first)
            if own is None or not len(own.inputs):
                continue
            if not follows:
                yield (own.inputs.clone(),)
                continue
            exact = lockstep.read(pair.exact, self._first)
            if exact is None or exact.inputs.shape != own.inputs.shape:
                exact = own
            change = exact.inputs - own.inputs
            if change.norm() > _MOST_CHANGE * exact.inputs.norm():
                exact = own
                change.zero_()
            if not self._has_addend:
                yield own.inputs.clone(), change
            elif own.addend is None or exact.addend is None:
                yield own.inputs.clone(), change, change.new_zeros(len(change), self._first.outputs)
            else:
                yield own.inputs.clone(), change, exact.addend - own.addend
        lockstep.settle()

    def _held_out_rows(self) -> _Rows | None:
        measuring = self._measuring
        follows = self._first.expert is None and measuring.training[0].quantized is not None
        total = sum(measuring.lockstep.count_rows(x.exact, self._first) for x in measuring.held_out)
        step = max(-(-total // _HELD_OUT_ROWS), 1)
        read = self._read(measuring.held_out, follows)
        some = (tuple(each[step // 2 :: step].clone() for each in batch) for batch in read)
        run = next(in_runs(list(some), _HELD_OUT_ROWS), None)
        return None if run is None else _Rows(*(to_jax(each, _HELD_OUT_ROWS) for each in run))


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


@partial(jax.jit, static_argnums=4)
def _losses(
    kernels: tuple[QArray, ...],
    weight: jax.Array,
    rows: _Rows,
    directions: jax.Array | None,
    compute: Compute,
) -> jax.Array:
    """Each kernel's squared misses, weighted by G, over the square of the layer's outputs."""
    is_real = (rows.inputs != 0).any(axis=1)

    def size(outputs: jax.Array) -> jax.Array:
        outputs = without_outliers(outputs, is_real)
        if directions is None:
            return jnp.sum(outputs**2)
        blocks = outputs.reshape(len(outputs), len(directions), -1).swapaxes(0, 1)
        diagonal = jnp.diagonal(directions, axis1=1, axis2=2)[:, None]
        weighted = product(blocks, directions, compute) + OUTPUT_DAMPING * diagonal * blocks
        return jnp.sum(blocks * weighted)

    target = 0 if rows.change is None else _misses(rows, weight, compute)
    errors = (product(rows.inputs, each.dequantize() - weight, compute) for each in kernels)
    sizes = jnp.array([size(each - target) for each in errors])
    return sizes / (size(product(rows.inputs, weight, compute)) + 1e-30)


_output_distance = jax.jit(output_distance)
