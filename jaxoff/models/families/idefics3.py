"""Idefics3 and SmolVLM: a Llama behind SigLIP, which reads a picture in tiles."""

from typing import Any, ClassVar

from jaxoff.models.gguf.metadata import Entries, UnsupportedError
from jaxoff.models.gguf.siglip import Siglip
from jaxoff.models.gguf.vision import TowerTensors, linear, require
from jaxoff.models.multimodal import Multimodal


class Idefics3(Multimodal):
    model_type = "idefics3"
    text_type = "llama"
    torch_class = "Idefics3ForConditionalGeneration"
    text_module = "text_model"
    tied_by_default = False


class SmolVLM(Idefics3):
    model_type = "smolvlm"
    torch_class = "SmolVLMForConditionalGeneration"


class Idefics3Vision(Siglip):
    """Each square of neighbouring patches is joined into one token."""

    model_types = ("idefics3", "smolvlm")
    projector = "idefics3"
    module = "vision_model"
    defaults: ClassVar = Siglip.defaults | {
        "hidden_size": 1152,
        "num_attention_heads": 16,
        "patch_size": 32,
    }
    image_processors = ("Idefics3", "SmolVLM")
    processor_defaults: ClassVar = Siglip.processor_defaults | {
        "size": {"longest_edge": 1456},
        "max_image_size": {"longest_edge": 364},
    }
    markers = ("<fake_token_around_image>", "<global-img>")

    @property
    def joined_per_side(self) -> int:
        return self.outer.size("scale_factor", 2)

    def own_entries(self) -> Entries:
        require(self.processor, "max_image_size", {"longest_edge": self.image_size})
        if self.patches_per_side % self.joined_per_side:
            raise UnsupportedError(
                f"scale_factor is {self.joined_per_side}, which does not divide the "
                f"{self.patches_per_side} patches of a side"
            )
        entries = super().own_entries()
        entries["vision.projector.scale_factor"] = self.joined_per_side
        # Without this key llama.cpp cuts no tiles, and reads only the whole picture.
        if self.processor.flag("do_image_splitting", True):
            size = self.processor.value("size", "a longest_edge in pixels", _has_longest_edge)
            entries["vision.preproc_image_size"] = size["longest_edge"]
        return entries

    def tensors(self) -> TowerTensors:
        module = "connector.modality_projection.proj"
        inputs = self.width * self.joined_per_side**2
        projection = linear("mm.model.fc", module, self.architecture.width, inputs, has_bias=False)
        return super().tensors() | projection


def _has_longest_edge(size: Any) -> bool:
    edge = size.get("longest_edge") if isinstance(size, dict) else None
    return type(edge) is int and 0 < edge < 2**16
