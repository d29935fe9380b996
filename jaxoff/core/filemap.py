"""Read-only memory maps whose pages can be let go, and whose files are watched for changes.

A map shows whatever its file holds now, and touching it beyond the file's end kills the process. So
the walks and the exports take copies, through `read_mapped` and `pieces`, and each copy is checked
against the file's stamp.
"""

import hashlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.row_order import copy_in_row_order

_PIECE_BYTES = 16 * 2**20


class _FileMap(mmap.mmap):
    """Marks our own maps.

    Dropping the pages of somebody's copy-on-write map would lose their changes.
    """

    name: str
    descriptor: int  # it stays with the file that was mapped, whatever becomes of the name
    stamp: tuple[int, int]
    address: int
    sha256: str | None  # where the content is known

    def check_stamp(self) -> None:
        if _stamp_of(self.descriptor) != self.stamp:
            raise self.changed_error()

    def changed_error(self) -> JaxoffError:
        return JaxoffError(
            f"{self.name} was changed or cut short while jaxoff was using it. Nothing that was "
            "read after the change is kept. Start again: the same command goes on from the "
            "blocks that are still good."
        )


def map_file(path: Path, sha256: str | None = None) -> np.ndarray:
    """The file's bytes.

    They stay readable for as long as a view of them lives, even if it is deleted.
    """
    with path.open("rb") as file:
        return map_open_file(file, str(path), sha256)


def map_open_file(file: IO[bytes], name: str, sha256: str | None = None) -> np.ndarray:
    stamp = _stamp_of(file.fileno())
    mapping = _FileMap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data = np.frombuffer(mapping, np.uint8)
    mapping.name = name
    mapping.stamp = stamp
    mapping.address = data.ctypes.data
    mapping.sha256 = sha256
    mapping.descriptor = os.dup(file.fileno())
    weakref.finalize(mapping, os.close, mapping.descriptor)
    return data


def check_unchanged(tree: Any) -> None:
    """Raise if a file behind the mapped leaves of `tree` was written to."""
    for mapping in _mappings_of(tree):
        mapping.check_stamp()


def verify_contents(tree: Any) -> None:
    """The same, and also by their checksums where those are known: a failing disk
    changes no stamp.
    """
    for mapping in _mappings_of(tree):
        mapping.check_stamp()
        if mapping.sha256:
            digest = hashlib.sha256()
            for start in range(0, len(mapping), _PIECE_BYTES):
                digest.update(os.pread(mapping.descriptor, _PIECE_BYTES, start))
            if digest.hexdigest() != mapping.sha256:
                raise mapping.changed_error()


def release(tree: Any) -> None:
    """After a use of `tree`: check its mapped leaves, and let go of their pages until they are used
    again.
    """
    for mapping in _mappings_of(tree):
        mapping.check_stamp()
        mapping.madvise(mmap.MADV_DONTNEED)


def read_mapped(tree: Any) -> Any:
    """`tree` with a copy in memory of each mapped leaf."""
    return jax.tree.map(_read, tree)


def pieces(array: Any) -> Iterator[np.ndarray]:
    """The array in contiguous runs of rows, of which only one is in memory."""
    array = np.atleast_1d(np.asarray(array))
    rows = max(1, _PIECE_BYTES * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), rows):
        piece = _read(array[start : start + rows])
        yield piece if piece.flags.c_contiguous else copy_in_row_order(piece)


def is_pointer(start: bytes) -> bool:
    """Whether a file that starts so only stands in for one that Git LFS has not fetched."""
    return start.startswith(b"version https://git-lfs")


def check_is_not_pointer(name: object, start: bytes) -> None:
    if is_pointer(start):
        raise JaxoffError(
            f"{name} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder."
        )


def _read(leaf: Any) -> Any:
    if (mapping := _mapping_of(leaf)) is None:
        return leaf
    mapping.check_stamp()
    copy = np.empty_like(leaf)
    if leaf.flags.forc:  # one run of the file, which is read without touching the map
        rest = copy.ravel("K").view(np.uint8)
        offset = leaf.ctypes.data - mapping.address
        while rest.size and (count := os.preadv(mapping.descriptor, [rest], offset)):
            rest = rest[count:]
            offset = offset + count
    else:
        copy[...] = leaf
    release(leaf)
    return copy


def _stamp_of(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns


def _mappings_of(tree: Any) -> list[_FileMap]:
    found = {id(mapping): mapping for mapping in map(_mapping_of, jax.tree.leaves(tree))}
    return [mapping for mapping in found.values() if mapping is not None]


def _mapping_of(leaf: Any) -> _FileMap | None:
    while isinstance(leaf, np.ndarray):
        leaf = leaf.base
    owner = leaf.obj if isinstance(leaf, memoryview) else leaf
    return owner if isinstance(owner, _FileMap) else None
