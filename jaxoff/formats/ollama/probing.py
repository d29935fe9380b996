"""Learning a template's layout, from its prompts for short chats whose texts are marks."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from datetime import date

from jaxoff.data.chats import THOUGHT_END, THOUGHT_START
from jaxoff.data.template_dates import date_formats
from jaxoff.formats.ollama.jinja import THINKING_OPTIONS, Jinja
from jaxoff.formats.ollama.layout import (
    QUESTION,
    WHITESPACE,
    Chat,
    Day,
    Entry,
    Layout,
    Piece,
    Place,
    Slot,
    Turn,
    places_of,
)

# No template has this day written into it.
_TODAY = date(2071, 11, 27)
_ISO_DATE = "%Y-%m-%d"
# So many turns put every pair of roles in every position, after a first question.
_MOST_TURNS = 6
# How much is left of a line break and a space beside a mark tells what the template strips.
_STRIPPED_BY_REMAINDER = {0: WHITESPACE, 1: "\n", 2: ""}


def learn_layout(jinja: Jinja) -> Layout:
    """Each place keeps its entry from the plainest chat that has it, so the layout
    needs a check.
    """
    entries: dict[Place, Entry] = {}
    for chat in _marked_chats(jinja):
        places = list(places_of(chat))
        new_places = [place for place in places if place not in entries]
        if not new_places or any(entries.get(place, ()) is None for place in places):
            continue
        found = dict(zip(places, _entries_of(jinja, chat), strict=False))
        learnt = found | entries
        if found and Layout(learnt).render(chat, _TODAY) == jinja.prompt(chat, _TODAY):
            entries = learnt
        else:
            entries[new_places[0]] = None
    return Layout(entries, thinks=_thinks(jinja))


def _thinks(jinja: Jinja) -> bool:
    prompt = jinja.prompt(QUESTION, _TODAY) or ""
    without_thought = jinja.prompt(replace(QUESTION, thinking="off"), _TODAY)
    has_switch = THOUGHT_END in jinja.source and without_thought != prompt
    return has_switch or prompt.rstrip().endswith(THOUGHT_START)


def _marked_chats(jinja: Jinja) -> Iterator[Chat]:
    """All short chats that Ollama can pass on, the plainest first."""
    thought_forms = ["absent", "field"]
    if THOUGHT_END in jinja.source:
        thought_forms.append("inline")
    thinkings = [
        thinking
        for thinking, options in THINKING_OPTIONS.items()
        if not options or any(name in jinja.source for name in options)
    ]
    systems = (None, _mark("system", 0), "")
    for roles, thought_form, system, thinking in itertools.product(
        _role_orders(), thought_forms, systems, thinkings
    ):
        turns = [_marked_turn(role, index, thought_form) for index, role in enumerate(roles)]
        yield Chat(tuple(turns), system, thinking)


def _role_orders() -> list[tuple[str, ...]]:
    """Ollama joins neighbouring messages of one role, so no role follows itself."""
    orders = [
        roles
        for length in range(1, _MOST_TURNS + 1)
        for roles in itertools.product(("user", "assistant", "system"), repeat=length)
        if roles[0] != "system" and all(a != b for a, b in itertools.pairwise(roles))
    ]
    return sorted(orders, key=lambda roles: ("system" in roles, roles[0] != "user"))


def _mark(name: str, index: int) -> str:
    return f"Qz{name}{index}zQ"


def _marked_turn(role: str, index: int, thought_form: str) -> Turn:
    if role != "assistant" or thought_form == "absent":
        return Turn(role, _mark("content", index))
    return Turn(role, _mark("content", index), _mark("thought", index), thought_form)


def _entries_of(jinja: Jinja, chat: Chat) -> list[tuple[Piece, ...]]:
    """The prompt, cut after each turn's content. It is empty if the turns are not all there."""
    prompt = jinja.prompt(chat, _TODAY)
    if prompt is None:
        return []
    # A format that gives only a number or two would be found in other text too.
    formats = sorted(date_formats(jinja.source))
    days = [Day(each) for each in formats if len(_TODAY.strftime(each)) >= 4]
    days += [Day(_ISO_DATE), Day(_ISO_DATE, days_ago=1)]
    entries = []
    rest = prompt
    for index in range(len(chat.turns) + 1):
        text, content, rest = rest.partition(_mark("content", index))
        if not content and index < len(chat.turns):
            return []
        pieces: dict[str, Piece] = {day.text(_TODAY): day for day in days}
        for name, number in (("system", 0), ("thought", index), ("content", index)):
            if _mark(name, number) in text + content:
                pieces[_mark(name, number)] = _slot_of(jinja, chat, prompt, name, number)
        longest_first = sorted(pieces, key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, longest_first))})", text + content)
        entries.append(tuple(pieces.get(part, part) for part in parts if part))
    return entries


def _slot_of(jinja: Jinja, chat: Chat, prompt: str, name: str, index: int) -> Slot:
    mark = _mark(name, index)
    stripped = []
    for padded in (f"\n {mark}", f"{mark} \n"):
        longer = jinja.prompt(_with_text(chat, name, index, padded), _TODAY) or ""
        remainder = (len(longer) - len(prompt)) // prompt.count(mark)
        stripped.append(_STRIPPED_BY_REMAINDER.get(remainder, ""))
    return Slot(name, *stripped)


def _with_text(chat: Chat, name: str, index: int, text: str) -> Chat:
    if name == "system":
        return replace(chat, system=text)
    turns = list(chat.turns)
    turns[index] = replace(turns[index], **{name: text})
    return replace(chat, turns=tuple(turns))
