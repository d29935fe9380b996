"""Llama: RMS norms, rotary grouped-query attention and a gated MLP. Mistral and Qwen are options of it."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.parts.block import Axis, Block, Group, Sublayer
from jaxoff.models.parts.layers import (
    Cache,
    Embed,
    Flow,
    Linear,
    activation,
    attend_causally,
    replace_tokens,
    split_heads,
)
from jaxoff.models.parts.rope import Rope, rope_from_config
from jaxoff.models.stage import Blueprint, Stage


@dataclass(frozen=True)
class LlamaSpec:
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
    window: int | None = None  # keys that a query sees, its own among them


class LlamaEmbedding(nnx.Module):
    token_table = "embed_tokens.embedding"

    def __init__(self, spec: LlamaSpec, rngs: nnx.Rngs) -> None:
        self.embed_tokens = Embed(spec.vocab_size, spec.width, rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return replace_tokens(flow, self.embed_tokens(flow["tokens"]))


class LlamaDecoderLayer(Block):
    def __init__(self, spec: LlamaSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.act_fn = activation(spec.activation)
        attention = partial(Linear, use_bias=spec.qkv_bias, rngs=rngs)
        mlp = partial(Linear, use_bias=spec.mlp_bias, rngs=rngs)
        self.input_layernorm = nnx.RMSNorm(spec.width, epsilon=spec.epsilon, rngs=rngs)
        self.self_attn = Group(
            q_proj=attention(spec.width, spec.heads * spec.head_dim),
            k_proj=attention(spec.width, spec.kv_heads * spec.head_dim),
            v_proj=attention(spec.width, spec.kv_heads * spec.head_dim),
            o_proj=attention(spec.heads * spec.head_dim, spec.width, use_bias=spec.output_bias),
            **{
                name: nnx.RMSNorm(spec.head_dim, epsilon=spec.epsilon, rngs=rngs)
                for name in spec.qk_norm * ("q_norm", "k_norm")
            },
        )
        self.post_attention_layernorm = nnx.RMSNorm(spec.width, epsilon=spec.epsilon, rngs=rngs)
        self.mlp = Group(
            gate_proj=mlp(spec.width, spec.mlp_width),
            up_proj=mlp(spec.width, spec.mlp_width),
            down_proj=mlp(spec.mlp_width, spec.width),
        )

    def sublayers(self) -> tuple[Sublayer, ...]:
        qkv = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        heads, kv_heads = Axis("heads", self.spec.heads), Axis("kv_heads", self.spec.kv_heads)
        gate_up, mlp = ("mlp.gate_proj", "mlp.up_proj"), Axis("mlp", self.spec.mlp_width)
        return (
            Sublayer(
                "input_layernorm",
                qkv,
                self._attend,
                "self_attn.o_proj",
                (heads, kv_heads, kv_heads, heads),
                carrier=qkv[2],
            ),
            Sublayer("post_attention_layernorm", gate_up, self._gate, "mlp.down_proj", (mlp,) * 3, carrier=gate_up[1]),
        )

    def _attend(self, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, k, v = (split_heads(x, self.spec.head_dim) for x in qkv)
        if self.spec.qk_norm:
            q, k = self.part("self_attn.q_norm")(q), self.part("self_attn.k_norm")(k)
        q, k = (self.spec.rope.rotate(x, flow["positions"], flow["mask"].sum(axis=1)) for x in (q, k))
        return attend_causally(flow, cache, q, k, v, self.spec.head_dim**-0.5, window=self.spec.window)

    def _gate(self, flow: Flow, cache: Cache | None, gate: jax.Array, up: jax.Array) -> jax.Array:
        return self.act_fn(gate) * up


class LlamaFinalNorm(nnx.Module):
    def __init__(self, spec: LlamaSpec, rngs: nnx.Rngs) -> None:
        self.norm = nnx.RMSNorm(spec.width, epsilon=spec.epsilon, rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return flow | {"hidden": self.norm(flow["hidden"])}


class Llama(Architecture):
    model_type = family = "llama"
    torch_class = "LlamaForCausalLM"
    embedding = "model.embed_tokens.embedding"
    tied_by_default = False
    base_prefix = "model."
    unused_tensors = r".*\.rotary_emb\.inv_freq"
    defaults: ClassVar[dict[str, Any]] = {}  # what transformers takes for keys that a config leaves out

    def _describe(self) -> None:
        self.config = self.defaults | self.config
        self.width = self.size("hidden_size")
        self.max_positions = self.size("max_position_embeddings", 2048)
        heads = self.size("num_attention_heads")
        head_dim = self.size("head_dim", self.width // heads)
        spec = LlamaSpec(
            vocab_size=self.vocab_size,
            width=self.width,
            mlp_width=self.size("intermediate_size"),
            heads=heads,
            kv_heads=self.size("num_key_value_heads", heads),
            head_dim=head_dim,
            activation=self.config.get("hidden_act", "silu"),
            epsilon=float(self.config.get("rms_norm_eps", 1e-6)),
            rope=rope_from_config(self.config, head_dim, self.max_positions),
            **self._options(),
        )
        if heads % spec.kv_heads:
            raise JaxoffError(f"The model's config has {heads} heads, no multiple of its {spec.kv_heads} KV heads.")
        self.heads, self.kv_width = heads, spec.kv_heads * head_dim
        depth = self.size("num_hidden_layers")
        specs = {f"model.layers.{index}": replace(spec, window=self._window(index)) for index in range(depth)}
        self.decoder = (
            Stage("model.embed_tokens", Blueprint(LlamaEmbedding, spec), "model"),
            *(Stage(name, Blueprint(LlamaDecoderLayer, own), name) for name, own in specs.items()),
            Stage("model.norm", Blueprint(LlamaFinalNorm, spec), "model"),
        )

    def _options(self) -> dict[str, Any]:
        biased = bool(self.config.get("attention_bias"))
        return {"qkv_bias": biased, "output_bias": biased, "mlp_bias": bool(self.config.get("mlp_bias"))}

    def _window(self, block: int) -> int | None:
        return None


class Mistral(Llama):
    model_type = "mistral"
    torch_class = "MistralForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096}

    def _options(self) -> dict[str, Any]:
        if self.config.get("layer_types"):  # transformers makes another model of it, Ministral
            raise JaxoffError("The model's config gives a mistral model layer_types, which is not supported.")
        return {}

    def _window(self, block: int) -> int | None:
        return None if self.config["sliding_window"] is None else self.size("sliding_window")


class Qwen2(Llama):
    model_type = "qwen2"
    torch_class = "Qwen2ForCausalLM"
    defaults: ClassVar = {"num_key_value_heads": 32, "max_position_embeddings": 32768, "sliding_window": 4096}

    def _options(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def _window(self, block: int) -> int | None:
        if not self.config.get("use_sliding_window") or self.config["sliding_window"] is None:
            return None
        kinds = self.config.get("layer_types")
        slides = kinds[block] == "sliding_attention" if kinds else block >= self.config.get("max_window_layers", 28)
        return self.size("sliding_window") if slides else None


class Qwen3(Qwen2):
    model_type = "qwen3"
    torch_class = "Qwen3ForCausalLM"
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def _options(self) -> dict[str, Any]:
        biased = bool(self.config.get("attention_bias"))
        return {"qkv_bias": biased, "output_bias": biased, "qk_norm": True}
