"""GPT-2 and GPT-NeoX, which have layer norms and biases; and gpt-oss."""

from typing import ClassVar

from jaxoff.formats.gguf.families.base import (
    Change,
    Config,
    Family,
    Swap,
    check_one_rope,
    read_experts,
    spec_of,
)
from jaxoff.formats.gguf.metadata import Entries, Metadata
from jaxoff.models.architecture import Architecture

_EPSILON = "attention.layer_norm_epsilon"


class GPT2(Family):
    name = "gpt2"
    model_types = ("gpt2",)
    names: ClassVar = {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
    outer_names: ClassVar = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
    }

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        return {
            "context_length": spec.positions,
            "embedding_length": spec.width,
            "block_count": len(architecture.blocks),
            "feed_forward_length": spec.mlp_width,
            "attention.head_count": architecture.heads,
            _EPSILON: spec.epsilon,
        }

    def read_config(self, metadata: Metadata) -> Config:
        return {
            "model_type": "gpt2",
            "n_positions": metadata.size("context_length"),
            "n_embd": metadata.size("embedding_length"),
            "n_layer": metadata.depth,
            "n_inner": self.read_mlp_width(metadata),
            "n_head": self.uniform_size(metadata, "attention.head_count"),
            "layer_norm_epsilon": metadata.number(_EPSILON),
        }


class GPTNeoX(Family):
    name = "gptneox"
    model_types = ("gpt_neox",)
    own_head = True
    has_head_dim = False
    names: ClassVar = Family.names | {
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }
    outer_names: ClassVar = {
        "gpt_neox.embed_in": "token_embd",
        "gpt_neox.final_layer_norm": "output_norm",
    }

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """llama.cpp has all queries, then all keys and then all values, where transformers goes
        head by head.
        """
        spec = spec_of(architecture)
        return Change(
            Swap((1, spec.heads, 3, spec.head_dim)) if ".query_key_value." in leaf else None
        )

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture) | {
            "use_parallel_residual": spec_of(architecture).parallel
        }
        entries[_EPSILON] = entries.pop("attention.layer_norm_rms_epsilon")
        del entries["attention.head_count_kv"]
        return entries

    def read_epsilon(self, metadata: Metadata) -> Config:
        return {"layer_norm_eps": metadata.number(_EPSILON)}

    def read_config(self, metadata: Metadata) -> Config:
        config = super().read_config(metadata)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config | {"use_parallel_residual": metadata.flag("use_parallel_residual")}


class GptOss(Family):
    name = "gpt-oss"
    model_types = ("gpt_oss",)
    own_head = True
    window_period = 2
    names: ClassVar = Family.names | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
        "experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    }

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """In transformers the gate's and the up projection's channels take turns."""
        return Change(
            Swap((1, spec_of(architecture).mlp_width, 2, 1)) if ".gate_up_proj." in leaf else None
        )

    def caveats(self, architecture: Architecture) -> list[str]:
        if self.rope(architecture).settings["kind"] != "yarn":
            return []
        return [
            "llama.cpp rounds the ends of YaRN's ramp, which gpt-oss does not. As in every GGUF "
            "file of this family, some of its RoPE's frequencies will differ from the source's."
        ]

    def read_config(self, metadata: Metadata) -> Config:
        check_one_rope(metadata)
        config = super().read_config(metadata) | read_experts(metadata, "num_local_experts")
        if config["rope_parameters"]["rope_type"] == "yarn":
            # As the family was trained; see `caveats`.
            config["rope_parameters"]["truncate"] = False
        return config | {"intermediate_size": metadata.size("expert_feed_forward_length")}
