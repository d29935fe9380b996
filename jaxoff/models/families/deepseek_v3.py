"""DeepSeek-V3: latent attention, and after a few dense blocks, routed experts in groups beside a
shared one.

GLM-4.5 has the same experts behind ordinary attention.
"""

import math
from dataclasses import replace
from typing import Any, ClassVar

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.latent_attention import LatentAttention, LatentSpec
from jaxoff.models.parts.rope import Rope, rope_settings
from jaxoff.models.parts.routing import Routing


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

    @property
    def carried_prefixes(self) -> tuple[str, ...]:
        """The layers that predict further tokens follow the last block."""
        extra = self.text_config.get(
            "num_nextn_predict_layers", self.text_config.get("num_mtp_layers", 1)
        )
        return tuple(f"model.layers.{len(self.blocks) + index}." for index in range(extra or 0))


class DeepseekV3DecoderLayer(LlamaDecoderLayer):
    attention_class = LatentAttention


class DeepseekV3(_GroupedExperts):
    model_type = family = "deepseek_v3"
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
    model_type = family = "glm4_moe"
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
