"""The places in a file of chats at which a model is to answer, and the file's own answers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.settings import Auto
from jaxoff.data.chats import role_of
from jaxoff.data.dropped import dropped_parts
from jaxoff.data.omissions import Omission, Omissions
from jaxoff.data.records import Chat, Record
from jaxoff.data.selection import ITEMS_PER_SAMPLE, draw_records
from jaxoff.data.sources import Data, read_records
from jaxoff.data.tokenizing import Example, chat_omissions
from jaxoff.data.tools import check_offers_are_written, name_of
from jaxoff.data.training import TrainingEncoder, muted_turns


@dataclass(frozen=True)
class Question:
    """A chat up to a place at which the assistant is to speak.

    Attributes:
        prompt: its tokens, which end with the template's opening of an answer.
        turn: the number of the answer among the chat's messages, from 1.
        asked: the text of the message before the answer.
        tools: the names of those that the chat offers or calls.
        is_answered: the file has an answer of its own there.
    """

    prompt: np.ndarray
    where: str
    turn: int
    asked: str
    tools: frozenset[str]
    is_answered: bool


class Questions(NamedTuple):
    """`given` are the chats as a fine-tune has them, with labels on the assistant's turns alone."""

    questions: list[Question]
    given: list[Example]


def read_questions(
    encoder: TrainingEncoder, data: Data, samples: int | Auto, seed: int, length: int, room: int
) -> Questions:
    """Of all the chats, or of so many as `samples`.

    A question is skipped unless `room` tokens of an answer fit behind it, within `length`.
    """
    omissions = Omissions()
    limit = None if samples == "auto" else samples * ITEMS_PER_SAMPLE
    records: Iterable[Record] = omissions.sift(read_records(data, length, limit))
    if samples != "auto":
        records = draw_records(records, samples, seed)
    too_long = (
        f"An answer is not compared, since its prompt and {room} new tokens are more than "
        f"{length}. See --seq-len (seq_len=) and --max-new-tokens (max_new_tokens=)."
    )
    found = Questions([], [])
    tokens = 0
    for chat in map(_as_chat, records):
        questions = list(_questions_of(encoder, chat))
        fitting = [each for each in questions if len(each.prompt) + room <= length]
        given, lost = _given_answers(encoder, chat, length)
        if len(fitting) < len(questions):
            lost.append(Omission(too_long, chat.where))
        if not questions:
            lost.append(Omission("The chat has no question to answer.", chat.where))
        for omission in dict.fromkeys(lost):
            omissions.add(omission)
        found.questions.extend(fitting)
        found.given.extend(given)
        tokens += sum(len(each.prompt) + room for each in fitting)
        tokens += sum(each.size for each in given)
        data.limits.check_tokens(tokens)
    if not found.questions:
        raise JaxoffError(f"The data has no question that can be answered.\n{omissions}".strip())
    omissions.warn()
    return found


def _as_chat(record: Record) -> Chat:
    if not isinstance(record, Chat):
        raise JaxoffError(
            f"{getattr(record, 'where', 'The data')} has text or token ids, and --answers "
            '(answers=) needs chats: rows such as {"messages": [{"role": "user", "content": ...}]}.'
        )
    return record


def _questions_of(encoder: TrainingEncoder, chat: Chat) -> Iterator[Question]:
    roles = list(map(role_of, chat.messages))
    calls = [call for message in chat.messages for call in message.get("tool_calls") or ()]
    tools = frozenset(filter(None, map(name_of, [*chat.options.get("tools", ()), *calls])))
    muted = muted_turns(chat)
    first = len(roles) if chat.awaits_answer else max(chat.prompt_turns, 1)
    for turn in range(first, len(roles) + 1):
        is_answered = turn < len(roles)
        if turn in muted or roles[turn - 1] in ("assistant", "system", "developer"):
            continue
        if is_answered and roles[turn] != "assistant":
            continue
        # A chat that does not await its answer is rendered with a fixed date, so figures repeat.
        before = replace(chat, messages=chat.messages[:turn], awaits_answer=False)
        prompt = encoder.encode_chat(encoder.template.render(before, opens_answer=True))
        yield Question(
            prompt=np.array(prompt, np.int32),
            where=chat.where.removesuffix(","),
            turn=turn + 1,
            asked=str(chat.messages[turn - 1]["content"]),
            tools=tools,
            is_answered=is_answered,
        )


def _given_answers(
    encoder: TrainingEncoder, chat: Chat, length: int
) -> tuple[list[Example], list[Omission]]:
    """The chat's own answers, and what of the chat does not reach the model."""
    dropped = dropped_parts(encoder.template, chat)
    check_offers_are_written(dropped, chat)
    if chat.awaits_answer or "assistant" not in map(role_of, chat.messages[chat.prompt_turns :]):
        return [], list(chat_omissions(chat, dropped))
    examples = list(encoder.examples([chat], length))
    lost = [omission for example in examples for omission in example.omissions]
    if any(example.lost for example in examples):
        lost.append(Omission(f"The KL is of the chat's first {length} tokens only.", chat.where))
    return [replace(each, whole=None) for each in examples if each.is_of_use], lost
