"""Chats as OpenAI, TRL and ShareGPT store them, put into the one form that transformers' templates
take.
"""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.records import MOST_CHARACTERS, Chat, Message, Pair, shorten

THOUGHT_START = "<think>"
THOUGHT_END = "</think>"
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# By their names in lower case, the roles as most templates spell them.
_ROLES = {
    **{role: role for role in USUAL_ROLES},
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "function": "tool",
    "observation": "tool",
    "function_response": "tool",
}
_MEDIA = ("image", "video", "audio")


class Cell(str):
    """The text of a table's cell, which may spell a list."""


class Row(dict[str, Any]):
    """A row's values by the lower-case names of its columns. It notes which of them are read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.unread = [name for name, value in values.items() if is_given(value)]

    def take(self, name: str) -> Any:
        if name in self.unread:
            self.unread.remove(name)
        return self.get(name)


def role_of(message: Message) -> str:
    """The usual name of its role. One that jaxoff does not know stays as it is."""
    role = str(message.get("role", message.get("from")))
    return _ROLES.get(role.strip().lower(), role)


def thought_in(content: str) -> str:
    """The reasoning with which an answer's text begins, if it has any."""
    thought, end, _ = content.partition(THOUGHT_END)
    if not end:
        return ""
    return thought.replace(THOUGHT_START, "").strip()


def chat_from(
    messages: Any,
    row: Row,
    where: str,
    *,
    awaits_answer: bool = False,
    plain: Pair | None = None,
    prompt_turns: int = 0,
) -> Chat | None:
    """`row` holds what goes with the messages. None if there is no message."""
    turns = list[Message]()
    size = 0
    for message in message_list(messages, where):
        turns.append(_message(message, where))
        if (size := size + len(str(turns[-1]["content"]))) > MOST_CHARACTERS:
            break
    for kind in (
        kind for kind in _MEDIA if is_given(row.get(kind)) or is_given(row.get(f"{kind}s"))
    ):
        if any(f"<{kind}>" in str(turn["content"]) for turn in turns):
            raise JaxoffError(
                f"{where} has a place for its {kind}, and jaxoff's models read only text."
            )
    if not turns:
        return None
    system = row.get("system")
    if isinstance(system, str) and system:
        if role_of(turns[0]) != "system":
            turns.insert(0, {"role": "system", "content": shorten(system)})
            prompt_turns += bool(prompt_turns)
        if turns[0]["content"] == shorten(system):
            row.take("system")
    return Chat(turns, _template_options(row, where), awaits_answer, plain, where, prompt_turns)


def message_list(value: Any, where: str) -> list[Message]:
    messages = [value] if is_message(value := parse_cell(value, where)) else value
    if not isinstance(messages, list) or not all(map(is_message, messages)):
        raise JaxoffError(
            f"The messages of {where} are not a list of objects with 'role' and 'content', or "
            "'from' and 'value'."
        )
    return messages


def is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    says = any(key in value for key in ("content", "tool_calls", "function_call"))
    return (isinstance(value.get("role"), str) and says) or (
        isinstance(value.get("from"), str) and "value" in value
    )


def holds_messages(value: Any) -> bool:
    """Of a column that may hold either text or a chat, also as a table's cell."""
    if isinstance(value, Cell) and re.match(r"\[\s*\{", value):
        with suppress(JaxoffError):
            return holds_messages(parse_cell(value, ""))
        # Damaged, and refused where it is parsed.
        return bool(re.search(r"""['"](role|from)['"]:""", value))
    return is_message(value) or (
        isinstance(value, list | tuple | np.ndarray) and any(map(is_message, value[:1]))
    )


def is_given(value: Any) -> bool:
    """In a table, what is absent is an empty cell or NaN."""
    return not (
        value is None
        or (isinstance(value, str) and not value.strip())
        or (isinstance(value, float) and np.isnan(value))
    )


