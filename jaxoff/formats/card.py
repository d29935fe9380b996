"""The model card that an export gets."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxoff.core import disk
from jaxoff.core.report import Report
from jaxoff.formats.base import Format
from jaxoff.formats.record import CARD, RECORD
from jaxoff.models.assets import Assets
from jaxoff.models.params import Params, grids_of
from jaxoff.quant.grids.base import Grid

HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")


def write_card(
    folder: Path, params: Params, chosen: Format, title: str, caveats: list[str]
) -> None:
    grids = list(grids_of(params).values())
    if not chosen.holds_activations:
        grids = [replace(grid, activation_bits=None) for grid in grids]
    location = chosen.location_of(folder, as_one_line(title))
    closing = [f"```\n{chosen.loading_line(params, location)}\n```", *caveats]
    opening = card_opening(params, chosen, title)
    write_paragraphs(folder, opening, chosen.name, grids, params.report, closing)


def write_paragraphs(
    folder: Path,
    opening: list[str],
    format_name: str,
    grids: Iterable[Grid],
    report: Report | None,
    closing: list[str],
) -> None:
    """The card, with a table of the layers and the run between its `opening` and `closing`."""
    facts = [("format", format_name)]
    facts += [(f"{count} layers", grid) for grid, count in Counter(map(str, grids)).most_common()]
    if report is not None:
        facts += [("method", report.settings["method"]), *report.summary().items()]
    paragraphs = [
        *opening,
        markdown_table(("", ""), ((label, as_markdown(value)) for label, value in facts)),
        *closing,
        f"`{RECORD}` has the settings, the library versions and each block's figures.",
    ]
    text = "\n\n".join(paragraphs) + "\n"
    disk.create_with(folder / CARD, text.encode())


def card_opening(params: Params, chosen: Format, title: str) -> list[str]:
    return opening_of(params.assets, chosen.library(params), chosen.card_entries(), title)


def opening_of(assets: Assets, library: str, entries: dict[str, Any], title: str) -> list[str]:
    """The paragraphs that say what the model is, to the Hub and to people."""
    from huggingface_hub import ModelCardData

    source = assets.name
    front_matter: dict[str, Any] = {"library_name": library, "tags": ["jaxoff"]}
    front_matter |= assets.licence
    front_matter |= entries
    if source and HUB_ID.fullmatch(source):
        front_matter |= {"base_model": source, "base_model_relation": "quantized"}
    return [
        f"---\n{ModelCardData(**front_matter).to_yaml()}\n---",
        f"# {as_markdown(title)}",
        f"Made with jaxoff from {as_markdown(source or 'a local model')}, whose licence applies.",
    ]


def markdown_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(f" {cell} |" if cell else " |" for cell in cells)

    return "\n".join([line(heads), "|" + "---|" * len(heads), *map(line, rows)])


def as_one_line(text: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(text))


def as_markdown(text: object) -> str:
    """An underscore inside a word marks nothing."""
    return re.sub(r"[\\`*\[\]<|#&~$]|\b_|_\b", r"\\\g<0>", as_one_line(text))
