"""JSON and JSON Lines. Either goes by both names, so the content tells which it is."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import is_message
from jaxoff.data.rows import LEADING_COLUMNS, UNNAMED_COLUMN, Columns, as_rows, normal_name
from jaxoff.data.text_files import TextFile

_PART = 2**16
_ROW_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_SPACE = re.compile(r"\s*")


def read_json_rows(file: TextFile, columns: Columns, by_line: bool) -> Iterator[tuple[str, Any]]:
    """Each row with its place.

    `by_line`: the name says JSON Lines, so a single line is a row if it can be one.
    """
    values = json_values(file)
    first = list(islice(values, 2))
    if len(first) == 1 and (not by_line or _holds_rows(first[0][1])):
        rows = as_rows(_from_pandas(first[0][1], columns or LEADING_COLUMNS), columns)
        return ((f"item {number}", row) for number, row in enumerate(rows, start=1))
    return ((f"line {number}", value) for number, value in chain(first, values))


def starts_with_row(file: TextFile) -> bool:
    return _ROW_START.match("".join(islice(file.parts(_PART), 8))) is not None


def json_values(file: TextFile) -> Iterator[tuple[int, Any]]:
    """Each value at the top, with its line."""
    if _has_a_value_a_line(file):
        lines = (
            (number, line) for number, line in enumerate(file.lines(), start=1) if line.strip()
        )
        for number, line in lines:
            try:
                yield number, json.loads(line)
            except ValueError as error:
                raise JaxoffError(
                    f"{file.path}, line {number}, is not valid JSON: {error}."
                ) from error
        return
    parts = []
    size = 0
    for part in file.parts(_PART):
        file.limits.check_document(
            size := size + len(part), str(file.path), "Save it as JSON Lines, a row on each."
        )
        parts.append(part)
    text = "".join(parts)
    end = 0
    start = 0
    number = 1
    del parts
    while (at := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        start, number = at, number + text.count("\n", start, at)
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError as error:
            raise JaxoffError(
                f"{file.path}, line {getattr(error, 'lineno', number)}, is not valid JSON: {error}."
            ) from error
        yield number, value


def _has_a_value_a_line(file: TextFile) -> bool:
    """A document is on one line, or else its first line leaves a bracket open."""
    lines = (part for part in file.parts(file.limits.row_bytes + 1) if part.strip())
    first = next(lines, "")
    if len(first) > file.limits.row_bytes:
        return (
            first.lstrip().startswith("{")
            and any(part.endswith("\n") for part in lines)
            and any(lines)
        )
    try:
        json.loads(first)
    except ValueError:
        return False
    return any(lines)


def _holds_rows(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and (
            isinstance(value[0], list)
            or (isinstance(value[0], dict) and not is_message(value[0]))
            or (len(value) != 2 and isinstance(value[0], str))
        )
    return isinstance(value, dict)


def _from_pandas(content: Any, names: Columns) -> Any:
    """The rows, if it is in one of the orientations of `DataFrame.to_json`."""
    if not isinstance(content, dict):
        return content
    known = [key for key in content if normal_name(key) in names]
    if not known and isinstance(rows := content.get("data"), list):  # "split" and "table"
        header = content.get("columns")
        return [
            dict(zip(header, row, strict=False))
            if isinstance(header, list) and isinstance(row, list)
            else row
            for row in rows
        ]
    if not content or not all(
        isinstance(value, dict) and not is_message(value) for value in content.values()
    ):
        return content
    if content.keys() == {UNNAMED_COLUMN} and all(map(str.isdigit, content[UNNAMED_COLUMN])):
        known = [UNNAMED_COLUMN]
    if not known:  # "index"
        return list(content.values())
    # "columns".
    return [
        {key: column.get(index) for key, column in content.items()} for index in content[known[0]]
    ]
