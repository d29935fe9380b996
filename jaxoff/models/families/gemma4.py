"""Gemma 4: Gemma 3 with wider heads in its full layers.

Its blocks' options are in `parts/gemma4_block.py`.
"""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.gemma2 import LOGIT_CAP
from jaxoff.models.families.gemma3 import END_OF_TURN, GemmaWithTwoRopesInGGUF
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import PATTERN, GGUFDescription, has_experts
from jaxoff.models.gguf.metadata import MAX_HEAD_DIM, Entries, Metadata, UnsupportedError
from jaxoff.models.gguf.ollama import SENTENCEPIECE, OllamaEngine
from jaxoff.models.gguf.rope import DIVISORS, divisors_of
from jaxoff.models.gguf.vision import (
    COLOURS,
    GELUS,
    TowerTensor,
    TowerTensors,
    VisionTower,
    linear,
    norm,
    require,
    unchanged,
)
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import FULL, SLIDING, MLXDescription, given_entries, spec_of_kind
from jaxoff.models.mlx.rope import as_computed, rope_parameters
from jaxoff.models.multimodal import Multimodal
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.gemma4_block import Gemma4Spec, Gemma4TextDecoderLayer
from jaxoff.models.parts.per_layer_inputs import EmbeddingKeepingTokens, PerLayerEmbedding
from jaxoff.models.parts.rope import Rope, config_by_layer_type, rope_from_config
from jaxoff.models.parts.routing import Routing
from jaxoff.models.stage import Blueprint, Stage

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


