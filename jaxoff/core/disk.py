"""The only code that removes, renames or replaces files.

It touches three kinds of path: the model that the user named, files that a record shows to be
as jaxoff wrote them, and jaxoff's own work files. It never follows a link. All other code
makes files with `create`, which cannot overwrite.
"""

import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import BinaryIO

from jaxoff.core.errors import JaxoffWarning

# These are inside a model's folder, so that every move stays on one file system.
OLDER = ".jaxoff-older"  # It holds the old model until the new one is in place.
UNFINISHED = ".jaxoff-unfinished"  # It is there from the first move until the last.


def create(path: Path) -> BinaryIO:
    """Open a new file for writing. It raises `FileExistsError` if the name is taken."""
    return path.open("xb")


def create_with(path: Path, content: bytes) -> None:
    with create(path) as file:
        file.write(content)


def reopen_work(path: Path) -> BinaryIO:
    """Open a work file that a library has begun, to read it and to write anywhere in it."""
    return path.open("r+b")


def discard_work(path: Path) -> None:
    """Remove a work file or folder that jaxoff itself named. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def discard_work_files(folder: Path, names: re.Pattern[str]) -> None:
    """Remove the files of a work folder that have jaxoff's names, and leave all others."""
    for path in folder.glob("*"):
        if names.fullmatch(path.name) and not path.is_dir():
            path.unlink(missing_ok=True)


def move_work(path: Path, target: Path) -> None:
    """Give a work file another name in a work folder."""
    path.rename(target)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def replace_work_file(path: Path, write: Callable[[Path], None]) -> None:
    """Have `write` make a work file, which then appears whole or not at all."""
    partial = path.with_name(f"{path.name}.partial")
    partial.unlink(missing_ok=True)
    try:
        write(partial)
        _flush(partial)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


@dataclass(frozen=True)
class Replacement:
    """A change of the model in `folder`. Paths leave and arrive in the order given."""

    folder: Path
    staging: Path
    leaving: Sequence[Path]  # They include whatever has the name of an arriving file.
    owned: Collection[Path]  # Only these are removed. Any other path that leaves is renamed.
    arriving: Sequence[Path]  # They are relative to `staging`.
    work: Path  # This folder gets `OLDER` and `UNFINISHED`.


def commit(change: Replacement) -> None:
    """Make the whole change, or on any error put everything back.

    Nothing is removed until every new file is in place. A kill leaves the mark `UNFINISHED`.
    """
    for name in change.arriving:
        _flush(change.staging / name)
    mark = change.work / UNFINISHED
    was_marked = mark.exists()
    (change.work / OLDER).mkdir(exist_ok=True)
    older = Path(tempfile.mkdtemp(dir=change.work / OLDER))
    moves: list[tuple[Path, Path]] = []
    try:
        mark.touch()
        for source, target in _moves_of(change, older):
            target.parent.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(target):
                raise FileExistsError(0, f"{target} appeared during the work")
            moves.append((source, target))
            source.replace(target)
    except BaseException:
        _undo(moves, change.folder)  # If this fails too, the old files stay in `older`.
        discard_work(older)
        remove_if_empty(older.parent)
        if not was_marked:
            mark.unlink(missing_ok=True)
        raise
    discard_work(older.parent)
    mark.unlink()
    for path in change.leaving:
        _remove_empty_parents(path, change.folder)
    for source, target in moves:
        if source in change.leaving and source not in change.owned:
            message = f"{source} is no part of a model that jaxoff may remove, and was in the way."
            warnings.warn(f"{message} It is now {target}.", JaxoffWarning, stacklevel=1)


def _moves_of(change: Replacement, older: Path) -> Iterator[tuple[Path, Path]]:
    for path in change.leaving:
        if path in change.owned:
            yield path, older / path.relative_to(change.folder)
        else:
            names = (path.with_name(f"kept-{number}-{path.name}") for number in count(1))
            yield path, next(name for name in names if not os.path.lexists(name))
    for name in change.arriving:
        yield change.staging / name, change.folder / name


def _undo(moves: Sequence[tuple[Path, Path]], folder: Path) -> None:
    for source, target in reversed(moves):
        if os.path.lexists(target):  # The last move may not have happened.
            source.parent.mkdir(parents=True, exist_ok=True)
            target.replace(source)
        _remove_empty_parents(target, folder)


def _remove_empty_parents(path: Path, folder: Path) -> None:
    for parent in path.relative_to(folder).parents[:-1]:
        remove_if_empty(folder / parent)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
