"""How a row is recognized as a text, a pair, a chat or token ids, by the names of its columns."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import Cell, chat_from, holds_messages, is_given, message_list, parse_cell
from jaxoff.data.inputs import as_array
from jaxoff.data.records import Pair, Record, Text, Tokens, shorten, token_ids
from jaxoff.models.tasks import IGNORED

_LISTS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "completions", "chosen", "response", "output")
_LOSS_MASKS = ("completion_mask", "assistant_masks")
_OPTIONS = ("system", "tools", "functions", "documents", "chat_template_kwargs")
# A table has at least one of these.
LEADING_COLUMNS = (
    "input_ids",
    *_LISTS,
    "text",
    "source",
    "prompt",
    "chosen",
    "preferred_output",
    "instruction",
)
_OTHER_COLUMNS = (
    *(
        "attention_mask",
        "labels",
        *_LOSS_MASKS,
        "target",
        *_ANSWERS,
        "question",
        "input",
        "context",
        "history",
    ),
    *_OPTIONS,
)
Columns = tuple[str, ...]  # those that the user chose, if any


def normal_name(column: Any) -> str:
    return str(column).strip().lower()


def record_from(item: Any, where: str, columns: Columns = ()) -> Record | None:
    """None for a blank item. `where` names the item in errors."""
    if isinstance(item, Mapping):
        row = {normal_name(key): value for key, value in item.items()}
        return _from_chosen(row, columns, where) if columns else _from_row(row, where)
    if columns:
        raise JaxoffError(
            f"column is {','.join(columns)!r}, but {where} is a {type(item).__name__}, with no "
            "columns."
        )
    if item is None or isinstance(item, str):
        return Text(item) if item and item.strip() else None
    if (
        isinstance(item, list | tuple | np.ndarray)
        and _is_list(item)
        and len(item)
        and isinstance(item[0], Mapping)
    ):
        return chat_from(item, {}, where)
    if (
        isinstance(item, list | tuple)
        and len(item) == 2
        and all(isinstance(part, str) for part in item)
    ):
        return _pair(*item)
    ids = token_ids(item, where)
    if ids.ndim == 2 and len(ids) == 1:  # as a tokenizer returns one text
        ids = ids[0]
    if ids.ndim != 1:
        raise JaxoffError(f"{where} has shape {ids.shape}; expected text, or one row of token ids.")
    return Tokens(ids, where=where) if len(ids) else None


def as_rows(content: Any, chosen: Columns = ()) -> list[Any]:
    """A list stands as it is, a table of columns becomes its rows, and anything else is one row."""
    if isinstance(content, list):
        return content
    if not hasattr(content, "items"):
        return [content]
    names = {normal_name(key): key for key in content}
    first = next((name for name in chosen or LEADING_COLUMNS if name in names), None)
    if first is None or not _is_column(first, content[names[first]]):
        return [content]
    known = (names[name] for name in (*chosen, *LEADING_COLUMNS, *_OTHER_COLUMNS) if name in names)
    columns = {key: content[key] for key in known if _is_list(content[key])}
    if len(set(map(len, columns.values()))) > 1:
        raise JaxoffError(f"The data's columns {list(columns)} differ in length.")
    return [
        dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)
    ]


def _is_list(value: Any) -> bool:
    return (
        not isinstance(value, str | Mapping)
        and hasattr(value, "__len__")
        and getattr(value, "ndim", 1) > 0
    )


def _is_column(name: str, value: Any) -> bool:
    """One row's list holds numbers or messages, and a column holds texts or such lists."""
    first = next((item for item in value if is_given(item)), None) if _is_list(value) else None
    return _is_list(first) or (isinstance(first, str) and name not in _LISTS)


def _from_chosen(row: Mapping[str, Any], columns: Columns, where: str) -> Record | None:
    if lacking := [name for name in columns if name not in row]:
        raise JaxoffError(f"{where} has no column {lacking[0]!r}. Its columns are {list(row)[:8]}.")
    if len(columns) == 2:
        return _exchange(row, *columns, where)
    (name,) = columns
    value = row[columns[0]]
    if name == "input_ids":
        return _tokens(row, where)
    if holds_messages(value):
        return chat_from(value, row, where)
    return record_from(value if _is_list(value) else _string(row, name, where), where)


def _from_row(row: Mapping[str, Any], where: str) -> Record | None:
    """A table of mixed rows has every column in each, so only those with a value count."""
    filled = {name for name, value in row.items() if is_given(value)}
    if "input_ids" in filled:
        return _tokens(row, where)
    if "messages" in filled:
        return _conversation(row, "messages", where)
    if "source" in row and "target" in filled:
        if "text" in filled and not _is_made_of(
            str(row["text"]), [str(row[name]) for name in ("source", "target")]
        ):
            raise JaxoffError(
                f"{where} has 'text', and also 'source' and 'target'. Say which to read: --column "
                "text, or --column source,target (column=)."
            )
        return _pair(_string(row, "source", where), _string(row, "target", where))
    if "text" in filled:
        return record_from(_string(row, "text", where), where)
    if name := next((name for name in _LISTS if name in filled), None):
        return _conversation(row, name, where)
    # OpenAI's.
    if "preferred_output" in filled and isinstance(
        request := parse_cell(row.get("input"), where), Mapping
    ):
        return _exchange(
            {**request, "chosen": row["preferred_output"]}, "messages", "chosen", where
        )
    prompt = _first_of(("instruction", "prompt", *["question"] * ("chosen" in row)), row, filled)
    answer = _first_of(_ANSWERS, row, filled)
    if prompt and answer:
        is_text = not any(holds_messages(row[name]) for name in (prompt, answer))
        if is_text and (
            prompt == "instruction" or filled & {"input", "context", "system", "history"}
        ):
            return _instruction(row, prompt, answer, where)
        return _exchange(row, prompt, answer, where) if answer in filled else None
    # One of the two may stand alone, unless another column could be the other.
    others = {name for name in filled if isinstance(row[name], str)} - {
        prompt,
        answer,
        "rejected",
        "id",
        "",
        *_OPTIONS,
    }
    if (prompt == "prompt" or answer == "chosen") and not others:
        return _exchange(row, prompt, answer, where)
    if row.keys() & {"text", *_LISTS} or {"source", "target"} <= row.keys():
        return None
    raise JaxoffError(
        f"{where} has the columns {list(row)[:8]}; expected 'text', 'messages', 'conversations', "
        "'input_ids', 'prompt' and 'completion', 'instruction' and 'output', or 'source' and "
        "'target'. Name others with --column (column=)."
    )


