"""Gemma 3: Gemma 2 with norms on queries and keys, five windows to a full layer, and a RoPE for
each kind.
"""

import math
from typing import Any, ClassVar

from jaxoff.core.model_classes import BARE, SEQUENCE_CLASSIFIER
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.gemma2 import LOGIT_CAP, Gemma2, GemmaInGGUF
from jaxoff.models.gguf.description import WINDOW
from jaxoff.models.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.models.gguf.ollama import SENTENCEPIECE, OllamaEngine
from jaxoff.models.gguf.rope import check_no_amplitude, plain_rope
from jaxoff.models.gguf.siglip import Siglip
from jaxoff.models.gguf.vision import TowerTensors, unchanged
from jaxoff.models.mlx.description import FULL, SLIDING, MLXDescription, spec_of_kind
from jaxoff.models.mlx.rope import older_keys
from jaxoff.models.multimodal import LanguageModelFirst
from jaxoff.models.parts.rope import Rope, config_by_layer_type, rope_from_config

END_OF_TURN = 106  # It is that token's id in the published vocabularies.
_WINDOW_THETA = "rope.freq_base_swa"
_STRETCHED_DEPTHS = (34, 48, 62)
_UNCAPPED_DEPTH = 26


class Gemma3Text(Gemma2):
    model_type = "gemma3_text"
    torch_class = "Gemma3ForCausalLM"
    class_stem = "Gemma3Text"
    other_classes = (BARE, SEQUENCE_CLASSIFIER)
    # The published multimodal configs leave out even the sizes that have these values.
    defaults: ClassVar = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "bos_token_id": 2,
        "eos_token_id": 1,
    }

    def _describe(self) -> None:
        super()._describe()
        if self.multimodal:  # that class passes over the cap
            self.logit_cap = None

    def _options(self) -> dict[str, Any]:
        # Transformers passes over the config's.
        return super()._options() | {"qk_norm": True, "score_cap": None}

    def _block_options(self, block: int) -> dict[str, Any]:
        return (
            {}
            if self._slides(block)
            else {"rope": self._rope(self.size("head_dim"), "full_attention")}
        )

    def _rope(self, head_dim: int, kind: str = "sliding_attention") -> Rope:
        key, theta = (
            ("rope_theta", 1e6) if kind == "full_attention" else ("rope_local_base_freq", 1e4)
        )
        config = config_by_layer_type(self.config, kind, self.config.get(key, theta))
        return rope_from_config(config, head_dim, self.max_positions)

    def _window(self, block: int) -> int | None:
        return self._window_if(self._slides(block))

    def _slides(self, block: int) -> bool:
        return not self._is_full_attention(
            block, (block + 1) % self.size("sliding_window_pattern", 6) == 0
        )


class Gemma3(LanguageModelFirst):
    model_type = "gemma3"
    text_type = "gemma3_text"
    torch_class = "Gemma3ForConditionalGeneration"


class GemmaWithTwoRopesInGGUF(GemmaInGGUF):
    """From Gemma 3 on, the blocks with a window have a plain RoPE of their own."""

    window_period = 6

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        ropes = [spec.rope for spec in specs_of(architecture) if spec.window]
        if ropes:
            entries[_WINDOW_THETA] = float(ropes[0].settings["rope_theta"])
        return entries

    @staticmethod
    def read_both_ropes(metadata: Metadata, config: ModelConfig) -> ModelConfig:
        check_no_amplitude(metadata)
        full = config["rope_parameters"]
        sliding = plain_rope(metadata.number(_WINDOW_THETA, 1e4))
        return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


class Gemma3InGGUF(GemmaWithTwoRopesInGGUF):
    name = "gemma3"
    model_types = ("gemma3_text",)
    ollama_engine = OllamaEngine(SENTENCEPIECE, default_stop=END_OF_TURN)
    ollama_poolings = ()

    def describe(self, architecture: Architecture) -> Entries:
        """Ollama has its own key for the windows' RoPE."""
        entries = super().describe(architecture)
        if _WINDOW_THETA in entries:
            entries["rope.local.freq_base"] = entries[_WINDOW_THETA]
        return entries

    def ollama_obstacle(self, architecture: Architecture, splitting: str) -> str | None:
        """Ollama knows the published models by their depth, and overrules their headers."""
        depth = len(architecture.chain.blocks)
        entries = self.describe(architecture)
        if entries[WINDOW] < entries["context_length"]:
            if depth in _STRETCHED_DEPTHS and entries.get("rope.scaling.factor") != 8:
                return f"it scales the RoPE of every Gemma 3 with {depth} blocks by 8"
            if depth == _UNCAPPED_DEPTH and LOGIT_CAP in entries:
                return f"it does not cap the logits of a Gemma 3 with {depth} blocks"
        return super().ollama_obstacle(architecture, splitting)

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata) | {LOGIT_CAP: metadata.number(LOGIT_CAP, None)}
        config |= self.read_both_ropes(metadata, config)
        return config | self.read_score_scale(config, depth_of_27b=62)


class Gemma3Vision(Siglip):
    """Each square of neighbouring patches is averaged into one token."""

    model_types = ("gemma3",)
    projector = "gemma3"
    module = "vision_tower"
    image_processors = ("Gemma3",)
    markers = ("<start_of_image>", "<end_of_image>")

    def own_entries(self) -> Entries:
        tokens = self.outer.size("mm_tokens_per_image", 256)
        tokens_per_side = math.isqrt(tokens)
        if tokens_per_side**2 != tokens or self.patches_per_side % tokens_per_side:
            raise UnsupportedError(
                f"mm_tokens_per_image is {tokens}; expected the square of a number that divides "
                f"the {self.patches_per_side} patches of a side"
            )
        averaged_per_side = self.patches_per_side // tokens_per_side
        return super().own_entries() | {"vision.projector.scale_factor": averaged_per_side}

    def tensors(self) -> TowerTensors:
        scale = unchanged("multi_modal_projector.mm_soft_emb_norm.weight", self.width)
        kernel = "multi_modal_projector.mm_input_projection_weight"
        return super().tensors() | {
            # Gemma's norms store their scale less one.
            "mm.soft_emb_norm.weight": scale._replace(to_file=lambda values: values + 1),
            "mm.input_projection.weight": unchanged(kernel, self.width, self.architecture.width),
        }


class Gemma3InMLX(MLXDescription):
    model_types = ("gemma3_text",)
    ignored_keys = ("attention_bias", "mlp_bias")
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    kinds = (FULL,)

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | {
            "query_pre_attn_scalar": architecture.text_config["query_pre_attn_scalar"],
            "sliding_window": architecture.text_config["sliding_window"],
            "sliding_window_pattern": self.layer_types(architecture).index(FULL) + 1,
        }

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        local = spec_of_kind(self, architecture, SLIDING).rope.settings["rope_theta"]
        full = spec_of_kind(self, architecture, FULL)
        return older_keys(full.rope) | {"rope_local_base_freq": local}
