"""The result of comparing what a model would answer with what its reference does."""

from dataclasses import dataclass

from jaxoff.core.display import html_table, text_table
from jaxoff.runtime.scoring import Evaluation


@dataclass(frozen=True)
class Difference:
    """An answer that the two models write otherwise. The texts have their special tokens.

    Attributes:
        where: the chat's place in the data.
        turn: the number of the answer among the chat's messages, from 1.
        asked: the text of the message before it.
        is_tool_call: the reference's answer is one.
        kl: KL(reference || model) at the first token that differs, in nats.
    """

    where: str
    turn: int
    asked: str
    is_tool_call: bool
    kl: float
    reference: str
    model: str


@dataclass(frozen=True, kw_only=True, repr=False)
class AnswerEvaluation(Evaluation):
    """The figures of an `Evaluation` are over the assistant's turns alone.

    Attributes:
        answers: how many the reference wrote, greedily.
        same_answers: the share of them that the model would write too, token for token.
        tool_calls: how many of the reference's answers call a tool.
        same_tool_calls: the same share among those. None if there are none.
        unfinished_answers: how many the reference had not ended after `max_new_tokens`. They are
            compared that far.
        worst: a few of the answers that differ. Tool calls come first, and then the largest `kl`.
    """

    answers: int
    same_answers: float
    tool_calls: int
    same_tool_calls: float | None
    unfinished_answers: int
    worst: tuple[Difference, ...]

    def summary(self) -> dict[str, str]:
        rows = super().summary()
        rows["same_answers"] = _share_of(self.same_answers, self.answers)
        rows["same_tool_calls"] = _share_of(self.same_tool_calls, self.tool_calls)
        if self.unfinished_answers:
            rows["unfinished_answers"] = str(self.unfinished_answers)
        return rows

    def __repr__(self) -> str:
        return text_table(self.summary())

    def _repr_html_(self) -> str:
        figures = super()._repr_html_()
        if not self.worst:
            return figures
        rows = [(each.asked, each.reference, each.model) for each in self.worst]
        return figures + html_table([("asked", "reference", "model"), *rows], "The worst answers")


def _share_of(share: float | None, count: int) -> str:
    if share is None:
        return "0 of 0"
    return f"{round(share * count)} of {count} ({share:.1%})"