def _first_of(names: Columns, row: Mapping[str, Any], filled: set[str]) -> str | None:
    return min(
        (name for name in names if name in row), key=lambda name: name not in filled, default=None
    )


def _is_made_of(text: str, parts: list[str]) -> bool:
    """Some data sets keep a pair, and the text that it makes."""
    return all(part.strip() in text for part in parts) and 4 * sum(map(len, parts)) >= len(text)


def _conversation(row: Mapping[str, Any], name: str, where: str) -> Record | None:
    """LLaMA-Factory keeps a preferred last answer beside it."""
    messages = message_list(row[name], where)
    chosen = row.get("chosen")
    if isinstance(chosen, Cell) and chosen.startswith("{"):
        chosen = parse_cell(chosen, where)
    last = message_list(chosen, where) if holds_messages(chosen) else []
    return chat_from(
        messages + (last if len(last) == 1 and last != messages[-1:] else []), row, where
    )


def _exchange(
    row: Mapping[str, Any], prompt: str | None, answer: str | None, where: str
) -> Record | None:
    """Either may be missing, and each may be text or messages."""
    roles = {name: role for name, role in ((prompt, "user"), (answer, "assistant")) if name}
    if not any(holds_messages(row.get(name)) for name in roles):
        texts = [_string(row, name, where) for name in roles]
        return _pair(*texts) if len(texts) == 2 else record_from(texts[0], where)
    turns = [
        message_list(row[name], where)
        if holds_messages(row.get(name))
        else [_turn(role, _string(row, name, where))]
        for name, role in roles.items()
    ]
    first = turns[-1][0]
    repeats_prompt = len(turns[-1]) > 1 and first.get("role", first.get("from")) in (
        "system",
        "user",
        "human",
    )
    messages = turns[-1] if repeats_prompt else [message for part in turns for message in part]
    return chat_from(messages, row, where, awaits_answer=answer is None)


def _instruction(row: Mapping[str, Any], prompt: str, answer: str, where: str) -> Record | None:
    """Alpaca's columns, with LLaMA-Factory's `system` and `history`."""
    request = "\n".join(
        filter(None, (_string(row, name, where) for name in (prompt, "input", "context")))
    )
    history = parse_cell(row["history"], where) if is_given(row.get("history")) else []
    if not isinstance(history, list) or not all(
        isinstance(turn, list) and len(turn) == 2 for turn in history
    ):
        raise JaxoffError(
            f"The history of {where} is not a list of pairs, each a request and its answer."
        )
    if not (reply := _string(row, answer, where)).strip():
        return None
    pairs = [*history, (request, reply)]
    turns = [
        _turn(role, text)
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    before = filter(
        None, (_string(row, "system", where), *(str(turn["content"]) for turn in turns[:-1]))
    )
    return chat_from(turns, row, where, plain=_pair("\n".join(before), reply))


def _turn(role: str, content: Any) -> Mapping[str, Any]:
    return {"role": role, "content": content}


def _pair(source: str, target: str) -> Pair | None:
    return Pair(shorten(source), shorten(target)) if target.strip() else None


def _tokens(row: Mapping[str, Any], where: str) -> Tokens:
    names = ("input_ids", "attention_mask", "labels", *_LOSS_MASKS)
    given = {name: row[name] for name in names if is_given(row.get(name))}
    given = {
        name: parse_cell(value, where) if isinstance(value, str) else value
        for name, value in given.items()
    }
    ids = token_ids(given["input_ids"], where).ravel()
    masks = {
        name: as_array(given[name], f"the {name} of {where}").ravel()
        for name in ("attention_mask", *_LOSS_MASKS)
        if name in given
    }
    if wrong := [name for name, mask in masks.items() if mask.shape != ids.shape]:
        raise JaxoffError(
            f"{where} has {ids.size} input_ids, and a {wrong[0]} of {masks[wrong[0]].size}."
        )
    # A classification data set's single label is no target.
    labels = (
        as_array(given["labels"], f"the labels of {where}").ravel()
        if _is_list(given.get("labels"))
        else None
    )
    if labels is None and (counted := [masks[name] != 0 for name in _LOSS_MASKS if name in masks]):
        labels = np.where(np.all(counted, axis=0), ids.astype(np.int64), IGNORED)
    return Tokens(ids, masks.get("attention_mask"), labels, where)


def _string(row: Mapping[str, Any], column: str, where: str) -> str:
    value: Any = row.get(column)
    if column == "completions" and _is_list(value):  # TRL's steps of one answer
        value = "\n".join(map(str, value))
    if isinstance(value, str):
        return str(value)
    if is_given(value):
        raise JaxoffError(f"{where} has a {type(value).__name__} under {column!r}; expected text.")
    return ""
