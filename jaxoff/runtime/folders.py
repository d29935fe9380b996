"""Work folders: where they are, who holds them, and removing them without touching anybody else's
files.
"""

import os
import re
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes
from jaxoff.formats.destination import nearest_existing
from jaxoff.formats.json_files import entries_of

SPILL = "spill"
JOB = "jaxoff-job"  # the start of a folder's name
TEXT = "jaxoff-text"  # the same, for a model's own text
MEASURED = "jaxoff-measured"  # and for what the sizes of a ladder share
# What each kind of folder holds that later jobs read too.
KEPT = {TEXT: "the model's own text", MEASURED: "a ladder's measurements"}
JOB_FILE = "job.json"
_RETURNED = "returned.json"  # the job has handed its result to its caller
_LOCK = "lock"
_FOLDER_NAME = re.compile(r"jaxoff-((job|text|measured)-[0-9a-f]{16}(-\d+)?|scratch-\d+)")
ENTRY_NAME = re.compile(
    r"(result|widths|directions|answers|start|peaks|cache-peaks|(block|samples|state|table)-\d+|shared-[0-9a-f]{16})"
    r"\.(json|safetensors)"
)
_FILE_NAME = re.compile(
    rf"({ENTRY_NAME.pattern}|job\.json|returned\.json|shifted\.safetensors)(\.partial)?"
)
# A finished job that was never exported is kept this long, in case its caller died before the
# export.
KEEP_FINISHED_SECONDS = 7 * 24 * 3600


class BusyError(JaxoffError):
    """A live process holds the folder."""


@contextmanager
def hold_folder(folder: Path, waits: bool = False) -> Iterator[Path]:
    """The operating system lets go of the lock when its process dies, so a dead job holds nobody
    up.
    """
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / _LOCK, timeout=-1 if waits else 0))
        except Timeout as error:
            raise BusyError(
                f"The same job is running already, in {folder}. Wait for it, or stop it."
            ) from error
        except OSError as error:
            raise JaxoffError(
                f"The work folder {folder} cannot be written: {error.strerror}. "
                "Choose another with --offload-dir (Offload(dir=...))."
            ) from error
        yield folder


@contextmanager
def hold_job_folder(folder: Path, waits: bool = False) -> Iterator[None]:
    """Hold a job's folder. It can expire only from the time that the job last ended well."""
    with hold_folder(folder, waits):
        disk.discard_work(folder / _RETURNED)
        # A killed run's, which one that needs no disk would leave.
        disk.discard_work(folder / SPILL)
        _remove_expired(folder.parent)
        yield
        with suppress(OSError):
            disk.create_with(folder / _RETURNED, b"{}")


@contextmanager
def scratch(root: Path) -> Iterator[Path]:
    """A folder for a walk that has nothing to resume: the first that no live process holds."""
    with ExitStack() as stack:
        for number in count():
            with suppress(BusyError):
                folder = stack.enter_context(hold_folder(root / f"jaxoff-scratch-{number}"))
                break
        stack.callback(remove_held, folder)
        yield folder


def remove_held(folder: Path) -> None:
    disk.discard_work(folder / SPILL)
    disk.discard_work_files(folder, _FILE_NAME)
    disk.discard_work(folder / _LOCK)
    disk.remove_if_empty(folder)  # It stays if somebody put a file of their own in it.


def remove(folder: Path) -> bool:
    """False if it is in use, or cannot be removed."""
    if not folder.exists():
        return True
    with suppress(JaxoffError, OSError), hold_folder(folder):
        remove_held(folder)
        return True
    return False


@dataclass(frozen=True)
class WorkFolder:
    path: Path
    model: str
    state: str
    nbytes: int


def work_folders(root: Path) -> list[WorkFolder]:
    return [WorkFolder(path, *_describe(path), bytes_in(path)) for path in _ours(root)]


def _remove_expired(root: Path) -> None:
    for folder in _ours(root):
        with suppress(OSError):
            if time.time() - (folder / _RETURNED).stat().st_mtime > KEEP_FINISHED_SECONDS:
                remove(folder)


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):  # a running job removes files as it goes
                total += Path(parent, name).stat().st_size
    return total


def _ours(root: Path) -> list[Path]:
    named = (path for path in sorted(root.glob("jaxoff-*")) if _FOLDER_NAME.fullmatch(path.name))
    return [path for path in named if path.is_dir() and not path.is_symlink()]


def _describe(folder: Path) -> tuple[str, str]:
    job = entries_of(folder / JOB_FILE)
    finished = "finished, not exported"
    if kept := [what for kind, what in KEPT.items() if folder.name.startswith(kind)]:
        (done,) = kept
        finished = f"{done}, kept for later jobs"
    elif not job:
        done = "scratch"
    elif job.get("blocks") == 0:
        done = "tuning"
    else:
        done = f"{len(list(folder.glob('block-*.json')))} of {job.get('blocks')} blocks"
    try:
        with hold_folder(folder):
            state = finished if (folder / _RETURNED).exists() else f"stopped, {done}"
    except BusyError:
        state = f"running, {done}"
    return str(job.get("model") or "-"), state


def check_disk(folder: Path, needed_bytes: int) -> None:
    """What an earlier run left in `folder` counts towards the need."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    if free + bytes_in(folder) < needed_bytes:
        raise JaxoffError(
            f"The job needs {format_bytes(needed_bytes)} in {folder.parent}, whose disk has "
            f"{format_bytes(free)} free. Choose another folder with --offload-dir "
            "(Offload(dir=...)), or see `jaxoff cache`."
        )
