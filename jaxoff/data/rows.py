"""How a row is recognized as a text, a pair, a chat or token ids, by the names of its columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import (
    Cell,
    Row,
    chat_from,
    holds_messages,
    is_given,
    message_list,
    parse_cell,
    role_of,
)
from jaxoff.data.inputs import as_array
from jaxoff.data.omissions import Omission
from jaxoff.data.records import Message, Pair, Record, Text, Tokens, shorten, token_ids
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
UNNAMED_COLUMN = "0"  # pandas calls the one column of a list of texts so
# TRL joins a prompt and one of these without a space.
_CONTINUATIONS = ("completion", "completions", "chosen")
# These number the rows, and say nothing to a model.
_ROW_NUMBERS = ("", "id", "idx", "index", "unnamed: 0", "__index_level_0__")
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


def entries_from(item: Any, where: str, columns: Columns = ()) -> Iterator[Record | Omission]:
    """The item's record unless it is blank, and what of it is not read.

    `where` names the item in messages.
    """
    if isinstance(item, Mapping):
        row = Row({normal_name(key): value for key, value in item.items()})
        filled = [name for name in row.unread if name in columns or not columns]
        is_blank = set(filled) <= set(_ROW_NUMBERS)
        if columns:
            record = _from_chosen(row, columns, where)
        else:
            record = _from_row(row, where)
            unread = [name for name in row.unread if name not in _ROW_NUMBERS]
            if record and unread:
                names = ", ".join(map(repr, unread))
                yield Omission(f"Not read: {names}. --column (column=) chooses what is.", where)
    elif columns:
        raise JaxoffError(
            f"column is {','.join(columns)!r}, but {where} is a {type(item).__name__}, with no "
            "columns."
        )
    else:
        record = _from_value(item, where)
        is_blank = not (_is_list(item) and any(map(is_given, item)))
    if record:
        yield record
    elif not is_blank:
        yield Omission("The row is skipped, since its text or its answer is empty.", where)


def _from_value(item: Any, where: str) -> Record | None:
    if item is None or isinstance(item, str):
        return Text(item) if item and item.strip() else None
    if (
        isinstance(item, list | tuple | np.ndarray)
        and _is_list(item)
        and len(item)
        and isinstance(item[0], Mapping)
    ):
        return chat_from(item, Row({}), where)
    if (
        isinstance(item, list | tuple)
        and len(item) == 2
        and all(isinstance(part, str) for part in item)
    ):
        return _pair(item[0], item[1], where)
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
    first = next(
        (name for name in chosen or (*LEADING_COLUMNS, UNNAMED_COLUMN) if name in names), None
    )
    if first is None or not _is_column(first, content[names[first]]):
        return [content]
    known = (*chosen, *LEADING_COLUMNS, *_OTHER_COLUMNS)
    count = len(content[names[first]])
    columns = {}
    for name, key in names.items():
        if not _is_list(content[key]):
            columns[key] = [content[key]] * count
        elif name in known or len(content[key]) == count:
            columns[key] = content[key]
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


def _from_chosen(row: Row, columns: Columns, where: str) -> Record | None:
    if lacking := [name for name in columns if name not in row]:
        raise JaxoffError(f"{where} has no column {lacking[0]!r}. Its columns are {list(row)[:8]}.")
    if len(columns) == 2:
        return _exchange(row, *columns, where)
    (name,) = columns
    value = row.take(name)
    if name == "input_ids":
        return _tokens(row, where)
    if holds_messages(value):
        return chat_from(value, row, where)
    return _from_value(value if _is_list(value) else _string(row, name, where), where)


def _from_row(row: Row, where: str) -> Record | None:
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
        row.take("text")
        return _pair(_string(row, "source", where), _string(row, "target", where), where)
    if "text" in filled:
        return _from_value(_string(row, "text", where), where)
    if name := next((name for name in _LISTS if name in filled), None):
        return _conversation(row, name, where)
    # OpenAI's.
    if "preferred_output" in filled and isinstance(
        request := parse_cell(row.take("input"), where), Mapping
    ):
        inner = Row({**request, "chosen": row.take("preferred_output")})
        return _exchange(inner, "messages", "chosen", where)
    if row.keys() - set(_ROW_NUMBERS) == {UNNAMED_COLUMN}:
        return _from_chosen(row, (UNNAMED_COLUMN,), where)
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


def _first_of(names: Columns, row: Row, filled: set[str]) -> str | None:
    return min(
        (name for name in names if name in row), key=lambda name: name not in filled, default=None
    )


def _is_made_of(text: str, parts: list[str]) -> bool:
    """Some data sets keep a pair, and the text that it makes."""
    return all(part.strip() in text for part in parts) and 4 * sum(map(len, parts)) >= len(text)


def _conversation(row: Row, name: str, where: str) -> Record | None:
    """LLaMA-Factory keeps a preferred last answer beside it."""
    messages = message_list(row.take(name), where)
    chosen = row.get("chosen")
    if isinstance(chosen, Cell) and chosen.startswith("{"):
        chosen = parse_cell(chosen, where)
    if holds_messages(chosen) and len(last := message_list(chosen, where)) == 1:
        row.take("chosen")
        if last != messages[-1:]:
            messages = messages + last
    return chat_from(messages, row, where)


def _exchange(row: Row, prompt: str | None, answer: str | None, where: str) -> Record | None:
    """Either may be missing, and each may be text or messages."""
    names = [name for name in (prompt, answer) if name]
    if not any(holds_messages(row.get(name)) for name in names):
        texts = [_string(row, name, where) for name in names]
        if len(texts) == 1:
            return _from_value(texts[0], where)
        return _pair(texts[0], texts[1], where, spaced=answer not in _CONTINUATIONS)
    asked = _turns_under(row, prompt, "user", where)
    answered = _turns_under(row, answer, "assistant", where)
    if not _repeats(answered, asked):
        awaits_answer = answer is None
        prompt_turns = 0 if awaits_answer else len(asked)
        messages = asked + answered
        return chat_from(
            messages, row, where, awaits_answer=awaits_answer, prompt_turns=prompt_turns
        )
    if prompt and _text_of(asked[-1]) not in map(_text_of, answered):
        row.unread.append(prompt)
    return chat_from(answered, row, where)


def _turns_under(row: Row, name: str | None, role: str, where: str) -> list[Message]:
    if name is None:
        return []
    if holds_messages(row.get(name)):
        return message_list(row.take(name), where)
    return [_turn(role, _string(row, name, where))]


def _repeats(answered: list[Message], asked: list[Message]) -> bool:
    """Some data sets have the whole chat, with its prompt, in the column of the answer."""
    if len(answered) < 2 or not asked:
        return False
    starts_anew = role_of(answered[0]) in ("system", "user") and role_of(asked[-1]) == "user"
    return starts_anew or answered[: len(asked)] == asked


def _text_of(message: Message) -> str:
    return str(message.get("content", message.get("value"))).strip()


def _instruction(row: Row, prompt: str, answer: str, where: str) -> Record | None:
    """Alpaca's columns, with LLaMA-Factory's `system` and `history`."""
    request = "\n".join(
        filter(None, (_string(row, name, where) for name in (prompt, "input", "context")))
    )
    history = parse_cell(row.take("history"), where) if is_given(row.get("history")) else []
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
    return chat_from(turns, row, where, plain=_pair("\n".join(before), reply, where))


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": content}


def _pair(source: str, target: str, where: str, spaced: bool = True) -> Pair | None:
    if not target.strip():
        return None
    return Pair(shorten(source), shorten(target), spaced, where)


def _tokens(row: Row, where: str) -> Tokens:
    names = ("input_ids", "attention_mask", "labels", *_LOSS_MASKS)
    given = {name: row.take(name) for name in names if is_given(row.get(name))}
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
    for name, mask in masks.items():
        if mask.dtype.kind not in "biuf" or np.isnan(mask).any():
            raise JaxoffError(
                f"The {name} of {where} has other values than numbers; expected 0 or 1."
            )
    # A classification data set's single label is no target.
    labels = (
        as_array(given["labels"], f"the labels of {where}").ravel()
        if _is_list(given.get("labels"))
        else None
    )
    if labels is None and "labels" in given:
        row.unread.append("labels")
    if labels is None and (counted := [masks[name] != 0 for name in _LOSS_MASKS if name in masks]):
        labels = np.where(np.all(counted, axis=0), ids.astype(np.int64), IGNORED)
    return Tokens(ids, masks.get("attention_mask"), labels, where)


def _string(row: Row, column: str, where: str) -> str:
    value: Any = row.take(column)
    if column == "completions" and _is_list(value):  # TRL's steps of one answer
        value = "\n".join(map(str, value))
    if isinstance(value, str):
        return str(value)
    if is_given(value):
        raise JaxoffError(f"{where} has a {type(value).__name__} under {column!r}; expected text.")
    return ""
