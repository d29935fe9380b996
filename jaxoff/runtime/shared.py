"""What the sizes of a ladder have in common: it is made by the first that needs it, and kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from jaxoff.formats.json_files import json_digest
from jaxoff.runtime import folders
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.resuming import open_kept
from jaxoff.runtime.run import Run

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Shared:
    """One entry of the store, named by all that decides its arrays, as JSON values.

    A job that is no part of a ladder has no `journal`, and keeps nothing.
    """

    journal: Journal | None = None
    key: tuple[object, ...] = ()

    def at(self, *key: object) -> "Shared":
        """The entry that depends on these too."""
        return replace(self, key=(*self.key, *key))

    def exists(self) -> bool:
        return self.journal is not None and self.journal.is_whole(self._name)

    def once(self, make: Callable[[], Arrays]) -> Arrays:
        return make() if self.journal is None else self.journal.once(self._name, make)

    def read(self) -> Arrays | None:
        return None if self.journal is None else self.journal.read(self._name)

    def write(self, arrays: Arrays) -> None:
        if self.journal is not None:
            self.journal.write(self._name, arrays)

    @property
    def _name(self) -> str:
        return f"shared-{json_digest(self.key)[:16]}"


@contextmanager
def open_shared(run: Run, identity: Sequence[object], model: str | None) -> Iterator[Journal]:
    """Hold the store of a model and its samples. The sums in it have a part for each device."""
    devices = str(run.machine.parallel.without_pipeline())
    with open_kept(run, [*identity, devices], model, folders.MEASURED) as journal:
        yield journal
