"""Llama, and the families that differ from it in a few keys."""

from typing import ClassVar

from jaxoff.formats.gguf.families.base import Config, Family, read_experts, spec_of
from jaxoff.formats.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.formats.gguf.rope import DIVISORS, LONG, ORIGINAL, SHORT, plain_rope, yarn_gain
from jaxoff.models.architecture import Architecture

_ALL_SCALINGS = (DIVISORS, LONG, SHORT)


def _read_biases(metadata: Metadata) -> Config:
    tensors = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return {key: metadata.has_tensor(name) for key, name in tensors.items()}


class Llama(Family):
    name = "llama"
    model_types = ("llama", "mistral", "mixtral")
    pairs_neighbours = True
    rope_tensors = _ALL_SCALINGS
    names: ClassVar = Family.names | {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "experts.w1": "ffn_gate_exps",
        "experts.w2": "ffn_down_exps",
        "experts.w3": "ffn_up_exps",
    }

    def describe(self, architecture: Architecture) -> Entries:
        """With the keys of llama.cpp's converter and no more, so that the header is no larger."""
        entries = super().describe(architecture) | {"vocab_size": architecture.vocab_size}
        spec = spec_of(architecture)
        if spec.heads * spec.head_dim == spec.width:
            del entries["attention.key_length"], entries["attention.value_length"]
        return entries

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        if metadata.size("expert_count", 0, least=0):
            return config | read_experts(metadata, "num_local_experts") | {"model_type": "mixtral"}
        return config | _read_biases(metadata)


class SmolLM3(Family):
    name = "smollm3"
    model_types = ("smollm3",)
    pairs_neighbours = True

    def read_config(self, metadata: Metadata) -> Config:
        return super().read_config(metadata) | {"no_rope_layer_interval": 4}


class Ministral3(Family):
    name = "mistral3"
    model_types = ("ministral3",)
    pairs_neighbours = True
    rope_tensors = _ALL_SCALINGS

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        given = {key: spec.rope.settings.get(key) for key in ("beta_fast", "beta_slow")}
        betas = {f"rope.scaling.yarn_{key}": float(value) for key, value in given.items() if value}
        return (
            super().describe(architecture)
            | betas
            | {"attention.temperature_scale": spec.growth, ORIGINAL: spec.period}
        )

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        rope = config["rope_parameters"]
        if rope["rope_type"] == "yarn":
            rope["beta_fast"] = metadata.number("rope.scaling.yarn_beta_fast", 32.0)
            rope["beta_slow"] = metadata.number("rope.scaling.yarn_beta_slow", 1.0)
            if weight := metadata.number("rope.scaling.yarn_log_multiplier", 0):
                amplitude = rope.get("attention_factor", yarn_gain(rope["factor"]))
                rope["attention_factor"] = amplitude / yarn_gain(rope["factor"], weight)
        original = (
            metadata.size(ORIGINAL, 0, least=0, most=2**31) or config["max_position_embeddings"]
        )
        rope["original_max_position_embeddings"] = original
        growth = metadata.number("attention.temperature_scale", 0.0)
        return config | {
            "rope_parameters": rope | {"llama_4_scaling_beta": growth},
            "sliding_window": None,
        }


class Granite(Family):
    name = "granite"
    model_types = ("granite",)
    pairs_neighbours = True
    rope_tensors = _ALL_SCALINGS
    names: ClassVar = Family.names | {"block_sparse_moe.router": "ffn_gate_inp"}

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        scales = {
            "attention.scale": spec.score_scale,
            "embedding_scale": spec.embedding_scale,
            "residual_scale": spec.residual_multiplier,
            "logit_scale": 1 / spec.output_scale,
        }
        return super().describe(architecture) | scales

    def read_config(self, metadata: Metadata) -> Config:
        if not metadata.flag("rope.scaling.finetuned", True):
            raise UnsupportedError("it is a Granite without RoPE")
        config = super().read_config(metadata) | _read_biases(metadata)
        if metadata.size("expert_count", 0, least=0):
            config |= read_experts(metadata, "num_local_experts") | {"model_type": "granitemoe"}
        return config | {
            "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
            "embedding_multiplier": metadata.number("embedding_scale", 1.0),
            "residual_multiplier": metadata.number("residual_scale", 1.0),
            "logits_scaling": metadata.number("logit_scale"),
        }


class GraniteMoe(Granite):
    name = "granitemoe"
    model_types = ("granitemoe",)


class Olmo3(Family):
    name = "olmo2"
    model_types = ("olmo3",)
    own_head = True
    has_head_dim = False
    window_period = 4
    names: ClassVar = Family.names | {
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        full = config["rope_parameters"]
        return config | {
            "rope_parameters": {
                "full_attention": full,
                "sliding_attention": plain_rope(full["rope_theta"]),
            }
        }


class Phi3(Family):
    name = "phi3"
    model_types = ("phi3",)
    has_head_dim = False
    rope_tensors = (LONG, SHORT)
    names: ClassVar = Family.names | {
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        key = "original_max_position_embeddings"
        return config | {key: config["rope_parameters"].get(key, config["max_position_embeddings"])}
