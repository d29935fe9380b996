"""What an export says about itself to programs: `jaxoff.json`."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.formats.json_files import entries_of, read_versioned, write_json
from jaxoff.models.assets import LICENCE_FILES
from jaxoff.models.params import Params

RECORD = "jaxoff.json"
RECORD_VERSION = 1
CARD = "README.md"
DOCUMENTS = (CARD, *LICENCE_FILES)


def write_record(folder: Path, params: Params, format_name: str) -> None:
    """Once the folder has its card and its assets. Their checksums later tell them from a user's own files."""
    report = None if params.report is None else params.report.to_json()
    record = {"version": RECORD_VERSION, "format": format_name, "source": params.assets.name, "report": report}
    write_json(folder / RECORD, record | {"files": _digests(folder, [CARD, *params.assets.files])})


def read_record(folder: Path) -> tuple[str | None, Report | None]:
    """The name of the model that the export was made from, and the report. Nones if it is not an export."""
    path = folder / RECORD
    if not path.is_file():
        return None, None
    record = read_versioned(path, RECORD_VERSION)
    try:
        report = None if record["report"] is None else Report.from_json(record["report"])
        return record["source"] and str(record["source"]), report
    except (KeyError, TypeError) as error:
        raise JaxoffError(f"{path} is damaged ({error}). The model loads without it: remove it.") from error


def recorded_files(folder: Path) -> list[Path] | None:
    """The card and the assets that are still as an export wrote them. None if there is no record of them."""
    recorded = entries_of(folder / RECORD).get("files")
    if not isinstance(recorded, dict):
        return None
    inside = (name for name in recorded if not name.startswith("/") and ".." not in Path(name).parts)
    return [folder / name for name, digest in _digests(folder, inside).items() if recorded[name] == digest]


def _digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    present = (name for name in names if (folder / name).is_file())
    return {name: hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in present}
