"""Qwen2, Qwen3 and Qwen3.5."""

import re
from typing import Any, ClassVar

import numpy as np

from jaxoff.formats.gguf.families.base import (
    Change,
    Config,
    Family,
    Swap,
    period_of,
    read_experts,
    specs_of,
)
from jaxoff.formats.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata
from jaxoff.models.architecture import Architecture


class Qwen2(Family):
    name = "qwen2"
    model_types = ("qwen2",)
    has_head_dim = False


class Qwen3(Family):
    name = "qwen3"
    model_types = ("qwen3",)


def _read_experts(metadata: Metadata) -> Config:
    return read_experts(metadata, "num_experts") | {
        "moe_intermediate_size": metadata.size("expert_feed_forward_length")
    }


class Qwen3Moe(Family):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)

    def read_config(self, metadata: Metadata) -> Config:
        return super().read_config(metadata) | _read_experts(metadata) | {"norm_topk_prob": True}


class Qwen35(Family):
    name = "qwen35"
    model_types = ("qwen3_5_text",)
    names: ClassVar = Family.names | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """llama.cpp deals the value heads out to the key heads in turn, where transformers gives
        each a run.
        """
        if not (match := re.search(r"\.linear_attn\.(\w+)", leaf)):
            return super().change(architecture, leaf)
        delta = _delta_of(architecture)
        heads = Swap((1, delta.key_heads, delta.value_heads // delta.key_heads, 1))
        values = Swap((*heads.shape[:3], delta.value_dim))
        after_keys = values._replace(start=2 * delta.key_heads * delta.key_dim)
        return {
            "norm": Change(),
            "in_proj_qkv": Change(after_keys),
            "conv1d": Change(after_keys),
            "in_proj_z": Change(values),
            "out_proj": Change(inputs=heads if 1 < delta.key_heads < delta.value_heads else None),
            "A_log": Change(
                heads, to_file=lambda logs: -np.exp(logs), from_file=lambda rates: np.log(-rates)
            ),
        }.get(match[1], Change(heads))

    def describe(self, architecture: Architecture) -> Entries:
        pairs = len(self.rope(architecture).frequencies)
        entries = super().describe(architecture) | {
            "full_attention_interval": period_of(
                [spec.delta is None for spec in specs_of(architecture)]
            ),
            # Pairs of channels for time, height and width, which take turns. In text all three are
            # the position.
            "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
        if (delta := _delta_of(architecture)) is None:
            return entries
        return entries | {
            "ssm.conv_kernel": delta.taps,
            "ssm.state_size": delta.key_dim,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.value_heads,
            "ssm.inner_size": delta.value_heads * delta.value_dim,
        }

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        head_dim = metadata.size("ssm.state_size", most=MAX_HEAD_DIM)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        period = metadata.size("full_attention_interval", 4)
        kinds = (
            "linear_attention" if (block + 1) % period else "full_attention"
            for block in range(metadata.depth)
        )
        return config | {
            "layer_types": list(kinds),
            "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
            "linear_key_head_dim": head_dim,
            "linear_value_head_dim": head_dim,
            "linear_num_key_heads": metadata.size("ssm.group_count"),
            "linear_num_value_heads": metadata.size("ssm.time_step_rank"),
        }


class Qwen35Moe(Qwen35):
    name = "qwen35moe"
    model_types = ("qwen3_5_moe_text",)
    names: ClassVar = Qwen35.names | {
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{
            f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")
        },
    }

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        return entries | {"expert_shared_feed_forward_length": entries["feed_forward_length"]}

    def read_mlp_width(self, metadata: Metadata) -> int:
        return metadata.size("expert_shared_feed_forward_length", 0) or super().read_mlp_width(
            metadata
        )

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata) | _read_experts(metadata)
        config["shared_expert_intermediate_size"] = config.pop("intermediate_size")
        return config


def _delta_of(architecture: Architecture) -> Any:
    specs = (getattr(stage.blueprint.spec, "delta", None) for stage in architecture.token_stages)
    return next(filter(None, specs), None)
