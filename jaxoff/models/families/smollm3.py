"""SmolLM3: Llama without RoPE in every fourth block."""

from typing import Any, ClassVar

from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import GGUFDescription
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.mlx.description import FULL, MLXDescription
from jaxoff.models.mlx.rope import older_keys
from jaxoff.models.parts.rope import Rope


class SmolLM3(Llama):
    model_type = "smollm3"
    torch_class = "SmolLM3ForCausalLM"
    tied_by_default = True
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
    }

    def _block_options(self, block: int) -> dict[str, Any]:
        return {} if self._has_rope(block) else {"rope": Rope(frequencies=())}

    def _window(self, block: int) -> int | None:
        by_default = self._has_rope(block) or not self.config.get("use_sliding_window")
        return self._window_if(not self._is_full_attention(block, by_default))

    def _has_rope(self, block: int) -> bool:
        flags = self.config.get("no_rope_layers")  # despite its name, 1 is for a block that has it
        return bool(flags[block] if flags else (block + 1) % self.size("no_rope_layer_interval", 4))


class SmolLM3InGGUF(GGUFDescription):
    name = "smollm3"
    model_types = ("smollm3",)
    pairs_neighbours = True

    def read_config(self, metadata: Metadata) -> ModelConfig:
        return super().read_config(metadata) | {"no_rope_layer_interval": 4}


class SmolLM3InMLX(MLXDescription):
    model_types = ("smollm3",)
    kinds = (FULL,)

    def entries(self, architecture: Architecture) -> ModelConfig:
        has_rope = [int(bool(spec.rope.frequencies)) for spec in specs_of(architecture)]
        entries = super().entries(architecture) | self.window_entries(architecture)
        return entries | {"no_rope_layers": has_rope}

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        # The last stage has the model's RoPE, which any block may be without.
        spec: Any = architecture.chain.stages[-1].blueprint.spec
        return older_keys(spec.rope)
