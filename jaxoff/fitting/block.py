"""Fitting a block from its visits: one, or if it has routed experts, one for each sublayer and each
bank of them.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxoff.algorithms.unshrinking import overlaps, unshrink
from jaxoff.core.config import Loss
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted
from jaxoff.fitting.bank import ExpertsFit, round_bank
from jaxoff.fitting.layer_errors import Errors
from jaxoff.fitting.loss import token_weights
from jaxoff.fitting.method import Method
from jaxoff.fitting.stage import BlockFit, Losses, Streams, advance, held_out_loss
from jaxoff.models.names import Leaves, kernel_of, layer_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Stage
from jaxoff.parallel.moves import to_numpy
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, is_quantized, round_to_nearest
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.walk import Visit


@dataclass
class PiecewiseFit:
    """The streams advance past the block."""

    grids: Mapping[str, Grid]  # by layer
    method: Method
    scarcity: jax.Array
    sensitivity: jax.Array | None
    train: Streams
    held_out: Streams
    _finished: Leaves = field(default_factory=dict)  # on the host
    _errors: Errors = field(default_factory=dict)
    # held-out losses, before and after.
    _trainings: list[tuple[float, float]] = field(default_factory=list)

    def fit(self, visits: Iterable[Visit]) -> tuple[Leaves, BlockFitted]:
        started = time.perf_counter()
        plain = self.held_out.quantized
        experts = None
        routing = None
        losses = Losses()
        for visit in visits:
            blueprint = visit.blueprint
            grids = self._grids_of(visit)
            if blueprint.part is None:
                losses = self._fit_layers(visit, grids)[1]
            elif blueprint.bank and blueprint.experts:
                experts = experts or ExpertsFit(
                    blueprint, self.method, self.sensitivity, self.train, self.held_out
                )
                plain = self._fit_bank(visit, grids, experts, plain)
                routing = routing or experts.routing()
                if len(experts.kept) == blueprint.experts.count:
                    self._trainings.append((math.fsum(experts.untrained), math.fsum(experts.kept)))
            else:
                experts = None  # it holds the streams of before
                plain = self._fit_sublayer(visit, grids, plain)
        if blueprint.part is not None and len(plain):
            kind = self.method.training.loss
            outputs = (plain, self.held_out.quantized)
            before, after = (
                held_out_loss(
                    kind, blueprint.compute, self.sensitivity, each, self.held_out.reference
                )
                for each in outputs
            )
            losses = Losses(plain=before, kept=after)
        if losses.kept is not None and not math.isfinite(losses.kept):
            raise JaxoffError(
                f"The activations of {visit.stage.name} are not finite, so the model itself is "
                "broken."
            )
        layers = ((_layer_of(name), error) for name, error in self._errors.items())
        figures = {layer: {"bits": self.grids[layer].bits} | error for layer, error in layers}
        gain = max(
            (1 - after / before for before, after in self._trainings if before), default=None
        )
        return self._finished, BlockFitted(
            visit.stage.name,
            losses.plain,
            losses.kept,
            time.perf_counter() - started,
            figures,
            routing,
            gain,
        )

    def _grids_of(self, visit: Visit) -> dict[str, Grid]:
        """By kernel. All the experts of a stack have one."""
        names = visit.stage.own | {name: each[0] for name, each in visit.stage.stacks.items()}
        return {
            name: self.grids[layer]
            for name, full in names.items()
            if (layer := _layer_of(full)) in self.grids
        }

    def _fit_layers(self, visit: Visit, grids: Mapping[str, Grid]) -> tuple[Leaves, Losses]:
        best, losses = BlockFit(visit, grids, self.method, self.scarcity, self.sensitivity).fit(
            self.train, self.held_out
        )
        self._keep(visit, best.weights)
        self._trainings += [(losses.untrained, best.loss)] if losses.untrained else []
        self._errors |= {
            visit.stage.own[name]: best.errors[name]
            for name in visit.blueprint.kernels
            if name in grids
        }
        return best.weights, losses

    def _fit_sublayer(self, visit: Visit, grids: Mapping[str, Grid], plain: Store) -> Store:
        """Returns `plain`, the held-out stream through the plainly rounded block, one step on."""
        rounded = visit.weights | {
            name: round_to_nearest(visit.weights[name], grid) for name, grid in grids.items()
        }
        plain = advance(visit.blueprint, rounded, plain)
        del rounded
        if grids:
            before = replace(self.train), replace(self.held_out)
            self._unshrink(visit, self._fit_layers(visit, grids)[0], *before)
        else:
            self._keep(visit, visit.weights)
            advance_streams(visit, visit.weights, self.train, self.held_out)
        return plain

    def _unshrink(self, visit: Visit, packed: Leaves, train: Streams, held_out: Streams) -> None:
        """`train` and `held_out` are the streams before the sublayer, which then pass it again."""
        blueprint = visit.blueprint
        writer = visit.blueprint.sublayers[0].linear_writer
        if (
            self.method.name == "rtn"
            or not writer
            or not is_quantized(packed.get(name := kernel_of(writer)))
        ):
            return
        streams = (
            held_out.reference,
            self.held_out.reference,
            held_out.quantized,
            self.held_out.quantized,
        )
        sums = fold(
            partial(_add_overlaps, self.method.training.loss),
            visit.submesh.whole(np.zeros(2, np.float32)),
            *streams,
        )
        packed = packed | {name: unshrink(packed[name], sums)}
        self._keep(visit, packed)
        for after, before in ((self.train, train), (self.held_out, held_out)):
            after.quantized = before.quantized  # the outputs of before leave first
            after.quantized = advance(blueprint, packed, before.quantized)

    def _fit_bank(
        self, visit: Visit, grids: Mapping[str, Grid], experts: ExpertsFit, plain: Store
    ) -> Store:
        weights = visit.weights
        rounded = round_bank(grids, visit.weights)
        plain = advance(visit.blueprint, weights | rounded, plain)
        packed = experts.fit(weights, grids, rounded)
        del rounded
        self._keep(visit, weights | packed)
        errors = experts.layer_errors(weights, packed) if grids else {}
        for name in grids:
            self._errors |= {
                full: jax.tree.map(float, own)
                for full, own in visit.stage.unstack(name, errors[name])
            }
        advance_streams(visit, weights | packed, self.train, self.held_out)
        return plain

    def _keep(self, visit: Visit, weights: Mapping[str, Any]) -> None:
        stage = visit.stage
        for name, full in stage.own.items():
            self._finished[full] = visit.submesh.in_model_order(
                stage.blueprint, name, to_numpy(weights[name])
            )
        for name in stage.stacks:
            self._finished |= stage.unstack(name, to_numpy(weights[name]))
        for names in _read_together(stage):
            kernels = [self._finished[name] for name in names if is_quantized(self._finished[name])]
            if len(kernels) == len(names) > 1 and len({kernel.grid for kernel in kernels}) == 1:
                fused = kernels[0].grid.fuse([kernel.parts for kernel in kernels])
                self._finished |= zip(names, map(QArray.with_parts, kernels, fused), strict=True)


def _read_together(stage: Stage) -> list[tuple[str, ...]]:
    """The kernels that runtimes join into one."""
    blueprint = stage.blueprint
    if blueprint.bank:
        return list(zip(*(stage.stacks[name] for name in blueprint.kernels[:-1]), strict=True))
    posed = (
        layers
        for sublayer in blueprint.sublayers
        for each in sublayer.problems
        for layers in each.layers
    )
    return [tuple(stage.own[kernel_of(layer)] for layer in layers) for layers in posed]


def advance_streams(visit: Visit, packed: Leaves, *all_streams: Streams) -> None:
    for streams in all_streams:
        streams.reference = advance(visit.blueprint, visit.weights, streams.reference)
        streams.quantized = advance(visit.blueprint, packed, streams.quantized)


@partial(jax.jit, static_argnums=0)
def _add_overlaps(loss: Loss, sums: jax.Array, *flows: Flow) -> jax.Array:
    exact_before, exact_after, before, after = (flow["hidden"] for flow in flows)
    return sums + overlaps(
        exact_after - exact_before,
        exact_before - before,
        after - before,
        token_weights(flows[1], loss),
    )


def _layer_of(leaf: str) -> str:
    return layer_of(leaf)
