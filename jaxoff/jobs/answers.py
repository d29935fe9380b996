"""Whether models would answer a file of chats just as their reference does.

The reference writes each answer greedily. A model would write the same if, reading that answer, it
ranks the reference's token first at every place. So one pass decides, and a model writes only the
few answers that are shown.
"""

import warnings
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxoff.core.checks import check_integer
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.settings import Auto
from jaxoff.data.calls import CallSyntax
from jaxoff.data.questions import Question, Questions, read_questions
from jaxoff.data.samples import Samples
from jaxoff.data.selection import check_length
from jaxoff.data.sources import Data
from jaxoff.data.tokenizing import Example
from jaxoff.data.training import TrainingEncoder
from jaxoff.jobs.comparison import check_same_tokens
from jaxoff.models.text_model import TextModel
from jaxoff.runtime.agreement import AnswerEvaluation, Difference
from jaxoff.runtime.scoring import TokenScores, evaluation_of

MAX_ANSWER_TOKENS = 256
_DEFAULT_LENGTH = 8192  # A list of tools alone may take thousands of tokens.
_SHOWN = 3
_REFERENCE = "the reference"


class Runner(Protocol):
    """Runs some models and their reference. A model goes by its index, and the reference last."""

    def prepare(self, examples: Sequence[Example], new_tokens: int) -> None:
        """Raise if the models cannot run on these, with so many more tokens each."""

    def write(
        self, index: int, prompts: Sequence[np.ndarray], count: int, endings: Collection[int]
    ) -> list[np.ndarray]:
        """Each prompt's greedy answer, which may go on past the first of the `endings`."""

    def score(self, examples: Sequence[Example]) -> list[list[TokenScores]]:
        """By model and then by example: one row, which has a score for each label."""


class _Answer(NamedTuple):
    """As the reference writes it."""

    question: Question
    tokens: np.ndarray
    is_call: bool


def compare_answers(
    runner: Runner,
    models: Sequence[tuple[str, TextModel]],
    reference: TextModel,
    cfg: Config,
    max_new_tokens: int | None,
) -> list[AnswerEvaluation]:
    """All are given the reference's prompts, so no model's figures depend on the other models."""
    check_integer("max_new_tokens", max_new_tokens, 1, also=[None])
    _check_chat_models([*models, (_REFERENCE, reference)])
    encoder = TrainingEncoder(reference, answers_only=True)
    count = max_new_tokens or MAX_ANSWER_TOKENS
    length = _length_for([reference, *(model for _, model in models)], cfg.seq_len)
    data = Data(cfg.data, cfg.column, cfg.offload.host_memory)
    found = read_questions(encoder, data, cfg.samples, cfg.seed, length, count)
    _check_same_prompts(found, models, reference)
    runner.prepare([*found.given, *(Example([], each.prompt) for each in found.questions)], count)
    endings = encoder.endings.stops

    def write(index: int, questions: Sequence[Question]) -> list[np.ndarray]:
        rows = runner.write(index, [each.prompt for each in questions], count, endings)
        return [_through_ending(row, endings) for row in rows]

    def spell(tokens: np.ndarray) -> str:
        ids = [token for token in tokens.tolist() if token not in endings]
        return encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    syntax = CallSyntax(encoder)
    answers = [
        _Answer(question, tokens, syntax.is_call(spell(tokens), question.tools))
        for question, tokens in zip(found.questions, write(-1, found.questions), strict=True)
    ]

    def show_worst(index: int, partings: Sequence[float | None]) -> tuple[Difference, ...]:
        differing = [
            (answer, kl) for answer, kl in zip(answers, partings, strict=True) if kl is not None
        ]
        worst = sorted(differing, key=lambda pair: (not pair[0].is_call, -pair[1]))[:_SHOWN]
        if not worst:
            return ()
        rewritten = write(index, [answer.question for answer, _ in worst])
        return tuple(
            Difference(
                where=answer.question.where,
                turn=answer.question.turn,
                asked=answer.question.asked,
                is_tool_call=answer.is_call,
                kl=kl,
                reference=spell(answer.tokens),
                model=spell(own),
            )
            for (answer, kl), own in zip(worst, rewritten, strict=True)
        )

    written = [Example(each.question.prompt, each.tokens) for each in answers]
    is_call = np.array([each.is_call for each in answers])
    results = []
    for index, scores in enumerate(runner.score([*written, *found.given])):
        of_written = scores[: len(written)]
        # Where the file has no answer, the reference's stands in for it.
        of_turns = scores[len(written) :] + [
            row
            for row, each in zip(of_written, found.questions, strict=True)
            if not each.is_answered
        ]
        partings = list(map(_kl_at_parting, of_written))
        is_same = np.array([kl is None for kl in partings])
        result = AnswerEvaluation(
            **vars(evaluation_of(of_turns, has_reference=True)),
            answers=len(answers),
            same_answers=float(is_same.mean()),
            tool_calls=int(is_call.sum()),
            same_tool_calls=float(is_same[is_call].mean()) if is_call.any() else None,
            unfinished_answers=sum(int(each.tokens[-1]) not in endings for each in answers),
            worst=show_worst(index, partings),
        )
        results.append(result)
    return results


def _kl_at_parting(scores: TokenScores) -> float | None:
    """The KL at the first place where the two models choose otherwise, if there is one.

    Both choices come from the same kind of pass. The written tokens came through a cache, whose
    rounding may break a near tie otherwise, so that by them a model could differ from itself.
    """
    (places,) = np.nonzero(np.ravel(scores.counted) > np.ravel(scores.agreed))
    return max(float(np.ravel(scores.kl)[places[0]]), 0.0) if len(places) else None


def _through_ending(tokens: np.ndarray, endings: Collection[int]) -> np.ndarray:
    (ends,) = np.nonzero(np.isin(tokens, list(endings)))
    return tokens[: ends[0] + 1] if len(ends) else tokens


def _length_for(models: Sequence[TextModel], seq_len: int | Auto) -> int:
    if seq_len == "auto":
        return min(_DEFAULT_LENGTH, *(model.text_side.positions.trained for model in models))
    for model in models:
        check_length(model.text_side.positions, seq_len, "seq_len")
    return seq_len


def _check_chat_models(models: Sequence[tuple[str, TextModel]]) -> None:
    for name, model in models:
        if not model.text_side.writes_text:
            raise JaxoffError(
                f"--answers (answers=) is for causal language models, and {name} is a "
                f"{model.text_side.class_name}. Leave it out."
            )


def _check_same_prompts(
    found: Questions, models: Sequence[tuple[str, TextModel]], reference: TextModel
) -> None:
    rows = [*(each.prompt for each in found.questions), *(each.ids for each in found.given)]
    # One prompt shows how text is split, and a row of all the distinct ids what each one means.
    distinct = np.unique(np.concatenate(rows))
    samples = Samples.of([Example([], row) for row in (rows[0], distinct)], reference)
    template = reference.assets.tokenizer.chat_template
    for name, model in models:
        check_same_tokens(samples, (_REFERENCE, reference), (name, model))
        if model.assets.has_tokenizer and model.assets.tokenizer.chat_template != template:
            message = (
                f"The chat template of {name} is not the reference's. Both are given the "
                "reference's prompts, so that difference is not measured."
            )
            warnings.warn(message, JaxoffWarning, stacklevel=1)
