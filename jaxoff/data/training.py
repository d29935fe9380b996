"""Examples to train on. Rows stay whole, end with a token that stops the model, and have labels
only where it is to learn.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.data.answers import MOST_REMEMBERED, AnswerFinder, Passage
from jaxoff.data.chats import USUAL_ROLES, role_of
from jaxoff.data.dropped import dropped_parts
from jaxoff.data.endings import Endings
from jaxoff.data.omissions import Omission
from jaxoff.data.records import Chat, Text
from jaxoff.data.tokenizing import Encoder, Example, chat_omissions, cut_at, shared_length
from jaxoff.models.tasks import IGNORED
from jaxoff.models.text_model import TextModel

# A text loses nothing by going in several windows, and a book in one would be slow to train on.
_LONGEST_TEXT_ROW = 4096
_CANNOT_STOP = (
    "Only the answers are predicted, each in a sample of its own, since the chat template closes "
    "earlier ones with no token that could stop the model."
)
_CANNOT_MUTE = "Only the answers are predicted, since a turn of weight 0 cannot be left out alone."


class TrainingEncoder(Encoder):
    def __init__(self, model: TextModel, answers_only: bool, longest: int | None = None) -> None:
        """A row may have `longest` tokens. By default it is `seq_len`, as for running text."""
        super().__init__(model)
        if answers_only and self._prompt_apart:
            raise JaxoffError(
                "answers_only is for causal models. Give an encoder-decoder pairs, and leave it "
                "out."
            )
        self._answers_only = answers_only
        self._longest = longest

    @cached_property
    def endings(self) -> Endings:
        return Endings(self._model, self.template)

    def shortened(self, example: Example, length: int) -> Iterator[Example]:
        """A text goes on in further windows, and anything else is cut off."""
        if example.size <= length:
            yield example
        elif example.is_text:
            yield from self._windows(example.ids.tolist(), length)
        else:
            yield cut_at(example, length)

    def _windows(self, ids: list[int], length: int) -> Iterator[Example]:
        opening = len(self._specials[0])
        room = self._room_for_text(length)
        for start in range(opening, len(ids), room):
            yield self._window(ids[start : start + room])

    def row_length(self, seq_len: int) -> int:
        return self._longest or seq_len

    def _text_length(self, text: Text, seq_len: int) -> int:
        if text.ends_row and self._longest:
            return min(self._longest, _LONGEST_TEXT_ROW)
        return seq_len

    def _finished(self, text: str) -> str:
        return text.removesuffix(self.endings.after_text) + self.endings.after_text

    def _chat_examples(self, chat: Chat, seq_len: int) -> list[Example]:
        if self._prompt_apart:
            return super()._chat_examples(chat, seq_len)
        completion = chat.messages[chat.prompt_turns :]
        is_one_answer = chat.prompt_turns and list(map(role_of, completion)) == ["assistant"]
        if self._answers_only or is_one_answer:
            examples = self._answer_examples(chat, self._finder.passages(chat))
        else:
            examples = self._whole_chat_examples(chat)
        return [cut_at(example, seq_len) for example in examples]

    @cached_property
    def _finder(self) -> AnswerFinder:
        return AnswerFinder(self.template, self.endings, self.encode_chat)

    def _whole_chat_examples(self, chat: Chat) -> list[Example]:
        """All of it is predicted, but for a prompt that is given apart and turns of weight 0."""
        if self.endings.after_earlier_answer is None and _has_earlier_answer(chat):
            return self._answer_examples(chat, self._finder.passages(chat), _CANNOT_STOP)
        ids = self.chat(chat)
        if role_of(chat.messages[-1]) == "assistant" and not chat.awaits_answer:
            ids, _ = self.endings.closed(ids, chat.messages[-1])
        predicted = np.ones(len(ids), bool)
        if chat.prompt_turns:
            prompt = replace(chat, messages=chat.messages[: chat.prompt_turns])
            text = self.template.render(prompt, opens_answer=True)
            predicted[: shared_length(self.encode_chat(text), ids)] = False
        if muted := muted_turns(chat):
            passages = self._finder.passages(chat)
            if not _lie_in(ids, passages, muted):
                return self._answer_examples(chat, passages, _CANNOT_MUTE)
            for turn in muted:
                predicted[passages[0].spans[turn]] = False
        omissions = chat_omissions(chat, dropped_parts(self.template, chat))
        return [replace(_example_of(ids, predicted), omissions=omissions)]

    def _answer_examples(self, chat: Chat, passages: list[Passage], *notes: str) -> list[Example]:
        if not passages:
            raise JaxoffError(
                f"{chat.where} has no assistant's turn, and nothing else of it is to be predicted."
            )
        muted = muted_turns(chat)
        examples = []
        for passage in passages:
            predicted = np.zeros(len(passage.ids), bool)
            for turn, span in passage.spans.items():
                predicted[span] = turn not in muted
            if predicted.any():
                examples.append(_example_of(passage.ids, predicted))
        if not examples:
            return [Example([], [])]

        def render(marked: Chat) -> str:
            texts = [self._finder.texts(marked, passage.turns)[1] for passage in passages]
            return "".join([self.template.render(marked), *texts])

        dropped = dropped_parts(self.template, chat, render)
        omissions = chat_omissions(chat, dropped)
        omissions += tuple(Omission(what, chat.where) for what in (*notes, *_gaps(chat, passages)))
        examples[0] = replace(examples[0], omissions=omissions)
        return examples


def with_starts_kept(examples: list[Example]) -> list[Example]:
    """A window from the middle of a chat is a last resort, so a few long ones are just cut off.

    One whose start has nothing to predict may still give another window.
    """
    if 2 * sum(example.whole is not None for example in examples) > len(examples):
        return examples
    return [replace(each, whole=None) if each.is_of_use else each for each in examples]


def _example_of(ids: list[int], predicted: np.ndarray) -> Example:
    tokens = np.array(ids, np.int32)
    return Example.labelled(tokens, np.where(predicted, tokens, IGNORED))


def muted_turns(chat: Chat) -> set[int]:
    """OpenAI's format gives a weight of 0 to a turn that is not to be learnt."""
    muted = set()
    for turn, message in enumerate(chat.messages):
        weight = message.get("weight", 1)
        if weight not in (0, 1):
            raise JaxoffError(
                f"{chat.where} has a turn with the weight {weight!r}; expected 0 to leave it out, "
                "or 1."
            )
        if weight == 0 and turn >= chat.prompt_turns:
            muted.add(turn)
    return muted


