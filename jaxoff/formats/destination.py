"""An export's folder: checked before the work, and never left looking whole when it is not."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes
from jaxoff.formats.replacing import paths_at_risk, replace_model
from jaxoff.formats.source import CHECKPOINT_WEIGHTS

# Inside the folder, so that the final moves stay on one file system even if the folder is a mount
# point.
_STAGING = ".jaxoff-partial"
_LOCK = ".jaxoff-lock"
_WORK_FILES = {_STAGING, _LOCK, disk.OLDER}
_FILE_SUFFIXES = (".gguf", ".safetensors")


def as_folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise JaxoffError(f"path is {path!r}; expected a folder's path.")
    return Path(path).expanduser()


def check_destination(
    folder: Path, sources: Collection[Path], overwrite: bool, needed_bytes: int
) -> None:
    if folder.resolve() in sources:
        raise JaxoffError(
            f"{folder} is the source model's folder, which is never overwritten. Choose another."
        )
    if folder.suffix.lower() in _FILE_SUFFIXES and not os.path.isdir(folder):  # noqa: PTH112
        raise JaxoffError(
            f"{folder} is the name of a file, and this writes a folder. Leave out {folder.suffix}."
        )
    check_spares(folder, sources)
    overwrite = overwrite or is_unfinished(folder)
    with _refusing_unwritable(folder):
        if folder.exists() and not folder.is_dir():
            raise JaxoffError(f"{folder} is a file; expected a folder for the model.")
        if folder.is_dir() and not overwrite and set(os.listdir(folder)) - _WORK_FILES:  # noqa: PTH208
            raise JaxoffError(
                f"{folder} is not empty. Choose another folder, or pass --overwrite "
                "(overwrite=True)."
            )
    check_room(folder, folder, staging_of(folder), needed_bytes)


def check_room(target: Path, folder: Path, staging: Path, needed_bytes: int) -> None:
    """Raise unless `folder` can take the files of `target`, once `staging` is emptied."""
    nearest = nearest_existing(folder)
    with _refusing_unwritable(target), tempfile.TemporaryFile(dir=nearest):
        free = shutil.disk_usage(nearest).free
    abandoned = sum(path.lstat().st_size for path in staging.rglob("*"))
    if free + abandoned < needed_bytes:
        raise JaxoffError(
            f"The model needs {format_bytes(needed_bytes)}, but the disk of {target} has "
            f"{format_bytes(free)} free."
        )


@contextmanager
def _refusing_unwritable(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise JaxoffError(
            f"{target} cannot be written: {error.strerror}. Choose another folder."
        ) from error


def check_spares(folder: Path, inputs: Iterable[Path]) -> None:
    """Raise if a model in `folder` would replace one of these files, or a file of one of these
    folders.
    """
    at_risk = [
        path.parent.resolve() / path.name for path in (*paths_at_risk(folder), staging_of(folder))
    ]
    for given in inputs:
        for path in (given, *given.glob("*"), *given.glob(f"{CHECKPOINT_WEIGHTS}/*")):
            if any(map(path.resolve().is_relative_to, at_risk)):
                raise JaxoffError(
                    f"This job reads {path}, which a model in {folder} would replace. Choose "
                    "another."
                )


def is_unfinished(folder: Path) -> bool:
    """Whether a job was killed among its last moves. The same command then needs no --overwrite."""
    return os.path.exists(folder / disk.UNFINISHED)  # noqa: PTH110


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))  # noqa: PTH110


def same_disk(one: Path, other: Path) -> bool:
    return nearest_existing(one).stat().st_dev == nearest_existing(other).stat().st_dev


def staging_of(folder: Path) -> Path:
    return folder / _STAGING


@contextmanager
def stage_files(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files become those of `folder` if the block ends well.

    An earlier model there is untouched until the new one is all on disk, and is put back if
    the change fails.
    """
    with holding_folder(folder) as staging:
        yield staging
        replace_model(staging, folder)


@contextmanager
def holding_folder(folder: Path) -> Iterator[Path]:
    """Its scratch folder, while no other export can write there."""
    staging = staging_of(folder)
    with hold_staging(folder, staging, folder / _LOCK):
        yield staging


@contextmanager
def hold_staging(target: Path, staging: Path, lock: Path) -> Iterator[None]:
    """Make the empty folder `staging`, which no other export to `target` can use, and remove it."""
    folder = staging.parent
    existed = folder.exists()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                disk.discard_work(staging)
                staging.mkdir()
                yield
            finally:
                disk.discard_work(staging)
                disk.discard_work(lock)
    except Timeout as error:
        raise JaxoffError(
            f"Another export is writing to {target}. Wait for it, or choose another folder."
        ) from error
    except OSError as error:
        raise JaxoffError(f"Writing {target} failed: {error.strerror}.") from error
    finally:
        if not existed:
            disk.remove_if_empty(folder)
