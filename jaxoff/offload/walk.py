"""The forward walk: a chain of stages, and then the head, with only the part in work on the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
from jaxoff.offload.tiers import to_device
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

    def __init__(self, stages: Sequence[Stage], leaves: Leaves) -> None:
        self.stages = stages
        items = [stage.weights(leaves) for stage in stages]
        self._tables = [
            item.pop(stage.token_table)
            if stage.token_table and isinstance(item[stage.token_table], np.ndarray)
            else None
            for stage, item in zip(stages, items, strict=True)
        ]
        self._stream = WeightStream(items)

    def __iter__(self) -> Iterator[Visit]:
        return (Visit(*parts) for parts in zip(self.stages, self._stream, self._tables, strict=True))

    def __call__(self, flow: Flow) -> Flow:
        for visit in self:
            flow = jax.block_until_ready(visit(flow))
        return flow

    def forward(self, flows: Store) -> Iterator[Store]:
        """The flows after each stage. Every batch passes a stage before the next one comes to the device."""
        for visit in self:
            flows = flows.map(replace(visit, weights=ready(visit.weights)))
            yield flows


class Head:
    """The matrix that makes the logits, in pieces of the vocabulary: neither it nor they need fit whole."""

    def __init__(self, architecture: Architecture, leaves: Leaves) -> None:
        self.starts = range(0, architecture.vocab_size, HEAD_PIECE)
        matrix = leaves[architecture.head]
        self._stream = WeightStream(
            [{"rows": architecture.head_columns(matrix, start, start + HEAD_PIECE).T} for start in self.starts]
        )

    def pieces(self, hidden: jax.Array) -> Iterator[jax.Array]:
        """The logits, from the first token of the vocabulary on."""
        return (jax.block_until_ready(_logits(hidden, piece["rows"])) for piece in self._stream)

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return jnp.concatenate(list(self.pieces(hidden)), axis=-1)


@jax.jit
def _logits(hidden: jax.Array, rows: Any) -> jax.Array:
    return matmul(hidden, rows.T)
