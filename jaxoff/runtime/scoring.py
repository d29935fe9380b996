"""Next-token statistics from final hidden states, gathered over pieces of the vocabulary.

The logits of a batch are never whole: at 128k tokens of vocabulary they would be gigabytes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.display import Summarized
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Progress, ignore
from jaxoff.models.tasks import IGNORED, Batch, next_tokens
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Head


@dataclass(frozen=True)
class Evaluation(Summarized):
    """Means over the predicted tokens. All but the first two are None without a reference.

    Attributes:
        kl: KL(reference || model), in nats per token.
        top1_agreement: the share of tokens where both models rank the same token first.
        kl_standard_error: over the samples, since the tokens of one are not independent. None for a
            single sample.
        kl_median: of the tokens' KLs, as are `kl_p99`, the 99th percentile, and `kl_max`.
    """

    tokens: int
    perplexity: float
    reference_perplexity: float | None = None
    kl: float | None = None
    top1_agreement: float | None = None
    kl_standard_error: float | None = None
    kl_median: float | None = None
    kl_p99: float | None = None
    kl_max: float | None = None

    def summary(self) -> dict[str, str]:
        kls = ("kl", "kl_standard_error", "kl_median", "kl_p99", "kl_max")
        order = ("perplexity", "reference_perplexity", *kls, "top1_agreement")
        figures = {
            name: f"{value:.5g}" for name in order if (value := getattr(self, name)) is not None
        }
        return {"tokens": str(self.tokens)} | figures


class TokenScores(NamedTuple):
    """Each is [batch, length]. The first five are 0 where there is no label."""

    counted: jax.Array
    loss: jax.Array
    reference_loss: jax.Array
    kl: jax.Array
    agreed: jax.Array
    log_total: jax.Array  # of the softmax
    reference_log_total: jax.Array


class _Summary(NamedTuple):
    """Of one model's logits over a part of the vocabulary. Each is [batch, length]."""

    log_total: jax.Array
    top: jax.Array
    top_token: jax.Array
    label_logit: jax.Array  # 0 where the label is in another part


def score(
    batches: Iterable[Batch],
    model: tuple[Head, Store],
    reference: tuple[Head, Store] | None = None,
    notify: Listener = ignore,
) -> Evaluation:
    """Each model is its head, and the final flows of `batches`."""
    scores = batch_scores(batches, model, reference, notify)
    return evaluation_of(scores, has_reference=reference is not None)


def batch_scores(
    batches: Iterable[Batch],
    model: tuple[Head, Store],
    reference: tuple[Head, Store] | None,
    notify: Listener,
) -> Iterator[TokenScores]:
    """What `score` sums up, on the host."""
    heads, finals = zip(*filter(None, (model, reference)), strict=True)
    starts = heads[0].submesh.whole(list(heads[0].starts))
    notify(Progress("Scoring", 0, len(finals[0])))
    for done, (batch, *flows) in enumerate(zip(batches, *finals, strict=True), 1):
        labels = heads[0].submesh.batch(next_tokens(batch))
        logits = (head.pieces(flow["hidden"]) for head, flow in zip(heads, flows, strict=True))
        yield fetch_whole(token_scores(labels, starts, *logits))
        notify(Progress("Scoring", done, len(finals[0])))


def evaluation_of(scores: Iterable[TokenScores], has_reference: bool) -> Evaluation:
    """`scores` are on the host."""
    # In float64, over millions of tokens.
    totals = np.zeros(5)
    by_sample = []
    token_kls = []
    for per_token in scores:
        totals += [value.sum(dtype=np.float64) for value in per_token[: len(totals)]]
        by_sample.append(
            [value.sum(axis=1, dtype=np.float64) for value in (per_token.kl, per_token.counted)]
        )
        if has_reference:
            token_kls.append(per_token.kl[per_token.counted > 0])
    tokens, loss, reference_loss, kl, agreed = totals
    if not tokens:
        raise JaxoffError("The data has no token to predict.")
    with np.errstate(over="ignore"):
        perplexity, reference_perplexity = np.exp(
            np.array([loss, reference_loss]) / tokens
        ).tolist()
    if not has_reference:
        return Evaluation(int(tokens), perplexity)
    mean_kl = float(np.maximum(kl / tokens, 0))
    error = _standard_error(*np.hstack(by_sample))
    median, p99, most = np.quantile(np.concatenate(token_kls).clip(0), [0.5, 0.99, 1]).tolist()
    return Evaluation(
        int(tokens),
        perplexity,
        reference_perplexity,
        kl=mean_kl,
        top1_agreement=float(agreed / tokens),
        kl_standard_error=error,
        kl_median=median,
        kl_p99=p99,
        kl_max=most,
    )


def _standard_error(sums: np.ndarray, counts: np.ndarray) -> float | None:
    """Of the mean over all tokens, from each sample's sum and count.

    It is that of a ratio, so lengths may differ.
    """
    if (samples := np.count_nonzero(counts)) < 2:  # rows that fill up a batch have no tokens
        return None
    residuals = sums - counts * sums.sum() / counts.sum()
    return float(np.sqrt(samples / (samples - 1) * np.square(residuals).sum()) / counts.sum())


def token_scores(
    labels: jax.Array, starts: Iterable[jax.Array], *logits: Iterable[jax.Array]
) -> TokenScores:
    """`logits` are the model's pieces, and perhaps the reference's.

    `starts` are the pieces' first tokens.
    """
    return _combine(
        labels,
        [_summarize(labels, start, *piece) for start, *piece in zip(starts, *logits, strict=True)],
    )


@jax.jit
def _summarize(
    labels: jax.Array, start: jax.Array, *logits: jax.Array
) -> tuple[_Summary, _Summary, jax.Array]:
    """The model's summary, the reference's, and the mean gap between their logits under the
    reference.
    """

    def summary(logits: jax.Array) -> _Summary:
        is_label = start + jnp.arange(logits.shape[-1]) == labels[..., None]
        top = logits.max(axis=-1)
        label_logit = jnp.where(is_label, logits, 0).sum(axis=-1)
        return _Summary(
            jax.nn.logsumexp(logits, axis=-1), top, start + logits.argmax(axis=-1), label_logit
        )

    model = logits[0]
    reference = logits[-1]
    return (
        summary(model),
        summary(reference),
        (jax.nn.softmax(reference) * (reference - model)).sum(axis=-1),
    )


@jax.jit
def _combine(labels: jax.Array, parts: list[tuple[_Summary, _Summary, jax.Array]]) -> TokenScores:
    def whole(parts: _Summary) -> _Summary:
        top_token = jnp.take_along_axis(parts.top_token, parts.top.argmax(axis=0)[None], axis=0)[0]
        log_total = jax.nn.logsumexp(parts.log_total, axis=0)
        return _Summary(log_total, parts.top.max(axis=0), top_token, parts.label_logit.sum(axis=0))

    model_parts, reference_parts, gaps = jax.tree.map(lambda *pieces: jnp.stack(pieces), *parts)
    model = whole(model_parts)
    reference = whole(reference_parts)
    gap = (jax.nn.softmax(reference_parts.log_total, axis=0) * gaps).sum(axis=0)
    per_token = (
        1,
        model.log_total - model.label_logit,
        reference.log_total - reference.label_logit,
        gap + (model.log_total - reference.log_total),
        model.top_token == reference.top_token,
    )
    counted, loss, reference_loss, kl, agreed = (
        jnp.where(labels != IGNORED, value, 0) for value in per_token
    )
    return TokenScores(
        counted, loss, reference_loss, kl, agreed, model.log_total, reference.log_total
    )
