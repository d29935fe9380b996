"""The forward walk: a chain of stages, and then the head, with only the part in work on the device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.filemap import release
from jaxoff.models.architecture import Architecture
from jaxoff.models.layers import Cache, Flow, matmul, matmul_dtype
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.names import Leaves
from jaxoff.offload.activations import Store
from jaxoff.offload.tiers import Placement, to_device
from jaxoff.offload.weights import WeightStream
from jaxoff.quant.qarray import dense

HEAD_PIECE = 8192  # tokens of the vocabulary


def ready(weights: Leaves) -> Leaves:
    """Kernels unpacked and cast for the matmul, once for many batches. Dense and packed then compile alike."""
    return {name: _for_matmul(leaf) if name.endswith(".kernel") else leaf for name, leaf in weights.items()}


@jax.jit
def _for_matmul(kernel: Any) -> jax.Array:
    return dense(kernel).astype(matmul_dtype())


@partial(jax.jit, static_argnums=0)
def run_stage(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Flow:
    return blueprint.bind(dense(weights))(flow)


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def _run_cached(blueprint: Blueprint, weights: Leaves, flow: Flow, cache: Cache) -> tuple[Flow, Cache]:
    cache = dict(cache)
    return blueprint.bind(dense(weights))(flow, cache), cache


@dataclass(frozen=True)
class Visit:
    """A stage while its weights are on the device."""

    stage: Stage
    weights: Leaves
    table: np.ndarray | None  # the token table, which stays behind: only the rows in use travel

    def __call__(self, flow: Flow) -> Flow:
        return run_stage(self.stage.blueprint, *self._looked_up(flow))

    def cached(self, flow: Flow, cache: Cache) -> tuple[Flow, Cache]:
        return _run_cached(self.stage.blueprint, *self._looked_up(flow), cache)

    def _looked_up(self, flow: Flow) -> tuple[Leaves, Flow]:
        if self.table is None or self.stage.token_table is None:
            return self.weights, flow
        tokens = jax.device_get(flow["tokens"])
        rows, renumbered = (self.table[tokens.ravel()], np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape))
        release(self.table)
        return self.weights | {self.stage.token_table: to_device(rows)}, flow | {"tokens": to_device(renumbered)}


class Chain:
    """Stages with their weights."""

    def __init__(self, stages: Sequence[Stage], leaves: Leaves, placement: Placement) -> None:
        self.stages = stages
        self._groups = list(_grouped(stages, placement.blocks_per_group))
        weights = {stage: stage.weights(leaves) for stage in stages}
        self._tables = {
            stage: weights[stage].pop(stage.token_table)
            for stage in stages
            if stage.token_table and isinstance(weights[stage][stage.token_table], np.ndarray)
        }
        self._stream = WeightStream([[weights[stage] for stage in group] for group in self._groups], placement)

    def groups(self) -> Iterator[list[Visit]]:
        for group, weights in zip(self._groups, self._stream, strict=True):
            yield [Visit(stage, own, self._tables.get(stage)) for stage, own in zip(group, weights, strict=True)]

    def __iter__(self) -> Iterator[Visit]:
        return (visit for group in self.groups() for visit in group)

    def __call__(self, flow: Flow) -> Flow:
        for visit in self:
            flow = jax.block_until_ready(visit(flow))
        return flow

    def forward(self, flows: Store, on_progress: Callable[[int, int], None]) -> Store:
        """Every batch passes a group of stages before the next group comes to the device."""
        on_progress(done := 0, len(self.stages))
        for group in self.groups():
            flows = flows.map(partial(_through_group, group))
            on_progress(done := done + len(group), len(self.stages))
        return flows


def _through_group(group: Sequence[Visit], flow: Flow) -> Flow:
    return reduce(lambda flow, visit: visit(flow), group, flow)


def _grouped(stages: Sequence[Stage], blocks_per_group: int) -> Iterator[Sequence[Stage]]:
    """Runs of consecutive blocks. Each other stage is a group of its own."""
    for is_block, same_kind in groupby(stages, lambda stage: stage.blueprint.is_block):
        run, size = list(same_kind), blocks_per_group if is_block else 1
        yield from (run[start : start + size] for start in range(0, len(run), size))


class Head:
    """The matrix that makes the logits, in pieces of the vocabulary: neither it nor they need fit whole."""

    def __init__(self, architecture: Architecture, leaves: Leaves, placement: Placement) -> None:
        self.starts = range(0, architecture.vocab_size, HEAD_PIECE)
        matrix = leaves[architecture.head]
        pieces = (architecture.head_columns(matrix, start, start + HEAD_PIECE).T for start in self.starts)
        self._stream = WeightStream([[{"rows": piece}] for piece in pieces], placement)

    def pieces(self, hidden: jax.Array) -> Iterator[jax.Array]:
        """The logits, from the first token of the vocabulary on."""
        return (jax.block_until_ready(_logits(hidden, piece["rows"])) for (piece,) in self._stream)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return jnp.concatenate(list(self.pieces(hidden)), axis=-1)


@jax.jit
def _logits(hidden: jax.Array, rows: Any) -> jax.Array:
    return matmul(hidden, rows.T)
