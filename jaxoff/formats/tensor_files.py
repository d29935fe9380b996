"""Safetensors files, single or sharded: mapped on reading, and written a tensor at a time.

The safetensors library validates what we read. It cannot hand out maps, and it writes only from a
whole shard in memory, so the two ends are done here.
"""

import json
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_is_not_pointer, map_file, pieces
from jaxoff.formats.json_files import read_json, write_json
from jaxoff.formats.zero_pages import count_zero_pages

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD_BYTES = 4 * 10**9
_ZERO_PAGES = "jaxoff.zero_pages"  # In the metadata, with two digits.

_DTYPES: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F64": np.dtype(np.float64),
    "I16": np.dtype(np.int16),
    "I64": np.dtype(np.int64),
    "I32": np.dtype(np.int32),
    "I8": np.dtype(np.int8),
    "U8": np.dtype(np.uint8),
    "U16": np.dtype(np.uint16),
    "U32": np.dtype(np.uint32),
    "BOOL": np.dtype(np.bool_),
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


@dataclass(frozen=True)
class LazyTensor:
    """A tensor whose size is known now, and whose values are made only when they are written."""

    shape: tuple[int, ...]
    dtype: Any
    make: Callable[[], Any]
    # If its bytes are theirs in turn, so that it need never be whole.
    parts: tuple["LazyTensor", ...] = ()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @classmethod
    def of(cls, array: Any, transposed: bool = False) -> "LazyTensor":
        if transposed:
            return cls(array.shape[::-1], array.dtype, lambda: np.asarray(array).T)
        return cls(array.shape, array.dtype, lambda: array)

    @classmethod
    def stacked(cls, parts: Sequence["LazyTensor"], count: int) -> "LazyTensor":
        """`count` equal runs of the parts, each joined along their first axis."""
        shape = count, len(parts) // count * parts[0].shape[0], *parts[0].shape[1:]
        dtype = np.result_type(*{np.dtype(part.dtype) for part in parts})
        alike = tuple(part.astype(dtype) for part in parts)
        return cls(
            shape, dtype, lambda: np.stack([part.make() for part in alike]).reshape(shape), alike
        )

    def transposed(self) -> "LazyTensor":
        return LazyTensor(self.shape[::-1], self.dtype, lambda: np.asarray(self.make()).T)

    def astype(self, dtype: Any) -> "LazyTensor":
        return LazyTensor(self.shape, dtype, lambda: np.asarray(self.make(), dtype))


Modules = list[dict[str, LazyTensor]]  # each module's tensors, by PyTorch's names


def map_tensors(path: Path, sha256: str | None = None) -> dict[str, np.ndarray]:
    """Read-only views of one file's tensors. `sha256` is the file's, for `verify_contents`."""
    check_file(path)
    try:
        with safe_open(path, framework="numpy"):
            data = map_file(path, sha256)
    except (SafetensorError, OSError) as error:
        raise JaxoffError(
            f"{path} is cut off or damaged ({error}). Download or copy it again."
        ) from error
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    written = (header.pop("__metadata__", None) or {}).get(_ZERO_PAGES, "")
    if written.isdecimal() and _count_zero_pages(path, start) > int(written):
        raise JaxoffError(
            f"{path} is damaged, with zeros in place of weights. Download or copy it again."
        )
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise JaxoffError(
                f"{name} in {path} is {entry['dtype']}; weights must be F32, BF16, F16 or F8_E4M3."
            )
        first, last = entry["data_offsets"]
        tensors[name] = (
            data[start + first : start + last].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        )
    return tensors


def _count_zero_pages(path: Path, start: int) -> int:
    """The tensors, which begin at `start`, are sampled as one, since a file may have thousands."""
    with path.open("rb") as file:
        return count_zero_pages(file, [range(start, path.stat().st_size)])


def can_store(dtype: Any) -> bool:
    return dtype in _CODES


def check_file(path: Path) -> None:
    """That it can be read, and is no mere pointer to the weights."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise JaxoffError(f"{path} cannot be read: {error.strerror}.") from error
    check_is_not_pointer(path, start)


def shard_contents(index: Path) -> dict[str, list[str]]:
    """File name -> the tensors that the index places in it."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise JaxoffError(f"{index} has no weight_map.")
    shards: dict[str, list[str]] = {}
    for name, file in weight_map.items():
        if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
            raise JaxoffError(
                f"{index} places {name} in {file!r}; expected a file beside the index."
            )
        shards.setdefault(file, []).append(name)
    return shards


def read_shards(
    index: Path, read: Callable[[Path], dict[str, np.ndarray]], optional: Collection[str]
) -> dict[str, np.ndarray]:
    tensors: dict[str, np.ndarray] = {}
    for file, names in shard_contents(index).items():
        shard = read(index.parent / file)
        if lacking := [name for name in names if name not in shard and name not in optional]:
            raise JaxoffError(
                f"{index.parent / file} lacks {lacking[0]}, which {index.name} places in it."
            )
        # A tensor that the index does not place here is still shown to the caller, but never
        # shadows one.
        tensors = shard | tensors | {name: shard[name] for name in names if name in shard}
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, LazyTensor], framework: str = "pt") -> None:
    """Loaders look at `framework` to tell whose layout the tensors have."""
    # Widest dtypes first: the format allows no gaps, and this keeps every tensor aligned.
    names = sorted(tensors, key=lambda name: -np.dtype(tensors[name].dtype).itemsize)
    header: dict[str, Any] = {"__metadata__": {"format": framework, _ZERO_PAGES: "??"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {
            "dtype": _CODES[np.dtype(tensor.dtype)],
            "shape": tensor.shape,
            "data_offsets": span,
        }
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with disk.create(path) as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, tensor in (
            (each, part) for each in names for part in tensors[each].parts or [tensors[each]]
        ):
            values = np.asarray(tensor.make())
            if (values.shape, values.dtype) != (tensor.shape, tensor.dtype):
                raise AssertionError(
                    f"{name} was announced as {tensor}, but is {values.dtype}{values.shape}"
                )
            for piece in pieces(values):
                file.write(piece.view(np.uint8).data)
        file.flush()
        zero_pages = _count_zero_pages(path, 8 + len(encoded))
        file.seek(8 + encoded.index(b"??"))
        file.write(b"%02d" % zero_pages)


def write_shards(
    folder: Path,
    modules: Iterable[Mapping[str, LazyTensor]],
    shard_bytes: int,
    framework: str = "pt",
) -> None:
    """The tensors of one module stay in one shard, since some loaders convert a shard at a time."""
    shards: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for module in modules:
        size = sum(tensor.nbytes for tensor in module.values())
        if filled and filled + size > shard_bytes:
            shards.append({})
            filled = 0
        shards[-1] |= module
        filled += size
    if len(shards) == 1:
        write_tensors(folder / SINGLE, shards[0], framework)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        write_tensors(folder / file, shard, framework)
        weight_map |= dict.fromkeys(shard, file)
    total = sum(tensor.nbytes for shard in shards for tensor in shard.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
