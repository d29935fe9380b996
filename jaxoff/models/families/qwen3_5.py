"""Qwen3.5: three blocks of linear attention to one of gated full attention, with an MLP or with
experts.
"""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE, SEQUENCE_CLASSIFIER
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama, LlamaDecoderLayer
from jaxoff.models.gguf.description import (
    Change,
    GGUFDescription,
    Predictor,
    Swap,
    period_of,
    read_experts,
)
from jaxoff.models.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata, UnsupportedError
from jaxoff.models.gguf.ollama import OllamaEngine
from jaxoff.models.gguf.vision import (
    CLIP_COLOURS,
    COLOURS,
    TowerTensor,
    TowerTensors,
    VisionTower,
    linear,
    norm,
    require,
    unchanged,
)
from jaxoff.models.mlx.description import FULL, Conversion, MLXDescription, expert_counts
from jaxoff.models.mlx.rope import rope_parameters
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

    def _carried_prefixes(self) -> tuple[str, ...]:
        return "mtp.", "model.visual."


class Qwen3_5MoeText(Qwen3_5Text):
    model_type = "qwen3_5_moe_text"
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


_SECTIONS = "rope.dimension_sections"


class Qwen3_5InGGUF(GGUFDescription):
    name = "qwen35"
    model_types = ("qwen3_5_text",)
    ollama_engine = OllamaEngine("qwen2", stands_in_for="qwen35")
    ollama_poolings = ()
    reads_like: ClassVar = {"ssm_alpha": "attn_qkv", "ssm_beta": "attn_qkv"}
    names: ClassVar = GGUFDescription.names | {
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
        """llama.cpp deals the value heads out to the key heads in turn.

        transformers gives each key head a run of them.
        """
        module = re.search(r"\.linear_attn\.(\w+)", leaf)
        if module is None:
            return super().change(architecture, leaf)
        delta = _delta_of(architecture)
        heads = Swap((1, delta.key_heads, delta.value_heads // delta.key_heads, 1))
        values = Swap((*heads.shape[:3], delta.value_dim))
        match module[1]:
            case "in_proj_qkv" | "conv1d":
                return Change(values._replace(start=2 * delta.key_heads * delta.key_dim))
            case "in_proj_z":
                return Change(values)
            case "out_proj" if 1 < delta.key_heads < delta.value_heads:
                return Change(inputs=heads)
            case "out_proj" | "norm":
                return Change()
            case "A_log":
                return Change(
                    heads,
                    to_file=lambda logs: -np.exp(logs),
                    from_file=lambda rates: np.log(-rates),
                )
            case _:
                return Change(heads)

    def predictor(self, architecture: Architecture) -> Predictor:
        modules = {
            "eh_proj": "mtp.fc",
            "enorm": "mtp.pre_fc_norm_embedding",
            "hnorm": "mtp.pre_fc_norm_hidden",
            "shared_head_norm": "mtp.norm",
        }
        kinds = ["full_attention"] * (len(architecture.chain.blocks) + 1)
        return Predictor("mtp.layers.0.", modules, {"layer_types": kinds})

    def describe(self, architecture: Architecture) -> Entries:
        pairs = len(self.rope(architecture).frequencies)
        is_full = [spec.delta is None for spec in specs_of(architecture)]
        entries = super().describe(architecture) | {
            "full_attention_interval": period_of(is_full),
            # The pairs of channels for time, height and width take turns. In text all three are
            # the position.
            _SECTIONS: [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        }
        delta = _delta_of(architecture)
        if delta is None:
            return entries
        return entries | {
            "ssm.conv_kernel": delta.taps,
            "ssm.state_size": delta.key_dim,
            "ssm.group_count": delta.key_heads,
            "ssm.time_step_rank": delta.value_heads,
            "ssm.inner_size": delta.value_heads * delta.value_dim,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        head_dim = metadata.size("ssm.state_size", most=MAX_HEAD_DIM)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        period = metadata.size("full_attention_interval", 4)
        kinds = ["linear_attention"] * metadata.depth
        for block in range(period - 1, metadata.depth, period):
            kinds[block] = "full_attention"
        return config | {
            "layer_types": kinds,
            "linear_conv_kernel_dim": metadata.size("ssm.conv_kernel"),
            "linear_key_head_dim": head_dim,
            "linear_value_head_dim": head_dim,
            "linear_num_key_heads": metadata.size("ssm.group_count"),
            "linear_num_value_heads": metadata.size("ssm.time_step_rank"),
        }


class Qwen3_5MoeInGGUF(Qwen3_5InGGUF):
    name = "qwen35moe"
    model_types = ("qwen3_5_moe_text",)
    names: ClassVar = Qwen3_5InGGUF.names | {
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        "mlp.shared_expert.gate_proj": "ffn_gate_shexp",
        "mlp.shared_expert.up_proj": "ffn_up_shexp",
        "mlp.shared_expert.down_proj": "ffn_down_shexp",
    }

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        return entries | {"expert_shared_feed_forward_length": entries["feed_forward_length"]}

    def read_mlp_width(self, metadata: Metadata) -> int:
        shared_width = metadata.size("expert_shared_feed_forward_length", 0)
        return shared_width or super().read_mlp_width(metadata)

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata) | read_experts(metadata, "num_experts")
        config["moe_intermediate_size"] = metadata.size("expert_feed_forward_length")
        config["shared_expert_intermediate_size"] = config.pop("intermediate_size")
        return config


def _delta_of(architecture: Architecture) -> Any:
    """The spec of the linear attention, or None if no stage has one."""
    specs = (
        getattr(stage.blueprint.spec, "delta", None) for stage in architecture.chain.token_stages
    )
    return next(filter(None, specs), None)


class Qwen3_5Vision(VisionTower):
    model_types = ("qwen3_5", "qwen3_5_moe")
    projector = "qwen3vl_merger"
    defaults: ClassVar = {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "depth": 27,
        "num_heads": 16,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "num_position_embeddings": 2304,
    }
    depth_key = "depth"
    heads_key = "num_heads"
    image_processors = ("Qwen2VL",)
    processor_defaults: ClassVar = CLIP_COLOURS
    markers = ("<|vision_start|>", "<|vision_end|>")

    def own_entries(self) -> Entries:
        require(self.config, "temporal_patch_size", 2)
        self.require_rope(theta=10000.0)
        self._check_text_rope()
        patches_per_side = math.isqrt(self.config.size("num_position_embeddings"))
        return {
            "vision.image_size": patches_per_side * self.patch_size,
            "vision.attention.layer_norm_epsilon": 1e-6,  # It is fixed in transformers.
            "vision.spatial_merge_size": int(require(self.config, "spatial_merge_size", 2)),
        }

    def tensors(self) -> TowerTensors:
        width = self.width
        side = self.patch_size
        positions = self.config.size("num_position_embeddings")
        # A picture counts as two equal frames, and llama.cpp has a convolution for each.
        frames = TowerTensor(
            "visual.patch_embed.proj.weight",
            source_shape=(width, COLOURS, 2, side, side),
            shape=(width, COLOURS, side, side),
        )
        tensors = {
            "v.patch_embd.weight": frames._replace(to_file=lambda both: both[:, :, 0]),
            "v.patch_embd.weight.1": frames._replace(to_file=lambda both: both[:, :, 1]),
            "v.patch_embd.bias": unchanged("visual.patch_embed.proj.bias", width),
            "v.position_embd.weight": unchanged("visual.pos_embed.weight", positions, width),
        }
        for index in range(self.depth):
            tensors |= self._block(f"v.blk.{index}", f"visual.blocks.{index}")
        joined = 4 * width
        text_width = self.architecture.width
        tensors |= norm("v.post_ln", "visual.merger.norm", width, has_bias=True)
        tensors |= linear("mm.0", "visual.merger.linear_fc1", joined, joined, has_bias=True)
        tensors |= linear("mm.2", "visual.merger.linear_fc2", text_width, joined, has_bias=True)
        return tensors

    def _block(self, name: str, block: str) -> TowerTensors:
        width = self.width
        tensors = norm(f"{name}.ln1", f"{block}.norm1", width, has_bias=True)
        tensors |= norm(f"{name}.ln2", f"{block}.norm2", width, has_bias=True)
        layers = {
            "attn_qkv": ("attn.qkv", 3 * width, width),
            "attn_out": ("attn.proj", width, width),
            "ffn_up": ("mlp.linear_fc1", self.mlp_width, width),
            "ffn_down": ("mlp.linear_fc2", width, self.mlp_width),
        }
        for own, (module, outputs, inputs) in layers.items():
            tensors |= linear(f"{name}.{own}", f"{block}.{module}", outputs, inputs, has_bias=True)
        return tensors

    def _check_text_rope(self) -> None:
        """In a picture the three axes of the language model's RoPE have different positions."""
        config = self.architecture.text_config
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        sections = rope.get("mrope_section", [11, 11, 10])
        _, height, width, _ = Qwen3_5InGGUF().describe(self.architecture)[_SECTIONS]
        is_listed = isinstance(sections, list) and list(map(type, sections)) == [int] * 3
        if not is_listed or sections[1] < height or sections[2] < width:
            raise UnsupportedError(
                f"mrope_section is {sections}; expected time, height and width to take turns "
                "through all the channels"
            )


class Qwen3_5InMLX(MLXDescription):
    """mlx-lm has only the multimodal class, of which it runs the language model."""

    model_types = ("qwen3_5_text",)
    ignored_keys = ("mlp_bias",)
    kinds = (FULL,)
    prefixes = (("", "language_model."),)

    def entries(self, architecture: Architecture) -> ModelConfig:
        entries = super().entries(architecture)
        entries["full_attention_interval"] = self.layer_types(architecture).index(FULL) + 1
        if delta := _delta_of(architecture):
            entries |= {
                "linear_num_key_heads": delta.key_heads,
                "linear_num_value_heads": delta.value_heads,
                "linear_key_head_dim": delta.key_dim,
                "linear_value_head_dim": delta.value_dim,
                "linear_conv_kernel_dim": delta.taps,
            }
        return entries

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        return {"rope_parameters": rope_parameters(specs_of(architecture)[0].rope)}

    def layer_types(self, architecture: Architecture) -> list[str]:
        return ["linear_attention" if spec.delta else FULL for spec in specs_of(architecture)]

    def stored_config(self, text_config: ModelConfig) -> ModelConfig:
        outer_type = text_config["model_type"].removesuffix("_text")
        shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
        outer = {key: text_config[key] for key in shared if key in text_config}
        return {"model_type": outer_type, **outer, "text_config": text_config}

    def change(self, name: str) -> Conversion | None:
        if name.endswith(".conv1d.weight"):
            return Conversion(lambda taps: taps.swapaxes(1, 2), lambda taps: taps.swapaxes(1, 2))
        if name.endswith("norm.weight") and ".linear_attn." not in name:
            # mlx-lm stores the whole gain.
            return Conversion(lambda scale: scale + 1, lambda gain: gain.astype(np.float32) - 1)
        return None


class Qwen3_5MoeInMLX(Qwen3_5InMLX):
    model_types = ("qwen3_5_moe_text",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        experts = specs_of(architecture)[0].experts
        return {
            **super().entries(architecture),
            **expert_counts(architecture, "num_experts"),
            "moe_intermediate_size": experts.mlp_width,
            "shared_expert_intermediate_size": experts.shared_width,
            "norm_topk_prob": True,
        }
