"""What a GGUF header says of its model, with each value checked as it is asked for."""

import math
import reprlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError

Entries = dict[str, Any]  # by key, without the architecture's name in front
ARCHITECTURE = "general.architecture"
# A header could otherwise make us build a model of any size before its tensors are looked at.
MAX_SIZE = 2**24
MAX_BLOCKS = 512
MAX_HEAD_DIM = 4096
_REQUIRED: Any = object()


class UnsupportedError(JaxoffError):
    """A reason, as a clause. The writer and the reader each put their own words in front of it."""


@dataclass(frozen=True)
class Metadata:
    """Its methods take keys without `prefix`.

    Attributes:
        tensors: the names of all of them. They tell of biases, and of a head.
        vectors: the values of those that describe RoPE.
    """

    entries: Mapping[str, Any]
    prefix: str
    tensors: Collection[str]
    vectors: Mapping[str, np.ndarray]

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.entries

    def value(
        self, key: str, expected: str, fits: Callable[[Any], bool], default: Any = _REQUIRED
    ) -> Any:
        if key not in self:
            if default is _REQUIRED:
                raise UnsupportedError(f"{self.prefix}{key} is missing, and llama.cpp needs it")
            return default
        if not fits(value := self.entries[self.prefix + key]):
            raise UnsupportedError(
                f"{self.prefix}{key} is {reprlib.repr(value)}; expected {expected}"
            )
        return value

    def size(self, key: str, default: Any = _REQUIRED, least: int = 1, most: int = MAX_SIZE) -> int:
        expected = f"an integer from {least} to {most}"
        return self.value(
            key, expected, lambda value: type(value) is int and least <= value <= most, default
        )

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        """As in llama.cpp, 0 stands for the default."""
        found = self.value(
            key,
            "a positive number",
            lambda value: type(value) in (int, float) and 0 <= value < math.inf,
            default,
        )
        return found if found or default is _REQUIRED else default

    def flag(self, key: str, default: Any = _REQUIRED) -> bool:
        return self.value(key, "true or false", lambda value: type(value) is bool, default)

    def text(self, key: str, default: Any = _REQUIRED) -> str:
        return self.value(key, "a string", lambda value: type(value) is str, default)

    def texts(self, key: str, default: Any = _REQUIRED) -> list[str]:
        return self.value(key, "an array of strings", lambda value: type(value) is list, default)

    def numbers(self, key: str, count: int, default: Any = _REQUIRED) -> list[Any]:
        def fits(value: Any) -> bool:
            return (
                isinstance(value, np.ndarray)
                and value.shape == (count,)
                and bool(np.isfinite(value).all())
            )

        found = self.value(key, f"an array of {count} numbers", fits, default)
        return found if found is default else found.tolist()

    def is_array(self, key: str) -> bool:
        return isinstance(self.entries.get(self.prefix + key), np.ndarray)

    @property
    def depth(self) -> int:
        """Without the blocks that predict further tokens, which only make drafts."""
        count = self.size("block_count", most=MAX_BLOCKS)
        return count - self.size("nextn_predict_layers", 0, least=0, most=count - 1)

    def sizes_by_block(self, key: str, default: Any = _REQUIRED) -> list[int]:
        """From one for all blocks, or from an array."""
        if not self.is_array(key):
            return [self.size(key, default)] * self.depth
        sizes = self.numbers(key, self.size("block_count"))[: self.depth]
        if not all(type(size) is int and 0 < size <= MAX_SIZE for size in sizes):
            raise UnsupportedError(
                f"{self.prefix}{key} is {reprlib.repr(sizes)}; expected positive integers"
            )
        return sizes

    def has_tensor(self, name: str) -> bool:
        return name in self.tensors


def one_or_each(values: list[int]) -> int | list[int]:
    """The inverse of `Metadata.sizes_by_block`."""
    return values[0] if len(set(values)) == 1 else values
