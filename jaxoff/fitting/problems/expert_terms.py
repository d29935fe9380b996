"""What a routed expert should compute, and the sums over its tokens that follow from that.

Each expert is a problem of its own, so a result does not depend on which are fitted together.

From the quantized stream's inputs, an expert should give what it gives at full precision from the
full-precision ones. A token's experts also make up for the stream's drift, by the least change that
covers all of it. A token counts by the square of its gate.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.fitting import block_ap
from jaxoff.fitting.loss import (
    Sensitivity,
    output_distance,
    relative_distance,
    softened,
    token_errors,
    without_outliers,
)
from jaxoff.fitting.problems.moments import Moments, add_moments
from jaxoff.fitting.unshrinking import overlaps
from jaxoff.models.names import Leaves, bias_of, kernel_of
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.sublayer import Terms
from jaxoff.quant.matmul import matmul, values_of


class Versions(NamedTuple):
    """An expert's weights."""

    current: Leaves
    original: Leaves  # at full precision


class Tile(NamedTuple):
    """Some tokens of one expert. Each is [tokens, ...].

    Without a second stream, `inputs` are at full precision, and there is no drift.
    """

    inputs: jax.Array
    gates: jax.Array
    weights: jax.Array  # how much each token's error counts
    exact_inputs: jax.Array | None = None
    drift: jax.Array | None = None  # of the stream, over the sum of the token's squared gates


@dataclass(frozen=True)
class ExpertTerms:
    """Each method handles one tile of one expert."""

    spec: ExpertsSpec
    compute: Compute
    loss: Loss

    def add_inputs(self, total: Moments, tile: Tile) -> Moments:
        """The moments for the layers that read."""
        inputs = tile.inputs.astype(jnp.float32)
        misses = self._exact_inputs(tile) - inputs
        return self._add_terms(total, Terms(inputs, misses, tile.gates**2))

    def add_inner(self, total: Moments, versions: Versions, tile: Tile) -> Moments:
        """The moments for the layer that writes."""
        inner = self.spec.inner(self.compute, versions.current, tile.inputs)
        wanted = self.spec.inner(self.compute, versions.original, self._exact_inputs(tile))
        writer = values_of(versions.original[kernel_of(self.spec.layers[-1])])
        misses = matmul(wanted - inner, writer, self.compute) + self._drift(tile)
        misses = without_outliers(misses, self._real_weights(tile))
        return self._add_terms(total, Terms(inner, misses, tile.weights * tile.gates**2))

    def add_loss(
        self, sensitivity: Sensitivity, total: jax.Array, versions: Versions, tile: Tile
    ) -> jax.Array:
        target = jax.lax.stop_gradient(self._target(versions.original, tile))
        output = self.spec.output(self.compute, versions.current, tile.inputs)
        weights = self._real_weights(tile)
        errors = token_errors(output, target, weights, self.loss, sensitivity, self.compute)
        return total + (tile.gates**2 * softened(errors, weights, self.loss)).sum()

    def add_overlaps(self, total: jax.Array, versions: Versions, tile: Tile) -> jax.Array:
        """[2], for `unshrink`."""
        bias = self._bias(versions.original)
        wanted = self.spec.output(self.compute, versions.original, self._exact_inputs(tile)) - bias
        present = self.spec.output(self.compute, versions.current, tile.inputs) - bias
        return total + overlaps(
            wanted, self._drift(tile), present, self._real_weights(tile), tile.gates
        )

    def layer_errors(self, versions: Versions, tile: Tile | None) -> dict[str, Leaves]:
        """The report's, by each kernel of `versions.current`, which are packed."""
        packed, original = versions
        errors = {x: {"error": relative_distance(packed[x], original[x])} for x in packed}
        if tile is None:
            return errors
        inner = self.spec.inner(self.compute, original | packed, tile.inputs)
        for name, kernel in packed.items():
            inputs = inner if name == kernel_of(self.spec.layers[-1]) else tile.inputs
            errors[name]["output_error"] = output_distance(
                kernel, original[name], tile.gates[:, None] * inputs
            )
        return errors

    def train(
        self,
        recipe: block_ap.Recipe,
        sensitivity: Sensitivity,
        state: block_ap.State,
        anchors: Leaves,
        original: Leaves,
        tile: Tile,
    ) -> block_ap.State:
        """One step of Block-AP."""

        def loss(variables: block_ap.Variables) -> jax.Array:
            versions = Versions(
                original | block_ap.weights_at(recipe, anchors, variables), original
            )
            return self.add_loss(sensitivity, jnp.float32(0), versions, tile) / len(tile.gates)

        variables, _ = state
        return block_ap.update(recipe, state, jax.grad(loss)(variables))

    def _add_terms(self, total: Moments, terms: Terms) -> Moments:
        """Each device has its expert whole, so the sums have one part."""
        return add_moments(total, jax.tree.map(lambda each: each[None], terms), self.compute)

    def _real_weights(self, tile: Tile) -> jax.Array:
        """0 for the tokens that only fill the tile."""
        return jnp.where(tile.gates != 0, tile.weights, 0)

    def _target(self, original: Leaves, tile: Tile) -> jax.Array:
        exact = self.spec.output(self.compute, original, self._exact_inputs(tile))
        return exact + self._drift(tile)

    def _exact_inputs(self, tile: Tile) -> jax.Array:
        return tile.inputs if tile.exact_inputs is None else tile.exact_inputs

    def _drift(self, tile: Tile) -> jax.Array:
        """This expert's share of it."""
        return jnp.float32(0) if tile.drift is None else tile.gates[:, None] * tile.drift

    def _bias(self, weights: Leaves) -> jax.Array | int:
        return weights.get(bias_of(self.spec.layers[-1]), 0)
