"""Fitting routed experts. Each is a problem of its own, so a result does not depend on which are
fitted together.

From the quantized stream's inputs, an expert should give what it gives at full precision from the
full-precision ones. A token's experts also make up for the stream's drift, by the least change that
covers all of it. A token counts by the square of its gate.

An expert may see few tokens, or none. So it also counts the whole layer's, as if they were a fixed
number of its own: the fewer it has, the nearer its moments are to the layer's.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.algorithms.unshrinking import overlaps
from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting import block_ap
from jaxoff.fitting.loss import output_distance, token_errors, token_weights
from jaxoff.fitting.problems.moments import Moments, add_moments, finish_moments, residual_of
from jaxoff.models.names import Leaves, bias_of, kernel_of
from jaxoff.models.parts.dispatch import Tile, add_expert_outputs, fold_tiles, tile_size
from jaxoff.models.parts.experts import ExpertsSpec, bank_size, gates_by_expert
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Terms
from jaxoff.planning.block_needs import FLOAT
from jaxoff.quant.admm import Hessian
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.solver import input_hessian, solve_layer

# For each input channel, the whole layer's tokens count as so many of an expert's own.
PRIOR_TOKENS = 0.5
LENT_TOKENS = 2  # for each inner channel, so many of the layer's tokens pass every expert
_REPORTED_TOKENS = 512


class Rows(NamedTuple):
    """Each is [tokens, ...]."""

    inputs: jax.Array
    exact_inputs: jax.Array
    drift: jax.Array  # of the stream, over the sum of the token's squared gates
    weights: jax.Array


@dataclass(frozen=True)
class ExpertProblems:
    """In its methods `flow` and `exact` are a batch of the two streams behind the router, and
    `first` is the number of the first expert. Weights and moments have a leading axis of experts.
    """

    spec: ExpertsSpec
    compute: Compute
    loss: Loss

    def add_layer_inputs(self, total: Moments, flow: Flow, exact: Flow) -> Moments:
        """The sum of all experts' moments, for the layers that read."""
        rows = self._rows(flow, exact)
        weights = (flow["mask"] * (flow["gates"] ** 2).sum(axis=-1)).ravel()
        return _add_terms(
            total, Terms(rows.inputs, rows.exact_inputs - rows.inputs, weights), self.compute
        )

    def add_inputs(self, totals: Moments, first: Any, flow: Flow, exact: Flow) -> Moments:
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, totals)

        def add(totals: Moments, tile: Tile) -> Moments:
            own, gate = tile.of_tokens((rows, tile.of_expert(gates)))
            terms = Terms(own.inputs, own.exact_inputs - own.inputs, gate**2)
            return tile.update_expert(
                totals, _add_terms(tile.of_expert(totals), terms, self.compute)
            )

        return fold_tiles(add, totals, gates != 0, self._tile_size(flow))

    def add_outputs(
        self,
        stacked: tuple[Moments, Leaves, Leaves],
        first: Any,
        flow: Flow,
        exact: Flow,
        lent: jax.Array,
    ) -> Moments:
        """`stacked` also has the weights as they are now, and at full precision.

        Experts share no inner channels. So some tokens are lent to all, and `lent`, [tokens], is
        how much each counts.
        """
        totals, *weights = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, stacked)
        lent *= (flow["mask"] * (flow["gates"] ** 2).mean(axis=-1)).ravel()

        def add(totals: Moments, tile: Tile) -> Moments:
            current, original = tile.of_expert(weights)
            own, gate, extra = tile.of_tokens((rows, tile.of_expert(gates), lent))
            counts = gate**2 + extra
            target = self._target(original, own, gate**3 / (counts + 1e-30))
            target -= original.get(bias_of(self.spec.layers[-1]), 0)
            terms = Terms(
                self.spec.inner(self.compute, current, own.inputs), target, own.weights * counts
            )
            return tile.update_expert(
                totals, _add_terms(tile.of_expert(totals), terms, self.compute)
            )

        return fold_tiles(add, totals, (gates != 0) | (lent > 0), self._tile_size(flow))

    def add_losses(
        self,
        stacked: tuple[jax.Array, Leaves, Leaves],
        first: Any,
        flow: Flow,
        exact: Flow,
        sensitivity: Any,
    ) -> jax.Array:
        totals, *weights = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, stacked)

        def add(totals: jax.Array, tile: Tile) -> jax.Array:
            own, gate = tile.of_tokens((rows, tile.of_expert(gates)))
            errors = self._errors(tile.of_expert(weights), own, gate, sensitivity)
            return totals.at[tile.expert].add(errors.sum())

        return fold_tiles(add, totals, gates != 0, self._tile_size(flow))

    def add_overlaps(
        self, stacked: tuple[jax.Array, Leaves, Leaves], first: Any, flow: Flow, exact: Flow
    ) -> jax.Array:
        """[experts, 2], for `unshrink`."""
        totals, *weights = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, stacked)

        def add(totals: jax.Array, tile: Tile) -> jax.Array:
            current, original = tile.of_expert(weights)
            own, gate = tile.of_tokens((rows, tile.of_expert(gates)))
            bias = original.get(bias_of(self.spec.layers[-1]), 0)
            wanted = self.spec.output(self.compute, original, own.exact_inputs) - bias
            present = self.spec.output(self.compute, current, own.inputs) - bias
            return totals.at[tile.expert].add(
                overlaps(wanted, gate[:, None] * own.drift, present, own.weights * gate**2)
            )

        return fold_tiles(add, totals, gates != 0, self._tile_size(flow))

    def output_errors(
        self, stacked: tuple[Leaves, Leaves], first: Any, flow: Flow
    ) -> dict[str, jax.Array]:
        """By packed kernel, [experts].

        An expert that gets none of the first tokens is measured on all of them.
        """
        inputs = flow["normed"].reshape(-1, flow["normed"].shape[-1])[:_REPORTED_TOKENS]
        gates = (self._gates(flow, first, stacked) + 1e-4 * flow["mask"].ravel())[
            :, :_REPORTED_TOKENS, None
        ]

        def measure(expert: tuple[Leaves, Leaves, jax.Array]) -> dict[str, jax.Array]:
            packed, original, gate = expert
            own = {
                kernel_of(self.spec.layers[-1]): self.spec.inner(
                    self.compute, original | packed, inputs
                )
            }
            return {
                name: output_distance(packed[name], original[name], gate * own.get(name, inputs))
                for name in packed
            }

        return jax.lax.map(measure, (*stacked, gates))

    def train(
        self,
        recipe: block_ap.Recipe,
        stacked: Any,
        first: Any,
        flow: Flow,
        exact: Flow,
        sensitivity: Any,
    ) -> block_ap.State:
        """One step of Block-AP. `stacked` has its state, its anchors, and the weights at full
        precision.
        """
        state, anchors, original = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, stacked)
        size = self._tile_size(flow)
        total = jnp.zeros((gates.shape[1], 1))

        def loss(variables: block_ap.Variables) -> jax.Array:
            weights = (
                original | jax.vmap(partial(block_ap.weights_at, recipe))(anchors, variables),
                original,
            )
            errors = add_expert_outputs(
                self._errors, size, total, weights, rows, gates, sensitivity
            )
            return errors.sum() / flow["mask"].sum()

        return jax.vmap(partial(block_ap.update, recipe))(state, jax.grad(loss)(state[0]))

    def _errors(self, weights: Any, rows: Rows, gate: jax.Array, sensitivity: Any) -> jax.Array:
        """[tokens, 1], of one expert."""
        current, original = weights
        target = jax.lax.stop_gradient(self._target(original, rows, gate))
        output = self.spec.output(self.compute, current, rows.inputs)
        counts = rows.weights * gate**2
        return (
            counts * token_errors(output, target, counts, self.loss, sensitivity, self.compute)
        )[:, None]

    def _target(self, original: Leaves, rows: Rows, share: jax.Array) -> jax.Array:
        return (
            self.spec.output(self.compute, original, rows.exact_inputs)
            + share[:, None] * rows.drift
        )

    def _rows(self, flow: Flow, exact: Flow) -> Rows:
        drift = (exact["hidden"] - flow["hidden"]) / (
            (flow["gates"] ** 2).sum(axis=-1, keepdims=True) + 1e-30
        )
        weights = token_weights(exact | {"hidden": exact[self.spec.stream]}, self.loss)
        return Rows(
            *(
                each.reshape(-1, *each.shape[2:])
                for each in (flow["normed"], exact["normed"], drift, weights)
            )
        )

    def _gates(self, flow: Flow, first: Any, stacked: Any) -> jax.Array:
        return gates_by_expert(flow, first, bank_size(stacked)) * flow["mask"].ravel()

    def _tile_size(self, flow: Flow) -> int:
        return tile_size(flow["mask"].size, self.spec.active_share)


