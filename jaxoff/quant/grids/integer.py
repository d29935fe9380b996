"""Evenly spaced points: `weight = (code - zero) * scale`. A level is a code less the zero point.

A zero point is a whole code, and not a free offset. So a search tries the two nearest, a
projection leaves it as it is, and both need only two sums over a group where `points.py` has five.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Groups, Latent, Parts, expand_groups
from jaxoff.quant.grids.lines import (
    best_stretch,
    extremes,
    including_zero,
    least_error,
    squared_error,
)
from jaxoff.quant.grids.scalar import ScalarGrid
from jaxoff.quant.rounding import straight_through

_CLIP_RATIOS = tuple(1 - 0.04 * step for step in range(11))
_ZERO_SHIFTS = (-0.49, 0.49)  # They round a zero point down and up.


class IntGrid(ScalarGrid):
    kind = "int"
    is_signed = True
    has_any_width = True
    input_bits = 8

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    @property
    def middle_code(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    def cover(self, weight: jax.Array) -> Groups:
        return self._spanning(*extremes(self.split_groups(weight)))

    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        return self._search(weight, importance, _CLIP_RATIOS)

    def search_roughly(self, weight: jax.Array, importance: jax.Array) -> Groups:
        if self.bits > 4:
            # On a fine grid the refitting moves a scale too little to make up for a rough start.
            return self.search(weight, importance)
        return self._search(weight, importance, _CLIP_RATIOS[::3])

    def _search(
        self, weight: jax.Array, importance: jax.Array, ratios: tuple[float, ...]
    ) -> Groups:
        """The best among ranges that clip more and more of each group's weights."""
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        low, high = extremes(weights)

        def candidate(choice: jax.Array) -> tuple[jax.Array, Groups]:
            ratio, shift = choice
            scale, zero, _ = self._spanning(ratio * low, ratio * high)
            if zero is not None:
                zero = self._nearest_code(zero + shift)
            steps = weights / scale[:, None]
            levels = self._nearest_level(steps, zero)
            misses = steps - levels
            # The best scale for these codes can hit a row of huge importance exactly, which no
            # ratio would.
            overlap = (importance * misses * levels).sum(axis=1)
            stretch = best_stretch(overlap, (importance * levels**2).sum(axis=1))
            error = scale**2 * (squared_error(misses, importance) - stretch * overlap)
            return error, Groups(self.storable_scale(scale * (1 + stretch)), zero)

        shifts = (0,) if self.symmetric else _ZERO_SHIFTS
        return least_error(candidate, list(product(ratios, shifts)))

    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        scale = groups.scale
        levels = self._nearest_level(weights / scale[:, None], groups.zero)
        overlap = (importance * levels * (weights - levels * scale[:, None])).sum(axis=1)
        stretch = best_stretch(overlap, (importance * levels**2).sum(axis=1))
        scale = self.storable_scale(scale + stretch)
        return (levels * scale[:, None]).reshape(weight.shape), Groups(scale, groups.zero)

    def fake_quant(self, latent: Latent) -> jax.Array:
        # Without the barriers, XLA would round a group's scale and zero point again for each of its
        # weights.
        scale, zero, _ = map(jax.lax.optimization_barrier, self._round_groups(latent.groups))
        weights = _on_grid(self.split_groups(latent.steps), scale, zero, self)
        return weights.reshape(latent.steps.shape)

    def round_latent(self, latent: Latent) -> tuple[jax.Array, Parts]:
        scale, zero, _ = self._round_groups(latent.groups)
        parts: Parts = {"scales": scale.astype(self.scale_dtype), "zero_points": None}
        if zero is None:
            return self._nearest_code(latent.steps, self.middle_code), parts
        codes = self._nearest_code(latent.steps, expand_groups(zero, len(latent.steps)))
        return codes, parts | {"zero_points": zero.astype(jnp.uint8)}

    def line_shapes(self, rows: int, columns: int) -> Parts:
        zero_points = None
        if not self.symmetric:
            zero_points = jax.ShapeDtypeStruct((self.group_count(rows), columns), jnp.uint8)
        return super().line_shapes(rows, columns) | {"zero_points": zero_points}

    def point_decoder(self, parts: Parts, rows: int) -> Callable[[jax.Array], jax.Array]:
        zero: jax.Array | int = self.middle_code
        if not self.symmetric:
            zero = expand_groups(parts["zero_points"], rows).astype(jnp.int32)
        return lambda codes: codes.astype(jnp.int32) - zero

    def multiplies_packed(self, rows: int) -> bool:
        """A run of codes must lie within one group, so that it has one zero point."""
        return super().multiplies_packed(self.group_size or rows)

    def _spanning(self, low: jax.Array, high: jax.Array) -> Groups:
        """The finest grid that covers [low, high] and 0. Its zero point is not yet rounded."""
        low, high = including_zero(low, high)
        step = self.covering(self.finest_step(low, high))
        scale = self.storable_scale(self.signed_scale(step, low, high))
        if self.symmetric:
            return Groups(scale, None)
        return Groups(scale, -low / scale)

    def _round_groups(self, groups: Groups) -> Groups:
        scale = self.storable_scale(groups.scale)
        if groups.zero is None:
            return Groups(scale, None)
        return Groups(scale, self._nearest_code(groups.zero))

    def _nearest_code(self, value: jax.Array, offset: jax.Array | int = 0) -> jax.Array:
        """round(value) + offset within the codes. The gradient is 1 wherever nothing is clipped."""
        code = straight_through(value, jnp.round(value)) + offset
        # Not jnp.clip: its gradient is 0.5 on the bounds, which is exactly where rounded codes
        # land.
        return jnp.where(code < 0, 0, jnp.where(code > self.top_code, self.top_code, code))

    def _nearest_level(self, steps: jax.Array, zero: jax.Array | None) -> jax.Array:
        """`steps` are split into groups."""
        offset = self.middle_code if zero is None else zero[:, None]
        return jnp.clip(jnp.round(steps), -offset, self.top_code - offset)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _on_grid(
    steps: jax.Array, scale: jax.Array, zero: jax.Array | None, grid: IntGrid
) -> jax.Array:
    return grid._nearest_level(steps, zero) * scale[:, None]


def _on_grid_back(
    grid: IntGrid, operands: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array | None, ...]:
    """It rounds again, which is quicker than to keep the levels and the mask."""
    steps, scale, zero = operands
    steps, cotangent = jax.lax.optimization_barrier((steps, cotangent))
    levels = grid._nearest_level(steps, zero)
    clipped = levels != jnp.round(steps)
    to_zero = None
    if zero is not None:
        to_zero = -scale * jnp.where(clipped, cotangent, 0).sum(axis=1)
    to_steps = jnp.where(clipped, 0, cotangent) * scale[:, None]
    to_scale = (cotangent * levels).sum(axis=1)
    return to_steps, to_scale, to_zero


_on_grid.defvjp(lambda *arguments: (_on_grid(*arguments), arguments[:3]), _on_grid_back)


class PositiveIntGrid(IntGrid):
    """The same grid, fitted without negative scales. What is stored is an ordinary `IntGrid`'s."""

    is_signed = False

    def storable_scale(self, scale: jax.Array) -> jax.Array:
        return super().storable_scale(jnp.abs(scale))

    def finest_step(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """The highest weight may lie half a step above the top code, as on a signed grid."""
        if not self.symmetric:
            return super().finest_step(low, high)
        return jnp.maximum(-low / self.middle_code, high / (self.middle_code - 0.5))
