"""Which directions of the residual stream matter: those in which the head tells likely tokens apart."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.solver import exact_matmul

MOST_TOKENS = 2**14
_LEAST_SHARE = 0.1  # of the median channel's sensitivity


def draw_tokens(labels: np.ndarray) -> np.ndarray:
    """Tokens as often as the data has them."""
    return labels[:: -(-len(labels) // MOST_TOKENS)]


def head_sensitivity(columns: jax.Array, norm_scale: jax.Array) -> jax.Array | None:
    """[width, width], with a mean diagonal of 1. `columns` are the head's, [width, drawn tokens].

    None if the final norm all but mutes a channel, as in GPT-2 and T5. The blocks still read such channels, and
    the solve would pile its error into them.
    """
    fisher = _fisher(columns, norm_scale)
    by_channel = np.diag(fetch_whole(fisher))
    return fisher if by_channel.min() > _LEAST_SHARE * np.median(by_channel) else None


@jax.jit
def _fisher(columns: jax.Array, norm_scale: jax.Array) -> jax.Array:
    """Of the last hidden state, were every prediction the data's token frequencies."""
    columns = columns.astype(jnp.float32) * norm_scale.astype(jnp.float32)[:, None]
    columns -= columns.mean(axis=1, keepdims=True)
    covariance = exact_matmul(columns, columns.T)
    return covariance / (jnp.diag(covariance).mean() + 1e-30)
