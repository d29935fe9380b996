"""llama.cpp's super-blocks: 256 weights share a float16 unit, and each group's scale is a small
multiple of it.

Offsets have a unit and multiples of their own. The parts "scales" and "offsets" are the units.
"""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Parts, expand_groups
from jaxoff.quant.grids.points import Line, PointGrid, Sums
from jaxoff.quant.packing import pack, packed_rows, unpack
from jaxoff.quant.rounding import straight_through

SUPER_BLOCK = 256
_MULTIPLES = ("scale_multiples", "offset_multiples")


class TwoLevelGrid(PointGrid):
    """`shared` is a `Line` of the units, [super-blocks, out].

    Multiples are signed if the grid is symmetric.
    """

    multiple_bits: ClassVar[int]
    neighbours = (0, -1, 1)

    @property
    def block_rows(self) -> int:
        return SUPER_BLOCK

    @property
    def least_multiple(self) -> int:
        return -(2 ** (self.multiple_bits - 1)) if self.symmetric else 0

    @property
    def most_multiple(self) -> int:
        return self.least_multiple + 2**self.multiple_bits - 1

    def choose_shared(self, line: Line) -> Line:
        def unit_of(values: jax.Array) -> jax.Array:
            low = self._by_block(values).min(axis=1)
            high = self._by_block(values).max(axis=1)
            if self.symmetric:
                return self.storable_scale(
                    self.covering(jnp.where(high > -low, high, low) / self.least_multiple)
                )
            return self.storable_scale(self.covering(jnp.maximum(high, 0) / self.most_multiple))

        return Line(unit_of(line.scale), None if line.offset is None else unit_of(line.offset))

    def round_scale(self, scale: jax.Array, shared: Line) -> jax.Array:
        """Never to 0, where a group could not be fitted further."""
        unit = expand_groups(shared.scale, len(scale))
        least = jnp.where(self.symmetric & (scale / unit < 0), -1, 1)
        multiples = self._multiples(scale, shared.scale)
        return straight_through(scale, jnp.where(multiples == 0, least, multiples) * unit)

    def round_offset(self, offset: jax.Array, shared: Line) -> jax.Array:
        rounded = self._multiples(offset, shared.offset) * expand_groups(shared.offset, len(offset))
        return straight_through(offset, rounded)

    def nudge(self, line: Line, move: jax.Array) -> jax.Array:
        return line.scale + move * expand_groups(line.shared.scale, len(line.scale))

    def refit_shared(self, line: Line, sums: Sums) -> Line:
        """The same least squares as for a group, with each group's terms times its multiples."""
        units = line.shared
        by_scale = self._multiples(line.scale, line.shared.scale)
        by_offset = (
            0 * by_scale if line.offset is None else self._multiples(line.offset, units.offset)
        )
        factors = (by_offset**2, by_scale * by_offset, by_scale**2, by_offset, by_scale)
        totals = Sums(
            *(
                self._by_block(factor * each).sum(axis=1)
                for factor, each in zip(factors, sums, strict=True)
            )
        )
        stretch, shift = totals.best_change(not self.symmetric)

        def moved(
            unit: jax.Array, change: jax.Array, multiples: jax.Array
        ) -> tuple[jax.Array, jax.Array]:
            unit = self.storable_scale(unit * (1 + jnp.clip(change / unit, -0.5, 0.5)))
            return unit, multiples * expand_groups(unit, len(multiples))

        scale_unit, scale = moved(units.scale, stretch, by_scale)
        offset_unit, offset = (
            (None, None) if shift is None else moved(units.offset, shift, by_offset)
        )
        return Line(scale, offset, Line(scale_unit, offset_unit))

    def line_shapes(self, rows: int, columns: int) -> Parts:
        units = jax.ShapeDtypeStruct((rows // SUPER_BLOCK, columns), jnp.dtype(self.scale_dtype))
        words = jax.ShapeDtypeStruct(
            (packed_rows(self.group_count(rows), self.multiple_bits), columns), jnp.uint32
        )
        return dict.fromkeys(self.proportional_parts, units) | dict.fromkeys(
            self.multiple_parts, words
        )

    @property
    def multiple_parts(self) -> tuple[str, ...]:
        """Packed as codes are, less the least multiple."""
        return _MULTIPLES[: len(self.proportional_parts)]

    def encode_line(self, line: Line) -> Parts:
        return super().encode_line(line.shared) | {
            name: pack(self._multiples(values, unit) - self.least_multiple, self.multiple_bits)
            for name, values, unit in zip(self.multiple_parts, line, line.shared, strict=False)
        }

    def decode_line(self, parts: Parts, rows: int) -> Line:
        units = super().decode_line(parts, rows)
        groups = self.group_count(rows)

        def values(name: str, unit: jax.Array) -> jax.Array:
            multiples = (
                unpack(parts[name], self.multiple_bits, groups).astype(jnp.float32)
                + self.least_multiple
            )
            return multiples * expand_groups(unit, groups)

        return Line(
            values(_MULTIPLES[0], units.scale),
            None if self.symmetric else values(_MULTIPLES[1], units.offset),
        )

    def _multiples(self, values: jax.Array, unit: Any) -> jax.Array:
        return jnp.clip(
            jnp.round(values / expand_groups(unit, len(values))),
            self.least_multiple,
            self.most_multiple,
        )

    def _by_block(self, per_group: jax.Array) -> jax.Array:
        return per_group.reshape(-1, self.group_count(SUPER_BLOCK), per_group.shape[1])
