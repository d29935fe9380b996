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
from jaxoff.core.ladder import is_mix, listed
from jaxoff.formats.json_files import Pairs, read_json
from jaxoff.formats.upgrades import JsonObject, upgrade_settings

Settings = dict[str, Any]  # Values by their paths.

_SIZES = {"bits", "average_bits", "max_size"}  # Only one of them may be given.


def read_settings(path: Path, known: Collection[str]) -> Settings:
    """A file's settings, whose paths must be among `known`. A null counts as not given."""
    tables = {name.partition(".")[0] for name in known if "." in name}
    values = _flatten_tables(_find_settings(_parse_file(path), path), tables)
    if not values:
        raise JaxoffError(f"{path} holds no settings. To use the defaults, leave out --config.")
    values = upgrade_settings(values)
    for name, value in values.items():
        if name in known:
            continue
        if name in tables:
            raise JaxoffError(f"{name} in {path} is {value!r}; expected a table of settings.")
        raise JaxoffError(f"{path} has the unknown setting {name!r}. {_hint_for(name, known)}")
    return {name: value for name, value in values.items() if value is not None}


def _hint_for(unknown: str, known: Collection[str]) -> str:
    last = unknown.rpartition(".")[2].replace("-", "_")
    near = [name for name in known if name.rpartition(".")[2] == last]
    if not near:
        near = get_close_matches(unknown.lower(), known, 1)
    if near:
        return f"Did you mean {' or '.join(near)}?"
    return "A file holds only the fields of jaxoff's settings."


def override_settings(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> Settings:
    """A flag replaces the file's setting of its name, and those that would contradict it."""
    dropped = _contradicted_by(stored, flags) | _chosen_by_effort(stored, flags)
    values = {name: value for name, value in stored.items() if name not in dropped} | dict(flags)
    for name, value in values.items():
        if name.endswith((".optimizer", ".loss")) and value == "custom":
            raise JaxoffError(
                f"{name} is 'custom': that run had one of its own, which a file cannot hold. "
                "Repeat the run in Python, or remove the entry to use the default."
            )
    return values


def _contradicted_by(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> set[str]:
    names: set[str] = set()
    if flags.keys() & _SIZES or flags.get("grid", "int") != "int":
        names |= _SIZES
    if "max_size" in flags and any(map(is_mix, listed(stored.get("recipe")))):
        names.add("recipe")
    for recipe in map(Config.from_recipe, listed(flags.get("recipe"))):
        of_recipe = _flatten_tables(asdict(recipe), {"training"})
        defaults = _flatten_tables(asdict(Config()), {"training"})
        names |= {name for name in of_recipe if of_recipe[name] != defaults[name]}
        if not recipe.is_efficientqat:
            names |= {"grid", *_SIZES}
    return names


def _chosen_by_effort(stored: Mapping[str, Any], flags: Mapping[str, Any]) -> set[str]:
    """A report spells out what its effort chose. Left open, these follow another --effort."""
    names: set[str] = set()
    effort = EFFORTS.get(str(stored.get("effort")))
    if effort is None:
        return names
    if stored.get("e2e_epochs") == effort.e2e_epochs:
        names.add("e2e_epochs")
    if stored.get("method") == effort.method and "effort" in flags:
        names.add("method")
    return names


def _parse_file(path: Path) -> JsonObject:
    if path.suffix.lower() == ".json":
        return read_json(path, _without_repeats)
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


def _find_settings(content: JsonObject, path: Path) -> JsonObject:
    """`jaxoff.json` and the output of `--json` hold a report, and a report holds settings.

    A ladder's record has them itself.
    """
    report = content if "settings" in content else content.get("report", content)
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


def _flatten_tables(settings: JsonObject, tables: Collection[str]) -> Settings:
    pairs = Pairs()
    for name, value in settings.items():
        if name not in tables or not isinstance(value, dict | None):
            pairs.append((name, value))
        elif value is not None:
            pairs += [(f"{name}.{key}", entry) for key, entry in value.items()]
    return _without_repeats(pairs)


def _without_repeats(pairs: Pairs) -> JsonObject:
    values = JsonObject()
    for name, value in pairs:
        if name in values:
            raise JaxoffError(f"The file of --config gives {name!r} twice. Keep one.")
        values[name] = value
    return values
