"""A ladder: several sizes of one model, made from one calibration."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxoff.core.checks import check_choice, check_size
from jaxoff.core.config import Config
from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError
from jaxoff.core.recipes import LADDER_FORMAT, MIX_FORMATS
from jaxoff.core.report import Report
from jaxoff.core.sizes import format_bytes, parse_bytes


@dataclass(frozen=True)
class Size:
    """One finished size.

    Attributes:
        tag: its recipe, or its `max_size`, as the names of its files end.
        files: the bytes of each file of weights, by its name. The first is the one to open.
        memory_bytes: an estimate of what a runtime needs for it, with a cache for
            `Ladder.context` tokens.
    """

    tag: str
    files: Mapping[str, int]
    memory_bytes: int
    report: Report

    @property
    def nbytes(self) -> int:
        return sum(self.files.values())

    @property
    def file(self) -> str:
        return next(iter(self.files))

    @property
    def stem(self) -> str:
        """With which the names of all its files start."""
        return self.file[: self.file.rindex(self.tag) + len(self.tag)]

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"report": self.report.to_json()}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Size":
        report = Report.from_json(entry["report"])
        return cls(str(entry["tag"]), dict(entry["files"]), int(entry["memory_bytes"]), report)


@dataclass(frozen=True, repr=False)
class Ladder(Summarized):
    """The sizes that a folder holds, from the smallest on."""

    folder: Path
    sizes: tuple[Size, ...]
    context: int

    def summary(self) -> dict[str, str]:
        rows = {}
        for size in self.sizes:
            kl = size.report.held_out_kl
            quality = "" if kl is None else f", held-out KL {kl:.3g}"
            rows[size.tag] = f"{size.file}, {format_bytes(size.nbytes)}{quality}"
        return rows


def configs_by_tag(cfg: Config, recipes: Any, max_sizes: Any) -> dict[str, Config]:
    """`cfg` at each of these sizes. One that is given twice is made once."""
    if given := cfg.first_given("recipe", "max_size", "average_bits", "bits", "grid"):
        raise JaxoffError(
            f"A ladder's sizes are its recipes and its max_sizes, and {given} is given too. Leave "
            "it out."
        )
    if cfg.format not in ("auto", LADDER_FORMAT):
        raise JaxoffError(
            f"format is {cfg.format!r}, and several sizes can be written only in the format "
            f"{LADDER_FORMAT!r}. Make each by itself."
        )
    cfg = replace(cfg, format=LADDER_FORMAT)
    configs = {}
    for given in listed(recipes):
        recipe = str(given).upper()
        check_choice("A recipe of a ladder", recipe, MIX_FORMATS)
        configs[recipe] = replace(cfg, recipe=recipe)
    by_bytes: dict[int, str | int] = {}
    for size in listed(max_sizes):
        check_size("max_size", str(size))
        by_bytes.setdefault(parse_bytes(size), size)
    configs |= {_tag_of(size): replace(cfg, max_size=size) for size in by_bytes.values()}
    if not configs:
        raise JaxoffError("A ladder needs at least one recipe or max_size.")
    return configs


def common_settings(cfg: Config) -> dict[str, Any]:
    """Those of one size's `cfg` that all share. An effort may choose another method for each."""
    sizeless = {"recipe": None, "max_size": None}
    return cfg.settings() | sizeless | {"method": cfg.method, "e2e_epochs": cfg.e2e_epochs}


def is_mix(recipe: Any) -> bool:
    """Whether a recipe of that name can be a size of a ladder."""
    return str(recipe).upper() in MIX_FORMATS


def listed(values: Any) -> list[Any]:
    """From one value, several or None."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        return list(values)
    return [] if values is None else [values]


def _tag_of(max_size: str | int) -> str:
    """Such as "700MB" for "700 mb"."""
    number, unit = re.split(r"(?<=[\d.])\s*(?=[^\d.]|$)", str(max_size).strip().upper(), maxsplit=1)
    return f"{number.rstrip('.')}{unit.removesuffix('B').replace('I', 'i')}B"
