"""Whether what a model writes is a call of a tool."""

import re
from collections.abc import Collection
from functools import cached_property

from jaxoff.data.chats import THOUGHT_END
from jaxoff.data.templates import ANSWER, PROBED_TOOL, QUESTION, calling
from jaxoff.data.tokenizing import Encoder, shared_length

# Some templates write no calls, and only tell the model how to. Its calls then mostly have these.
_USUAL_TAG = re.compile(r"<[^<>]*(tool|function)_call[^<>]*>")
_AS_JSON = '"name":"'


class CallSyntax:
    """It is found by rendering a made-up call. White space never counts."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder

    def is_call(self, text: str, tools: Collection[str]) -> bool:
        """`text` has its special tokens, and `tools` are the names that its chat knows."""
        reply = _without_spaces(text.rpartition(THOUGHT_END)[2])
        if _USUAL_TAG.search(reply) or (self._is_unmistakable and self._opening in reply):
            return True
        openings = [self._opening, _AS_JSON] if self._opening else [_AS_JSON]
        return any(each + _without_spaces(name) in reply for each in openings for name in tools)

    @cached_property
    def _opening(self) -> str:
        """What the template writes before a tool's name, and not before a plain answer."""
        template = self._encoder.template
        before_name, name, _ = template.try_out(QUESTION, calling("VALUE")).partition(PROBED_TOOL)
        if not name:
            return ""
        call = self._encoder.plain(before_name)
        plain = self._encoder.plain(template.try_out(QUESTION, ANSWER))
        own = self._encoder.tokenizer.decode(call[shared_length(call, plain) :])
        return _without_spaces(own.rpartition(THOUGHT_END)[2])

    @cached_property
    def _is_unmistakable(self) -> bool:
        """A tag such as <tool_call> is, but any answer in JSON might begin as Llama's calls do."""
        return re.search("call|function", self._opening, re.IGNORECASE) is not None


def _without_spaces(text: str) -> str:
    return "".join(text.split())
