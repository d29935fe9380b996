"""The kinds of example that data can hold."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError

# Of a text that must be tokenized in one piece. Tokenizers take over a hundred bytes of memory for
# each.
MOST_CHARACTERS = 2**19


@dataclass(frozen=True)
class Text:
    text: str
    continues: bool = False  # the next part of the previous record's document


@dataclass(frozen=True)
class Pair:
    source: str
    target: str


@dataclass(frozen=True)
class Chat:
    messages: list[Mapping[str, Any]]
    # For the chat template, such as `tools`.
    options: Mapping[str, Any] = field(default_factory=dict)
    awaits_answer: bool = False
    plain: Pair | None = None  # the same for a model that has no chat template
    where: str = "The prompt"  # for errors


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
    return (
        text
        if len(text) <= MOST_CHARACTERS
        else text[: MOST_CHARACTERS // 2] + text[-MOST_CHARACTERS // 2 :]
    )
