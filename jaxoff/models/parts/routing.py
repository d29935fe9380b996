"""Choosing each token's experts. A router is never quantized, and computes in float32."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.parts.layers import ExactLinear, Flow
from jaxoff.models.parts.layout import attributes_named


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
        reachable = self.experts // groups * self.kept_groups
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
        """From logits, [..., experts], to each token's experts and gates, [..., per_token]."""
        if self.groups is None:
            scores = jax.nn.softmax(logits)
            chosen = jax.lax.top_k(logits, self.per_token)[1]
        else:
            scores = jax.nn.sigmoid(logits)
            chosen = jax.lax.top_k(self._within_best_groups(scores + correction), self.per_token)[1]
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
        if self.normalized:
            gates /= gates.sum(axis=-1, keepdims=True) + 1e-20
        return chosen, self.factor * gates

    def _within_best_groups(self, scores: jax.Array) -> jax.Array:
        """A group is as good as its two best experts."""
        if self.groups == self.kept_groups:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], self.groups, -1)
        two_best, _ = jax.lax.top_k(grouped, 2)
        _, best = jax.lax.top_k(two_best.sum(axis=-1), self.kept_groups)
        kept = (best[..., None] == jnp.arange(grouped.shape[-2])).any(axis=-2)
        return jnp.where(kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Router(ExactLinear):
    def __init__(self, width: int, routing: Routing, rngs: nnx.Rngs) -> None:
        super().__init__(width, routing.experts, use_bias=routing.bias, rngs=rngs)
        if routing.groups:
            self.e_score_correction_bias = nnx.Param(jnp.zeros(routing.experts))


def choose_experts(
    routing: Routing, router: Any, name: str, inputs: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`Routing.choose` by a `Router`, or by a user's module that stands in its place, `name`."""
    if not routing.groups:
        return routing.choose(router(inputs))
    corrections = attributes_named(router, "e_score_correction_bias")
    if len(corrections) != 1:
        raise JaxoffError(
            f"{name} holds {len(corrections)} variables named e_score_correction_bias; "
            "expected the one that corrects its choices. Wrap the router, or give its "
            "replacement that variable."
        )
    return routing.choose(router(inputs), corrections[0][...])


def by_token(array: jax.Array) -> jax.Array:
    """[..., channels] -> [tokens, channels]."""
    return array.reshape(-1, array.shape[-1])


def gates_by_expert(flow: Flow, first: jax.Array | int, count: int) -> jax.Array:
    """The gates of a bank, [count, tokens]. They are 0 where a token does not go to an expert."""
    numbers = (first + jnp.arange(count))[:, None, None]
    return jnp.where(by_token(flow["chosen"]) == numbers, by_token(flow["gates"]), 0).sum(axis=-1)
