"""Fitting the layers of one stage: a whole block, or one sublayer of a block with
routed experts.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.fitting import block_ap
from jaxoff.fitting.block_ap import Recipe
from jaxoff.fitting.held_out import Candidate, choose
from jaxoff.fitting.layer_errors import Errors, layer_errors
from jaxoff.fitting.loss import Sensitivity
from jaxoff.fitting.method import BlockTraining, Method
from jaxoff.fitting.problems.staged import StageSource, with_kernels_on_host
from jaxoff.fitting.rescaling import rescale_block, smooths
from jaxoff.fitting.solve import Latents, solve
from jaxoff.fitting.streams import Streams, advance, mean_loss
from jaxoff.models.names import Leaves, is_bias_name, is_scale_name
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.table import constrain_weights
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import is_quantized, plain_latent, round_to_nearest
from jaxoff.runtime.shared import Shared
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.runtime.walk import Visit, bind_sharded


@dataclass(frozen=True)
class Fitting:
    """What all the stages of a block are fitted by. The two sets of streams move on past each."""

    method: Method
    source: type[StageSource]
    scarcity: jax.Array
    sensitivity: Sensitivity
    train: Streams
    held_out: Streams
    shared: Shared

    def held_out_loss(self, blueprint: Blueprint, outputs: Store) -> float:
        """Of these outputs, against the held-out samples at full precision."""
        targets = self.held_out.reference
        return mean_loss(self.method.loss, blueprint.compute, self.sensitivity, outputs, targets)


class Losses(NamedTuple):
    """A stage's losses on the held-out samples, or None if there are none."""

    plain: float | None = None  # after plain rounding
    untrained: float | None = None  # the least before the training, if there was one
    kept: float | None = None


class FittedStage(NamedTuple):
    weights: Leaves  # packed, on the device
    errors: Errors
    losses: Losses


