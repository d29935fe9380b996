"""Routed experts: each token passes a few of many gated MLPs, whose outputs its router weighs."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.parts.sublayer import Axis, Folding, Problems, Sublayer, Terms


@dataclass(frozen=True)
class RoutedExperts(Sublayer):
    """Every expert runs on every token, and a gate of 0 discards its output. The router is never quantized."""

    router: str
    experts: tuple[tuple[str, str, str], ...]  # each one's gate, up and down layers
    per_token: int
    activation: Callable[[jax.Array], jax.Array]
    axis: Axis

    @property
    def problems(self) -> tuple[Problems, ...]:
        reading = Problems(tuple((gate, up) for gate, up, _ in self.experts), self._pose_inputs)
        return reading, Problems(tuple((down,) for *_, down in self.experts), self._pose_outputs, writes=True)

    @property
    def axes(self) -> dict[str, tuple[Axis | None, Axis | None]]:
        axes = ((None, self.axis), (None, self.axis), (self.axis, None))
        return {layer: pair for layers in self.experts for layer, pair in zip(layers, axes, strict=True)}

    @property
    def parts(self) -> tuple[str, ...]:
        return (*super().parts, self.router)

    def inner(self, flow: Flow, cache: Cache | None = None) -> list[jax.Array]:
        normed, linear = self.normalize(flow), self.block.linear
        return [self.activation(linear(gate, normed)) * linear(up, normed) for gate, up, _ in self.experts]

    def finish(self, flow: Flow, inner: list[jax.Array]) -> Flow:
        return flow | {"hidden": flow["hidden"] + (self._gates(flow)[..., None] * self._outputs(inner)).sum(axis=0)}

    def foldings(self) -> tuple[Folding, ...]:
        """None into the norm, which the router reads too."""
        pairs = (((f"{up}.bias", f"{up}.kernel"), (f"{down}.kernel",)) for _, up, down in self.experts)
        return tuple(Folding(makers, readers, self.axis.units) for makers, readers in pairs)

    def folded_channels(self, flow: Flow, inner: list[jax.Array]) -> list[jax.Array]:
        return [channels * gate[..., None] for channels, gate in zip(inner, self._gates(flow), strict=True)]

    def _gates(self, flow: Flow) -> jax.Array:
        """[experts, batch, length]: the softmax over each token's chosen experts, and 0 for the others."""
        logits, chosen = jax.lax.top_k(self.block.linear(self.router, self.normalize(flow)), self.per_token)
        return (jax.nn.one_hot(chosen, len(self.experts), axis=0) * jax.nn.softmax(logits)).sum(axis=-1)

    def _outputs(self, inner: list[jax.Array]) -> jax.Array:
        return jnp.stack([self.block.linear(down, x) for (*_, down), x in zip(self.experts, inner, strict=True)])

    def _pose_inputs(self, flow: Flow, before: Flow) -> list[Terms]:
        inputs = self.normalize(flow)
        drift = self.normalize(before) - inputs
        return [Terms(inputs, drift, flow["mask"] * gate**2) for gate in self._gates(flow)]

    def _pose_outputs(self, flow: Flow, after: Flow, inner: list[jax.Array], token_weights: jax.Array) -> list[Terms]:
        """A token's experts share what the stream would miss, by the least change that makes up for all of it."""
        gates, outputs = self._gates(flow), self._outputs(inner)
        miss = after["hidden"] - self.finish(flow, inner)["hidden"]
        targets = outputs + (gates / (gates**2).sum(axis=0))[..., None] * miss
        return list(map(Terms, inner, targets, token_weights * gates**2))
