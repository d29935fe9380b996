"""What a family says of its GGUF file. The defaults are Llama's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.gguf.metadata import (
    MAX_HEAD_DIM,
    Entries,
    Metadata,
    UnsupportedError,
    one_or_each,
)
from jaxoff.models.gguf.ollama import OllamaEngine, older_llama_cpp_obstacle
from jaxoff.models.gguf.rope import rope_entries, rope_parameters, rope_vectors
from jaxoff.models.names import is_scale_name
from jaxoff.models.parts.rope import Rope

HEAD_TENSOR = "output.weight"
WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"


class Swap(NamedTuple):
    """An order of items.

    After the first `start` items, the rest take `shape`, whose two middle axes change places.
    """

    shape: tuple[int, int, int, int]
    start: int = 0

    def order(self) -> np.ndarray:
        """For each item in the file, its index in our leaf."""
        rest = np.arange(np.prod(self.shape)).reshape(self.shape).swapaxes(1, 2).ravel()
        return np.concatenate([np.arange(self.start), self.start + rest])


@dataclass(frozen=True)
class Change:
    """How a tensor differs from its leaf, once both have their outputs first.

    Attributes:
        outputs: the order of the outputs.
        inputs: the order of the inputs, which move as whole heads.
        to_file: a function of a vector's values.
        from_file: the inverse of `to_file`.
    """

    outputs: Swap | None = None
    inputs: Swap | None = None
    to_file: Callable[[np.ndarray], np.ndarray] | None = None
    from_file: Callable[[np.ndarray], np.ndarray] | None = None


class Predictor(NamedTuple):
    """Where a checkpoint has the layer that predicts a further token.

    Attributes:
        block: how the names start of its tensors that any block has.
        modules: its other modules, by llama.cpp's names for them.
        config: the entries under which a model that is one block deeper ends in such a block.
    """

    block: str
    modules: dict[str, str]
    config: ModelConfig


class GGUFDescription:
    """A family as llama.cpp has it. A subclass that sets `name` is found by that alone.

    `describe` and `read_config` are each other's inverse. `read_config` must give the model that
    llama.cpp runs. Then `describe` need check nothing: a model that does not come back as it went
    in is refused.

    Attributes:
        name: the architecture's name in llama.cpp.
        model_types: those that are written so. A file is read as the first of them.
        pairs_neighbours: llama.cpp's RoPE pairs neighbouring channels, where transformers pairs
            the two halves of a head.
        rope_tensors: the tensors of RoPE's divisors that llama.cpp reads.
        own_head: whether llama.cpp gives it a head beside the embedding. None if it takes either.
        has_head_dim: a key gives a head's width. Otherwise the heads divide the model's width.
        window_period: the last block of so many has no window. None if no block has one.
        folded_fields: the fields of the spec that a `Change` puts into the weights.
        encodes_prompt: an encoder reads the prompt, which therefore keeps its closing EOS.
        ollama_renderers: where Ollama builds the family's prompts by code of its own, and ignores
            any template: each renderer's name, and its prompt for the question "Hello".
        ollama_engine: Ollama's own code for it. None if Ollama runs it with llama.cpp.
        ollama_poolings: those of an embedding model with which Ollama gives the right vector. For
            most families it takes the last token's, whatever the header says.
        names: the tensor's name for each module or leaf of a block. Several names share the
            outputs equally.
        reads_like: the matrices of a block that are no layers, though llama.cpp quantizes them,
            each with a layer's tensor that has the same inputs.
        outer_names: the tensor's name for each module outside the blocks.
    """

    name: ClassVar[str]
    model_types: ClassVar[tuple[str, ...]]
    pairs_neighbours: ClassVar[bool] = False
    rope_tensors: ClassVar[tuple[str, ...]] = ()
    own_head: ClassVar[bool | None] = None
    has_head_dim: ClassVar[bool] = True
    window_period: ClassVar[int | None] = None
    folded_fields: ClassVar[tuple[str, ...]] = ()
    encodes_prompt: ClassVar[bool] = False
    ollama_renderers: ClassVar[dict[str, str]] = {}
    ollama_engine: ClassVar[OllamaEngine | None] = None
    ollama_poolings: ClassVar[tuple[str, ...]] = ("LAST",)
    reads_like: ClassVar[dict[str, str]] = {}
    names: ClassVar[dict[str, str | tuple[str, ...]]] = {
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        "self_attn.o_proj": "attn_output",
        "mlp.gate": "ffn_gate_inp",
        **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
        **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
        **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
        **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    }
    outer_names: ClassVar[dict[str, str]] = {
        "model.embed_tokens": "token_embd",
        "model.norm": "output_norm",
    }

    def holds(self, architecture: Architecture) -> bool:
        return architecture.model_type in self.model_types

    def reads(self, metadata: Metadata) -> bool:
        """Whether a file with its `name` is of this family.

        Where several families have one name, a subclass is asked before its base.
        """
        return True

    def locate(self, leaf: str) -> tuple[str, str] | None:
        """The start of a leaf's tensor's name, and the leaf's name within its block.

        Returns None for a leaf outside the blocks.
        """
        match = re.fullmatch(r"\w+\.(?:layers|h)\.(\d+)\.(.*)", leaf)
        if match is None:
            return None
        return f"blk.{match[1]}.", re.sub(r".*\bexperts\.\d+\.", "experts.", match[2])

    def change(self, architecture: Architecture, leaf: str) -> Change:
        if self.pairs_neighbours and (match := re.search(r"\.([qk])_proj\.", leaf)):
            spec = spec_of(architecture)
            heads = {"q": spec.heads, "k": spec.kv_heads}[match[1]]
            return Change(Swap((heads, 2, spec.head_dim // 2, 1)))
        offset = architecture.norms.offset
        if offset and is_scale_name(leaf):
            return Change(
                to_file=lambda gains: gains + offset, from_file=lambda gains: gains - offset
            )
        return Change()

    def rope(self, architecture: Architecture) -> Rope:
        """The RoPE of the blocks without a window, if there are any."""
        specs = [spec for spec in specs_of(architecture) if spec.rope.frequencies]
        if not specs:
            raise UnsupportedError("none of its blocks has RoPE")
        return min(specs, key=lambda spec: spec.window is not None).rope

    def vectors(self, architecture: Architecture) -> dict[str, np.ndarray]:
        """The tensors that are no leaves."""
        if not self.rope_tensors:
            return {}
        vectors = rope_vectors(self.rope(architecture))
        return {name: vector for name, vector in vectors.items() if name in self.rope_tensors}

    def predictor(self, architecture: Architecture) -> Predictor | None:
        """None if the family has no such layer, or llama.cpp would not read it."""
        return None

    def caveats(self, architecture: Architecture) -> list[str]:
        return []

    def ollama_obstacle(self, architecture: Architecture, splitting: str) -> str | None:
        """Why Ollama would not compute what llama.cpp does, as a clause.

        `splitting` is the kind of the model's tokenizer, as in `OllamaEngine`.
        """
        engine = self.ollama_engine
        if not architecture.causal:
            return "it lets each token attend only to those before it"
        if self.window_period and not (engine and engine.reads_pattern):
            period = self.window_period
            for block, spec in enumerate(specs_of(architecture), start=1):
                if (spec.window is None) != (block % period == 0):
                    return f"it gives a sliding window to all but the last of each {period} blocks"
        if engine is None:
            return older_llama_cpp_obstacle(splitting)
        if not engine.takes(splitting):
            return f"for this family it has only the kind of tokenizer {engine.splitting!r}"
        return engine.rope_obstacle(self.rope(architecture))

    def describe(self, architecture: Architecture) -> Entries:
        specs = specs_of(architecture)
        spec = spec_of(architecture)
        context = architecture.positions.trained
        if not self.window_period:
            # llama.cpp gives this family no window, and a context within one needs none.
            context = min([context, *(each.window for each in specs if each.window)])
        entries = {
            "context_length": context,
            "embedding_length": spec.width,
            "block_count": len(specs),
            "feed_forward_length": one_or_each([each.mlp_width for each in specs]),
            "attention.head_count": spec.heads,
            "attention.head_count_kv": one_or_each([each.kv_heads for each in specs]),
            "attention.layer_norm_rms_epsilon": spec.epsilon,
        }
        if self.has_head_dim:
            entries["attention.key_length"] = spec.head_dim
            entries["attention.value_length"] = spec.head_dim
        elif spec.heads * spec.head_dim != spec.width:
            raise UnsupportedError(
                f"llama.cpp's {self.name} needs heads that divide the width among them"
            )
        if experts := architecture.chain.experts:
            entries["expert_count"] = experts.count
            entries["expert_used_count"] = experts.routing.per_token
            entries["expert_feed_forward_length"] = experts.mlp_width
        if self.window_period:
            entries |= self._describe_windows(architecture)
        return entries | rope_entries(self.rope(architecture))

    def _describe_windows(self, architecture: Architecture) -> Entries:
        windows = [spec.window for spec in specs_of(architecture)]
        if any(windows) and not architecture.causal:
            raise UnsupportedError("llama.cpp's windows are for causal attention")
        entries: Entries = {}
        period = period_of([window is None for window in windows])
        if period != self.window_period:
            entries[PATTERN] = period
        entries[WINDOW] = max(filter(None, windows), default=architecture.positions.trained)
        return entries

    def read_config(self, metadata: Metadata) -> ModelConfig:
        width = metadata.size("embedding_length")
        heads = self.uniform_size(metadata, "attention.head_count")
        head_dim = self.read_head_dim(metadata, width // heads)
        if not 0 < head_dim <= MAX_HEAD_DIM:
            raise UnsupportedError(
                f"its heads have {head_dim} channels; expected 1 to {MAX_HEAD_DIM}"
            )
        config = {
            "model_type": self.model_types[0],
            "max_position_embeddings": metadata.size("context_length", most=2**31),
            "hidden_size": width,
            "num_hidden_layers": metadata.depth,
            "intermediate_size": self.read_mlp_width(metadata),
            "num_attention_heads": heads,
            "num_key_value_heads": self.read_kv_heads(metadata, heads),
            "head_dim": head_dim,
            "rope_parameters": rope_parameters(metadata, head_dim),
        }
        if self.window_period:
            config["sliding_window"] = metadata.size(WINDOW, 0, least=0, most=2**31) or None
            config["layer_types"] = [
                "sliding_attention" if slides else "full_attention"
                for slides in self.read_sliding(metadata)
            ]
        return config | self.read_epsilon(metadata)

    def unread_tensors(self, metadata: Metadata) -> list[str]:
        """How the names start of tensors that a file may have, and that change no logit."""
        return [f"blk.{block}." for block in range(metadata.depth, metadata.size("block_count"))]

    def read_head_dim(self, metadata: Metadata, default: int) -> int:
        if not self.has_head_dim:
            return default
        return metadata.size("attention.key_length", default)

    def read_mlp_width(self, metadata: Metadata) -> int:
        return self.uniform_size(metadata, "feed_forward_length")

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        key = "attention.head_count_kv"
        if key not in metadata:
            return heads
        return self.uniform_size(metadata, key)

    def read_epsilon(self, metadata: Metadata) -> ModelConfig:
        return {"rms_norm_eps": metadata.number("attention.layer_norm_rms_epsilon")}

    def read_sliding(self, metadata: Metadata) -> list[bool]:
        """For each block, whether it has a window."""
        if not metadata.size(WINDOW, 0, least=0, most=2**31):
            return [False] * metadata.depth
        if metadata.is_array(PATTERN):
            return list(map(bool, metadata.numbers(PATTERN, metadata.depth)))
        period = metadata.size(PATTERN, self.window_period, least=0)
        return [not period or (block + 1) % period != 0 for block in range(metadata.depth)]

    @staticmethod
    def uniform_size(metadata: Metadata, key: str) -> int:
        first, *others = metadata.sizes_by_block(key)
        if set(others) - {first}:
            raise UnsupportedError(f"its blocks differ in {key}")
        return first


def spec_of(architecture: Architecture) -> Any:
    """The last block's spec, for what all blocks share."""
    return architecture.chain.blocks[-1].blueprint.spec


def period_of(is_full: list[bool]) -> int:
    """llama.cpp gives full attention to the last block of each period."""
    return [*is_full, True].index(True) + 1


def has_experts(metadata: Metadata) -> bool:
    return metadata.size("expert_count", 0, least=0) > 0


def read_experts(metadata: Metadata, count_key: str) -> ModelConfig:
    return {
        count_key: metadata.size("expert_count"),
        "num_experts_per_tok": metadata.size("expert_used_count"),
    }


def read_biases(metadata: Metadata) -> ModelConfig:
    return {
        "attention_bias": metadata.has_tensor("blk.0.attn_q.bias"),
        "mlp_bias": metadata.has_tensor("blk.0.ffn_up.bias"),
    }


def check_one_rope(metadata: Metadata) -> None:
    """Raises unless the blocks with a window have the RoPE of the others."""
    in_windows = metadata.number("rope.freq_base_swa", None)
    if in_windows not in (None, metadata.number("rope.freq_base", 1e4)):
        raise UnsupportedError("its windows have a RoPE of their own")
