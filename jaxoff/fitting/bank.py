"""Fitting a block's routed experts. Each device takes those of a bank one after another."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from jaxoff.fitting import block_ap
from jaxoff.fitting.block_ap import Recipe
from jaxoff.fitting.held_out import Candidate, choose
from jaxoff.fitting.loss import Sensitivity
from jaxoff.fitting.method import BlockTraining
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Tile, Versions
from jaxoff.fitting.problems.experts import ExpertsSource, with_lent
from jaxoff.fitting.problems.routed_layer import RoutedLayer
from jaxoff.fitting.solve import Latents, solve
from jaxoff.fitting.sorted_stream import Picks, SortedStream, tile_of
from jaxoff.fitting.stage import Fitting
from jaxoff.fitting.unshrinking import unshrink
from jaxoff.models.names import Leaves
from jaxoff.models.parts import dispatch
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.experts import map_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import plain_latent, round_to_nearest
from jaxoff.runtime.store import Store, fold, tokens_in
from jaxoff.runtime.walk import unpack_kernels

_REPORTED_TOKENS = 64  # on which an expert's layers' output errors are measured

Grids = tuple[tuple[str, Grid], ...]  # by the stack's kernel
StackErrors = dict[str, dict[str, np.ndarray]]  # as `Errors`, with a figure for each expert
Result = TypeVar("Result")


class FittedExperts(NamedTuple):
    packed: Leaves  # stacks, of the kernels that have a grid
    errors: StackErrors


class ExpertsFit:
    """For one block. Make it while the streams are just behind the router.

    Attributes:
        untrained_losses, kept_losses: each trained expert's held-out loss, before and after.
    """

    def __init__(
        self, fitting: Fitting, blueprint: Blueprint, grids: Mapping[str, Grid], plain: Store
    ) -> None:
        """`plain` has the held-out samples through the block's plainly rounded stages."""
        method = fitting.method
        self._method = method
        self._blueprint = blueprint
        self._grids = grids
        self._batches = len(fitting.train.reference)
        self._tokens = tokens_in(fitting.train.reference)
        sums_inputs = method.solves and bool(grids)
        self._train = RoutedLayer(blueprint, method.loss, fitting.train, sums_inputs)
        self._held_out = RoutedLayer(blueprint, method.loss, fitting.held_out)
        self._plain = SortedStream.of(blueprint, plain)
        self._terms = self._train.terms
        writes_stream = self._train.spec.stream == "hidden"
        self._sensitivity = fitting.sensitivity if writes_stream else None
        self.untrained_losses: list[float] = []
        self.kept_losses: list[float] = []

    def routing(self) -> dict[str, Any] | None:
        """The figures of `BlockFitted.routing`."""
        held_out = self._held_out
        if not held_out.has_second_stream:
            return None
        counted = self._train if self._tokens else held_out
        return {
            "tokens": [len(own.tokens) for own in counted.leading.by_expert],
            "rerouted": held_out.quantized.rerouted_share(held_out.reference),
        }

    def fit(self, experts: np.ndarray, original: Leaves) -> FittedExperts:
        """Fit the experts with those numbers, one on each device, and pass the samples through."""
        packed = rounded = self._map_kernels(round_to_nearest, original)
        self._plain.add_outputs(experts, original | rounded)
        if self._grids and not self._method.only_rounds:
            packed = self._best(experts, original, rounded)
        for layer in (self._train, self._held_out):
            layer.pass_experts(experts, original, packed)
        return FittedExperts(packed, self._errors(experts, Versions(packed, original)))

    def finish(self) -> Store:
        """The streams move on past the experts. Returns the plainly rounded one."""
        self._train.finish()
        self._held_out.finish()
        return self._plain.finished()

    def _best(self, experts: np.ndarray, original: Leaves, rounded: Leaves) -> Leaves:
        """Each expert keeps what is best on its own held-out tokens."""
        candidates = self._candidates(experts, original, rounded)
        best, _, untrained_loss = choose(candidates, self._method.early_stop, self._train.submesh)
        del candidates  # a training that stopped early leaves the device
        if untrained_loss is not None:
            self.untrained_losses += untrained_loss.tolist()
            self.kept_losses += best.loss.tolist()
        writer = self._blueprint.kernels[-1]
        if writer not in self._grids:
            return best.weights
        start = self._train.submesh.zeros_by_expert(len(experts), 2)
        sums = self._sum_held_out(ExpertTerms.add_overlaps, start, experts, original, best.weights)
        return best.weights | {writer: unshrink(best.weights[writer], sums)}

    def _candidates(
        self, experts: np.ndarray, original: Leaves, rounded: Leaves
    ) -> Iterator[Candidate]:
        losses = partial(self._losses, experts, original)
        yield Candidate(rounded, losses(rounded))
        method = self._method
        if method.annealing_steps is None:
            start = self._map_kernels(plain_latent, original)
        else:
            source = ExpertsSource(self._train, experts, original, self._grids)
            start = solve(source, self._grids, method.annealing_steps, keeps_latents=method.trains)
            yield Candidate(source.packed, losses(source.packed))
            del source
        if method.training is None:
            return
        for packed in self._epochs(method.training, experts, original, start):
            yield Candidate(packed, losses(packed), trained=True)
            del packed

    def _epochs(
        self, training: BlockTraining, experts: np.ndarray, original: Leaves, start: Latents
    ) -> Iterator[Leaves]:
        """Block-AP's result after each epoch. `start` is used up, which makes room for it."""
        grids = tuple(self._grids.items())
        compute = self._blueprint.compute
        recipe = Recipe(grids, (), training, self._method.loss, self._batches, compute)
        anchors = block_ap.anchors_of({}, start)
        state = first_state(recipe, anchors, start)
        start.clear()
        step = partial(train_step, self._terms, recipe, anchors, original, self._sensitivity)
        for epoch in range(training.epochs):
            state = fold(step, state, self._training_tiles(experts, epoch))
            variables, _ = state
            yield _pack_trained(recipe, anchors, variables)

    def _training_tiles(self, experts: np.ndarray, epoch: int) -> Iterator[Tile]:
        """One for each batch, so that all experts take the same steps.

        An expert that has more tokens than these hold goes on to others in the next epoch.
        """
        size = dispatch.tile_size(self._tokens // self._batches, self._train.spec.active_share)
        seen = epoch * self._batches * size
        rolled = [
            [np.roll(column, -seen) for column in own] for own in self._train.picks_of(experts)
        ]
        for step in range(self._batches):
            picks = [Picks(*(column[step :: self._batches] for column in own)) for own in rolled]
            yield self._train.tile(tile_of(picks, size))

    def _losses(self, experts: np.ndarray, original: Leaves, packed: Leaves) -> np.ndarray:
        start = self._train.submesh.zeros_by_expert(len(experts))
        add = ExpertTerms.add_loss
        return fetch_whole(
            self._sum_held_out(add, start, experts, original, packed, self._sensitivity)
        )

    def _sum_held_out(
        self,
        add: Callable[..., jax.Array],
        start: jax.Array,
        experts: np.ndarray,
        original: Leaves,
        packed: Leaves,
        *shared: Any,
    ) -> jax.Array:
        versions = Versions(original | unpack_kernels(self._blueprint, packed), original)
        tiles = self._held_out.tiles(self._held_out.picks_of(experts))
        return self._held_out.fold(add, start, tiles, (versions,), shared)

    def _errors(self, experts: np.ndarray, versions: Versions) -> StackErrors:
        """An expert with few held-out tokens is measured on lent ones too."""
        if not self._grids:
            return {}
        layer = self._held_out
        tile = None
        if layer.has_second_stream:
            typical = layer.leading.typical
            picks = [with_lent(own, typical, _REPORTED_TOKENS) for own in layer.picks_of(experts)]
            tile = layer.tile(tile_of(picks, _REPORTED_TOKENS), with_drift=False)
        return fetch_whole(_layer_errors(self._terms, versions, tile))

    def _map_kernels(
        self, function: Callable[[jax.Array, Grid], Result], stacks: Leaves
    ) -> dict[str, Result]:
        return map_kernels(function, tuple(self._grids.items()), stacks) if self._grids else {}


@partial(jax.jit, static_argnums=(0, 1))
def map_kernels(
    function: Callable[[jax.Array, Grid], Result], grids: Grids, stacks: Leaves
) -> dict[str, Result]:
    def of_expert(weights: Leaves) -> dict[str, Result]:
        return {name: function(weights[name], grid) for name, grid in grids}

    return map_experts(of_expert, stacks)


@partial(jax.jit, static_argnums=0)
def _layer_errors(terms: ExpertTerms, versions: Versions, tile: Tile | None) -> StackErrors:
    return map_experts(lambda own: terms.layer_errors(*own), (versions, tile))


@partial(jax.jit, static_argnums=0)
def first_state(recipe: Recipe, anchors: Leaves, start: Latents) -> block_ap.State:
    return map_experts(lambda own: block_ap.first_state(recipe, *own), (anchors, start))


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def train_step(
    terms: ExpertTerms,
    recipe: Recipe,
    anchors: Leaves,
    original: Leaves,
    sensitivity: Sensitivity,
    state: block_ap.State,
    tile: Tile,
) -> block_ap.State:
    def of_expert(sensitivity: Sensitivity, own: tuple[Any, ...]) -> block_ap.State:
        return terms.train(recipe, sensitivity, *own)

    return map_experts(of_expert, (state, anchors, original, tile), sensitivity)


@partial(jax.jit, static_argnums=0)
def _pack_trained(recipe: Recipe, anchors: Leaves, variables: block_ap.Variables) -> Leaves:
    return map_experts(lambda own: block_ap.pack_block(recipe, *own), (anchors, variables))
