"""A chat template as a table: what is written for a message, by its place in the chat.

`Layout.render` and the Go template of `go_template.py` build the same text.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import date, timedelta
from typing import NamedTuple

# These are the characters that `str.strip`, and so Jinja's `trim`, removes.
WHITESPACE = "".join(filter(str.isspace, map(chr, range(0x3001))))
POSITIONS_BY_TURNS_LEFT = {1: "last", 2: "next to last"}


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    thought: str = ""
    # The thought is in a "field" of the message, "inline" at the start of its text, or "absent".
    thought_form: str = "absent"


@dataclass(frozen=True)
class Chat:
    """`system` is the text of a system message that opens the chat, which is none of the turns.

    `thinking` is what the request asks for: "default", "off", "low" or "high". A chat that ends
    with an answer asks the model to go on with it.
    """

    turns: tuple[Turn, ...]
    system: str | None = None
    thinking: str = "default"


class Place(NamedTuple):
    """All that the text for a turn may depend on. Go has a variable of each name."""

    previous: str  # The role of the turn before, or "start".
    role: str  # The text after the last turn has the role "end".
    position: str  # "last", "next to last" or "earlier"
    system_form: str  # "absent", "empty" or "given"
    thought_form: str
    thinking: str

    @property
    def is_opening_answer(self) -> bool:
        return self.previous == "start" and self.role == "assistant"


class Slot(NamedTuple):
    """The chat's "system" text, or a turn's "thought" or "content", stripped of some characters."""

    name: str
    left: str = ""
    right: str = ""


class Day(NamedTuple):
    format: str  # As `strftime` takes it.
    days_ago: int = 0

    def text(self, today: date) -> str:
        return (today - timedelta(self.days_ago)).strftime(self.format)


Piece = str | Slot | Day
# None stands where the template refuses a chat, or does something that a table cannot say.
Entry = tuple[Piece, ...] | None

END = Turn("end", "")
QUESTION = Chat((Turn("user", "Hello"),))


def places_of(chat: Chat) -> Iterator[Place]:
    """The place of each turn, and then that of the ending."""
    previous = "start"
    for index, turn in enumerate((*chat.turns, END)):
        yield Place(
            previous=previous,
            role=turn.role,
            position=POSITIONS_BY_TURNS_LEFT.get(len(chat.turns) - index, "earlier"),
            system_form={None: "absent", "": "empty"}.get(chat.system, "given"),
            thought_form=turn.thought_form,
            thinking=chat.thinking,
        )
        previous = turn.role


@dataclass(frozen=True)
class Layout:
    entries: Mapping[Place, Entry]
    # Whether the model thinks between tags unless it is told not to.
    thinks: bool = False

    def render(self, chat: Chat, today: date) -> str | None:
        """None if the chat has a place without an entry."""
        parts = []
        for turn, place in zip((*chat.turns, END), places_of(chat), strict=True):
            entry = self.entries.get(place)
            if entry is None:
                return None
            texts = {"system": chat.system or "", "thought": turn.thought, "content": turn.content}
            parts += [_text_of(piece, texts, today) for piece in entry]
        return "".join(parts)


def _text_of(piece: Piece, texts: Mapping[str, str], today: date) -> str:
    if isinstance(piece, Slot):
        return texts[piece.name].lstrip(piece.left).rstrip(piece.right)
    if isinstance(piece, Day):
        return piece.text(today)
    return piece
