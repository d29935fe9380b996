"""Fitting a block's routed experts, a bank at a time, with a few passes over the
streams for each.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from jaxoff.fitting import block_ap
from jaxoff.fitting.block_ap import Recipe
from jaxoff.fitting.held_out import Candidate, choose
from jaxoff.fitting.loss import Sensitivity, relative_distance
from jaxoff.fitting.method import BlockTraining
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Versions
from jaxoff.fitting.problems.experts import BankSource, RoutedLayer
from jaxoff.fitting.solve import Latents, solve
from jaxoff.fitting.stage import Fitting
from jaxoff.fitting.unshrinking import unshrink
from jaxoff.models.names import Leaves
from jaxoff.models.parts.experts import bank_size
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import FIRST_EXPERT, Blueprint
from jaxoff.parallel.experts import across_experts, map_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import plain_latent, round_to_nearest
from jaxoff.runtime.walk import unpack_kernels

Grids = tuple[tuple[str, Grid], ...]  # by the stack's kernel
StackErrors = dict[str, dict[str, np.ndarray]]  # as `Errors`, with a figure for each expert
Result = TypeVar("Result")


class ExpertsFit:
    """Fits the banks of one block. Make it while the streams are just behind the router.

    Attributes:
        untrained_losses, kept_losses: each trained expert's held-out loss, before and after.
    """

    def __init__(self, fitting: Fitting, blueprint: Blueprint) -> None:
        self._method = fitting.method
        self._blueprint = blueprint
        self._train = RoutedLayer(blueprint, fitting.method.loss, fitting.train)
        self._held_out = RoutedLayer(blueprint, fitting.method.loss, fitting.held_out)
        self._terms = self._train.terms
        writes_stream = self._train.spec.stream == "hidden"
        self._sensitivity = fitting.sensitivity if writes_stream else None
        self.untrained_losses: list[float] = []
        self.kept_losses: list[float] = []

    def routing(self) -> dict[str, Any] | None:
        """The figures of `BlockFitted.routing`."""
        if not len(self._held_out.streams.quantized):
            return None
        held_out = self._held_out.routing
        counted = self._train.routing if self._train.tokens else held_out
        rerouted = float(held_out.rerouted / held_out.tokens.sum())
        return {"tokens": counted.tokens.tolist(), "rerouted": rerouted}

    def fit(self, weights: Leaves, grids: Mapping[str, Grid], rounded: Leaves) -> Leaves:
        """A bank's packed kernels. Each expert keeps what is best on its own held-out tokens."""
        if self._method.only_rounds or not grids:
            return rounded
        candidates = self._candidates(weights, grids, rounded)
        best, _, untrained_loss = choose(candidates, self._method.early_stop, self._train.submesh)
        del candidates  # a training that stopped early leaves the device
        if untrained_loss is not None:
            self.untrained_losses += untrained_loss.tolist()
            self.kept_losses += best.loss.tolist()
        writer = self._blueprint.kernels[-1]
        if writer not in grids:
            return best.weights
        versions = self._versions(weights, best.weights)
        add = partial(_add_overlaps, self._terms, versions, weights[FIRST_EXPERT])
        overlaps = self._held_out.fold(add, self._zeros(versions, 2))
        return best.weights | {writer: unshrink(best.weights[writer], overlaps)}

    def layer_errors(self, weights: Leaves, packed: Leaves) -> StackErrors:
        versions = Versions(packed, self._stacks(weights))
        flow = next(iter(self._held_out.streams.quantized), None)
        return fetch_whole(_layer_errors(self._terms, versions, weights[FIRST_EXPERT], flow))

    def _candidates(
        self, weights: Leaves, grids: Mapping[str, Grid], rounded: Leaves
    ) -> Iterator[Candidate]:
        yield Candidate(rounded, self._losses(weights, rounded))
        method = self._method
        original = self._stacks(weights)
        if method.annealing_steps is None:
            start = map_kernels(plain_latent, tuple(grids.items()), original)
        else:
            first = weights[FIRST_EXPERT]
            source = BankSource(self._train, original, first, grids, self._sensitivity)
            start = solve(source, grids, method.annealing_steps, keeps_latents=method.trains)
            yield Candidate(source.packed, self._losses(weights, source.packed))
            del source
        if method.training is None:
            return
        for packed in self._epochs(method.training, weights, tuple(grids.items()), start):
            yield Candidate(packed, self._losses(weights, packed), trained=True)
            del packed

    def _epochs(
        self, training: BlockTraining, weights: Leaves, grids: Grids, start: Latents
    ) -> Iterator[Leaves]:
        """Block-AP's result after each epoch. `start` is used up, which makes room for it."""
        batches = len(self._train.streams.quantized)
        recipe = Recipe(grids, (), training, self._method.loss, batches, self._blueprint.compute)
        anchors = block_ap.anchors_of({}, start)
        state = first_state(recipe, anchors, start)
        start.clear()
        original = self._stacks(weights)
        first = weights[FIRST_EXPERT]
        step = partial(train_step, self._terms, recipe, anchors, original, first, self._sensitivity)
        for _ in range(training.epochs):
            state = self._train.fold(step, state)
            variables, _ = state
            yield _pack_trained(recipe, anchors, variables)

    def _losses(self, weights: Leaves, packed: Leaves) -> np.ndarray:
        versions = self._versions(weights, packed)
        add = partial(_add_losses, self._terms, versions, weights[FIRST_EXPERT], self._sensitivity)
        return fetch_whole(self._held_out.fold(add, self._zeros(versions)))

    def _stacks(self, weights: Leaves) -> Leaves:
        return {name: weights[name] for name in self._blueprint.stacked}

    def _versions(self, weights: Leaves, packed: Leaves) -> Versions:
        original = self._stacks(weights)
        return Versions(original | unpack_kernels(self._blueprint, packed), original)

    def _zeros(self, versions: Versions, *shape: int) -> jax.Array:
        return self._train.submesh.zeros_by_expert(bank_size(versions.original), *shape)


