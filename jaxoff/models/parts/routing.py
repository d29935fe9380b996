"""Choosing each token's experts. A router is never quantized, and computes in float32."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.parts.layers import ExactLinear


@dataclass(frozen=True)
class Routing:
    experts: int
    per_token: int
    normalized: bool = True  # a token's gates sum to 1, before the factor
    factor: float = 1
    bias: bool = False
    # As in DeepSeek-V3: sigmoid scores, a correction that counts only for the choice, and a choice
    # among groups first.
    groups: int | None = None
    kept_groups: int = 1

    def __post_init__(self) -> None:
        groups = self.groups or 1
        reachable = self.experts // (self.groups or 1) * self.kept_groups
        if (
            self.experts % groups
            or self.kept_groups > groups
            or (groups > 1 and self.experts < 2 * groups)
        ):
            raise JaxoffError(
                f"The model's config keeps {self.kept_groups} of {groups} groups of its "
                f"{self.experts} experts; expected equal groups of at least two."
            )
        if self.per_token > reachable:
            raise JaxoffError(
                f"The model's config gives a token {self.per_token} experts, of only {reachable}."
            )

    def choose(
        self, logits: jax.Array, correction: jax.Array | float = 0
    ) -> tuple[jax.Array, jax.Array]:
        """From [..., experts]: each token's experts and their gates, both [..., per_token]."""
        if self.groups is None:
            scores = jax.nn.softmax(logits)
            chosen = jax.lax.top_k(logits, self.per_token)[1]
        else:
            scores = jax.nn.sigmoid(logits)
            chosen = jax.lax.top_k(self._within_best_groups(scores + correction), self.per_token)[1]
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
        return chosen, self.factor * (
            gates / (gates.sum(axis=-1, keepdims=True) + 1e-20) if self.normalized else gates
        )

    def _within_best_groups(self, scores: jax.Array) -> jax.Array:
        """A group is as good as its two best experts."""
        if self.groups == self.kept_groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], self.groups, -1)
        best = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(axis=-1), self.kept_groups)[1]
        kept = (best[..., None] == jnp.arange(grouped.shape[-2])).any(axis=-2)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Router(ExactLinear):
    def __init__(self, width: int, routing: Routing, rngs: nnx.Rngs) -> None:
        super().__init__(width, routing.experts, use_bias=routing.bias, rngs=rngs)
        self.routing = routing
        if routing.groups:
            self.e_score_correction_bias = nnx.Param(jnp.zeros(routing.experts))

    def choose(self, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self.routing.choose(
            self(inputs), self.e_score_correction_bias[...] if self.routing.groups else 0
        )
