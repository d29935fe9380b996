"""GPT-2: learned positions, layer norms, and one fused projection for q, k and v."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import TOKEN_CLASSIFIER
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.family import Family
from jaxoff.models.gguf.description import GGUFDescription, spec_of
from jaxoff.models.gguf.metadata import Entries, Metadata
from jaxoff.models.loaders import Loaders
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.names import Leaves
from jaxoff.models.parts.attention import Attention, split_heads
from jaxoff.models.parts.layers import (
    Cache,
    Constant,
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
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer
from jaxoff.models.stage import Blueprint, Stage

FLAX_GPT2_MARK = "transformer.h.0.attn.c_attn.kernel"  # its shape tells the orientation


@dataclass(frozen=True)
class GPT2Spec:
    vocab_size: int
    positions: int
    width: int
    mlp_width: int
    head_dim: int
    scale_by_head_dim: bool
    scale_by_depth: bool
    activation: str
    epsilon: float
    causal: bool

    def mlp(self) -> MLPSpec:
        return MLPSpec(
            self.width, self.mlp_width, activation(self.activation), ("c_fc",), "c_proj", bias=True
        )


class GPT2Embedding(nnx.Module):
    token_table = "wte.embedding"

    def __init__(self, spec: GPT2Spec, rngs: nnx.Rngs) -> None:
        self.wte = Embed(spec.vocab_size, spec.width, rngs=rngs)
        self.wpe = Embed(spec.positions, spec.width, rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return replace_tokens(flow, self.wte(flow["tokens"]) + self.wpe(flow["positions"]))


class GPT2Block(Block):
    aliases = ("GPT2TransformerBlock", "FlaxGPT2Block")

    def __init__(self, spec: GPT2Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.index = Constant(jnp.zeros((), jnp.int32))
        self.ln_1 = layer_norm(spec.width, spec.epsilon, rngs)
        linear = partial(Linear, rngs=rngs)
        width = spec.width
        self.attn = Group(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.ln_2 = layer_norm(spec.width, spec.epsilon, rngs)
        self.mlp = MLP(spec.mlp(), rngs)

    def sublayers(self) -> tuple[Sublayer, ...]:
        heads = Axis("heads", self.spec.width // self.spec.head_dim)
        return (
            Residual(
                self,
                "ln_1",
                {"attn.c_attn": heads._replace(fused=3)},
                self._attend,
                "attn.c_proj",
                heads,
            ),
            self.spec.mlp().sublayer(self, "ln_2"),
        )

    def _attend(self, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, k, v = (split_heads(x, self.spec.head_dim) for x in qkv)
        if self.spec.scale_by_depth:
            q = q / (self.index[...] + 1)
        scale = self.spec.head_dim**-0.5 if self.spec.scale_by_head_dim else 1.0
        return Attention(self.compute, scale, self.spec.causal)(flow, cache, q, k, v)


class GPT2FinalNorm(nnx.Module):
    def __init__(self, spec: GPT2Spec, rngs: nnx.Rngs) -> None:
        self.ln_f = layer_norm(spec.width, spec.epsilon, rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return flow | {"hidden": self.ln_f(flow["hidden"])}


class GPT2(Family):
    model_type = "gpt2"
    torch_class = "GPT2LMHeadModel"
    loaders = Loaders(
        gptq=True,
        flax=True,
        compressed_tensors_fault="transformers would load random weights without an error",
    )
    embedding = "transformer.wte.embedding"
    stores_transposed = False
    base_prefix = "transformer."
    unused_tensors = r".*\.attn\.(masked_)?bias"
    aliases: ClassVar = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    unsupported_keys = (*Family.unsupported_keys, "add_cross_attention")

    def _describe(self) -> None:
        self.width, heads = self.size("n_embd"), self.size("n_head")
        if self.width % heads:
            raise JaxoffError(
                f"The model's config has n_embd={self.width}, no multiple of n_head={heads}."
            )
        self.max_positions = self.position_limit = self.size("n_positions", 1024)
        spec = GPT2Spec(
            vocab_size=self.vocab_size,
            positions=self.max_positions,
            width=self.width,
            mlp_width=self.size("n_inner", 4 * self.width),
            head_dim=self.width // heads,
            scale_by_head_dim=bool(self.config.get("scale_attn_weights", True)),
            scale_by_depth=bool(self.config.get("scale_attn_by_inverse_layer_idx")),
            activation=self.config.get("activation_function", "gelu_new"),
            epsilon=float(self.config.get("layer_norm_epsilon", 1e-5)),
            causal=self.causal,
        )
        self.heads = heads
        self.kv_width = self.width
        names = (f"transformer.h.{index}" for index in range(self.size("n_layer")))
        self.token_stages = (
            Stage("transformer.wte", Blueprint(GPT2Embedding, spec), "transformer"),
            *(
                Stage(
                    name,
                    Blueprint(GPT2Block, spec),
                    name,
                    constants={"index": np.array(index, np.int32)},
                )
                for index, name in enumerate(names)
            ),
            Stage("transformer.ln_f", Blueprint(GPT2FinalNorm, spec), "transformer"),
        )

    def _classifier_layer(self) -> tuple[str, bool]:
        return ("classifier", True) if self.model_class is TOKEN_CLASSIFIER else ("score", False)


def is_flax_gpt2(leaves: Leaves) -> bool:
    """FlaxGPT2 has our names, and keeps its blocks' kernels as [out, in]."""
    shape: tuple[int, ...] = getattr(leaves.get(FLAX_GPT2_MARK), "shape", ())
    return len(shape) == 2 and shape[0] == 3 * shape[1]


def with_flipped_kernels(leaves: Leaves) -> Leaves:
    """From FlaxGPT2's leaves to ours, or back."""
    return {
        name: leaf.T if fnmatchcase(name, "transformer.h.*.kernel") else leaf
        for name, leaf in leaves.items()
    }


class GPT2InGGUF(GGUFDescription):
    name = "gpt2"
    model_types = ("gpt2",)
    names: ClassVar = {
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    }
    outer_names: ClassVar = {
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.ln_f": "output_norm",
    }

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        return {
            "context_length": spec.positions,
            "embedding_length": spec.width,
            "block_count": len(architecture.chain.blocks),
            "feed_forward_length": spec.mlp_width,
            "attention.head_count": architecture.sizes.heads,
            "attention.layer_norm_epsilon": spec.epsilon,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        return {
            "model_type": "gpt2",
            "n_positions": metadata.size("context_length"),
            "n_embd": metadata.size("embedding_length"),
            "n_layer": metadata.depth,
            "n_inner": self.read_mlp_width(metadata),
            "n_head": self.uniform_size(metadata, "attention.head_count"),
            "layer_norm_epsilon": metadata.number("attention.layer_norm_epsilon"),
        }


class GPT2InMLX(MLXDescription):
    model_types = ("gpt2",)
    activation = ("activation_function", "gelu_new")
    prefixes = (("transformer.", "model."),)

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return {
            "vocab_size": spec.vocab_size,
            "n_embd": spec.width,
            "n_head": spec.width // spec.head_dim,
            "n_layer": len(architecture.chain.blocks),
            "n_positions": spec.positions,
            "n_ctx": spec.positions,
            "layer_norm_epsilon": spec.epsilon,
        }
