"""The activations of paused forward passes, which leave the device when they pass their room.

A tensor that has left keeps its identity, and only its storage is empty. It comes back before any
operator reads it, so it does not matter who else holds it.
"""

import tempfile
import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils._pytree import tree_leaves

from jaxoff.core.errors import JaxoffError
from jaxoff_torch.engine.streamed import Streamed

_LEAST_BYTES = 2**12


@dataclass
class _Entry:
    storage: weakref.ref[torch.UntypedStorage]
    nbytes: int
    away: torch.Tensor | int | None = None  # a copy on the host, or an offset in the file


class Parking:
    """`folder` is on the disk where they wait. With None they wait on the host."""

    def __init__(self, room: float, folder: Path | None) -> None:
        self._room = room
        self._folder = folder
        self._entries: dict[int, _Entry] = {}
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # by size

    def track(self, results: Any, arguments: Any) -> None:
        """Those of an operator's results that have memory of their own."""
        given = {id(storage) for storage in _storages(arguments)}
        for storage in _storages(results):
            key = id(storage)
            is_new = key not in given and key not in self._entries
            if is_new and storage.nbytes() >= _LEAST_BYTES and storage.resizable():
                reference = weakref.ref(storage, lambda _, key=key: self._drop(key))  # type: ignore[misc]
                self._entries[key] = _Entry(reference, storage.nbytes())

    def fetch(self, tensors: Any) -> None:
        for storage in _storages(tensors):
            entry = self._entries.get(id(storage))
            if entry is not None and entry.away is not None:
                self._bring_back(storage, entry)

    def settle(self) -> None:
        """The newest leave first. Passes take turns, so those are needed last."""
        present = [entry for entry in list(self._entries.values()) if entry.away is None]
        excess = sum(entry.nbytes for entry in present) - self._room
        while excess > 0 and present:
            entry = present.pop()
            excess -= entry.nbytes
            if (storage := entry.storage()) is not None and storage.resizable():
                self._send_away(storage, entry)

    def close(self) -> None:
        """What is still alive, such as a module's cache, comes back."""
        for entry in list(self._entries.values()):
            if entry.away is not None and (storage := entry.storage()) is not None:
                self._bring_back(storage, entry)
        self._entries.clear()
        if self._file is not None:
            self._file.close()

    def _send_away(self, storage: torch.UntypedStorage, entry: _Entry) -> None:
        copy = _as_bytes(storage).to("cpu", copy=True)
        entry.away = copy if self._folder is None else self._write(copy)
        storage.resize_(0)

    def _bring_back(self, storage: torch.UntypedStorage, entry: _Entry) -> None:
        copy = entry.away
        if isinstance(copy, int):
            assert self._file is not None
            self._file.seek(copy)
            copy = torch.empty(entry.nbytes, dtype=torch.uint8)
            self._file.readinto(copy.numpy())  # type: ignore[attr-defined]
        storage.resize_(entry.nbytes)
        _as_bytes(storage).copy_(copy)
        self._vacate(entry)

    def _write(self, data: torch.Tensor) -> int:
        try:
            # It has no name, so nothing else can change it, and not even a kill leaves it behind.
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            if free := self._free_offsets[len(data)]:
                offset = free.pop()
            else:
                offset = self._file_bytes
                self._file_bytes += len(data)
            self._file.seek(offset)
            self._file.write(data.numpy())
            self._file.flush()
        except OSError as error:
            raise JaxoffError(
                f"Writing activations to {self._folder} failed: {error.strerror}. Make room, and "
                "run the same command again. Finished blocks are kept."
            ) from error
        return offset

    def _drop(self, key: int) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._vacate(entry)

    def _vacate(self, entry: _Entry) -> None:
        if isinstance(entry.away, int):
            self._free_offsets[entry.nbytes].append(entry.away)
        entry.away = None


def _storages(tree: Any) -> Iterable[torch.UntypedStorage]:
    return [
        leaf.untyped_storage()
        for leaf in tree_leaves(tree)
        if torch.is_tensor(leaf) and not isinstance(leaf, Streamed) and leaf.layout == torch.strided
    ]


def _as_bytes(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
