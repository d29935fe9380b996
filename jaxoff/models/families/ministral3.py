"""Ministral 3: Mistral whose queries grow with the logarithm of their position."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.models.families.llama import LlamaDecoderLayer, Mistral
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.parts.rope import rope_settings


@dataclass(frozen=True, kw_only=True)
class Ministral3Spec(DecoderSpec):
    growth: float
    period: int


class GrowingAttention(RotaryAttention):
    spec: Ministral3Spec

    def _mix(self, compute: Compute, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        factor = 1 + self.spec.growth * jnp.log1p(flow["positions"] // self.spec.period)
        return super()._mix(compute, flow, cache, qkv[0] * factor[..., None], *qkv[1:])


class Ministral3DecoderLayer(LlamaDecoderLayer):
    attention_class = GrowingAttention


class Ministral3(Mistral):
    model_type = family = "ministral3"
    torch_class = "Ministral3ForCausalLM"
    block_class = Ministral3DecoderLayer
    spec_class = Ministral3Spec
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
    }

    def _options(self) -> dict[str, Any]:
        if "llama_4_scaling_beta" not in (rope := rope_settings(self.config, self.max_positions)):
            raise JaxoffError(
                "The model's config lacks the llama_4_scaling_beta of its rope_parameters."
            )
        return {"growth": float(rope["llama_4_scaling_beta"]), "period": int(rope["original"])}
