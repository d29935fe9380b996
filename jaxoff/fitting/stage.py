"""One block from start to end: the candidates that a method makes, and the held-out choice among
them.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting import block_ap, rescaling
from jaxoff.fitting.block_ap import Recipe
from jaxoff.fitting.layer_errors import Errors, layer_errors
from jaxoff.fitting.loss import error_sums
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.moments import ANNEALING_STEPS
from jaxoff.fitting.problems.sublayers import solve_block, trace_sublayers
from jaxoff.fitting.problems.traced import solve_tapped
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.table import constrain_weights
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import plain_latent, round_to_nearest
from jaxoff.runtime.store import Store, first_tokens, fold
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.runtime.walk import Visit, bind_sharded, run_stage, unpack_kernels


@dataclass
class Streams:
    """The same samples through the full-precision model and through the quantized one, up to one
    stage.
    """

    reference: Store
    quantized: Store


class Candidate(NamedTuple):
    weights: Leaves  # packed
    errors: Errors
    trained: bool = False
    outputs: Store | None = None  # for the training samples, where they came by the way
    loss: Any = None  # on the held-out samples, if there are any


class Losses(NamedTuple):
    """On the held-out samples."""

    plain: float | None = None  # after plain rounding
    untrained: float | None = None  # the best before the training, if there is one
    kept: float | None = None


@dataclass(frozen=True)
class BlockFit:
    visit: Visit
    grids: Mapping[str, Grid]  # by kernel
    method: Method
    scarcity: jax.Array  # of the tokens; see `quant.solver`
    # [width, width]: how much each direction of the residual stream matters.
    sensitivity: jax.Array | None

    def fit(self, train: Streams, held_out: Streams) -> tuple[Candidate, Losses]:
        """The best candidate. All the streams advance past the block."""
        blueprint = self.visit.blueprint
        weights = self.visit.weights
        training = self.method.training
        rounded = {name: round_to_nearest(weights[name], grid) for name, grid in self.grids.items()}
        best = self._candidate(held_out.quantized, weights | rounded, weights)
        del rounded
        if not len(held_out.reference):
            return best, Losses()
        held_out.reference = advance(blueprint, weights, held_out.reference)

        def score(candidate: Candidate) -> tuple[Candidate, Store]:
            outputs = advance(blueprint, candidate.weights, held_out.quantized)
            loss = held_out_loss(
                training.loss, blueprint.compute, self.sensitivity, outputs, held_out.reference
            )
            waiting = to_host(candidate.weights)  # the training needs the room
            return candidate._replace(weights=waiting, loss=loss), outputs

        best, held_outputs = score(best)
        plain_loss = best.loss
        untrained_loss = None
        stale_epochs = 0
        for candidate, outputs in map(score, self._candidates(train, held_out.quantized)):
            if candidate.trained and untrained_loss is None:
                untrained_loss = best.loss
            stale_epochs = 0 if candidate.loss < best.loss else stale_epochs + candidate.trained
            if candidate.loss < best.loss:
                best = candidate
                held_outputs = outputs
            if (
                not math.isfinite(candidate.loss) and candidate.trained
            ) or 0 < training.early_stop <= stale_epochs:
                break

        best = best._replace(weights=to_device(best.weights))
        train.quantized = best.outputs or advance(blueprint, best.weights, train.quantized)
        held_out.quantized = held_outputs
        return best, Losses(plain_loss, untrained_loss, best.loss)

    def _candidate(
        self, held_out: Store, packed: Leaves, weights: Leaves, **facts: Any
    ) -> Candidate:
        return Candidate(
            packed,
            layer_errors(self.visit.blueprint, packed, weights, self.grids, held_out),
            **facts,
        )

    def _candidates(self, train: Streams, held_out: Store) -> Iterator[Candidate]:
        """Advances the full-precision stream on the way, and then takes the visit's weights off the
        device.
        """
        blueprint = self.visit.blueprint
        weights = self.visit.weights
        grids = self.grids
        method = self.method
        inputs = train.reference
        solves = method.solves and grids
        trace = (
            trace_sublayers(blueprint, weights, inputs) if solves and blueprint.sublayers else None
        )
        train.reference = trace.flows[-1] if trace else advance(blueprint, weights, inputs)
        if method.name == "rtn" or not grids:
            return
        if trace or rescaling.smooths(grids):
            weights = rescale_block(blueprint, weights, grids, inputs)
        # Each is needed only for a moment.
        weights = weights | to_host({name: weights[name] for name in grids})
        self.visit.weights.clear()
        if trace:
            steps = ANNEALING_STEPS[method.name]
            is_last = not method.trains
            solve = partial(
                solve_block,
                blueprint,
                scarcity=self.scarcity,
                sensitivity=self.sensitivity,
                steps=steps,
            )
            start, packed, outputs = solve(
                weights, grids, inputs=train.quantized, trace=trace, is_last=is_last
            )
            yield self._candidate(held_out, packed, weights, outputs=outputs)
            del packed
        elif solves:
            start, packed = solve_tapped(
                blueprint,
                weights,
                grids,
                inputs=train.quantized,
                reference=inputs,
                sensitivity=self.sensitivity,
            )
            yield self._candidate(held_out, packed, weights)
            del packed
        else:
            start = {
                name: plain_latent(to_device(weights[name]), grid) for name, grid in grids.items()
            }
        del trace, inputs
        if method.trains:
            for packed in self._train(weights, start, train):
                yield self._candidate(held_out, packed, weights, trained=True)
                del packed

    def _train(self, weights: Leaves, start: dict[str, Latent], train: Streams) -> Iterator[Leaves]:
        """Block-AP's result after each epoch.

        `start` is used up, so that its memory serves the training.
        """
        blueprint = self.visit.blueprint
        training = self.method.training
        vectors = tuple(name for name in self.visit.stage.own if name.endswith((".scale", ".bias")))
        recipe = Recipe(
            tuple(self.grids.items()), vectors, training, len(train.quantized), blueprint.compute
        )
        start.update(to_device(start))
        anchors = block_ap.anchors_of(weights, start)
        state = _first_state(blueprint, recipe, anchors, start)
        start.clear()
        for _ in range(block_ap.epochs_of(training)):
            step = partial(train_step, blueprint, recipe, anchors, self.sensitivity)
            state = fold(step, state, train.quantized, train.reference)
            yield block_ap.pack_block(recipe, anchors, state[0])


def advance(blueprint: Blueprint, weights: Leaves, flows: Store) -> Store:
    return (
        flows.map(partial(run_stage, blueprint, unpack_kernels(blueprint, weights)))
        if len(flows)
        else flows
    )


def held_out_loss(
    kind: Loss, compute: Compute, sensitivity: Any, outputs: Store, targets: Store
) -> float:
    error, count = fetch_whole(
        fold(partial(_add_error_sums, kind, compute, sensitivity), None, outputs, targets)
    )
    return float(error / count)


def rescale_block(
    blueprint: Blueprint, weights: Leaves, grids: Mapping[str, Grid], flows: Store
) -> Leaves:
    if blueprint.adapted:  # an adapter is made for the channels as they are
        return weights
    smooths = rescaling.smooths(grids)
    some = flows if smooths else first_tokens(flows, rescaling.BALANCING_TOKENS)
    sizes = fold(
        partial(_add_channel_sizes, blueprint, smooths, unpack_kernels(blueprint, weights)),
        None,
        some,
    )
    return _rescale(blueprint, smooths, tuple(grids.items()), weights, sizes)


@partial(jax.jit, static_argnums=(0, 1))
def _add_channel_sizes(
    blueprint: Blueprint, smooths: bool, weights: Leaves, sizes: Any, flow: Flow
) -> Any:
    return rescaling.add_channel_sizes(
        bind_sharded(blueprint, weights).sublayers(), smooths, sizes, flow
    )


@partial(jax.jit, static_argnums=(0, 1, 2))
def _rescale(
    blueprint: Blueprint, smooths: bool, grids: Any, weights: Leaves, sizes: Any
) -> Leaves:
    rescaled = rescaling.rescale(blueprint.sublayers, smooths, dict(grids), weights, sizes)
    return constrain_weights(blueprint.axes, rescaled)


@partial(jax.jit, static_argnums=(0, 1))
def _first_state(
    blueprint: Blueprint, recipe: Recipe, anchors: Leaves, start: Mapping[str, Latent]
) -> Any:
    return constrain_weights(blueprint.axes, block_ap.first_state(recipe, anchors, start))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def train_step(
    blueprint: Blueprint,
    recipe: Recipe,
    anchors: Leaves,
    sensitivity: Any,
    state: Any,
    flow: Flow,
    target: Flow,
) -> Any:
    def forward(weights: Leaves) -> Flow:
        return bind_sharded(blueprint, weights)(flow)

    return constrain_weights(
        blueprint.axes, block_ap.step(recipe, anchors, state, forward, target, sensitivity)
    )


@partial(jax.jit, static_argnums=(0, 1))
def _add_error_sums(
    kind: Loss, compute: Compute, sensitivity: Any, sums: Any, output: Flow, target: Flow
) -> Any:
    new = error_sums(output, target, kind, sensitivity, compute)
    return new if sums is None else jax.tree.map(jnp.add, sums, new)
