"""Where the answers of a chat are, each as the model would write it after the turns before it.

That is what its turn adds to the chat so far, beyond the generation prompt. Most templates leave it
unchanged as the chat goes on, and then all the answers lie in one sequence. Others rewrite earlier
turns, as by dropping their thoughts, and then a chat takes several sequences.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from jaxoff.core.errors import JaxoffError
from jaxoff.data.chats import THOUGHT_END, THOUGHT_START, role_of, thought_in
from jaxoff.data.endings import Endings
from jaxoff.data.records import Chat, Message
from jaxoff.data.templates import ChatTemplate
from jaxoff.data.tokenizing import shared_length

# Rendering each answer after all the turns before it takes time by the square of their number. So
# beyond the first count, each is rendered after the previous one alone, and the pieces are checked
# against the whole. Where they differ, an answer follows at most the second count of earlier ones.
_FEW_ANSWERS = 8
MOST_REMEMBERED = 32
_MARKER = "TEXTMARKER"


@dataclass(frozen=True)
class Passage:
    """A sequence that ends with an answer.

    Attributes:
        turns: the indices of the chat's messages that it is made of.
        spans: by the index of an answer's message, the places of its tokens in `ids`.
    """

    ids: list[int]
    turns: list[int]
    spans: dict[int, slice]


@dataclass(frozen=True)
class _Answer:
    """`ids` has the turns before it, the answer from `start`, its stop token at `stop`, and then
    perhaps white space and further stop tokens.
    """

    ids: list[int]
    start: int
    stop: int


class AnswerFinder:
    def __init__(
        self, template: ChatTemplate, endings: Endings, encode: Callable[[str], list[int]]
    ) -> None:
        self._template = template
        self._endings = endings
        self._encode = encode

    def passages(self, chat: Chat) -> list[Passage]:
        """Between them they hold each answer once, except those in the chat's prompt."""
        history = _History(chat)
        answers = [
            turn
            for turn in history.answers
            if turn >= chat.prompt_turns and self._can_stand_alone(chat, history, turn)
        ]
        if len(answers) > _FEW_ANSWERS and (whole := self._stitched(chat, history, answers)):
            return [whole]
        passages = list[Passage]()
        for index in reversed(range(len(answers))):
            turn = answers[index]
            turns = list(range(turn + 1))
            if passages and index > MOST_REMEMBERED:
                turns = history.since(answers[index - MOST_REMEMBERED], turn)
            answer = self._answer(chat, turns)
            if not passages or not self._begins(passages[-1].ids, answer):
                passages.append(Passage(answer.ids, turns, {}))
            passages[-1].spans[turn] = _span(answer, passages[-1].ids, 0)
        return passages[::-1]

    def texts(self, chat: Chat, turns: Sequence[int]) -> tuple[str, str]:
        """Of these turns, which end with an answer: the prompt for it, and the text through it."""
        *before, answer = (chat.messages[turn] for turn in turns)
        if not before:  # transformers renders no chat without a turn.
            greeting = self._render(chat, [{"role": "assistant", "content": _MARKER}])
            return greeting.partition(_MARKER)[0], self._render(chat, [answer])
        prompt = self._render(chat, before, opens_answer=True)
        through = self._render(chat, [*before, answer])
        if not through.startswith(prompt):
            # Some of Mistral's templates write the system's turn only into a prompt. So all that
            # precedes the end of the last question is taken from there.
            before[-1] = {**before[-1], "content": _MARKER}
            asked = self._render(chat, before, opens_answer=True)
            answered = self._render(chat, [*before, answer])
            earlier, _, opening = asked.partition(_MARKER)
            rewritten, found, turn = answered.partition(_MARKER)
            if found and earlier != rewritten and opening and prompt.endswith(opening):
                through = prompt.removesuffix(opening) + turn
        return prompt, _with_thoughts(prompt, through, str(answer["content"]))

    def _render(self, chat: Chat, messages: list[Message], opens_answer: bool = False) -> str:
        part = replace(chat, messages=messages, awaits_answer=False)
        return self._template.render(part, opens_answer)

    def _can_stand_alone(self, chat: Chat, history: "_History", turn: int) -> bool:
        """Some templates refuse a chat that has no question yet, and so a greeting before one."""
        if history.follows_question(turn):
            return True
        try:
            self.texts(chat, range(turn + 1))
        except JaxoffError:
            return False
        return True

    def _answer(self, chat: Chat, turns: Sequence[int]) -> _Answer:
        prompt, through = map(self._encode, self.texts(chat, turns))
        ids, stop = self._endings.closed(through, chat.messages[turns[-1]])
        tail = list(takewhile(self._endings.may_trail, ids[stop + 1 :]))
        return _Answer(ids[: stop + 1] + tail, min(shared_length(prompt, ids), stop), stop)

    def _begins(self, ids: list[int], answer: _Answer) -> bool:
        """A template may close an answer with another stop token once more turns follow."""
        stop = answer.stop
        if len(ids) <= stop or ids[:stop] != answer.ids[:stop]:
            return False
        return ids[stop] == answer.ids[stop] or ids[stop] in self._endings.stops

    def _stitched(self, chat: Chat, history: "_History", answers: list[int]) -> Passage | None:
        """None unless what each answer adds to the one before it makes up the whole chat."""
        turns = list(range(answers[-1] + 1))
        whole = self._answer(chat, turns).ids
        first = self._answer(chat, range(answers[0] + 1))
        if not self._begins(whole, first):
            return None
        spans = {answers[0]: _span(first, whole, 0)}
        reached = first.stop
        for previous, turn in pairwise(answers):
            before = self._answer(chat, history.since(previous, previous))
            answer = self._answer(chat, history.since(previous, turn))
            added = answer.ids[before.stop : answer.stop]
            if not self._begins(answer.ids, before):
                return None
            if whole[reached : reached + len(added)] != added:
                return None
            spans[turn] = _span(answer, whole, reached - before.stop)
            reached += len(added)
        return Passage(whole, turns, spans)


