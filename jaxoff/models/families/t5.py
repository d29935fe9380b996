"""T5, v1.0 and v1.1 (Flan): an encoder and a decoder, each with one table of relative position
biases.
"""

import math
import re
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import BARE, ENCODER
from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.family import Family
from jaxoff.models.gguf.description import Change, GGUFDescription, spec_of
from jaxoff.models.gguf.metadata import MAX_BLOCKS, Entries, Metadata
from jaxoff.models.loaders import Loaders
from jaxoff.models.parts.attention import Attention, split_heads
from jaxoff.models.parts.experts import Gating
from jaxoff.models.parts.layers import (
    Cache,
    Embed,
    Flow,
    Group,
    Linear,
    RMSNorm,
    activation,
    replace_tokens,
)
from jaxoff.models.parts.mlp import MLP, MLPSpec
from jaxoff.models.parts.residual import CrossAttention, Residual
from jaxoff.models.parts.sublayer import Axis, Block, Sublayer
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.models.tasks import CausalLM, Seq2SeqLM


@dataclass(frozen=True)
class T5Spec:
    vocab_size: int
    width: int
    mlp_width: int
    heads: int
    head_dim: int
    buckets: int
    max_distance: int
    gated: bool
    activation: str
    epsilon: float
    output_scale: float
    is_decoder: bool = False
    is_last: bool = False  # of the model's stacks

    def mlp(self) -> MLPSpec:
        if self.gated:
            return MLPSpec(
                self.width, self.mlp_width, Gating(self.activation), ("wi_0", "wi_1"), "wo"
            )
        return MLPSpec(self.width, self.mlp_width, activation(self.activation), ("wi",), "wo")


