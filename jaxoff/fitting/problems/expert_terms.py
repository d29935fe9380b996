"""What each routed expert should compute, and the sums over its tokens that follow from that.

Each expert is a problem of its own, so a result does not depend on which are fitted together.

From the quantized stream's inputs, an expert should give what it gives at full precision from the
full-precision ones. A token's experts also make up for the stream's drift, by the least change that
covers all of it. A token counts by the square of its gate.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting import block_ap
from jaxoff.fitting.loss import Sensitivity, output_distance, token_errors, token_weights
from jaxoff.fitting.problems.moments import Moments, add_moments
from jaxoff.fitting.unshrinking import overlaps
from jaxoff.models.names import Leaves, bias_of, kernel_of
from jaxoff.models.parts.dispatch import Tile, add_expert_outputs, fold_tiles, tile_size
from jaxoff.models.parts.experts import ExpertsSpec, bank_size, gates_by_expert
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Terms

_REPORTED_TOKENS = 512

Sums = TypeVar("Sums")


class Versions(NamedTuple):
    """An expert's weights, or a bank's."""

    current: Leaves
    original: Leaves  # at full precision


class Rows(NamedTuple):
    """A batch behind the router. Each is [tokens, ...]."""

    inputs: jax.Array
    exact_inputs: jax.Array
    drift: jax.Array  # of the stream, over the sum of the token's squared gates
    weights: jax.Array  # how much each token's error counts


@dataclass(frozen=True)
class ExpertTerms:
    """Each method handles one batch, and is meant for `across_experts`.

    `stacked` has all that has a leading axis of experts, and `first` is the number of the first of
    them. `flow` and `exact` are the quantized and the full-precision stream behind the router.
    """

    spec: ExpertsSpec
    compute: Compute
    loss: Loss

    def add_layer_inputs(self, total: Moments, flow: Flow, exact: Flow) -> Moments:
        """The sum of all the experts' moments, for the layers that read."""
        counts = (flow["mask"] * (flow["gates"] ** 2).sum(axis=-1)).ravel()
        return self._add_inputs(total, self._rows(flow, exact), counts)

    def add_inputs(self, stacked: Moments, first: jax.Array, flow: Flow, exact: Flow) -> Moments:
        """Each expert's moments, for the layers that read."""

        def add(total: Moments, versions: None, rows: Rows, gate: jax.Array) -> Moments:
            return self._add_inputs(total, rows, gate**2)

        return self._fold_experts(add, stacked, None, first, flow, exact)

    def add_outputs(
        self,
        stacked: tuple[Moments, Versions],
        first: jax.Array,
        flow: Flow,
        exact: Flow,
        lent: jax.Array,
    ) -> Moments:
        """Each expert's moments, for the layer that writes.

        Experts share no inner channels. So some tokens are lent to all of them, and `lent`,
        [tokens], is how much each counts.
        """
        totals, versions = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, bank_size(totals))
        lent *= (flow["mask"] * (flow["gates"] ** 2).mean(axis=-1)).ravel()

        def add(totals: Moments, tile: Tile) -> Moments:
            current, original = tile.of_expert(versions)
            own, gate, extra = tile.of_tokens((rows, tile.of_expert(gates), lent))
            counts = gate**2 + extra
            target = self._target(original, own, gate**3 / (counts + 1e-30)) - self._bias(original)
            inner = self.spec.inner(self.compute, current, own.inputs)
            terms = Terms(inner, target, own.weights * counts)
            return tile.update_expert(totals, self._add_terms(tile.of_expert(totals), terms))

        return fold_tiles(add, totals, (gates != 0) | (lent > 0), self._tile_size(flow))

    def add_losses(
        self,
        stacked: tuple[jax.Array, Versions],
        first: jax.Array,
        flow: Flow,
        exact: Flow,
        sensitivity: Sensitivity,
    ) -> jax.Array:
        """[experts]."""

        def add(total: jax.Array, versions: Versions, rows: Rows, gate: jax.Array) -> jax.Array:
            return total + self._errors(versions, rows, gate, sensitivity).sum()

        return self._fold_experts(add, *stacked, first, flow, exact)

    def add_overlaps(
        self, stacked: tuple[jax.Array, Versions], first: jax.Array, flow: Flow, exact: Flow
    ) -> jax.Array:
        """[experts, 2], for `unshrink`."""

        def add(total: jax.Array, versions: Versions, rows: Rows, gate: jax.Array) -> jax.Array:
            bias = self._bias(versions.original)
            wanted = self.spec.output(self.compute, versions.original, rows.exact_inputs) - bias
            present = self.spec.output(self.compute, versions.current, rows.inputs) - bias
            drift = gate[:, None] * rows.drift
            return total + overlaps(wanted, drift, present, rows.weights * gate**2)

        return self._fold_experts(add, *stacked, first, flow, exact)

    def output_errors(self, stacked: Versions, first: jax.Array, flow: Flow) -> Leaves:
        """By each kernel of `stacked.current`, which are packed: [experts].

        An expert that gets none of the first tokens is measured on all of them.
        """
        inputs = flow["normed"].reshape(-1, flow["normed"].shape[-1])[:_REPORTED_TOKENS]
        gates = self._gates(flow, first, bank_size(stacked)) + 1e-4 * flow["mask"].ravel()
        writer = kernel_of(self.spec.layers[-1])

        def measure(expert: tuple[Versions, jax.Array]) -> Leaves:
            (packed, original), gate = expert
            inner = self.spec.inner(self.compute, original | packed, inputs)
            errors = Leaves()
            for name, kernel in packed.items():
                own_inputs = inner if name == writer else inputs
                errors[name] = output_distance(kernel, original[name], gate * own_inputs)
            return errors

        return jax.lax.map(measure, (stacked, gates[:, :_REPORTED_TOKENS, None]))

    def train(
        self,
        recipe: block_ap.Recipe,
        stacked: tuple[block_ap.State, Leaves, Leaves],
        first: jax.Array,
        flow: Flow,
        exact: Flow,
        sensitivity: Sensitivity,
    ) -> block_ap.State:
        """One step of Block-AP. `stacked` has its state, its anchors, and the original weights."""
        state, anchors, original = stacked
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, bank_size(original))
        size = self._tile_size(flow)
        zeros = jnp.zeros((gates.shape[1], 1))

        def loss(variables: block_ap.Variables) -> jax.Array:
            trained = jax.vmap(partial(block_ap.weights_at, recipe))(anchors, variables)
            versions = Versions(original | trained, original)
            errors = add_expert_outputs(
                self._errors, size, zeros, versions, rows, gates, sensitivity
            )
            return errors.sum() / flow["mask"].sum()

        variables, _ = state
        return jax.vmap(partial(block_ap.update, recipe))(state, jax.grad(loss)(variables))

    def _fold_experts(
        self,
        add: Callable[..., Sums],
        totals: Sums,
        versions: Versions | None,
        first: jax.Array,
        flow: Flow,
        exact: Flow,
    ) -> Sums:
        """`add(total, versions, rows, gate)` adds some of one expert's tokens to its total."""
        rows = self._rows(flow, exact)
        gates = self._gates(flow, first, bank_size(totals))

        def add_tile(totals: Sums, tile: Tile) -> Sums:
            own, gate = tile.of_tokens((rows, tile.of_expert(gates)))
            total = add(tile.of_expert(totals), tile.of_expert(versions), own, gate)
            return tile.update_expert(totals, total)

        return fold_tiles(add_tile, totals, gates != 0, self._tile_size(flow))

    def _add_inputs(self, total: Moments, rows: Rows, counts: jax.Array) -> Moments:
        return self._add_terms(total, Terms(rows.inputs, rows.exact_inputs - rows.inputs, counts))

    def _add_terms(self, total: Moments, terms: Terms) -> Moments:
        """Each device has its experts whole, so their sums have one part."""
        return add_moments(total, jax.tree.map(lambda each: each[None], terms), self.compute)

    def _errors(
        self, versions: Versions, rows: Rows, gate: jax.Array, sensitivity: Sensitivity
    ) -> jax.Array:
        """[tokens, 1], of one expert."""
        target = jax.lax.stop_gradient(self._target(versions.original, rows, gate))
        output = self.spec.output(self.compute, versions.current, rows.inputs)
        counts = rows.weights * gate**2
        errors = token_errors(output, target, counts, self.loss, sensitivity, self.compute)
        return (counts * errors)[:, None]

    def _target(self, original: Leaves, rows: Rows, share: jax.Array) -> jax.Array:
        exact = self.spec.output(self.compute, original, rows.exact_inputs)
        return exact + share[:, None] * rows.drift

    def _bias(self, weights: Leaves) -> jax.Array | int:
        return weights.get(bias_of(self.spec.layers[-1]), 0)

    def _rows(self, flow: Flow, exact: Flow) -> Rows:
        squared_gates = (flow["gates"] ** 2).sum(axis=-1, keepdims=True)
        drift = (exact["hidden"] - flow["hidden"]) / (squared_gates + 1e-30)
        weights = token_weights(exact | {"hidden": exact[self.spec.stream]}, self.loss)
        by_sample = Rows(flow["normed"], exact["normed"], drift, weights)
        return jax.tree.map(lambda each: each.reshape(-1, *each.shape[2:]), by_sample)

    def _gates(self, flow: Flow, first: jax.Array, count: int) -> jax.Array:
        """[experts, tokens], with 0 where a token does not go to the expert."""
        return gates_by_expert(flow, first, count) * flow["mask"].ravel()

    def _tile_size(self, flow: Flow) -> int:
        return tile_size(flow["mask"].size, self.spec.active_share)
