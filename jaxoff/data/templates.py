"""A model's chat template, given each message in the form that it understands."""

import inspect
import json
import re
from contextlib import suppress
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import role_of
from jaxoff.data.records import Chat, Message
from jaxoff.data.template_dates import with_date

# For templates that write today's, or a job would not find its journal after midnight.
_SOME_DAY = date(2025, 6, 2)
# A row may set the template's variables. It may not set the call's own arguments, such as another
# template, except for these.
_ARGUMENTS_OF_ROWS = {"tools", "documents"}
QUESTION: Message = {"role": "user", "content": "QUESTIONMARKER"}
ANSWER: Message = {"role": "assistant", "content": "ANSWERMARKER"}
PROBED_TOOL = "probe"


def calling(*values: str) -> Message:
    """An assistant's turn with a call for each value, which is that call's only argument."""
    calls = [
        {
            "type": "function",
            "id": f"call{index:05}",  # Mistral's templates want nine characters
            "function": {"name": PROBED_TOOL, "arguments": {"key": value}},
        }
        for index, value in enumerate(values)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)

    def render(self, chat: Chat, opens_answer: bool = False) -> str:
        """With `opens_answer` it ends with the start of an assistant's turn, as a chat that awaits
        one does.
        """
        if not self._tokenizer.chat_template:
            raise JaxoffError(
                f"{chat.where} is a chat, and this model has no chat template. Pass plain text."
            )
        has_calls = any(message.get("tool_calls") for message in chat.messages)
        return self._render(chat, has_calls and self._takes_arguments_as_text, opens_answer)

    def try_out(self, *messages: Message) -> str:
        """Render a made-up chat. The text is empty if the template does not take such a one."""
        try:
            return self.render(Chat(list(messages)))
        except JaxoffError:
            return ""

    def mentions(self, name: str) -> bool:
        return re.search(rf"\b{re.escape(name)}\b", self._source) is not None

    def takes_option(self, name: str) -> bool:
        return name not in self._reserved and name in self._variables

    def _render(self, chat: Chat, arguments_as_text: bool, opens_answer: bool = False) -> str:
        options = {key: value for key, value in chat.options.items() if key not in self._reserved}
        if not chat.awaits_answer and isinstance(self._tokenizer.chat_template, str):
            options["chat_template"] = self._undated_source
        options["add_generation_prompt"] = chat.awaits_answer or opens_answer
        messages = [self._adapted(message, arguments_as_text) for message in chat.messages]
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise JaxoffError(
                f"{chat.where} has messages that the model's chat template refuses: {error}"
            ) from error

    def _adapted(self, message: Message, arguments_as_text: bool) -> Message:
        adapted = {**message, "role": self._spelling_of_role(message)}
        if message.get("tool_calls"):
            calls = message["tool_calls"]
            adapted["tool_calls"] = [_with_arguments(each, arguments_as_text) for each in calls]
        return adapted

    def _spelling_of_role(self, message: Message) -> Any:
        """The usual name of the role, unless the template tests only for the message's own."""
        usual = role_of(message)
        if usual in self._quoted_words:
            return usual
        if message.get("role") in self._quoted_words:
            return message["role"]
        if usual == "developer":  # It is OpenAI's newer name for the system's turn.
            return "system"
        return usual

    @cached_property
    def _quoted_words(self) -> set[str]:
        return set(re.findall(r"""["'](\w+)(?=\\?["'])""", self._source))

    @cached_property
    def _variables(self) -> set[str]:
        """The names in its code. A word of its text or an attribute of a message is none."""
        import jinja2

        sources = self._tokenizer.chat_template or ""
        names = set[str]()
        for source in sources.values() if isinstance(sources, dict) else [sources]:
            # A template that is not valid is refused when it is rendered.
            with suppress(jinja2.TemplateSyntaxError):
                for (_, _, before), (_, kind, text) in pairwise(jinja2.Environment().lex(source)):
                    if kind == "name" and before != ".":
                        names.add(text)
        return names

    @cached_property
    def _reserved(self) -> set[str]:
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return arguments.keys() - _ARGUMENTS_OF_ROWS

    @cached_property
    def _undated_source(self) -> str:
        return with_date(self._source, _SOME_DAY)

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """OpenAI stores a call's arguments as a string of JSON. Most templates take an object, and
        would quote that again. A few fail on an object, or write it as Python prints a dict.
        """
        try:
            text = self._render(Chat([QUESTION, calling("VALUEMARKER")]), arguments_as_text=False)
        except JaxoffError as error:
            return isinstance(error.__cause__, TypeError)
        return "'key': 'VALUEMARKER'" in text


def _with_arguments(call: Any, as_text: bool) -> Any:
    """A call of another shape, or with arguments that are not JSON, stays as it is."""
    with suppress(ValueError, TypeError, KeyError):
        arguments = call["function"]["arguments"]
        if not as_text:
            arguments = json.loads(arguments)
        elif not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}
    return call
