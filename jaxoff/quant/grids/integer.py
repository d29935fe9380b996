"""Evenly spaced points: `weight = (code - zero) * scale`. A level is a code less the zero point."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Grid, Groups, Latent, Parts, expand_groups
from jaxoff.quant.packing import (
    codes_by_row,
    codes_by_run,
    pack,
    packed_rows,
    run_length,
    sum_rows,
    unpack,
)
from jaxoff.quant.rounding import straight_through

_CLIP_RATIOS = tuple(1 - 0.04 * step for step in range(11))


class IntGrid(Grid):
    kind = "int"
    input_bits = 8

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    @property
    def middle_code(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    def part_shapes(self, rows: int, columns: int) -> Parts:
        per_group = partial(jax.ShapeDtypeStruct, (self.group_count(rows), columns))
        codes = jax.ShapeDtypeStruct((packed_rows(rows, self.bits), columns), jnp.uint32)
        zero_points = None if self.symmetric else per_group(jnp.uint8)
        return {
            "codes": codes,
            "scales": per_group(jnp.dtype(self.scale_dtype)),
            "zero_points": zero_points,
        }

    def cover(self, weight: jax.Array) -> Groups:
        weights = self.split_groups(weight)
        return self._span(weights.min(axis=1), weights.max(axis=1))

    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        return self._search(weight, importance, _CLIP_RATIOS)

    def search_roughly(self, weight: jax.Array, importance: jax.Array) -> Groups:
        # On a fine grid the refitting moves a scale too little to make up for a rough start.
        return self._search(weight, importance, _CLIP_RATIOS[:: 3 if self.bits <= 4 else 1])

    def _search(
        self, weight: jax.Array, importance: jax.Array, ratios: tuple[float, ...]
    ) -> Groups:
        """Among ranges that clip more and more of each group's weights."""
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        low = weights.min(axis=1)
        high = weights.max(axis=1)

        def candidate(choice: jax.Array) -> tuple[jax.Array, Groups]:
            ratio, shift = choice
            scale, zero, _ = self._span(ratio * low, ratio * high)
            zero = None if zero is None else self._nearest_code(zero + shift)
            steps = weights / scale[:, None]
            levels = self._nearest_level(steps, zero)
            miss = steps - levels
            # The best scale for these codes. It can hit a row of huge importance exactly, which no
            # ratio would.
            overlap = (importance * miss * levels).sum(axis=1)
            stretch = overlap / ((importance * levels**2).sum(axis=1) + 1e-30)
            error = scale**2 * ((importance * miss**2).sum(axis=1) - stretch * overlap)
            return error, Groups(self.storable_scale(scale * (1 + stretch)), zero)

        shifts = (0,) if self.symmetric else (-0.49, 0.49)  # the zero point, rounded down and up
        errors, candidates = jax.lax.map(candidate, jnp.array(list(product(ratios, shifts))))
        return jax.tree.map(
            lambda part: jnp.take_along_axis(part, errors.argmin(axis=0)[None], axis=0)[0],
            candidates,
        )

    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        """The scales are refitted by least squares, and the whole zero points stay."""
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        scale = groups.scale
        levels = self._nearest_level(weights / scale[:, None], groups.zero)
        overlap = (importance * levels * (weights - levels * scale[:, None])).sum(axis=1)
        scale = self.storable_scale(
            scale + overlap / ((importance * levels**2).sum(axis=1) + 1e-30)
        )
        return (levels * scale[:, None]).reshape(weight.shape), Groups(scale, groups.zero)

    def fake_quant(self, latent: Latent) -> jax.Array:
        # Without the barriers, XLA would round a group's scale and zero point again for each of its
        # weights.
        scale, zero, _ = map(jax.lax.optimization_barrier, self._round_groups(latent.groups))
        return _on_grid(self.split_groups(latent.steps), scale, zero, self).reshape(
            latent.steps.shape
        )

    def encode(self, latent: Latent) -> Parts:
        scale, zero, _ = self._round_groups(latent.groups)
        offset = self.middle_code if zero is None else expand_groups(zero, len(latent.steps))
        return {
            "codes": pack(self._nearest_code(latent.steps, offset), self.bits),
            "scales": scale.astype(self.scale_dtype),
            "zero_points": None if zero is None else zero.astype(jnp.uint8),
        }

    def decode(self, parts: Parts, rows: int) -> jax.Array:
        zero = self.middle_code if self.symmetric else expand_groups(parts["zero_points"], rows)
        codes = unpack(parts["codes"], self.bits, rows).astype(jnp.float32)
        return (codes - zero) * expand_groups(parts["scales"].astype(jnp.float32), rows)

    def multiplies_packed(self, rows: int) -> bool:
        return (self.group_size or rows) % run_length(self.bits) == 0

    def multiply(self, x: jax.Array, parts: Parts, on_cpu: bool) -> jax.Array:
        """Each form is the one that XLA makes a single pass over the words of, on its platform."""
        count = len(x) // run_length(self.bits) if on_cpu else len(x)
        zero = (
            self.middle_code
            if self.symmetric
            else expand_groups(parts["zero_points"], count).astype(jnp.int32)
        )
        scale = expand_groups(parts["scales"].astype(jnp.float32), count)
        if not on_cpu:
            return sum_rows(
                x[:, None] * (codes_by_row(parts["codes"], self.bits, count) - zero) * scale
            )
        x = x.reshape(count, -1, 1)
        codes = codes_by_run(parts["codes"], self.bits)
        return jnp.ones(count) @ (
            sum(x[:, at] * (code - zero) for at, code in enumerate(codes)) * scale
        )

    def _span(self, low: jax.Array, high: jax.Array) -> Groups:
        """The finest grid that covers [low, high] and holds 0. Its zero point is
        not yet rounded.
        """
        low = jnp.minimum(low, 0)
        high = jnp.maximum(high, 0)
        if not self.symmetric:
            scale = self.storable_scale(self.covering((high - low) / self.top_code))
            return Groups(scale, -low / scale)
        # There is one more code below the zero point than above it. The scale's sign turns that
        # longer side towards the larger extreme, so that no code goes unused.
        larger = jnp.maximum(high, -low)
        smaller = jnp.minimum(high, -low)
        step = self.covering(
            jnp.maximum(larger / self.middle_code, smaller / (self.middle_code - 0.5))
        )
        return Groups(self.storable_scale(jnp.where(high > -low, -step, step)), None)

    def _round_groups(self, groups: Groups) -> Groups:
        zero = None if groups.zero is None else self._nearest_code(groups.zero)
        return Groups(self.storable_scale(groups.scale), zero)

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
    """It rounds again, which is quicker than to keep the levels and the mask from
    the forward pass.
    """
    steps, scale, zero = operands
    steps, cotangent = jax.lax.optimization_barrier((steps, cotangent))
    levels = grid._nearest_level(steps, zero)
    clipped = levels != jnp.round(steps)
    to_zero = None if zero is None else -scale * jnp.where(clipped, cotangent, 0).sum(axis=1)
    return (
        jnp.where(clipped, 0, cotangent) * scale[:, None],
        (cotangent * levels).sum(axis=1),
        to_zero,
    )


_on_grid.defvjp(lambda *arguments: (_on_grid(*arguments), arguments[:3]), _on_grid_back)


class PositiveIntGrid(IntGrid):
    """The same grid, fitted without negative scales. What is stored is an ordinary `IntGrid`'s."""

    def storable_scale(self, scale: jax.Array) -> jax.Array:
        return super().storable_scale(jnp.abs(scale))

    def _span(self, low: jax.Array, high: jax.Array) -> Groups:
        if not self.symmetric:
            return super()._span(low, high)
        step = jnp.maximum(-low / self.middle_code, high / (self.middle_code - 0.5))
        return Groups(self.storable_scale(self.covering(step)), None)
