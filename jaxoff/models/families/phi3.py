"""Phi-3 and Phi-4: Llama with one layer for q, k and v, and one for gate and up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.gguf.description import GGUFDescription
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.gguf.rope import LONG, SHORT
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.mlx.rope import ORIGINAL_LENGTH
from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.layers import Cache, Flow, Linear
from jaxoff.models.parts.mlp import MLPSpec
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.rope import Rope, rope_from_config, rope_settings
from jaxoff.models.parts.sublayer import Axis, Block


@dataclass(frozen=True)
class Phi3Spec(DecoderSpec):
    def mlp(self) -> MLPSpec:
        return replace(super().mlp(), readers=("gate_up_proj",), fused=2)


class FusedAttention(nnx.Module):
    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        linear = partial(Linear, use_bias=False, rngs=rngs)
        self.qkv_proj = linear(spec.width, (spec.heads + 2 * spec.kv_heads) * spec.head_dim)
        self.o_proj = linear(spec.heads * spec.head_dim, spec.width)

    def sublayer(self, block: Block, norm: str) -> Residual:
        inputs = {"self_attn.qkv_proj": Axis("kv_heads", self.spec.kv_heads)}
        mix = partial(self._mix, block.compute)
        return Residual(
            block, norm, inputs, mix, "self_attn.o_proj", Axis("heads", self.spec.heads)
        )

    def _mix(self, compute: Compute, flow: Flow, cache: Cache | None, qkv: jax.Array) -> jax.Array:
        spec = self.spec
        q, k, v = jnp.split(
            split_heads(qkv, spec.head_dim), [spec.heads, spec.heads + spec.kv_heads], axis=2
        )
        return spec.attention(compute)(flow, cache, spec.rotate(flow, q), spec.rotate(flow, k), v)


class Phi3DecoderLayer(LlamaDecoderLayer):
    attention_class = FusedAttention


class Phi3(Llama):
    model_type = "phi3"
    loaders = Loaders(came_as_own_code=True)
    torch_class = "Phi3ForCausalLM"
    block_class = Phi3DecoderLayer
    spec_class = Phi3Spec
    defaults: ClassVar = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }

    def _options(self) -> dict[str, Any]:
        return {}

    def _rope(self, head_dim: int) -> Rope:
        config: Mapping[str, Any] = self.config
        # Its earlier names.
        if (settings := rope_settings(config, self.max_positions))["kind"] in ("su", "yarn"):
            config = self.config | {"rope_scaling": settings | {"rope_type": "longrope"}}
        return rope_from_config(config, head_dim, self.max_positions, partial=True)

    def _window(self, block: int) -> int | None:
        return self._window_if(True)


class Phi3InGGUF(GGUFDescription):
    name = "phi3"
    model_types = ("phi3",)
    has_head_dim = False
    rope_tensors = (LONG, SHORT)
    names: ClassVar = GGUFDescription.names | {
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        key = "original_max_position_embeddings"
        return config | {key: config["rope_parameters"].get(key, config["max_position_embeddings"])}


class Phi3InMLX(MLXDescription):
    model_types = ("phi3",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")
    scalings = ("longrope",)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        settings = specs_of(architecture)[0].rope.settings
        return super().rope_entries(architecture) | {
            "partial_rotary_factor": settings["partial_rotary_factor"],
            ORIGINAL_LENGTH: settings["original"],
        }
