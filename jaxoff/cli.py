"""The `jaxoff` command. It parses, calls the API and prints: results on stdout, all else on stderr.

JAX is imported inside the commands, so that help and usage errors come at once.
"""

import json
import os
import sys
import warnings
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxoff
from jaxoff.checks import check_choice
from jaxoff.config import FORMATS, METHODS, SKIP, Config
from jaxoff.console import watching
from jaxoff.errors import JaxoffError, JaxoffWarning
from jaxoff.sizes import format_bytes

app = typer.Typer(
    help="Quantize language models block by block in JAX, and take them back to PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def option(text: str, *names: str, panel: str | None = None, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=text, rich_help_panel=panel, metavar=metavar)


Model = Annotated[str, typer.Argument(help="A Hugging Face Hub id, or a model's folder.", metavar="MODEL")]
Out = Annotated[Path, typer.Argument(help="The folder to write.", metavar="OUT")]
Revision = Annotated[str | None, option("A branch, tag or commit of a Hub model.")]
Format = Annotated[str, option(f"{', '.join(FORMATS)}. auto is the smallest that transformers loads.")]
Overwrite = Annotated[bool, option("Replace a model that is already in OUT.", "--overwrite")]
Json = Annotated[bool, option("Print JSON.", "--json")]
Data = Annotated[
    list[str] | None,
    option("A text, JSON(L), CSV, Parquet or .npy file, or a Hub data set. May be repeated.", panel="Data"),
]
Samples = Annotated[str, option("How many samples to draw.", panel="Data", metavar="N|auto")]
SeqLen = Annotated[str, option("Tokens per sample.", panel="Data", metavar="N|auto")]
Seed = Annotated[int, option("Seeds every random choice.")]


@app.command()
def quantize(
    model: Model,
    out: Out,
    bits: Annotated[int, option("2 to 8.", panel="Grid")] = 8,
    group_size: Annotated[str, option("Input rows per scale.", panel="Grid", metavar="N|channel|auto")] = "auto",
    symmetric: Annotated[
        bool | None, option("Symmetric, unless the recipe says otherwise.", "--symmetric/--asymmetric", panel="Grid")
    ] = None,
    rule: Annotated[
        list[str] | None, option("'GLOB:skip' or 'GLOB:bits=8,group_size=32'. May be repeated.", panel="Grid")
    ] = None,
    method: Annotated[str, option(f"{', '.join(METHODS)}.")] = "block_ap",
    recipe: Annotated[str | None, option("efficientqat: Block-AP with the paper's settings.")] = None,
    data: Data = None,
    samples: Samples = "auto",
    seq_len: SeqLen = "auto",
    tokenizer: Annotated[str | None, option("A Hub id or folder, if MODEL has none.", panel="Data")] = None,
    seed: Seed = 0,
    epochs: Annotated[int | None, option("Passes over the samples, for each block.", panel="Block-AP")] = None,
    batch_size: Annotated[int | None, option("Samples per step.", panel="Block-AP")] = None,
    weight_lr: Annotated[float | None, option("Adam's rate for the weights.", panel="Block-AP")] = None,
    quant_lr: Annotated[float | None, option("Its rate for scales and zero points.", panel="Block-AP")] = None,
    validation: Annotated[float | None, option("The share of samples held out.", panel="Block-AP")] = None,
    early_stop: Annotated[int | None, option("Stop after so many epochs without gain.", panel="Block-AP")] = None,
    init: Annotated[str | None, option("Start from: solve, rtn.", panel="Block-AP")] = None,
    loss: Annotated[str | None, option("relative, mse.", panel="Block-AP")] = None,
    units: Annotated[str | None, option("What the rates apply to: grid, raw.", panel="Block-AP")] = None,
    format: Format = "auto",
    revision: Revision = None,
    overwrite: Overwrite = False,
) -> None:
    """Quantize MODEL, and write it to OUT. Without --data, the model writes its own calibration text."""
    check_choice("--recipe", recipe, [None, "efficientqat"])
    base = Config.efficientqat(bits) if recipe else Config(bits=bits)
    training = _given(
        epochs=epochs,
        batch_size=batch_size,
        weight_lr=weight_lr,
        quant_lr=quant_lr,
        validation=validation,
        early_stop=early_stop,
        init=init,
        loss=loss,
        units=units,
    )
    settings = _given(
        group_size=_value(group_size),
        symmetric=symmetric,
        rules=[_rule(text) for text in rule or ()],
        method=method,
        format=format,
        data=_data(data),
        samples=_value(samples),
        seq_len=_value(seq_len),
        seed=seed,
        tokenizer=tokenizer,
    )
    cfg = replace(base, training=replace(base.training, **training), **settings)

    from jaxoff.formats.destination import check_destination
    from jaxoff.formats.exporting import export_bytes
    from jaxoff.quantization import schemes_for

    check_destination(out, Path(model).resolve(), overwrite, 0)  # before a download of gigabytes
    params = jaxoff.load(model, revision=revision)
    check_destination(out, params.assets.folder, overwrite, export_bytes(params, schemes_for(params, cfg), format))
    with watching() as listener:
        quantized = jaxoff.quantize(params, replace(cfg, on_event=listener))
    _export(quantized, out, format, overwrite)


@app.command()
def evaluate(
    model: Model,
    data: Data,
    reference: Annotated[str | None, option("The full-precision model, for KL and top-1 agreement.")] = None,
    samples: Samples = "auto",
    seq_len: SeqLen = "auto",
    seed: Seed = 0,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Measure perplexity, on all of the data unless --samples is given."""
    with watching() as listener:
        result = jaxoff.evaluate(
            jaxoff.load(model, revision=revision),
            _data(data),
            reference=jaxoff.load(reference) if reference else None,
            samples=_value(samples),
            seq_len=_value(seq_len),
            seed=seed,
            on_event=listener,
        )
    figures = _given(**asdict(result))
    if as_json:
        print(json.dumps(figures))
    else:
        _print_table({name: f"{value:.5g}" if name != "tokens" else value for name, value in figures.items()})


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    max_new_tokens: Annotated[int, option("The most tokens to write.")] = 32,
    temperature: Annotated[float, option("0 is greedy.")] = 0.0,
    chat: Annotated[bool, option("Send PROMPT as a user's message, through the chat template.", "--chat")] = False,
    seed: Seed = 0,
    revision: Revision = None,
) -> None:
    """Print what the model writes after PROMPT."""
    params = jaxoff.load(model, revision=revision)
    message = [{"role": "user", "content": prompt}] if chat else prompt
    print(jaxoff.generate(params, message, max_new_tokens=max_new_tokens, temperature=temperature, seed=seed))


@app.command()
def export(
    model: Model, out: Out, format: Format = "auto", revision: Revision = None, overwrite: Overwrite = False
) -> None:
    """Write a model in another format."""
    _export(jaxoff.load(model, revision=revision), out, format, overwrite)


@app.command()
def inspect(model: Model, revision: Revision = None, as_json: Json = False) -> None:
    """Show a model's size, its layers' schemes, and the figures of the run that made it."""
    from jaxoff.inspection import describe, describe_in_lines

    params = jaxoff.load(model, revision=revision)
    print(json.dumps(describe(params)) if as_json else "\n".join(describe_in_lines(params)))


def _export(params: "jaxoff.Params", out: Path, format_name: str, overwrite: bool) -> None:
    from jaxoff.formats.record import loading_line
    from jaxoff.formats.registry import choose_format
    from jaxoff.params import schemes_of

    folder = jaxoff.export(params, out, format_name, overwrite=overwrite)
    quantized = bool(schemes_of(params))
    chosen = choose_format(format_name, params.architecture, quantized).name
    size = sum(path.stat().st_size for path in folder.glob("model*.safetensors"))
    rows = {} if params.report is None else params.report.summary()
    rows["wrote"] = f"{out} ({chosen}, {format_bytes(size)})"
    if quantized and (format_name, chosen) == ("auto", "dense"):
        rows["note"] = "transformers alone loads this family only dense. For a small file, use --format gptq."
    _print_table(rows | {"load it": loading_line(params, chosen, str(out))})


def _print_table(rows: dict[str, Any]) -> None:
    width = max(map(len, rows))
    for label, value in rows.items():
        print(f"{label:<{width}}  {value}")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _value(text: str) -> Any:
    """A flag that is a number or a word. The settings check it."""
    words = {"true": True, "false": False}
    return int(text) if text.removeprefix("-").isdecimal() else words.get(text.lower(), text)


def _data(names: list[str] | None) -> Any:
    if not names:
        return None
    return names[0] if len(names) == 1 else [Path(name) for name in names]


def _rule(text: str) -> tuple[str, Any]:
    pattern, _, action = text.rpartition(":")
    settings = [item.partition("=") for item in action.split(",")]
    if not pattern or (action != SKIP and not all(value for _, _, value in settings)):
        raise JaxoffError(f"--rule is {text!r}; expected 'GLOB:skip', or the like of 'GLOB:bits=8,group_size=32'.")
    if action == SKIP:
        return pattern, SKIP
    return pattern, {name.strip().replace("-", "_"): _value(value.strip()) for name, _, value in settings}


def _print_version(asked: bool) -> None:
    if asked:
        print(jaxoff.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    # Otherwise transformers says that it misses PyTorch, which jaxoff does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    in_full = warnings.formatwarning

    def briefly(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> str:
        return f"Warning: {message}\n" if category is JaxoffWarning else in_full(message, category, *place, **more)

    warnings.formatwarning = briefly
    try:
        app()
    except JaxoffError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
