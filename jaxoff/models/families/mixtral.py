"""Mixtral: Mistral with routed experts for an MLP."""

from typing import Any, ClassVar

from jaxoff.models.families.llama import Mistral
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.routing import Routing


class Mixtral(Mistral):
    model_type = family = "mixtral"
    torch_class = "MixtralForCausalLM"
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    read_names = ((r"\.mlp\.", ".block_sparse_moe."),)
    defaults: ClassVar = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def _options(self) -> dict[str, Any]:
        experts = ExpertsSpec(
            Routing(self.size("num_local_experts", 8), self.size("num_experts_per_tok", 2)),
            self.size("intermediate_size"),
            Gating(self.config.get("hidden_act", "silu")),
            module="block_sparse_moe.experts",
            router="block_sparse_moe.gate",
            readers=("w1", "w3"),
            writer="w2",
        )
        return {"experts": experts}
