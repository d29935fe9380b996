"""Mistral 3: a Mistral or a Ministral 3 behind Pixtral's vision tower."""

from typing import ClassVar

from jaxoff.models.gguf.description import Swap
from jaxoff.models.gguf.metadata import Entries, UnsupportedError
from jaxoff.models.gguf.vision import (
    CLIP_COLOURS,
    COLOURS,
    GELUS,
    TowerTensors,
    VisionTower,
    linear,
    norm,
    require,
    unchanged,
)
from jaxoff.models.multimodal import LanguageModelFirst

_EPSILON = 1e-5  # The tower's is fixed in transformers.


class Mistral3(LanguageModelFirst):
    model_type = "mistral3"
    text_type = "mistral"
    torch_class = "Mistral3ForConditionalGeneration"


class Pixtral(VisionTower):
    model_types = ("mistral3",)
    projector = "pixtral"
    defaults: ClassVar = {
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "image_size": 1024,
        "patch_size": 16,
        "hidden_act": "gelu",
    }
    image_processors = ("Pixtral",)
    processor_defaults: ClassVar = CLIP_COLOURS
    markers = ("[IMG_END]",)
    token_rows: ClassVar = {"v.token_embd.img_break": "[IMG_BREAK]"}

    @property
    def joined_per_side(self) -> int:
        return self.outer.size("spatial_merge_size", 2)

    def own_entries(self) -> Entries:
        require(self.config, "model_type", "pixtral")
        require(self.outer, "vision_feature_layer", -1, self.depth)
        require(self.outer, "projector_hidden_act", *GELUS)
        self.require_rope(theta=10000.0)
        epsilon = self.architecture.text_config.get("rms_norm_eps", 1e-6)
        if epsilon != _EPSILON:
            raise UnsupportedError(
                f"the projector's norm has the language model's rms_norm_eps, {epsilon}, and "
                f"llama.cpp gives it the tower's, {_EPSILON}"
            )
        return {
            "vision.image_size": self.config.size("image_size"),
            "vision.attention.layer_norm_epsilon": _EPSILON,
            "vision.spatial_merge_size": self.joined_per_side,
        }

    def tensors(self) -> TowerTensors:
        patch_shape = (self.width, COLOURS, self.patch_size, self.patch_size)
        tensors = {"v.patch_embd.weight": unchanged("vision_tower.patch_conv.weight", *patch_shape)}
        tensors |= norm("v.pre_ln", "vision_tower.ln_pre", self.width, has_bias=False)
        for index in range(self.depth):
            tensors |= self._block(f"v.blk.{index}", f"vision_tower.transformer.layers.{index}")
        return tensors | self._projector("multi_modal_projector")

    def _block(self, name: str, block: str) -> TowerTensors:
        width = self.width
        tensors = norm(f"{name}.ln1", f"{block}.attention_norm", width, has_bias=False)
        tensors |= norm(f"{name}.ln2", f"{block}.ffn_norm", width, has_bias=False)
        layers = {f"attn_{part}": (f"attention.{part}_proj", width, width) for part in "qkv"}
        layers["attn_out"] = ("attention.o_proj", width, width)
        layers["ffn_gate"] = ("feed_forward.gate_proj", self.mlp_width, width)
        layers["ffn_up"] = ("feed_forward.up_proj", self.mlp_width, width)
        layers["ffn_down"] = ("feed_forward.down_proj", width, self.mlp_width)
        for own, (module, outputs, inputs) in layers.items():
            tensors |= linear(f"{name}.{own}", f"{block}.{module}", outputs, inputs, has_bias=False)

        # llama.cpp's RoPE pairs neighbouring channels, where transformers pairs a head's halves.
        pairs = Swap((self.heads, 2, width // self.heads // 2, 1))
        for key in (f"{name}.attn_q.weight", f"{name}.attn_k.weight"):
            tensors[key] = tensors[key]._replace(to_file=lambda rows: rows[pairs.order()])
        return tensors

    def _projector(self, module: str) -> TowerTensors:
        width = self.width
        text_width = self.architecture.width
        has_bias = self.outer.flag("multimodal_projector_bias", False)
        merger = f"{module}.patch_merger.merging_layer.weight"
        return {
            **norm("mm.input_norm", f"{module}.norm", width, has_bias=False),
            "mm.patch_merger.weight": unchanged(merger, width, width * self.joined_per_side**2),
            **linear("mm.1", f"{module}.linear_1", text_width, width, has_bias),
            **linear("mm.2", f"{module}.linear_2", text_width, text_width, has_bias),
        }
