"""From records to examples of at most `seq_len` tokens."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jinja2 import TemplateError

from jaxoff.core.errors import JaxoffError
from jaxoff.data.records import Chat, Pair, Record, Text, Tokens
from jaxoff.models.params import Params
from jaxoff.models.tasks import IGNORED


@dataclass(frozen=True)
class Example:
    """`target` is to be predicted, and `prompt` is not. An encoder-decoder gives the prompt to its encoder."""

    prompt: Sequence[int]
    target: Sequence[int]


class Encoder:
    """A model's way with text. The tokenizer is loaded only if text comes."""

    def __init__(self, params: Params) -> None:
        self._params = params
        self._prompt_apart = not params.architecture.task.continues_prompt

    @property
    def tokenizer(self) -> Any:
        return self._params.assets.required_tokenizer()

    def plain(self, text: str) -> list[int]:
        text = text.encode("utf-8", "replace").decode()  # JSON can spell half a surrogate pair, which it refuses
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def _specials(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text and after it: perhaps a BOS, perhaps an EOS."""
        bare, full = self.plain("a"), self.tokenizer("a")["input_ids"]
        start = next((at for at in range(len(full)) if full[at : at + len(bare)] == bare), 0)
        return full[:start], full[start + len(bare) :]

    def prompt(self, text: str) -> list[int]:
        opening, closing = self._specials
        return self._with_opening(self.plain(text), opening) + (closing if self._prompt_apart else [])

    def chat(self, messages: Any, add_generation_prompt: bool = False) -> list[int]:
        if not self.tokenizer.chat_template:
            raise JaxoffError("Chat messages need a chat template, and this model has none. Pass plain text.")
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except (TemplateError, TypeError) as error:
            raise JaxoffError(f"The model's chat template refuses these messages: {error}") from error
        return self.prompt(text)

    @staticmethod
    def _with_opening(ids: list[int], opening: list[int]) -> list[int]:
        """Most chat templates write the BOS themselves."""
        return ids if ids[: len(opening)] == opening else opening + ids

    def examples(self, records: Iterable[Record], seq_len: int, cut_ids: bool = True) -> Iterator[Example]:
        """In order. Text and token ids are cut into consecutive windows. Pairs and chats are cut off."""
        pending: list[int] = []
        for record in records:
            if pending and not (isinstance(record, Text) and record.continues):
                yield from self._window(pending)
                pending = []
            match record:
                case Text(text):
                    pending += self.plain(text)
                    room = max(seq_len - len(self._specials[0]) - self._prompt_apart * len(self._specials[1]), 1)
                    whole = len(pending) - len(pending) % room
                    for start in range(0, whole, room):
                        yield from self._window(pending[start : start + room])
                    pending = pending[whole:]
                case Pair(source, target):
                    yield self._pair(source, target, seq_len)
                case Chat(messages):
                    yield from self._sequence(self.chat(messages)[:seq_len])
                case Tokens(ids, mask, None):
                    real = (ids if mask is None else ids[mask != 0]).tolist()
                    step = seq_len if cut_ids else max(len(real), 1)
                    for start in range(0, len(real), step):
                        yield from self._sequence(real[start : start + step])
                case Tokens():
                    yield self._labelled_example(record, seq_len if cut_ids else None)
        if pending:
            yield from self._window(pending)

    def _window(self, ids: list[int]) -> Iterator[Example]:
        opening, closing = self._specials
        for example in self._sequence(self._with_opening(ids, opening)):
            yield Example([*example.prompt, *closing], example.target) if self._prompt_apart else example

    def _sequence(self, ids: list[int]) -> Iterator[Example]:
        """An encoder-decoder reads the first half and predicts the second. A single token is of no use."""
        if len(ids) >= 2:
            middle = len(ids) // 2 if self._prompt_apart else 0
            yield Example(ids[:middle], ids[middle:])

    def _pair(self, source: str, target: str, seq_len: int) -> Example:
        if self._prompt_apart:
            return Example(self.prompt(source)[:seq_len], self.prompt(target)[:seq_len])
        joined = source[-1:].isspace() or target[:1].isspace() or not source
        prompt, answer = self.prompt(source), self.plain(target if joined else f" {target}")
        prompt = prompt[: max(seq_len - len(answer), seq_len // 2)]
        return Example(prompt, answer[: seq_len - len(prompt)])

    def _labelled_example(self, record: Tokens, limit: int | None) -> Example:
        real = slice(None) if record.mask is None else record.mask != 0
        ids, labels = record.ids[real][:limit], np.asarray(record.labels)
        if self._prompt_apart:
            return Example(ids.tolist(), labels[labels != IGNORED][:limit].tolist())
        if labels.shape == record.ids.shape:
            labels = labels[real][:limit]
            counted = np.flatnonzero(labels != IGNORED)
            start, stop = (counted[0], counted[-1] + 1) if len(counted) else (0, 0)
            if np.array_equal(labels[start:stop], ids[start:stop]):
                return Example(ids[:start].tolist(), ids[start:stop].tolist())
        raise JaxoffError("A row's labels must be its input_ids, with -100 only before or after one run of them.")
