"""`jaxoff evaluate`."""

import io
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stderr
from dataclasses import asdict, replace
from typing import Annotated, Any

import typer

import jaxoff
from jaxoff.cli.arguments import MODEL_HELP, SAMPLING, Adapter, Revision, load_model, pick_fields
from jaxoff.cli.by_torch import torch_engine
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.gate import MaxKL, check_max_kl, enforce_max_kl
from jaxoff.cli.ladder import ModelSource
from jaxoff.cli.output import Output
from jaxoff.core.config import Config, Offload
from jaxoff.core.display import text_columns, text_table
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes

Figures = tuple[dict[str, Any], dict[str, str]]  # of one model: for programs, and for people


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
        figures = _measure_on_data(engine, models, opened, cfg, output)
    else:
        figures = [_score_on_tasks(params, tasks.split(","), cfg, output) for _, params in models]
    if len(models) == 1:
        output.print_result(figures[0][0], text_table(figures[0][1]))
    else:
        _print_side_by_side(models, figures, tasks is not None, output)
    kls = {name: record.get("kl") for name, (record, _) in zip(model, figures, strict=True)}
    enforce_max_kl(kls, max_kl)


def _print_side_by_side(
    models: Sequence[tuple[str, Any]],
    figures: Sequence[Figures],
    are_of_tasks: bool,
    output: Output,
) -> None:
    records = []
    columns = []
    for (name, params), (record, rows) in zip(models, figures, strict=True):
        scores = {"tasks": record} if are_of_tasks else record
        records.append({"model": name, "bytes": params.nbytes} | scores)
        columns.append({"model": name, "size": format_bytes(params.nbytes)} | rows)
    output.print_result(records, text_columns(columns))


def _measure_on_data(
    engine: Any,
    models: Sequence[tuple[str, Any]],
    reference: Any,
    cfg: Config,
    output: Output,
) -> list[Figures]:
    from jaxoff.jobs.evaluate import evaluate_models

    with output.show_events() as listener:
        if engine:
            results = engine.evaluate_models(models, reference, replace(cfg, on_event=listener))
        else:
            options = pick_fields(cfg, *SAMPLING, "offload", "parallel")
            results = evaluate_models(models, reference=reference, on_event=listener, **options)
    return [
        ({key: x for key, x in asdict(result).items() if x is not None}, result.summary())
        for result in results
    ]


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
    return scores, {
        f"{task} {name}": f"{value:.4g}"
        for task, own in scores.items()
        for name, value in own.items()
    }
