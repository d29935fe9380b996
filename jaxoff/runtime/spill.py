"""The disk tier for activations: checksummed chunks, written behind and read ahead
through Orbax.
"""

import itertools
import math
import weakref
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xxhash
from numpy.typing import DTypeLike

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.orbax_context import check_orbax_path, orbax_context
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import Span, assemble_shards, local_shards, local_spans
from jaxoff.parallel.submesh import Submesh
from jaxoff.runtime.rows import TokenRows
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import prefetch_map

CHUNK_BYTES = 16 * 2**20  # a save costs tens of milliseconds before its first byte
_ALIGNMENT = 64
_PLAIN_FILE = "data"  # among several processes, where Orbax lets none of them save by itself


class DamagedSpillError(JaxoffError):
    """A chunk is gone or changed. Spill is scratch: whoever owns the walk can compute it again."""


class _Chunk(NamedTuple):
    path: Path
    layouts: list[Any]  # each batch, as a tree of shapes, dtypes and shardings
    checksum: Future[int]  # done once the chunk is on disk


class Spill:
    """A scratch folder, and the one thread that writes to it."""

    def __init__(self, folder: Path, prefetch: bool, takes_rows: bool = False) -> None:
        check_orbax_path(folder)
        # Orbax refuses relative paths.
        self.folder = folder.absolute()
        self.prefetch = prefetch
        self.takes_rows = takes_rows  # those that a store is asked for
        self._numbers = itertools.count()
        self._writer = ThreadPoolExecutor(1, "jaxoff-spill")
        self._last_write: Future[int] | None = None
        disk.discard_work(self.folder)  # what a dead run left

    def write(self, data: np.ndarray) -> tuple[Path, Future[int]]:
        if self._last_write is not None:
            self._last_write.result()  # so that at most one chunk waits in memory
        path = self.folder / str(next(self._numbers))
        self._last_write = self._writer.submit(_save, path, data)
        return path, self._last_write

    def close(self) -> None:
        self._writer.shutdown()
        disk.discard_work(self.folder)


class DiskStore(Store):
    def __init__(self, submesh: Submesh, spill: Spill) -> None:
        super().__init__(submesh)
        self._spill = spill
        self._chunks: list[_Chunk] = []
        self._layouts: list[Any] = []
        self._buffer = np.empty(0, np.uint8)
        self._filled = 0
        weakref.finalize(self, _remove, self._chunks).atexit = False

    def _keep(self, batch: Any) -> None:
        layout = jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding), batch
        )
        size = _stored_bytes(layout)
        if self._filled + size > len(self._buffer):
            self.flush()
            self._buffer = _aligned_buffer(max(size, CHUNK_BYTES))
        self._layouts.append(self._layouts[-1] if self._layouts[-1:] == [layout] else layout)
        for views, leaf in zip(
            _views(self._buffer[self._filled :], layout), jax.tree.leaves(batch), strict=True
        ):
            for span, shard in local_shards(leaf).items():
                views[span][...] = jax.device_get(shard)
        self._filled += size

    def flush(self) -> None:
        if self._layouts:
            # Orbax refuses an empty array.
            path, checksum = self._spill.write(
                self._buffer[: self._filled] if self._filled else _aligned_buffer(1)
            )
            self._chunks.append(_Chunk(path, self._layouts, checksum))
        self._layouts = []
        self._buffer = np.empty(0, np.uint8)
        self._filled = 0

    def __iter__(self) -> Iterator[Any]:
        self.flush()
        for layouts, data in prefetch_map(_read, self._chunks, self._spill.prefetch):
            for layout in layouts:
                pairs = zip(jax.tree.leaves(layout), _views(data, layout), strict=True)
                leaves = [
                    assemble_shards(leaf.shape, leaf.sharding, views.__getitem__)
                    for leaf, views in pairs
                ]
                data = data[_stored_bytes(layout) :]
                yield jax.tree.unflatten(jax.tree.structure(layout), leaves)

    def __len__(self) -> int:
        return sum(len(chunk.layouts) for chunk in self._chunks) + len(self._layouts)

    def empty_like(self) -> Store:
        return DiskStore(self.submesh, self._spill)

    def rows(self, count: int, width: int, dtype: DTypeLike) -> TokenRows:
        if count and self._spill.takes_rows:
            return TokenRows(count, width, dtype, self._spill.folder.parent)
        return super().rows(count, width, dtype)


def _stored_bytes(layout: Any) -> int:
    return sum(
        len(local_spans(leaf.shape, leaf.sharding)) * _shard_room(leaf)
        for leaf in jax.tree.leaves(layout)
    )


def _shard_room(leaf: Any) -> int:
    return (
        -(-math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize // _ALIGNMENT)
        * _ALIGNMENT
    )


def _aligned_buffer(size: int) -> np.ndarray:
    room = np.zeros(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def _views(data: np.ndarray, layout: Any) -> Iterator[dict[Span, np.ndarray]]:
    """This process's shards of a batch's leaves, one after the other from the start of `data`."""
    for leaf in jax.tree.leaves(layout):
        shape = leaf.sharding.shard_shape(leaf.shape)
        views = {}
        for span in local_spans(leaf.shape, leaf.sharding):
            views[span] = (
                data[: math.prod(shape) * leaf.dtype.itemsize].view(leaf.dtype).reshape(shape)
            )
            data = data[_shard_room(leaf) :]
        yield views


def _save(path: Path, data: np.ndarray) -> int:
    try:
        if hosts.is_multiprocess():
            path.mkdir(parents=True)
            with disk.create(path / _PLAIN_FILE) as file:
                file.write(data.data)
        else:
            with orbax_context() as orbax:
                orbax.save(path, {"data": data})
    except FileNotFoundError as error:
        raise DamagedSpillError(
            f"{path.parent} was removed while activations were written to it."
        ) from error
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as ValueError
        cause = str(error).rpartition(": ")[2]  # after all the files that it was in the middle of
        raise JaxoffError(
            f"Writing activations to {path.parent} failed: {cause}. Make room, or choose another "
            "offload folder. Finished blocks are kept, and the same command goes on from them."
        ) from error
    return xxhash.xxh3_64_intdigest(data.data)


def _read(chunk: _Chunk) -> tuple[list[Any], np.ndarray]:
    checksum = chunk.checksum.result()
    try:
        if hosts.is_multiprocess():
            data = np.fromfile(chunk.path / _PLAIN_FILE, np.uint8)
        else:
            with orbax_context() as orbax:
                data = orbax.load(chunk.path)["data"]
    except Exception as error:  # by the file that is damaged, Orbax raises nearly anything
        raise DamagedSpillError(
            f"The spilled activations in {chunk.path} cannot be read."
        ) from error
    # Orbax loads a flipped byte without complaint.
    if not isinstance(data, np.ndarray) or xxhash.xxh3_64_intdigest(data.data) != checksum:
        raise DamagedSpillError(f"The spilled activations in {chunk.path} have changed on disk.")
    return chunk.layouts, data


def _remove(chunks: list[_Chunk]) -> None:
    for chunk in chunks:
        chunk.checksum.add_done_callback(lambda _, path=chunk.path: disk.discard_work(path))  # type: ignore[misc]
