"""gpt-oss: attention with sinks and a window in every other block, and experts with biases and a
clamped gate.
"""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.gguf.description import (
    Change,
    GGUFDescription,
    Swap,
    check_one_rope,
    read_experts,
    spec_of,
)
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.gguf.ollama import OllamaEngine
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import FULL, SLIDING, MLXDescription, expert_counts
from jaxoff.models.parts.attention import Attention
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.experts import ExpertsSpec
from jaxoff.models.parts.rope import Rope, rope_from_config
from jaxoff.models.parts.routing import Routing

_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


@dataclass(frozen=True)
class ClampedGating:
    """The gate's and the up projection's channels take turns."""

    alpha: float
    limit: float

    def __call__(self, both: jax.Array) -> jax.Array:
        gate = jnp.minimum(both[..., ::2], self.limit)
        up = jnp.clip(both[..., 1::2], -self.limit, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.alpha * gate)


class AttentionWithSinks(RotaryAttention):
    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.sinks = nnx.Param(jnp.zeros(spec.heads))

    def _attention(self, compute: Compute) -> Attention:
        return replace(super()._attention(compute), sinks=jnp.float32(self.sinks[...]))


class GptOssDecoderLayer(LlamaDecoderLayer):
    attention_class = AttentionWithSinks


class GptOss(Llama):
    model_type = "gpt_oss"
    torch_class = "GptOssForCausalLM"
    loaders = Loaders(compressed_tensors_fault="no loader is known to read its experts so")
    block_class = GptOssDecoderLayer
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    defaults: ClassVar = {
        "num_key_value_heads": 8,
        "head_dim": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "sliding_window": 128,
        "attention_bias": True,
    }

    def _options(self) -> dict[str, Any]:
        experts = ExpertsSpec(
            Routing(
                self.size("num_local_experts", 128), self.size("num_experts_per_tok", 4), bias=True
            ),
            self.size("intermediate_size"),
            ClampedGating(self.number("swiglu_alpha", 1.702), self.number("swiglu_limit", 7)),
            router="mlp.router",
            readers=("gate_up_proj",),
            bias=True,
            loads_apart=False,
            stacks_kernels=True,
        )
        return self._attention_biases() | {"experts": experts}

    def _rope(self, head_dim: int) -> Rope:
        config = self.config | {"rope_parameters": self.config.get("rope_parameters") or _ROPE}
        return rope_from_config(config, head_dim, self.max_positions)

    def _window(self, block: int) -> int | None:
        return self._window_if(not self._is_full_attention(block, block % 2 == 1))


class GptOssInGGUF(GGUFDescription):
    name = "gpt-oss"
    model_types = ("gpt_oss",)
    own_head = True
    window_period = 2
    ollama_engine = OllamaEngine("gpt-4o", yarn_weights=(1,))
    names: ClassVar = GGUFDescription.names | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    }

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """In transformers the gate's and the up projection's channels take turns."""
        if ".gate_up_proj." not in leaf:
            return Change()
        return Change(Swap((1, spec_of(architecture).mlp_width, 2, 1)))

    def caveats(self, architecture: Architecture) -> list[str]:
        if self.rope(architecture).settings["kind"] != "yarn":
            return []
        return [
            "llama.cpp rounds the ends of YaRN's ramp, which gpt-oss does not. As in every GGUF "
            "file of this family, some of its RoPE's frequencies will differ from the source's."
        ]

    def ollama_obstacle(self, architecture: Architecture, splitting: str) -> str | None:
        if self.rope(architecture).settings["kind"] == "linear":
            return "it takes every scaling of this family's RoPE for YaRN"
        return super().ollama_obstacle(architecture, splitting)

    def read_config(self, metadata: Metadata) -> ModelConfig:
        check_one_rope(metadata)
        config = super().read_config(metadata) | read_experts(metadata, "num_local_experts")
        if config["rope_parameters"]["rope_type"] == "yarn":
            # The family was trained so, though llama.cpp runs it otherwise, as `caveats` says.
            config["rope_parameters"]["truncate"] = False
        return config | {"intermediate_size": metadata.size("expert_feed_forward_length")}


class GptOssInMLX(MLXDescription):
    model_types = ("gpt_oss",)
    ignored_keys = ("attention_bias", "mlp_bias")
    fixed_keys: ClassVar = {"tie_word_embeddings": False}
    scalings = ("linear", "llama3", "yarn")
    kinds = (SLIDING, FULL)
    experts_module = "mlp.experts"

    def entries(self, architecture: Architecture) -> ModelConfig:
        entries = super().entries(architecture) | self.window_entries(architecture)
        return entries | expert_counts(architecture, "num_local_experts")

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        """Without any settings for RoPE, transformers would take YaRN."""
        return super().as_computed(architecture) | {"rope_parameters": {"rope_type": "default"}}
