"""Which parts of a chat its template leaves out.

A template may trim or quote a text, and a short one may stand elsewhere too, so looking for the
text itself would mislead. Each part gets a numbered marker, and the chat is rendered with those.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import THOUGHT_END, role_of, thought_in
from jaxoff.data.records import Chat, Message
from jaxoff.data.templates import ChatTemplate

TOOLS = "the list of tools"
DOCUMENTS = "the documents"
CALL = "a tool call"
_MARKER = re.compile(r"q7z(\d+)z7q", re.IGNORECASE)
# These say how a turn is used, and hold nothing for the model to read.
_BOOKKEEPING = ("role", "weight", "id", "tool_call_id")
_TOOL_BOOKKEEPING = (*_BOOKKEEPING, "name")


def dropped_parts(
    template: ChatTemplate, chat: Chat, render: Callable[[Chat], str] | None = None
) -> list[str]:
    """Name each kind of part that is missing. `render` gives all the text made of a chat."""
    marking = _Marking(template)
    marked = marking.mark_chat(chat)
    try:
        text = (render or template.render)(marked)
    except JaxoffError:  # The template checks a value that a marker has changed.
        return list(dict.fromkeys(marking.ignored))
    found = set(map(int, _MARKER.findall(text)))
    missing = [part for number, part in enumerate(marking.parts) if number not in found]
    return list(dict.fromkeys(missing + marking.ignored))


def text_of_turn(role: str) -> str:
    """The name of that part."""
    return f"the text of a turn with the role {role!r}"


class _Marking:
    """
    Attributes:
        parts: by the number of its marker, what each marked part is called.
        ignored: the parts that can take no marker, and that the template never names.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.parts = list[str]()
        self.ignored = list[str]()

    def mark_chat(self, chat: Chat) -> Chat:
        options = dict(chat.options)
        for name, value in chat.options.items():
            if name == "tools":
                options[name] = [self._mark_function(tool, TOOLS) for tool in value]
            elif name == "documents":
                options[name] = list(map(self._mark_document, value))
            elif not self._template.takes_option(name):
                self.ignored.append(f"{name!r} of chat_template_kwargs")
        return replace(chat, messages=list(map(self._mark_message, chat.messages)), options=options)

    def _new_marker(self, part: str) -> str:
        self.parts.append(part)
        return f"q7z{len(self.parts) - 1}z7q"

    def _mark_message(self, message: Message) -> Message:
        role = role_of(message)
        exempt = _TOOL_BOOKKEEPING if role == "tool" else _BOOKKEEPING
        marked = dict(message)
        for key, value in message.items():
            if key in exempt or (isinstance(value, str | list | dict | None) and not value):
                continue
            field = f"the field {key!r} of a turn with the role {role!r}"
            if key == "content":
                marked[key] = self._mark_content(value, role)
            elif key == "tool_calls":
                marked[key] = [self._mark_function(call, CALL) for call in value]
            elif isinstance(value, str):
                marked[key] = value + self._new_marker(field)
            elif not self._template.mentions(str(key)):
                self.ignored.append(field)
        return marked

    def _mark_content(self, content: Any, role: str) -> Any:
        part = text_of_turn(role)
        if not isinstance(content, str):
            return self._new_marker(part)
        if thought_in(content):
            marker = self._new_marker(f"an answer's thoughts, before {THOUGHT_END}")
            content = content.replace(THOUGHT_END, marker + THOUGHT_END, 1)
        if not content.rpartition(THOUGHT_END)[2].strip():
            return content
        return content + self._new_marker(part)

    def _mark_function(self, entry: Any, part: str) -> Any:
        """`entry` is a tool or a call of one, with or without OpenAI's outer object."""
        if not isinstance(entry, dict):
            return entry
        if "function" in entry:
            return entry | {"function": self._mark_function(entry["function"], part)}
        if not isinstance(entry.get("name"), str):
            return entry
        return entry | {"name": entry["name"] + self._new_marker(part)}

    def _mark_document(self, document: Any) -> Any:
        """Its longest field is its text."""
        if not isinstance(document, dict) or not document:
            return document
        key = max(document, key=lambda key: len(str(document[key])))
        return document | {key: f"{document[key]}{self._new_marker(DOCUMENTS)}"}
