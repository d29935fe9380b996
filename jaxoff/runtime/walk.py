"""The forward walk: a chain of stages, and then the head, with only the part in
work on the device.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.compute import Compute
from jaxoff.core.events import Listener, Progress, ignore
from jaxoff.core.filemap import check_unchanged, release
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, checked_leaves
from jaxoff.models.parts.layers import Cache, Flow, soft_cap
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import FIRST_EXPERT, Blueprint, Stage
from jaxoff.parallel import hosts
from jaxoff.parallel.experts import across_experts, in_turns
from jaxoff.parallel.moves import fetch_whole, ordered_collectives
from jaxoff.parallel.pipeline import dispatch_ahead, submeshes_by_stage
from jaxoff.parallel.submesh import DEVICE, Submesh, submeshes_of
from jaxoff.parallel.table import constrain_batch, constrain_weights, traced_mesh
from jaxoff.quant.grids.base import Parts
from jaxoff.quant.matmul import Weight, matmul, values_of, with_values
from jaxoff.quant.qarray import QArray, is_quantized
from jaxoff.runtime.store import Store
from jaxoff.runtime.stream import WeightSet, WeightStream
from jaxoff.runtime.tiers import Placement

HEAD_PIECE = 8192  # tokens of the vocabulary


def unpack_kernels(blueprint: Blueprint, weights: Leaves) -> Leaves:
    """Kernels unpacked and cast for the matmul, once for many batches.

    Dense and packed then compile alike.
    """
    dtype = blueprint.compute.dtype
    return weights | {
        name: unpack(weights[name], dtype) for name in blueprint.kernels if name in weights
    }


@partial(jax.jit, static_argnums=1)
def unpack(kernel: Weight, dtype: Any) -> Weight:
    return with_values(kernel, values_of(kernel).astype(dtype))


def bind_sharded(blueprint: Blueprint, weights: Leaves) -> Any:
    """Under `jit`: the module around its weights."""
    weights = constrain_weights(blueprint.axes, weights)
    mesh = traced_mesh(weights) if blueprint.bank else None
    return (
        blueprint.bind(weights)
        if mesh is None or mesh.size == 1
        else partial(_run_shared_bank, blueprint, weights)
    )


def _run_shared_bank(
    blueprint: Blueprint, weights: Leaves, flow: Flow, cache: Cache | None = None
) -> Flow:
    def added_by(own: Leaves, first: jax.Array, flow: Flow) -> jax.Array:
        return blueprint.bind(own | {FIRST_EXPERT: first})(
            flow | {"hidden": jnp.zeros_like(flow["hidden"])}
        )["hidden"][None]

    stacked = {name: weights[name] for name in blueprint.stacked}
    return flow | {
        "hidden": flow["hidden"]
        + across_experts(added_by, stacked, weights[FIRST_EXPERT], flow).sum(axis=0)
    }


@partial(jax.jit, static_argnums=0)
def run_stage(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Flow:
    return constrain_batch(bind_sharded(blueprint, weights)(flow))


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def run_cached(
    blueprint: Blueprint, weights: Leaves, flow: Flow, cache: Cache
) -> tuple[Flow, Cache]:
    cache = dict(cache)
    return constrain_batch(bind_sharded(blueprint, weights)(flow, cache)), cache


@dataclass(frozen=True)
class Visit:
    """A stage while its weights are on the device."""

    stage: Stage
    blueprint: Blueprint  # the stage's, as it runs here
    submesh: Submesh
    weights: Leaves
    # The token table, which stays behind: only the rows in use travel.
    table: np.ndarray | QArray | None

    def __call__(self, flow: Flow) -> Flow:
        return run_stage(self.blueprint, *self.prepare_inputs(flow))

    def run_with_cache(self, flow: Flow, cache: Cache) -> tuple[Flow, Cache]:
        return run_cached(self.blueprint, *self.prepare_inputs(flow), cache)

    def experts_in_turns(self, weights: Leaves) -> Iterator[tuple[np.ndarray, Leaves]]:
        """Of a bank with these weights, one expert for each device at a time."""
        stacks = {name: weights[name] for name in self.blueprint.stacked}
        return in_turns(stacks, self.stage.first_expert, self.submesh.sizes)

    def prepare_inputs(self, flow: Flow) -> tuple[Leaves, Flow]:
        """The weights and the flow, which may come from an earlier pipeline stage, as the module
        takes them.
        """
        flow = self.submesh.batch(flow)
        if self.table is None or self.stage.token_table is None:
            return self.weights, flow
        tokens = fetch_whole(flow["tokens"])
        check_unchanged(self.table)
        rows = (
            self.table.columns(tokens.ravel()).T
            if isinstance(self.table, QArray)
            else self.table[tokens.ravel()]
        )
        renumbered = np.arange(tokens.size, dtype=np.int32).reshape(tokens.shape)
        release(self.table)
        weights = self.weights | {self.stage.token_table: self.submesh.whole(rows)}
        return weights, flow | {
            "tokens": self.submesh.batch(renumbered),
            "token_ids": flow["tokens"],
        }


class Chain:
    """Groups of stages with their weights.

    A pipeline whose weights all stay on their devices is one group, so that its stages work at the
    same time.
    """

    def __init__(
        self,
        params: Params,
        placement: Placement,
        compute: Compute,
        groups: Sequence[Sequence[Stage]],
        keeps_tables: bool = False,
    ) -> None:
        """`keeps_tables`: token tables stay on the host whatever the placement, so their gradients
        come by rows.
        """
        leaves = checked_leaves(params)
        parallel = placement.parallel
        hosts.check_same_arrays(leaves, "model")
        groups = [
            each for group in groups for each in _in_banks(group, placement.experts_per_group)
        ]
        self.stages = [stage for group in groups for stage in group]
        resident = placement.weights == "device" and parallel.devices > 1
        self.overlap = parallel.pipeline if resident else 1  # batches that are under way at once
        self._groups = [self.stages] if self.overlap > 1 else groups
        self._submeshes = submeshes_by_stage(params.chain, parallel)
        self._blueprints = {
            stage: replace(
                stage.blueprint,
                compute=compute,
                interleaved=self._submeshes[stage.name].interleaving(stage.blueprint),
            )
            for stage in self.stages
        }
        # By kernel: they take the place of its own, while it is tuned.
        self.scales: Mapping[str, Parts] = {}
        weights = {stage: stage.weights(leaves) for stage in self.stages}
        # The adapters' A and B stay out of the stream, so that a training can replace them between
        # walks.
        self.factors = {
            full: weights[stage].pop(name)
            for stage in self.stages
            for name, full in stage.factors.items()
        }
        self._tables = {
            stage: fetch_whole(weights[stage].pop(stage.token_table))
            for stage in self.stages
            if stage.token_table
            and (keeps_tables or _stays_behind(weights[stage][stage.token_table], resident))
        }
        place = {
            stage: partial(self._submeshes[stage.name].weights, stage.blueprint)
            for stage in self.stages
        }
        sets = [
            [WeightSet(weights[stage], place[stage]) for stage in group] for group in self._groups
        ]
        self._stream = WeightStream(sets, placement)
        self.close = self._stream.close

    def groups(self, backwards: bool = False) -> Iterator[list[Visit]]:
        stages = reversed(self._groups) if backwards else self._groups
        for group, weights in zip(stages, self._stream.visits(backwards), strict=True):
            yield [self._visit(stage, own) for stage, own in zip(group, weights, strict=True)]

    def _visit(self, stage: Stage, weights: Leaves) -> Visit:
        submesh = self._submeshes[stage.name]
        tuned: Leaves = {
            name: self.scales[source] for name, source in stage.own.items() if source in self.scales
        }
        tuned |= {
            name: tuple(map(self.scales.get, each))
            for name, each in stage.stacks.items()
            if each[0] in self.scales
        }
        for name, scales in submesh.weights(stage.blueprint, tuned).items():
            weights[name] = weights[name].with_parts(scales)
        weights |= submesh.weights(
            stage.blueprint, {name: self.factors[full] for name, full in stage.factors.items()}
        )
        return Visit(stage, self._blueprints[stage], submesh, weights, self._tables.get(stage))

    def __iter__(self) -> Iterator[Visit]:
        return (visit for group in self.groups() for visit in group)

    def __call__(self, *flows: Flow) -> list[Flow]:
        """For a few batches that stay on the device."""
        for group in self.groups():
            flows = jax.block_until_ready(tuple(through_group(group, flow) for flow in flows))
        return list(flows)

    def forward(self, flows: Store, task: str = "", notify: Listener = ignore) -> Store:
        """Every batch passes a group of stages before the next group comes to the device."""
        done = 0
        total = len(self.stages) * len(flows)
        notify(Progress(task, done, total))
        for group in self.groups():
            outputs = flows.empty_like()
            for _ in outputs.keeping(
                dispatch_ahead(map(partial(through_group, group), flows), self.overlap)
            ):
                notify(Progress(task, done := done + len(group), total))
            flows = outputs
        return flows


def _in_banks(group: Sequence[Stage], size: int) -> list[Sequence[Stage]]:
    """Blocks with routed experts are cut.

    Their pieces move together only if one bank holds all the experts.
    """
    pieces = [piece for stage in group for piece in stage.in_banks(size)]
    return (
        [[piece] for piece in pieces] if any(piece.first_expert for piece in pieces) else [pieces]
    )


def _stays_behind(table: Any, resident: bool) -> bool:
    """On the device a quantized table would be unpacked whole for every batch."""
    return is_quantized(table) or (isinstance(table, np.ndarray) and not resident)


def through_group(group: Sequence[Visit], flow: Flow) -> Flow:
    return reduce(lambda flow, visit: visit(flow), group, flow)


def groups_of(stages: Sequence[Stage], blocks_per_group: int) -> list[Sequence[Stage]]:
    """Runs of consecutive blocks. Each other stage is a group of its own."""
    groups: list[Sequence[Stage]] = []
    for is_block, same_kind in groupby(stages, lambda stage: stage.blueprint.is_block):
        run = list(same_kind)
        size = blocks_per_group if is_block else 1
        groups += (run[start : start + size] for start in range(0, len(run), size))
    return groups


class Head:
    """The matrix that makes the logits, in pieces of the vocabulary: neither it nor they need fit
    whole.
    """

    def __init__(self, params: Params, placement: Placement, compute: Compute) -> None:
        architecture = params.architecture
        self.compute = compute
        self.cap = params.architecture.head.logit_cap
        self.starts = range(0, architecture.vocab_size, HEAD_PIECE)
        self.submesh = submeshes_of(placement.parallel)[-1]
        matrix = checked_leaves(params)[architecture.head.name]
        pieces = (
            architecture.head.columns(matrix, start, start + HEAD_PIECE).T for start in self.starts
        )
        place = partial(_by_vocabulary, self.submesh)
        # A slice of a sharded matrix comes out replicated, so each is split again before the next
        # is made.
        sharded = not self.submesh.alone and isinstance(jax.tree.leaves(matrix)[0], jax.Array)
        sets = (place({"rows": piece}) if sharded else {"rows": piece} for piece in pieces)
        with ordered_collectives():
            self._stream = WeightStream([[WeightSet(leaves, place)] for leaves in sets], placement)
        self.close = self._stream.close

    def rows(self) -> Iterator[Weight]:
        """Each piece on the device, [tokens, width]."""
        return (piece["rows"] for (piece,) in self._stream.visits())

    def pieces(self, hidden: jax.Array) -> Iterator[jax.Array]:
        """The logits, from the first token of the vocabulary on."""
        return (
            jax.block_until_ready(logits_of(hidden, rows, self.compute, self.cap))
            for rows in self.rows()
        )

    def __call__(self, hidden: jax.Array) -> jax.Array:
        return jnp.concatenate(list(self.pieces(hidden)), axis=-1)


def _by_vocabulary(submesh: Submesh, piece: Leaves, kind: str = DEVICE) -> Leaves:
    return {
        "rows": submesh.weight(
            [Axis("vocabulary", piece["rows"].shape[0]), None], piece["rows"], kind
        )
    }


@partial(jax.jit, static_argnums=(2, 3))
def logits_of(hidden: jax.Array, rows: Any, compute: Compute, cap: float | None) -> jax.Array:
    return soft_cap(matmul(hidden, rows.T, compute), cap)
