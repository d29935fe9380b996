"""A loss at the head, and its gradient back to the final hidden state."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.compute import Compute
from jaxoff.core.errors import JaxoffError
from jaxoff.models.tasks import IGNORED, Batch, next_tokens
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.matmul import Weight, matmul
from jaxoff.runtime.scoring import TokenScores, token_scores
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Head

KEPT_LOGITS_BYTES = 256 * 2**20  # smaller logits are kept for the backward pass, and not made twice
CustomLoss = Callable[[jax.Array, Any], jax.Array]  # (logits, batch) -> a scalar


class Objective:
    """The mean next-token loss over some batches; or the mean KL from a reference; or the caller's
    own loss.

    Call it with their final flows. `loss` is then the value.

    Args:
        reference: its head, and its final flows for these batches.
        head_sink: gets the first token of each piece of the head, and the gradient of its [tokens,
            width] rows.
        keeps_logits: false to save memory, by making even small ones twice.
    """

    def __init__(
        self,
        head: Head,
        batches: Sequence[Batch],
        reference: tuple[Head, Iterable[Any]] | None = None,
        custom: CustomLoss | None = None,
        head_sink: Callable[[int, jax.Array], None] | None = None,
        keeps_logits: bool = True,
    ) -> None:
        self._most_kept = KEPT_LOGITS_BYTES * keeps_logits
        self._head = head
        self._batches = batches
        self._custom = custom
        self._head_sink = head_sink
        self._reference = None if reference is None else (reference[0], iter(reference[1]))
        self.tokens = (
            0 if custom else sum(int((next_tokens(batch) != IGNORED).sum()) for batch in batches)
        )
        if not custom and not self.tokens:
            raise JaxoffError("The batch has no token to predict: every label is -100.")
        self.loss = 0.0

    def __call__(self, finals: Store) -> Store:
        pairs = zip(self._batches, finals, strict=True)
        return finals.empty_like().fill(
            {"hidden": self._back(batch, flow["hidden"])} for batch, flow in pairs
        )

    def _back(self, batch: Batch, hidden: jax.Array) -> jax.Array:
        by_piece = self._custom_cotangents if self._custom else self._cotangents
        total: Any = None
        for start, cotangent, rows in zip(
            self._head.starts, by_piece(batch, hidden), self._head.rows(), strict=True
        ):
            total = _add_product(total, cotangent, rows, self._head.compute)
            if self._head_sink is not None:
                self._head_sink(start, _head_gradient(cotangent, hidden, self._head.compute))
        return total

    def _cotangents(self, batch: Batch, hidden: jax.Array) -> Iterator[jax.Array]:
        on_host = next_tokens(batch), list(self._head.starts), np.float32(self.tokens)
        labels, starts, tokens = self._head.submesh.batch(on_host)
        models = [(self._head, hidden)]
        if self._reference is not None:
            models.append((self._reference[0], next(self._reference[1])["hidden"]))
        # The softmax needs a first pass over all the pieces. They are made again if they are too
        # large to keep.
        keep = labels.size * self._head.starts.stop * 4 * len(models) <= self._most_kept
        first: list[Iterable[jax.Array]] = [
            list(head.pieces(x)) if keep else head.pieces(x) for head, x in models
        ]
        scores = token_scores(labels, starts, *first)
        per_token = fetch_whole(scores.loss if self._reference is None else scores.kl)
        self.loss += float(per_token.sum(dtype=np.float64)) / self.tokens
        for start, *logits in zip(
            starts, *(first if keep else (head.pieces(x) for head, x in models)), strict=True
        ):
            yield _through_cap(
                _softmax_cotangent(labels, start, tokens, scores, *logits),
                logits[0],
                self._head.cap,
            )

    def _custom_cotangents(self, batch: Batch, hidden: jax.Array) -> Iterator[jax.Array]:
        def scalar(logits: jax.Array) -> jax.Array:
            assert self._custom is not None
            if jnp.ndim(value := self._custom(logits, batch)):
                raise JaxoffError(
                    f"The loss returned shape {value.shape}; expected a scalar. Take its mean."
                )
            return value

        loss, cotangent = jax.value_and_grad(scalar)(logits := self._head(hidden))
        self.loss += float(fetch_whole(loss))
        yield from jnp.split(
            _through_cap(cotangent, logits, self._head.cap), list(self._head.starts[1:]), axis=-1
        )


@jax.jit
def _softmax_cotangent(
    labels: jax.Array,
    start: jax.Array,
    tokens: jax.Array,
    scores: TokenScores,
    logits: jax.Array,
    reference_logits: jax.Array | None = None,
) -> jax.Array:
    if reference_logits is None:
        target = jax.nn.one_hot(labels - start, logits.shape[-1])
    else:
        target = jnp.exp(reference_logits - scores.reference_log_total[..., None])
    gap = jnp.exp(logits - scores.log_total[..., None]) - target
    return jnp.where(labels[..., None] != IGNORED, gap / tokens, 0)


def _through_cap(cotangent: jax.Array, logits: jax.Array, cap: float | None) -> jax.Array:
    """tanh's slope follows from its value."""
    return cotangent * (1 - (logits / cap) ** 2) if cap else cotangent


@partial(jax.jit, static_argnums=3)
def _add_product(
    total: jax.Array | None, cotangent: jax.Array, rows: Weight, compute: Compute
) -> jax.Array:
    return matmul(cotangent, rows, compute) + (0 if total is None else total)


@partial(jax.jit, static_argnums=2)
def _head_gradient(cotangent: jax.Array, hidden: jax.Array, compute: Compute) -> jax.Array:
    return matmul(
        cotangent.reshape(-1, cotangent.shape[-1]).T, hidden.reshape(-1, hidden.shape[-1]), compute
    )
