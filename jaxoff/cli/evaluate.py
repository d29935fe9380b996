"""`jaxoff evaluate`."""

import io
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, replace
from typing import Annotated, Any, NamedTuple

import typer

import jaxoff
from jaxoff.cli.arguments import MODEL_HELP, SAMPLING, Adapter, Revision, load_model
from jaxoff.cli.by_torch import torch_engine
from jaxoff.cli.differences import side_by_side
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.gate import (
    MaxKL,
    check_max_kl,
    check_min_share,
    enforce_max_kl,
    enforce_min_share,
)
from jaxoff.cli.ladder import ModelSource
from jaxoff.cli.output import Output
from jaxoff.core.checks import check_integer
from jaxoff.core.config import Config, Offload
from jaxoff.core.display import text_columns, text_table
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes


class Figures(NamedTuple):
    """Of one model: `record` for programs, and for people a table's `rows` and what follows it."""

    record: dict[str, Any]
    rows: dict[str, str]
    paragraphs: Sequence[str] = ()


@takes_config(*SAMPLING, "engine", "offload", "parallel")
def evaluate(
    model: Annotated[
        list[str], typer.Argument(help=f"{MODEL_HELP} Several are compared.", metavar="MODEL...")
    ],
    cfg: Config,
    output: Output,
    tasks: Annotated[
        str | None, option("lm-eval's tasks, or their YAML files, with commas between.")
    ] = None,
    reference: Annotated[
        str | None, option("The full-precision model, for KL and top-1 agreement.")
    ] = None,
    answers: Annotated[
        bool,
        option(
            "--data is chats: measure the assistant's turns alone, and how many of the reference's "
            "answers and tool calls MODEL would write too.",
            "--answers",
            panel="Answers",
        ),
    ] = False,
    max_new_tokens: Annotated[
        int | None, option("The most tokens of an answer. By default, 256.", panel="Answers")
    ] = None,
    min_same_answers: Annotated[
        float | None,
        option("Exit with 1 if a smaller share is the same.", panel="Answers", metavar="X"),
    ] = None,
    min_same_tool_calls: Annotated[
        float | None, option("The same for the tool calls.", panel="Answers", metavar="X")
    ] = None,
    max_kl: MaxKL = None,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Measure perplexity on --data, or scores on --tasks. All of either is used unless --samples is
    given.

    Several models are measured on the same samples, and printed side by side.
    """
    if (cfg.data is None) == (tasks is None) or (tasks and reference):
        raise JaxoffError("Give either --data, perhaps with --reference, or --tasks.")
    check_max_kl(max_kl)
    if max_kl is not None and not reference:
        raise JaxoffError("--max-kl needs --reference, the model from which the KL is measured.")
    least_shares = {"same_answers": min_same_answers, "same_tool_calls": min_same_tool_calls}
    _check_answer_flags(answers, bool(reference), max_new_tokens, least_shares)
    if len(model) > 1 and (adapter or revision):
        raise JaxoffError(
            "--adapter and --revision are for a single MODEL. An adapter may be one of several "
            "itself."
        )
    if tasks is not None:
        _check_on_one_device(cfg)
    sources = [ModelSource(name, revision, adapter) for name in model]
    engine = torch_engine(
        cfg, *sources, *([ModelSource(reference, None, None)] if reference else [])
    )
    if engine and tasks is not None:
        raise JaxoffError(
            "--tasks needs a built-in family. Give the folder to lm-eval itself, or use --data."
        )
    load = engine.open_model if engine else load_model
    models = [(name, load(name, cfg, revision, adapter)) for name in model]
    if tasks is None:
        opened = load(reference, cfg) if reference else None
        figures = _measure_on_data(engine, models, opened, cfg, answers, max_new_tokens, output)
    else:
        figures = [_score_on_tasks(params, tasks.split(","), cfg, output) for _, params in models]
    _print_figures(models, figures, tasks is not None, output)

    def by_model(key: str) -> dict[str, float | None]:
        return {name: each.record.get(key) for name, each in zip(model, figures, strict=True)}

    enforce_max_kl(by_model("kl"), max_kl)
    for key, least in least_shares.items():
        enforce_min_share(_gate_flag(key), by_model(key), least)


def _gate_flag(figure: str) -> str:
    return f"--min-{figure.replace('_', '-')}"


def _check_answer_flags(
    answers: bool,
    has_reference: bool,
    max_new_tokens: int | None,
    least_shares: Mapping[str, float | None],
) -> None:
    if answers and not has_reference:
        raise JaxoffError(
            "--answers needs chats as --data, and --reference, whose answers are compared."
        )
    check_integer("--max-new-tokens", max_new_tokens, 1, also=[None])
    gates = {_gate_flag(key): least for key, least in least_shares.items()}
    for flag, least in gates.items():
        check_min_share(flag, least)
    for flag, value in (gates | {"--max-new-tokens": max_new_tokens}).items():
        if value is not None and not answers:
            raise JaxoffError(f"{flag} is for the comparison of answers. Add --answers.")


def _print_figures(
    models: Sequence[tuple[str, Any]],
    figures: Sequence[Figures],
    are_of_tasks: bool,
    output: Output,
) -> None:
    """Those of several models stand side by side."""
    paragraphs = [paragraph for each in figures for paragraph in each.paragraphs]
    if len(models) == 1:
        table = text_table(figures[0].rows)
        output.print_result(figures[0].record, "\n\n".join([table, *paragraphs]))
        return
    records = []
    columns = []
    for (name, params), (record, rows, _) in zip(models, figures, strict=True):
        scores = {"tasks": record} if are_of_tasks else record
        records.append({"model": name, "bytes": params.nbytes} | scores)
        columns.append({"model": name, "size": format_bytes(params.nbytes)} | rows)
    output.print_result(records, "\n\n".join([text_columns(columns), *paragraphs]))


def _measure_on_data(
    engine: Any,
    models: Sequence[tuple[str, Any]],
    reference: Any,
    cfg: Config,
    answers: bool,
    max_new_tokens: int | None,
    output: Output,
) -> list[Figures]:
    from jaxoff.jobs import evaluate as for_families

    jobs = engine or for_families
    with output.show_events() as listener:
        cfg = replace(cfg, on_event=listener)
        if answers:
            results = jobs.evaluate_answers(models, reference, cfg, max_new_tokens)
        else:
            results = jobs.evaluate_models(models, reference, cfg)
    figures = []
    for (name, _), result in zip(models, results, strict=True):
        record = {key: value for key, value in asdict(result).items() if value is not None}
        paragraphs = side_by_side(name, result.worst) if answers else []
        figures.append(Figures(record, result.summary(), paragraphs))
    return figures


def _check_on_one_device(cfg: Config) -> None:
    from jaxoff.parallel.hosts import is_multiprocess

    if cfg.parallel is not None or cfg.offload != Offload() or is_multiprocess():
        raise JaxoffError(
            "--tasks runs in PyTorch on one device. Leave out the flags for memory and devices."
        )


def _score_on_tasks(
    params: "jaxoff.Params", tasks: list[str], cfg: Config, output: Output
) -> Figures:
    from jaxoff.jobs.lm_eval_tasks import task_scores

    # lm-eval has no switch for its bars.
    with redirect_stderr(io.StringIO()) if output.quiet else nullcontext():
        scores = task_scores(params, tasks, cfg.samples, cfg.seed)
    rows = {
        f"{task} {name}": f"{value:.4g}"
        for task, own in scores.items()
        for name, value in own.items()
    }
    return Figures(scores, rows)
