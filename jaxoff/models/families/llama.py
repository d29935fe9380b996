"""Llama: RMS norms, rotary grouped-query attention and a gated MLP. Mistral and Qwen are options of
it.
"""

from dataclasses import replace
from typing import Any, ClassVar

from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.family import Family
from jaxoff.models.gguf.description import GGUFDescription, read_biases, spec_of
from jaxoff.models.gguf.metadata import Entries, Metadata
from jaxoff.models.gguf.ollama import OllamaEngine
from jaxoff.models.gguf.rope import ALL_SCALINGS
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.parts.decoder import DecoderSpec, FinalNorm, RotaryAttention, TokenEmbedding
from jaxoff.models.parts.mlp import MLP
from jaxoff.models.parts.rope import Rope, rope_from_config
from jaxoff.models.parts.sparse_mlp import add_experts, expert_sublayers
from jaxoff.models.parts.sublayer import Block, Sublayer
from jaxoff.models.stage import Blueprint, Stage


class LlamaDecoderLayer(Block):
    """Attention, and then an MLP or a mixture of experts, each behind a norm."""

    aliases: ClassVar[tuple[str, ...]] = tuple(
        f"{name}DecoderLayer"
        for name in (
            "Mistral",
            "Qwen2",
            "Qwen3",
            "SmolLM3",
            "Granite",
            "GraniteMoe",
            "Mixtral",
            "Qwen3Moe",
            "Glm4Moe",
        )
    )
    attention_class: ClassVar[Any] = RotaryAttention

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()
        self.attention_name, attention = self._attention(spec, rngs)
        self.add(self.attention_name, attention)
        if spec.experts:
            add_experts(self, spec, spec.experts, rngs)
        else:
            self.add("mlp", MLP(spec.mlp(), rngs))

    def _attention(self, spec: Any, rngs: nnx.Rngs) -> tuple[str, nnx.Module]:
        return "self_attn", self.attention_class(spec, rngs)

    def sublayers(self) -> tuple[Sublayer, ...]:
        attention = self.part(self.attention_name).sublayer(self, "input_layernorm")
        norm = "post_attention_layernorm"
        if self.spec.experts:
            return attention, *expert_sublayers(self, norm, self.spec, self.spec.experts)
        return attention, self.spec.mlp().sublayer(self, norm)


