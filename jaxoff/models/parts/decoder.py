"""The parts of a decoder in Llama's manner, under Hugging Face's names."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.parts.attention import Attention, split_heads
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.layers import Cache, Embed, Flow, Linear, RMSNorm, replace_tokens
from jaxoff.models.parts.mlp import MLPSpec
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.rope import Rope
from jaxoff.models.parts.sublayer import Axis, Block


@dataclass(frozen=True)
class DecoderSpec:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    activation: str
    epsilon: float
    rope: Rope
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    causal: bool = True
    window: int | None = None  # keys that a query sees, its own among them
    score_scale: float | None = None  # by default 1 / sqrt(head_dim)
    score_cap: float | None = None
    norm_offset: float = 0
    embedding_scale: float = 1
    residual_multiplier: float = 1
    output_scale: float = 1  # of the last hidden state, which stands for one of the logits
    experts: ExpertsSpec | None = None  # in place of the MLP

    def norm(self, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.width, self.epsilon, self.norm_offset)

    def mlp(self) -> MLPSpec:
        mix = Gating(self.activation)
        return MLPSpec(
            self.width, self.mlp_width, mix, bias=self.mlp_bias, multiplier=self.residual_multiplier
        )

    def rotate(self, flow: Flow, heads: jax.Array) -> jax.Array:
        return self.rope.rotate(heads, flow["positions"], flow["mask"].sum(axis=1))

    def attention(self, compute: Compute) -> Attention:
        return Attention(
            compute,
            self.score_scale or self.head_dim**-0.5,
            self.causal,
            self.score_cap,
            self.window,
        )


class TokenEmbedding(nnx.Module):
    token_table = "embed_tokens.embedding"

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.embed_tokens = Embed(spec.vocab_size, spec.width, rngs=rngs)
        self.factor = spec.embedding_scale

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return replace_tokens(flow, self.embed_tokens(flow["tokens"]) * self.factor)


class FinalNorm(nnx.Module):
    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.norm = spec.norm()
        self.factor = spec.output_scale

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return flow | {"hidden": self.norm(flow["hidden"]) * self.factor}


class RotaryAttention(nnx.Module):
    """Grouped-query attention, as a block's `self_attn`."""

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        linear = partial(Linear, use_bias=spec.qkv_bias, rngs=rngs)
        self.q_proj = linear(spec.width, spec.heads * spec.head_dim)
        self.k_proj, self.v_proj = (
            linear(spec.width, spec.kv_heads * spec.head_dim) for _ in range(2)
        )
        self.o_proj = linear(spec.heads * spec.head_dim, spec.width, use_bias=spec.output_bias)
        if spec.qk_norm:
            self.q_norm = spec.norm(spec.head_dim)
            self.k_norm = spec.norm(spec.head_dim)

    def sublayer(
        self, block: Block, norm: str | None, kind: Callable[..., Residual] = Residual
    ) -> Residual:
        q, k, v, o = (f"self_attn.{letter}_proj" for letter in "qkvo")
        heads = Axis("heads", self.spec.heads)
        kv_heads = Axis("kv_heads", self.spec.kv_heads)
        inputs = {q: heads, k: kv_heads, v: kv_heads}
        mix = partial(self._mix, block.compute)
        return kind(
            block,
            norm,
            inputs,
            mix,
            o,
            heads,
            v,
            multiplier=self.spec.residual_multiplier,
            others=("self_attn",),
        )

    def _mix(self, compute: Compute, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, k, v = (split_heads(x, self.spec.head_dim) for x in qkv)
        if self.spec.qk_norm:
            q = self.q_norm(q)
            k = self.k_norm(k)
        return self._attention(compute)(
            flow, cache, self.spec.rotate(flow, q), self.spec.rotate(flow, k), v
        )

    def _attention(self, compute: Compute) -> Attention:
        return self.spec.attention(compute)
