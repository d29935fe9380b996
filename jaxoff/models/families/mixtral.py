"""Mixtral: Mistral with routed experts for an MLP. Its names are those of its checkpoints, a tensor for each expert."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.models.families.llama import Mistral
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.experts import RoutedExperts
from jaxoff.models.parts.layers import Group, Linear, activation
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer

_MOE = "block_sparse_moe"


@dataclass(frozen=True, kw_only=True)
class MixtralSpec(DecoderSpec):
    experts: int
    experts_per_token: int


class MixtralDecoderLayer(Block):
    def __init__(self, spec: MixtralSpec, rngs: nnx.Rngs) -> None:
        def linear(rows: int, columns: int) -> Linear:
            return Linear(rows, columns, use_bias=False, rngs=rngs)

        up = spec.width, spec.mlp_width
        experts = {str(at): Group(w1=linear(*up), w3=linear(*up), w2=linear(*up[::-1])) for at in range(spec.experts)}
        self.spec, self.act_fn = spec, activation(spec.activation)
        self.input_layernorm, self.self_attn = spec.norm(), RotaryAttention(spec, rngs)
        self.post_attention_layernorm = spec.norm()
        self.block_sparse_moe = Group(gate=linear(spec.width, spec.experts), experts=Group(**experts))

    def sublayers(self) -> tuple[Sublayer, ...]:
        prefixes = (f"{_MOE}.experts.{index}" for index in range(self.spec.experts))
        experts = RoutedExperts(
            self,
            "post_attention_layernorm",
            router=f"{_MOE}.gate",
            experts=tuple((f"{prefix}.w1", f"{prefix}.w3", f"{prefix}.w2") for prefix in prefixes),
            per_token=self.spec.experts_per_token,
            activation=self.act_fn,
            axis=Axis("mlp", self.spec.mlp_width),
        )
        return self.self_attn.sublayer(self, "input_layernorm"), experts


class Mixtral(Mistral):
    model_type = family = "mixtral"
    torch_class = "MixtralForCausalLM"
    block_class, spec_class = MixtralDecoderLayer, MixtralSpec
    aliases: ClassVar = {"num_experts": "num_local_experts"}
    stacked_layers = "*.experts.*"
    defaults: ClassVar = Mistral.defaults | {"sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}

    def _options(self) -> dict[str, Any]:
        experts = self.size("num_local_experts", 8)
        if (per_token := self.size("num_experts_per_tok", 2)) > experts:
            raise JaxoffError(f"The model's config has num_experts_per_tok={per_token}, and only {experts} experts.")
        return {"experts": experts, "experts_per_token": per_token}

    def stored_names(self, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """In memory, transformers stacks the experts, and joins their gate and up layers."""
        named = {}
        for name, tensor in tensors.items():
            name = name.replace(".mlp.", f".{_MOE}.")
            if (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)) and tensor.ndim == 3:
                layers = ("w1", "w3") if stacked[2] == "gate_up" else ("w2",)
                for index, expert in enumerate(tensor):
                    for layer, matrix in zip(layers, np.array_split(expert, len(layers)), strict=True):
                        named[f"{stacked[1]}.{index}.{layer}.weight"] = matrix
            else:
                named[name] = tensor
        return named
