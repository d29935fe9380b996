"""Fitting one block, and its entry for the journal.

A block is one stage. One with routed experts is cut into a stage for each sublayer and each bank.
"""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxoff.core.config import Loss
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import BlockFitted
from jaxoff.fitting.bank import ExpertsFit
from jaxoff.fitting.layer_errors import Errors
from jaxoff.fitting.loss import token_weights
from jaxoff.fitting.stage import FittedStage, Fitting, Losses, StageFit, round_kernels
from jaxoff.fitting.streams import Streams, advance
from jaxoff.fitting.unshrinking import overlaps, unshrink
from jaxoff.models.names import Leaves, kernel_of, layer_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Stage
from jaxoff.parallel.moves import to_numpy
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime.store import fold
from jaxoff.runtime.walk import Visit


class BlockFit:
    """For one block. `grids` go by the layer's name in the model."""

    def __init__(self, fitting: Fitting, grids: Mapping[str, Grid]) -> None:
        self._fitting = fitting
        self._grids = grids
        self._finished = Leaves()  # on the host
        self._errors = Errors()
        self._gains: list[float] = []  # of each training, as a share of its held-out loss
        # Of a block that is cut: the held-out samples through its plainly rounded stages.
        self._plain = fitting.held_out.quantized
        self._experts: ExpertsFit | None = None
        self._routing: dict[str, Any] | None = None

    def fit(self, visits: Iterable[Visit]) -> tuple[Leaves, BlockFitted]:
        """The block's leaves and figures. The streams move on past it."""
        started = time.perf_counter()
        losses = Losses()
        for visit in visits:
            if visit.blueprint.part is None:
                losses = self._fit_layers(visit).losses
            elif visit.blueprint.bank:
                self._fit_bank(visit)
            else:
                self._fit_sublayer(visit)
        if visit.blueprint.part is not None and len(self._plain):
            loss_of = partial(self._fitting.held_out_loss, visit.blueprint)
            losses = Losses(loss_of(self._plain), kept=loss_of(self._fitting.held_out.quantized))
        if losses.kept is not None and not math.isfinite(losses.kept):
            raise JaxoffError(
                f"The activations of {visit.stage.name} are not finite, so the model itself is "
                "broken."
            )
        layers = {}
        for name, errors in self._errors.items():
            layers[layer_of(name)] = {"bits": self._grids[layer_of(name)].bits} | errors
        return self._finished, BlockFitted(
            name=visit.stage.name,
            loss_before=losses.plain,
            loss_after=losses.kept,
            seconds=time.perf_counter() - started,
            layers=layers,
            routing=self._routing,
            training_gain=max(self._gains, default=None),
        )

    def _grids_of(self, visit: Visit) -> dict[str, Grid]:
        """By the kernel's name within the stage. All the experts of a stack have one grid."""
        stage = visit.stage
        names = stage.own | {name: experts[0] for name, experts in stage.stacks.items()}
        layers = {name: layer_of(full) for name, full in names.items()}
        return {name: self._grids[layer] for name, layer in layers.items() if layer in self._grids}

    def _fit_layers(self, visit: Visit) -> FittedStage:
        fitted = StageFit(self._fitting, visit, self._grids_of(visit)).fit()
        self._keep(visit, fitted.weights)
        self._note_training(fitted.losses.untrained, fitted.losses.kept)
        for name in visit.blueprint.kernels:
            if name in fitted.errors:
                self._errors[visit.stage.own[name]] = fitted.errors[name]
        return fitted

    def _fit_sublayer(self, visit: Visit) -> None:
        grids = self._grids_of(visit)
        self._plain = advance(visit.blueprint, round_kernels(visit.weights, grids), self._plain)
        if not grids:
            self._keep(visit, visit.weights)
            self._pass_stage(visit, visit.weights)
            return
        train = replace(self._fitting.train)
        held_out = replace(self._fitting.held_out)
        packed = self._fit_layers(visit).weights
        if not self._fitting.method.only_rounds:
            self._unshrink(visit, packed, train, held_out)

    def _unshrink(self, visit: Visit, packed: Leaves, train: Streams, held_out: Streams) -> None:
        """`train` and `held_out` are the streams before the sublayer, which then pass it again."""
        fitting = self._fitting
        writer = visit.blueprint.sublayers[0].linear_writer
        if writer is None or not is_quantized(packed.get(kernel_of(writer))):
            return
        sums = fold(
            partial(_add_overlaps, fitting.method.loss),
            visit.submesh.whole(np.zeros(2, np.float32)),
            held_out.reference,
            fitting.held_out.reference,
            held_out.quantized,
            fitting.held_out.quantized,
        )
        packed = packed | {kernel_of(writer): unshrink(packed[kernel_of(writer)], sums)}
        self._keep(visit, packed)
        for after, before in ((fitting.train, train), (fitting.held_out, held_out)):
            after.quantized = before.quantized  # the outputs that are replaced leave first
            after.quantized = advance(visit.blueprint, packed, before.quantized)

    def _fit_bank(self, visit: Visit) -> None:
        stage = visit.stage
        if self._experts is None:
            self._experts = ExpertsFit(
                self._fitting, visit.blueprint, self._grids_of(visit), self._plain
            )
            self._routing = self._experts.routing()
        experts = self._experts
        for numbers, original in visit.experts_in_turns(visit.weights):
            packed, errors = experts.fit(numbers, original)
            places = numbers - stage.first_expert
            for name, stack in to_numpy(original | packed).items():
                self._finished.update(stage.unstack(name, stack, places))
            for name, stack in errors.items():
                for full, own in stage.unstack(name, stack, places):
                    self._errors[full] = jax.tree.map(float, own)
        self._fuse_readers(stage)
        if stage.is_last_bank:
            self._plain = experts.finish()
            self._note_training(math.fsum(experts.untrained_losses), math.fsum(experts.kept_losses))
            self._experts = None

    def _pass_stage(self, visit: Visit, packed: Leaves) -> None:
        self._fitting.train.pass_stage(visit, packed)
        self._fitting.held_out.pass_stage(visit, packed)

    def _note_training(self, before: float | None, after: float | None) -> None:
        if before and after is not None:
            self._gains.append(1 - after / before)

    def _keep(self, visit: Visit, weights: Leaves) -> None:
        stage = visit.stage
        for name, full in stage.own.items():
            leaf = to_numpy(weights[name])
            self._finished[full] = visit.submesh.in_model_order(stage.blueprint, name, leaf)
        self._fuse_readers(stage)

    def _fuse_readers(self, stage: Stage) -> None:
        for names in _read_together(stage):
            self._fuse(names)

    def _fuse(self, names: tuple[str, ...]) -> None:
        """Give kernels that runtimes join into one whatever their grid then needs them to share."""
        kernels = [self._finished[name] for name in names]
        if len(kernels) == 1 or not all(map(is_quantized, kernels)):
            return
        grid = kernels[0].grid
        if all(kernel.grid == grid for kernel in kernels):
            fused = grid.fuse([kernel.parts for kernel in kernels])
            for name, kernel, parts in zip(names, kernels, fused, strict=True):
                self._finished[name] = kernel.with_parts(parts)


def _read_together(stage: Stage) -> list[tuple[str, ...]]:
    """The kernels that read each input, by their names in the model."""
    blueprint = stage.blueprint
    if blueprint.bank:
        return list(zip(*(stage.stacks[name] for name in blueprint.kernels[:-1]), strict=True))
    return [
        tuple(stage.own[kernel_of(layer)] for layer in layers)
        for sublayer in blueprint.sublayers
        for layers in sublayer.layers_by_input
    ]


@partial(jax.jit, static_argnums=0)
def _add_overlaps(
    loss: Loss, sums: jax.Array, exact_before: Flow, exact_after: Flow, before: Flow, after: Flow
) -> jax.Array:
    exact_branch = exact_after["hidden"] - exact_before["hidden"]
    drift = exact_before["hidden"] - before["hidden"]
    branch = after["hidden"] - before["hidden"]
    return sums + overlaps(exact_branch, drift, branch, token_weights(exact_after, loss))
