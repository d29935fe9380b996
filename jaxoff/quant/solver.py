"""Quantize one linear layer in closed form, from the moments of its inputs.

With inputs X [tokens, in] and wanted outputs Y, the layer's error is ||X W - Y||^2. It depends on the
data only through H = X^T X and C = X^T Y. The solver moves W towards the least-squares answer, chooses
each group's clipping range, and rounds with the error feedback of GPTQ (Frantar et al., 2022).
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxoff.quant.grid import Latent, Scheme, fit_grid, grouped, nearest_code, per_row, storable_scale

# A few thousand tokens are easy to overfit: hence heavy damping, and only part of the least-squares step.
OWN_DAMPING = 0.03
MEDIAN_DAMPING = 0.3
LEAST_SQUARES_STEP = 0.75
CLIP_RATIOS = tuple(1 - 0.04 * step for step in range(11))
FEEDBACK_ROWS = 64  # rounded one by one, between two matmuls

# GPUs default to TF32, which is too coarse for H and its factor.
exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Curvature(NamedTuple):
    """D, the damped H, factored. Layers that read the same input share it."""

    diagonal: jax.Array  # [in]
    order: jax.Array  # [in], rows by falling diagonal
    factor: jax.Array  # [in, in], upper triangular U with D[order][:, order] = U U^T


@partial(jax.jit, donate_argnums=0)
def factorize(gram: jax.Array) -> Curvature:
    """`gram`, H, is used up."""
    h = jnp.diag(gram)
    # The floor keeps D invertible when most channels, or all of them, never fire.
    floor = 1e-6 * h.mean() + 1e-30
    damped = gram + jnp.diag(OWN_DAMPING * h + MEDIAN_DAMPING * jnp.median(h) + floor)
    order = jnp.argsort(-h)
    backwards = order[::-1]
    factor = jnp.linalg.cholesky(damped[backwards][:, backwards])[::-1, ::-1]
    return Curvature(jnp.diag(damped), order, factor)


@jax.jit
def remaining_share(curvature: Curvature) -> jax.Array:
    """Of plain rounding's output error, what the feedback leaves. The more correlated the inputs, the less."""
    return (jnp.diag(curvature.factor) ** 2).sum() / curvature.diagonal.sum()


@partial(jax.jit, static_argnames="scheme")
def solve_layer(layer: tuple[jax.Array, jax.Array], curvature: Curvature, scheme: Scheme) -> Latent:
    """`layer` is W and the residual C - H W, both [in, out]. No column depends on another."""
    weight, residual = layer
    rows, order, factor = len(weight), curvature.order, curvature.factor
    restore = jnp.argsort(order)
    correction = solve_triangular(factor, solve_triangular(factor, residual[order]), trans="T")
    weight = weight.astype(jnp.float32) + LEAST_SQUARES_STEP * correction[restore]

    scale, zero = _search_clipping(weight, curvature.diagonal, scheme)
    row_scale, row_zero = per_row(scale, rows), per_row(nearest_code(zero, scheme), rows)
    steps = _round_with_feedback(weight[order], row_scale[order], row_zero[order], factor, scheme)
    return Latent(steps[restore], scale, zero)


@partial(jax.jit, static_argnames="scheme")
def clipped(weight: jax.Array, scheme: Scheme) -> Latent:
    """Plain rounding's start, on the grids with the least error. It needs no data."""
    weight = weight.astype(jnp.float32)
    scale, zero = _search_clipping(weight, jnp.ones(len(weight)), scheme)
    return Latent(weight / per_row(scale, len(weight)), scale, zero)


def _search_clipping(weight: jax.Array, importance: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Each group's grid with the least rounding error, rows weighted by `importance`."""
    groups, importance = grouped(weight, scheme), grouped(importance[:, None], scheme)
    low, high = groups.min(axis=1), groups.max(axis=1)

    def candidate(ratio: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scale, zero = fit_grid(ratio * low, ratio * high, scheme)
        steps, zero_code = groups / scale[:, None], nearest_code(zero, scheme)[:, None]
        levels = nearest_code(steps, scheme, zero_code) - zero_code
        miss = steps - levels
        # The best scale for these codes. It can hit a row of huge importance exactly, which no ratio would.
        overlap = (importance * miss * levels).sum(axis=1)
        stretch = overlap / ((importance * levels**2).sum(axis=1) + 1e-30)
        error = scale**2 * ((importance * miss**2).sum(axis=1) - stretch * overlap)
        return error, storable_scale(scale * (1 + stretch), scheme), zero

    errors, *grids = jax.lax.map(candidate, jnp.array(CLIP_RATIOS))
    scale, zero = (jnp.take_along_axis(part, errors.argmin(axis=0)[None], axis=0)[0] for part in grids)
    return scale, zero


def _round_with_feedback(
    weight: jax.Array, scale: jax.Array, zero: jax.Array, factor: jax.Array, scheme: Scheme
) -> jax.Array:
    """Each row's value, in grid steps, at the moment when it is rounded.

    The error of E = W - rounded is ||U^T E||^2, and row i of U^T E involves only rows up to i. So row i
    does best to round W[i] + sum over j < i of U[j, i] / U[i, i] * E[j]. That is GPTQ without the inverse.
    """
    rows, columns = weight.shape
    padding = -rows % FEEDBACK_ROWS
    feedback = jnp.pad(jnp.triu(factor / jnp.diag(factor), 1).T, (0, padding))

    def in_runs(matrix: jax.Array) -> jax.Array:
        padded = jnp.pad(matrix, ((0, rows + padding - len(matrix)), (0, 0)), constant_values=1)
        return padded.reshape(-1, FEEDBACK_ROWS, matrix.shape[1])

    def round_row(errors: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, weight, scale, zero, inherited, feedback = row
        steps = (weight + inherited + exact_matmul(feedback, errors)) / scale
        return errors.at[index].set(weight - (nearest_code(steps, scheme, zero) - zero) * scale), steps

    def round_run(errors: jax.Array, run: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        start, weight, scale, zero, feedback = run
        within = jax.lax.dynamic_slice_in_dim(feedback, start, FEEDBACK_ROWS, axis=1)
        each_row = (jnp.arange(FEEDBACK_ROWS), weight, scale, zero, exact_matmul(feedback, errors), within)
        own_errors, steps = jax.lax.scan(round_row, jnp.zeros_like(weight), each_row)
        return jax.lax.dynamic_update_slice_in_dim(errors, own_errors, start, axis=0), steps

    starts = jnp.arange(0, rows, FEEDBACK_ROWS)
    runs = (starts, *map(in_runs, (weight, scale, zero, feedback)))
    _, steps = jax.lax.scan(round_run, jnp.zeros((rows + padding, columns)), runs)
    return steps.reshape(-1, columns)[:rows]
