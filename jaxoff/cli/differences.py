"""The answers in which a model differs most from its reference, side by side."""

import shutil
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

from rich.cells import set_cell_size
from rich.console import Console
from rich.text import Text

from jaxoff.core.printable import on_one_line

if TYPE_CHECKING:
    from jaxoff.runtime.agreement import Difference

_MOST_LINES = 6
_WIDTHS = 24, 60  # the least and the most of a column
_RULE = " | "


def side_by_side(name: str, differences: Sequence["Difference"]) -> list[str]:
    """A paragraph for each. Line breaks are spelt out, so no text can pass for other output."""
    from jaxoff.data.tokenizing import shared_length

    least, most = _WIDTHS
    width = min(max((shutil.get_terminal_size().columns - len(_RULE)) // 2, least), most)
    paragraphs = []
    for each in differences:
        kind = "a tool call" if each.is_tool_call else "an answer"
        heading = (
            f"{each.where}, turn {each.turn}: {kind}, with a KL of {each.kl:.3g} where they part"
        )
        asked = _lines(f"> {each.asked}", 2 * width, 2)
        # Of a long common start, only the last two lines are shown.
        skipped = max(shared_length(each.reference, each.model) - 2 * width, 0)
        columns = (
            [*_lines(title, width, 1), *_lines(_from(text, skipped), width, _MOST_LINES)]
            for title, text in (("the reference", each.reference), (name, each.model))
        )
        rows = (
            set_cell_size(left, width) + _RULE + right
            for left, right in zip_longest(*columns, fillvalue="")
        )
        paragraphs.append("\n".join([on_one_line(heading), *asked, *map(str.rstrip, rows)]))
    return paragraphs


def _from(text: str, start: int) -> str:
    return f"...{text[start:]}" if start else text


def _lines(text: str, width: int, most: int) -> list[str]:
    # rich knows which characters take two cells, and a `Text` reads no markup.
    lines = [line.plain for line in Text(on_one_line(text)).wrap(Console(), width)]
    if len(lines) <= most:
        return lines
    return [*lines[: most - 1], set_cell_size(lines[most - 1], width - 3).rstrip() + "..."]