class StageFit:
    """Makes the method's candidates, and keeps the one that is best on the held-out samples."""

    def __init__(self, fitting: Fitting, visit: Visit, grids: Mapping[str, Grid]) -> None:
        """`grids` go by the kernel's name within the stage."""
        self._fitting = fitting
        self._visit = visit
        self._blueprint = visit.blueprint
        self._grids = grids
        self._exact = visit.weights  # what the candidates stand for, which a rescaling changes
        self._plain_errors = Errors()

    def fit(self) -> FittedStage:
        fitting = self._fitting
        if not len(fitting.held_out.reference):
            return FittedStage(self._round(), self._plain_errors, Losses())
        targets = advance(self._blueprint, self._visit.weights, fitting.held_out.reference)
        fitting.held_out.reference = targets

        choice = choose(self._candidates(), fitting.method.early_stop, self._visit.submesh)
        best = choice.best
        weights = to_device(best.weights)
        errors = self._plain_errors if choice.kept_plain else self._errors(weights)
        assert best.held_out_outputs is not None
        fitting.held_out.quantized = best.held_out_outputs
        if best.training_outputs is None:
            fitting.train.quantized = advance(self._blueprint, weights, fitting.train.quantized)
        else:
            fitting.train.quantized = best.training_outputs
        untrained = None if choice.untrained_loss is None else float(choice.untrained_loss)
        losses = Losses(float(choice.plain_loss), untrained, float(best.loss))
        return FittedStage(weights, errors, losses)

    def _round(self) -> Leaves:
        """Its errors are measured at once, since the weights that it stands for are not kept."""
        rounded = round_kernels(self._visit.weights, self._grids)
        self._plain_errors = self._errors(rounded)
        return rounded

    def _candidates(self) -> Iterator[Candidate]:
        method = self._fitting.method
        train = self._fitting.train
        yield self._score(self._round())
        if method.only_rounds or not self._grids:
            train.reference = advance(self._blueprint, self._visit.weights, train.reference)
            return
        start = Latents()
        if method.annealing_steps is None:
            self._prepare_without_solve()
        else:
            solved, start = self._solve(method.annealing_steps)
            yield solved
            del solved
        if method.training is None:
            return
        for name, grid in self._grids.items():
            if name not in start:
                start[name] = plain_latent(to_device(self._exact[name]), grid)
        for packed in self._train(method.training, start):
            yield self._score(packed)._replace(trained=True)
            del packed

    def _prepare_without_solve(self) -> None:
        train = self._fitting.train
        weights = self._visit.weights
        targets = advance(self._blueprint, weights, train.reference)
        if smooths(self._grids):
            weights = rescale_block(self._blueprint, weights, self._grids, train.reference)
        self._move_on(with_kernels_on_host(weights, self._grids), targets)

    def _solve(self, steps: int) -> tuple[Candidate, Latents]:
        """The solved stage, and its latents if a training follows."""
        fitting = self._fitting
        source = fitting.source.sharing(fitting.shared, steps)(
            self._visit, self._grids, fitting.train, fitting.scarcity, fitting.sensitivity
        )
        self._move_on(source.weights, source.targets)
        latents = solve(source, self._grids, steps, keeps_latents=fitting.method.trains)
        for name, grid in self._grids.items():
            if not is_quantized(source.packed[name]):  # the source has posed no problem for it
                source.accept(name, round_to_nearest(to_device(source.packed[name]), grid))
        packed = source.packed
        # A training would replace these outputs, so they are made only if none follows.
        outputs = None if fitting.method.trains else source.outputs()
        del source
        return self._score(packed)._replace(training_outputs=outputs), latents

    def _move_on(self, exact: Leaves, targets: Store) -> None:
        """The full-precision stream is past the stage, so the visit's weights leave the device."""
        self._exact = exact
        self._fitting.train.reference = targets
        self._visit.weights.clear()

    def _train(self, training: BlockTraining, start: Latents) -> Iterator[Leaves]:
        """Block-AP's result after each epoch. `start` is used up, which makes room for it."""
        fitting = self._fitting
        blueprint = self._blueprint
        vectors = tuple(x for x in self._visit.stage.own if is_scale_name(x) or is_bias_name(x))
        batches = len(fitting.train.quantized)
        grids = tuple(self._grids.items())
        recipe = Recipe(grids, vectors, training, fitting.method.loss, batches, blueprint.compute)
        start.update(to_device(start))
        anchors = block_ap.anchors_of(self._exact, start)
        state = first_state(blueprint, recipe, anchors, start)
        start.clear()
        step = partial(train_step, blueprint, recipe, anchors, fitting.sensitivity)
        for _ in range(training.epochs):
            state = fold(step, state, fitting.train.quantized, fitting.train.reference)
            variables, _ = state
            yield block_ap.pack_block(recipe, anchors, variables)

    def _score(self, packed: Leaves) -> Candidate:
        outputs = advance(self._blueprint, packed, self._fitting.held_out.quantized)
        loss = self._fitting.held_out_loss(self._blueprint, outputs)
        # A candidate waits on the host, since the training needs the room.
        return Candidate(to_host(packed), np.array(loss), held_out_outputs=outputs)

    def _errors(self, packed: Leaves) -> Errors:
        flows = self._fitting.held_out.quantized
        source = self._fitting.source
        return layer_errors(source, self._blueprint, self._grids, packed, self._exact, flows)


def round_kernels(weights: Leaves, grids: Mapping[str, Grid]) -> Leaves:
    """All the weights, with those that have a grid plainly rounded to it."""
    rounded = {name: round_to_nearest(weights[name], grid) for name, grid in grids.items()}
    return weights | rounded


@partial(jax.jit, static_argnums=(0, 1))
def first_state(
    blueprint: Blueprint, recipe: Recipe, anchors: Leaves, start: Latents
) -> block_ap.State:
    return constrain_weights(blueprint.axes, block_ap.first_state(recipe, anchors, start))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def train_step(
    blueprint: Blueprint,
    recipe: Recipe,
    anchors: Leaves,
    sensitivity: Sensitivity,
    state: block_ap.State,
    flow: Flow,
    target: Flow,
) -> block_ap.State:
    def forward(weights: Leaves) -> Flow:
        return bind_sharded(blueprint, weights)(flow)

    state = block_ap.step(recipe, anchors, state, forward, target, sensitivity)
    return constrain_weights(blueprint.axes, state)
