"""Compact tables, for a notebook and for the command."""

import re
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from jaxoff.core.printable import on_one_line


class Contents(NamedTuple):
    """What `jaxoff inspect` shows of a model. `grids` go by layer."""

    model_type: str
    blocks: int
    leaves: Mapping[str, Any]
    grids: Mapping[str, Any]
    nbytes: int
    report: Any


def html_table(rows: Iterable[Sequence[Any]], caption: str = "") -> str:
    def row(cells: Sequence[Any]) -> str:
        return (
            "<tr>"
            + "".join(f'<td style="text-align: left">{escape(str(cell))}</td>' for cell in cells)
            + "</tr>"
        )

    heading = f"<b>{escape(caption)}</b>" if caption else ""
    return f"{heading}<table>{''.join(map(row, rows))}</table>"


def text_table(rows: Mapping[str, Any]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(on_one_line(f"{label:<{width}}  {value}") for label, value in rows.items())


def text_columns(columns: Sequence[Mapping[str, str]]) -> str:
    """Side by side, with a line for each label that any of them has."""
    labels = dict.fromkeys(label for column in columns for label in column)
    widths = [max(map(len, column.values())) for column in columns]

    def line(label: str) -> str:
        return "  ".join(
            column.get(label, "").rjust(width)
            for column, width in zip(columns, widths, strict=True)
        )

    return text_table({label: line(label) for label in labels})


def leaf_rows(leaves: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """Each matrix's name, shape and storage.

    Those that differ only in their block or expert share a row.
    """
    blocks_by_kind: dict[tuple[str, str, str], list[int]] = {}
    for name, leaf in leaves.items():
        if len(leaf.shape) > 1:
            block = re.search(r"\.(\d+)\.", name)
            pattern = name.replace(block[0], ".{}.", 1) if block else name
            pattern = re.sub(r"(?<=\.experts\.)\d+", "*", pattern)
            storage = str(getattr(leaf, "grid", None) or leaf.dtype)
            kind = pattern.rpartition(".")[0], " x ".join(map(str, leaf.shape)), storage
            blocks_by_kind.setdefault(kind, []).extend([int(block[1])] if block else [])
    return [
        (pattern.format(_spans(blocks)), shape, storage)
        for (pattern, shape, storage), blocks in blocks_by_kind.items()
    ]


def _spans(numbers: list[int]) -> str:
    """[0, 1, 2, 5] -> "{0-2,5}"."""
    numbers = list(dict.fromkeys(numbers))
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    spans = (
        f"{start}-{end}" if end > start else str(start)
        for start, end in zip(starts, ends, strict=True)
    )
    return "{" + ",".join(spans) + "}"


class Summarized:
    """A result that shows its `summary` as a table."""

    def summary(self) -> dict[str, str]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        return html_table(self.summary().items())

    def __repr__(self) -> str:
        return text_table(self.summary())
