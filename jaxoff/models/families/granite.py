"""Granite: Llama with multipliers on the embedding, the scores, the branches and the logits; and
perhaps experts.
"""

from typing import Any, ClassVar

from jaxoff.core.model_classes import BARE
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import (
    GGUFDescription,
    has_experts,
    read_biases,
    read_experts,
    spec_of,
)
from jaxoff.models.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.models.gguf.rope import ALL_SCALINGS
from jaxoff.models.mlx.description import MLXDescription, expert_counts, given_entries
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.routing import Routing


class Granite(Llama):
    model_type = "granite"
    torch_class = "GraniteForCausalLM"
    other_classes = (BARE,)

    def _options(self) -> dict[str, Any]:
        return super()._options() | {
            "embedding_scale": self.number("embedding_multiplier", 1),
            "score_scale": self.number("attention_multiplier", 1),
            "residual_multiplier": self.number("residual_multiplier", 1),
            "output_scale": 1 / self.number("logits_scaling", 1) if self.predicts_tokens else 1,
        }


class GraniteMoe(Granite):
    model_type = "granitemoe"
    torch_class = "GraniteMoeForCausalLM"
    read_names = (
        (r"\.input_linear\.weight", ".experts.gate_up_proj"),
        (r"\.output_linear\.weight", ".experts.down_proj"),
        (r"\.router\.layer\.", ".router."),
    )
    written_names = (
        (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
        (r"\.experts\.down_proj$", ".output_linear.weight"),
        (r"\.router\.", ".router.layer."),
    )
    defaults: ClassVar = {"hidden_act": "silu", "num_local_experts": 8, "num_experts_per_tok": 2}

    def _options(self) -> dict[str, Any]:
        options = super()._options()
        counts = self.size("num_local_experts"), self.size("num_experts_per_tok")
        experts = ExpertsSpec(
            Routing(*counts, factor=options["residual_multiplier"]),
            self.size("intermediate_size"),
            Gating(self.config["hidden_act"]),
            module="block_sparse_moe.experts",
            router="block_sparse_moe.router",
            loads_apart=False,
        )
        return options | {"experts": experts}


class GraniteInGGUF(GGUFDescription):
    name = "granite"
    model_types = ("granite",)
    pairs_neighbours = True
    rope_tensors = ALL_SCALINGS
    names: ClassVar = GGUFDescription.names | {"block_sparse_moe.router": "ffn_gate_inp"}

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        return super().describe(architecture) | {
            "attention.scale": spec.score_scale,
            "embedding_scale": spec.embedding_scale,
            "residual_scale": spec.residual_multiplier,
            "logit_scale": 1 / spec.output_scale,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        if not metadata.flag("rope.scaling.finetuned", True):
            raise UnsupportedError("it is a Granite without RoPE")
        config = super().read_config(metadata) | read_biases(metadata)
        if has_experts(metadata):
            config |= read_experts(metadata, "num_local_experts") | {"model_type": "granitemoe"}
        return config | {
            "attention_multiplier": metadata.number("attention.scale", config["head_dim"] ** -0.5),
            "embedding_multiplier": metadata.number("embedding_scale", 1.0),
            "residual_multiplier": metadata.number("residual_scale", 1.0),
            "logits_scaling": metadata.number("logit_scale"),
        }


class GraniteMoeInGGUF(GraniteInGGUF):
    name = "granitemoe"
    model_types = ("granitemoe",)


class GraniteInMLX(MLXDescription):
    model_types = ("granite",)
    ignored_keys: ClassVar[tuple[str, ...]] = ("head_dim",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        multipliers = (f"{part}_multiplier" for part in ("embedding", "attention", "residual"))
        factors = dict.fromkeys((*multipliers, "logits_scaling"), 1.0)
        return super().entries(architecture) | given_entries(architecture, factors)


class GraniteMoeInMLX(GraniteInMLX):
    model_types = ("granitemoe",)
    experts_module = "block_sparse_moe.switch_mlp"

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | expert_counts(architecture, "num_local_experts")
