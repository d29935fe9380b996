"""`jaxoff generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

import jaxoff
from jaxoff.cli.arguments import Adapter, Model, Revision, load_model, pick_fields
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.generation import Generation


@takes_config("seed", "offload", "parallel")
def generate(
    model: Model,
    prompt: Annotated[
        list[str],
        typer.Argument(help="The text to continue. Several are a batch.", metavar="PROMPT..."),
    ],
    cfg: Config,
    generation: Generation,
    output: Output,
    chat: Annotated[
        bool, option("Send PROMPT as a user's message, through the chat template.", "--chat")
    ] = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Print what the model writes after PROMPT. The text of a single one is printed as it comes."""
    params = load_model(model, cfg, revision, adapter)
    batch = [[{"role": "user", "content": text}] if chat else text for text in prompt]
    options = pick_fields(cfg, "seed", "offload", "parallel")
    options |= {name: value for name, value in asdict(generation).items() if value is not None}
    if len(batch) == 1 and not output.as_json:
        jaxoff.generate(params, batch[0], on_text=output.print_piece, **options)
        output.print_piece("\n")
        return
    pairs = list(zip(prompt, jaxoff.generate(params, batch, **options), strict=True))
    records = [{"prompt": given, "text": text} for given, text in pairs]
    listing = "\n\n".join(f"> {given}\n{text}" for given, text in pairs)
    output.print_result(records if len(batch) > 1 else records[0], listing)
