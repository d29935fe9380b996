"""A model's chat template for Ollama, and what could not be carried over."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from functools import lru_cache
from typing import Any

from jaxoff.data.template_dates import with_date
from jaxoff.formats.ollama.checking import first_difference, special_texts
from jaxoff.formats.ollama.go_template import UnknownToGoError, go_template
from jaxoff.formats.ollama.jinja import Jinja
from jaxoff.formats.ollama.layout import QUESTION, Layout
from jaxoff.formats.ollama.probing import learn_layout

# From this release on, Ollama runs the Jinja template in the GGUF file, unless the Modelfile has a
# template that can do as much.
JINJA_RELEASE = "0.30"


@dataclass(frozen=True)
class ChatTemplate:
    """What a Modelfile says of prompts, and what its users must know.

    Attributes:
        command: the Modelfile's command that chooses how prompts are built.
        obstacle: why Ollama gets the prompts wrong, as a clause.
        differences: sentences on chats whose prompt is not the one that transformers builds.
        limits: sentences on what else Ollama does, which gives no wrong prompt for a chat.
    """

    command: str
    obstacle: str | None = None
    differences: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()

    @property
    def remarks(self) -> list[str]:
        return [*self.differences, *self.limits]


@lru_cache(maxsize=1)
def carried_template(tokenizer: Any, added_start: str) -> ChatTemplate:
    """`added_start` is the token that Ollama itself puts before every prompt, or is empty."""
    if not tokenizer.chat_template:
        return ChatTemplate("TEMPLATE {{ .Prompt }}")
    jinja = Jinja(tokenizer, added_start)
    if "strftime_now(" in with_date(jinja.source, date.today()):
        return _not_carried("it works out a format for the date")
    layout = learn_layout(jinja)
    difference = first_difference(jinja, layout)
    if difference:
        # Templates do the oddest things for these, and few chats have them.
        layout = _refusing_later_system_messages(layout)
        difference = first_difference(jinja, layout)
    if difference:
        return _not_carried(f"its prompt for {difference} follows no fixed layout")
    try:
        go = go_template(layout)
    except UnknownToGoError as reason:
        return _not_carried(str(reason))
    carried = ChatTemplate(f'TEMPLATE """{go}"""', differences=_differences(jinja, layout))
    if "tools" in jinja.source:
        return replace(carried, limits=(f"Calling tools needs Ollama {JINJA_RELEASE} or newer.",))
    return carried


def matching_renderer(tokenizer: Any, renderers: Mapping[str, str]) -> ChatTemplate:
    """For a family whose prompts Ollama builds by its own code, whatever the Modelfile says.

    Left to itself, Ollama would choose among the renderers by the name that the user gives it.
    """
    if not tokenizer.chat_template:
        remark = "Ollama wraps this family's prompts as chats, unless a request says `raw`."
        return ChatTemplate("", limits=(remark,))
    prompt = Jinja(tokenizer, tokenizer.bos_token or "").prompt(QUESTION, date.today())
    matching = [name for name, rendered in renderers.items() if rendered == prompt]
    if not matching:
        obstacle = (
            "this family's prompts are built by Ollama's own code, which gives others than the "
            "model's chat template. llama.cpp runs the template"
        )
        return ChatTemplate("", obstacle)
    difference = (
        "Ollama builds this family's prompts by its own code, and has the model think unless a "
        "request sets `think` to false. The chat template's default is not to."
    )
    return ChatTemplate(f"RENDERER {matching[0]}", differences=(difference,))


def _not_carried(reason: str) -> ChatTemplate:
    return ChatTemplate(
        f"REQUIRES {JINJA_RELEASE}.0",
        f"a Modelfile cannot hold the chat template, since {reason}. Only Ollama "
        f"{JINJA_RELEASE} or newer runs it, from the GGUF file",
    )


def _refusing_later_system_messages(layout: Layout) -> Layout:
    entries = {
        place: entry for place, entry in layout.entries.items() if place.previous != "system"
    }
    refused = {place: None for place in entries if place.role == "system"}
    return replace(layout, entries=entries | refused)


def _differences(jinja: Jinja, layout: Layout) -> tuple[str, ...]:
    differences = []
    if texts := special_texts(jinja, layout):
        differences.append(
            f"The chat template acts on {', '.join(map(_as_code, texts))} in a message, and the "
            f"Modelfile's passes that on as text. Without its TEMPLATE, Ollama {JINJA_RELEASE} or "
            "newer runs the model's own."
        )
    prompt = jinja.whole_prompt(QUESTION, date.today()) or ""
    if not prompt.startswith(jinja.added_start):
        differences.append(
            f"The tokenizer puts {_as_code(jinja.added_start)} before a text, and the chat "
            "template puts none before a chat. GGUF has one setting for both, so llama.cpp and "
            "Ollama put it before chats too."
        )
    return tuple(differences)


def _as_code(text: str) -> str:
    """A model's text stays text in a card, in a terminal and in a comment of the Modelfile."""
    escaped = text.encode("unicode_escape").decode().replace("`", r"\x60")
    return f"`{escaped}`"
