"""Qwen3-MoE: Qwen3 with routed experts in some of its blocks, or in all."""

from typing import Any, ClassVar

from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import GGUFDescription, read_experts
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.gguf.ollama import OllamaEngine
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import MLXDescription, expert_counts, given_entries
from jaxoff.models.parts.experts import ExpertsSpec, Gating
from jaxoff.models.parts.routing import Routing


class Qwen3Moe(Llama):
    model_type = "qwen3_moe"
    loaders = Loaders(vllm_names=(("mlp.gate_proj", "mlp.gate_up_proj"),))
    torch_class = "Qwen3MoeForCausalLM"
    aliases: ClassVar = {"num_local_experts": "num_experts"}
    defaults: ClassVar = {
        "intermediate_size": 6144,
        "num_key_value_heads": 4,
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "sliding_window": 4096,
    }

    def _options(self) -> dict[str, Any]:
        return self._attention_biases() | {"qk_norm": True}

    def _block_options(self, block: int) -> dict[str, Any]:
        is_dense = (
            block in (self.config.get("mlp_only_layers") or ())
            or self.config.get("num_experts") == 0
        )
        if is_dense or (block + 1) % self.size("decoder_sparse_step", 1):
            return {}
        counts = self.size("num_experts", 128), self.size("num_experts_per_tok", 8)
        routing = Routing(*counts, bool(self.config.get("norm_topk_prob")))
        mix = Gating(self.config["hidden_act"])
        return {"experts": ExpertsSpec(routing, self.size("moe_intermediate_size", 768), mix)}

    def _window(self, block: int) -> int | None:
        return self._window_if(self.config.get("use_sliding_window"))


class Qwen3MoeInGGUF(GGUFDescription):
    name = "qwen3moe"
    model_types = ("qwen3_moe",)
    ollama_engine = OllamaEngine("qwen2")

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata) | read_experts(metadata, "num_experts")
        return config | {
            "moe_intermediate_size": metadata.size("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }


class Qwen3MoeInMLX(MLXDescription):
    model_types = ("qwen3_moe",)
    ignored_keys = ("attention_bias", "mlp_bias")
    scalings = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        config = architecture.text_config
        options = {"decoder_sparse_step": 1, "moe_intermediate_size": 768, "norm_topk_prob": False}
        return {
            **super().entries(architecture),
            **given_entries(architecture, options),
            **expert_counts(architecture, "num_experts"),
            "mlp_only_layers": config.get("mlp_only_layers") or [],
        }
