"""A placement put to use: it hands out stores on the chosen tier, and recovers from damaged spill."""

import shutil
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeVar

from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note
from jaxoff.core.sizes import format_bytes
from jaxoff.formats.destination import nearest_existing
from jaxoff.parallel import hosts
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime.budget import Needs, place, return_freed_memory
from jaxoff.runtime.folders import SPILL, bytes_in, root_of, scratch
from jaxoff.runtime.spill import DamagedSpillError, DiskStore, Spill
from jaxoff.runtime.store import DeviceStore, HostStore, Store

Result = TypeVar("Result")
_ATTEMPTS = 4


class Workspace:
    """Making one raises if the job cannot fit."""

    def __init__(self, needs: Needs, offload: Offload | None, notify: Listener) -> None:
        offload = checked_offload(offload)
        self.placement, self.usage = place(needs, offload)
        hosts.check_same(repr(self.placement), "Parallel or Offload")
        self.root, self._notify = root_of(offload), notify
        if offload.host_memory is not None:
            return_freed_memory()

    def run(self, walk: Callable[[Store], Result], folder: Path | None = None) -> Result:
        """Call `walk` with an empty store, from which it makes the others; and again if spill got damaged.

        `folder` is the job's own, if it has one.
        """
        submesh = submeshes_of(self.placement.parallel)[0]
        if self.placement.activations != "disk":
            return walk(DeviceStore(submesh) if self.placement.activations == "device" else HostStore(submesh))
        with ExitStack() as stack:
            if folder is None:
                folder = stack.enter_context(scratch(self.root))
                check_disk(folder, self.usage.disk)
            for _ in range(_ATTEMPTS):
                with closing(Spill(folder / SPILL, self.placement.prefetch)) as spill:
                    try:
                        return walk(DiskStore(submesh, spill))
                    except DamagedSpillError as damage:
                        if hosts.is_multiprocess():  # the others are in the middle of the walk
                            raise JaxoffError(f"{damage} Run the job again; finished blocks are kept.") from damage
                        self._notify(Note(f"{damage} They are computed again."))
        raise JaxoffError(f"Files in {folder} keep being changed or removed. Choose another offload folder.")


def check_disk(folder: Path, needed_bytes: int) -> None:
    """What an earlier run left in `folder` counts towards the need."""
    free = shutil.disk_usage(nearest_existing(folder)).free
    if free + bytes_in(folder) < needed_bytes:
        raise JaxoffError(
            f"The job needs {format_bytes(needed_bytes)} in {folder.parent}, whose disk has {format_bytes(free)} "
            "free. Choose another folder with --offload-dir (Offload(dir=...)), or see `jaxoff cache`."
        )


def checked_offload(offload: Offload | None) -> Offload:
    if not isinstance(offload, Offload | None):
        raise JaxoffError(f"offload is {offload!r}; expected a jaxoff.Offload.")
    return offload or Offload()
