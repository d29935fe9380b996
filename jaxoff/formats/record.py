"""What an export says about itself to programs: `jaxoff.json`."""

import hashlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.formats.json_files import entries_of, read_json, write_json
from jaxoff.formats.upgrades import RECORD_FORMAT
from jaxoff.models.assets import LICENCE_FILES

RECORD = "jaxoff.json"
LADDER = "-ladder"  # The format of a record of several sizes is theirs, with this ending.
SHARED_FILES = ("importance", "vision")  # A ladder's keys for the files that serve all its sizes.
CARD = "README.md"
DOCUMENTS = (CARD, *LICENCE_FILES)


def write_record(folder: Path, source: str | None, report: Report | None, format_name: str) -> None:
    """Start the record. It gets its `Inventory` once all the files are written."""
    record = {"format": format_name, "source": source, "report": report and report.to_json()}
    RECORD_FORMAT.write(folder / RECORD, record)


def write_adapter_record(folder: Path, entries: Mapping[str, object]) -> None:
    record = {"format": "peft", "source": None, "report": None}
    RECORD_FORMAT.write(folder / RECORD, {**record, **entries})


def read_record(folder: Path) -> tuple[str | None, Report | None]:
    """The name of the model that the export was made from, and the report.

    Both are None if the folder is not an export.
    """
    path = folder / RECORD
    if not path.is_file():
        return None, None
    record = RECORD_FORMAT.read(path)
    try:
        report = None
        if record["report"] is not None:
            report = Report.from_json(record["report"])
            report.describe()  # It reads every figure that a card or a command shows.
        return record["source"] and str(record["source"]), report
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise JaxoffError(
            f"{path} is damaged ({error}). The model loads without it: remove it."
        ) from error


@dataclass(frozen=True)
class Inventory:
    """The part of a record that tells the files that jaxoff wrote from a user's own."""

    files: Mapping[str, str]  # The SHA-256 of each file but the weights, by its name.
    weights: Sequence[str] | None  # It is None if the record does not list all that was written.
    base: Mapping[str, str]  # The SHA-256 of each file of a base that came with an adapter.

    @classmethod
    def read(cls, folder: Path) -> "Inventory | None":
        """Returns None if the folder has no record, or only a file of that name."""
        record = entries_of(folder / RECORD)
        if not {"version", "format", "report"} <= record.keys():
            return None
        record = RECORD_FORMAT.upgrade(record)
        weights = None
        if isinstance(record["weights"], list):
            weights = [str(name) for name in record["weights"]]
        return cls(_as_table(record["files"]), weights, _as_table(record.get("base")))

    def only(self, names: Collection[str]) -> "Inventory":
        files = {name: digest for name, digest in self.files.items() if name in names}
        return Inventory(files, [name for name in self.weights or () if name in names], {})

    def add_to_record(self, staging: Path) -> None:
        record = read_json(staging / RECORD) | {"files": self.files, "weights": self.weights}
        if self.base:
            record["base"] = self.base
        disk.replace_work_file(staging / RECORD, lambda path: write_json(path, record))


def is_ladder(record: Mapping[str, Any]) -> bool:
    return str(record.get("format")).endswith(LADDER)


def ladder_files(record: Mapping[str, Any]) -> dict[str, Any]:
    """The bytes of each file of weights, and of those that the sizes share, if it is a ladder's."""
    sizes = record.get("sizes")
    if not is_ladder(record) or not isinstance(sizes, list):
        return {}
    listings = [size.get("files") for size in sizes if isinstance(size, dict)]
    listings += map(record.get, SHARED_FILES)
    return dict(ChainMap(*map(_as_table, listings)))


def ladder_contents(record: Mapping[str, Any]) -> list[str]:
    """The names of all the files that a ladder's record lists."""
    weights = ladder_files(record)
    return [*weights, *_as_table(record.get("files"))] if weights else []


def whole_files(folder: Path, lengths: Mapping[str, Any]) -> list[Path]:
    """Those of these files that lie in the folder or a subfolder, and still have their length."""
    depths = ("*", "*/*") if any("/" in name for name in lengths) else ("*",)
    found = (path.relative_to(folder) for pattern in depths for path in folder.glob(pattern))
    return [
        folder / name
        for name in found
        if name.as_posix() in lengths
        and _is_plain_file(folder, name)
        and (folder / name).stat().st_size == lengths[name.as_posix()]
    ]


def unchanged_files(folder: Path, digests: Mapping[str, str]) -> list[Path]:
    """The recorded files that are still as they were written."""
    names = [Path(name) for name in digests]
    inside = [name for name in names if not name.is_absolute() and ".." not in name.parts]
    found = digests_of(folder, inside)
    return [folder / name for name, digest in found.items() if digests.get(name) == digest]


def digests_of(folder: Path, names: Iterable[Path]) -> dict[str, str]:
    """The SHA-256 of each plain file among these. jaxoff writes no links."""
    digests = {}
    for name in names:
        if _is_plain_file(folder, name):
            with (folder / name).open("rb") as file:
                digests[name.as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _is_plain_file(folder: Path, name: Path) -> bool:
    path = folder / name
    return path.is_file() and not path.is_symlink() and not is_behind_link(folder, name)


def is_behind_link(folder: Path, name: Path) -> bool:
    return any((folder / parent).is_symlink() for parent in name.parents[:-1])


def _as_table(entry: object) -> dict[str, Any]:
    if isinstance(entry, dict):
        return entry
    return {}
