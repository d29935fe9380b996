"""T5, and its encoder alone."""

import re
from typing import ClassVar

from jaxoff.core.model_classes import ENCODER
from jaxoff.formats.gguf.families.base import Change, Config, Family, spec_of, specs_of
from jaxoff.formats.gguf.metadata import MAX_BLOCKS, Entries, Metadata
from jaxoff.models.architecture import Architecture


class T5(Family):
    name = "t5"
    model_types = ("t5",)
    folded_fields = ("output_scale",)
    names: ClassVar = {
        "SelfAttention.layer_norm": "attn_norm",
        "SelfAttention.relative_attention_bias": "attn_rel_b",
        "EncDecAttention.layer_norm": "cross_attn_norm",
        "DenseReluDense.layer_norm": "ffn_norm",
        "DenseReluDense.wi": "ffn_up",
        "DenseReluDense.wi_0": "ffn_gate",
        "DenseReluDense.wi_1": "ffn_up",
        "DenseReluDense.wo": "ffn_down",
        **{f"SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
        **{f"EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"},
    }
    outer_names: ClassVar = {
        "shared": "token_embd",
        "encoder.final_layer_norm": "enc.output_norm",
        "decoder.final_layer_norm": "dec.output_norm",
    }

    def holds(self, architecture: Architecture) -> bool:
        return super().holds(architecture) and (architecture.model_class is ENCODER) == (
            self.name == "t5encoder"
        )

    def locate(self, leaf: str) -> tuple[str, str] | None:
        if not (match := re.fullmatch(r"(enc|dec)oder\.block\.(\d+)\.layer\.(\d)\.(.*)", leaf)):
            return None
        sublayers = ["SelfAttention", *["EncDecAttention"] * (match[1] == "dec"), "DenseReluDense"]
        key = (
            f"{sublayers[int(match[3])]}.{match[4]}"
            if match[4].startswith("layer_norm.")
            else match[4]
        )
        return f"{match[1]}.blk.{match[2]}.", key

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """llama.cpp does not scale the output before a tied head, so the last norm does that."""
        if leaf != "decoder.final_layer_norm.scale":
            return Change()
        factor = spec_of(architecture).output_scale
        return Change(to_file=lambda gains: gains * factor, from_file=lambda gains: gains / factor)

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        decoder_depth = sum(each.is_decoder for each in specs_of(architecture))
        return ({"decoder_block_count": decoder_depth} if decoder_depth else {}) | {
            "context_length": architecture.max_positions,
            "embedding_length": spec.width,
            "block_count": len(architecture.blocks) - decoder_depth,
            "feed_forward_length": spec.mlp_width,
            "attention.head_count": spec.heads,
            "attention.key_length": spec.head_dim,
            "attention.value_length": spec.head_dim,
            "attention.layer_norm_rms_epsilon": spec.epsilon,
            "attention.relative_buckets_count": spec.buckets,
        }

    def read_config(self, metadata: Metadata) -> Config:
        width = metadata.size("embedding_length")
        heads = self.uniform_size(metadata, "attention.head_count")
        return {
            "model_type": "t5",
            "n_positions": metadata.size("context_length"),
            "d_model": width,
            "num_layers": metadata.depth,
            "num_decoder_layers": metadata.size(
                "decoder_block_count", metadata.depth, most=MAX_BLOCKS
            ),
            "d_ff": self.read_mlp_width(metadata),
            "num_heads": heads,
            "d_kv": self.read_head_dim(metadata, width // heads),
            "layer_norm_epsilon": metadata.number("attention.layer_norm_rms_epsilon"),
            "relative_attention_num_buckets": metadata.size(
                "attention.relative_buckets_count", least=4, most=128
            ),
            "feed_forward_proj": "gated-gelu"
            if metadata.has_tensor("enc.blk.0.ffn_gate.weight")
            else "relu",
            "scale_decoder_outputs": False,
            "decoder_start_token_id": metadata.size("decoder_start_token_id", 0, least=0),
        }


class T5Encoder(T5):
    name = "t5encoder"

    def describe(self, architecture: Architecture) -> Entries:
        """Without this key, llama-embedding would hide the later tokens from each one."""
        return super().describe(architecture) | {"attention.causal": False}

    def read_config(self, metadata: Metadata) -> Config:
        return super().read_config(metadata) | {
            "architectures": ["T5EncoderModel"],
            "is_causal": None,
        }
