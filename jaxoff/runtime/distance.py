"""How far a model's outputs are from a reference's, where they are not the next token's logits."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError

_TINY = 1e-300


@dataclass(frozen=True, repr=False)
class Distance(Summarized):
    """The figures that do not suit the model are None.

    Attributes:
        relative_error: the norm of the outputs' difference, over that of the reference's.
        cosine: the mean over the samples, between their two embeddings.
        kl: KL(reference || model) between the classes' probabilities, in nats per prediction.
        top1_agreement: the share of predictions where both models rank the same class first.
    """

    samples: int
    relative_error: float
    cosine: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None

    def summary(self) -> dict[str, str]:
        figures = {name: value for name, value in vars(self).items() if value is not None}
        rows = {name: f"{value:.5g}" for name, value in figures.items()}
        return rows | {"samples": str(self.samples)}


def distance_of(
    outputs: Iterable[tuple[np.ndarray, np.ndarray]],
    are_logits: bool,
    embed: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Distance:
    """`outputs` are batches of the model's and the reference's, with the classes on the last axis.

    `embed` makes [samples, features] of such a batch, for the cosine.
    """
    samples = 0
    squares = np.zeros(2)
    totals: dict[str, np.ndarray] = {}
    for pair in outputs:
        own, reference = (np.asarray(each, np.float64) for each in pair)
        samples += len(own)
        # A class that both models rule out adds nothing, but its logits' difference is NaN.
        is_open = ~(np.isneginf(own) & np.isneginf(reference))
        kept = reference[is_open]
        squares += [np.square(own[is_open] - kept).sum(), np.square(kept).sum()]
        figures = {}
        if embed is not None:
            figures["cosine"] = _cosines(embed(own), embed(reference))
        if are_logits and own.shape[-1] > 1:
            figures["kl"] = _kls(own, reference)
            figures["top1_agreement"] = own.argmax(axis=-1) == reference.argmax(axis=-1)
        for name, values in figures.items():
            totals[name] = totals.get(name, 0) + np.array([values.sum(), values.size])
    means = {name: float(total / count) for name, (total, count) in totals.items()}
    return Distance(samples, float(np.sqrt(squares[0] / (squares[1] + _TINY))), **means)


def check_same_shape(own: tuple[int, ...], reference: tuple[int, ...]) -> None:
    if own != reference:
        raise JaxoffError(
            f"The model gives {list(own)} and the reference {list(reference)}, so they do not "
            "predict the same things. Pass the model that it was made from."
        )


def _cosines(own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(own, axis=-1) * np.linalg.norm(reference, axis=-1)
    return (own * reference).sum(axis=-1) / (norms + _TINY)


def _kls(own: np.ndarray, reference: np.ndarray) -> np.ndarray:
    logs = _log_softmax(own)
    reference_logs = _log_softmax(reference)
    is_possible = ~np.isneginf(reference_logs)
    gaps = np.subtract(reference_logs, logs, out=np.zeros_like(logs), where=is_possible)
    return (np.exp(reference_logs) * gaps).sum(axis=-1)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
