"""From the values of flags and of a file, by their paths, to checked settings."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.ladder import Sizes, is_mix, listed
from jaxoff.core.parallel import Parallel
from jaxoff.core.recipes import WIDTH_LADDER


def build_settings(values: Mapping[str, Any], further: Mapping[str, Any]) -> dict[str, Any]:
    """A `Config` as "cfg", and an instance of each class of `further` under its name."""
    plain: dict[str, Any] = {}
    tables: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        table, _, name = path.rpartition(".")
        if table:
            tables.setdefault(table, {})[name] = tuple(value) if isinstance(value, list) else value
        else:
            plain[name] = _parse_setting(name, value)
    built = {name: settings(**tables.pop(name, {})) for name, settings in further.items()}
    recipe = plain.pop("recipe", None)
    bits = {"bits": plain["bits"]} if "bits" in plain else {}
    base = Config() if recipe is None else Config.from_recipe(recipe, **bits)
    plain |= {
        name: replace(getattr(base, name) or Parallel(), **changes)
        for name, changes in tables.items()
    }
    return built | {"cfg": replace(base, **plain)}


def take_sizes(values: dict[str, Any]) -> Sizes:
    """Take a ladder's sizes out of `values`, or else leave the one size there, as a plain value.

    A recipe that is no size itself, such as efficientqat, may stand beside one max_size.
    """
    given = Sizes(*(listed(values.pop(name, None)) for name in Sizes._fields))
    count = sum(map(is_mix, given.recipe)) + len(given.max_size)
    if values.get("format") == WIDTH_LADDER:
        count += len(given.bits) + len(given.average_bits)
    if count > 1 or any(len(own) > 1 for own in given):
        return given
    values.update({name: own[0] for name, own in given._asdict().items() if own})
    return Sizes()


def parse_word(text: str) -> Any:
    """A number or a word. The settings check it."""
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.lower(), text)


def _parse_setting(name: str, value: Any) -> Any:
    """In Python these settings also take objects and texts.

    Here they hold what their flags hold.
    """
    if name == "data":
        return _parse_data(value if isinstance(value, list) else [value])
    if name == "rules" and isinstance(value, list):
        return [_parse_rule(rule) if isinstance(rule, str) else rule for rule in value]
    if name in ("column", "tokenizer") and not isinstance(value, str):
        raise JaxoffError(f"{name} is {value!r}; expected a string.")
    return value


def _parse_data(names: list[Any]) -> Any:
    if not names or not all(isinstance(name, str) for name in names):
        raise JaxoffError(f"data is {names!r}; expected the names of files, or of a Hub data set.")
    if len(names) > 1 and (
        missing := [name for name in names if not Path(name).expanduser().exists()]
    ):
        raise JaxoffError(
            f"There is no data file {missing[0]!r}. A Hub data set must be the only --data."
        )
    return names[0] if len(names) == 1 else [Path(name) for name in names]


def _parse_rule(text: str) -> tuple[str, Any]:
    pattern, _, action = text.rpartition(":")
    settings = [item.partition("=") for item in action.split(",")]
    if not pattern or (action != SKIP and not all(value for _, _, value in settings)):
        raise JaxoffError(
            f"--rule is {text!r}; expected 'GLOB:skip', or the like of 'GLOB:bits=8,group_size=32'."
        )
    if action == SKIP:
        return pattern, SKIP
    values = {
        name.strip().replace("-", "_"): parse_word(value.strip()) for name, _, value in settings
    }
    if len(values) < len(settings):
        raise JaxoffError(f"--rule is {text!r}, which gives a setting twice. Keep one.")
    return pattern, values
