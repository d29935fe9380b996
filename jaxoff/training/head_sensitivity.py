"""Which directions of the residual stream matter: those in which the head tells likely tokens apart."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.quant.rounding import exact_matmul

MOST_TOKENS = 2**14


def drawn(labels: np.ndarray) -> np.ndarray:
    """Tokens as often as the data has them."""
    return labels[:: -(-len(labels) // MOST_TOKENS)]


@jax.jit
def head_sensitivity(columns: jax.Array, norm_scale: jax.Array) -> jax.Array:
    """[width, width], with a mean diagonal of 1. `columns` are the head's, [width, drawn tokens].

    This is the Fisher matrix of the last hidden state, were every prediction the data's token frequencies.
    """
    columns = columns.astype(jnp.float32) * norm_scale.astype(jnp.float32)[:, None]
    columns -= columns.mean(axis=1, keepdims=True)
    covariance = exact_matmul(columns, columns.T)
    return covariance / (jnp.diag(covariance).mean() + 1e-30)
