"""Which directions of the residual stream matter: those in which the head tells likely tokens
apart.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.quant.solver import exact_matmul

MOST_TOKENS = 2**14
_LEAST_SHARE = 0.1  # of the median channel's sensitivity


def draw_tokens(labels: np.ndarray) -> np.ndarray:
    """Tokens as often as the data has them."""
    return labels[:: -(-len(labels) // MOST_TOKENS)]


@jax.jit
def head_sensitivity(columns: jax.Array, gains: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Fisher matrix of the last hidden state, were every prediction the data's token
    frequencies.

    `columns` are the head's, [width, drawn tokens], and `gains` the final norm's. The matrix has a
    mean diagonal of 1. With it comes whether to trust it: not if the norm all but mutes a channel,
    as in some older models. The blocks still read such channels, and the solve would pile its error
    into them.
    """
    columns = columns.astype(jnp.float32) * gains[:, None]
    columns -= columns.mean(axis=1, keepdims=True)
    covariance = exact_matmul(columns, columns.T)
    by_channel = jnp.diag(covariance)
    return covariance / (by_channel.mean() + 1e-30), by_channel.min() > _LEAST_SHARE * jnp.median(
        by_channel
    )