def _add_terms(total: Moments, terms: Terms, compute: Compute) -> Moments:
    total, terms = jax.tree.map(lambda each: each[None], (total, terms))
    return jax.tree.map(lambda each: each[0], add_moments(total, terms, compute))


def solve_expert(
    grids: Mapping[str, Grid],
    steps: int,
    compute: Compute,
    prior: Moments | None,
    outputs: Hessian | None,
    expert: tuple[Moments, Leaves, jax.Array],
) -> dict[str, Latent]:
    """The layers that read, which come with the `prior` from the whole layer; or else the one that
    writes.

    `expert` is its moments, its weights, and the scarcity of its tokens.
    """
    moments, weights, scarcity = expert
    moments = finish_moments(
        jax.tree.map(lambda *parts: jnp.stack(parts), moments, *filter(None, [prior]))
    )
    inputs = input_hessian(moments.gram, scarcity).astype(compute.dtype)
    latents = {}
    for name, grid in grids.items():
        residual = residual_of(moments, weights[name], prior is None)
        latents[name] = solve_layer(
            weights[name].astype(jnp.float32), residual, inputs, outputs, scarcity, steps, grid
        )
    return latents


def add_routing(
    sums: tuple[jax.Array, jax.Array], flow: Flow, exact: Flow
) -> tuple[jax.Array, jax.Array]:
    """Each expert's tokens, and the choices that the full-precision router does not make."""
    counts, rerouted = sums
    chosen = flow["chosen"][..., None]
    is_real = flow["mask"][..., None]
    differs = (chosen != exact["chosen"][..., None, :]).all(axis=-1)
    taken = (chosen == jnp.arange(len(counts))) & is_real[..., None]
    return counts + taken.sum(axis=(0, 1, 2)), rerouted + (differs & is_real).sum()


def device_bytes(
    spec: ExpertsSpec, width: int, compute: Compute, packed: int, solves: bool, trains: bool
) -> tuple[int, int]:
    """For each expert of a bank, beside its own weights; and once, for the expert that is being
    solved.

    `packed` is the size of one quantized expert.
    """
    largest = 2 * width * spec.mlp_width // len(spec.readers) * FLOAT
    widest = max(width, spec.mlp_width)
    weights = 3 * width * spec.mlp_width
    moments = widest * (widest + width) * FLOAT
    solving = moments + trains * weights * FLOAT
    # Latent weights, Adam's two moments, the fake-quantized weights and their gradients.
    most = max(solves * solving, trains * 5 * weights * FLOAT)
    return 3 * packed + weights * compute.dtype.itemsize + most, solves * 4 * moments + 12 * largest
