"""What of the data does not reach the model, counted so that the user can be told."""

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from jaxoff.core.errors import JaxoffWarning
from jaxoff.data.records import Record

_MOST_LISTED = 12


@dataclass(frozen=True)
class Omission:
    """`what` is a sentence that is the same for every row that loses such a part."""

    what: str
    where: str


class Omissions:
    """The number of rows with each kind of omission, and the first of them."""

    def __init__(self) -> None:
        self._rows = Counter[str]()
        self._first = dict[str, str]()

    def add(self, omission: Omission) -> None:
        self._rows[omission.what] += 1
        self._first.setdefault(omission.what, omission.where.removesuffix(","))

    def sift(self, entries: Iterable[Record | Omission]) -> Iterator[Record]:
        """Yield the records, and count the omissions that stand between them."""
        for entry in entries:
            if isinstance(entry, Omission):
                self.add(entry)
            else:
                yield entry

    def __bool__(self) -> bool:
        return bool(self._rows)

    def __str__(self) -> str:
        lines = []
        for what, count in self._rows.most_common(_MOST_LISTED):
            if count == 1:
                lines.append(f"- 1 row ({self._first[what]}): {what}")
            else:
                lines.append(f"- {count} rows (such as {self._first[what]}): {what}")
        if len(self._rows) > _MOST_LISTED:
            lines.append(f"- {len(self._rows) - _MOST_LISTED} rarer kinds of omission.")
        return "\n".join(lines)

    def warn(self) -> None:
        if self:
            warnings.warn(f"Not all of the data is used:\n{self}", JaxoffWarning, stacklevel=1)
