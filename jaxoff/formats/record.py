"""What an export says about itself to programs: `jaxoff.json`."""

import hashlib
from pathlib import Path

from jaxoff.core.errors import JaxoffError
from jaxoff.core.report import Report
from jaxoff.formats.json_files import entries_of, read_versioned, write_json
from jaxoff.models.assets import LICENCE_FILES, find_files
from jaxoff.models.params import Params

RECORD = "jaxoff.json"
RECORD_VERSION = 1
CARD = "README.md"
DOCUMENTS = (CARD, *LICENCE_FILES)  # a user may have files of these names, or edit ours


def write_record(folder: Path, params: Params, format_name: str) -> None:
    """Once the folder has its documents."""
    report = None if params.report is None else params.report.to_json()
    record = {"version": RECORD_VERSION, "format": format_name, "source": params.assets.name, "report": report}
    write_json(folder / RECORD, record | {"documents": _document_digests(folder)})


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


def recorded_documents(folder: Path) -> list[Path] | None:
    """Those that are still as an export wrote them. None if there is no record of them."""
    recorded = entries_of(folder / RECORD).get("documents")
    if not isinstance(recorded, dict):
        return None
    return [folder / name for name, digest in _document_digests(folder).items() if recorded.get(name) == digest]


def _document_digests(folder: Path) -> dict[str, str]:
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in find_files(folder, DOCUMENTS)}
