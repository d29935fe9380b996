"""Feeds the fitting of a block's routed experts: a bank at a time, with a few passes over the
streams for each.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.algorithms.unshrinking import unshrink
from jaxoff.fitting import block_ap
from jaxoff.fitting.block_ap import Recipe
from jaxoff.fitting.loss import relative_distance
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.expert_terms import (
    LENT_TOKENS,
    PRIOR_TOKENS,
    ExpertProblems,
    add_routing,
    solve_expert,
)
from jaxoff.fitting.problems.moments import ANNEALING_STEPS, Moments
from jaxoff.fitting.stage import Streams
from jaxoff.models.names import Leaves
from jaxoff.models.parts.experts import bank_size
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import FIRST_EXPERT, Blueprint
from jaxoff.parallel.experts import across_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import pack_latent, plain_latent, round_to_nearest
from jaxoff.quant.solver import output_hessian, remaining_share, scarcity_of
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.walk import unpack_kernels

Grids = tuple[tuple[str, Grid], ...]  # by the stack's kernel


class ExpertsFit:
    """What the banks of one block share. It keeps the streams as they are behind the router."""

    def __init__(
        self,
        blueprint: Blueprint,
        method: Method,
        sensitivity: Any,
        train: Streams,
        held_out: Streams,
    ) -> None:
        assert blueprint.experts is not None
        self._blueprint = blueprint
        self._spec = blueprint.experts
        self._method = method
        self._problems = ExpertProblems(self._spec, blueprint.compute, method.training.loss)
        self._sensitivity = sensitivity if self._spec.stream == "hidden" else None
        self._train, self._held_out = (
            (each.quantized, each.reference) for each in (train, held_out)
        )
        self._submesh = train.reference.submesh
        self._width = blueprint.shapes[blueprint.kernels[0]][1]
        self._counts = self._routing(self._train)[0]
        self._tokens = int(self._counts.sum()) // self._spec.routing.per_token
        # Each expert's held-out loss, if it was trained.
        self.untrained = list[float]()
        self.kept = list[float]()

    def routing(self) -> dict[str, Any] | None:
        """As in `BlockFitted`."""
        if not len(self._held_out[0]):
            return None
        counts, rerouted = self._routing(self._held_out)
        return {
            "tokens": (self._counts if self._tokens else counts).tolist(),
            "rerouted": float(rerouted / counts.sum()),
        }

    def fit(self, weights: Leaves, grids: Mapping[str, Grid], rounded: Leaves) -> Leaves:
        """A bank's packed kernels.

        Each expert keeps the candidate that is best on its own held-out tokens.
        """
        if self._method.name == "rtn" or not grids:
            return rounded
        first = weights[FIRST_EXPERT]
        original = {name: weights[name] for name in self._blueprint.stacked}
        best = rounded
        least = self._losses(original, rounded, first)
        for candidate, trained in self._candidates(original, first, tuple(grids.items())):
            if trained and len(self.untrained) == len(self.kept):
                self.untrained += fetch_whole(least).tolist()
            losses = self._losses(original, candidate, first)
            # An expert without held-out tokens takes the solve's result, and stays with it.
            best, least = _keep_better(trained, (best, least), (candidate, losses))
        del candidate
        self.kept += fetch_whole(least).tolist() if self._method.trains else []
        if (writer := self._blueprint.kernels[-1]) not in grids:
            return best
        add = partial(
            _add_overlaps,
            self._problems,
            (original | unpack_kernels(self._blueprint, best), original),
            first,
        )
        overlaps = fold(add, self._submesh.zeros_by_expert(bank_size(original), 2), *self._held_out)
        return best | {writer: unshrink(best[writer], overlaps)}

    def layer_errors(self, weights: Leaves, packed: Leaves) -> dict[str, dict[str, np.ndarray]]:
        """By the stack's kernel, each expert's figures for the report."""
        original = {name: weights[name] for name in self._blueprint.stacked}
        flow = next(iter(self._held_out[0]), None)
        return fetch_whole(
            _layer_errors(self._problems, (packed, original), weights[FIRST_EXPERT], flow)
        )

    def _candidates(
        self, original: Leaves, first: Any, grids: Grids
    ) -> Iterator[tuple[Leaves, bool]]:
        if self._method.solves:
            packed, start = self._solve(original, first, grids)
            yield packed, False
            del packed
        else:
            start = map_kernels(plain_latent, grids, original)
        if not self._method.trains:
            return
        recipe = Recipe(
            grids, (), self._method.training, len(self._train[0]), self._blueprint.compute
        )
        anchors = block_ap.anchors_of({}, start)
        state = _first_state(recipe, anchors, start)
        del start
        step = partial(
            train_step, self._problems, recipe, (anchors, original), first, self._sensitivity
        )
        for _ in range(block_ap.epochs_of(self._method.training)):
            state = fold(step, state, *self._train)
            yield _pack_trained(recipe, anchors, state[0]), True

    def _solve(
        self, original: Leaves, first: Any, grids: Grids
    ) -> tuple[Leaves, dict[str, Latent]]:
        """The packed kernels, and their latents if training follows."""
        count = bank_size(original)
        width = self._width
        inner = self._spec.mlp_width
        start = int(fetch_whole(first))
        scarcity = [scarcity_of(tokens, width) for tokens in self._counts[start : start + count]]
        zeros = partial(self._submesh.zeros_by_expert, count)
        packed = Leaves()
        latents = dict[str, Latent]()
        stacked = (original, self._submesh.whole(np.array(scarcity, np.float32)))
        writer = self._blueprint.kernels[-1]
        solve = partial(
            solve_bank, self._problems, ANNEALING_STEPS[self._method.name], self._method.trains
        )
        if readers := tuple(pair for pair in grids if pair[0] != writer):
            moments = Moments(zeros(width, width), zeros(width, width))
            moments = fold(partial(add_inputs, self._problems, first), moments, *self._train)
            packed, latents = solve(readers, (moments, *stacked), self._prior, None)
            del moments
        if writers := tuple(pair for pair in grids if pair[0] == writer):
            weights = original | unpack_kernels(self._blueprint, packed), original
            moments = Moments(zeros(inner, inner), zeros(inner, width))
            moments = fold(partial(self._add_outputs, weights, first), (moments, 0), *self._train)[
                0
            ]
            del weights
            more_packed, more_latents = solve(
                writers, (moments, *stacked), None, self._output_directions
            )
            packed = packed | more_packed
            latents = latents | more_latents
        return packed, latents

    def _add_outputs(
        self, weights: Any, first: Any, state: tuple[Moments, int], flow: Flow, exact: Flow
    ) -> Any:
        moments, seen = state
        inner = self._spec.mlp_width
        # Odd, so that the lent tokens come from all positions of the samples.
        stride = self._tokens // (LENT_TOKENS * inner) | 1
        is_lent = (seen + np.arange(flow["mask"].size)) % stride == stride // 2
        lent = self._submesh.whole(
            np.float32(is_lent * PRIOR_TOKENS * inner * stride / self._tokens)
        )
        return add_outputs(self._problems, weights, first, moments, flow, exact, lent), seen + len(
            is_lent
        )

    @cached_property
    def _prior(self) -> Moments:
        total = _layer_moments(self._blueprint, self._problems, *self._train)
        return _scaled(
            total, self._submesh.whole(np.float32(PRIOR_TOKENS * self._width / self._counts.sum()))
        )

    @cached_property
    def _output_directions(self) -> Any:
        dtype = self._blueprint.compute.dtype
        return (
            None if self._sensitivity is None else output_hessian(self._sensitivity).astype(dtype)
        )

    def _losses(self, original: Leaves, packed: Leaves, first: Any) -> jax.Array:
        weights = original | unpack_kernels(self._blueprint, packed), original
        add = partial(_add_losses, self._problems, weights, first, self._sensitivity)
        return fold(add, self._submesh.zeros_by_expert(bank_size(original)), *self._held_out)

    def _routing(self, streams: Any) -> tuple[np.ndarray, np.ndarray]:
        start = self._submesh.whole((np.zeros(self._spec.count, np.int32), np.int32(0)))
        return fetch_whole(fold(_add_routing, start, *streams))


def remaining_share_of_experts(blueprint: Blueprint, flows: Store, scarcity: float) -> float:
    """As `solve.remaining_shares` gives for other layers."""
    assert blueprint.experts is not None
    gram = _layer_moments(
        blueprint, ExpertProblems(blueprint.experts, blueprint.compute, "mse"), flows, flows
    ).gram
    return float(fetch_whole(_remaining_share(gram, flows.submesh.whole(np.float32(scarcity)))))


def _layer_moments(
    blueprint: Blueprint, problems: ExpertProblems, flows: Store, exact: Store
) -> Moments:
    """Only the upper triangle of H is right."""
    width = blueprint.shapes[blueprint.kernels[0]][1]
    start = Moments(*(flows.submesh.whole(np.zeros((width, width), np.float32)) for _ in range(2)))
    return fold(partial(_add_layer_inputs, problems), start, flows, exact)


def round_bank(grids: Mapping[str, Grid], weights: Leaves) -> Leaves:
    return (
        map_kernels(round_to_nearest, tuple(grids.items()), {name: weights[name] for name in grids})
        if grids
        else {}
    )


@partial(jax.jit, static_argnums=(0, 1))
def map_kernels(function: Callable[[jax.Array, Grid], Any], grids: Grids, stacked: Leaves) -> Any:
    return _map_experts(
        lambda own: {name: function(own[name], grid) for name, grid in grids}, stacked
    )


@partial(jax.jit, static_argnums=0)
def _layer_errors(
    problems: ExpertProblems, stacked: tuple[Leaves, Leaves], first: Any, flow: Flow | None
) -> Any:
    def distances(pair: tuple[Leaves, Leaves]) -> dict[str, dict[str, jax.Array]]:
        return {
            name: {"error": relative_distance(packed, pair[1][name])}
            for name, packed in pair[0].items()
        }

    errors = _map_experts(distances, stacked)
    outputs = {} if flow is None else across_experts(problems.output_errors, stacked, first, flow)
    return errors | {name: errors[name] | {"output_error": each} for name, each in outputs.items()}


def _map_experts(function: Callable[..., Any], stacked: Any, *shared: Any) -> Any:
    """One expert after another, so that only one needs scratch memory."""
    return across_experts(
        lambda own, _, *shared: jax.lax.map(partial(function, *shared), own), stacked, 0, *shared
    )


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def solve_bank(
    problems: ExpertProblems, steps: int, trains: bool, grids: Grids, stacked: Any, *shared: Any
) -> Any:
    def solve(*arguments: Any) -> tuple[Leaves, dict[str, Latent]]:
        latents = solve_expert(dict(grids), steps, problems.compute, *arguments)
        return {
            name: pack_latent(latents[name], grid) for name, grid in grids
        }, latents if trains else {}

    return _map_experts(solve, stacked, *shared)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def add_inputs(problems: ExpertProblems, first: Any, totals: Moments, *flows: Flow) -> Moments:
    return across_experts(problems.add_inputs, totals, first, *flows)


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def add_outputs(
    problems: ExpertProblems, weights: Any, first: Any, totals: Moments, *batch: Any
) -> Moments:
    return across_experts(problems.add_outputs, (totals, *weights), first, *batch)


@partial(jax.jit, static_argnums=0)
def _add_losses(
    problems: ExpertProblems, weights: Any, first: Any, sensitivity: Any, totals: Any, *flows: Flow
) -> Any:
    return across_experts(problems.add_losses, (totals, *weights), first, *flows, sensitivity)


@partial(jax.jit, static_argnums=0)
def _add_overlaps(
    problems: ExpertProblems, weights: Any, first: Any, totals: Any, *flows: Flow
) -> Any:
    return across_experts(problems.add_overlaps, (totals, *weights), first, *flows)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=5)
def train_step(
    problems: ExpertProblems,
    recipe: Recipe,
    fixed: Any,
    first: Any,
    sensitivity: Any,
    state: Any,
    *flows: Flow,
) -> Any:
    return across_experts(
        partial(problems.train, recipe), (state, *fixed), first, *flows, sensitivity
    )


@partial(jax.jit, static_argnums=0)
def _first_state(recipe: Recipe, anchors: Leaves, start: Any) -> Any:
    return across_experts(
        lambda own, _: jax.vmap(partial(block_ap.first_state, recipe))(*own), (anchors, start), 0
    )


@partial(jax.jit, static_argnums=0)
def _pack_trained(recipe: Recipe, anchors: Leaves, variables: Any) -> Leaves:
    return _map_experts(lambda own: block_ap.pack_block(recipe, *own), (anchors, variables))


@partial(jax.jit, static_argnums=0)
def _keep_better(
    strictly: bool, old: tuple[Leaves, jax.Array], new: tuple[Leaves, jax.Array]
) -> Any:
    wins = new[1] < old[1] if strictly else new[1] <= old[1]
    return jax.tree.map(
        lambda kept, other: jnp.where(wins.reshape(-1, *[1] * (kept.ndim - 1)), other, kept),
        old,
        new,
    )


_add_layer_inputs = jax.jit(ExpertProblems.add_layer_inputs, static_argnums=0)
_remaining_share = jax.jit(
    lambda upper, scarcity: remaining_share(jnp.triu(upper) + jnp.triu(upper, 1).T, scarcity)
)
_add_routing = jax.jit(add_routing)
_scaled = jax.jit(lambda moments, factor: jax.tree.map(lambda each: each * factor, moments))
