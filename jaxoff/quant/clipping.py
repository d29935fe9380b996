"""Choose each group's grid, from ranges that clip more and more of its weights."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp

from jaxoff.quant.grid import (
    Latent,
    Scheme,
    expand_groups,
    fit_grid,
    nearest_code,
    nearest_level,
    split_groups,
    storable_scale,
)

CLIP_RATIOS = tuple(1 - 0.04 * step for step in range(11))


@partial(jax.jit, static_argnames="scheme")
def clipped(weight: jax.Array, scheme: Scheme) -> Latent:
    """Plain rounding's start, on the grids with the least error. It needs no data."""
    weight = weight.astype(jnp.float32)
    scale, zero = search_clipping(weight, jnp.ones(len(weight)), scheme)
    return Latent(weight / expand_groups(scale, len(weight)), scale, zero)


def search_clipping(weight: jax.Array, importance: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """Each group's scale and whole zero point with the least rounding error, rows weighted by `importance`."""
    groups, importance = split_groups(weight, scheme), split_groups(importance[:, None], scheme)
    low, high = groups.min(axis=1), groups.max(axis=1)

    def candidate(choice: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        ratio, shift = choice
        scale, zero = fit_grid(ratio * low, ratio * high, scheme)
        steps, zero = groups / scale[:, None], nearest_code(zero + shift, scheme)
        levels = nearest_level(steps, zero[:, None], scheme)
        miss = steps - levels
        # The best scale for these codes. It can hit a row of huge importance exactly, which no ratio would.
        overlap = (importance * miss * levels).sum(axis=1)
        stretch = overlap / ((importance * levels**2).sum(axis=1) + 1e-30)
        error = scale**2 * ((importance * miss**2).sum(axis=1) - stretch * overlap)
        return error, storable_scale(scale * (1 + stretch), scheme), zero

    shifts = (0,) if scheme.symmetric else (-0.49, 0.49)  # the zero point, rounded down and up
    errors, *grids = jax.lax.map(candidate, jnp.array(list(product(CLIP_RATIOS, shifts))))
    scale, zero = (jnp.take_along_axis(part, errors.argmin(axis=0)[None], axis=0)[0] for part in grids)
    return scale, zero
