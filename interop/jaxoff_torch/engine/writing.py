"""What a model writes for its own calibration, through transformers' `generate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import transformers

from jaxoff.core.events import Listener, Progress, Task
from jaxoff.data.openings import Opening
from jaxoff.models.tasks import IGNORED, pad_rows
from jaxoff.models.text_model import special_tokens
from jaxoff_torch.engine.batches import Batch
from jaxoff_torch.engine.failures import explaining, quietly
from jaxoff_torch.engine.model import TorchModel

ANSWER_LENGTH = 64
_TOKEN_SETTINGS = ("bos_token_id", "pad_token_id", "decoder_start_token_id")


@contextmanager
def generating(model: TorchModel, settings: Any, remedy: str = "") -> Iterator[None]:
    """`generate` fills whatever it is not given from the model's own settings, so they give way."""
    own = model.module.generation_config
    model.module.generation_config = settings
    try:
        failure = f"{remedy} transformers cannot generate with this {model.class_name}".strip()
        with explaining(failure), quietly(), torch.no_grad():
            yield
    finally:
        model.module.generation_config = own


def plain_settings(model: TorchModel, **settings: Any) -> Any:
    """Greedy unless `settings` say otherwise, with nothing of the model's but its first tokens."""
    own = model.module.generation_config
    tokens = {key: getattr(own, key, None) for key in _TOKEN_SETTINGS}
    return transformers.GenerationConfig(**tokens | settings)


def write_texts(
    model: TorchModel,
    openings: Sequence[Opening],
    length: int,
    rows: int,
    seed: Sequence[int],
    notify: Listener,
) -> np.ndarray:
    """[texts, length]. Each goes on from its opening, at temperature 1 and past any ending."""
    begun, _ = pad_rows([opening.tokens for opening in openings], -1)
    generators = [np.random.default_rng([*seed, number]) for number in range(len(openings))]
    steps = length - 1

    def chooser(first: int) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
        def choose(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            place = ids.shape[1]
            own = slice(first, first + len(ids))
            draws = torch.tensor([[each.random()] for each in generators[own]], device=ids.device)
            sums = scores.softmax(-1).cumsum(-1)
            tokens = torch.searchsorted(sums, draws * sums[:, -1:]).clamp(max=scores.shape[1] - 1)
            if place < begun.shape[1]:
                forced = torch.tensor(begun[own, place, None], device=ids.device)
                tokens = torch.where(forced >= 0, forced, tokens)
            notify(Progress(Task.WRITING, first * steps + len(ids) * place, len(begun) * steps))
            return torch.zeros_like(scores).scatter_(1, tokens, 1)

        return choose

    parts = []
    remedy = "Give calibration text, by --data FILE with --own-share 0, since"
    with generating(model, plain_settings(model, max_new_tokens=steps), remedy):
        for first in range(0, len(begun), rows):
            ids = torch.tensor(begun[first : first + rows, :1]).to(model.weights.device).long()
            written = model.module.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                logits_processor=transformers.LogitsProcessorList([chooser(first)]),
            )
            parts.append(written.cpu().numpy())
    return np.concatenate(parts).astype(np.int32)


def write_answers(model: TorchModel, batch: Batch) -> np.ndarray:
    """[rows, length]: what follows the prompt, or a separate decoder's whole sequence."""
    settings = deepcopy(model.module.generation_config)
    settings.update(do_sample=False, num_beams=1, min_length=0, return_dict_in_generate=True)
    _, kwargs = batch.inputs_on(model.weights.device)
    with generating(model, settings):
        written = model.module.generate(
            **kwargs, max_new_tokens=ANSWER_LENGTH, return_dict_in_generate=True
        )
    sequences = written["sequences"].cpu().numpy()
    if model.module.config.is_encoder_decoder or "input_ids" not in kwargs:
        return sequences
    return sequences[:, kwargs["input_ids"].shape[1] :]


def with_answers(model: TorchModel, batch: Batch, answers: np.ndarray) -> list[Batch]:
    """A sample for each row, in which only the answer is to be predicted."""
    samples = []
    for row, answer in enumerate(answers):
        kwargs = dict(batch.kwargs)
        if len(answers) > 1:
            kwargs = {name: each[row : row + 1] for name, each in kwargs.items()}
        (ends,) = np.nonzero(np.isin(answer[1:], special_tokens(model, "eos_token_id")))
        tokens = torch.tensor(answer[None, : ends[0] + 2 if len(ends) else None]).long()
        if model.module.config.is_encoder_decoder or "input_ids" not in kwargs:
            name = "decoder_input_ids" if model.module.config.is_encoder_decoder else "input_ids"
            kwargs[name] = tokens[:, :-1]
            labels = tokens[:, 1:]
        else:
            prompt = kwargs["input_ids"]
            kwargs = {name: _lengthened(name, x, prompt, tokens) for name, x in kwargs.items()}
            labels = torch.nn.functional.pad(tokens, (prompt.shape[1] - 1, 1), value=IGNORED)
        samples.append(replace(batch, kwargs=kwargs, labels=labels, awaits_answer=False))
    return samples


def _lengthened(name: str, value: Any, prompt: torch.Tensor, answer: torch.Tensor) -> Any:
    """What has an entry for each token, as a mask does, goes on as it ended."""
    if name == "input_ids":
        return torch.cat([value, answer], dim=1)
    is_by_token = torch.is_tensor(value) and value.shape[:2] == prompt.shape
    if not is_by_token or name.startswith(("pixel", "image", "input_features")):
        return value
    return torch.cat([value, value[:, -1:].repeat_interleave(answer.shape[1], dim=1)], dim=1)
