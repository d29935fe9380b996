"""A ladder: several sizes of one model, made from one calibration."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxoff.core.checks import check_choice, check_size
from jaxoff.core.config import Config
from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError
from jaxoff.core.recipes import MIX_FORMATS, RECIPE_LADDER, WIDTH_LADDER
from jaxoff.core.report import Report
from jaxoff.core.sizes import format_bytes, parse_bytes


@dataclass(frozen=True)
class Size:
    """One finished size.

    Attributes:
        tag: its recipe, its width or its `max_size`, as the name of its file or folder ends.
        files: the bytes of each file of weights, by its path in the ladder's folder.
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
    def path(self) -> str:
        """What a runtime opens: its own folder if it has one, and else its first file."""
        return self.file.partition("/")[0]

    @property
    def stem(self) -> str:
        """With which the names of all its files start."""
        return self.path[: self.path.rindex(self.tag) + len(self.tag)]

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
            rows[size.tag] = f"{size.path}, {format_bytes(size.nbytes)}{quality}"
        return rows


class Sizes(NamedTuple):
    """The values of a ladder's sizes, by the setting that each is for."""

    recipe: Sequence[Any] = ()
    max_size: Sequence[Any] = ()
    bits: Sequence[Any] = ()
    average_bits: Sequence[Any] = ()

    @property
    def are_several(self) -> bool:
        """Where there is one size, the settings hold it, and these are empty."""
        return any(self)


def configs_by_tag(cfg: Config, sizes: Sizes) -> dict[str, Config]:
    """`cfg` at each of these sizes. One that is given twice is made once."""
    cfg = replace(cfg, format=_ladder_format(cfg, sizes))
    configs = {}
    for given in sizes.recipe:
        recipe = str(given).upper()
        check_choice("A recipe of a ladder", recipe, MIX_FORMATS)
        configs[recipe] = replace(cfg, recipe=recipe)
    for bits in sizes.bits:
        sized = replace(cfg, bits=bits)
        configs[f"{sized.chosen_bits}bit"] = sized
    for average in sizes.average_bits:
        sized = replace(cfg, average_bits=average)
        configs[f"mixed-{average:g}bit"] = sized
    by_bytes: dict[int, str | int] = {}
    for size in sizes.max_size:
        check_size("max_size", str(size))
        by_bytes.setdefault(parse_bytes(size), size)
    configs |= {_tag_of(size): replace(cfg, max_size=size) for size in by_bytes.values()}
    if not configs:
        raise JaxoffError("A ladder needs at least one recipe, width or max_size.")
    return configs


def _ladder_format(cfg: Config, sizes: Sizes) -> str:
    if given := cfg.first_given(*Sizes._fields, "grid"):
        raise JaxoffError(
            f"A ladder's sizes are given apart from its settings, and {given} is given too. Leave "
            "it out."
        )
    if cfg.format not in ("auto", RECIPE_LADDER, WIDTH_LADDER):
        raise JaxoffError(
            f"format is {cfg.format!r}, and several sizes can be written only in the format "
            f"{RECIPE_LADDER!r} or {WIDTH_LADDER!r}. Make each by itself."
        )
    if cfg.format == WIDTH_LADDER:
        if sizes.recipe:
            raise JaxoffError(
                f"A ladder in the format {WIDTH_LADDER!r} takes bits, average_bits and max_size, "
                "and no recipe."
            )
        return WIDTH_LADDER
    if sizes.bits or sizes.average_bits:
        raise JaxoffError(
            f"Several widths make a ladder only in the format {WIDTH_LADDER!r}. Give that format, "
            "or one width."
        )
    return RECIPE_LADDER


def common_settings(cfg: Config) -> dict[str, Any]:
    """Those of one size's `cfg` that all share. An effort may choose another method for each."""
    sizeless = dict.fromkeys(Sizes._fields)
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