class _History:
    """The turns that make a shorter chat of a chat's end, by their indices."""

    def __init__(self, chat: Chat) -> None:
        roles = list(map(role_of, chat.messages))
        self.answers = [turn for turn, role in enumerate(roles) if role == "assistant"]
        self._instructions = list(
            takewhile(lambda turn: roles[turn] in ("system", "developer"), range(len(roles)))
        )
        self._last_question = list[list[int]]()
        question = list[int]()
        for turn, role in enumerate(roles):
            if role == "user":
                question = [turn]
            self._last_question.append(question)

    def follows_question(self, turn: int) -> bool:
        return bool(self._last_question[turn])

    def since(self, first: int, last: int) -> list[int]:
        """From the answer `first` through `last`, after the system's turns and its question."""
        return [*self._instructions, *self._last_question[first], *range(first, last + 1)]


def _span(answer: _Answer, ids: list[int], offset: int) -> slice:
    """Where the answer is in `ids`, which have `offset` more tokens before it than its own."""
    tail = answer.ids[answer.stop + 1 :]
    end = offset + answer.stop + 1
    return slice(offset + answer.start, end + shared_length(tail, ids[end : end + len(tail)]))


def _with_thoughts(prompt: str, through: str, content: str) -> str:
    """Some templates drop the thoughts of every answer, though the model writes them.

    They are put back, unless the prompt tells the model not to think.
    """
    thought = thought_in(content)
    opening = prompt.rstrip().removesuffix(THOUGHT_START)
    reply = content.rpartition(THOUGHT_END)[2].strip()
    if not (thought and reply and through.startswith(opening)) or opening.endswith(THOUGHT_END):
        return through
    before_reply, found, closing = through[len(opening) :].rpartition(reply)
    if not found or thought in before_reply:
        return through
    if THOUGHT_START in content:
        return opening + content.strip() + closing
    return prompt + content.strip() + closing
