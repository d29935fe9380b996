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

from jaxoff.quant.admm import anneal
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.hessians import Hessian, InputHessian, LowRankHessian
from jaxoff.quant.symmetric import whitened

# Few tokens are easy to overfit: hence heavy damping, and only part of the least-squares step.
# These three are for a scarcity of 1, and follow it.
OWN_DAMPING = 0.05
MEDIAN_DAMPING = 0.6
STEP_WITHHELD = 0.1
_TOKENS_PER_CHANNEL = 27  # at which the scarcity is 1
OUTPUT_DAMPING = 1.0  # G is only an estimate
_SKETCH_RIDGE = 1e-3  # a few huge tokens can make the sums of buckets nearly dependent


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
def sketched_hessian(
    energies: jax.Array, products: jax.Array, core: jax.Array, scarcity: jax.Array
) -> LowRankHessian:
    """Of the damped H, from a sketch S of the inputs X, [tokens, rank].

    It has H's diagonal, `energies`, and of the rest what S explains (Nystrom's method). `products`
    is S^T X, and `core` is S^T S.
    """
    size = jnp.sqrt(jnp.diag(core) + 1e-30)
    correlations = core / size / size[:, None] + _SKETCH_RIDGE * jnp.eye(len(core))
    factor = whitened(correlations, products / size[:, None])
    return LowRankHessian.of(energies + damping(energies, scarcity), factor)


@jax.jit
def output_hessian(sensitivity: jax.Array) -> Hessian:
    """Of the damped G, which may be given as the blocks on its diagonal."""
    g = jnp.diagonal(sensitivity, axis1=-2, axis2=-1)
    added = OUTPUT_DAMPING * g + 1e-4 * g.mean() + 1e-30
    return Hessian.of(sensitivity + added[..., None] * jnp.eye(g.shape[-1]))


@partial(jax.jit, static_argnames=("steps", "grid"))
def solve_layer(
    weight: jax.Array,
    residual: jax.Array | None,
    inputs: InputHessian,
    outputs: Hessian | None,
    scarcity: jax.Array,
    steps: int,
    grid: Grid,
) -> Latent:
    """`residual` is C - H W, [in, out], or None if the layer should only stay as it is.

    `outputs` is None if all directions count alike.
    """
    if residual is not None:
        residual *= 1 - STEP_WITHHELD * scarcity
    return anneal(weight.astype(jnp.float32), residual, inputs, outputs, steps, grid)
