"""`generate` for a model that its own PyTorch code runs."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.generation import Generation
from jaxoff.jobs.continuation import Continuation
from jaxoff.jobs.generate import MAX_NEW_TOKENS, read_prompts
from jaxoff.models.text_model import special_tokens
from jaxoff_torch.engine.layers import find_layers
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.needs import Sizes, place_whole, weight_room
from jaxoff_torch.engine.resolving import machine_of
from jaxoff_torch.engine.weights import Supply
from jaxoff_torch.engine.writing import generating, plain_settings


def generate(
    model: TorchModel,
    prompts: Sequence[Any],
    cfg: Config,
    settings: Generation,
    on_text: Callable[[str], object] | None = None,
) -> list[str]:
    """For each text or chat in turn, since not every model computes rightly beside padding."""
    if not (model.generates and model.reads_tokens):
        raise JaxoffError(f"A {model.class_name} does not write text after a text.")
    if settings.generation_config:
        settings = settings.fill_from(model.assets.generation_config)
    rows, _, _ = read_prompts(list(prompts), model)
    count = settings.max_new_tokens or MAX_NEW_TOKENS
    options: dict[str, Any] = {"repetition_penalty": settings.repetition_penalty or 1.0}
    if settings.temperature:
        options |= {"do_sample": True, "temperature": settings.temperature}
        options |= {"top_k": settings.top_k or 0, "top_p": settings.top_p or 1.0}
    machine = machine_of(cfg)
    sizes = Sizes.of(model, find_layers(model)[0])
    placed = place_whole(machine, sizes, sizes.scoring(max(map(len, rows)) + count))
    with (
        model.weights.supplied(Supply(machine.compute, weight_room(placed))),
        generating(model, plain_settings(model, max_new_tokens=count, **options)),
        torch.random.fork_rng(),
    ):
        torch.manual_seed(cfg.seed)
        return [_continue(model, row, count, settings.stop or (), on_text) for row in rows]


def _continue(
    model: TorchModel,
    prompt: Sequence[int],
    count: int,
    stop: Sequence[str],
    on_text: Callable[[str], object] | None,
) -> str:
    context = list(prompt) if model.text_side.task.continues_prompt else []
    endings = special_tokens(model, "eos_token_id")
    text = Continuation(model.assets.required_tokenizer(), context, endings, stop)
    written: list[int] = []

    def has_ended(ids: torch.Tensor, scores: Any, **others: Any) -> torch.Tensor:
        written.append(int(ids[0, -1]))
        is_over = text.find_end(np.array(written))
        if on_text and (piece := text.take_piece(np.array(written), len(written) == count)):
            on_text(piece)
        return torch.tensor([is_over], device=ids.device)

    ids = torch.tensor([list(prompt)], device=model.weights.device)
    model.module.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        stopping_criteria=transformers.StoppingCriteriaList([has_ended]),
    )
    return text.read_text(np.array(written))
