"""`generate` for a model that its own PyTorch code runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.generation import Generation
from jaxoff.data.tools import TemplateOptions
from jaxoff.jobs.continuation import Continuation
from jaxoff.jobs.generate import MAX_NEW_TOKENS, read_prompts
from jaxoff.models.tasks import Ids, Rows
from jaxoff.models.text_model import special_tokens
from jaxoff.runtime.machine import Machine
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
    for_template: TemplateOptions,
    on_text: Callable[[str], object] | None = None,
) -> list[str]:
    """For each text or chat in turn, since not every model computes rightly beside padding."""
    if not (model.generates and model.reads_tokens):
        raise JaxoffError(f"A {model.class_name} does not write text after a text.")
    if settings.generation_config:
        settings = settings.fill_from(model.assets.generation_config)
    rows, _, _ = read_prompts(list(prompts), model, for_template)
    count = settings.max_new_tokens or MAX_NEW_TOKENS
    options: dict[str, Any] = {"repetition_penalty": settings.repetition_penalty or 1.0}
    if settings.temperature:
        options |= {"do_sample": True, "temperature": settings.temperature}
        options |= {"top_k": settings.top_k or 0, "top_p": settings.top_p or 1.0}
    stop = settings.stop or ()
    with ready_to_write(machine_of(cfg), model, rows, count, **options), torch.random.fork_rng():
        torch.manual_seed(cfg.seed)
        return [
            _continue(model, row, count, stop, "tools" in for_template, on_text) for row in rows
        ]


@contextmanager
def ready_to_write(
    machine: Machine, model: TorchModel, prompts: Rows, count: int, **settings: Any
) -> Iterator[None]:
    """Within it, `write_after` gives up to `count` tokens, by transformers' `settings`."""
    sizes = Sizes.of(model, find_layers(model)[0])
    placed = place_whole(machine, sizes, sizes.scoring(max(map(len, prompts)) + count))
    with (
        model.weights.supplied(Supply(machine.compute, weight_room(placed))),
        generating(model, plain_settings(model, max_new_tokens=count, **settings)),
    ):
        yield


def write_after(
    model: TorchModel, prompt: Ids, has_ended: Callable[[np.ndarray], bool]
) -> np.ndarray:
    """The new tokens. `has_ended` sees all of them after each."""
    written: list[int] = []

    def watch(ids: torch.Tensor, scores: Any, **others: Any) -> torch.Tensor:
        written.append(int(ids[0, -1]))
        return torch.tensor([has_ended(np.array(written))], device=ids.device)

    ids = torch.tensor([list(prompt)], device=model.weights.device)
    model.module.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        stopping_criteria=transformers.StoppingCriteriaList([watch]),
    )
    return np.array(written)


def _continue(
    model: TorchModel,
    prompt: Sequence[int],
    count: int,
    stop: Sequence[str],
    keeps_special: bool,
    on_text: Callable[[str], object] | None,
) -> str:
    context = list(prompt) if model.text_side.task.continues_prompt else []
    endings = special_tokens(model, "eos_token_id")
    text = Continuation(model.assets.required_tokenizer(), context, endings, stop, keeps_special)

    def has_ended(written: np.ndarray) -> bool:
        is_over = text.find_end(written)
        if on_text and (piece := text.take_piece(written, len(written) == count)):
            on_text(piece)
        return is_over

    return text.read_text(write_after(model, prompt, has_ended))
