"""How far a model's outputs are from a reference's, by the measure that suits it."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import jax
import numpy as np
import torch

from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError
from jaxoff.models.tasks import IGNORED
from jaxoff.runtime.scoring import Evaluation, TokenScores, evaluation_of, token_scores
from jaxoff_torch.engine.arrays import to_jax
from jaxoff_torch.engine.batches import Batch
from jaxoff_torch.engine.model import TorchModel

Outputs = tuple[Batch, torch.Tensor, torch.Tensor]  # the model's, and then the reference's
_TOKENS_AT_ONCE = 64
_LEAST_LOGIT = -1e30  # in place of minus infinity, whose differences are NaN


@dataclass(frozen=True, repr=False)
class Distance(Summarized):
    """Of a model that writes no tokens. The figures that do not suit it are None.

    Attributes:
        relative_error: the norm of the outputs' difference, over that of the reference's.
        cosine: the mean over the samples, between their two embeddings.
        kl: KL(reference || model) between the classes' probabilities, in nats per prediction.
    """

    samples: int
    relative_error: float
    cosine: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None

    def summary(self) -> dict[str, str]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        return {name: f"{value:.5g}" for name, value in figures.items()}


def measure(
    model: TorchModel, outputs: Iterable[Outputs], has_reference: bool
) -> Evaluation | Distance:
    """Without a reference, the model's output stands in its place."""
    outputs = iter(outputs)
    first = [next(outputs)]
    predicts_tokens = model.generates and first[0][0].labels is not None
    outputs = chain((first.pop() for _ in range(1)), outputs)
    if predicts_tokens:
        return evaluation_of(_token_scores(outputs), has_reference)
    return _distance(model, outputs)


def _token_scores(outputs: Iterable[Outputs]) -> Iterator[TokenScores]:
    """For each sample."""
    for batch, *logits in outputs:
        _check_alike(*logits)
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
    samples = 0
    squares = np.zeros(2)
    figures: dict[str, list[torch.Tensor]] = {"cosine": [], "kl": [], "top1_agreement": []}
    for _, own, reference in outputs:
        _check_alike(own, reference)
        own, reference = torch.atleast_2d(own.double().cpu(), reference.double().cpu())
        samples += len(own)
        squares += [float((own - reference).square().sum()), float(reference.square().sum())]
        if not model.gives_logits:
            pooled = (_pooled(model, each) for each in (own, reference))
            figures["cosine"].append(torch.cosine_similarity(*pooled))
        elif own.shape[-1] > 1:
            logs, reference_logs = (each.log_softmax(-1) for each in (own, reference))
            figures["kl"].append((reference_logs.exp() * (reference_logs - logs)).sum(-1).flatten())
            figures["top1_agreement"].append((own.argmax(-1) == reference.argmax(-1)).flatten())
    means = {name: float(torch.cat(own).double().mean()) for name, own in figures.items() if own}
    return Distance(samples, float(np.sqrt(squares[0] / (squares[1] + 1e-300))), **means)


def _pooled(model: TorchModel, states: torch.Tensor) -> torch.Tensor:
    """[samples, features]: as sentence-transformers pools this model's tokens, or their mean."""
    if states.ndim != 3:
        return states.flatten(1)
    files = (
        data for name, data in model.assets.files.items() if name.endswith("Pooling/config.json")
    )
    settings = json.loads(next(files, b"{}"))
    if settings.get("pooling_mode_cls_token") or settings.get("pooling_mode") == "cls":
        return states[:, 0]
    if settings.get("pooling_mode_lasttoken") or settings.get("pooling_mode") == "lasttoken":
        return states[:, -1]
    return states.mean(dim=1)


def _check_alike(own: torch.Tensor, reference: torch.Tensor) -> None:
    if own.shape != reference.shape:
        raise JaxoffError(
            f"The model gives {list(own.shape)} and the reference {list(reference.shape)}, so they "
            "do not predict the same things. Pass the model that it was made from."
        )