class Gemma4Text(Llama):
    model_type = "gemma4_text"
    loaders = Loaders(vllm_names=(("k_proj", "v_proj"),), heads_differ=True)
    torch_class = "Gemma4ForCausalLM"
    class_stem = "Gemma4Text"
    other_classes = (BARE,)
    block_class = Gemma4TextDecoderLayer
    spec_class = Gemma4Spec
    tied_by_default = True
    unsupported_keys = ("configuration_files",)
    start_at_one = r".*\.(layer_scalar|per_expert_scale)"
    read_names = ((r"\.router\.scale$", ".router.weight"),)
    written_names = ((r"\.router\.weight$", ".router.scale"),)
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    }

    def _describe(self) -> None:
        if self.config.get("use_bidirectional_attention") not in (None, "vision"):
            raise JaxoffError(
                "The model's config sets use_bidirectional_attention for text, which is not "
                "supported."
            )
        depth = self.size("num_hidden_layers")
        self._kinds = [
            "full_attention"
            if self._is_full_attention(at, at % 6 == 5) or at == depth - 1
            else "sliding_attention"
            for at in range(depth)
        ]
        self._first_reusing = depth - (self.config.get("num_kv_shared_layers") or 0)
        if set(self._kinds[: max(self._first_reusing, 0)]) != set(self._kinds):
            raise JaxoffError(
                "The model's config has a num_kv_shared_layers that leaves a kind of layer no keys."
            )
        super()._describe()
        self.logit_cap = float(self.config.get("final_logit_softcapping") or 0) or None
        shared = 4 * self.kv_width * (self._first_reusing < depth)
        self.extra_flow_width = (
            2 * self.extra_flow_width
            + depth * (self.config["hidden_size_per_layer_input"] or 0)
            + shared
        )
        # Checkpoints may keep the layers that a block never runs, because it reuses keys, or
        # because its keys are its values.
        blocks = "|".join(map(str, range(self._first_reusing, depth)))
        self.unused_tensors += rf"|.*\blayers\.({blocks})\.self_attn\.[kv]_(proj|norm)\..*"
        if self.config.get("attention_k_eq_v"):
            full = (str(at) for at, kind in enumerate(self._kinds) if kind == "full_attention")
            self.unused_tensors += rf"|.*\blayers\.({'|'.join(full)})\.self_attn\.v_proj\..*"

    def _options(self) -> dict[str, Any]:
        per_layer = self.config["hidden_size_per_layer_input"] and self.size(
            "hidden_size_per_layer_input"
        )
        if per_layer and self.size("vocab_size_per_layer_input") < self.vocab_size:
            raise JaxoffError(
                "The model's config has a vocab_size_per_layer_input that leaves some tokens no "
                "row."
            )
        options = self._attention_biases() | {
            "activation": self.config["hidden_activation"],
            "score_scale": 1,
            "embedding_scale": self.width**0.5,
            "depth": len(self._kinds),
            "per_layer_width": per_layer or 0,
            "per_layer_vocab_size": self.size("vocab_size_per_layer_input"),
        }
        if not self.config.get("enable_moe_block"):
            return options
        routing = Routing(self.size("num_experts"), self.size("top_k_experts"))
        mix = Gating(self.config["hidden_activation"])
        width = self.size("moe_intermediate_size")
        experts = ExpertsSpec(
            routing, width, mix, "experts", "router", stream="stream", loads_apart=False
        )
        return options | {"experts": experts}

    def _block_options(self, block: int) -> dict[str, Any]:
        kind = self._kinds[block]
        later = self._kinds[block + 1 :]
        reuses = block >= self._first_reusing
        is_last_own = not reuses and kind not in self._kinds[block + 1 : self._first_reusing]
        sizes = self._head_sizes(block)
        return sizes | {
            "rope": self._rope(sizes.get("head_dim", self.size("head_dim")), kind),
            "keys_are_values": bool(self.config.get("attention_k_eq_v"))
            and kind == "full_attention",
            "shares_as": kind if is_last_own and kind in later else None,
            "reuses": kind if reuses else None,
            "mlp_width": self.size("intermediate_size")
            * (2 if reuses and self.config.get("use_double_wide_mlp") else 1),
        }

    def _head_sizes(self, block: int) -> dict[str, Any]:
        config = self.config
        fields = {"head_dim": "head_dim", "num_key_value_heads": "kv_heads"}
        if "per_layer_config" in config:
            own = {int(at): each for at, each in (config["per_layer_config"] or {}).items()}.get(
                block, {}
            )
        elif self._kinds[block] == "full_attention":
            kv_heads = (
                config.get("num_global_key_value_heads") if config.get("attention_k_eq_v") else None
            )
            own = {"head_dim": self.size("global_head_dim", 512)} | (
                {"num_key_value_heads": kv_heads} if kv_heads else {}
            )
        else:
            own = {}
        if others := own.keys() - fields.keys():
            raise JaxoffError(
                f"The model's config sets {min(others)} in per_layer_config, which is not "
                "supported."
            )
        return {fields[key]: int(value) for key, value in own.items()}

    def _rope(self, head_dim: int, kind: str | None = None) -> Rope:
        kind = kind or self._kinds[0]
        given = {"rope_parameters": self.config.get("rope_parameters") or _ROPES}
        return rope_from_config(
            config_by_layer_type(given, kind, 1e4), head_dim, self.max_positions
        )

    def _window(self, block: int) -> int | None:
        return self._window_if(self._kinds[block] == "sliding_attention")

    def _stages(self, spec: Any, block_specs: list[Any]) -> tuple[Stage, ...]:
        first, *blocks, last = super()._stages(spec, block_specs)
        if not spec.per_layer_width:
            return first, *blocks, last
        return (
            replace(first, blueprint=Blueprint(EmbeddingKeepingTokens, spec)),
            Stage("model.embed_tokens_per_layer", Blueprint(PerLayerEmbedding, spec), "model"),
            *(
                replace(stage, constants={"index": np.array(at, np.int32)})
                for at, stage in enumerate(blocks)
            ),
            last,
        )


class Gemma4(Multimodal):
    model_type = "gemma4"
    text_type = "gemma4_text"
    torch_class = "Gemma4ForConditionalGeneration"


_SHARING_BLOCKS = "attention.shared_kv_layers"


