"""Whatever was passed as `data`, as one stream of records."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.files import is_data_name, read_file
from jaxoff.data.limits import Limits
from jaxoff.data.omissions import Omission
from jaxoff.data.records import Record, Tokens, token_ids
from jaxoff.data.rows import Columns, as_rows, entries_from, normal_name

_HUB_DATA_SET = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<config>[\w.-]*)(:(?P<split>\w+))?)?")


@dataclass(frozen=True)
class Data:
    """As the caller gave it."""

    content: Any
    column: str | None = None
    host_memory: str | int | None = None

    @property
    def limits(self) -> Limits:
        return Limits(self.host_memory)

    @property
    def columns(self) -> Columns:
        if self.column is None:
            return ()
        names = (
            tuple(map(normal_name, self.column.split(","))) if isinstance(self.column, str) else ()
        )
        if len(names) not in (1, 2) or not all(names):
            raise JaxoffError(
                f"column is {self.column!r}; expected a name, or two such as 'question,answer'."
            )
        return names


def read_records(
    given: Data, seq_len: int, stream_limit: int | None
) -> Iterator[Record | Omission]:
    """The records, and between them what is left out of their rows.

    Args:
        seq_len: the length into which a flat array of token ids is cut.
        stream_limit: how many items to take from a source that may be endless.
    """
    data = given.content
    columns = given.columns
    if isinstance(data, str) and (hub := _as_hub_data_set(data)):
        data = _stream_from_hub(hub["name"], hub["config"] or None, hub["split"] or "train")
    elif isinstance(data, str | os.PathLike):
        yield from _file_records(data, given, seq_len)
        return
    if isinstance(data, Mapping):
        data = as_rows(data, columns)
    # A data frame iterates over its column names.
    elif hasattr(data, "to_dict") and hasattr(data, "columns"):
        data = data.to_dict("records")
    if _is_token_array(data) and not columns:
        yield from _array_records(token_ids(data, "The data"), seq_len, "The data")
        return
    if not isinstance(data, Iterable) or isinstance(data, bytes):
        raise JaxoffError(
            f"data is a {type(data).__name__}; expected a file, strings, rows or token ids."
        )
    # One such name among texts may be a text itself.
    if isinstance(data, list | tuple) and all(map(_is_an_existing_file, data)):
        data = list(map(Path, data))
    items: Iterable[Any] = data
    if not isinstance(data, Sized):
        items = islice(items, stream_limit)
    for number, item in enumerate(items, start=1):
        where = f"Item {number} of the data"
        if isinstance(item, os.PathLike) or (isinstance(item, str) and _names_a_file(item)):
            yield from _file_records(item, given, seq_len)
        elif _is_token_array(item) and np.ndim(item) == 2:
            yield from _array_records(token_ids(item, where), seq_len, where)
        else:
            # A data loader yields batches. Two strings in a plain list of lists are a pair.
            texts = isinstance(item, list) and all(isinstance(part, str) for part in item)
            is_batch = isinstance(item, Mapping) or (
                texts and (len(item) != 2 or not isinstance(data, list | tuple))
            )
            rows = as_rows(item, columns) if is_batch else [item]
            for row in rows:
                yield from entries_from(row, where, columns)


def _is_token_array(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and isinstance(data[0], Integral)
    is_typed_array = hasattr(data, "__array__") and hasattr(data, "dtype")
    return is_typed_array and getattr(data.dtype, "kind", "") not in ("U", "O", "T")


def _names_a_file(text: str) -> bool:
    """Among strings, one word with a data suffix is a file even if it is missing: it is never meant
    as text.
    """
    if len(text) > 1000 or "://" in text or not text.isprintable() or not is_data_name(Path(text)):
        return False
    return " " not in text or os.path.isfile(text)  # noqa: PTH113 - Path.is_file raises on long names


def _is_an_existing_file(item: Any) -> bool:
    if not isinstance(item, str | os.PathLike):
        return False
    # pathlib raises for a long text, and for one that starts with a tilde.
    return os.path.isfile(os.path.expanduser(item))  # noqa: PTH111, PTH113


def _file_records(
    name: str | os.PathLike[str], given: Data, seq_len: int
) -> Iterator[Record | Omission]:
    path = Path(name).expanduser()
    if not os.path.exists(path) and not is_data_name(path):  # noqa: PTH110
        raise JaxoffError(
            f"There is no data file {str(name)[:80]!r}. To pass text itself, put it in a list."
        )
    content = read_file(path, given.columns, given.limits)
    if isinstance(content, np.ndarray):
        return _array_records(token_ids(content, str(path)), seq_len, str(path))
    return content


def _array_records(ids: np.ndarray, seq_len: int, where: str) -> Iterator[Record]:
    if ids.ndim not in (1, 2):
        raise JaxoffError(
            f"{where} has shape {ids.shape}; expected token ids as [samples, length] or [length]."
        )
    rows = (
        ids
        if ids.ndim == 2
        else (ids[start : start + seq_len] for start in range(0, len(ids), seq_len))
    )
    return (Tokens(row, where=where) for row in rows)


def _as_hub_data_set(name: str) -> re.Match[str] | None:
    match = _HUB_DATA_SET.fullmatch(name)
    is_local = match is None or is_data_name(Path(name)) or Path(name.split("/")[0]).exists()
    return None if is_local else match


def _stream_from_hub(name: str, config: str | None, split: str) -> Iterator[Any]:
    try:
        import datasets
    except ImportError as error:
        raise JaxoffError(
            f"{name!r} is not a file. As a Hub data set it needs jaxoff's `data` extra."
        ) from error
    try:
        yield from datasets.load_dataset(name, config, split=split, streaming=True)
    except (OSError, ValueError, RuntimeError) as error:
        raise JaxoffError(
            f"{name!r} is not a file, and could not be read as a Hub data set "
            f"(owner/name[:config[:split]]): {error}"
        ) from error
