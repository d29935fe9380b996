"""The small JSON files of a checkpoint."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError

Pairs = list[tuple[str, Any]]


def read_json(path: Path, make_object: Callable[[Pairs], dict[str, Any]] = dict) -> dict[str, Any]:
    """`make_object` gets each object's entries in their order, with any key that is repeated."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=make_object)
    except OSError as error:
        raise JaxoffError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise JaxoffError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise JaxoffError(f"{path} holds a {type(content).__name__}; expected a JSON object.")
    return content


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    content = read_json(path)
    if (found := content.get("version")) != version:
        raise JaxoffError(
            f"{path} has version {found!r}; this jaxoff reads version {version}. Upgrade jaxoff."
        )
    return content


def entries_of(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing, or is no JSON object."""
    try:
        return read_json(path)
    except JaxoffError:
        return {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=2) + "\n"
    disk.create_with(path, text.encode())


def json_digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
