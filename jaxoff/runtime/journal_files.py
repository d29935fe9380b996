"""A journal's files: each appears whole or not at all, and every process of a job has the same
ones.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.parallel import hosts
from jaxoff.runtime.folders import ENTRY_NAME

_PIECE_BYTES = 2**22


def commit(path: Path, write: Callable[[Path], None]) -> None:
    try:
        disk.replace_work_file(path, write)
    except OSError as error:
        raise JaxoffError(
            f"Writing to {path.parent} failed: {error.strerror}. Finished blocks are kept there: "
            "make room, and the same command goes on from them."
        ) from error


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def adopt(folder: Path) -> None:
    """A host that had another rank in the last run holds this job's entries under
    that rank's name.
    """
    siblings = folder.parent.glob("-".join(folder.name.split("-")[:3]) + "*")
    if not _entries(folder):
        with suppress(OSError):
            for path in max(map(_entries, siblings), key=len):
                (folder / path.name).hardlink_to(path)


def mirror(folder: Path, progress: Sequence[int]) -> None:
    """Give every process the entries of the one that has come furthest.

    Hosts need share no disk, and may be new.
    """
    own = {path.name: [digest_of(path), path.stat().st_size] for path in _entries(folder)}
    progresses = hosts.gather_values(progress)
    listings = hosts.gather_values(own)
    source = progresses.index(max(progresses))
    for name in own.keys() - listings[source].keys():
        disk.discard_work(folder / name)
    for name, (digest, size) in listings[source].items():
        if any(listing.get(name) != [digest, size] for listing in listings):
            commit(
                folder / name,
                partial(_write, _broadcast(folder / name, size, source == jax.process_index())),
            )


def _entries(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if ENTRY_NAME.fullmatch(path.name)]


def _broadcast(path: Path, size: int, is_source: bool) -> Iterator[np.ndarray]:
    for start in range(0, size, _PIECE_BYTES):
        piece = np.zeros(_PIECE_BYTES, np.uint8)
        count = min(_PIECE_BYTES, size - start)
        if is_source:
            piece[:count] = np.fromfile(path, np.uint8, count, offset=start)
        yield multihost_utils.broadcast_one_to_all(piece, is_source)[:count]


def _write(pieces: Iterator[np.ndarray], path: Path) -> None:
    with disk.create(path) as file:
        file.writelines(piece.data for piece in pieces)
