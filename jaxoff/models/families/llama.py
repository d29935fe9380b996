"""Llama: RMS norms, rotary grouped-query attention and a gated MLP. Mistral and Qwen are options of it."""

from dataclasses import replace
from typing import Any, ClassVar

from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.parts.decoder import DecoderSpec, FinalNorm, GatedMLP, RotaryAttention, TokenEmbedding
from jaxoff.models.parts.rope import rope_from_config
from jaxoff.models.parts.sublayer import Block, Sublayer
from jaxoff.models.stage import Blueprint, Stage


class LlamaDecoderLayer(Block):
    aliases = ("MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.input_layernorm, self.self_attn = spec.norm(), RotaryAttention(spec, rngs)
        self.post_attention_layernorm, self.mlp = spec.norm(), GatedMLP(spec, rngs)

    def sublayers(self) -> tuple[Sublayer, ...]:
        return self.self_attn.sublayer(self, "input_layernorm"), self.mlp.sublayer(self, "post_attention_layernorm")


class Llama(Architecture):
    """Also the base of the families whose configs have its keys."""

    model_type = family = "llama"
    torch_class = "LlamaForCausalLM"
    embedding = "model.embed_tokens.embedding"
    tied_by_default = False
    base_prefix = "model."
    unused_tensors = r"(.*\.)?rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    block_class: ClassVar[type[Block]] = LlamaDecoderLayer
    spec_class: ClassVar[type[DecoderSpec]] = DecoderSpec

    def _describe(self) -> None:
        self.width = self.size("hidden_size")
        self.max_positions = self.size("max_position_embeddings", 2048)
        heads = self.size("num_attention_heads")
        head_dim = self.size("head_dim", self.width // heads)
        spec = self.spec_class(
            vocab_size=self.vocab_size,
            width=self.width,
            mlp_width=self.size("intermediate_size"),
            heads=heads,
            kv_heads=self.size("num_key_value_heads", heads),
            head_dim=head_dim,
            epsilon=float(self.config.get("rms_norm_eps", 1e-6)),
            rope=rope_from_config(self.config, head_dim, self.max_positions),
            causal=self.causal,
            **{"activation": self.config.get("hidden_act", "silu")} | self._options(),
        )
        if heads % spec.kv_heads:
            raise JaxoffError(f"The model's config has {heads} heads, no multiple of its {spec.kv_heads} KV heads.")
        self.heads, self.kv_width = heads, spec.kv_heads * head_dim
        depth = self.size("num_hidden_layers")
        specs = {f"model.layers.{index}": replace(spec, window=self._window(index)) for index in range(depth)}
        self.token_stages = (
            Stage("model.embed_tokens", Blueprint(TokenEmbedding, spec), "model"),
            *(Stage(name, Blueprint(self.block_class, own), name) for name, own in specs.items()),
            Stage("model.norm", Blueprint(FinalNorm, spec), "model"),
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
