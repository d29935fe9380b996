"""How the samples begin that a model writes for itself, and which of them are kept.

From its first token alone a model writes little but English web prose. A few random tokens of
another script lead a small model into nonsense, so code and other languages begin with a short
phrase.
"""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.phrases import CODE, LANGUAGES, PROSE
from jaxoff.data.templates import QUESTION
from jaxoff.data.tokenizing import Encoder
from jaxoff.models.text_model import TextModel, first_token

# In turn, so that any number of samples has about these shares.
_KINDS = (
    "token",
    "code",
    "language",
    "prose",
    "token",
    "document",
    "language",
    "code",
    "token",
    "prose",
)


class Opening(NamedTuple):
    kind: str
    tokens: list[int]


def draw_openings(
    model: TextModel, count: int, length: int, seed: Sequence[int], with_tokenizer: bool = True
) -> list[Opening]:
    """Each has up to half of `length` tokens.

    With a chat template, every third begins a user's turn.
    """
    generator = np.random.default_rng(seed)
    first = first_token(model)
    vocabulary = model.text_side.vocab_size
    phrases: dict[str, Iterator[list[int]]] = {}
    start = [first]
    chat = []
    if with_tokenizer and (encoder := _encoder_of(model)):
        vocabulary = min(vocabulary, len(encoder.tokenizer))
        start = encoder.prompt("")
        chat = _user_turn(encoder)
        for kind, texts in (("prose", PROSE), ("code", CODE), ("language", LANGUAGES)):
            if known := _known_phrases(encoder, texts, vocabulary):
                phrases[kind] = (
                    _in_turn(known, generator)
                    if kind != "language"
                    else _by_fluency(known, generator)
                )
    openings = []
    for index, kind in zip(range(count), cycle(_KINDS)):
        before = (
            chat
            if index % 3 == 1 and 0 < len(chat) < length // 2
            else [first]
            if kind == "document"
            else start
        )
        own = (
            next(phrases[kind])
            if kind in phrases
            else [int(generator.integers(vocabulary))] * (kind != "document")
        )
        tokens = [token for token in (*before, *own) if token < model.text_side.vocab_size] or [
            first
        ]
        openings.append(Opening(kind, tokens[: length // 2]))
    return openings


def keep_most_varied(rows: np.ndarray, kinds: Sequence[str], count: int) -> np.ndarray:
    """Each kind in turn gives the row that adds most tokens that are still rare.

    One that loops adds next to none.
    """
    distinct = [np.unique(row) for row in rows]
    seen = np.zeros(rows.max() + 1)
    kept = list[int]()
    left = {kind: [at for at, own in enumerate(kinds) if own == kind] for kind in Counter(kinds)}
    for kind in kinds[:count]:
        kept.append(max(left[kind], key=lambda at: ((1 + seen[distinct[at]]) ** -0.5).sum()))
        left[kind].remove(kept[-1])
        seen[distinct[kept[-1]]] += 1
    return rows[kept]


def _encoder_of(model: TextModel) -> Encoder | None:
    try:
        return Encoder(model) if model.assets.tokenizer is not None else None
    except JaxoffError as error:
        warnings.warn(
            f"{error} The model's own text starts from random tokens instead.",
            JaxoffWarning,
            stacklevel=1,
        )
        return None


def _user_turn(encoder: Encoder) -> list[int]:
    """What the chat template puts before a user's words.

    The model then writes both the question and the answer.
    """
    opening, found, _ = encoder.template.try_out(QUESTION).partition(QUESTION["content"])
    if not found:  # There is no template, or it takes no such chat.
        return []
    return encoder.prompt(opening)


def _known_phrases(encoder: Encoder, texts: Sequence[str], vocabulary: int) -> dict[str, list[int]]:
    spelt = {text: encoder.plain(text) for text in texts}
    unknown = encoder.tokenizer.unk_token_id
    return {
        text: ids
        for text, ids in spelt.items()
        if ids and unknown not in ids and max(ids) < vocabulary
    }


def _in_turn(phrases: dict[str, list[int]], generator: np.random.Generator) -> Iterator[list[int]]:
    rows = list(phrases.values())
    return (rows[at] for at in cycle(generator.permutation(len(rows))))


def _by_fluency(
    phrases: dict[str, list[int]], generator: np.random.Generator
) -> Iterator[list[int]]:
    """A vocabulary has long tokens for the languages that its model has read much of.

    Those come more often.
    """
    rows = list(phrases.values())
    bytes_per_token = [len(text.encode()) / len(ids) for text, ids in phrases.items()]
    intervals = 1 / (np.clip(bytes_per_token, 1.1, 4) - 1) ** 3
    due = intervals * generator.random(len(rows))
    while True:
        yield rows[at := int(due.argmin())]
        due[at] += intervals[at]
