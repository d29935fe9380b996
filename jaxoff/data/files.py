"""Data files, read as a stream of records."""

import io
import mimetypes
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_is_not_pointer
from jaxoff.data.json_rows import read_json_rows, starts_with_row
from jaxoff.data.limits import Limits
from jaxoff.data.omissions import Omission
from jaxoff.data.records import Record, Text
from jaxoff.data.rows import Columns, entries_from
from jaxoff.data.tables import read_table
from jaxoff.data.text_files import TextFile, open_bytes

_TEXT_SUFFIXES = (".txt", ".text", ".md", ".raw")
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SUFFIXES = (*_TEXT_SUFFIXES, *_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".npy")
_MARKUP = ("text/html", "text/xml", "text/rtf")
_READ_SIZE = 2**16
_BATCH_BYTES = 2**22
READ_ERRORS = (OSError, EOFError, zlib.error, RecursionError)


def suffix_of(path: Path) -> str:
    """The last one that jaxoff knows, as in `train.jsonl.gz` or `train.csv.1`, or none."""
    known = [suffix for suffix in Path(path.name.lower()).suffixes if suffix in _SUFFIXES]
    return "".join(known[-1:])


def is_data_name(path: Path) -> bool:
    return Path(path.name.lower().removesuffix(".gz")).suffix in _SUFFIXES


def read_file(
    path: Path, columns: Columns, limits: Limits
) -> Iterator[Record | Omission] | np.ndarray:
    """The records, or the array of a `.npy` file.

    A file of no known kind, such as `tides.utf8`, is running text unless it starts with a row.
    """
    suffix = suffix_of(path)
    if not path.is_file():
        raise JaxoffError(
            f"The data file {path} "
            f"{'is not a regular file' if path.exists() else 'does not exist'}."
        )
    _check_is_no_other_kind(path)
    text = TextFile(path, limits)
    try:
        with open_bytes(path) as file:
            check_is_not_pointer(path, file.read(64))
        if not suffix and starts_with_row(text):
            suffix = ".jsonl"
    except READ_ERRORS as error:
        raise JaxoffError(f"{path} cannot be read: {error}.") from error
    if columns and suffix in (*_TEXT_SUFFIXES, ".npy", ""):
        raise JaxoffError(f"column is {','.join(columns)!r}, but {path} has no columns.")
    if suffix == ".npy":
        return _array(path, limits)
    return _records(text, suffix, columns)


def _check_is_no_other_kind(path: Path) -> None:
    """A document or an archive would be taken for text, with its markup."""
    # A table of its own is Python's alone, and so the same on every machine.
    kind, packing = mimetypes.MimeTypes().guess_type(path.name.lower().removesuffix(".gz"))
    is_text = kind is None or (kind.startswith("text/") and kind not in _MARKUP)
    if not is_data_name(path) and (packing or not is_text):
        raise JaxoffError(
            f"{path} has the suffix {path.suffix!r}; expected plain text, or one of "
            f"{', '.join(_SUFFIXES)}, perhaps with .gz."
        )


def _records(file: TextFile, suffix: str, columns: Columns) -> Iterator[Record | Omission]:
    try:
        if suffix in _JSON_SUFFIXES:
            rows = read_json_rows(file, columns, by_line=suffix != ".json")
        elif suffix in _TABLE_SUFFIXES:
            rows = read_table(file, columns)
        elif suffix == ".parquet":
            rows = _parquet(file.path, file.limits)
        else:
            yield from _running_text(file)
            return
        for where, row in rows:
            yield from entries_from(row, f"{file.path}, {where},", columns)
    except READ_ERRORS as error:
        raise JaxoffError(f"{file.path} cannot be read: {error}.") from error


def _running_text(file: TextFile) -> Iterator[Text]:
    """One document without its blank lines, in parts that end with a line where there is one."""
    lines: list[str] = []
    size = 0
    continues = False
    for line in file.parts(_READ_SIZE):
        if line.strip():
            lines.append(line)
            size += len(line)
        if size >= _READ_SIZE:
            yield Text("".join(lines), continues, ends_row=False)
            lines = []
            size = 0
            continues = True
    if lines:
        yield Text("".join(lines).removesuffix("\n"), continues, ends_row=False)


def _parquet(path: Path, limits: Limits) -> Iterator[tuple[str, Any]]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise JaxoffError(
            f"Reading {path} needs pyarrow. Install jaxoff's `data` extra."
        ) from error
    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=_BATCH_BYTES, pre_buffer=False)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            row_bytes = max(
                (group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0
            )
            limits.check_row(row_bytes, f"A row of {path}")
            batches = table.iter_batches(batch_size=min(_BATCH_BYTES // (row_bytes + 1) + 1, 256))
            for number, row in enumerate(
                (row for batch in batches for row in batch.to_pylist()), start=1
            ):
                yield (
                    f"row {number}",
                    {name: _without_fillers(value) for name, value in row.items()},
                )
    except pyarrow.ArrowException as error:
        raise JaxoffError(f"{path} is not a whole Parquet file: {error}") from error


def _without_fillers(value: Any) -> Any:
    """Parquet gives each object of a column the keys of all the others, with nulls."""
    if isinstance(value, dict):
        return {
            key: _without_fillers(item)
            for key, item in value.items()
            if item is not None or key == "content"
        }
    return (
        list(map(_without_fillers, value))
        if isinstance(value, list) and value and isinstance(value[0], dict)
        else value
    )


def _array(path: Path, limits: Limits) -> np.ndarray:
    try:
        with open_bytes(path) as file:
            if file.read(6) != b"\x93NUMPY":
                raise ValueError("it does not start like one")
            if path.suffix.lower() == ".gz":
                limits.check_document(
                    file.seek(0, io.SEEK_END), str(path), "Unpack it with gunzip."
                )
                file.seek(0)
                return np.load(io.BytesIO(file.read()), allow_pickle=False)
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, *READ_ERRORS) as error:
        raise JaxoffError(f"{path} is not a whole .npy file of numbers: {error}.") from error