class Llama(Family):
    """Also the base of the families whose configs have its keys."""

    model_type = "llama"
    torch_class = "LlamaForCausalLM"
    loaders = Loaders(gptq=True)
    embedding = "model.embed_tokens.embedding"
    tied_by_default = False
    base_prefix = "model."
    unused_tensors = r"(.*\.)?rotary_emb\.(inv_freq|cos_cached|sin_cached)"
    block_class: ClassVar[type[Block]] = LlamaDecoderLayer
    spec_class: ClassVar[type[DecoderSpec]] = DecoderSpec
    partial_rope: ClassVar[bool] = False

    def _describe(self) -> None:
        self.width = self.size("hidden_size")
        self.max_positions = self.size("max_position_embeddings", 2048)
        self.heads = self.size("num_attention_heads")
        options = self._options()
        head_dim = options.get("head_dim") or self.size("head_dim", self.width // self.heads)
        common = {
            "vocab_size": self.vocab_size,
            "width": self.width,
            "mlp_width": options.get("mlp_width") or self.size("intermediate_size"),
            "heads": self.heads,
            "kv_heads": self.size("num_key_value_heads", self.heads),
            "head_dim": head_dim,
            "activation": self.config.get("hidden_act", "silu"),
            "epsilon": float(self.config.get("rms_norm_eps", 1e-6)),
            "rope": self._rope(head_dim),
            "causal": self.causal,
            "norm_offset": self.norm_offset,
        }
        spec = self.spec_class(**common | options)
        depth = self.size("num_hidden_layers")
        specs = [
            replace(spec, window=self._window(index), **self._block_options(index))
            for index in range(depth)
        ]
        if uneven := [each.kv_heads for each in specs if self.heads % each.kv_heads]:
            raise JaxoffError(
                f"The model's config has {self.heads} heads, no multiple of its {uneven[0]} KV "
                "heads."
            )
        self.kv_width = max(each.kv_heads * each.head_dim for each in specs)
        routed = (self.width + 2 * each.experts.routing.per_token for each in specs if each.experts)
        self.extra_flow_width = max(routed, default=0)
        self.token_stages = self._stages(spec, specs)

    def _stages(self, spec: Any, block_specs: list[Any]) -> tuple[Stage, ...]:
        names = (f"model.layers.{index}" for index in range(len(block_specs)))
        return (
            Stage("model.embed_tokens", Blueprint(TokenEmbedding, spec), "model"),
            *(
                Stage(name, Blueprint(self.block_class, own), name)
                for name, own in zip(names, block_specs, strict=True)
            ),
            Stage("model.norm", Blueprint(FinalNorm, spec), "model"),
        )

    def _options(self) -> dict[str, Any]:
        """Fields of the spec, for all blocks."""
        return self._attention_biases() | {"mlp_bias": bool(self.config.get("mlp_bias"))}

    def _block_options(self, block: int) -> dict[str, Any]:
        return {}

    def _rope(self, head_dim: int) -> Rope:
        return rope_from_config(self.config, head_dim, self.max_positions, self.partial_rope)

    def _window(self, block: int) -> int | None:
        return None

    def _attention_biases(self) -> dict[str, Any]:
        return dict.fromkeys(("qkv_bias", "output_bias"), bool(self.config.get("attention_bias")))

    def _window_if(self, slides: Any) -> int | None:
        return (
            self.size("sliding_window")
            if slides and self.config.get("sliding_window") is not None
            else None
        )

    def _is_full_attention(
        self, block: int, by_default: bool, other: str = "sliding_attention"
    ) -> bool:
        """`by_default` holds where the config has no `layer_types`."""
        if not (kinds := self.config.get("layer_types")):
            return by_default
        if kinds[block] not in ("full_attention", other):
            raise JaxoffError(
                f"The model's config has {kinds[block]!r} in layer_types, which is not supported."
            )
        return kinds[block] == "full_attention"


class Mistral(Llama):
    model_type = "mistral"
    torch_class = "MistralForCausalLM"
    loaders = Loaders(gptq=True)
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    def _options(self) -> dict[str, Any]:
        if self.config.get("layer_types"):  # transformers makes another model of it, Ministral
            raise JaxoffError(
                "The model's config gives a mistral model layer_types, which is not supported."
            )
        return {}

    def _window(self, block: int) -> int | None:
        return self._window_if(True)


class Qwen2(Llama):
    model_type = "qwen2"
    torch_class = "Qwen2ForCausalLM"
    loaders = Loaders(gptq=True)
    defaults: ClassVar = {
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    def _options(self) -> dict[str, Any]:
        return {"qkv_bias": True}

    def _window(self, block: int) -> int | None:
        if not self.config.get("use_sliding_window"):
            return None
        return self._window_if(
            not self._is_full_attention(block, block < self.config.get("max_window_layers", 28))
        )


class Qwen3(Qwen2):
    model_type = "qwen3"
    torch_class = "Qwen3ForCausalLM"
    loaders = Loaders(gptq=True)
    defaults: ClassVar = Qwen2.defaults | {"head_dim": 128}

    def _options(self) -> dict[str, Any]:
        return self._attention_biases() | {"qk_norm": True}


class LlamaInGGUF(GGUFDescription):
    name = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama", "mistral")
    pairs_neighbours = True
    rope_tensors = ALL_SCALINGS

    def describe(self, architecture: Architecture) -> Entries:
        """It has the keys of llama.cpp's converter and no more, so that the header is no larger."""
        entries = super().describe(architecture) | {"vocab_size": architecture.vocab_size}
        spec = spec_of(architecture)
        if spec.heads * spec.head_dim == spec.width:
            del entries["attention.key_length"]
            del entries["attention.value_length"]
        return entries

    def read_config(self, metadata: Metadata) -> ModelConfig:
        return super().read_config(metadata) | self.read_options(metadata)

    def read_options(self, metadata: Metadata) -> ModelConfig:
        return read_biases(metadata)


class Qwen2InGGUF(GGUFDescription):
    name = "qwen2"
    model_types = ("qwen2",)
    ollama_poolings = ()
    has_head_dim = False


class Qwen3InGGUF(GGUFDescription):
    name = "qwen3"
    model_types = ("qwen3",)
    ollama_engine = OllamaEngine("qwen2")
    ollama_poolings = ("LAST", "MEAN", "CLS")


class LlamaInMLX(MLXDescription):
    model_types = ("llama",)
    stray_keys = ("layer_types",)


class MistralInMLX(MLXDescription):
    model_types = ("mistral",)
    fixed_keys: ClassVar = {"sliding_window": None}


class Qwen2InMLX(MLXDescription):
    model_types = ("qwen2",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")


class Qwen3InMLX(MLXDescription):
    model_types = ("qwen3",)
    ignored_keys = ("attention_bias", "mlp_bias")
