"""Qwen3.5: three blocks of linear attention to one of gated full attention, with an MLP or with
experts.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE, SEQUENCE_CLASSIFIER
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.multimodal import Multimodal
from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.delta_net import DeltaSpec, GatedDeltaNet
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.layers import Cache, Flow, Linear
from jaxoff.models.parts.routing import Routing


@dataclass(frozen=True)
class HybridSpec(DecoderSpec):
    delta: DeltaSpec | None = None  # in place of full attention


class GatedAttention(RotaryAttention):
    """Beside its query, each head has a gate for every channel of its output."""

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.q_proj = Linear(
            spec.width, 2 * spec.heads * spec.head_dim, use_bias=spec.qkv_bias, rngs=rngs
        )

    def _mix(self, compute: Compute, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, gate = jnp.split(split_heads(qkv[0], 2 * self.spec.head_dim), 2, axis=-1)
        mixed = super()._mix(compute, flow, cache, q, *qkv[1:])
        return mixed * jax.nn.sigmoid(gate).reshape(mixed.shape)


class Qwen3_5DecoderLayer(LlamaDecoderLayer):
    aliases = ("Qwen3_5MoeDecoderLayer",)
    attention_class = GatedAttention

    def _attention(self, spec: HybridSpec, rngs: nnx.Rngs) -> tuple[str, nnx.Module]:
        return (
            ("linear_attn", GatedDeltaNet(spec, spec.delta, rngs))
            if spec.delta
            else super()._attention(spec, rngs)
        )


class Qwen3_5Text(Llama):
    model_type = "qwen3_5_text"
    family = "qwen3_5"
    torch_class = "Qwen3_5ForCausalLM"
    class_stem = "Qwen3_5Text"
    other_classes = (BARE, SEQUENCE_CLASSIFIER)
    block_class = Qwen3_5DecoderLayer
    spec_class = HybridSpec
    partial_rope = True  # for text, the three axes of its multimodal RoPE have one position
    norm_offset = 1
    start_at_one = r".*\.linear_attn\.norm\.scale"
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32768,
        "partial_rotary_factor": 0.25,
    }

    def _options(self) -> dict[str, Any]:
        if not self.causal:
            raise JaxoffError(
                "The model's config sets is_causal to false, which linear attention cannot be."
            )
        return self._attention_biases() | {"qk_norm": True}

    def _block_options(self, block: int) -> dict[str, Any]:
        if self._is_full_attention(
            block, (block + 1) % self.size("full_attention_interval", 4) == 0, "linear_attention"
        ):
            return {}
        delta = DeltaSpec(
            key_heads=self.size("linear_num_key_heads", 16),
            value_heads=self.size("linear_num_value_heads", 32),
            key_dim=self.size("linear_key_head_dim", 128),
            value_dim=self.size("linear_value_head_dim", 128),
            taps=self.size("linear_conv_kernel_dim", 4),
        )
        if delta.value_heads % delta.key_heads:
            raise JaxoffError(
                "The model's config has linear_num_value_heads that are no multiple of its key "
                "heads."
            )
        self.state_size = delta.state_size
        return {"delta": delta}

    @property
    def carried_prefixes(self) -> tuple[str, ...]:
        return "mtp.", "model.visual."


class Qwen3_5MoeText(Qwen3_5Text):
    model_type = "qwen3_5_moe_text"
    family = "qwen3_5_moe"
    torch_class = "Qwen3_5MoeForCausalLM"
    class_stem = "Qwen3_5MoeText"
    other_classes = (BARE,)  # type: ignore[assignment]
    defaults: ClassVar = Qwen3_5Text.defaults | {"num_key_value_heads": 2}

    def _options(self) -> dict[str, Any]:
        experts = ExpertsSpec(
            Routing(self.size("num_experts", 256), self.size("num_experts_per_tok", 8)),
            self.size("moe_intermediate_size", 512),
            Gating(self.config.get("hidden_act", "silu")),
            shared="mlp.shared_expert",
            shared_width=self.size("shared_expert_intermediate_size", 512),
            shared_gate="mlp.shared_expert_gate",
        )
        return super()._options() | {"experts": experts, "mlp_width": experts.shared_width}


class Qwen3_5(Multimodal):
    model_type = "qwen3_5"
    text_type = "qwen3_5_text"
    torch_class = "Qwen3_5ForConditionalGeneration"
    tied_by_default = False


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe"
    text_type = "qwen3_5_moe_text"
    torch_class = "Qwen3_5MoeForConditionalGeneration"
