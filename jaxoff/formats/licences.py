"""A source's licence: the entries of its card, and its files."""

import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from jaxoff.core.errors import JaxoffWarning
from jaxoff.formats.record import CARD
from jaxoff.models.assets import LICENCE_FILES, read_files
from jaxoff.models.private import without_private

Licence = Mapping[str, str | list[str]]  # These are entries of a card's front matter.

_CARD_KEYS = ("license", "license_name", "license_link")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
# Keys, backups and code have such names too, so each further word must be a known one. It says what
# the licence covers, or which one it is.
_LICENCE_NAME = re.compile(
    r"(licen[cs]e|notices?|use_policy)"
    r"([-_. ](model|weights|code|data|agreement|en|cn|zh|apache|mit|bsd|[al]?gpl|cc|by|nc|sa|"
    r"(open)?rail|llama\d?|gemma|qwen\d?|deepseek|mistral|v?\d))*"
    r"(\.(txt|md|rst|pdf|html))?",
    re.IGNORECASE,
)


def read_licence(folder: Path) -> Licence:
    """The entries of the card's front matter that are about it."""
    if not (folder / CARD).is_file():
        return {}
    import yaml

    # Not ModelCard: it also insists on well-formed results of evaluations, which say nothing of the
    # licence.
    data = read_files(folder, [CARD])[CARD]
    text = data.decode(json.detect_encoding(data), errors="replace")
    block = _FRONT_MATTER.match(text.replace("\r\n", "\n").replace("\r", "\n"))
    if block is None:
        return {}
    try:
        entries = yaml.safe_load(block[1]) or {}
        licence = {key: _as_names(entries.get(key)) for key in _CARD_KEYS if entries.get(key)}
    except (yaml.YAMLError, AttributeError, ValueError, RecursionError):
        message = (
            f"The front matter of {folder / CARD} is not valid YAML that names a licence, so an "
            "export's card will name none."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
        return {}
    if isinstance(link := licence.get("license_link"), str):
        licence["license_link"] = link.removeprefix("./")  # That file goes with the card.
    return without_private(licence)


def _as_names(value: object) -> str | list[str]:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return value
    if isinstance(value, list | dict):
        raise ValueError("A licence is a name, or a list of names.")
    return str(value)


def is_licence(name: str) -> bool:
    return _LICENCE_NAME.fullmatch(name) is not None


def licences_among(files: Mapping[str, bytes], licence: Mapping[str, object]) -> dict[str, bytes]:
    """Those that have a licence's name, and the one that the card links to."""
    linked = Path(str(licence.get("license_link"))).name
    return {name: data for name, data in files.items() if is_licence(name) or name == linked}


def read_licence_files(folder: Path, licence: Licence) -> dict[str, bytes]:
    found = read_files(folder, LICENCE_FILES)
    files = licences_among(found, licence)
    if others := sorted(found.keys() - files.keys()):
        message = (
            f"Exports leave out {', '.join(others)} of {folder}, which may be private. If that is "
            "a licence, copy it into the export."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
    return files
