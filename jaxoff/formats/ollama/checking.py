"""Checking a layout against its template, on other chats than those it was learnt from."""

import random
import re
from collections.abc import Iterator
from datetime import date

from jaxoff.data.chats import THOUGHT_END, THOUGHT_START
from jaxoff.formats.ollama.jinja import Jinja
from jaxoff.formats.ollama.layout import Chat, Layout, Turn

_CHATS = 200
_MOST_EXCHANGES = 6
_DAYS = (date(2028, 3, 1), date(2031, 1, 1), date(2033, 7, 19))
_TEXTS = (
    "Hello.",
    "  It has spaces around it. ",
    "\n\nFirst line\n\n\tsecond line\r\nthird line\n",
    "\u3000Übung, упражнение, 练习 🙂\xa0",
    "He said \"a < b\" & wrote 'C:\\{{x}}' for 100%",
)
# The strings that a template looks for in a text, or changes there.
_SOUGHT = re.compile(
    r"""(["'])([^"'\\\n]{2,40})\1\s+(?:not\s+)?in\s"""
    r"""|(?:replace|split|startswith|endswith)\(\s*(["'])([^"'\\\n]{2,40})\3"""
)


def first_difference(jinja: Jinja, layout: Layout) -> str | None:
    """Describes a chat whose prompt the layout gets wrong, if one is found."""
    question = Turn("user", _TEXTS[0])
    answer = Turn("assistant", _TEXTS[0])
    for turns in ((question,), (question, answer, question, answer, question)):
        if layout.render(Chat(turns), _DAYS[0]) is None:
            return "a plain chat of questions and answers"
    for index, chat in enumerate(_random_chats(layout)):
        if _differs(jinja, layout, chat, _DAYS[index % len(_DAYS)]):
            roles = ["system"] * (chat.system is not None) + [turn.role for turn in chat.turns]
            return f"a chat of the roles {', '.join(roles)}"
    return None


def special_texts(jinja: Jinja, layout: Layout) -> list[str]:
    """Strings such as "/no_think", which the template acts on and the layout only passes on."""
    sought = {match[2] or match[4] for match in _SOUGHT.finditer(jinja.source)}
    found = []
    for text in sorted(sought - {THOUGHT_START, THOUGHT_END}):
        turns = tuple(Turn(role, text) for role in ("user", "assistant", "user"))
        if any(_differs(jinja, layout, Chat(turns, system), _DAYS[0]) for system in (None, text)):
            found.append(text)
    return found


def _differs(jinja: Jinja, layout: Layout, chat: Chat, today: date) -> bool:
    """A chat that either side refuses is no difference: nobody gets a wrong answer from it."""
    ours = layout.render(chat, today)
    return ours is not None and jinja.prompt(chat, today) not in (ours, None)


def _random_chats(layout: Layout) -> Iterator[Chat]:
    draw = random.Random(0)
    thought_forms = sorted({place.thought_form for place in layout.entries})
    thinkings = sorted({place.thinking for place in layout.entries})
    for _ in range(_CHATS):
        roles = ["assistant", "user"] * draw.randint(1, _MOST_EXCHANGES)
        if draw.random() < 0.8:
            del roles[0]
        if draw.random() < 0.2:
            roles.insert(draw.randint(1, len(roles)), "system")
        if draw.random() < 0.2:
            roles.append("assistant")
        turns = []
        for role in roles:
            thought_form = draw.choice(thought_forms) if role == "assistant" else "absent"
            turns.append(Turn(role, draw.choice(_TEXTS), draw.choice(_TEXTS), thought_form))
        yield Chat(tuple(turns), draw.choice((None, None, "", *_TEXTS)), draw.choice(thinkings))
