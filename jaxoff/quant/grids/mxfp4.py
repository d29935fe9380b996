"""The Open Compute Project's MXFP4: E2M1 under a power of two for each 32 weights."""

import jax

from jaxoff.quant.grids.base import Parts
from jaxoff.quant.grids.points import PointGrid
from jaxoff.quant.rounding import round_in_groups, straight_through
from jaxoff.quant.small_floats import (
    E2M1_MAX,
    decode_e2m1,
    encode_e2m1,
    power_of_two_below,
    round_e2m1,
)


class E2M1Grid(PointGrid):
    span = (-E2M1_MAX, E2M1_MAX)
    input_bits = 4

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        return round_e2m1(steps)

    def code_of(self, points: jax.Array) -> jax.Array:
        return encode_e2m1(points)

    def point_of(self, codes: jax.Array) -> jax.Array:
        return decode_e2m1(codes)


class MXFP4(E2M1Grid):
    kind = "mxfp4"
    standard_fields = (4, 32, True, "float8_e8m0fnu")
    ratios = (1,)
    neighbours = (1, 0.5, 0.25)
    has_coarse_scales = True

    def storable_scale(self, scale: jax.Array) -> jax.Array:
        return straight_through(scale, power_of_two_below(scale * 4 / 3))

    def covering(self, scale: jax.Array) -> jax.Array:
        return _scale_for(scale * E2M1_MAX)

    def round_inputs(self, x: jax.Array, parts: Parts) -> jax.Array:
        return round_in_groups(x, self.group_size, _scale_for, round_e2m1)


def _scale_for(peak: jax.Array) -> jax.Array:
    """As in compressed-tensors and vLLM: the peak lands between 3.5 and 7."""
    return power_of_two_below(peak / 3.5)
