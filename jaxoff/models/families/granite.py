"""Granite: Llama with multipliers on the embedding, the scores, the branches and the logits; and
perhaps experts.
"""

from typing import Any, ClassVar

from jaxoff.core.model_classes import BARE
from jaxoff.models.families.llama import Llama
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.routing import Routing


class Granite(Llama):
    model_type = family = "granite"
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
    model_type = family = "granitemoe"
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