def round_bank(weights: Leaves, grids: Mapping[str, Grid]) -> Leaves:
    """The stacks that have a grid, plainly rounded to it."""
    if not grids:
        return {}
    stacks = {name: weights[name] for name in grids}
    return map_kernels(round_to_nearest, tuple(grids.items()), stacks)


@partial(jax.jit, static_argnums=(0, 1))
def map_kernels(
    function: Callable[[jax.Array, Grid], Result], grids: Grids, stacks: Leaves
) -> dict[str, Result]:
    def of_expert(weights: Leaves) -> dict[str, Result]:
        return {name: function(weights[name], grid) for name, grid in grids}

    return map_experts(of_expert, stacks)


@partial(jax.jit, static_argnums=0)
def _layer_errors(
    terms: ExpertTerms, versions: Versions, first: jax.Array, flow: Flow | None
) -> StackErrors:
    def of_expert(expert: Versions) -> dict[str, Leaves]:
        packed, original = expert
        return {name: {"error": relative_distance(packed[name], original[name])} for name in packed}

    errors = map_experts(of_expert, versions)
    if flow is not None:
        for name, error in across_experts(terms.output_errors, versions, first, flow).items():
            errors[name]["output_error"] = error
    return errors


@partial(jax.jit, static_argnums=0)
def _add_losses(
    terms: ExpertTerms,
    versions: Versions,
    first: jax.Array,
    sensitivity: Sensitivity,
    totals: jax.Array,
    flow: Flow,
    exact: Flow,
) -> jax.Array:
    return across_experts(terms.add_losses, (totals, versions), first, flow, exact, sensitivity)


@partial(jax.jit, static_argnums=0)
def _add_overlaps(
    terms: ExpertTerms,
    versions: Versions,
    first: jax.Array,
    totals: jax.Array,
    flow: Flow,
    exact: Flow,
) -> jax.Array:
    return across_experts(terms.add_overlaps, (totals, versions), first, flow, exact)


@partial(jax.jit, static_argnums=0)
def first_state(recipe: Recipe, anchors: Leaves, start: Latents) -> block_ap.State:
    def on_device(own: tuple[Leaves, Latents], first: jax.Array) -> block_ap.State:
        return jax.vmap(partial(block_ap.first_state, recipe))(*own)

    return across_experts(on_device, (anchors, start), 0)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=6)
def train_step(
    terms: ExpertTerms,
    recipe: Recipe,
    anchors: Leaves,
    original: Leaves,
    first: jax.Array,
    sensitivity: Sensitivity,
    state: block_ap.State,
    flow: Flow,
    exact: Flow,
) -> block_ap.State:
    stacked = state, anchors, original
    return across_experts(partial(terms.train, recipe), stacked, first, flow, exact, sensitivity)


@partial(jax.jit, static_argnums=0)
def _pack_trained(recipe: Recipe, anchors: Leaves, variables: block_ap.Variables) -> Leaves:
    return map_experts(lambda own: block_ap.pack_block(recipe, *own), (anchors, variables))
