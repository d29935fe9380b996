"""The tools and the template's variables that go with a chat which a model is to answer."""

import reprlib
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.dropped import CALL, DOCUMENTS, TOOLS, dropped_parts, text_of_turn
from jaxoff.data.files import READ_ERRORS
from jaxoff.data.json_rows import json_values
from jaxoff.data.limits import Limits
from jaxoff.data.records import Chat
from jaxoff.data.templates import ChatTemplate
from jaxoff.data.text_files import TextFile

TemplateOptions = Mapping[str, Any]  # The template's variables by name, with "tools" among them.
# Anthropic and MCP name a tool's parameters so, and most templates would leave those out.
_FOREIGN_PARAMETERS = ("input_schema", "inputSchema")


def template_options(tools: Any, variables: Any) -> TemplateOptions:
    """Check a caller's `tools` and `chat_template_kwargs`, and join them."""
    if variables is None:
        variables = {}
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        raise JaxoffError(
            f"chat_template_kwargs is {reprlib.repr(variables)}; expected the template's "
            'variables by name, such as {"enable_thinking": false}.'
        )
    options = dict(variables)
    if tools is None:
        tools = options.pop("tools", None)
    elif "tools" in options:
        raise JaxoffError("The tools are given twice, once in chat_template_kwargs. Keep one.")
    if not isinstance(tools, list | tuple | None):
        raise JaxoffError(
            f"tools is {reprlib.repr(tools)}; expected a list of JSON schemas or of functions."
        )
    if not isinstance(options.get("documents", []), list):
        raise JaxoffError("The documents of chat_template_kwargs must be a list of objects.")
    if tools:
        options["tools"] = [_schema_of(tool, f"Tool {at}") for at, tool in enumerate(tools, 1)]
    return options


def read_tools(path: Path) -> list[Any]:
    """The file holds a list of tools, a tool on each line, or a request with "tools"."""
    try:
        values = [value for _, value in json_values(TextFile(path, Limits()))]
    except READ_ERRORS as error:
        raise JaxoffError(f"The tools in {path} cannot be read: {error}.") from error
    tools = []
    for value in values:
        listed = value.get("tools", value) if isinstance(value, dict) else value
        tools += listed if isinstance(listed, list) else [listed]
    if not tools:
        raise JaxoffError(f"{path} holds no tools; expected a JSON list of their schemas.")
    return [_schema_of(tool, f"Tool {at} of {path}") for at, tool in enumerate(tools, 1)]


def name_of(tool: Any) -> str | None:
    """`tool` is a schema or a call, with or without OpenAI's outer object."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    return name if isinstance(name, str) and name else None


def check_options_are_read(template: ChatTemplate, chat: Chat) -> None:
    """Raise if the template would pass over any of the chat's options without a word."""
    for name in chat.options:
        if name not in ("tools", "documents") and not template.takes_option(name):
            raise JaxoffError(
                f"chat_template_kwargs has {name!r}, which is no variable that the model's chat "
                "template reads. Check its spelling, or leave it out."
            )
    dropped = dropped_parts(template, chat)
    check_offers_are_written(dropped, chat)
    for part in (CALL, text_of_turn("tool")):
        if part in dropped:
            warnings.warn(f"The chat template leaves out {part}.", JaxoffWarning, stacklevel=1)


def check_offers_are_written(dropped: list[str], chat: Chat) -> None:
    """`dropped` names the parts of the chat that its template leaves out."""
    for part, name in ((TOOLS, "tools"), (DOCUMENTS, "documents")):
        if part in dropped:
            raise JaxoffError(
                f"{chat.where} has {name}, and the model's chat template leaves them out, so the "
                "model would never see them. Use a model whose template takes them, or describe "
                "them in a message."
            )


def _schema_of(tool: Any, where: str) -> dict[str, Any]:
    if callable(tool):
        return _schema_of_function(tool, where)
    if name_of(tool) is None:
        raise JaxoffError(
            f"{where} is {reprlib.repr(tool)}, which has no name; expected the like of "
            '{"type": "function", "function": {"name": ..., "parameters": ...}}.'
        )
    for key in _FOREIGN_PARAMETERS:
        if key in tool.get("function", tool):
            raise JaxoffError(f"{where} has {key!r}. Chat templates expect it as 'parameters'.")
    return tool


def _schema_of_function(function: Any, where: str) -> dict[str, Any]:
    from transformers.utils import (
        DocstringParsingException,
        TypeHintParsingException,
        get_json_schema,
    )

    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise JaxoffError(
            f"{where} needs type hints, and a docstring in Google's style: {error}"
        ) from error