class T5Embedding(nnx.Module):
    token_table = "shared.embedding"

    def __init__(self, spec: T5Spec, rngs: nnx.Rngs) -> None:
        self.shared = Embed(spec.vocab_size, spec.width, rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return replace_tokens(flow, self.shared(flow["tokens"]))


class T5Block(Block):
    def __init__(self, spec: T5Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.position_bias = Embed(spec.buckets, spec.heads, rngs=rngs)
        linear = partial(Linear, use_bias=False, rngs=rngs)
        inner = spec.heads * spec.head_dim

        def attention() -> Group:
            return Group(
                **{name: linear(spec.width, inner) for name in "qkv"}, o=linear(inner, spec.width)
            )

        parts: dict[str, nnx.Module] = {"SelfAttention": attention()}
        if spec.is_decoder:
            parts["EncDecAttention"] = attention()
        parts["DenseReluDense"] = MLP(spec.mlp(), rngs)
        layers = (
            Group(layer_norm=RMSNorm(spec.width, spec.epsilon), **{name: part})
            for name, part in parts.items()
        )
        self.layer = Group(**{str(index): layer for index, layer in enumerate(layers)})

    @property
    def needs(self) -> tuple[str, ...]:
        return ("memory", "memory_mask") if self.spec.is_decoder else ()

    def sublayers(self) -> tuple[Sublayer, ...]:
        q, k, v, o = (f"layer.0.SelfAttention.{name}" for name in "qkvo")
        heads = Axis("heads", self.spec.heads)
        sublayers = [
            Residual(
                self, "layer.0.layer_norm", dict.fromkeys((q, k, v), heads), self._attend, o, heads
            )
        ]
        if self.spec.is_decoder:
            q, k, v, o = (f"layer.1.EncDecAttention.{name}" for name in "qkvo")
            mix = self._attend_to_memory
            cross = CrossAttention(
                self, "layer.1.layer_norm", {q: heads}, mix, o, heads, memory_inputs=(k, v)
            )
            sublayers.append(cross)
        last = f"layer.{len(sublayers)}"
        return *sublayers, self.spec.mlp().sublayer(
            self, f"{last}.layer_norm", name=f"{last}.DenseReluDense"
        )

    def _attend(self, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, k, v = (split_heads(x, self.spec.head_dim) for x in qkv)
        bias = _RelativeBias(self.position_bias(jnp.arange(self.spec.buckets)), self.spec)
        return Attention(self.compute, 1.0, self.spec.is_decoder, bias=bias)(flow, cache, q, k, v)

    def _attend_to_memory(self, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        q, k, v = (split_heads(x, self.spec.head_dim) for x in qkv)
        return Attention(self.compute, 1.0, causal=False)(
            {"mask": flow["memory_mask"]}, None, q, k, v
        )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _RelativeBias:
    table: jax.Array  # [buckets, heads]
    spec: T5Spec = field(metadata={"static": True})

    def __call__(self, distances: jax.Array) -> jax.Array:
        return self.table[_buckets(distances, self.spec)]


def _buckets(distances: jax.Array, spec: T5Spec) -> jax.Array:
    """Near keys get a bucket each, and far ones share buckets that widen logarithmically."""
    count = spec.buckets if spec.is_decoder else spec.buckets // 2
    exact = count // 2
    # A table made on the host, in PyTorch's float32: an accelerator's log could tip a distance over
    # an edge.
    near = np.arange(spec.max_distance + 1)
    growth = np.log(np.maximum(near, 1).astype(np.float32) / exact) / math.log(
        spec.max_distance / exact
    )
    far = np.minimum(exact + (growth * (count - exact)).astype(np.int32), count - 1)
    table = jnp.asarray(np.where(near < exact, near, far))
    if spec.is_decoder:
        return table[jnp.clip(-distances, 0, spec.max_distance)]
    return table[jnp.minimum(jnp.abs(distances), spec.max_distance)] + count * (distances > 0)


class T5FinalNorm(nnx.Module):
    """Ends a stack.

    Where a decoder follows, it also turns the flow over to the decoder's tokens.
    """

    def __init__(self, spec: T5Spec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.final_layer_norm = RMSNorm(spec.width, spec.epsilon)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        normed = self.final_layer_norm(flow["hidden"])
        if self.spec.is_last:
            return flow | {"hidden": normed * self.spec.output_scale}
        decoder_input = {"tokens": flow["decoder_tokens"], "mask": flow["decoder_mask"]}
        return decoder_input | {"memory": normed, "memory_mask": flow["mask"]}


class T5(Family):
    model_type = "t5"
    torch_class = "T5ForConditionalGeneration"
    loaders = Loaders(vllm=False, reads_weights_itself=True)
    other_classes = (BARE, ENCODER)
    aliases: ClassVar = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    extrapolates = True  # its positions are relative, and its config gives no true limit
    embedding = "shared.embedding"
    unused_tensors = (
        r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    )
    embedding_copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")

    def _describe(self) -> None:
        # Transformers applies it to some of the masks, by its kernel.
        if self.config.get("is_causal") is not None:
            raise JaxoffError(
                "The model's config sets is_causal, which is not supported for a t5 model."
            )
        self.width = self.size("d_model")
        self.max_positions = self.size("n_positions", 512)
        projection = self.config.get("feed_forward_proj", "relu")
        default_activation = (
            "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        )
        # transformers 4 scaled the output exactly when the head was tied; 5 writes the choice down.
        self._scaled = self.config.get(
            "scale_decoder_outputs", self.config.get("tie_word_embeddings") is not False
        )
        spec = T5Spec(
            vocab_size=self.vocab_size,
            width=self.width,
            mlp_width=self.size("d_ff"),
            heads=self.size("num_heads"),
            head_dim=self.size("d_kv"),
            buckets=self.size("relative_attention_num_buckets", 32),
            max_distance=self.size("relative_attention_max_distance", 128),
            gated=bool(self.config.get("is_gated_act", projection.startswith("gated-"))),
            activation=self.config.get("dense_act_fn", default_activation),
            epsilon=float(self.config.get("layer_norm_epsilon", 1e-6)),
            output_scale=self.width**-0.5 if self._scaled and self.predicts_tokens else 1.0,
        )
        self.heads = spec.heads
        self.kv_width = spec.heads * spec.head_dim
        depth = self.size("num_layers")
        if self.model_class is ENCODER:
            self.task, self.token_stages = (
                CausalLM(),
                self._stack("encoder", replace(spec, is_last=True), depth),
            )
            return
        self.task, self.prompt_stages = Seq2SeqLM(), self._stack("encoder", spec, depth)
        decoder_depth = self.size("num_decoder_layers", depth)
        self.token_stages = self._stack(
            "decoder", replace(spec, is_decoder=True, is_last=True), decoder_depth
        )

    def _stack(self, stack: str, spec: T5Spec, depth: int) -> tuple[Stage, ...]:
        # Checkpoints file the stack's table under its first block, but every block reads it.
        table = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.embedding"
        shared = self.embedding
        names = (f"{stack}.block.{index}" for index in range(depth))
        return (
            Stage(f"{stack}.embed_tokens", Blueprint(T5Embedding, spec), stack, {shared: shared}),
            *(
                Stage(name, Blueprint(T5Block, spec), name, {"position_bias.embedding": table})
                for name in names
            ),
            Stage(f"{stack}.final_layer_norm", Blueprint(T5FinalNorm, spec), stack),
        )

    def _tying(self) -> dict[str, object]:
        return super()._tying() | {"scale_decoder_outputs": self._scaled}

    def _implies_own_head(self) -> bool:
        """transformers 5 calls every T5 tied.

        Those that do not scale their output have a head of their own.
        """
        return self.model_class is None and self.config.get("scale_decoder_outputs") is False


class T5InGGUF(GGUFDescription):
    name = "t5"
    model_types = ("t5",)
    folded_fields = ("output_scale",)
    encodes_prompt = True
    names: ClassVar = {
        "SelfAttention.layer_norm": "attn_norm",
        "SelfAttention.relative_attention_bias": "attn_rel_b",
        "EncDecAttention.layer_norm": "cross_attn_norm",
        "DenseReluDense.layer_norm": "ffn_norm",
        "DenseReluDense.wi": "ffn_up",
        "DenseReluDense.wi_0": "ffn_gate",
        "DenseReluDense.wi_1": "ffn_up",
        "DenseReluDense.wo": "ffn_down",
        **{f"SelfAttention.{part}": f"attn_{part}" for part in "qkvo"},
        **{f"EncDecAttention.{part}": f"cross_attn_{part}" for part in "qkvo"},
    }
    outer_names: ClassVar = {
        "shared": "token_embd",
        "encoder.final_layer_norm": "enc.output_norm",
        "decoder.final_layer_norm": "dec.output_norm",
    }
    _sublayers: ClassVar = {
        "enc": ("SelfAttention", "DenseReluDense"),
        "dec": ("SelfAttention", "EncDecAttention", "DenseReluDense"),
    }

    def locate(self, leaf: str) -> tuple[str, str] | None:
        match = re.fullmatch(r"(enc|dec)oder\.block\.(\d+)\.layer\.(\d)\.(.*)", leaf)
        if match is None:
            return None
        side, block, sublayer, key = match.groups()
        # Every sublayer's norm has one name, so the sublayer's own tells them apart.
        if key.startswith("layer_norm."):
            key = f"{self._sublayers[side][int(sublayer)]}.{key}"
        return f"{side}.blk.{block}.", key

    def change(self, architecture: Architecture, leaf: str) -> Change:
        """llama.cpp does not scale the output before a tied head, so the last norm does that."""
        if leaf != "decoder.final_layer_norm.scale":
            return Change()
        factor = spec_of(architecture).output_scale
        return Change(to_file=lambda gains: gains * factor, from_file=lambda gains: gains / factor)

    def unread_tensors(self, metadata: Metadata) -> list[str]:
        """Old checkpoints have a table that nothing reads, which llama.cpp's converter keeps."""
        return ["dec.blk.0.cross_attn_rel_b."]

    def ollama_obstacle(self, architecture: Architecture, splitting: str) -> str | None:
        return "it cannot run T5's encoder"

    def describe(self, architecture: Architecture) -> Entries:
        spec = spec_of(architecture)
        decoder_depth = len([each for each in specs_of(architecture) if each.is_decoder])
        entries: Entries = {}
        if decoder_depth:
            entries["decoder_block_count"] = decoder_depth
        return entries | {
            "context_length": architecture.positions.trained,
            "embedding_length": spec.width,
            "block_count": len(architecture.chain.blocks) - decoder_depth,
            "feed_forward_length": spec.mlp_width,
            "attention.head_count": spec.heads,
            "attention.key_length": spec.head_dim,
            "attention.value_length": spec.head_dim,
            "attention.layer_norm_rms_epsilon": spec.epsilon,
            "attention.relative_buckets_count": spec.buckets,
        }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        width = metadata.size("embedding_length")
        heads = self.uniform_size(metadata, "attention.head_count")
        projection = "relu"
        if metadata.has_tensor("enc.blk.0.ffn_gate.weight"):
            projection = "gated-gelu"
        return {
            "model_type": "t5",
            "n_positions": metadata.size("context_length"),
            "d_model": width,
            "num_layers": metadata.depth,
            "num_decoder_layers": metadata.size(
                "decoder_block_count", metadata.depth, most=MAX_BLOCKS
            ),
            "d_ff": self.read_mlp_width(metadata),
            "num_heads": heads,
            "d_kv": self.read_head_dim(metadata, width // heads),
            "layer_norm_epsilon": metadata.number("attention.layer_norm_rms_epsilon"),
            "relative_attention_num_buckets": metadata.size(
                "attention.relative_buckets_count", least=4, most=128
            ),
            "feed_forward_proj": projection,
            "scale_decoder_outputs": False,
            "decoder_start_token_id": metadata.size("decoder_start_token_id", 0, least=0),
        }


class T5EncoderInGGUF(T5InGGUF):
    name = "t5encoder"

    def holds(self, architecture: Architecture) -> bool:
        return super().holds(architecture) and architecture.torch_class.kind is ENCODER

    def describe(self, architecture: Architecture) -> Entries:
        """Without this key, llama-embedding would hide the later tokens from each one."""
        return super().describe(architecture) | {"attention.causal": False}

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        return config | {"architectures": ["T5EncoderModel"], "is_causal": None}
