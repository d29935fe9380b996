"""From records to examples of at most `seq_len` tokens."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from operator import eq
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.dropped import dropped_parts
from jaxoff.data.inputs import check_token_ids
from jaxoff.data.omissions import Omission
from jaxoff.data.records import (
    MOST_CHARACTERS,
    Chat,
    Pair,
    Record,
    Text,
    Tokens,
    shorten,
    token_ids,
    was_shortened,
)
from jaxoff.data.templates import ChatTemplate
from jaxoff.models.assets import MODULES
from jaxoff.models.tasks import IGNORED, Ids
from jaxoff.models.text_model import TextModel

_WINDOWS_AT_EACH_END = 16  # of a long example, so much is kept to choose from
_TOO_LONG = f"Only {MOST_CHARACTERS:,} characters of a chat or a pair are tokenized."


@dataclass(frozen=True)
class Example:
    """`target` is to be predicted, and `prompt` is not.

    An encoder-decoder gives the prompt to its encoder.
    """

    prompt: Ids
    target: Ids
    labels: Ids | None = None  # in the target's place, where some are left out
    whole: "Example | None" = None  # what it was cut from
    lost: int = 0  # The count of the tokens that were cut off.
    omissions: tuple[Omission, ...] = ()  # What else of its row is missing.
    is_text: bool = False  # It is a window of a text, which could go on in the next one.

    @classmethod
    def labelled(cls, ids: np.ndarray, labels: np.ndarray) -> "Example":
        """What follows the last label changes no prediction, and is dropped."""
        counted = np.flatnonzero(labels != IGNORED)
        start, stop = (counted[0], counted[-1] + 1) if len(counted) else (len(ids), len(ids))
        return cls(ids[:start], ids[start:stop], labels[start:stop])

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.target)

    @property
    def is_of_use(self) -> bool:
        return len(self.target) > 0 and self.size > 1

    @property
    def ids(self) -> np.ndarray:
        return np.concatenate(
            [np.asarray(self.prompt, np.int32), np.asarray(self.target, np.int32)]
        )

    @property
    def all_labels(self) -> np.ndarray:
        """One for each of `ids`."""
        own = np.asarray(self.target if self.labels is None else self.labels, np.int32)
        return np.pad(own, (len(self.prompt), 0), constant_values=IGNORED)


class Encoder:
    """A model's way with text. The tokenizer is loaded only if text comes."""

    def __init__(self, model: TextModel) -> None:
        self._model = model
        self._prompt_apart = not model.text_side.task.continues_prompt
        # What is not continued gets the tokenizer's closing tokens, at which an embedding or a
        # label is often read.
        self._closes = (
            self._prompt_apart
            or not model.text_side.predicts_tokens
            or MODULES in model.assets.files
        )

    @property
    def tokenizer(self) -> Any:
        return self._model.assets.required_tokenizer()

    def plain(self, text: str) -> list[int]:
        # JSON can spell half a surrogate pair, which it refuses.
        text = text.encode("utf-8", "replace").decode()
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _specials(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text and after it: perhaps a BOS, perhaps an EOS."""
        bare = self.plain("a")
        full = self.tokenizer("a")["input_ids"]
        start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), 0)
        return full[:start], full[start + len(bare) :]

    def prompt(self, text: str) -> list[int]:
        opening, closing = self._specials
        return self._with_opening(self.plain(text), opening) + (
            closing if self._prompt_apart else []
        )

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer)

    def chat(self, chat: Chat) -> list[int]:
        return self.encode_chat(self.template.render(chat))

    def encode_chat(self, text: str) -> list[int]:
        """As in transformers, a causal model gets no token that its template does not write."""
        if self._prompt_apart:
            return self.prompt(shorten(text))
        return self.plain(shorten(text))

    @staticmethod
    def _with_opening(ids: list[int], opening: list[int]) -> list[int]:
        """A text that a chat template made mostly has the BOS already."""
        return ids if ids[: len(opening)] == opening else opening + ids

    def examples(
        self, records: Iterable[Record], seq_len: int, cut_ids: bool = True
    ) -> Iterator[Example]:
        """In order.

        Text and token ids are cut into consecutive windows. Pairs and chats are cut off.
        """
        row_length = self.row_length(seq_len)
        pending: list[int] = []
        for record in records:
            if pending and not (isinstance(record, Text) and record.continues):
                yield self._window(pending)
                pending = []
            match record:
                case Text(text):
                    room = self._room_for_text(self._text_length(record, seq_len))
                    if record.ends_row:
                        text = self._finished(text)
                    for part in split_text(text, MOST_CHARACTERS // 2):
                        pending += self.plain(part)
                        whole = len(pending) - len(pending) % room
                        yield from (
                            self._window(pending[start : start + room])
                            for start in range(0, whole, room)
                        )
                        pending = pending[whole:]
                case Pair():
                    yield self._pair(record, row_length)
                case Chat(plain=Pair() as pair) if not self.tokenizer.chat_template:
                    yield self._pair(pair, row_length)
                case Chat():
                    yield from self._chat_examples(record, row_length)
                case Tokens(labels=labels) if (
                    labels is None or not self._model.text_side.predicts_tokens
                ):
                    ids = self._real_ids(record)
                    step = seq_len if cut_ids else max(len(ids), 1)
                    yield from (
                        self._sequence(ids[start : start + step])
                        for start in range(0, len(ids), step)
                    )
                case Tokens():
                    yield self._labelled_example(record, seq_len if cut_ids else sys.maxsize)
        if pending:
            yield self._window(pending)

    def row_length(self, seq_len: int) -> int:
        """The most tokens of a chat or a pair."""
        return seq_len

    def _text_length(self, text: Text, seq_len: int) -> int:
        """The length of this text's windows."""
        return seq_len

    def _finished(self, text: str) -> str:
        """The text of a whole row or of a pair's target, as it is to be predicted."""
        return text

    def _room_for_text(self, length: int) -> int:
        opening, closing = self._specials
        return max(length - len(opening) - self._closes * len(closing), 1)

    def _window(self, ids: list[int]) -> Example:
        opening, closing = self._specials
        ids = self._with_opening(ids, opening)
        if not self._prompt_apart:
            return Example([], np.array(ids + closing * self._closes, np.int32), is_text=True)
        halves = self._sequence(np.array(ids, np.int32))
        return Example([*halves.prompt, *closing], halves.target) if halves.is_of_use else halves

    def _sequence(self, ids: np.ndarray) -> Example:
        """An encoder-decoder reads the first half and predicts the second."""
        middle = len(ids) // 2 if self._prompt_apart else 0
        return Example(ids[:middle], ids[middle:])

    def _chat_examples(self, chat: Chat, seq_len: int) -> list[Example]:
        text = self.template.render(chat)
        ids = np.array(self.encode_chat(text), np.int32)
        example = self._sequence(ids[:seq_len].copy())
        if self._prompt_apart:
            example = replace(example, lost=len(ids) - example.size)
        else:
            example = cut_from(example, Example([], ids), seq_len)
        omissions = chat_omissions(chat, dropped_parts(self.template, chat))
        return [replace(example, omissions=omissions)]

    def _pair(self, pair: Pair, seq_len: int) -> Example:
        prompt = self.prompt(pair.source)
        if self._prompt_apart:
            answer = self.prompt(pair.target)
            example = Example(prompt[:seq_len], answer[:seq_len])
        else:
            # A token may span the two, and some tokenizers would start a second text with a space.
            ids = self.prompt(self._finished(_joined(pair)))
            middle = shared_length(prompt, ids)
            prompt = ids[:middle]
            answer = ids[middle:]
            start = prompt[: max(seq_len - len(answer), seq_len // 2)]
            example = Example(start, answer[: seq_len - len(start)])
        example = cut_from(example, Example(prompt, answer), seq_len)
        if was_shortened(pair.source) or was_shortened(pair.target):
            return replace(example, omissions=(Omission(_TOO_LONG, pair.where),))
        return example

    def _real_ids(self, record: Tokens) -> np.ndarray:
        ids = record.ids if record.mask is None else record.ids[record.mask != 0]
        check_token_ids(ids, self._model.text_side, record.where)
        return ids

    def _labelled_example(self, record: Tokens, limit: int) -> Example:
        ids = self._real_ids(record)
        labels = token_ids(record.labels, record.where)
        check_token_ids(
            labels[labels != IGNORED], self._model.text_side, f"{record.where} under 'labels'"
        )
        if self._prompt_apart:
            target = labels[labels != IGNORED]
            return cut_from(Example(ids[:limit], target[:limit]), Example(ids, target), limit)
        if labels.shape != record.ids.shape:
            raise JaxoffError(
                f"{record.where} has {record.ids.size} input_ids and {labels.size} labels. A "
                "causal model's labels must be as many, with -100 where a token is not to be "
                "predicted."
            )
        labels = labels if record.mask is None else labels[record.mask != 0]
        return cut_from(
            Example.labelled(ids[:limit], labels[:limit]), Example.labelled(ids, labels), limit
        )


def _joined(pair: Pair) -> str:
    has_space = pair.source[-1:].isspace() or pair.target[:1].isspace()
    if pair.spaced and pair.source and not has_space:
        return f"{pair.source} {pair.target}"
    return pair.source + pair.target


def chat_omissions(chat: Chat, dropped: Sequence[str]) -> tuple[Omission, ...]:
    """`dropped` names the parts that its template leaves out."""
    sentences = [f"The chat template leaves out {part}." for part in dropped]
    if was_shortened("".join(str(message["content"]) for message in chat.messages)):
        sentences.append(_TOO_LONG)
    return tuple(Omission(sentence, chat.where) for sentence in sentences)


def shared_length(one: Iterable[object], other: Iterable[object]) -> int:
    """The length of their common start."""
    return sum(1 for _ in takewhile(bool, map(eq, one, other)))


def cut_at(example: Example, length: int) -> Example:
    """The first `length` tokens of a causal model's example."""
    if example.size <= length:
        return example
    start = Example.labelled(example.ids[:length].copy(), example.all_labels[:length].copy())
    lost = example.lost + example.size - start.size
    cut = cut_from(start, example.whole or example, length)
    return replace(cut, lost=lost, omissions=example.omissions)


def cut_from(example: Example, whole: Example, seq_len: int) -> Example:
    """`example`, knowing what it was cut from: of a very long one, both ends."""
    if example.size == whole.size or not whole.is_of_use:
        return example
    most = _WINDOWS_AT_EACH_END * max(seq_len, 512)

    def ends(ids: Any) -> np.ndarray:
        return np.array(
            ids if len(ids) <= 2 * most else np.concatenate([ids[:most], ids[-most:]]), np.int32
        )

    labels = None if whole.labels is None else ends(whole.labels)
    kept = Example(ends(whole.prompt), ends(whole.target), labels)
    return replace(example, whole=kept, lost=whole.size - example.size)


def split_text(text: str, characters: int) -> Iterator[str]:
    """In parts of so many characters to twice as many, which break at a space."""
    start = 0
    while len(text) - start >= 2 * characters:
        space = text.find(" ", start + characters, start + characters * 5 // 4)
        stop = space if space > 0 else start + characters
        yield text[start:stop]
        start = stop
    yield text[start:]
