"""The grids that only MLX has. Its format fits them where a `Config` asks for int or nvfp4."""

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Groups
from jaxoff.quant.grids.fp8 import E4M3Grid
from jaxoff.quant.grids.lines import Line
from jaxoff.quant.grids.mxfp4 import E2M1Grid
from jaxoff.quant.grids.nvfp4 import NVFP4
from jaxoff.quant.grids.points import PointGrid
from jaxoff.quant.rounding import straight_through
from jaxoff.quant.small_floats import power_of_two_below

# By width, the share of a group's range that a search clips at most.
_MOST_CLIPPED = {2: 0.6, 3: 0.4, 4: 0.25, 5: 0.15, 6: 0.08, 7: 0.04, 8: 0.02}
_TRIED_SPANS = 10
_LEAST_FINE_BITS = 6
_BFLOAT16_STEP = 2.0**-8
_SUBNORMAL_STEP = 2.0**-9  # of E4M3


class Affine(PointGrid):
    """Evenly spaced points of any width, with a float offset for each group.

    MLX adds a bias, which is minus the offset.
    """

    kind = "mlx_affine"
    standard_fields = (4, 64, False, None)
    has_any_width = True

    @property
    def ratios(self) -> tuple[float, ...]:  # type: ignore[override]
        step = _MOST_CLIPPED[self.bits] / (_TRIED_SPANS - 1)
        return tuple(1 - step * index for index in range(_TRIED_SPANS))

    @property
    def neighbours(self) -> tuple[float, ...]:  # type: ignore[override]
        """On a fine grid, rounding a scale to bfloat16 moves the last point by much of a step."""
        if self.bits < _LEAST_FINE_BITS:
            return ()
        return tuple(1 + step * _BFLOAT16_STEP for step in (0, -1, 1, -2, 2, -3, 3))

    def search_roughly(self, weight: jax.Array, importance: jax.Array) -> Groups:
        if self.bits > 4:
            return self.search(weight, importance)
        return self.search_among(weight, importance, self.ratios[::3])

    def description(self) -> list[str]:
        return [f"{self.bits} bits", "affine", f"groups of {self.group_size}"]


class OneLevelNVFP4(E2M1Grid):
    """NVFP4 without the layer's scale. The scales of most weights are then subnormal."""

    kind = "mlx_nvfp4"
    standard_fields = NVFP4.standard_fields
    ratios = NVFP4.ratios
    neighbours = (0, -1, 1)
    has_coarse_scales = True

    def nudge(self, line: Line, move: jax.Array) -> jax.Array:
        """By `move` steps of E4M3."""
        return line.scale + move * jnp.maximum(power_of_two_below(line.scale) / 8, _SUBNORMAL_STEP)

    def description(self) -> list[str]:
        return ["nvfp4", "no layer scale"]


class MXFP8(E4M3Grid):
    """E4M3 under a power of two for each 32 weights."""

    kind = "mlx_mxfp8"
    standard_fields = (8, 32, True, "float8_e8m0fnu")
    ratios = (1,)
    has_coarse_scales = True

    def storable_scale(self, scale: jax.Array) -> jax.Array:
        return straight_through(scale, power_of_two_below(scale * 4 / 3))

    def covering(self, scale: jax.Array) -> jax.Array:
        return 2 * power_of_two_below(scale)

    def description(self) -> list[str]:
        return ["mxfp8"]
