"""A row for each token, on the host. Unlike a `Store`, it is read and changed in any order."""

import mmap
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxoff.core.errors import JaxoffError

_ZEROS_AT_ONCE = 2**20  # bytes


class TokenRows:
    """They start as zeros, in memory, or with a `folder` in a file there.

    That file has no name, so nothing else can change it, and it goes when the rows do.
    """

    def __init__(self, count: int, width: int, dtype: DTypeLike, folder: Path | None) -> None:
        self._map: mmap.mmap | None = None
        if folder is None:
            self._rows = np.zeros((count, width), dtype)
        else:
            self._map = _mapped_zeros(count * width * np.dtype(dtype).itemsize, folder)
            self._rows = np.frombuffer(self._map, dtype).reshape(count, width)

    def __getitem__(self, tokens: np.ndarray) -> np.ndarray:
        """A copy, with the axes of `tokens` first."""
        rows = self._rows.take(tokens, axis=0)
        self._release()
        return rows

    def __setitem__(self, tokens: np.ndarray, rows: np.ndarray) -> None:
        self._rows[tokens] = rows
        self._release()

    def _release(self) -> None:
        """Otherwise the pages that were touched would count as this process's memory."""
        if self._map is not None:
            self._map.madvise(mmap.MADV_DONTNEED)


def _mapped_zeros(size: int, folder: Path) -> mmap.mmap:
    """They are written out, since a full disk kills a process that writes to a sparse map."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            for start in range(0, size, _ZEROS_AT_ONCE):
                file.write(bytes(min(_ZEROS_AT_ONCE, size - start)))
            file.flush()
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        raise JaxoffError(
            f"Writing activations to {folder} failed: {error.strerror}. Make room, or choose "
            "another offload folder. Finished blocks are kept, and the same command goes on from "
            "them."
        ) from error
