"""A journal's files: each appears whole or not at all, and every process of a job has the same ones."""

import hashlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from jax.experimental import multihost_utils

from jaxoff.errors import JaxoffError
from jaxoff.offload.folders import ENTRY_NAME
from jaxoff.parallel import hosts

_PIECE_BYTES = 2**22


def commit(path: Path, write: Callable[[Path], None]) -> None:
    unfinished = path.with_name(f"{path.name}.partial")
    try:
        write(unfinished)
        with unfinished.open("rb") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise JaxoffError(
            f"Writing to {path.parent} failed: {error.strerror}. Finished blocks are kept there: make room, "
            "and the same command goes on from them."
        ) from error


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def mirror(folder: Path) -> None:
    """Give every process the first one's entries. Hosts need share no disk, and may be new to the job."""
    if not hosts.several():
        return
    paths = (path for path in sorted(folder.iterdir()) if ENTRY_NAME.fullmatch(path.name))
    own = {path.name: [digest_of(path), path.stat().st_size] for path in paths}
    first, *others = hosts.from_each(own)
    for name in own.keys() - first.keys():
        (folder / name).unlink()
    for name, (digest, size) in first.items():
        if any(other.get(name) != [digest, size] for other in others):
            commit(folder / name, partial(_write, _broadcast(folder / name, size)))


def _broadcast(path: Path, size: int) -> Iterator[np.ndarray]:
    for start in range(0, size, _PIECE_BYTES):
        piece, count = np.zeros(_PIECE_BYTES, np.uint8), min(_PIECE_BYTES, size - start)
        if hosts.is_first():
            piece[:count] = np.fromfile(path, np.uint8, count, offset=start)
        yield multihost_utils.broadcast_one_to_all(piece)[:count]


def _write(pieces: Iterator[np.ndarray], path: Path) -> None:
    with path.open("wb") as file:
        file.writelines(piece.data for piece in pieces)
