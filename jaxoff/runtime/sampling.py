"""Choosing the next token from the logits, in transformers' order: repetition penalty, temperature,
top-k, top-p.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """A step that is None is not compiled.

    Another number for one that is needs no new compilation.
    """

    key: jax.Array
    temperature: np.float32 | None  # None is greedy
    endings: np.ndarray  # tokens. A row that has written one repeats it.
    top_k: np.float32 | None = None
    top_p: np.float32 | None = None
    repetition_penalty: np.float32 | None = None
    # [rows, tokens]: written in place of the model's choice, unless negative.
    forced: np.ndarray | None = None
    # The rows may be a part of a larger batch, and then get the random numbers that they would have
    # in the whole.
    first_row: int = 0
    batch_rows: int | None = field(default=None, metadata={"static": True})


def choose_tokens(
    logits: jax.Array, history: jax.Array, step: jax.Array, sampling: Sampling
) -> jax.Array:
    """[rows], from logits [rows, vocabulary].

    `history` is [rows, any]: each row's tokens so far, and -1 for none.
    """
    logits = process_logits(logits, history, sampling)
    if sampling.temperature is None:
        chosen = logits.argmax(axis=-1)
    else:
        # One random number a row. jax.random.categorical draws one for every token of the
        # vocabulary.
        chances = jax.random.uniform(
            jax.random.fold_in(sampling.key, step), (sampling.batch_rows or len(logits),)
        )
        chances = chances[(sampling.first_row + jnp.arange(len(logits))) % len(chances)]
        cumulative = jnp.cumsum(jax.nn.softmax(logits), axis=-1)
        chosen = jnp.argmax(cumulative > chances[:, None] * cumulative[:, -1:], axis=-1)
    if sampling.forced is not None:
        chosen = jnp.where((forced := sampling.forced[:, step]) < 0, chosen, forced)
    return chosen.astype(jnp.int32)


def process_logits(logits: jax.Array, history: jax.Array, sampling: Sampling) -> jax.Array:
    """Tokens that may not be drawn get minus infinity."""
    if (penalty := sampling.repetition_penalty) is not None:
        rows = jnp.arange(len(logits))[:, None]
        seen = (
            jnp.zeros(logits.shape, bool)
            .at[rows, history]
            .set(True, mode="drop", wrap_negative_indices=False)
        )
        logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)
    if sampling.temperature is None:
        return logits
    logits = logits / sampling.temperature
    if sampling.top_k is not None:
        logits = _keep_largest(logits, 1.0, sampling.top_k)
    if sampling.top_p is not None:
        logits = _keep_largest(logits, jax.nn.softmax(logits), sampling.top_p)
    return logits


def _keep_largest(logits: jax.Array, weights: Any, total: Any) -> jax.Array:
    """The fewest of each row's largest logits whose weights add up to `total`, with their ties, and
    at least one.

    The threshold is found bit by bit, since 32 sums over the vocabulary take less time than sorting
    it.
    """
    bits = jax.lax.bitcast_convert_type(logits.astype(jnp.float32), jnp.uint32)
    sign = np.uint32(2**31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # integers in the order of the floats

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (sign >> index.astype(jnp.uint32))
        is_enough = jnp.where(ranks >= higher, weights, 0).sum(axis=-1, keepdims=True) >= total
        return jnp.where(is_enough, higher, threshold)

    threshold = jax.lax.fori_loop(0, 32, try_bit, jnp.zeros((len(logits), 1), jnp.uint32))
    return jnp.where(
        ranks >= jnp.minimum(threshold, ranks.max(axis=-1, keepdims=True)), logits, -jnp.inf
    )
