"""The prompt that transformers builds for a chat that reaches Ollama."""

from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from jaxoff.data.chats import THOUGHT_END, THOUGHT_START
from jaxoff.data.template_dates import with_date
from jaxoff.formats.ollama.layout import Chat, Turn

# Templates have no one name for these settings.
THINKING_OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "off": {"enable_thinking": False, "thinking": False},
    "low": {"reasoning_effort": "low"},
    "high": {"reasoning_effort": "high"},
}


@dataclass(frozen=True)
class Jinja:
    """`added_start` is the token that Ollama itself puts before every prompt, or is empty."""

    tokenizer: Any
    added_start: str = ""

    @property
    def source(self) -> str:
        templates = self.tokenizer.chat_template
        if isinstance(templates, dict):
            return templates.get("default", "")
        return templates

    def whole_prompt(self, chat: Chat, today: date) -> str | None:
        """None if the template refuses the chat."""
        messages = [_message_of(turn) for turn in chat.turns]
        if chat.system is not None:
            messages.insert(0, {"role": "system", "content": chat.system})
        goes_on = messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=not goes_on,
                continue_final_message=goes_on,
                chat_template=with_date(self.source, today),
                **THINKING_OPTIONS[chat.thinking],
            )
        except Exception:  # noqa: BLE001 A template is a program, and may raise anything.
            return None

    def prompt(self, chat: Chat, today: date) -> str | None:
        """The part of it that Ollama's template must write."""
        whole = self.whole_prompt(chat, today)
        *earlier, last = chat.turns
        if whole is None and last.thought_form == "inline":
            # transformers cannot go on with an answer whose thought the template has rewritten.
            apart = replace(last, thought_form="field")
            whole = self.whole_prompt(replace(chat, turns=(*earlier, apart)), today)
        return whole and whole.removeprefix(self.added_start)


def _message_of(turn: Turn) -> dict[str, str]:
    message = {"role": turn.role, "content": turn.content}
    if turn.thought_form == "field":
        message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), turn.thought)
    if turn.thought_form == "inline":
        message["content"] = f"{THOUGHT_START}{turn.thought}{THOUGHT_END}{turn.content}"
    return message
