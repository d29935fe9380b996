"""CSV and TSV files, as spreadsheets, pandas and people write them."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.chats import Cell
from jaxoff.data.rows import LEADING_COLUMNS, UNNAMED_COLUMN, Columns, normal_name
from jaxoff.data.text_files import TextFile

_SEPARATORS = "\t;|,"
_NO_SEPARATOR = "\0"  # in a table of one column, every comma is text
_MOST_LINES_ABOVE = 20  # of a title


class _Header(NamedTuple):
    lines_above: int
    separator: str
    is_spaced: bool  # a space follows each separator


def read_table(file: TextFile, columns: Columns) -> Iterator[tuple[str, dict[str, Cell]]]:
    """Each row with its line."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**31 - 1))  # one cell may be a whole document
    if (found := _find_header(file, columns or LEADING_COLUMNS)) is None:
        return
    separator = found.separator
    quoted = separator not in ("\t", _NO_SEPARATOR) or _is_quoted(file, found)
    rows = (row for row in _parse(file, found, quoted) if any(map(str.strip, row[1])))
    _, header = next(rows)
    short = list[int]()
    names = [normal_name(name) for name in header]
    if repeated := [name for name in columns or LEADING_COLUMNS if names.count(name) > 1]:
        raise JaxoffError(f"{file.path} has two columns named {repeated[0]!r}. Rename one.")
    for number, cells in rows:
        if any(map(str.strip, cells[len(header) :])):
            raise JaxoffError(
                f"{file.path}, line {number}, has {len(cells)} cells, and the header has "
                f"{len(header)}. Put quotes around a text that holds {separator!r}."
            )
        # The header comes again where files were joined, and a table pasted from Markdown ends so.
        if cells != header and not (found.lines_above and cells == ["```"]):
            short += [number] * (not short and any(names[len(cells) :]))
            yield (
                f"line {number}",
                dict(zip(header, map(Cell, cells + [""] * len(header)), strict=False)),
            )
    if short:
        message = (
            f"{file.path} has rows with fewer cells than its header, from line {short[0]}. Those "
            "are taken as empty."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def _find_header(file: TextFile, names: Columns) -> _Header | None:
    """None if the file is blank."""
    cell = re.compile(
        rf'(?i)(^|[{_SEPARATORS}]) *"?({"|".join(map(re.escape, names))}) *"? *($|[{_SEPARATORS}])'
    )
    lines = ((index, line.rstrip("\n")) for index, line in enumerate(file.lines()) if line.strip())
    first = list(islice(lines, _MOST_LINES_ABOVE))
    for at, (index, line) in enumerate(first):
        above = [text for _, text in first[:at]]
        if (match := cell.search(line)) and "".join(above).count('"') % 2 == 0:
            # Other names may hold any character, so only those on either side of the known one are
            # looked at.
            sample = f"{match[1]}name{match[3]}"
            sniffer = csv.Sniffer()
            sniffer.preferred = list(_SEPARATORS)
            separator = (
                sniffer.sniff(sample, _SEPARATORS).delimiter
                if match[1] or match[3]
                else _NO_SEPARATOR
            )
            is_spaced = 0 < line.count(f"{separator} ") == line.count(separator)
            if any(_is_like(text, line, separator, is_spaced) for text in above):
                # That is the header, and this a row in which a cell happens to be such a name.
                break
            return _Header(index, separator, is_spaced)
    if not first:
        return None
    index, line = first[0]
    # pandas writes a list of texts so, with or without the rows' numbers.
    if line.lstrip(_SEPARATORS) == UNNAMED_COLUMN:
        return _Header(index, line.removesuffix(UNNAMED_COLUMN)[:1] or _NO_SEPARATOR, False)
    raise JaxoffError(
        f"{file.path} starts with {first[0][1][:80]!r}; expected a header with one of the columns "
        f"{list(names)}. Name another with --column (column=)."
    )


def _is_like(above: str, line: str, separator: str, is_spaced: bool) -> bool:
    """Whether it has as many cells with text. The commas of a title are followed by spaces."""
    cells, own = (next(csv.reader([text], delimiter=separator)) for text in (above, line))
    is_prose = f"{separator} " in above and not is_spaced
    return len(cells) == len(own) > 1 and all(map(str.strip, cells[1:])) and not is_prose


def _parse(file: TextFile, header: _Header, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row, with the line that it starts on."""
    start, separator, is_spaced = header
    number = start + 1
    size = 0

    def lines() -> Iterator[str]:
        nonlocal size
        for line in islice(file.lines(), start, None):
            file.limits.check_row(
                size := size + len(line), f"The row of {file.path} from line {number}"
            )
            yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines(), delimiter=separator, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    try:
        for cells in reader:
            yield number, cells
            number = start + reader.line_num + 1
            size = 0
    except csv.Error as error:
        raise _QuotingError(
            f"{file.path}, line {number}, is not a row of the table: {error}."
        ) from error


class _QuotingError(JaxoffError):
    """The quotation marks do not pair up as the format asks."""


def _is_quoted(file: TextFile, header: _Header) -> bool:
    """Many such files quote nothing.

    A cell that starts with a quotation mark would then swallow the rows after it.
    """
    separator = header.separator
    doubtful = None
    try:
        rows = _parse(file, header, quoted=True)
        width = len(next(rows)[1])
        for number, cells in rows:
            lines = [line for line in separator.join(cells).split("\n") if line.strip()]
            full = sum(
                line.count(separator) + 1 == width and not line[0].isspace() for line in lines
            )
            doubtful = doubtful or (number if full > max(len(lines) / 2, 1) else None)
    except _QuotingError:
        return False
    opens = f"{file.path}, line {doubtful}, opens a quotation that"
    if doubtful and width > 1:
        raise JaxoffError(
            f"{opens} holds what look like rows. It could be one cell or several rows: save the "
            "data as JSON Lines."
        )
    if doubtful and ".tsv" in file.path.name.lower():
        warnings.warn(
            f"{opens} ends on a later line. All between is read as one text.",
            JaxoffWarning,
            stacklevel=1,
        )
    return True
