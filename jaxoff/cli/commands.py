"""The `jaxoff` command. Each subcommand parses, calls the API and prints: results on stdout, all
else on stderr.

JAX is imported inside the subcommands, so that help and usage errors come at once.
"""

from typing import Annotated

import typer

import jaxoff
from jaxoff.cli.cache import cache
from jaxoff.cli.evaluate import evaluate
from jaxoff.cli.export import export
from jaxoff.cli.finetune import finetune
from jaxoff.cli.generate import generate
from jaxoff.cli.inspection import inspect
from jaxoff.cli.lora_ga import lora_ga
from jaxoff.cli.quantize import plan, quantize
from jaxoff.cli.repeats import CommandWithoutRepeats
from jaxoff.cli.tune import tune

app = typer.Typer(
    help="Quantize language models block by block in JAX, and take them back to PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (
    quantize,
    plan,
    tune,
    finetune,
    lora_ga,
    cache,
    evaluate,
    generate,
    export,
    inspect,
):
    app.command(cls=CommandWithoutRepeats)(_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(jaxoff.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass
