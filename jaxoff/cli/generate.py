"""`jaxoff generate`."""

from typing import Annotated

import typer

import jaxoff
from jaxoff.cli.arguments import Adapter, Model, Revision, load_model, pick_fields
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.output import Output
from jaxoff.core.config import Config


@takes_config("seed", "offload", "parallel")
def generate(
    model: Model,
    cfg: Config,
    output: Output,
    prompt: Annotated[str, typer.Argument(help="The text to continue.", metavar="PROMPT")],
    max_new_tokens: Annotated[int, option("The most tokens to write.")] = 32,
    temperature: Annotated[float, option("0 is greedy.")] = 0.0,
    chat: Annotated[bool, option("Send PROMPT as a user's message, through the chat template.", "--chat")] = False,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Print what the model writes after PROMPT."""
    params = load_model(model, cfg, revision, adapter)
    message = [{"role": "user", "content": prompt}] if chat else prompt
    options = pick_fields(cfg, "seed", "offload", "parallel")
    text = jaxoff.generate(params, message, max_new_tokens=max_new_tokens, temperature=temperature, **options)
    output.print_result({"text": text}, text)
