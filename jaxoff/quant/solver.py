"""Quantize one linear layer in closed form, from the moments of its inputs.

With inputs X [tokens, in] and wanted outputs Y, the layer's error is ||X W - Y||^2. It depends on the data
only through H = X^T X and C = X^T Y. The solver moves W towards the least-squares answer, and rounds it.

Where some directions of the output matter more than others, by a matrix G, a change E of the weights costs
tr(E^T H E G). The columns are then rounded in turns, and each turn makes up for the error of those before it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxoff.quant.grid import Latent, Scheme, fake_quant
from jaxoff.quant.rounding import Curvature, exact_matmul, largest_divisor, round_columns

# Few tokens are easy to overfit: hence heavy damping, and only part of the least-squares step. These three are
# for a scarcity of 1, and follow it.
OWN_DAMPING = 0.05
MEDIAN_DAMPING = 0.6
STEP_WITHHELD = 0.2
_TOKENS_PER_CHANNEL = 27  # at which the scarcity is 1
OUTPUT_DAMPING = 1.0  # G is only an estimate
MOST_TURNS, LEAST_COLUMNS = 12, 16

# Runs `function(matrices, shared, *static)`, perhaps with the matrices' columns shared out among devices.
Spread = Callable[..., Any]


def scarcity_of(tokens: int, width: int) -> float:
    return min(max((_TOKENS_PER_CHANNEL * width / max(tokens, 1)) ** 0.5, 0.1), 2.0)


def damping(h: jax.Array, scarcity: float | jax.Array) -> jax.Array:
    """What is added to H's diagonal, `h`. The floor keeps H invertible when most channels, or all, never fire."""
    return scarcity * (OWN_DAMPING * h + MEDIAN_DAMPING * jnp.median(h)) + 1e-6 * h.mean() + 1e-30


@partial(jax.jit, donate_argnums=0)
def factorize(gram: jax.Array, scarcity: jax.Array) -> Curvature:
    """D, the damped H, which layers that read the same input share. `gram`, H, is used up."""
    h = jnp.diag(gram)
    return _factored(gram + jnp.diag(damping(h, scarcity)), jnp.argsort(-h))


def _factored(matrix: jax.Array, order: jax.Array) -> Curvature:
    matrix = matrix[order][:, order]
    return Curvature(order, matrix, jnp.linalg.cholesky(matrix[::-1, ::-1], symmetrize_input=False)[::-1, ::-1])


@jax.jit
def remaining_share(curvature: Curvature) -> jax.Array:
    """Of plain rounding's output error, what the feedback leaves. The more correlated the inputs, the less."""
    return (jnp.diag(curvature.factor) ** 2).sum() / jnp.trace(curvature.matrix)


def _everywhere(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


@partial(jax.jit, static_argnums=(5, 6))
def solve_layer(
    weight: jax.Array,
    residual: jax.Array,
    curvature: Curvature,
    scarcity: jax.Array,
    sensitivity: jax.Array | None,
    scheme: Scheme,
    spread: Spread = _everywhere,
) -> Latent:
    """`residual` is C - H W, [in, out]. `sensitivity` is G, [out, out], or None if all directions count alike."""
    weight = weight + (1 - STEP_WITHHELD * scarcity) * spread(_correction, residual, curvature)
    if sensitivity is None:
        return spread(round_columns, weight, curvature, scheme)

    rows, columns = weight.shape
    size = columns // largest_divisor(columns, min(MOST_TURNS, columns // LEAST_COLUMNS))
    g = jnp.diag(sensitivity)
    damped = sensitivity + jnp.diag(OUTPUT_DAMPING * g + 1e-4 * g.mean() + 1e-30)
    order, _, factor = _factored(damped, jnp.argsort(-g * (weight**2).mean(axis=0)))

    def turn(errors: jax.Array, own: tuple[jax.Array, ...]) -> tuple[jax.Array, Latent]:
        start, weight, coupling = own  # `weight` and `errors` are transposed, so that a turn is a run of rows
        feedback = solve_triangular(jax.lax.dynamic_slice_in_dim(coupling, start, size, axis=1), coupling, lower=True)
        latent = spread(round_columns, (weight + exact_matmul(feedback, errors)).T, curvature, scheme)
        return jax.lax.dynamic_update_slice_in_dim(errors, weight - fake_quant(latent, scheme).T, start, axis=0), latent

    turns = jnp.arange(0, columns, size), weight.T[order].reshape(-1, size, rows), factor.T.reshape(-1, size, columns)
    _, latents = jax.lax.scan(turn, jnp.zeros((columns, rows)), turns)
    return jax.tree.map(lambda part: part.swapaxes(0, 1).reshape(-1, columns)[:, jnp.argsort(order)], latents)


def _correction(residual: jax.Array, curvature: Curvature) -> jax.Array:
    """D^-1 (C - H W)."""
    order, _, factor = curvature
    return solve_triangular(factor, solve_triangular(factor, residual[order]), trans="T")[jnp.argsort(order)]
