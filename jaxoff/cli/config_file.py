"""`--config`: settings from a TOML or JSON file, or from a report, and how flags override them.

A setting is named by its path, such as `bits` or `training.epochs`.
"""

import tomllib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import asdict
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from jaxoff.core.config import Config
from jaxoff.core.effort import EFFORTS
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.json_files import read_json

_SIZES = {"bits", "average_bits", "max_size"}  # only one of them may be given
_IN_EVERY_REPORT = {
    "bits",
    "group_size",
    "symmetric",
    "method",
    "format",
    "samples",
    "seq_len",
    "seed",
    "rules",
} | {
    f"training.{name}"
    for name in ("epochs", "batch_size", "validation", "early_stop", "init", "loss", "units")
}


def read_settings(path: Path, known: Collection[str]) -> dict[str, Any]:
    """By their paths, which must be among `known`. A null is a setting that is not given."""
    tables = {name.partition(".")[0] for name in known if "." in name}
    values = _flatten_tables(_find_settings(_parse_file(path), path), tables)
    if not values:
        raise JaxoffError(f"{path} holds no settings. To use the defaults, leave out --config.")
    if values.keys() >= _IN_EVERY_REPORT:
        # The first release added no text of the model's own to the data.
        values.setdefault("own_share", 0)
    for name in (name for name in values if name not in known):
        if name in tables:
            raise JaxoffError(
                f"{name} in {path} is {values[name]!r}; expected a table of settings."
            )
        last = name.rpartition(".")[2].replace("-", "_")
        near = [each for each in known if each.rpartition(".")[2] == last] or get_close_matches(
            name.lower(), known, 1
        )
        hint = (
            f"Did you mean {' or '.join(near)}?"
            if near
            else "A file holds only the fields of jaxoff's settings."
        )
        raise JaxoffError(f"{path} has the unknown setting {name!r}. {hint}")
    return {name: value for name, value in values.items() if value is not None}


def override_settings(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag replaces the file's setting of its name, and those that would undo or
    contradict it.
    """
    dropped = set(_SIZES) if flags.keys() & _SIZES or flags.get("grid", "int") != "int" else set()
    if "recipe" in flags:
        recipe = Config.from_recipe(flags["recipe"])
        ours, plain = (_flatten_tables(asdict(each), {"training"}) for each in (recipe, Config()))
        dropped |= {name for name in ours if ours[name] != plain[name]}
        dropped |= set() if recipe.is_efficientqat else {"grid", *_SIZES}
    # A report spells out what its effort chose. Left open, these follow another --effort.
    if effort := EFFORTS.get(str(stored.get("effort"))):
        dropped |= {"e2e_epochs"} if stored.get("e2e_epochs") == effort.e2e_epochs else set()
        dropped |= (
            {"method"} if stored.get("method") == effort.method and "effort" in flags else set()
        )
    values = {name: value for name, value in stored.items() if name not in dropped} | dict(flags)
    for name, value in values.items():
        if name.endswith((".optimizer", ".loss")) and value == "custom":
            raise JaxoffError(
                f"{name} is 'custom': that run had one of its own, which a file cannot hold. "
                "Repeat the run in Python, or remove the entry to use the default."
            )
    return values


def _parse_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path)
    if path.suffix.lower() != ".toml":
        raise JaxoffError(
            f"--config is {path}; expected a .toml or .json file, such as a model's jaxoff.json."
        )
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise JaxoffError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise JaxoffError(f"{path} is not valid TOML in UTF-8: {error}.") from error


def _find_settings(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """`jaxoff.json` and the output of `--json` hold a report, and a report holds settings."""
    report = content.get("report", content)
    if not isinstance(report, dict):
        raise JaxoffError(
            f"{path} has no report, and so no settings: jaxoff did not quantize that model."
        )
    settings = report.get("settings", report)
    if not isinstance(settings, dict):
        raise JaxoffError(f"settings in {path} is {settings!r}; expected a table of settings.")
    if report.get("tuned") and not settings.get("e2e_epochs"):
        message = (
            f"The model of {path} was tuned after it was quantized. Its settings do not repeat "
            "that step."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
    return settings


def _flatten_tables(settings: Mapping[str, Any], tables: Collection[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in settings.items():
        is_table = name in tables and isinstance(value, dict | None)
        values |= (
            {f"{name}.{key}": each for key, each in (value or {}).items()}
            if is_table
            else {name: value}
        )
    return values
