"""The kinds of example that data can hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError

# Of a text that must be tokenized in one piece. Tokenizers take over a hundred bytes of memory for
# each.
MOST_CHARACTERS = 2**19
Message = Mapping[str, Any]  # It has a "role", a "content", and perhaps more.


@dataclass(frozen=True)
class Text:
    text: str
    continues: bool = False  # the next part of the previous record's document
    ends_row: bool = True  # Running text has no rows, and neither has the start of a long row.


@dataclass(frozen=True)
class Pair:
    source: str
    target: str
    spaced: bool = True  # A space goes between the two, unless one of them has white space there.
    where: str = "The data"


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    # For the chat template, such as `tools`.
    options: Mapping[str, Any] = field(default_factory=dict)
    awaits_answer: bool = False
    plain: Pair | None = None  # the same for a model that has no chat template
    where: str = "The prompt"  # for errors
    prompt_turns: int = 0  # So many messages are given as a prompt, apart from its completion.


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray  # [length]
    mask: np.ndarray | None = None
    labels: np.ndarray | None = None
    where: str = "The data"


Record = Text | Pair | Chat | Tokens


def token_ids(value: Any, where: str) -> np.ndarray:
    try:
        ids = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise JaxoffError(f"{where} is not an array of token ids: {error}") from error
    if ids.size and ids.dtype.kind not in "iu":
        raise JaxoffError(f"{where} holds {ids.dtype} values; expected text or integer token ids.")
    return ids


def shorten(text: str) -> str:
    """Without its middle, if it is too long. Only one window of it is ever used."""
    if len(text) <= MOST_CHARACTERS:
        return text
    return text[: MOST_CHARACTERS // 2] + text[-MOST_CHARACTERS // 2 :]


def was_shortened(text: str) -> bool:
    return len(text) >= MOST_CHARACTERS
