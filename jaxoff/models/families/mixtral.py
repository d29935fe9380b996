"""Mixtral: Mistral with routed experts for an MLP."""

from typing import Any, ClassVar

from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families.llama import LlamaInGGUF, Mistral
from jaxoff.models.gguf.description import has_experts, read_experts
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.mlx.description import MLXDescription, expert_counts
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.routing import Routing


class Mixtral(Mistral):
    model_type = "mixtral"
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


class MixtralInGGUF(LlamaInGGUF):
    """To llama.cpp it is a Llama with experts."""

    name = "llama"
    model_types = ("mixtral",)
    names: ClassVar = LlamaInGGUF.names | {
        "block_sparse_moe.gate": "ffn_gate_inp",
        "experts.w1": "ffn_gate_exps",
        "experts.w2": "ffn_down_exps",
        "experts.w3": "ffn_up_exps",
    }

    def reads(self, metadata: Metadata) -> bool:
        return has_experts(metadata)

    def read_options(self, metadata: Metadata) -> ModelConfig:
        return read_experts(metadata, "num_local_experts")


class MixtralInMLX(MLXDescription):
    model_types = ("mixtral",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")
    scalings = ()
    experts_module = "block_sparse_moe.switch_mlp"

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | expert_counts(architecture, "num_local_experts")
