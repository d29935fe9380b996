"""The arithmetic of a merge, a piece of a tensor at a time.

The results go to a file without a name, and come back as maps, like those of any checkpoint.
"""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import map_open_file, pieces, read_mapped
from jaxoff.core.sizes import bytes_of, format_bytes
from jaxoff.formats.adapter_updates import Update
from jaxoff.quant.qarray import QArray, is_quantized

_ALIGNMENT = 64


@dataclass(frozen=True)
class Merged:
    """A tensor with its update. It has a row for each output or token.

    Attributes:
        start: the base's tensor, or the adapter's copy.
        result: the shape and dtype that it gets. A table may gain or lose rows.
    """

    start: np.ndarray | QArray
    update: Update
    result: jax.ShapeDtypeStruct

    def pieces(self) -> Iterator[np.ndarray]:
        update = self.update
        magnitude = _as_floats(update.magnitude)
        if magnitude is not None and update.stretches_columns:
            squares = sum(np.square(values).sum(axis=0) for _, values in self._sums())
            magnitude = magnitude / np.sqrt(squares)
        for rows, values in self._sums():
            if magnitude is not None and update.stretches_columns:
                values *= magnitude
            elif magnitude is not None:
                values *= (magnitude[rows] / np.linalg.norm(values, axis=1))[:, None]
            yield values.astype(self.result.dtype, copy=False)

    def _sums(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Runs of rows, before they are stretched."""
        update = self.update
        left = _as_floats(update.left)
        right = _as_floats(update.right)
        first = 0
        for values in self._starts():
            rows = slice(first, first + len(values))
            first = rows.stop
            for index, row in update.new_rows.items():
                if rows.start <= index < rows.stop:
                    values[index - rows.start] = row
            if left is not None and right is not None:
                values += update.scaling * (left[rows] @ right.reshape(len(right), -1))
            yield rows, values

    def _starts(self) -> Iterator[np.ndarray]:
        """Runs of flat rows in float32.

        The rows that a table gains are its mean, as transformers' `resize_token_embeddings` makes
        them but for a noise of 3e-5 of their spread.
        """
        start = self.start
        if is_quantized(start):
            start = read_mapped(start).dequantize()
        start = np.atleast_1d(start)
        count = math.prod(self.result.shape[:1])
        total = np.zeros(math.prod(start.shape[1:]))
        for piece in pieces(start[:count]):
            values = piece.astype(np.float32).reshape(len(piece), -1)
            if count > len(start):
                total += values.sum(axis=0, dtype=np.float64)
            yield values
        if count > len(start):
            yield np.tile((total / len(start)).astype(np.float32), (count - len(start), 1))


def write_and_map(changed: Mapping[str, Merged], scratch: Path) -> dict[str, np.ndarray]:
    """The merged tensors, on the disk of the folder `scratch`."""
    offsets = {}
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        # It has no name, so not even a kill leaves it behind.
        with tempfile.TemporaryFile(dir=scratch) as file, np.errstate(all="ignore"):
            for name, merged in changed.items():
                offsets[name] = file.seek(math.ceil(file.tell() / _ALIGNMENT) * _ALIGNMENT)
                for piece in merged.pieces():
                    if merged.result.shape and not np.isfinite(piece).all():
                        raise JaxoffError(
                            f"With the adapter, {name} holds NaN, or numbers that are too large "
                            f"for {piece.dtype}. The adapter or its base is broken."
                        )
                    file.write(piece.view(np.uint8).data)
            file.flush()
            data = map_open_file(file, "The file of merged weights")
    except OSError as error:
        size = sum(bytes_of(merged.result) for merged in changed.values())
        raise JaxoffError(
            f"The merged weights take {format_bytes(size)} in {scratch}, and writing them failed: "
            f"{error.strerror}. Make room, or set XDG_CACHE_HOME or --offload-dir."
        ) from error
    tensors = {}
    for name, merged in changed.items():
        own = data[offsets[name] :][: bytes_of(merged.result)]
        tensors[name] = own.view(merged.result.dtype).reshape(merged.result.shape)
    return tensors


def _as_floats(tensor: np.ndarray | None) -> np.ndarray | None:
    if tensor is None:
        return None
    return np.asarray(read_mapped(tensor), np.float32)
