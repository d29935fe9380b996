"""GPT-NeoX and Pythia: layer norms, RoPE on a part of each head, and an MLP that runs beside the
attention.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import TOKEN_CLASSIFIER
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import Change, GGUFDescription, Swap, spec_of
from jaxoff.models.gguf.metadata import Entries, Metadata
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.layers import (
    Cache,
    Embed,
    Flow,
    Group,
    Linear,
    activation,
    layer_norm,
    replace_tokens,
)
from jaxoff.models.parts.mlp import MLP, MLPSpec
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.rope import Rope, rope_from_config
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer
from jaxoff.models.stage import Blueprint, Stage


@dataclass(frozen=True, kw_only=True)
class NeoXSpec(DecoderSpec):
    parallel: bool

    def mlp(self) -> MLPSpec:
        mix = activation(self.activation)
        return MLPSpec(
            self.width, self.mlp_width, mix, ("dense_h_to_4h",), "dense_4h_to_h", bias=True
        )


class NeoXEmbedding(nnx.Module):
    token_table = "embed_in.embedding"

    def __init__(self, spec: NeoXSpec, rngs: nnx.Rngs) -> None:
        self.embed_in = Embed(spec.vocab_size, spec.width, rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return replace_tokens(flow, self.embed_in(flow["tokens"]))


class NeoXFinalNorm(nnx.Module):
    def __init__(self, spec: NeoXSpec, rngs: nnx.Rngs) -> None:
        self.final_layer_norm = layer_norm(spec.width, spec.epsilon, rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return flow | {"hidden": self.final_layer_norm(flow["hidden"])}


class _KeepingInput(Residual):
    def finish(self, flow: Flow, inner: jax.Array) -> Flow:
        return super().finish(flow, inner) | {"block_input": flow["hidden"]}


class GPTNeoXLayer(Block):
    def __init__(self, spec: NeoXSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        width = spec.width
        in_attention = partial(Linear, use_bias=spec.qkv_bias, rngs=rngs)
        self.input_layernorm, self.post_attention_layernorm = (
            layer_norm(width, spec.epsilon, rngs) for _ in range(2)
        )
        self.attention = Group(
            query_key_value=in_attention(width, 3 * width), dense=in_attention(width, width)
        )
        self.mlp = MLP(spec.mlp(), rngs)

    def sublayers(self) -> tuple[Sublayer, ...]:
        heads = Axis("heads", self.spec.heads)
        kind = _KeepingInput if self.spec.parallel else Residual
        attention = kind(
            self,
            "input_layernorm",
            {"attention.query_key_value": heads},
            self._attend,
            "attention.dense",
            heads,
        )
        beside = (
            partial(Residual, reads="block_input", drops=("block_input",))
            if self.spec.parallel
            else Residual
        )
        return attention, self.spec.mlp().sublayer(self, "post_attention_layernorm", beside)

    def _attend(self, flow: Flow, cache: Cache | None, qkv: jax.Array) -> jax.Array:
        spec = self.spec
        q, k, v = jnp.split(split_heads(qkv, 3 * self.spec.head_dim), 3, axis=-1)
        return spec.attention(self.compute)(
            flow, cache, spec.rotate(flow, q), spec.rotate(flow, k), v
        )


class GPTNeoX(Llama):
    model_type = "gpt_neox"
    torch_class = "GPTNeoXForCausalLM"
    embedding = "gpt_neox.embed_in.embedding"
    base_prefix = "gpt_neox."
    unused_tensors = r".*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)"
    read_names = ((r"^embed_out\.", "lm_head."),)
    written_names = ((r"^lm_head\.", "embed_out."),)
    spec_class = NeoXSpec
    defaults: ClassVar = {
        "hidden_act": "gelu",
        "attention_bias": True,
        "use_parallel_residual": True,
    }

    def _options(self) -> dict[str, Any]:
        if self.width % self.heads:
            raise JaxoffError(
                f"The model's config has hidden_size={self.width}, no multiple of its "
                f"{self.heads} heads."
            )
        return self._attention_biases() | {
            "head_dim": self.width // self.heads,
            "kv_heads": self.heads,
            "epsilon": float(self.config.get("layer_norm_eps", 1e-5)),
            "parallel": bool(self.config["use_parallel_residual"]),
        }

    def _rope(self, head_dim: int) -> Rope:
        own_names = {
            "rope_theta": ("rotary_emb_base", 1e4),
            "partial_rotary_factor": ("rotary_pct", 0.25),
        }
        config = self.config | {key: self.config.get(*own) for key, own in own_names.items()}
        return rope_from_config(config, head_dim, self.max_positions, partial=True)

    def _stages(self, spec: Any, block_specs: list[Any]) -> tuple[Stage, ...]:
        self.extra_flow_width = self.width * spec.parallel
        names = (f"gpt_neox.layers.{index}" for index in range(len(block_specs)))
        return (
            Stage("gpt_neox.embed_in", Blueprint(NeoXEmbedding, spec), "gpt_neox"),
            *(Stage(name, Blueprint(GPTNeoXLayer, spec), name) for name in names),
            Stage("gpt_neox.final_layer_norm", Blueprint(NeoXFinalNorm, spec), "gpt_neox"),
        )

    def _classifier_layer(self) -> tuple[str, bool]:
        return ("classifier", True) if self.model_class is TOKEN_CLASSIFIER else ("score", False)


class GPTNeoXInGGUF(GGUFDescription):
    name = "gptneox"
    model_types = ("gpt_neox",)
    own_head = True
    has_head_dim = False
    names: ClassVar = GGUFDescription.names | {
        "attention.query_key_value": "attn_qkv",
        "attention.dense": "attn_output",
        "mlp.dense_h_to_4h": "ffn_up",
        "mlp.dense_4h_to_h": "ffn_down",
    }
    outer_names: ClassVar = {
        "gpt_neox.embed_in": "token_embd",
        "gpt_neox.final_layer_norm": "output_norm",
    }

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """llama.cpp has all queries, all keys and all values, where transformers goes by head."""
        if ".query_key_value." not in leaf:
            return Change()
        spec = spec_of(architecture)
        return Change(Swap((1, spec.heads, 3, spec.head_dim)))

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        entries["use_parallel_residual"] = spec_of(architecture).parallel
        entries["attention.layer_norm_epsilon"] = entries.pop("attention.layer_norm_rms_epsilon")
        del entries["attention.head_count_kv"]
        return entries

    def read_epsilon(self, metadata: Metadata) -> ModelConfig:
        return {"layer_norm_eps": metadata.number("attention.layer_norm_epsilon")}

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
        return config | {"use_parallel_residual": metadata.flag("use_parallel_residual")}


class GPTNeoXInMLX(MLXDescription):
    model_types = ("gpt_neox",)
    ignored_keys = ("head_dim", "rms_norm_eps", "attention_bias", "mlp_bias")
    fixed_keys: ClassVar = {"tie_word_embeddings": False}
    activation = ("hidden_act", "gelu_pytorch_tanh")
    prefixes = (
        ("gpt_neox.layers.", "model.h."),
        ("embed_out.", "model.embed_out."),
        ("gpt_neox.", "model."),
    )

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        own = {"layer_norm_eps": spec.epsilon, "use_parallel_residual": spec.parallel}
        return super().entries(architecture) | own

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        settings = specs_of(architecture)[0].rope.settings
        return {
            "rotary_emb_base": settings["rope_theta"],
            "rotary_pct": settings["partial_rotary_factor"],
        }

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        return super().as_computed(architecture) | {"intermediate_size": 4 * architecture.width}
