"""E4M3 under a scale for each output channel, or for each block of 128 x 128 weights.

A float's precision does not depend on its scale. So all the blocks of the same 128 inputs get one,
which then holds however the outputs are split or reordered among devices. It is kept for every
column, as other grids' scales are.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Groups, Parts
from jaxoff.quant.grids.points import PointGrid
from jaxoff.quant.rounding import round_in_groups, straight_through
from jaxoff.quant.small_floats import E4M3_MAX, decode_e4m3, encode_e4m3, round_e4m3

BLOCK = 128


class E4M3Grid(PointGrid):
    span = (-E4M3_MAX, E4M3_MAX)
    spacing = 8
    fineness = 1 / 8

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        return round_e4m3(steps)

    def code_of(self, points: jax.Array) -> jax.Array:
        return encode_e4m3(points)

    def point_of(self, codes: jax.Array) -> jax.Array:
        return decode_e4m3(codes)


class FP8(E4M3Grid):
    kind = "fp8"
    standard_fields = (8, None, True, None)
    other_group_sizes = (BLOCK,)
    input_bits = 8
    ratios = (1, 1.2, 1.45, 1.7)

    def round_scale(self, scale: jax.Array, shared: Any) -> jax.Array:
        if self.group_size:
            scale = straight_through(
                scale, jnp.broadcast_to(scale.max(axis=1, keepdims=True), scale.shape)
            )
        return super().round_scale(scale, shared)

    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        return self.cover(weight) if self.group_size else super().search(weight, importance)

    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        if not self.group_size:
            return super().project(weight, groups, importance)
        scale = groups.scale[:, None]
        return (round_e4m3(self.split_groups(weight) / scale) * scale).reshape(weight.shape), groups

    def multiply_scales(self, parts: Parts, ratios: jax.Array) -> Parts:
        ratios = jnp.broadcast_to(ratios, parts["scales"].shape)
        return super().multiply_scales(
            parts, ratios.mean(axis=-1, keepdims=True) if self.group_size else ratios
        )

    def round_inputs(self, x: jax.Array, parts: Parts) -> jax.Array:
        """Each token by itself, and beside blocks each 128 of its channels."""
        return round_in_groups(x, self.group_size, lambda peak: peak / E4M3_MAX, round_e4m3)
