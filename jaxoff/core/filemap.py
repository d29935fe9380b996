"""Read-only memory maps whose pages can be let go, so that reading a model does not make it resident."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

_PIECE_BYTES = 16 * 2**20


class _FileMap(mmap.mmap):
    """Marks our own maps. Dropping the pages of somebody's copy-on-write map would lose their changes."""


def map_file(path: Path) -> np.ndarray:
    """The file's bytes. They stay readable for as long as a view of them lives, even if it is deleted."""
    with path.open("rb") as file:
        return np.frombuffer(_FileMap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def release(tree: Any) -> None:
    """Let go of the pages behind the mapped leaves of `tree`. They are read again if they are used again."""
    for mapping in {id(mapping): mapping for mapping in map(_mapping_of, jax.tree.leaves(tree))}.values():
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)


def pieces(array: Any) -> Iterator[np.ndarray]:
    """The array in contiguous runs of rows, each let go after its use."""
    array = np.atleast_1d(np.asarray(array))
    rows = max(1, _PIECE_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        yield np.ascontiguousarray(array[start : start + rows])
        release(array)


def _mapping_of(leaf: Any) -> _FileMap | None:
    while isinstance(leaf, np.ndarray):
        leaf = leaf.base
    owner = leaf.obj if isinstance(leaf, memoryview) else leaf
    return owner if isinstance(owner, _FileMap) else None
