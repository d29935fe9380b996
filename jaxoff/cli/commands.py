"""The `jaxoff` command. It parses, calls the API and prints: results on stdout, all else on stderr.

JAX is imported inside the commands, so that help and usage errors come at once.
"""

import json
import math
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxoff
from jaxoff.cli import cluster
from jaxoff.cli.console import show_events
from jaxoff.cli.flags import option, takes_config
from jaxoff.core.checks import check_integer
from jaxoff.core.config import Config, Offload, work_root
from jaxoff.core.display import text_table
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note
from jaxoff.core.plots import check_can_draw
from jaxoff.core.sizes import format_bytes

app = typer.Typer(
    help="Quantize language models block by block in JAX, and take them back to PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


Model = Annotated[str, typer.Argument(help="A Hugging Face Hub id, a model's folder, or a GGUF file.", metavar="MODEL")]
Out = Annotated[Path, typer.Argument(help="The folder to write.", metavar="OUT")]
Revision = Annotated[str | None, option("A branch, tag or commit of a Hub model.")]
Adapter = Annotated[str | None, option("A PEFT LoRA adapter to merge into MODEL. MODEL may also be an adapter itself.")]
Overwrite = Annotated[bool, option("Replace a model that is already in OUT.", "--overwrite")]
Plot = Annotated[Path | None, option("Draw the run's figures into a PNG, SVG or PDF.", metavar="FILE")]
Json = Annotated[bool, option("Print JSON.", "--json")]
_SAMPLING = ("data", "column", "samples", "seq_len", "seed")


@app.command()
@takes_config()
def quantize(
    model: Model,
    out: Out,
    cfg: Config,
    adapter: Adapter = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
    plot: Plot = None,
) -> None:
    """Quantize MODEL, and write it to OUT. After a crash, the same command goes on from the last block.

    Without --data, the model writes its own calibration text.
    """
    from jaxoff.formats.destination import same_disk
    from jaxoff.formats.loading import load_shapes
    from jaxoff.jobs.arguments import as_params, run_for
    from jaxoff.jobs.workloads import workload_of
    from jaxoff.runtime.budget import return_freed_chunks
    from jaxoff.runtime.folders import bytes_in

    # Whatever is going to be refused is refused before the weights are downloaded.
    if plot is not None:
        check_can_draw(plot)
    shapes = as_params(load_shapes(model, revision, adapter), cfg)
    given, cfg, root = (
        cfg,
        replace(cfg, data=workload_of(run_for(shapes, cfg), shapes, cfg)),
        work_root(cfg.offload.dir),
    )

    def checked_plan(params: "jaxoff.Params") -> Any:
        planned = jaxoff.plan(params, cfg)
        journal_bytes = max(planned.journal_bytes - bytes_in(root), 0) if same_disk(root, out) else 0
        _check_out(out, given, params, overwrite, planned.output_bytes + journal_bytes)
        return planned

    planned, params = checked_plan(shapes), _load(model, cfg, revision, adapter)
    if (params.architecture, params.nbytes) != (shapes.architecture, shapes.nbytes):  # its config was not all true
        planned = checked_plan(params)
    if planned.placement.activations == "disk":
        return_freed_chunks()
    with show_events() as listener:
        for folder in params.assets.folders[1:]:
            listener(Note(f"Adapter: {folder}, merged into {params.assets.folders[0]}"))
        listener(Note(f"Plan: {planned.in_brief()}"))
        quantized = jaxoff.quantize(params, cfg, on_event=listener)
    _export(quantized, out, cfg.format, overwrite)
    _plot(quantized, plot)


@app.command()
@takes_config()
def plan(
    model: Model,
    cfg: Config,
    accelerator: Annotated[bool, option("Plan for a GPU that this machine lacks.", "--accelerator")] = False,
    adapter: Adapter = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show the memory, disk and time that `quantize` will take. No weights are downloaded."""
    from jaxoff.formats.loading import load_shapes

    planned = jaxoff.plan(load_shapes(model, revision, adapter), cfg, accelerator=accelerator)
    print(json.dumps(asdict(planned)) if as_json else repr(planned))


@app.command()
@takes_config(*_SAMPLING, "tuning", "training.batch_size", "training.validation", "format", "offload", "parallel")
def tune(
    model: Model,
    out: Out,
    cfg: Config,
    reference: Annotated[str | None, option("The full-precision model, for the KL loss.")] = None,
    e2e_epochs: Annotated[int, option("Passes over the samples.", panel="E2E-QP")] = 1,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Train the scales of a quantized MODEL end to end (E2E-QP), and write it to OUT.

    The loss is KL from --reference. Without a reference it is the next-token loss on --data.
    """
    from jaxoff.formats.exporting import checked_export
    from jaxoff.formats.registry import meant_format
    from jaxoff.parallel.hosts import run_on_first

    check_integer("--e2e-epochs", e2e_epochs, 1)
    params, teacher = _load(model, cfg, revision), _load(reference, cfg) if reference else None
    _check_out(out, cfg, teacher or params, overwrite, 0)
    run_on_first(lambda: checked_export(params, out, meant_format(cfg.format, params), overwrite))
    with show_events() as listener:
        tuned = jaxoff.tune(params, replace(cfg, e2e_epochs=e2e_epochs), teacher, on_event=listener)
    _export(tuned, out, cfg.format, overwrite)


@app.command("lora-ga")
@takes_config()
def lora_ga(
    model: Model,
    out: Out,
    cfg: Config,
    rank: Annotated[int, option("Of each adapter.")] = 8,
    alpha: Annotated[float, option("The adapter is scaled by alpha / sqrt(rank).")] = 16,
    gamma: Annotated[float, option("A larger one makes the adapter smaller.")] = 16,
    target: Annotated[
        list[str] | None, option("A glob on layer names, or such as q_proj. May be repeated. By default, all.")
    ] = None,
    quantize_base: Annotated[bool, option("Quantize the base, as the other flags say.", "--quantize-base")] = False,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Start LoRA adapters from the gradients on --data. OUT gets a PEFT adapter, and its base in OUT/base."""
    from jaxoff.formats.destination import is_unfinished
    from jaxoff.models.names import flatten

    params = _load(model, cfg, revision)
    dense_bytes = 4 * sum(leaf.size for leaf in flatten(params).values())
    size = jaxoff.plan(params, cfg).output_bytes if quantize_base else dense_bytes
    for folder in (out, out / "base"):
        _check_out(folder, cfg, params, overwrite or is_unfinished(out.expanduser()), size)
    with show_events() as listener:
        options: dict[str, Any] = {"rank": rank, "alpha": alpha, "gamma": gamma, "targets": target or "*"}
        result = jaxoff.lora_ga(params, cfg, **options, quantize_base=quantize_base, on_event=listener)
    result.save(out, cfg.format, overwrite=overwrite)
    loading = f"AutoPeftModel{params.architecture.auto_suffix}.from_pretrained({str(out)!r}, is_trainable=True)"
    print(text_table({"wrote": f"{out}: {result!r}", "load it": loading}))


@app.command()
@takes_config("offload.dir")
def cache(
    cfg: Config, clean: Annotated[bool, option("Remove those that no running job holds.", "--clean")] = False
) -> None:
    """List the work folders of jobs that are running, or stopped, or were never exported."""
    from jaxoff.runtime import folders

    root = work_root(cfg.offload.dir)
    found = folders.work_folders(root)
    for folder in found:
        state = "removed" if clean and folders.remove(folder.path) else folder.state
        print(f"{folder.path}  {folder.model}  {format_bytes(folder.nbytes)}  {state}")
    if not found:
        print(f"No work folders in {root}.", file=sys.stderr)


@app.command()
@takes_config(*_SAMPLING, "offload", "parallel")
def evaluate(
    model: Model,
    cfg: Config,
    tasks: Annotated[str | None, option("lm-eval's tasks, or their YAML files, with commas between.")] = None,
    reference: Annotated[str | None, option("The full-precision model, for KL and top-1 agreement.")] = None,
    adapter: Adapter = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity on --data, or scores on --tasks. All of either is used unless --samples is given."""
    if (cfg.data is None) == (tasks is None) or (tasks and reference):
        raise JaxoffError("Give either --data, perhaps with --reference, or --tasks.")
    if tasks is not None:
        from jaxoff.jobs.lm_eval_tasks import task_scores
        from jaxoff.parallel.hosts import is_multiprocess

        if cfg.parallel is not None or cfg.offload != Offload() or is_multiprocess():
            raise JaxoffError("--tasks runs in PyTorch on one device. Leave out the flags for memory and devices.")
        scores = task_scores(_load(model, cfg, revision, adapter), tasks.split(","), cfg.samples, cfg.seed)
        rows = {f"{task} {name}": f"{value:.4g}" for task, own in scores.items() for name, value in own.items()}
        print(json.dumps(scores) if as_json else text_table(rows))
        return
    with show_events() as listener:
        params, teacher = _load(model, cfg, revision, adapter), _load(reference, cfg) if reference else None
        options = _fields(cfg, *_SAMPLING, "offload", "parallel")
        result = jaxoff.evaluate(params, reference=teacher, on_event=listener, **options)
    figures = {name: value for name, value in asdict(result).items() if value is not None}
    if as_json:  # which has no word for a perplexity that overflows
        figures = {name: value if math.isfinite(value) else None for name, value in figures.items()}
    print(json.dumps(figures) if as_json else text_table(result.summary()))


@app.command()
@takes_config("seed", "offload", "parallel")
def generate(
    model: Model,
    cfg: Config,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    max_new_tokens: Annotated[int, option("The most tokens to write.")] = 32,
    temperature: Annotated[float, option("0 is greedy.")] = 0.0,
    chat: Annotated[bool, option("Send PROMPT as a user's message, through the chat template.", "--chat")] = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Print what the model writes after PROMPT."""
    params = _load(model, cfg, revision, adapter)
    message = [{"role": "user", "content": prompt}] if chat else prompt
    options = _fields(cfg, "seed", "offload", "parallel")
    print(jaxoff.generate(params, message, max_new_tokens=max_new_tokens, temperature=temperature, **options))


@app.command()
@takes_config("format")
def export(
    model: Model,
    out: Out,
    cfg: Config,
    adapter: Adapter = None,
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model in another format."""
    _export(_load(model, cfg, revision, adapter), out, cfg.format, overwrite)


@app.command()
def inspect(model: Model, revision: Revision = None, as_json: Json = False, plot: Plot = None) -> None:
    """Show a model's size, its layers' grids, and the figures of the run that made it."""
    from jaxoff.cli.inspection import describe, describe_in_lines

    params = jaxoff.load(model, revision=revision)
    print(json.dumps(describe(params)) if as_json else "\n".join(describe_in_lines(params)))
    _plot(params, plot)


def _load(model: str, cfg: Config, revision: str | None = None, adapter: str | None = None) -> "jaxoff.Params":
    from jaxoff.formats.loading import load_with_scratch

    return load_with_scratch(model, revision, None, adapter, work_root(cfg.offload.dir))


def _fields(cfg: Config, *names: str) -> dict[str, Any]:
    return {name: getattr(cfg, name) for name in names}


def _check_out(out: Path, cfg: Config, model: "jaxoff.Params", overwrite: bool, size: int) -> None:
    """That it has room, and that writing it harms neither `model` nor any other input."""
    from jaxoff.formats.destination import check_destination, check_spares
    from jaxoff.parallel.hosts import run_on_first

    names = filter(None, [*(cfg.data if isinstance(cfg.data, list) else [cfg.data]), cfg.tokenizer])
    run_on_first(lambda: check_spares(out.expanduser(), filter(os.path.exists, (Path(x).expanduser() for x in names))))
    run_on_first(lambda: check_destination(out.expanduser(), model.assets.folders, overwrite, size))


def _plot(params: "jaxoff.Params", path: Path | None) -> None:
    if path is not None and cluster.prints():
        if params.report is None:
            raise JaxoffError("The model has no report to draw: jaxoff did not quantize it.")
        params.report.plot(path)


def _export(params: "jaxoff.Params", out: Path, format_name: str, overwrite: bool) -> None:
    from jaxoff.formats.card import loading_line
    from jaxoff.formats.gptq import GPTQ_FAMILIES
    from jaxoff.formats.registry import choose_format, meant_format
    from jaxoff.models.params import grids_of

    format_name = meant_format(format_name, params)
    folder = jaxoff.export(params, out, format_name, overwrite=overwrite)
    grids = grids_of(params)
    chosen = choose_format(format_name, params.architecture, grids).name
    weights = (path for path in folder.glob("*model*.*") if path.suffix in (".safetensors", ".gguf", ".msgpack"))
    size = sum(path.stat().st_size for path in weights)
    rows = {} if params.report is None else params.report.summary()
    rows["wrote"] = f"{out} ({chosen}, {format_bytes(size)})"
    if grids and (format_name, chosen) == ("auto", "dense") and params.architecture.family in GPTQ_FAMILIES:
        rows["note"] = "transformers alone loads this family only dense. For a small file, use --format gptq."
    print(text_table(rows | {"load it": loading_line(params, chosen, str(out))}))


def _print_version(asked: bool) -> None:
    if asked:
        print(jaxoff.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass
