"""Round a matrix W so that each column's error e has a small e^T D e. No column depends on another."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.quant.grid import Latent, Scheme, fit_grid, grouped, nearest_code, nearest_level, per_row, storable_scale

CLIP_RATIOS = tuple(1 - 0.04 * step for step in range(11))
MOST_ROWS = 64  # rounded one by one, between two matmuls
REFIT_STEPS = 2
MOST_STRETCH = 0.25

# GPUs default to TF32, which is too coarse for D and its factor.
exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


class Curvature(NamedTuple):
    """D, with its rows and columns in the order in which W's rows are rounded."""

    order: jax.Array  # [in]
    matrix: jax.Array  # [in, in]
    factor: jax.Array  # [in, in], upper triangular U with U U^T = matrix


def round_columns(weight: jax.Array, curvature: Curvature, scheme: Scheme) -> Latent:
    """Choose the grids, round with error feedback, refit the scales to those codes, and revisit each code."""
    order, restore = curvature.order, jnp.argsort(curvature.order)
    scale, zero = _search_clipping(weight, jnp.diag(curvature.matrix)[restore], scheme)

    def by_row(per_group: jax.Array) -> jax.Array:
        return per_group[order // (len(weight) // len(per_group))]

    row_zero = by_row(nearest_code(zero, scheme))
    weight = weight[order]
    levels = round_with_feedback(weight, by_row(scale), row_zero, curvature.factor, scheme)
    scale = storable_scale(scale * (1 + _stretch(weight, levels * by_row(scale), len(scale), curvature)), scheme)
    steps = _descend(weight, levels, by_row(scale), row_zero, curvature.matrix, scheme)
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


def round_with_feedback(
    weight: jax.Array, scale: jax.Array, zero: jax.Array, factor: jax.Array, scheme: Scheme
) -> jax.Array:
    """Each weight's level, code - zero. All the matrices have a row for each of the weight's.

    The error of E = W - rounded is ||U^T E||^2, and row i of U^T E involves only rows up to i. So row i does best
    to round W[i] + sum over j < i of U[j, i] / U[i, i] * E[j]. That is GPTQ (Frantar et al., 2022) without the inverse.
    """

    def round_row(errors: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, weight, scale, zero, inherited, feedback = row
        level = nearest_level((weight + inherited + exact_matmul(feedback, errors)) / scale, zero, scheme)
        return errors.at[index].set(weight - level * scale), level

    def round_run(errors: jax.Array, run: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        (start, weight, scale, zero, feedback), size = run, len(run[1])
        within = jax.lax.dynamic_slice_in_dim(feedback, start, size, axis=1)
        each_row = (jnp.arange(size), weight, scale, zero, exact_matmul(feedback, errors), within)
        own_errors, levels = jax.lax.scan(round_row, jnp.zeros_like(weight), each_row)
        return jax.lax.dynamic_update_slice_in_dim(errors, own_errors, start, axis=0), levels

    # A row that is not yet rounded has no error, so the diagonal needs no mask.
    runs = _in_runs(weight, scale, zero, (factor / jnp.diag(factor)).T)
    return jax.lax.scan(round_run, jnp.zeros_like(weight), runs)[1].reshape(weight.shape)


def _stretch(weight: jax.Array, rounded: jax.Array, groups: int, curvature: Curvature) -> jax.Array:
    """[groups, out]: the relative change of the scales that best fits these codes, by conjugate gradients."""
    group_of_row = curvature.order // (len(weight) // groups)

    def by_group(values: jax.Array) -> jax.Array:
        return (rounded * values)[jnp.argsort(curvature.order)].reshape(groups, -1, weight.shape[1]).sum(axis=1)

    size = by_group(jnp.diag(curvature.matrix)[:, None] * rounded) + 1e-30
    residual = by_group(exact_matmul(curvature.matrix, weight - rounded))

    def step(state: tuple[jax.Array, ...], _: None) -> tuple[tuple[jax.Array, ...], None]:
        stretch, residual, direction = state
        bent = by_group(exact_matmul(curvature.matrix, rounded * direction[group_of_row]))
        progress = (residual * (residual / size)).sum(axis=0)
        length = progress / ((direction * bent).sum(axis=0) + 1e-30)
        residual = residual - length * bent
        carried = (residual * (residual / size)).sum(axis=0) / (progress + 1e-30)
        return (stretch + length * direction, residual, residual / size + carried * direction), None

    start: tuple[jax.Array, ...] = jnp.zeros_like(size), residual, residual / size
    stretch = jax.lax.scan(step, start, length=REFIT_STEPS)[0][0]
    return jnp.clip(jnp.nan_to_num(stretch), -MOST_STRETCH, MOST_STRETCH)


def _descend(
    weight: jax.Array, levels: jax.Array, scale: jax.Array, zero: jax.Array, matrix: jax.Array, scheme: Scheme
) -> jax.Array:
    """One sweep of coordinate descent. Returns, in grid steps, each weight's best value given the others' codes."""

    def revisit_row(changes: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        index, level, scale, zero, pull, coupling = row
        steps = level + (pull - exact_matmul(coupling, changes)) / scale
        return changes.at[index].set((nearest_level(steps, zero, scheme) - level) * scale), steps

    def revisit_run(errors: jax.Array, run: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        (start, levels, scale, zero, coupling), size = run, len(run[1])
        within = jax.lax.dynamic_slice_in_dim(coupling, start, size, axis=1)
        own = jnp.diag(within)[:, None]
        each_row = (jnp.arange(size), levels, scale, zero, exact_matmul(coupling, errors) / own, within / own)
        changes, steps = jax.lax.scan(revisit_row, jnp.zeros_like(levels), each_row)
        changed = jax.lax.dynamic_slice_in_dim(errors, start, size) - changes
        return jax.lax.dynamic_update_slice_in_dim(errors, changed, start, axis=0), steps

    runs = _in_runs(levels, scale, zero, matrix)
    return jax.lax.scan(revisit_run, weight - levels * scale, runs)[1].reshape(weight.shape)


def _in_runs(*matrices: jax.Array) -> tuple[jax.Array, ...]:
    """The first row of each run, and the matrices as [runs, rows, columns]."""
    rows = len(matrices[0])
    size = largest_divisor(rows, MOST_ROWS)
    return jnp.arange(0, rows, size), *(matrix.reshape(-1, size, matrix.shape[1]) for matrix in matrices)


def largest_divisor(number: int, most: int) -> int:
    return max(size for size in range(1, max(most, 1) + 1) if number % size == 0)
