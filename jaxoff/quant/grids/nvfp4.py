"""NVIDIA's NVFP4: E2M1 under an E4M3 scale for each 16 weights, and those under one scale for the
layer.

The layer's scale is a power of two here, so that bfloat16, into which transformers unpacks, holds
every weight. Rounded inputs have the same two levels. The layer's scale for them is measured last,
and is 0 until then.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.quant.grids.base import INPUT_SCALE, Parts
from jaxoff.quant.grids.lines import Line
from jaxoff.quant.grids.mxfp4 import E2M1Grid
from jaxoff.quant.rounding import round_in_groups, straight_through
from jaxoff.quant.small_floats import E2M1_MAX, E4M3_MAX, power_of_two_below, round_e2m1, round_e4m3

LAYER_SCALE = "layer_scale"  # it divides, and is kept for every column, [1, out]


class NVFP4(E2M1Grid):
    kind = "nvfp4"
    standard_fields = (4, 16, True, "float8_e4m3fn")
    # At 1.5 a group's peak lands on 4, and not on 6, which has no point near it.
    ratios = (0.8, 0.9, 1, 1.1, 1.2, 1.35, 1.5, 1.65)
    neighbours = (1, 0.91, 1.1)

    def choose_shared(self, line: Line) -> jax.Array:
        return jnp.full_like(line.scale[:1], layer_scale_for(line.scale.max() * E2M1_MAX))

    def round_scale(self, scale: jax.Array, shared: jax.Array) -> jax.Array:
        return straight_through(scale, self.storable_scale(jnp.maximum(scale, 0) * shared) / shared)

    def line_shapes(self, rows: int, columns: int) -> Parts:
        names = (LAYER_SCALE, INPUT_SCALE) if self.activation_bits else (LAYER_SCALE,)
        per_layer = jax.ShapeDtypeStruct((1, columns), jnp.float32)
        return super().line_shapes(rows, columns) | dict.fromkeys(names, per_layer)

    def encode_line(self, line: Line) -> Parts:
        parts = {
            "scales": (line.scale * line.shared).astype(self.scale_dtype),
            LAYER_SCALE: line.shared,
        }
        return parts | ({INPUT_SCALE: jnp.zeros_like(line.shared)} if self.activation_bits else {})

    def decode_line(self, parts: Parts, rows: int) -> Line:
        return Line(parts["scales"].astype(jnp.float32) / parts[LAYER_SCALE], None)

    def round_inputs(self, x: jax.Array, parts: Parts) -> jax.Array:
        measured = parts[INPUT_SCALE][0, 0] if INPUT_SCALE in parts else 0
        shared = jnp.where(
            measured > 0, measured, layer_scale_for(jnp.abs(x).max(axis=-1)[..., None, None])
        )
        return round_in_groups(
            x,
            self.group_size,
            lambda peak: round_e4m3(peak / E2M1_MAX * shared) / shared,
            round_e2m1,
        )

    def fuse(self, layers: Sequence[Parts]) -> list[Parts]:
        """Only a group below 1/7000 of the largest weight can lose bits of its scale."""
        least = min(parts[LAYER_SCALE].min() for parts in layers)
        shifted = (
            parts["scales"].astype(np.float32) * (least / parts[LAYER_SCALE]) for parts in layers
        )
        return [
            parts
            | {
                "scales": scales.astype(self.scale_dtype),
                LAYER_SCALE: np.full_like(parts[LAYER_SCALE], least),
            }
            for parts, scales in zip(layers, shifted, strict=True)
        ]


def layer_scale_for(peak: jax.Array | np.ndarray) -> jax.Array:
    """It leaves room for values of twice the peak."""
    return power_of_two_below(E4M3_MAX * E2M1_MAX / 2 / (jnp.asarray(peak) + 1e-30))
