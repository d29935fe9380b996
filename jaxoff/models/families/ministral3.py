"""Ministral 3: Mistral whose queries grow with the logarithm of their position."""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import LlamaDecoderLayer, Mistral
from jaxoff.models.gguf.description import GGUFDescription, spec_of
from jaxoff.models.gguf.metadata import Entries, Metadata
from jaxoff.models.gguf.ollama import OllamaEngine, has_gain
from jaxoff.models.gguf.rope import ALL_SCALINGS, ORIGINAL
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.mlx.rope import ORIGINAL_LENGTH, rope_parameters
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.parts.rope import rope_settings, yarn_gain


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
    model_type = "ministral3"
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


class Ministral3InGGUF(GGUFDescription):
    name = "mistral3"
    model_types = ("ministral3",)
    pairs_neighbours = True
    rope_tensors = ALL_SCALINGS
    ollama_engine = OllamaEngine("tekken", yarn_weights=(0, 1))

    def describe(self, architecture: Architecture) -> Entries:
        """Each setting has one key for llama.cpp, and another for Ollama."""
        spec = spec_of(architecture)
        entries = super().describe(architecture)
        for key in ("beta_fast", "beta_slow"):
            if beta := spec.rope.settings.get(key):
                entries[f"rope.scaling.yarn_{key}"] = float(beta)
                entries[f"rope.scaling.{key}"] = float(beta)
        if spec.rope.settings["kind"] == "yarn" and has_gain(spec.rope, weight=0):
            # Ollama leaves out YaRN's attention factor if it finds both, whatever their values.
            entries["rope.scaling.mscale"] = 1.0
            entries["rope.scaling.mscale_all_dim"] = 1.0
        return entries | {
            "attention.temperature_scale": spec.growth,
            "rope.scaling_beta": float(spec.growth),
            ORIGINAL: spec.period,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        rope = config["rope_parameters"]
        if rope["rope_type"] == "yarn":
            rope["beta_fast"] = metadata.number("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = metadata.number("rope.scaling.yarn_beta_slow", 1.0)
            if weight := metadata.number("rope.scaling.yarn_log_multiplier", 0):
                amplitude = rope.get("attention_factor", yarn_gain(rope["factor"]))
                rope["attention_factor"] = amplitude / yarn_gain(rope["factor"], weight)
        original = metadata.size(ORIGINAL, 0, least=0, most=2**31)
        rope["original_max_position_embeddings"] = original or config["max_position_embeddings"]
        rope["llama_4_scaling_beta"] = metadata.number("attention.temperature_scale", 0.0)
        return config | {"sliding_window": None}


class Ministral3InMLX(MLXDescription):
    model_types = ("ministral3",)
    ignored_keys = ("attention_bias", "mlp_bias")
    stray_keys = ("layer_types",)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return {"rope_parameters": rope_parameters(spec.rope) | {ORIGINAL_LENGTH: spec.period}}
