"""DeepSeek-V3: latent attention, and after a few dense blocks, routed experts in groups beside a
shared one.

GLM-4.5 has the same experts behind ordinary attention.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.gguf.description import GGUFDescription, Predictor, read_experts, spec_of
from jaxoff.models.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata, UnsupportedError
from jaxoff.models.gguf.ollama import OllamaEngine, older_llama_cpp_obstacle
from jaxoff.models.gguf.rope import AMPLITUDE, check_no_amplitude
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import MLXDescription, TakeDense, Tensors, expert_counts
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.latent_attention import LatentAttention, LatentSpec
from jaxoff.models.parts.rope import Rope, rope_settings
from jaxoff.models.parts.routing import Routing

# These are llama.cpp's numbers for a router's function.
_SOFTMAX = 1
_SIGMOID = 2
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_DEPTHS_WITHOUT_QUERY_LATENT = (26, 27)  # llama.cpp knows the Lite models by their depth alone.


class _GroupedExperts(Llama):
    aliases: ClassVar = {"num_local_experts": "n_routed_experts"}

    def _block_options(self, block: int) -> dict[str, Any]:
        if block < (self.config["first_k_dense_replace"] or 0):
            return {}
        routing = Routing(
            self.size("n_routed_experts"),
            self.size("num_experts_per_tok", 8),
            normalized=bool(self.config.get("norm_topk_prob", True)),
            factor=self.number("routed_scaling_factor"),
            groups=self.size("n_group"),
            kept_groups=self.size("topk_group"),
        )
        width = self.size("moe_intermediate_size")
        mix = Gating(self.config.get("hidden_act", "silu"))
        shared_width = width * self.size("n_shared_experts", 1)
        return {
            "experts": ExpertsSpec(
                routing, width, mix, shared="mlp.shared_experts", shared_width=shared_width
            )
        }

    def _carried_prefixes(self) -> tuple[str, ...]:
        """The layers that predict further tokens follow the last block."""
        extra = self.config.get("num_nextn_predict_layers", self.config.get("num_mtp_layers", 1))
        depth = self.size("num_hidden_layers")
        return tuple(f"model.layers.{depth + index}." for index in range(extra or 0))


class DeepseekV3DecoderLayer(LlamaDecoderLayer):
    attention_class = LatentAttention


class DeepseekV3(_GroupedExperts):
    model_type = "deepseek_v3"
    loaders = Loaders(came_as_own_code=True)
    torch_class = "DeepseekV3ForCausalLM"
    block_class = DeepseekV3DecoderLayer
    spec_class = LatentSpec
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "q_lora_rank": 1536,
        "first_k_dense_replace": 3,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
    }

    def _describe(self) -> None:
        super()._describe()
        self.kv_width = self.size("kv_lora_rank", 512) + self.size("qk_rope_head_dim", 64)

    def _options(self) -> dict[str, Any]:
        if self.size("num_key_value_heads", self.heads) != self.heads:
            raise JaxoffError(
                "The model's config has fewer num_key_value_heads than heads; latent attention "
                "has none."
            )
        turned = self.size("qk_rope_head_dim", 64)
        plain = self.size("qk_nope_head_dim", 128)
        rope = rope_settings(self.config, self.max_positions)
        gain = 1.0
        if rope["kind"] != "default" and rope.get("mscale_all_dim"):
            gain += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
        return self._attention_biases() | {
            "head_dim": turned,
            "plain_dim": plain,
            "value_dim": self.size("v_head_dim", 128),
            "q_rank": None if self.config["q_lora_rank"] is None else self.size("q_lora_rank"),
            "kv_rank": self.size("kv_lora_rank", 512),
            "score_scale": gain**2 * (turned + plain) ** -0.5,
        }

    def _rope(self, head_dim: int) -> Rope:
        return replace(
            super()._rope(head_dim), interleaved=bool(self.config.get("rope_interleave", True))
        )


class Glm4Moe(_GroupedExperts):
    model_type = "glm4_moe"
    torch_class = "Glm4MoeForCausalLM"
    other_classes = (BARE,)
    partial_rope = True
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 128,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.0,
    }

    def _options(self) -> dict[str, Any]:
        return {
            "qkv_bias": bool(self.config.get("attention_bias")),
            "qk_norm": bool(self.config.get("use_qk_norm")),
        }


class _GroupedExpertsInGGUF(GGUFDescription):
    default_gating: ClassVar[int] = _SIGMOID
    names: ClassVar = GGUFDescription.names | {
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        "mlp.shared_experts.gate_proj": "ffn_gate_shexp",
        "mlp.shared_experts.up_proj": "ffn_up_shexp",
        "mlp.shared_experts.down_proj": "ffn_down_shexp",
    }

    def describe(self, architecture: Architecture) -> Entries:
        experts = architecture.chain.experts
        if experts is None:
            raise UnsupportedError("none of its blocks has experts")
        routing = experts.routing
        entries = super().describe(architecture)
        if routing.groups != routing.kept_groups:
            entries["expert_group_count"] = routing.groups
            entries["expert_group_used_count"] = routing.kept_groups
        dense_blocks = [spec for spec in specs_of(architecture) if spec.experts is None]
        return entries | {
            "leading_dense_block_count": len(dense_blocks),
            "expert_shared_count": experts.shared_width // experts.mlp_width,
            "expert_weights_scale": routing.factor,
            "expert_weights_norm": routing.normalized,
            "expert_gating_func": _SIGMOID,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        gating = metadata.size("expert_gating_func", 0, least=0) or self.default_gating
        if gating != _SIGMOID:
            raise UnsupportedError("its routers have no sigmoid, unlike DeepSeek-V3's")
        config = super().read_config(metadata) | read_experts(metadata, "n_routed_experts")
        return config | {
            "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, least=0),
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
            "n_shared_experts": metadata.size("expert_shared_count"),
            "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
            "norm_topk_prob": metadata.flag("expert_weights_norm", False),
            "n_group": metadata.size("expert_group_count", 1, least=0) or 1,
            "topk_group": metadata.size("expert_group_used_count", 1, least=0) or 1,
            "num_nextn_predict_layers": 0,
        }


class DeepseekV3InGGUF(_GroupedExpertsInGGUF):
    """`kv_b_proj` is written whole.

    llama.cpp's newer layout transposes its keys' half, which would lose the grid. It
    drafts only with that layout, so the layer that predicts a further token is left out.
    """

    name = "deepseek2"
    model_types = ("deepseek_v3",)
    default_gating = _SOFTMAX
    ollama_engine: ClassVar[OllamaEngine] = OllamaEngine("deepseek-v3")
    ollama_poolings = ()
    names: ClassVar = _GroupedExpertsInGGUF.names | {
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    }

    def caveats(self, architecture: Architecture) -> list[str]:
        return [
            "llama.cpp will cache this model's whole keys and values, which take far more room "
            "than its latents."
        ]

    def ollama_obstacle(self, architecture: Architecture, splitting: str) -> str | None:
        """With another tokenizer than DeepSeek's, Ollama leaves this family to its llama.cpp."""
        if self.ollama_engine.takes(splitting) or not architecture.causal:
            if "expert_group_count" in self.describe(architecture):
                return "it chooses experts without regard to their groups"
            return super().ollama_obstacle(architecture, splitting)
        is_lite = len(architecture.chain.blocks) in _DEPTHS_WITHOUT_QUERY_LATENT
        if not spec_of(architecture).q_rank and not is_lite:
            return "it cannot load this model, whose queries have no latent"
        return older_llama_cpp_obstacle(splitting)

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        if spec.epsilon > 1e-5:
            raise UnsupportedError(
                "llama.cpp would give its latents' norms the rms_norm_eps of the others"
            )
        entries = super().describe(architecture) | {
            "attention.key_length": spec.plain_dim + spec.head_dim,
            "attention.value_length": spec.value_dim,
            "attention.q_lora_rank": spec.q_rank or 0,
            "attention.kv_lora_rank": spec.kv_rank,
        }
        entries.pop(AMPLITUDE, None)
        entries.setdefault("rope.scaling.factor", 1.0)  # Without it Ollama takes the log of 0.
        if weight := spec.rope.settings.get("mscale_all_dim"):
            entries[_LOG_MULTIPLIER] = 0.1 * weight
        return entries

    def read_head_dim(self, metadata: Metadata, default: int) -> int:
        return metadata.size("rope.dimension_count")

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        return heads

    def read_config(self, metadata: Metadata) -> ModelConfig:
        check_no_amplitude(metadata)
        config = super().read_config(metadata)
        rope = config["rope_parameters"]
        weight = round(10 * metadata.number(_LOG_MULTIPLIER, 0), 6)
        if rope["rope_type"] == "yarn" and weight:
            rope |= {"mscale": weight, "mscale_all_dim": weight}
        elif rope["rope_type"] != "default":
            raise UnsupportedError(
                "under its RoPE scaling llama.cpp and transformers scale the scores differently"
            )
        if metadata.number("attention.temperature_scale", 0):
            raise UnsupportedError("its queries grow with their position, unlike DeepSeek-V3's")
        suffix = ""
        if "attention.key_length_mla" in metadata:
            suffix = "_mla"
        rope_dim = config["head_dim"]
        keys = metadata.size(f"attention.key_length{suffix}", least=rope_dim + 1, most=MAX_HEAD_DIM)
        query_rank = None
        if metadata.depth not in _DEPTHS_WITHOUT_QUERY_LATENT:
            query_rank = metadata.size("attention.q_lora_rank", 0, least=0) or None
        return config | {
            "qk_rope_head_dim": rope_dim,
            "qk_nope_head_dim": keys - rope_dim,
            "v_head_dim": metadata.size(f"attention.value_length{suffix}", most=MAX_HEAD_DIM),
            "q_lora_rank": query_rank,
            "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        }


class Glm4MoeInGGUF(_GroupedExpertsInGGUF):
    name = "glm4moe"
    model_types = ("glm4_moe",)
    names: ClassVar = _GroupedExpertsInGGUF.names | {
        "post_attention_layernorm": "post_attention_norm"
    }

    def predictor(self, architecture: Architecture) -> Predictor:
        """Its copies of the token table and the head stay out: llama.cpp then takes the model's."""
        block = f"model.layers.{len(architecture.chain.blocks)}."
        modules = {name: block + name for name in ("eh_proj", "enorm", "hnorm")}
        return Predictor(block, modules | {"shared_head_norm": f"{block}shared_head.norm"}, {})

    def read_config(self, metadata: Metadata) -> ModelConfig:
        if "rope.dimension_sections" in metadata:
            raise UnsupportedError("its RoPE has sections for images, unlike GLM-4.5's")
        config = super().read_config(metadata)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config | {
            "attention_bias": metadata.has_tensor("blk.0.attn_q.bias"),
            "use_qk_norm": metadata.has_tensor("blk.0.attn_q_norm.weight"),
        }


class _GroupedExpertsInMLX(MLXDescription):
    def entries(self, architecture: Architecture) -> ModelConfig:
        config = architecture.text_config
        sizes = ("moe_intermediate_size", "n_group", "topk_group", "routed_scaling_factor")
        return {
            **super().entries(architecture),
            **expert_counts(architecture, "n_routed_experts"),
            **{key: config[key] for key in sizes},
            "first_k_dense_replace": config["first_k_dense_replace"] or 0,
            "n_shared_experts": config.get("n_shared_experts") or 1,
            "norm_topk_prob": bool(config.get("norm_topk_prob", True)),
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        }

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        config = super().as_computed(architecture)
        if config["num_experts_per_tok"] == 1:
            config["norm_topk_prob"] = False
        return config | {"tie_word_embeddings": False}


class DeepseekV3InMLX(_GroupedExpertsInMLX):
    """mlx-lm splits `kv_b_proj` by head and transposes one half, which it would round again."""

    model_types = ("deepseek_v3",)
    ignored_keys = ("head_dim", "mlp_bias")
    dense_layers = (".kv_b_proj",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return super().entries(architecture) | {
            "q_lora_rank": spec.q_rank,
            "kv_lora_rank": spec.kv_rank,
            "qk_rope_head_dim": spec.head_dim,
            "qk_nope_head_dim": spec.plain_dim,
            "v_head_dim": spec.value_dim,
        }

    def rebuilt(self, architecture: Architecture, tensors: Tensors, take: TakeDense) -> Tensors:
        spec = specs_of(architecture)[0]
        rebuilt = {}
        for block in architecture.chain.blocks:
            attention = f"{block.prefix}.self_attn"
            if f"{attention}.embed_q.weight" in tensors:
                keys = take(f"{attention}.embed_q", spec.plain_dim).swapaxes(1, 2)
                values = take(f"{attention}.unembed_out", spec.kv_rank)
                by_head = np.concatenate([keys, values], axis=1)
                rebuilt[f"{attention}.kv_b_proj.weight"] = by_head.reshape(-1, spec.kv_rank)
        return rebuilt


class Glm4MoeInMLX(_GroupedExpertsInMLX):
    model_types = ("glm4_moe",)
    ignored_keys = ("mlp_bias",)
    scalings = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return super().entries(architecture) | {
            "use_qk_norm": spec.qk_norm,
            "partial_rotary_factor": spec.rope.settings["partial_rotary_factor"],
        }
