"""What a family says of its file. The defaults are Llama's."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxoff.formats.gguf.metadata import (
    MAX_HEAD_DIM,
    Entries,
    Metadata,
    UnsupportedError,
    one_or_each,
)
from jaxoff.formats.gguf.rope import rope_entries, rope_parameters, rope_vectors
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import is_scale_name
from jaxoff.models.parts.rope import Rope

Config = dict[str, Any]  # as in config.json
HEAD_TENSOR = "output.weight"
WINDOW = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"


class Swap(NamedTuple):
    """An order: after the first `start` items, the rest take `shape`, and its two middle axes
    change places.
    """

    shape: tuple[int, int, int, int]
    start: int = 0

    def order(self) -> np.ndarray:
        """For each item in the file, its index in our leaf."""
        rest = np.arange(np.prod(self.shape)).reshape(self.shape).swapaxes(1, 2).ravel()
        return np.concatenate([np.arange(self.start), self.start + rest])


@dataclass(frozen=True)
class Change:
    """How a tensor differs from its leaf, once both have their outputs first."""

    outputs: Swap | None = None
    inputs: Swap | None = None  # of whole heads
    to_file: Callable[[np.ndarray], np.ndarray] | None = None  # on a vector's values
    from_file: Callable[[np.ndarray], np.ndarray] | None = None


class Family:
    """`describe` and `read_config` are each other's inverse.

    `read_config` must give the model that llama.cpp runs. Then `describe` need check nothing: a
    model that does not come back as it went in is refused.
    """

    name: ClassVar[str]  # llama.cpp's
    model_types: ClassVar[tuple[str, ...]]  # ours. A file is read as the first
    # In RoPE, where transformers pairs the two halves of a head.
    pairs_neighbours: ClassVar[bool] = False
    rope_tensors: ClassVar[tuple[str, ...]] = ()  # that llama.cpp reads
    own_head: ClassVar[bool | None] = None  # None: llama.cpp takes either
    has_head_dim: ClassVar[bool] = True  # otherwise the heads divide the width among them
    # The last block of so many has no window. None: no block has one.
    window_period: ClassVar[int | None] = None
    # Of the spec, which a `Change` puts into the weights.
    folded_fields: ClassVar[tuple[str, ...]] = ()
    # By a module's name in a block, or a leaf's. Several names share the outputs equally.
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

    def locate(self, leaf: str) -> tuple[str, str] | None:
        """For a leaf in a block: what its tensor's name starts with, and its key in `names`, with
        its last part.
        """
        match = re.fullmatch(r"\w+\.(?:layers|h)\.(\d+)\.(.*)", leaf)
        return match and (f"blk.{match[1]}.", re.sub(r".*\bexperts\.\d+\.", "experts.", match[2]))

    def change(self, architecture: Architecture, leaf: str) -> Change:
        if self.pairs_neighbours and (match := re.search(r"\.([qk])_proj\.", leaf)):
            spec = spec_of(architecture)
            return Change(
                Swap((spec.heads if match[1] == "q" else spec.kv_heads, 2, spec.head_dim // 2, 1))
            )
        if (offset := architecture.norm_offset) and is_scale_name(leaf):
            return Change(
                to_file=lambda gains: gains + offset, from_file=lambda gains: gains - offset
            )
        return Change()

    def rope(self, architecture: Architecture) -> Rope:
        """That of the blocks without a window, if there are any."""
        specs = [spec for spec in specs_of(architecture) if spec.rope.frequencies]
        if not specs:
            raise UnsupportedError("none of its blocks has RoPE")
        return min(specs, key=lambda spec: spec.window is not None).rope

    def vectors(self, architecture: Architecture) -> dict[str, np.ndarray]:
        """The tensors that are no leaves."""
        vectors = rope_vectors(self.rope(architecture)) if self.rope_tensors else {}
        return {name: vector for name, vector in vectors.items() if name in self.rope_tensors}

    def caveats(self, architecture: Architecture) -> list[str]:
        return []

    def describe(self, architecture: Architecture) -> Entries:
        specs = specs_of(architecture)
        spec = spec_of(architecture)
        # Within one window none is needed.
        windows = [] if self.window_period else [each.window for each in specs if each.window]
        entries = {
            "context_length": min([architecture.max_positions, *windows]),
            "embedding_length": spec.width,
            "block_count": len(specs),
            "feed_forward_length": one_or_each([each.mlp_width for each in specs]),
            "attention.head_count": spec.heads,
            "attention.head_count_kv": one_or_each([each.kv_heads for each in specs]),
            "attention.layer_norm_rms_epsilon": spec.epsilon,
        }
        if self.has_head_dim:
            entries |= {
                "attention.key_length": spec.head_dim,
                "attention.value_length": spec.head_dim,
            }
        elif spec.heads * spec.head_dim != spec.width:
            raise UnsupportedError(
                f"llama.cpp's {self.name} needs heads that divide the width among them"
            )
        if experts := architecture.experts:
            entries |= {
                "expert_count": experts.count,
                "expert_used_count": experts.routing.per_token,
            }
            entries["expert_feed_forward_length"] = experts.mlp_width
        windowed = self._describe_windows(architecture) if self.window_period else {}
        return entries | windowed | rope_entries(self.rope(architecture))

    def _describe_windows(self, architecture: Architecture) -> Entries:
        windows = [spec.window for spec in specs_of(architecture)]
        if any(windows) and not architecture.causal:
            raise UnsupportedError("llama.cpp's windows are for causal attention")
        period = period_of([window is None for window in windows])
        pattern = {} if period == self.window_period else {PATTERN: period}
        return pattern | {WINDOW: max(filter(None, windows), default=architecture.max_positions)}

    def read_config(self, metadata: Metadata) -> Config:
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
            kinds = (
                "sliding_attention" if each else "full_attention"
                for each in self.read_sliding(metadata)
            )
            config["layer_types"] = list(kinds)
        return config | self.read_epsilon(metadata)

    def read_head_dim(self, metadata: Metadata, default: int) -> int:
        return metadata.size("attention.key_length", default) if self.has_head_dim else default

    def read_mlp_width(self, metadata: Metadata) -> int:
        return self.uniform_size(metadata, "feed_forward_length")

    def read_kv_heads(self, metadata: Metadata, heads: int) -> int:
        key = "attention.head_count_kv"
        return self.uniform_size(metadata, key) if key in metadata else heads

    def read_epsilon(self, metadata: Metadata) -> Config:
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


def specs_of(architecture: Architecture) -> list[Any]:
    return [stage.blueprint.spec for stage in architecture.blocks]


def spec_of(architecture: Architecture) -> Any:
    """The last block's, for what all blocks share."""
    return architecture.token_stages[-2 - bool(architecture.classifier)].blueprint.spec


def period_of(is_full: list[bool]) -> int:
    """llama.cpp gives full attention to the last block of each period."""
    return [*is_full, True].index(True) + 1


def read_experts(metadata: Metadata, count_key: str) -> Config:
    return {
        count_key: metadata.size("expert_count"),
        "num_experts_per_tok": metadata.size("expert_used_count"),
    }


def check_one_rope(metadata: Metadata) -> None:
    """For a family whose windows have the RoPE of its other blocks."""
    if metadata.number("rope.freq_base_swa", None) not in (
        None,
        metadata.number("rope.freq_base", 1e4),
    ):
        raise UnsupportedError("its windows have a RoPE of their own")
