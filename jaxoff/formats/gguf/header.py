"""Opening a GGUF file, or the parts of a split one. Tensors are mapped, not read.

The library's reader trusts every count, and makes several arrays for each token. So the header is
parsed here, and each count is checked against the bytes that are left before anything is made of
it.
"""

import math
import re
import struct
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import map_file
from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.tensor_files import check_file

GGUF_WEIGHTS = "model.gguf"
GGUF_PARTS = f"model-{'[0-9]' * 5}-of-{'[0-9]' * 5}.gguf"  # a glob
PREDICTOR = f"mtp-{GGUF_WEIGHTS}"  # llama.cpp finds it on the Hub by how its name starts
VISION_PATTERN = "mmproj-{}.gguf"  # llama.cpp and LM Studio find it by the first word
VISION = VISION_PATTERN.format(Path(GGUF_WEIGHTS).stem)
IMPORTANCE = "imatrix.gguf"
ALIGNMENT = 32  # Tensors start at multiples of this, unless the header gives another.
FLOAT_TYPES = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
# Each is several times what the largest published model has.
_MAX_HEADER_BYTES = 64 * 2**20
_MAX_KEYS = 4096
_MAX_TENSORS = 65536
_MAX_STRINGS = 2**21
MAX_PARTS = 1024
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_MAGIC = b"GGUF"
_STRING = 8
_ARRAY = 9
_NUMBERS = {kind: np.dtype(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"}


@dataclass(frozen=True)
class Tensor:
    kind: str  # such as "Q4_K"
    shape: tuple[int, ...]  # in weights, with the inputs last
    data: np.ndarray  # uint8, of the same shape but for the bytes of a row


@dataclass(frozen=True)
class File:
    entries: dict[str, Any]  # an array is a list of strings, or a NumPy array of numbers
    tensors: dict[str, Tensor]


class _DamageError(Exception):
    pass


def is_gguf(path: Path) -> bool:
    """By its name, or by its start: Ollama names its files by their checksums."""
    if path.suffix == ".gguf" or not path.is_file():
        return path.is_file()
    check_file(path)
    with path.open("rb") as file:
        return file.read(4) == _MAGIC


def part_names(name: str) -> list[str]:
    """All the files of the model that the file of this name belongs to, as llama-gguf-split calls
    them.
    """
    match = _PART.fullmatch(name)
    if not match or not 0 < int(match[2]) <= MAX_PARTS:
        return [name]
    return split_names(match[1], int(match[2]))


def stem_of(name: str) -> str:
    """Of a model's file or of any of its parts."""
    match = _PART.fullmatch(name)
    return match[1] if match else Path(name).stem


def split_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number + 1:05}-of-{count:05}.gguf" for number in range(count)]


def open_file(path: Path) -> File:
    """`path` may be any part of a split file."""
    paths = [path.with_name(name) for name in part_names(path.name)]
    whole = _open_part(paths[0])
    if (count := whole.entries.get("split.count", 0)) is not None and (
        type(count) is not int or max(count, 1) != len(paths)
    ):
        raise JaxoffError(
            f"{path} is one part of a split file. Keep all parts together, under their own names."
        )
    for other in paths[1:]:
        tensors = _open_part(other).tensors
        if (
            not whole.tensors.keys().isdisjoint(tensors)
            or len(whole.tensors) + len(tensors) > _MAX_TENSORS
        ):
            raise JaxoffError(
                f"{other} repeats tensors of the parts before it, or has too many. Download it "
                "again."
            )
        whole.tensors.update(tensors)
    return whole


def _open_part(path: Path) -> File:
    if path.exists() and not path.is_file():  # opening a pipe would never return
        raise JaxoffError(f"{path} is not a regular file.")
    check_file(path)
    try:
        data = map_file(path) if path.stat().st_size else np.zeros(0, np.uint8)
        if data[:4].tobytes() != _MAGIC:
            raise JaxoffError(f"{path} is not a GGUF file: it does not start with those letters.")
        return _parse(data)
    except (_DamageError, OSError) as error:
        raise JaxoffError(
            f"{path} is cut off or damaged: {error}. Download or copy it again."
        ) from error


class _Cursor:
    def __init__(self, data: np.ndarray) -> None:
        self._bytes = data[:_MAX_HEADER_BYTES].data
        self.position = 4
        self._strings_left = _MAX_STRINGS

    def take(self, count: int) -> memoryview:
        start = self.position
        self.position = self.position + count
        if self.position > len(self._bytes):
            is_whole = len(self._bytes) < _MAX_HEADER_BYTES
            raise _DamageError(
                f"its header runs past {'the end' if is_whole else f'{_MAX_HEADER_BYTES:,} bytes'}"
            )
        return self._bytes[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, size: int, most: int, things: str) -> int:
        if (count := self.integer(size)) > most:
            raise _DamageError(
                f"its header announces {count:,} {things}, where {most:,} is the most"
            )
        return count

    def string(self) -> str:
        return str(self.take(self.integer(8)), "utf-8", "replace")

    def name(self) -> str:
        """Of a key or a tensor. Messages show it."""
        name = str(self.take(self.count(8, 256, "bytes of a name")), "utf-8", "replace")
        if not name.isprintable():
            raise _DamageError(f"its header has the name {name!r}")
        return name

    def value(self) -> Any:
        if (kind := self.integer(4)) == _STRING:
            return self.string()
        if kind != _ARRAY:
            number = self._numbers(kind, 1)[0]
            # 1e-05 stays 1e-05.
            return float(str(number)) if number.dtype.kind == "f" else number.item()
        if (kind := self.integer(4)) != _STRING:
            return self._numbers(kind, self.integer(8))
        count = self.count(8, self._strings_left, "strings")
        self._strings_left -= count
        return [self.string() for _ in range(count)]

    def _numbers(self, kind: int, count: int) -> np.ndarray:
        if kind not in _NUMBERS:
            raise _DamageError(
                "its header has "
                f"{'nested arrays' if kind == _ARRAY else f'a value of the type {kind}'}"
            )
        return np.frombuffer(self.take(count * _NUMBERS[kind].itemsize), _NUMBERS[kind]).copy()


def _parse(data: np.ndarray) -> File:
    cursor = _Cursor(data)
    entries = dict[str, Any]()
    if (version := cursor.integer(4)) not in (2, 3):
        raise _DamageError(f"its version is {version}, where jaxoff reads 2 and 3, little-endian")
    tensor_count = cursor.count(8, _MAX_TENSORS, "tensors")
    key_count = cursor.count(8, _MAX_KEYS, "keys")
    for _ in range(key_count):
        if (key := cursor.name()) in entries:
            raise _DamageError(f"it has the key {key} twice")
        entries[key] = cursor.value()
    listed = [_parse_listing(cursor) for _ in range(tensor_count)]
    alignment = entries.get("general.alignment", ALIGNMENT)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise _DamageError("its general.alignment is no power of two")
    return File(
        entries,
        _map_tensors(data[cursor.position + -cursor.position % alignment :], listed, alignment),
    )


@dataclass(frozen=True)
class _Listing:
    name: str
    kind: str
    shape: tuple[int, ...]
    start: int
    stop: int


def _parse_listing(cursor: _Cursor) -> _Listing:
    name = cursor.name()
    rank = cursor.count(4, 4, "axes of a tensor")
    shape = struct.unpack(f"<{rank}Q", cursor.take(8 * rank))[::-1] or (1,)
    number = cursor.integer(4)
    start = cursor.integer(8)
    gguf = import_gguf()
    if number not in gguf.GGML_QUANT_SIZES:
        raise _DamageError(f"{name} has the type {number}, which the gguf package does not know")
    kind = gguf.GGMLQuantizationType(number).name
    block, block_bytes = gguf.GGML_QUANT_SIZES[number]
    if 0 in shape or shape[-1] % block:
        raise _DamageError(f"{name} has the shape {shape}, which {kind} cannot have")
    return _Listing(name, kind, shape, start, start + math.prod(shape) // block * block_bytes)


def _map_tensors(data: np.ndarray, listed: list[_Listing], alignment: int) -> dict[str, Tensor]:
    tensors = {}
    for each in listed:
        if each.stop > len(data):
            raise _DamageError(f"{each.name} runs past the end")
        if each.start % alignment or each.name in tensors:
            raise _DamageError(
                f"{each.name} is {'listed twice' if each.name in tensors else 'not aligned'}"
            )
        tensors[each.name] = Tensor(
            each.kind, each.shape, data[each.start : each.stop].reshape(*each.shape[:-1], -1)
        )
    # Tensors that shared their bytes could make a small file take any amount of memory.
    for first, second in pairwise(sorted(listed, key=lambda each: each.start)):
        if first.stop > second.start:
            raise _DamageError(f"{first.name} and {second.name} overlap")
    return tensors
