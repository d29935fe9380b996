"""Data files, read as a stream of records. Only `.json`, which is one value, has to fit in memory."""

import codecs
import csv
import gzip
import io
import json
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.records import COLUMNS, Record, Text, record_from

_READ_SIZE = 2**16
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)

Rows = Iterator[tuple[str, Any]]  # where in the file, and what is there


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_data_name(path: Path) -> bool:
    return suffix_of(path) in (*_TEXT_SUFFIXES, *_ROW_READERS, ".npy")


def read_file(path: Path) -> Iterator[Record] | np.ndarray:
    """The records, or the array of a `.npy` file."""
    suffix = suffix_of(path)
    if not path.is_file():
        raise JaxoffError(f"The data file {path} {'is not a regular file' if path.exists() else 'does not exist'}.")
    if suffix and not is_data_name(path):
        known = ", ".join((*_TEXT_SUFFIXES, *_ROW_READERS, ".npy"))
        raise JaxoffError(f"{path} has the suffix {suffix!r}; expected one of {known}, perhaps with .gz.")
    return _array(path) if suffix == ".npy" else _records(path, suffix)


def _records(path: Path, suffix: str) -> Iterator[Record]:
    try:
        if suffix in _ROW_READERS:
            rows = (record_from(row, f"{path}, {where},") for where, row in _ROW_READERS[suffix](path))
            yield from filter(None, rows)
        else:
            yield from _running_text(path)
    except (OSError, EOFError, zlib.error, UnicodeError, csv.Error, RecursionError) as error:
        raise JaxoffError(f"{path} cannot be read: {error}.") from error


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return io.BufferedReader(gzip.GzipFile(path)) if zipped else path.open("rb")


def _open_text(path: Path) -> IO[str]:
    return io.TextIOWrapper(_open(path), encoding=_encoding(path))


def _encoding(path: Path) -> str:
    with _open(path) as file:
        chunk = file.read(_READ_SIZE)
        for mark, encoding in _BYTE_ORDER_MARKS:
            if chunk.startswith(mark):
                return encoding
        for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
            if chunk[offset::2].count(0) > len(chunk) / 4 and chunk[1 - offset :: 2].count(0) < len(chunk) / 20:
                return encoding
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        size = decoded_size = characters = 0
        while chunk:
            if b"\0" in chunk:
                raise JaxoffError(f"{path} has NUL bytes, so it is not a text file, or it is damaged.")
            text = decoder.decode(chunk)
            size, characters = size + len(chunk), characters + len(text)
            decoded_size += len(text.encode())
            chunk = file.read(_READ_SIZE)
    if decoded_size == size:
        return "utf-8"
    if decoded_size - characters > size - decoded_size:  # more good multi-byte characters than bad bytes
        raise JaxoffError(f"{path} is mostly UTF-8, but has bytes that are not. It is damaged or cut off.")
    warnings.warn(f"{path} is not UTF-8, and is read as Latin-1 (Windows-1252).", JaxoffWarning, stacklevel=2)
    return "cp1252"


def _running_text(path: Path) -> Iterator[Text]:
    """One document without its blank lines, in parts that end with a line where there is one."""
    with _open_text(path) as file:
        lines: list[str] = []
        size, continues = 0, False
        while line := file.readline(_READ_SIZE):
            if line.strip():
                lines.append(line)
                size += len(line)
            if size >= _READ_SIZE:
                yield Text("".join(lines), continues)
                lines, size, continues = [], 0, True
        if lines:
            yield Text("".join(lines).removesuffix("\n"), continues)


def _json_lines(path: Path) -> Rows:
    with _open_text(path) as file:
        for number, line in enumerate(file, start=1):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except ValueError as error:
                    raise JaxoffError(f"{path}, line {number}, is not valid JSON: {error}.") from error


def _json(path: Path) -> Rows:
    with _open_text(path) as file:
        try:
            content = json.load(file)
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":
                raise JaxoffError(f"{path} is not valid JSON: {error}.") from error
            yield from _json_lines(path)  # as `datasets` writes them, under the name .json
            return
    for number, row in enumerate(as_rows(content), start=1):
        yield f"item {number}", row


def as_rows(content: Any) -> list[Any]:
    """A list stands as it is, a table of columns becomes its rows, and anything else is one row."""
    if isinstance(content, list):
        return content
    if not hasattr(content, "items"):
        return [content]
    columns = {key: value for key, value in content.items() if str(key).lower() in COLUMNS}

    def is_column(key: str, value: Any) -> bool:
        if isinstance(value, str) or not hasattr(value, "__len__") or hasattr(value, "items") or not len(value):
            return False
        if key.lower() == "messages":
            return isinstance(value[0], list | np.ndarray)
        return key.lower() == "labels" or isinstance(value[0], str) or np.ndim(value[0]) > 0

    if not set(columns) - {"labels"} or not all(is_column(key, value) for key, value in columns.items()):
        return [content]
    if len(set(map(len, columns.values()))) > 1:
        raise JaxoffError(f"The data's columns {list(columns)} differ in length.")
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]


def _table(path: Path, delimiter: str) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), 2**28))  # one cell may be a whole document
    with _open_text(path) as file:
        # Spreadsheets save with other separators under the same name. The header tells which.
        delimiter = max(f"{delimiter},;\t", key=next((line for line in file if line.strip()), "").count)
        file.seek(0)
        quoting: Any = csv.QUOTE_MINIMAL
        if delimiter == "\t":  # many such files quote nothing, and a cell may start with a quotation mark
            try:
                deque(csv.reader(file, delimiter=delimiter, strict=True), maxlen=0)
            except csv.Error:
                quoting = csv.QUOTE_NONE
            file.seek(0)
        reader = csv.reader(file, delimiter=delimiter, quoting=quoting, strict=True)
        rows = (row for row in reader if any(cell.strip() for cell in row))
        try:
            header = next(rows, [])
            for row in rows:
                if len(row) != len(header):
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                yield f"line {reader.line_num}", dict(zip(header, row, strict=True))
        except csv.Error as error:
            raise JaxoffError(f"{path}, line {reader.line_num}, is not a row of the table: {error}.") from error


def _parquet(path: Path) -> Rows:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise JaxoffError(f"Reading {path} needs pyarrow. Install jaxoff's `data` extra.") from error
    try:
        with _open(path) as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(batch_size=256)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"row {number}", row
    except pyarrow.ArrowException as error:
        raise JaxoffError(f"{path} is not a whole Parquet file: {error}") from error


def _array(path: Path) -> np.ndarray:
    try:
        with _open(path) as file:
            if file.read(6) != b"\x93NUMPY":
                raise ValueError("it does not start like one")
            file.seek(0)
            if path.suffix.lower() == ".gz":
                return np.load(io.BytesIO(file.read()), allow_pickle=False)
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise JaxoffError(f"{path} is not a whole .npy file of numbers: {error}.") from error


_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_ROW_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json,
    ".csv": lambda path: _table(path, ","),
    ".tsv": lambda path: _table(path, "\t"),
    ".parquet": _parquet,
}
