"""Gemma 4's block: keys that later blocks reuse, experts beside the MLP, and a sublayer for
per-layer embeddings.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.experts import ROUTED, ExpertsSpec, RoutedExperts
from jaxoff.models.parts.layers import (
    Cache,
    Constant,
    ExactLinear,
    Flow,
    Linear,
    activation,
    inverse_size,
    without,
)
from jaxoff.models.parts.mlp import MLP
from jaxoff.models.parts.per_layer_inputs import PerLayerSpec
from jaxoff.models.parts.post_norm import PostNormResidual
from jaxoff.models.parts.sublayer import Axis, Block, Step, Sublayer


@dataclass(frozen=True, kw_only=True)
class Gemma4Spec(PerLayerSpec):
    keys_are_values: bool = False  # before their norms
    shares_as: str | None = None  # the entry of the flow in which it leaves its keys and values
    reuses: str | None = None  # and the one from which it takes them


class Gemma4Attention(nnx.Module):
    def __init__(self, spec: Gemma4Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        linear = partial(Linear, use_bias=spec.qkv_bias, rngs=rngs)
        self.q_proj = linear(spec.width, spec.heads * spec.head_dim)
        self.q_norm = spec.norm(spec.head_dim)
        self.o_proj = linear(spec.heads * spec.head_dim, spec.width)
        if not spec.reuses:
            self.k_proj = linear(spec.width, spec.kv_heads * spec.head_dim)
            self.k_norm = spec.norm(spec.head_dim)
        if not spec.reuses and not spec.keys_are_values:
            self.v_proj = linear(spec.width, spec.kv_heads * spec.head_dim)

    def sublayer(self, block: Block, norm: str, post_norm: str) -> Sublayer:
        heads = Axis("heads", self.spec.heads)
        kv_heads = Axis("kv_heads", self.spec.kv_heads)
        axes = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        inputs = {f"self_attn.{name}": axis for name, axis in axes.items() if hasattr(self, name)}
        kind = _Sharing if self.spec.shares_as else PostNormResidual
        mix = partial(self._mix, block.compute)
        return kind(
            block,
            norm,
            inputs,
            mix,
            "self_attn.o_proj",
            heads,
            post_norm=post_norm,
            others=("self_attn",),
        )

    def keys_and_values(self, flow: Flow, *projections: jax.Array) -> jax.Array:
        """[batch, length, kv_heads, 2 * head_dim]."""
        k, v = (split_heads(projections[at], self.spec.head_dim) for at in (0, -1))
        return jnp.concat(
            [self.spec.rotate(flow, self.k_norm(k)), v * inverse_size(v, self.spec.epsilon)],
            axis=-1,
        )

    def _mix(
        self, compute: Compute, flow: Flow, cache: Cache | None, q: jax.Array, *kv: jax.Array
    ) -> jax.Array:
        k, v = jnp.split(
            flow[self.spec.reuses] if self.spec.reuses else self.keys_and_values(flow, *kv),
            2,
            axis=-1,
        )
        q = self.spec.rotate(flow, self.q_norm(split_heads(q, self.spec.head_dim)))
        return self.spec.attention(compute)(flow, cache, q, k, v)


class _Sharing(PostNormResidual):
    def finish(self, flow: Flow, inner: jax.Array) -> Flow:
        attention = self.block.part("self_attn")
        _, *kv = self._project(flow).values()
        return super().finish(flow, inner) | {
            attention.spec.shares_as: attention.keys_and_values(flow, *kv)
        }


class Gemma4Router(nnx.Module):
    def __init__(self, spec: Gemma4Spec, experts: ExpertsSpec, rngs: nnx.Rngs) -> None:
        self.routing = experts.routing
        self.epsilon = spec.epsilon
        self.proj = ExactLinear(spec.width, experts.count, use_bias=False, rngs=rngs)
        self.scale = nnx.Param(jnp.ones(spec.width))
        self.per_expert_scale = nnx.Param(jnp.ones(experts.count))

    def choose(self, hidden: jax.Array) -> tuple[jax.Array, jax.Array]:
        normed = (
            hidden * inverse_size(hidden, self.epsilon) * self.scale[...] * hidden.shape[-1] ** -0.5
        )
        chosen, gates = self.routing.choose(self.proj(normed))
        return chosen, gates * jnp.asarray(self.per_expert_scale[...])[chosen]


class Gemma4TextDecoderLayer(Block):
    def __init__(self, spec: Gemma4Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.layer_scalar = nnx.Param(jnp.ones(1))
        self.self_attn = Gemma4Attention(spec, rngs)
        self.mlp = MLP(spec.mlp(), rngs)
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()
        self.pre_feedforward_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()
        if spec.experts:
            self.router = Gemma4Router(spec, spec.experts, rngs)
            self.experts = spec.experts.stack(spec.width)
            self.pre_feedforward_layernorm_2 = spec.norm()
            self.post_feedforward_layernorm_1 = spec.norm()
            self.post_feedforward_layernorm_2 = spec.norm()
        if spec.per_layer_width:
            self.index = Constant(jnp.zeros((), jnp.int32))
            self.post_per_layer_input_norm = spec.norm()
            self.per_layer_input_gate = Linear(
                spec.width, spec.per_layer_width, use_bias=False, rngs=rngs
            )
            self.per_layer_projection = Linear(
                spec.per_layer_width, spec.width, use_bias=False, rngs=rngs
            )

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(
            filter(None, ["per_layer" if self.spec.per_layer_width else None, self.spec.reuses])
        )

    def sublayers(self) -> tuple[Sublayer, ...]:
        attention = self.self_attn.sublayer(self, "input_layernorm", "post_attention_layernorm")
        scale = Step(
            self,
            lambda flow: flow | {"hidden": flow["hidden"] * self.layer_scalar[...]},
            others=("layer_scalar",),
        )
        return attention, *self._feed_forward(), *self._per_layer_input(), scale

    def _feed_forward(self) -> tuple[Sublayer, ...]:
        """With experts, the stream waits as "stream", and the hidden state sums the
        two branches.
        """
        if self.spec.experts is None:
            kind = partial(PostNormResidual, post_norm="post_feedforward_layernorm")
            return (self.spec.mlp().sublayer(self, "pre_feedforward_layernorm", kind),)

        def route(flow: Flow) -> Flow:
            stream = flow["hidden"]
            routed = self.pre_feedforward_layernorm_2(stream), *self.router.choose(stream)
            return (
                flow
                | dict(zip(ROUTED, routed, strict=True))
                | {"stream": stream, "hidden": jnp.zeros_like(stream)}
            )

        def normalize(flow: Flow) -> Flow:
            return without(flow, ROUTED) | {
                "hidden": self.post_feedforward_layernorm_2(flow["hidden"])
            }

        def join(flow: Flow) -> Flow:
            return without(flow, ["stream"]) | {
                "hidden": flow["stream"] + self.post_feedforward_layernorm(flow["hidden"])
            }

        kind = partial(PostNormResidual, post_norm="post_feedforward_layernorm_1", reads="stream")
        return (
            Step(self, route, others=("router", "pre_feedforward_layernorm_2")),
            RoutedExperts(self, self.spec.experts),
            Step(self, normalize, others=("post_feedforward_layernorm_2",)),
            self.spec.mlp().sublayer(self, "pre_feedforward_layernorm", kind),
            Step(self, join, others=("post_feedforward_layernorm",)),
        )

    def _per_layer_input(self) -> tuple[Sublayer, ...]:
        if not self.spec.per_layer_width:
            return ()

        def mix(flow: Flow, cache: Cache | None, gate: jax.Array) -> jax.Array:
            return activation(self.spec.activation)(gate) * jnp.take(
                flow["per_layer"], self.index[...], axis=2
            )

        axis = Axis("mlp", self.spec.per_layer_width)
        inputs = {"per_layer_input_gate": axis}
        output = "per_layer_projection"
        return (
            PostNormResidual(
                self, None, inputs, mix, output, axis, post_norm="post_per_layer_input_norm"
            ),
        )
