"""`jaxoff generate`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxoff
from jaxoff.cli.arguments import Adapter, Model, Revision, load_model, pick_fields
from jaxoff.cli.by_torch import torch_engine
from jaxoff.cli.flags import option, takes_config
from jaxoff.cli.ladder import ModelSource
from jaxoff.cli.output import Output
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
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
    tools: Annotated[
        Path | None, option("With --chat, offer the tools in this JSON file.", metavar="FILE")
    ] = None,
    chat_template_kwargs: Annotated[
        str | None, option("With --chat, the template's variables as an object.", metavar="JSON")
    ] = None,
    adapter: Adapter = None,
    revision: Revision = None,
) -> None:
    """Print what the model writes after PROMPT. The text of a single one is printed as it comes."""
    if not chat and (tools is not None or chat_template_kwargs is not None):
        raise JaxoffError(
            "--tools and --chat-template-kwargs are read by the chat template. Add --chat."
        )
    for_template = _read_template_flags(tools, chat_template_kwargs)
    batch = [[{"role": "user", "content": text}] if chat else text for text in prompt]
    is_streamed = len(batch) == 1 and not output.as_json
    on_text = output.print_piece if is_streamed else None
    if engine := torch_engine(cfg, ModelSource(model, revision, adapter)):
        opened = engine.open_model(model, cfg, revision, adapter)
        texts = engine.generate(opened, batch, cfg, generation, for_template, on_text)
    else:
        params = load_model(model, cfg, revision, adapter)
        options = pick_fields(cfg, "seed", "offload", "parallel")
        options["chat_template_kwargs"] = for_template
        options |= {name: value for name, value in asdict(generation).items() if value is not None}
        texts = jaxoff.generate(
            params, batch[0] if is_streamed else batch, on_text=on_text, **options
        )
    if is_streamed:
        output.print_piece("\n")
        return
    pairs = list(zip(prompt, texts, strict=True))
    records = [{"prompt": given, "text": text} for given, text in pairs]
    listing = "\n\n".join(f"> {given}\n{text}" for given, text in pairs)
    output.print_result(records if len(batch) > 1 else records[0], listing)


def _read_template_flags(tools: Path | None, variables: str | None) -> Mapping[str, Any]:
    from jaxoff.data.tools import read_tools, template_options

    try:
        parsed = None if variables is None else json.loads(variables)
    except (ValueError, RecursionError) as error:
        raise JaxoffError(
            f"--chat-template-kwargs is {variables!r}, which is not JSON: {error}. Expected the "
            """like of '{"enable_thinking": false}'."""
        ) from error
    return template_options(tools and read_tools(tools.expanduser()), parsed)
