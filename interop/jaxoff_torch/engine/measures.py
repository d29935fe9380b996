"""How far a model's outputs are from a reference's, by the measure that suits it."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain

import jax
import numpy as np
import torch

from jaxoff.models.tasks import IGNORED
from jaxoff.runtime.distance import Distance, check_same_shape, distance_of
from jaxoff.runtime.scoring import Evaluation, TokenScores, evaluation_of, token_scores
from jaxoff_torch.engine.arrays import to_jax
from jaxoff_torch.engine.batches import Batch
from jaxoff_torch.engine.model import TorchModel

Outputs = tuple[Batch, torch.Tensor, torch.Tensor]  # the model's, and then the reference's
_TOKENS_AT_ONCE = 64
_LEAST_LOGIT = -1e30  # in place of minus infinity, whose differences are NaN


def measure(
    model: TorchModel, outputs: Iterable[Outputs], has_reference: bool
) -> Evaluation | Distance:
    """Without a reference, the model's output stands in its place."""
    outputs = iter(outputs)
    first = [next(outputs)]
    predicts_tokens = model.generates and first[0][0].labels is not None
    outputs = chain((first.pop() for _ in range(1)), outputs)
    if predicts_tokens:
        return evaluation_of(scores_by_sample(outputs), has_reference)
    return _distance(model, outputs)


def scores_by_sample(outputs: Iterable[Outputs]) -> Iterator[TokenScores]:
    for batch, *logits in outputs:
        check_same_shape(logits[0].shape, logits[1].shape)
        assert batch.labels is not None
        for row, labels in enumerate(batch.labels):
            # A model may put positions of its own before the tokens.
            (places,) = torch.nonzero(labels != IGNORED, as_tuple=True)
            shift = logits[0].shape[1] - len(labels)
            runs = [
                _score_run(labels[own], [each[row, own + shift] for each in logits])
                for own in places.split(_TOKENS_AT_ONCE)
            ]
            yield jax.tree.map(lambda *parts: np.hstack(parts), *runs)
        del logits


def _score_run(labels: torch.Tensor, logits: list[torch.Tensor]) -> TokenScores:
    padded = np.pad(labels.numpy(), (0, _TOKENS_AT_ONCE - len(labels)), constant_values=IGNORED)
    pieces = ([to_jax(each.clamp(min=_LEAST_LOGIT), _TOKENS_AT_ONCE)[None]] for each in logits)
    start = jax.numpy.int32(0)
    return jax.device_get(token_scores(jax.numpy.asarray(padded[None]), [start], *pieces))


def _distance(model: TorchModel, outputs: Iterable[Outputs]) -> Distance:
    def pairs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for _, own, reference in outputs:
            check_same_shape(own.shape, reference.shape)
            yield _as_rows(own), _as_rows(reference)

    embed = None if model.gives_logits else partial(_pooled, model)
    return distance_of(pairs(), model.gives_logits, embed)


def _as_rows(output: torch.Tensor) -> np.ndarray:
    return np.atleast_2d(output.detach().double().cpu().numpy())


def _pooled(model: TorchModel, states: np.ndarray) -> np.ndarray:
    """[samples, features]: as sentence-transformers pools this model's tokens, or their mean."""
    if states.ndim != 3:
        return states.reshape(len(states), -1)
    files = (
        data for name, data in model.assets.files.items() if name.endswith("Pooling/config.json")
    )
    settings = json.loads(next(files, b"{}"))
    if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
        return states[:, 0]
    if settings.get("pooling_mode_lasttoken") or settings.get("pooling_mode") == "lasttoken":
        return states[:, -1]
    return states.mean(axis=1)
