"""How far a block's output is from its target."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Loss
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.parts.layers import Flow
from jaxoff.quant.matmul import exact_matmul, matmul, rounded_inputs
from jaxoff.quant.qarray import QArray

MOST_DISCOUNT = 4  # a large token counts as if it were at most so many times a typical one
_OUTLYING = 16  # times the typical token's squared error, from which on an error is an outlier
# The sensitivity matrix is only an estimate, so this share of its diagonal is added to it.
PLAIN_SHARE = 0.5

# [width, width]: how much each direction of a block's output matters. None if all count alike.
Sensitivity = jax.Array | None


class ErrorSums(NamedTuple):
    error: jax.Array  # the weighted loss, over the real tokens
    tokens: jax.Array


@partial(jax.jit, static_argnames="kind")
def token_weights(target: Flow, kind: Loss = "relative") -> jax.Array:
    """[batch, length]: 1 over each token's mean square, within `MOST_DISCOUNT` of the typical.

    A few tokens, mostly the first, have activations hundreds of times the others', and would own a
    plain MSE. Yet the last blocks cancel those activations, and leave whatever error was tolerated
    beside them.
    """
    if kind != "relative":
        return target["mask"].astype(jnp.float32)
    energy = jnp.mean(target["hidden"] ** 2, axis=-1)
    energy = jnp.minimum(energy, MOST_DISCOUNT * _typical(energy, target["mask"]))
    return jnp.where(target["mask"] & (energy > 0), 1 / energy, 0)


def outlier_shares(energies: jax.Array, weights: jax.Array) -> jax.Array:
    """For each token, the share of its weighted squared size that is no outlier. Most have 1.

    The first token's huge activations come out a few percent off, which is more than all the other
    tokens' errors together, and does little harm. To repair it, least squares would wreck a layer
    for tokens that it has not seen.
    """
    energies *= weights
    most = _OUTLYING * _typical(energies, weights != 0)
    return jax.lax.stop_gradient(jnp.where(energies > most, most / (energies + 1e-30), 1))


def without_outliers(misses: jax.Array, weights: jax.Array) -> jax.Array:
    """[..., tokens, channels], with each token's miss cut down to what is no outlier."""
    shares = outlier_shares(jnp.mean(misses**2, axis=-1), weights)
    return misses * jnp.sqrt(shares)[..., None]


def softened(errors: jax.Array, weights: jax.Array, kind: Loss) -> jax.Array:
    """Each token's weighted error. Under the relative loss an outlier's grows by its logarithm."""
    if kind != "relative":
        return weights * errors
    shares = outlier_shares(errors, weights)
    return weights * errors * shares * (1 - jnp.log(shares + 1e-30))


def _typical(values: jax.Array, is_real: jax.Array) -> jax.Array:
    return jnp.nanmedian(jnp.where(is_real, values, jnp.nan), axis=-1, keepdims=True)


def error_sums(
    output: Flow, target: Flow, kind: Loss, sensitivity: Sensitivity, compute: Compute
) -> ErrorSums:
    output = as_tokens(output)
    target = as_tokens(target)
    per_token = token_errors(
        output["hidden"], target["hidden"], target["mask"], kind, sensitivity, compute
    )
    error = softened(per_token, token_weights(target, kind), kind).sum()
    return ErrorSums(error, target["mask"].sum(dtype=jnp.float32))


def token_errors(
    output: jax.Array,
    target: jax.Array,
    counts: jax.Array,
    kind: Loss,
    sensitivity: Sensitivity,
    compute: Compute,
) -> jax.Array:
    """Each token's mean square, with the directions weighted; or the user's own loss.

    `counts` is 0 for padding.
    """
    if callable(kind):
        # Padding may be all zeros, at which a loss such as the cosine is NaN.
        real = (counts != 0)[..., None]
        pair = jnp.where(real, output, 1), jnp.where(real, target, 2)
        return jnp.vectorize(lambda *token: jnp.mean(kind(*token)), signature="(w),(w)->()")(*pair)
    errors = output - target
    if sensitivity is None or kind == "mse":
        return jnp.mean(errors * errors, axis=-1)
    weighted = matmul(errors, sensitivity, compute) + PLAIN_SHARE * jnp.diag(sensitivity) * errors
    weighted /= 1 + PLAIN_SHARE
    return jnp.mean(errors * weighted, axis=-1)


@jax.jit
def relative_distance(packed: QArray, weight: jax.Array) -> jax.Array:
    weight = weight.astype(jnp.float32)
    return jnp.sqrt(((packed.dequantize() - weight) ** 2).sum() / ((weight**2).sum() + 1e-30))


def output_distance(packed: QArray, weight: jax.Array, inputs: jax.Array) -> jax.Array:
    """|X Q - X W| / |X W|, for inputs X that Q's layer may round."""
    exact = exact_matmul(inputs, weight.astype(jnp.float32))
    error = exact_matmul(rounded_inputs(inputs, packed), packed.dequantize()) - exact
    return jnp.sqrt((error**2).sum() / ((exact**2).sum() + 1e-30))
