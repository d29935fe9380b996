"""Gemma 2, 3 and 4."""

from typing import ClassVar

import numpy as np

from jaxoff.formats.gguf.families.base import (
    PATTERN,
    WINDOW,
    Config,
    Family,
    check_one_rope,
    spec_of,
    specs_of,
)
from jaxoff.formats.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata, UnsupportedError
from jaxoff.formats.gguf.rope import DIVISORS, check_no_amplitude, divisors_of, plain_rope
from jaxoff.models.architecture import Architecture

_WINDOW_THETA = "rope.freq_base_swa"
_LOGIT_CAP = "final_logit_softcapping"
_SCORE_CAP = "attn_logit_softcapping"


class _Gemma(Family):
    names: ClassVar = Family.names | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def describe(self, architecture: Architecture) -> Entries:
        cap = architecture.logit_cap
        return super().describe(architecture) | ({_LOGIT_CAP: cap} if cap else {})


def _read_score_scale(config: Config, depth_of_27b: int) -> Config:
    """No key has it. llama.cpp knows the one model that differs by its depth."""
    is_27b = config["num_hidden_layers"] == depth_of_27b
    return {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if is_27b
        else config["head_dim"]
    }


def _describe_window_rope(architecture: Architecture) -> Entries:
    ropes = [spec.rope for spec in specs_of(architecture) if spec.window]
    return {_WINDOW_THETA: float(ropes[0].settings["rope_theta"])} if ropes else {}


def _read_both_ropes(metadata: Metadata, config: Config) -> Config:
    check_no_amplitude(metadata)
    sliding = plain_rope(metadata.number(_WINDOW_THETA, 1e4))
    return {
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": sliding,
        }
    }


class Gemma2(_Gemma):
    name = "gemma2"
    model_types = ("gemma2",)
    own_head = False
    window_period = 2

    def describe(self, architecture: Architecture) -> Entries:
        cap = spec_of(architecture).score_cap
        return super().describe(architecture) | ({_SCORE_CAP: cap} if cap else {})

    def read_config(self, metadata: Metadata) -> Config:
        check_one_rope(metadata)
        metadata.size(WINDOW, most=2**31)  # without it llama.cpp would take a window of its own
        config = super().read_config(metadata)
        caps = {
            _SCORE_CAP: metadata.number(_SCORE_CAP, 50.0),
            _LOGIT_CAP: metadata.number(_LOGIT_CAP, 30.0),
        }
        return config | caps | _read_score_scale(config, 46)


class Gemma3(_Gemma):
    name = "gemma3"
    model_types = ("gemma3_text",)
    window_period = 6

    def describe(self, architecture: Architecture) -> Entries:
        return super().describe(architecture) | _describe_window_rope(architecture)

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata) | {_LOGIT_CAP: metadata.number(_LOGIT_CAP, None)}
        return config | _read_both_ropes(metadata, config) | _read_score_scale(config, 62)


class Gemma4(_Gemma):
    name = "gemma4"
    model_types = ("gemma4_text",)
    window_period = 6
    rope_tensors = (DIVISORS,)
    names: ClassVar = _Gemma.names | {
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    }
    outer_names: ClassVar = Family.outer_names | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    }

    def vectors(self, architecture: Architecture) -> dict[str, np.ndarray]:
        """llama.cpp needs the divisors even where they are all 1."""
        rope = self.rope(architecture)
        return {DIVISORS: divisors_of(rope, rope.frequencies)}

    def describe(self, architecture: Architecture) -> Entries:
        specs = specs_of(architecture)
        sliding = next((spec for spec in specs if spec.window), specs[-1])
        keys = (
            "attention.key_length_swa",
            "attention.value_length_swa",
            "rope.dimension_count_swa",
        )
        entries = super().describe(architecture) | _describe_window_rope(architecture)
        return (
            entries
            | dict.fromkeys(keys, sliding.head_dim)
            | {
                PATTERN: [spec.window is not None for spec in specs],
                "attention.shared_kv_layers": sum(spec.reuses is not None for spec in specs),
                "embedding_length_per_layer_input": sliding.per_layer_width,
            }
        )

    def read_mlp_width(self, metadata: Metadata) -> int:
        return metadata.sizes_by_block("feed_forward_length")[0]

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        return metadata.sizes_by_block("attention.head_count_kv", heads)[0]

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        sliding = self.read_sliding(metadata)
        shared = metadata.size("attention.shared_kv_layers", 0, least=0, most=len(sliding) - 1)
        own = sliding[: len(sliding) - shared]
        if sliding[-1] or (
            shared and (own[-1] or (any(sliding[-shared:]) and own[-2:] != [True, False]))
        ):
            raise UnsupportedError(
                "llama.cpp and transformers would give its last blocks other keys, or other windows"
            )
        if config["rope_parameters"]["rope_type"] in ("linear", "yarn"):
            raise UnsupportedError("llama.cpp would apply its RoPE scaling twice")
        head_dim = metadata.size("attention.key_length_swa", most=MAX_HEAD_DIM)
        if metadata.size("rope.dimension_count_swa", config["head_dim"]) != head_dim:
            raise UnsupportedError("the RoPE of its windows turns only a part of each head")
        kv_heads = metadata.sizes_by_block("attention.head_count_kv", config["num_attention_heads"])
        config |= _read_both_ropes(metadata, config) | {
            "head_dim": head_dim,
            "global_head_dim": config["head_dim"],
            "num_global_key_value_heads": kv_heads[-1],
            "attention_k_eq_v": not metadata.has_tensor(
                f"blk.{sliding.index(False)}.attn_v.weight"
            ),
            "num_kv_shared_layers": shared,
            "use_double_wide_mlp": len(set(metadata.sizes_by_block("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": metadata.size(
                "embedding_length_per_layer_input", least=0
            ),
            "vocab_size_per_layer_input": metadata.size("vocab_size"),
            _LOGIT_CAP: metadata.number(_LOGIT_CAP, None),
        }
        if not metadata.size("expert_count", 0, least=0):
            return config
        return config | {
            "enable_moe_block": True,
            "num_experts": metadata.size("expert_count"),
            "top_k_experts": metadata.size("expert_used_count"),
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        }
