"""Quantize one linear layer from the moments of its inputs.

With inputs X [tokens, in] and wanted outputs Y, the layer's error is ||X W - Y||^2. It depends on
the data only through H = X^T X and C = X^T Y. The solver seeks the grid points nearest to the
least-squares answer.

Where some directions of the output matter more than others, by a matrix G, a change E of the
weights costs tr(E^T H E G), and the errors of one column make up for those of others.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.quant.admm import Hessian, anneal
from jaxoff.quant.grids.base import Grid, Latent

# Few tokens are easy to overfit: hence heavy damping, and only part of the least-squares step.
# These three are for a scarcity of 1, and follow it.
OWN_DAMPING = 0.05
MEDIAN_DAMPING = 0.6
STEP_WITHHELD = 0.1
_TOKENS_PER_CHANNEL = 27  # at which the scarcity is 1
OUTPUT_DAMPING = 1.0  # G is only an estimate

# GPUs default to TF32, which is too coarse for differences of moments.
exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


def scarcity_of(tokens: int, width: int) -> float:
    return min(max((_TOKENS_PER_CHANNEL * width / max(tokens, 1)) ** 0.5, 0.1), 2.0)


def damping(h: jax.Array, scarcity: float | jax.Array) -> jax.Array:
    """What is added to H's diagonal, `h`.

    The floor keeps H invertible when most channels, or all, never fire.
    """
    return scarcity * (OWN_DAMPING * h + MEDIAN_DAMPING * jnp.median(h)) + 1e-6 * h.mean() + 1e-30


@partial(jax.jit, donate_argnums=0)
def input_hessian(gram: jax.Array, scarcity: jax.Array) -> Hessian:
    """Of the damped H, which layers that read the same input share. `gram`, H, is used up."""
    return Hessian.of(gram + jnp.diag(damping(jnp.diag(gram), scarcity)))


@jax.jit
def output_hessian(sensitivity: jax.Array) -> Hessian:
    """Of the damped G."""
    g = jnp.diag(sensitivity)
    return Hessian.of(sensitivity + jnp.diag(OUTPUT_DAMPING * g + 1e-4 * g.mean() + 1e-30))


@jax.jit
def remaining_share(gram: jax.Array, scarcity: jax.Array) -> jax.Array:
    """Of plain rounding's output error, about what the solve leaves: what no less important row can
    make up for.
    """
    h = jnp.diag(gram)
    damped = (gram + jnp.diag(damping(h, scarcity)))[jnp.argsort(h)][:, jnp.argsort(h)]
    return (jnp.diag(jnp.linalg.cholesky(damped, symmetrize_input=False)) ** 2).sum() / jnp.trace(
        damped
    )


@partial(jax.jit, static_argnames=("steps", "grid"))
def solve_layer(
    weight: jax.Array,
    residual: jax.Array,
    inputs: Hessian,
    outputs: Hessian | None,
    scarcity: jax.Array,
    steps: int,
    grid: Grid,
) -> Latent:
    """`residual` is C - H W, [in, out]. `outputs` is None if all directions count alike."""
    return anneal(weight, (1 - STEP_WITHHELD * scarcity) * residual, inputs, outputs, steps, grid)