class Gemma4InGGUF(GemmaWithTwoRopesInGGUF):
    name = "gemma4"
    model_types = ("gemma4_text",)
    rope_tensors = (DIVISORS,)
    ollama_renderers: ClassVar = {
        "gemma4-small": "<|turn>user\nHello<turn|>\n<|turn>model\n",
        "gemma4-large": "<|turn>user\nHello<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
    }
    ollama_poolings = ()
    ollama_engine = OllamaEngine(
        SENTENCEPIECE,
        reads_merges=True,
        default_stop=END_OF_TURN,
        reads_divisors=True,
        reads_pattern=True,
    )
    names: ClassVar = GemmaWithTwoRopesInGGUF.names | {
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
    outer_names: ClassVar = GGUFDescription.outer_names | {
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
        sharing = [spec for spec in specs if spec.reuses is not None]
        return super().describe(architecture) | {
            "attention.key_length_swa": sliding.head_dim,
            "attention.value_length_swa": sliding.head_dim,
            "rope.dimension_count_swa": sliding.head_dim,
            PATTERN: [spec.window is not None for spec in specs],
            _SHARING_BLOCKS: len(sharing),
            "embedding_length_per_layer_input": sliding.per_layer_width,
        }

    def unread_tensors(self, metadata: Metadata) -> list[str]:
        """Some checkpoints store keys and values for the blocks that take them from others."""
        shared = metadata.size(_SHARING_BLOCKS, 0, least=0, most=metadata.depth - 1)
        return super().unread_tensors(metadata) + [
            f"blk.{block}.attn_{part}."
            for block in range(metadata.depth - shared, metadata.depth)
            for part in ("k", "v", "k_norm")
        ]

    def read_mlp_width(self, metadata: Metadata) -> int:
        return metadata.sizes_by_block("feed_forward_length")[0]

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        return metadata.sizes_by_block("attention.head_count_kv", heads)[0]

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        sliding = self.read_sliding(metadata)
        shared = metadata.size(_SHARING_BLOCKS, 0, least=0, most=len(sliding) - 1)
        if not _shares_keys_as_llama_cpp(sliding, shared):
            raise UnsupportedError(
                "llama.cpp and transformers would give its last blocks other keys, or other windows"
            )
        if config["rope_parameters"]["rope_type"] in ("linear", "yarn"):
            raise UnsupportedError("llama.cpp would apply its RoPE scaling twice")
        head_dim = metadata.size("attention.key_length_swa", most=MAX_HEAD_DIM)
        if metadata.size("rope.dimension_count_swa", config["head_dim"]) != head_dim:
            raise UnsupportedError("the RoPE of its windows turns only a part of each head")
        kv_heads = metadata.sizes_by_block("attention.head_count_kv", config["num_attention_heads"])
        first_full = sliding.index(False)
        config |= self.read_both_ropes(metadata, config) | {
            "head_dim": head_dim,
            "global_head_dim": config["head_dim"],
            "num_global_key_value_heads": kv_heads[-1],
            "attention_k_eq_v": not metadata.has_tensor(f"blk.{first_full}.attn_v.weight"),
            "num_kv_shared_layers": shared,
            "use_double_wide_mlp": len(set(metadata.sizes_by_block("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": metadata.size(
                "embedding_length_per_layer_input", least=0
            ),
            "vocab_size_per_layer_input": metadata.size("vocab_size"),
            LOGIT_CAP: metadata.number(LOGIT_CAP, None),
        }
        if not has_experts(metadata):
            return config
        return config | {
            "enable_moe_block": True,
            "num_experts": metadata.size("expert_count"),
            "top_k_experts": metadata.size("expert_used_count"),
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
        }


def _shares_keys_as_llama_cpp(sliding: list[bool], shared: int) -> bool:
    """Whether both programs give the last `shared` blocks the same keys and the same windows.

    transformers gives the last block no window. llama.cpp takes the keys for full attention from
    the last block that has its own, and those for a window from the block before that.
    """
    if sliding[-1]:
        return False
    if not shared:
        return True
    own = sliding[:-shared]
    if any(sliding[-shared:]):
        return own[-2:] == [True, False]
    return not own[-1]


class Gemma4Vision(VisionTower):
    model_types = ("gemma4",)
    projector = "gemma4v"
    defaults: ClassVar = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    }
    activation_key = "hidden_activation"
    image_processors = ("Gemma4",)
    processor_defaults: ClassVar = {"do_normalize": False, "image_mean": 0, "image_std": 1}
    markers = ("<|image>", "<image|>")
    caveat = (
        "Gemma 4's pictures need a later llama.cpp than build 9222, which gives their embeddings "
        "the wrong length, whoever wrote the file."
    )

    def own_entries(self) -> Entries:
        require(self.config, "num_key_value_heads", self.heads)
        require(self.config, "head_dim", self.width // self.heads)
        require(self.config, self.activation_key, *GELUS)
        self.require_rope(theta=100.0)
        averaged_per_side = self.config.size("pooling_kernel_size")
        return {
            # Pictures have any size, but llama.cpp asks for this key.
            "vision.image_size": self.patch_size * averaged_per_side,
            "vision.attention.layer_norm_epsilon": float(self.config.number("rms_norm_eps")),
            "vision.projector.scale_factor": averaged_per_side,
        }

    def tensors(self) -> TowerTensors:
        width = self.width
        side = self.patch_size
        positions = self.config.size("position_embedding_size")
        embedder = "vision_tower.patch_embedder"
        tensors = {
            # A linear layer on patches with their colours last becomes a convolution.
            "v.patch_embd.weight": TowerTensor(
                f"{embedder}.input_proj.weight",
                source_shape=(width, side * side * COLOURS),
                shape=(width, COLOURS, side, side),
                to_file=lambda rows: rows.reshape(width, -1, COLOURS).swapaxes(1, 2),
            ),
            "v.position_embd.weight": unchanged(
                f"{embedder}.position_embedding_table", 2, positions, width
            ),
        }
        for index in range(self.depth):
            tensors |= self._block(f"v.blk.{index}", f"vision_tower.encoder.layers.{index}")
        if self.config.flag("standardize", False):
            for part in ("std_bias", "std_scale"):
                tensors[f"v.{part}"] = unchanged(f"vision_tower.{part}", width)
        projection = "embed_vision.embedding_projection"
        text_width = self.architecture.width
        return tensors | linear(
            "mm.input_projection", projection, text_width, width, has_bias=False
        )

    def _block(self, name: str, block: str) -> TowerTensors:
        width = self.width
        norms = {
            "ln1": ("input_layernorm", width),
            "attn_q_norm": ("self_attn.q_norm", width // self.heads),
            "attn_k_norm": ("self_attn.k_norm", width // self.heads),
            "attn_post_norm": ("post_attention_layernorm", width),
            "ln2": ("pre_feedforward_layernorm", width),
            "ffn_post_norm": ("post_feedforward_layernorm", width),
        }
        layers = {f"attn_{part}": (f"self_attn.{part}_proj", width, width) for part in "qkv"}
        layers["attn_out"] = ("self_attn.o_proj", width, width)
        layers["ffn_gate"] = ("mlp.gate_proj", self.mlp_width, width)
        layers["ffn_up"] = ("mlp.up_proj", self.mlp_width, width)
        layers["ffn_down"] = ("mlp.down_proj", width, self.mlp_width)
        tensors = TowerTensors()
        for own, (module, size) in norms.items():
            tensors |= norm(f"{name}.{own}", f"{block}.{module}", size, has_bias=False)
        for own, (module, outputs, inputs) in layers.items():
            tensors |= self._clipped_linear(f"{name}.{own}", f"{block}.{module}", outputs, inputs)
        return tensors

    def _clipped_linear(self, name: str, module: str, outputs: int, inputs: int) -> TowerTensors:
        tensors = linear(name, f"{module}.linear", outputs, inputs, has_bias=False)
        if self.config.flag("use_clipped_linears", False):
            for bound in ("input_min", "input_max", "output_min", "output_max"):
                tensors[f"{name}.{bound}"] = TowerTensor(f"{module}.{bound}", (), (1,))
        return tensors


class Gemma4InMLX(MLXDescription):
    model_types = ("gemma4_text",)
    ignored_keys = ("attention_bias", "mlp_bias")
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    experts_module = "experts.switch_glu"

    def entries(self, architecture: Architecture) -> ModelConfig:
        sliding = spec_of_kind(self, architecture, SLIDING)
        full = spec_of_kind(self, architecture, FULL)
        entries = super().entries(architecture) | self.window_entries(architecture)
        entries |= {
            "head_dim": sliding.head_dim,
            "num_key_value_heads": sliding.kv_heads,
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.kv_heads,
            "attention_k_eq_v": full.keys_are_values,
            "num_kv_shared_layers": sum(bool(spec.reuses) for spec in specs_of(architecture)),
            "hidden_size_per_layer_input": full.per_layer_width,
            "vocab_size_per_layer_input": full.per_layer_vocab_size,
            "final_logit_softcapping": architecture.head.logit_cap,
        }
        switches = dict.fromkeys(("use_double_wide_mlp", "enable_moe_block"), False)
        experts = dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size"))
        return entries | given_entries(architecture, switches | experts)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        ropes = {kind: spec_of_kind(self, architecture, kind).rope for kind in (SLIDING, FULL)}
        return {"rope_parameters": {kind: rope_parameters(rope) for kind, rope in ropes.items()}}

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        config = super().as_computed(architecture)
        ropes = config["rope_parameters"].items()
        computed = {kind: as_computed(rope, self.scalings) for kind, rope in ropes}
        return config | {"rope_parameters": computed}
