"""Perplexity, and the distance from a reference model."""

from collections.abc import Sequence
from typing import Any

from jaxoff.core.checks import check_choice
from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.core.settings import Auto
from jaxoff.data.selection import check_length, select_samples
from jaxoff.data.sources import Data
from jaxoff.jobs.answering import FamilyRunner
from jaxoff.jobs.answers import compare_answers
from jaxoff.jobs.arguments import as_params, check_comparable, machine_for
from jaxoff.jobs.comparison import check_same_tokens
from jaxoff.jobs.evaluate_custom import evaluate_custom
from jaxoff.jobs.scoring_walk import Compared
from jaxoff.models.custom.sequential import is_own_code
from jaxoff.models.params import Params, check_not_torch, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.runtime.agreement import AnswerEvaluation
from jaxoff.runtime.identity import check_finite
from jaxoff.runtime.scoring import Evaluation, score

DEFAULT_LENGTH = 2048


def evaluate(
    params: Any,
    data: Any,
    *,
    reference: Any = None,
    answers: bool = False,
    max_new_tokens: int | None = None,
    model: Any = None,
    logits: bool = False,
    column: str | None = None,
    samples: int | Auto = "auto",
    seq_len: int | Auto = "auto",
    seed: int = 0,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Any:
    """Perplexity on `data`; with a `reference`, also the KL's figures and top-1 agreement.

    For pairs, of the targets only. A model of your own gets the relative error of its outputs.

    Args:
        params: `Params`, an NNX module, or any tree that `model` describes. So is `reference`.
        data: in any form that `Config.data` takes.
        answers: `data` is chats. The figures are then of the assistant's turns alone, and tell what
            share of the reference's greedy answers and tool calls the model would write too.
        max_new_tokens: the most that the reference writes of an answer. By default, 256.
        model: as `Config.model`; or a Linen module, or a function (params, x), for the whole model.
        logits: the last axis of your own model's output holds logits, which adds the KL and top-1
            agreement.
        column: as `Config.column`.
        samples: "auto" is all of the data, in consecutive windows. A number draws so many, by
            `seed`.
        seq_len: "auto" is 2048 tokens, or 8192 for `answers`, or the model's positions if it has
            fewer.
    """
    check_choice("answers", answers, [True, False])
    check_choice("logits", logits, [True, False])
    cfg = Config(data=data, model=model, column=column, samples=samples, seq_len=seq_len, seed=seed)
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    if max_new_tokens is not None and not answers:
        raise JaxoffError("max_new_tokens bounds the reference's answers. Add answers=True.")
    if is_own_code(model, params):
        if answers:
            raise JaxoffError("answers is True, and applies only to the built-in model families.")
        return evaluate_custom(params, reference, cfg, logits)
    models = [("the model", _as_family(params, cfg, "params"))]
    if reference is not None:
        reference = _as_family(reference, cfg, "reference")
    if not answers:
        return evaluate_models(models, reference, cfg)[0]
    if reference is None:
        raise JaxoffError("answers=True needs reference=, the model whose answers are compared.")
    return evaluate_answers(models, reference, cfg, max_new_tokens)[0]


def evaluate_models(
    models: Sequence[tuple[str, Params]], reference: Params | None, cfg: Config
) -> list[Evaluation]:
    """Of named models, on the same samples.

    The data is read once, and the reference is walked once.
    """
    compared = _checked(models, reference)
    first = models[0][1]
    machine = machine_for(first, cfg)
    length = min(DEFAULT_LENGTH, *(params.architecture.positions.trained for _, params in models))
    data = Data(cfg.data, cfg.column, cfg.offload.host_memory)
    chosen, _ = select_samples(first, data, cfg.samples, cfg.seq_len, cfg.seed, None, length)
    for other in compared.everyone[1:]:
        check_same_tokens(chosen, models[0], other)
        check_length(other[1].architecture.positions, chosen.length, "seq_len")
    check_finite(*(params for _, params in compared.everyone))
    hosts.check_same(chosen.fingerprint, "data")
    return compared.score(machine.reserving(chosen.nbytes), chosen, score)


def evaluate_answers(
    models: Sequence[tuple[str, Params]], reference: Params, cfg: Config, max_new_tokens: int | None
) -> list[AnswerEvaluation]:
    """Of named models. The reference writes its answers once for all of them."""
    runner = FamilyRunner(machine_for(models[0][1], cfg), _checked(models, reference))
    return compare_answers(runner, models, reference, cfg, max_new_tokens)


def _checked(models: Sequence[tuple[str, Params]], reference: Params | None) -> Compared:
    for _, params in models:
        checked_leaves(params)
        params.architecture.check_predicts_tokens("evaluate")
        if reference is not None:
            check_comparable(params, reference)
    return Compared(models, reference)


def _as_family(tree: Any, cfg: Config, name: str) -> Params:
    check_not_torch(tree)
    if cfg.model is None and not isinstance(tree, Params):
        raise JaxoffError(
            f"{name} is a {type(tree).__name__}; expected Params, as from jaxoff.load(source). "
            "For a tree of your own, give what runs it as model=: a Linen module, a function "
            "(params, x), or an Architecture.sequential."
        )
    return as_params(tree, cfg)