def _has_earlier_answer(chat: Chat) -> bool:
    earlier = chat.messages[chat.prompt_turns : -1]
    return any(role_of(each) == "assistant" and not each.get("tool_calls") for each in earlier)


def _lie_in(ids: list[int], passages: list[Passage], turns: set[int]) -> bool:
    """Whether these turns are answers whose spans are also their places in `ids`."""
    if len(passages) != 1 or not turns <= passages[0].spans.keys():
        return False
    end = max(passages[0].spans[turn].stop for turn in turns)
    return ids[:end] == passages[0].ids[:end]


def _gaps(chat: Chat, passages: list[Passage]) -> Iterator[str]:
    """Say what the passages lack of the chat."""
    for role in dict.fromkeys(map(role_of, chat.messages[chat.prompt_turns :])):
        if role not in USUAL_ROLES:
            yield f"A turn with the role {role!r} is not predicted, since it is not 'assistant'."
    answers = sum(role_of(message) == "assistant" for message in chat.messages[chat.prompt_turns :])
    if answers > sum(len(passage.spans) for passage in passages):
        yield "A greeting is not predicted, since the chat template refuses a chat that ends there."
    if any(len(passage.turns) <= passage.turns[-1] for passage in passages):
        yield (
            f"Each answer is trained after only the {MOST_REMEMBERED} before it, since the chat "
            "template rewrites earlier turns."
        )
