"""DeepSeek-V3 and GLM-4.5, whose experts are alike."""

from typing import ClassVar

from jaxoff.formats.gguf.families.base import Config, Family, read_experts, spec_of, specs_of
from jaxoff.formats.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata, UnsupportedError
from jaxoff.formats.gguf.rope import AMPLITUDE, check_no_amplitude
from jaxoff.models.architecture import Architecture

_SOFTMAX = 1
_SIGMOID = 2
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"


class _GroupedExperts(Family):
    default_gating: ClassVar[int] = _SIGMOID
    names: ClassVar = Family.names | {
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{
            f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp"
            for part in ("gate", "up", "down")
        },
    }

    def describe(self, architecture: Architecture) -> Entries:
        if (experts := architecture.experts) is None:
            raise UnsupportedError("none of its blocks has experts")
        routing = experts.routing
        groups = {
            "expert_group_count": routing.groups,
            "expert_group_used_count": routing.kept_groups,
        }
        return (
            super().describe(architecture)
            | (groups if routing.groups != routing.kept_groups else {})
            | {
                "leading_dense_block_count": sum(
                    spec.experts is None for spec in specs_of(architecture)
                ),
                "expert_shared_count": experts.shared_width // experts.mlp_width,
                "expert_weights_scale": routing.factor,
                "expert_weights_norm": routing.normalized,
                "expert_gating_func": _SIGMOID,
            }
        )

    def read_config(self, metadata: Metadata) -> Config:
        if (metadata.size("expert_gating_func", 0, least=0) or self.default_gating) != _SIGMOID:
            raise UnsupportedError("its routers have no sigmoid, unlike DeepSeek-V3's")
        return (
            super().read_config(metadata)
            | read_experts(metadata, "n_routed_experts")
            | {
                "first_k_dense_replace": metadata.size("leading_dense_block_count", 0, least=0),
                "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
                "n_shared_experts": metadata.size("expert_shared_count"),
                "routed_scaling_factor": metadata.number("expert_weights_scale", 1.0),
                "norm_topk_prob": metadata.flag("expert_weights_norm", False),
                "n_group": metadata.size("expert_group_count", 1, least=0) or 1,
                "topk_group": metadata.size("expert_group_used_count", 1, least=0) or 1,
                "num_nextn_predict_layers": 0,
            }
        )


class DeepSeek(_GroupedExperts):
    """`kv_b_proj` is written whole. llama.cpp's newer layout transposes its keys' half, which would
    lose the grid.
    """

    name = "deepseek2"
    model_types = ("deepseek_v3",)
    default_gating = _SOFTMAX
    names: ClassVar = _GroupedExperts.names | {
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q_a", "q_b", "kv_b")},
        **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in ("q_a", "kv_a")},
    }

    def caveats(self, architecture: Architecture) -> list[str]:
        return [
            "llama.cpp will cache this model's whole keys and values, which take far more room "
            "than its latents."
        ]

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
        weight = spec.rope.settings.get("mscale_all_dim")
        return entries | ({_LOG_MULTIPLIER: 0.1 * weight} if weight else {})

    def read_head_dim(self, metadata: Metadata, default: int) -> int:
        return metadata.size("rope.dimension_count")

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        return heads

    def read_config(self, metadata: Metadata) -> Config:
        check_no_amplitude(metadata)
        config = super().read_config(metadata)
        weight = round(10 * metadata.number(_LOG_MULTIPLIER, 0), 6)
        if (rope := config["rope_parameters"])["rope_type"] == "yarn" and weight:
            rope |= {"mscale": weight, "mscale_all_dim": weight}
        elif rope["rope_type"] != "default":
            raise UnsupportedError(
                "under its RoPE scaling llama.cpp and transformers scale the scores differently"
            )
        if metadata.number("attention.temperature_scale", 0):
            raise UnsupportedError("its queries grow with their position, unlike DeepSeek-V3's")
        suffix = "_mla" * ("attention.key_length_mla" in metadata)
        keys = metadata.size(
            f"attention.key_length{suffix}", least=config["head_dim"] + 1, most=MAX_HEAD_DIM
        )
        # llama.cpp knows by the depth that the queries have no latent.
        is_lite = metadata.depth in (26, 27)
        return config | {
            "qk_rope_head_dim": config["head_dim"],
            "qk_nope_head_dim": keys - config["head_dim"],
            "v_head_dim": metadata.size(f"attention.value_length{suffix}", most=MAX_HEAD_DIM),
            "q_lora_rank": None
            if is_lite
            else metadata.size("attention.q_lora_rank", 0, least=0) or None,
            "kv_lora_rank": metadata.size("attention.kv_lora_rank"),
        }


class Glm4Moe(_GroupedExperts):
    name = "glm4moe"
    model_types = ("glm4_moe",)
    names: ClassVar = _GroupedExperts.names | {"post_attention_layernorm": "post_attention_norm"}

    def read_config(self, metadata: Metadata) -> Config:
        if "rope.dimension_sections" in metadata:
            raise UnsupportedError("its RoPE has sections for images, unlike GLM-4.5's")
        config = super().read_config(metadata)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        tensors = {"attention_bias": "blk.0.attn_q.bias", "use_qk_norm": "blk.0.attn_q_norm.weight"}
        return config | {key: metadata.has_tensor(name) for key, name in tensors.items()}
