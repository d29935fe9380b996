"""The kinds of example that data can hold, and how a row is recognized as one of them."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError


@dataclass(frozen=True)
class Text:
    text: str
    continues: bool = False  # the next part of the previous record's document


@dataclass(frozen=True)
class Pair:
    source: str
    target: str


@dataclass(frozen=True)
class Chat:
    messages: list[Mapping[str, Any]]


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [length]
    mask: np.ndarray | None = None
    labels: np.ndarray | None = None


Record = Text | Pair | Chat | Tokens
COLUMNS = ("input_ids", "attention_mask", "labels", "messages", "source", "target", "text")


def record_from(item: Any, where: str) -> Record | None:
    """None for a blank item. `where` names the item in errors."""
    if item is None or isinstance(item, str):
        return Text(item) if item and item.strip() else None
    if isinstance(item, Mapping):
        return _from_row({str(key).strip().lower(): value for key, value in item.items()}, where)
    if isinstance(item, list | tuple) and item and isinstance(item[0], Mapping):
        return _chat(item, where)
    if isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(part, str) for part in item):
        return _from_row({"source": item[0], "target": item[1]}, where)
    ids = token_ids(item, where)
    if ids.ndim == 2 and len(ids) == 1:  # as a tokenizer returns one text
        ids = ids[0]
    if ids.ndim != 1:
        raise JaxoffError(f"{where} has shape {ids.shape}; expected text, or one row of token ids.")
    return Tokens(ids) if len(ids) else None


def token_ids(value: Any, where: str) -> np.ndarray:
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise JaxoffError(f"{where} is not an array of token ids: {error}") from error
    if ids.size and ids.dtype.kind not in "iu":
        raise JaxoffError(f"{where} holds {ids.dtype} values; expected text or integer token ids.")
    return ids


def _from_row(row: Mapping[str, Any], where: str) -> Record | None:
    if row.get("input_ids") is not None:
        columns = {name: _parse_cell(row[name], where) for name in COLUMNS[:3] if row.get(name) is not None}
        return _tokens(columns, where)
    if row.get("messages") is not None:
        return _chat(_parse_cell(row["messages"], where), where)
    if "source" in row and "target" in row:
        source, target = _string(row, "source", where), _string(row, "target", where)
        return Pair(source, target) if target.strip() else None
    if "text" in row:
        return record_from(_string(row, "text", where), where)
    raise JaxoffError(
        f"{where} has the columns {list(row)[:8]}; expected 'text', 'messages', 'input_ids', or 'source' and 'target'."
    )


def _tokens(row: Mapping[str, Any], where: str) -> Tokens:
    ids = token_ids(row["input_ids"], where).ravel()
    mask = np.ravel(row["attention_mask"]) if "attention_mask" in row else None
    if mask is not None and mask.shape != ids.shape:
        raise JaxoffError(f"{where} has {ids.size} input_ids, and a mask of {mask.size}.")
    # A classification data set's single label is no target.
    return Tokens(ids, mask, token_ids(row["labels"], where).ravel() if np.ndim(row.get("labels", 0)) else None)


def _string(row: Mapping[str, Any], column: str, where: str) -> str:
    if not isinstance(row[column], str | None):
        raise JaxoffError(f"{where} has a {type(row[column]).__name__} under {column!r}; expected text.")
    return row[column] or ""


def _parse_cell(value: Any, where: str) -> Any:
    """In a CSV file, a list is JSON inside a cell."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise JaxoffError(f"{where} has the text {value[:40]!r} where a list was expected.") from error


def _chat(messages: Any, where: str) -> Chat | None:
    def is_message(message: Any) -> bool:
        return isinstance(message, Mapping) and "role" in message and "content" in message

    if not isinstance(messages, list | tuple | np.ndarray) or not all(map(is_message, messages)):
        raise JaxoffError(f"The messages of {where} are not a list of objects with 'role' and 'content'.")
    return Chat(list(messages)) if len(messages) else None
