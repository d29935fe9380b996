"""CSV and TSV files, as spreadsheets, pandas and people write them."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.rows import LEADING_COLUMNS, Columns, normal_name
from jaxoff.data.text_files import TextFile

_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\0"  # in a table of one column, every comma is text
_MOST_LINES_ABOVE = 20  # of a title


class _Header(NamedTuple):
    lines_above: int
    separator: str
    is_spaced: bool  # a space follows each separator


def read_table(file: TextFile, columns: Columns) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row with its line."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # one cell may be a whole document
    if (found := _find_header(file, columns or LEADING_COLUMNS)) is None:
        return
    separator = found.separator
    quoted = separator not in ("\t", _NO_SEPARATOR) or _is_quoted(file, found)
    rows = (row for row in _parse(file, found, quoted) if any(map(str.strip, row[1])))
    (_, header), short = next(rows), list[int]()
    names = [normal_name(name) for name in header]
    if repeated := [name for name in columns or LEADING_COLUMNS if names.count(name) > 1]:
        raise JaxoffError(f"{file.path} has two columns named {repeated[0]!r}. Rename one.")
    for number, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise JaxoffError(
                f"{file.path}, line {number}, has {len(cells)} cells, and the header has {len(header)}. "
                f"Put quotes around a text that holds {separator!r}."
            )
        if cells != header:  # as where files were joined
            short += [number] * (not short and any(names[len(cells) :]))
            yield f"line {number}", dict(zip(header, cells + [""] * len(header), strict=False))
    if short:
        message = (
            f"{file.path} has rows with fewer cells than its header, from line {short[0]}. Those are taken as empty."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def _find_header(file: TextFile, names: Columns) -> _Header | None:
    """None if the file is blank."""
    cell = re.compile(rf'(?i)(^|[{_SEPARATORS}]) *"?({"|".join(map(re.escape, names))}) *"? *($|[{_SEPARATORS}])')
    lines = ((index, line.rstrip("\n")) for index, line in enumerate(file.lines()) if line.strip())
    first = list(islice(lines, _MOST_LINES_ABOVE))
    for index, line in first:
        if match := cell.search(line):
            # Other names may hold any character, so only those on either side of the known one are looked at.
            sample = f"{match[1]}name{match[3]}"
            sniffer = csv.Sniffer()
            sniffer.preferred = list(_SEPARATORS)
            separator = sniffer.sniff(sample, _SEPARATORS).delimiter if match[1] or match[3] else _NO_SEPARATOR
            return _Header(index, separator, 0 < line.count(f"{separator} ") == line.count(separator))
    if not first:
        return None
    raise JaxoffError(
        f"{file.path} starts with {first[0][1][:80]!r}; expected a header with one of the columns {list(names)}. "
        "Name another with --column (column=)."
    )


def _parse(file: TextFile, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    start, separator, is_spaced = header
    number, size = start + 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(file.lines(), start, None):
            file.limits.check_row(size := size + len(line), f"The row of {file.path} from line {number}")
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines(), delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number, size = start + reader.line_num + 1, 0
    except csv.Error as error:
        raise _QuotingError(f"{file.path}, line {number}, is not a row of the table: {error}.") from error


class _QuotingError(JaxoffError):
    """The quotation marks do not pair up as the format asks."""


def _is_quoted(file: TextFile, header: _Header) -> bool:
    """Many such files quote nothing. A cell that starts with a quotation mark would then swallow the rows after it."""
    separator = header.separator
    try:
        rows = _parse(file, header, quoted=True)
        width = len(next(rows)[1])
        for number, cells in rows:
            counts = [line.count(separator) + 1 for line in separator.join(cells).split("\n") if line.strip()]
            if width > 1 and counts.count(width) > 1:
                if set(counts) == {width}:
                    return False
                raise JaxoffError(
                    f"{file.path}, line {number}, opens a quotation that holds what look like rows of the table. "
                    "It could be one cell or several rows: save the data as JSON Lines."
                )
    except _QuotingError:
        return False
    return True
