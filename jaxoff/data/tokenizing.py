"""From records to examples of at most `seq_len` tokens."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

import numpy as np
from jinja2 import TemplateError

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import with_parsed_arguments
from jaxoff.data.inputs import check_token_ids
from jaxoff.data.records import (
    MOST_CHARACTERS,
    Chat,
    Pair,
    Record,
    Text,
    Tokens,
    shorten,
    token_ids,
)
from jaxoff.models.assets import MODULES
from jaxoff.models.params import Params
from jaxoff.models.tasks import IGNORED, Ids

_WINDOWS_AT_EACH_END = 16  # of a long example, so much is kept to choose from
# For templates that write today's, or a job would not find its journal after midnight.
_SOME_DAY = date(2025, 6, 2)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


@dataclass(frozen=True)
class Example:
    """`target` is to be predicted, and `prompt` is not.

    An encoder-decoder gives the prompt to its encoder.
    """

    prompt: Ids
    target: Ids
    labels: Ids | None = None  # in the target's place, where some are left out
    whole: "Example | None" = None  # what it was cut from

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

    def __init__(self, params: Params) -> None:
        self._params = params
        self._prompt_apart = not params.chain.task.continues_prompt
        # What is not continued gets the tokenizer's closing tokens, at which an embedding or a
        # label is often read.
        self._closes = (
            self._prompt_apart
            or not params.architecture.head.predicts_tokens
            or MODULES in params.assets.files
        )

    @property
    def tokenizer(self) -> Any:
        return self._params.assets.required_tokenizer()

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

    def chat(self, chat: Chat) -> list[int]:
        return self.prompt(shorten(self.render(chat)))

    def render(self, chat: Chat, opens_answer: bool = False) -> str:
        """`opens_answer`: end with the start of an assistant's turn, as a chat that awaits one
        does.
        """
        tokenizer = self.tokenizer
        if not (template := tokenizer.chat_template):
            raise JaxoffError(
                f"{chat.where} is a chat, and this model has no chat template. Pass plain text."
            )
        # A row may set the template's variables. It may not set the call's own arguments, such as
        # another template.
        reserved = inspect.signature(tokenizer.apply_chat_template).parameters.keys() - {
            "tools",
            "documents",
        }
        options = {key: value for key, value in chat.options.items() if key not in reserved}
        if not chat.awaits_answer and isinstance(template, str):
            options["chat_template"] = _TODAY.sub(
                lambda call: repr(_SOME_DAY.strftime(call[2])), template
            )
        # OpenAI's newer name for it.
        renamed = {} if "developer" in str(template) else {"developer": "system"}
        messages = [
            {**each, "role": renamed.get(each.get("role", ""), each.get("role"))}
            for each in chat.messages
        ]
        options["add_generation_prompt"] = chat.awaits_answer or opens_answer
        render = partial(tokenizer.apply_chat_template, tokenize=False, **options)
        try:
            try:
                text = render(list(map(with_parsed_arguments, messages)))
            # A few templates join the arguments to their own text, and so need the string.
            except TypeError:
                text = render(messages)
        except (TemplateError, TypeError, ValueError) as error:
            raise JaxoffError(
                f"{chat.where} has messages that the model's chat template refuses: {error}"
            ) from error
        return text

    @staticmethod
    def _with_opening(ids: list[int], opening: list[int]) -> list[int]:
        """Most chat templates write the BOS themselves."""
        return ids if ids[: len(opening)] == opening else opening + ids

    def examples(
        self, records: Iterable[Record], seq_len: int, cut_ids: bool = True
    ) -> Iterator[Example]:
        """In order.

        Text and token ids are cut into consecutive windows. Pairs and chats are cut off.
        """
        pending: list[int] = []
        for record in records:
            if pending and not (isinstance(record, Text) and record.continues):
                yield self._window(pending)
                pending = []
            match record:
                case Text(text):
                    room = max(
                        seq_len - len(self._specials[0]) - self._closes * len(self._specials[1]), 1
                    )
                    for part in split_text(text, MOST_CHARACTERS // 2):
                        pending += self.plain(part)
                        whole = len(pending) - len(pending) % room
                        yield from (
                            self._window(pending[start : start + room])
                            for start in range(0, whole, room)
                        )
                        pending = pending[whole:]
                case Pair(source, target):
                    yield self._pair(source, target, seq_len)
                case Chat(plain=Pair(source, target)) if not self.tokenizer.chat_template:
                    yield self._pair(source, target, seq_len)
                case Chat():
                    yield self._chat_example(record, seq_len)
                case Tokens(labels=labels) if (
                    labels is None or not self._params.architecture.head.predicts_tokens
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

    def _window(self, ids: list[int]) -> Example:
        opening, closing = self._specials
        ids = self._with_opening(ids, opening)
        if not self._prompt_apart:
            return Example([], np.array(ids + closing * self._closes, np.int32))
        halves = self._sequence(np.array(ids, np.int32))
        return Example([*halves.prompt, *closing], halves.target) if halves.is_of_use else halves

    def _sequence(self, ids: np.ndarray) -> Example:
        """An encoder-decoder reads the first half and predicts the second."""
        middle = len(ids) // 2 if self._prompt_apart else 0
        return Example(ids[:middle], ids[middle:])

    def _chat_example(self, chat: Chat, seq_len: int) -> Example:
        ids = np.array(self.chat(chat), np.int32)
        first = self._sequence(ids[:seq_len].copy())
        return first if self._prompt_apart else cut_from(first, Example([], ids), seq_len)

    def _answer(self, text: str) -> list[int]:
        """The target of a causal model's pair."""
        return self.plain(text)

    def _pair(self, source: str, target: str, seq_len: int) -> Example:
        if self._prompt_apart:
            prompt = self.prompt(source)
            answer = self.prompt(target)[:seq_len]
            return cut_from(Example(prompt[:seq_len], answer), Example(prompt, answer), seq_len)
        joined = source[-1:].isspace() or target[:1].isspace() or not source
        prompt = self.prompt(source)
        answer = self._answer(target if joined else f" {target}")
        start = prompt[: max(seq_len - len(answer), seq_len // 2)]
        return cut_from(
            Example(start, answer[: seq_len - len(start)]), Example(prompt, answer), seq_len
        )

    def _real_ids(self, record: Tokens) -> np.ndarray:
        ids = record.ids if record.mask is None else record.ids[record.mask != 0]
        check_token_ids(ids, self._params.architecture, record.where)
        return ids

    def _labelled_example(self, record: Tokens, limit: int) -> Example:
        ids = self._real_ids(record)
        labels = token_ids(record.labels, record.where)
        check_token_ids(
            labels[labels != IGNORED], self._params.architecture, f"{record.where} under 'labels'"
        )
        if self._prompt_apart:
            target = labels[labels != IGNORED][:limit]
            return cut_from(Example(ids[:limit], target), Example(ids, target), limit)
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
    return replace(example, whole=Example(ends(whole.prompt), ends(whole.target), labels))


def split_text(text: str, characters: int) -> Iterator[str]:
    """In parts of so many characters to twice as many, which break at a space."""
    start = 0
    while len(text) - start >= 2 * characters:
        space = text.find(" ", start + characters, start + characters * 5 // 4)
        stop = space if space > 0 else start + characters
        yield text[start:stop]
        start = stop
    yield text[start:]