def parse_cell(value: Any, where: str) -> Any:
    """As lists and dicts.

    In a CSV file they are JSON inside a cell, or as pandas writes them, Python's literals.
    """
    if not isinstance(value, str):
        return _as_plain(value)
    with suppress(ValueError):
        return json.loads(value)
    try:
        return ast.literal_eval(value.strip())  # it reads values, and runs nothing
    except (ValueError, SyntaxError, TypeError, MemoryError) as error:
        hint = (
            " If a NumPy array was printed into the cell, save the table as JSON Lines or "
            "Parquet instead."
        )
        message = f"{where} has the text {value[:40]!r} where a list was expected."
        raise JaxoffError(message + hint * isinstance(value, Cell)) from error


def _as_plain(value: Any) -> Any:
    """A data frame holds lists as arrays."""
    if isinstance(value, Mapping):
        return {key: _as_plain(item) for key, item in value.items()}
    is_list = isinstance(value, list | tuple) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "OU"
    )
    return list(map(_as_plain, value)) if is_list else value


def _message(given: Mapping[str, Any], where: str) -> dict[str, Any]:
    # Tables give every message the keys of all the others, and a template takes a key that is there
    # for a value.
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        role = message.pop("from")
        content = message.pop("value", "")
        if role == "function_call":
            thought, end, call = (
                content.rpartition(THOUGHT_END) if isinstance(content, str) else ("", "", content)
            )
            message |= {
                "role": "assistant",
                "content": thought + end,
                "tool_calls": parse_cell(call, where),
            }
        else:
            message |= {"role": role_of(given), "content": content}
    if calls := message.pop("function_call", None) or message.get("tool_calls"):
        calls = parse_cell(calls, where)
        message["tool_calls"] = [
            _as_function(call, where) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return message | {"content": _content(message.get("content", ""), role_of(message), where)}


def _content(content: Any, role: str, where: str) -> Any:
    if isinstance(content, str):
        return shorten(content)
    if not (
        isinstance(content, list)
        and all(isinstance(part, Mapping) and "type" in part for part in content)
    ):
        if role == "tool":  # its result may be any value, which templates write as JSON
            return content
        raise JaxoffError(
            f"{where} has a {type(content).__name__} as a message's content; expected text."
        )
    if others := [part["type"] for part in content if not isinstance(part.get("text"), str)]:
        raise JaxoffError(
            f"{where} has a part of the type {others[0]!r}, and jaxoff's models read only text."
        )
    return shorten("\n".join(part["text"] for part in content))


def _as_function(entry: Any, where: str) -> dict[str, Any]:
    if not isinstance(entry, dict) or not isinstance(entry.get("function", {}), dict):
        raise JaxoffError(
            f"{where} has {str(entry)[:40]!r} as a tool or a call of one; expected an object."
        )
    return entry if "function" in entry else {"type": "function", "function": entry}


def _may_be_structured(value: Any) -> bool:
    """Other data sets keep plain text under the same names."""
    return value.lstrip().startswith(("[", "{")) if isinstance(value, str) else is_given(value)


def _template_options(row: Row, where: str) -> dict[str, Any]:
    names = ("chat_template_kwargs", "tools", "functions", "documents")
    given = {
        name: parse_cell(row[name], where) for name in names if _may_be_structured(row.get(name))
    }
    options = given.pop("chat_template_kwargs", {})
    if not isinstance(options, dict) or not all(
        isinstance(value, list) for value in given.values()
    ):
        raise JaxoffError(
            f"{where} needs an object under 'chat_template_kwargs', and lists under {names[1:]}."
        )
    given = {
        name: value
        for name, value in given.items()
        if all(isinstance(item, dict) for item in value)
    }
    tools = given.get("tools") or given.get("functions")
    for name, value in given.items():
        if name != "functions" or value is tools:
            row.take(name)
    if options:
        row.take("chat_template_kwargs")
    # Those are as the template takes them.
    if tools and not ("messages" in row and "tools" in given):
        tools = [_as_function(tool, where) for tool in tools]
    # A table gives each row the variables of all the others, as nulls.
    return {key: value for key, value in options.items() if value is not None} | {
        key: value
        for key, value in (("tools", tools), ("documents", given.get("documents")))
        if value
    }
