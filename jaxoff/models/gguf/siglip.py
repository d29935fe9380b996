"""SigLIP, the vision tower that several families have before projectors of their own."""

from typing import Any, ClassVar

from jaxoff.models.gguf.metadata import Entries, UnsupportedError
from jaxoff.models.gguf.vision import COLOURS, TowerTensors, VisionTower, linear, norm, unchanged


class Siglip(VisionTower):
    """Its pictures are squares of one size.

    Attributes:
        module: the tower's name in checkpoints.
    """

    module: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "image_size": 224,
        "patch_size": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
    }
    processor_defaults: ClassVar[dict[str, Any]] = {"image_mean": 0.5, "image_std": 0.5}

    @property
    def image_size(self) -> int:
        return self.config.size("image_size", least=self.patch_size)

    @property
    def patches_per_side(self) -> int:
        return self.image_size // self.patch_size

    def own_entries(self) -> Entries:
        if self.mlp_width == self.width:
            raise UnsupportedError(
                "its MLP is as wide as the tower, so llama.cpp would swap the two layers"
            )
        return {
            "vision.image_size": self.image_size,
            "vision.attention.layer_norm_epsilon": float(self.config.number("layer_norm_eps")),
        }

    def tensors(self) -> TowerTensors:
        width = self.width
        patches = f"{self.module}.embeddings.patch_embedding"
        positions = f"{self.module}.embeddings.position_embedding.weight"
        patch_shape = (width, COLOURS, self.patch_size, self.patch_size)
        tensors = {
            "v.patch_embd.weight": unchanged(f"{patches}.weight", *patch_shape),
            "v.patch_embd.bias": unchanged(f"{patches}.bias", width),
            "v.position_embd.weight": unchanged(positions, self.patches_per_side**2, width),
        }
        for index in range(self.depth):
            tensors |= self._block(f"v.blk.{index}", f"{self.module}.encoder.layers.{index}")
        return tensors | norm("v.post_ln", f"{self.module}.post_layernorm", width, has_bias=True)

    def _block(self, name: str, block: str) -> TowerTensors:
        width = self.width
        tensors = norm(f"{name}.ln1", f"{block}.layer_norm1", width, has_bias=True)
        tensors |= norm(f"{name}.ln2", f"{block}.layer_norm2", width, has_bias=True)
        layers = {
            f"attn_{part}": (f"self_attn.{part}_proj", width, width)
            for part in ("q", "k", "v", "out")
        }
        layers["ffn_up"] = ("mlp.fc1", self.mlp_width, width)
        layers["ffn_down"] = ("mlp.fc2", width, self.mlp_width)
        for own, (module, outputs, inputs) in layers.items():
            tensors |= linear(f"{name}.{own}", f"{block}.{module}", outputs, inputs, has_bias=True)
        return tensors
