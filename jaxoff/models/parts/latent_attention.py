"""Multi-head latent attention (DeepSeek-AI, 2024): keys and values, and perhaps queries, pass a
narrow latent.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.layers import Cache, Flow, Linear, RMSNorm, call_linear
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.sublayer import Axis, Block, Problems, Terms
from jaxoff.quant.matmul import product, rounded_inputs, values_of

_LATENT_EPSILON = 1e-6  # transformers does not give these norms the config's
_Q, _Q_A, _Q_B, _KV_A, _KV_B, _O = (
    f"self_attn.{name}"
    for name in ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")
)


@dataclass(frozen=True, kw_only=True)
class LatentSpec(DecoderSpec):
    """`head_dim` counts the channels that RoPE turns, whose key all heads share."""

    q_rank: int | None
    kv_rank: int
    plain_dim: int  # a head's other channels of its query and key
    value_dim: int


class LatentAttention(nnx.Module):
    def __init__(self, spec: LatentSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        queries = spec.heads * (spec.plain_dim + spec.head_dim)
        plain, outer = (
            partial(Linear, use_bias=bias, rngs=rngs) for bias in (False, spec.qkv_bias)
        )
        if spec.q_rank is None:
            self.q_proj = plain(spec.width, queries)
        else:
            self.q_a_proj = outer(spec.width, spec.q_rank)
            self.q_b_proj = plain(spec.q_rank, queries)
            self.q_a_layernorm = RMSNorm(spec.q_rank, _LATENT_EPSILON)
        self.kv_a_proj_with_mqa = outer(spec.width, spec.kv_rank + spec.head_dim)
        self.kv_a_layernorm = RMSNorm(spec.kv_rank, _LATENT_EPSILON)
        self.kv_b_proj = plain(spec.kv_rank, spec.heads * (spec.plain_dim + spec.value_dim))
        self.o_proj = outer(spec.heads * spec.value_dim, spec.width)

    def sublayer(self, block: Block, norm: str) -> Residual:
        heads = Axis("heads", self.spec.heads)
        inputs = (
            {_Q: heads, _KV_A: None} if self.spec.q_rank is None else dict.fromkeys((_Q_A, _KV_A))
        )
        return _LatentResidual(
            block, norm, inputs, partial(self._mix, block.compute), _O, heads, others=("self_attn",)
        )

    def latents(self, q: jax.Array, kv: jax.Array) -> dict[str, jax.Array]:
        """By the layer that reads each."""
        queries = {} if self.spec.q_rank is None else {_Q_B: self.q_a_layernorm(q)}
        return queries | {_KV_B: self.kv_a_layernorm(kv[..., : self.spec.kv_rank])}

    def _mix(
        self, compute: Compute, flow: Flow, cache: Cache | None, q: jax.Array, kv: jax.Array
    ) -> jax.Array:
        spec = self.spec
        latents = self.latents(q, kv)
        q = call_linear(self.q_b_proj, latents[_Q_B], compute) if spec.q_rank else q
        q = split_heads(q, spec.plain_dim + spec.head_dim)
        turned_q, turned_k = (
            spec.rotate(flow, x[..., -spec.head_dim :]) for x in (q, kv[:, :, None])
        )
        q = q[..., : spec.plain_dim]
        attend = partial(spec.attention(compute), flow, cache)
        if cache is None:
            widened = call_linear(self.kv_b_proj, latents[_KV_B], compute)
            k, v = jnp.split(widened.reshape(*q.shape[:3], -1), [spec.plain_dim], -1)
            return attend(
                jnp.concatenate([q, turned_q], -1),
                jnp.concatenate([k, turned_k.repeat(spec.heads, 2)], -1),
                v,
            )
        # Only the latent is cached. So the keys' matrix moves over to the queries, and the values'
        # behind the sum.
        weight = self.kv_b_proj.weight
        matrices = values_of(weight).reshape(spec.kv_rank, spec.heads, -1).swapaxes(0, 1)
        latent = rounded_inputs(latents[_KV_B], weight)[:, :, None]
        q = _by_head(q, matrices[..., : spec.plain_dim].mT, compute)
        mixed = attend(
            jnp.concatenate([q, turned_q], -1), jnp.concatenate([latent, turned_k], -1), latent
        )
        return _by_head(mixed.reshape(q.shape), matrices[..., spec.plain_dim :], compute).reshape(
            *q.shape[:2], -1
        )


def _by_head(x: jax.Array, matrices: jax.Array, compute: Compute) -> jax.Array:
    """[batch, length, heads, in] times [heads, in, out]."""
    outputs = product(x.reshape(-1, *x.shape[2:]).swapaxes(0, 1), matrices, compute)
    return outputs.swapaxes(0, 1).reshape(*x.shape[:3], -1)


class _LatentResidual(Residual):
    """Its mix has layers of its own, which read the latents."""

    @property
    def _widening(self) -> tuple[str, ...]:
        return (_KV_B,) if _Q in self.inputs else (_Q_B, _KV_B)

    @property
    def problems(self) -> tuple[Problems, ...]:
        inputs, output = super().problems
        return (
            inputs,
            Problems(tuple((name,) for name in self._widening), self._pose_latents),
            output,
        )

    @property
    def axes(self) -> dict[str, tuple[Axis | None, Axis | None]]:
        return super().axes | dict.fromkeys(self._widening, (None, self.inner_axis))

    def _pose_latents(self, flow: Flow, before: Flow) -> list[Terms]:
        own, exact = (
            self.block.part("self_attn").latents(*self._project(each).values())
            for each in (flow, before)
        )
        return [Terms(own[name], exact[name] - own[name], flow["mask"]) for name in self._widening]
