"""llama.cpp's super-blocks: 256 weights share a float16 unit, and each group's scale is a small
multiple of it.

Offsets have a unit and multiples of their own. The parts "scales" and "offsets" are the units.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Parts, expand_groups
from jaxoff.quant.grids.lines import Line, Sums
from jaxoff.quant.grids.points import PointGrid
from jaxoff.quant.packing import Stream, pack, unpack
from jaxoff.quant.rounding import straight_through

SUPER_BLOCK = 256
_SCALE_MULTIPLES = "scale_multiples"
_OFFSET_MULTIPLES = "offset_multiples"


class TwoLevelGrid(PointGrid):
    """`shared` is a `Line` of the units, [super-blocks, out].

    Multiples may be negative if the grid `is_signed`.
    """

    multiple_bits: ClassVar[int]
    multiple_step: ClassVar[int] = 1  # With 2, the multiples are the odd numbers.
    neighbours: ClassVar[tuple[float, ...]] = (0, -1, 1)

    @property
    def block_rows(self) -> int:
        return SUPER_BLOCK

    @property
    def least_multiple(self) -> int:
        if self.is_signed:
            return -(2 ** (self.multiple_bits - 1))
        return self.multiple_step - 1

    @property
    def most_multiple(self) -> int:
        return self.least_multiple + self.multiple_step * (2**self.multiple_bits - 1)

    @property
    def multiple_parts(self) -> tuple[str, ...]:
        """The parts that hold the multiples, counted from the least one and packed as codes are."""
        if self.symmetric:
            return (_SCALE_MULTIPLES,)
        return (_SCALE_MULTIPLES, _OFFSET_MULTIPLES)

    def choose_shared(self, line: Line) -> Line:
        if line.offset is None:
            return Line(self._covering_unit(line.scale), None)
        return Line(self._covering_unit(line.scale), self._covering_unit(line.offset))

    def round_scale(self, scale: jax.Array, shared: Line) -> jax.Array:
        """It never rounds to 0, where a group could not be fitted further."""
        unit = expand_groups(shared.scale, len(scale))
        least = jnp.where(self.is_signed & (scale / unit < 0), -1, 1)
        multiples = self._multiples(scale, shared.scale)
        return straight_through(scale, jnp.where(multiples == 0, least, multiples) * unit)

    def round_offset(self, offset: jax.Array, shared: Line) -> jax.Array:
        rounded = _times_unit(self._multiples(offset, shared.offset), shared.offset)
        return straight_through(offset, rounded)

    def nudge(self, line: Line, move: jax.Array) -> jax.Array:
        unit = expand_groups(line.shared.scale, len(line.scale))
        return line.scale + move * self.multiple_step * unit

    def refit_shared(self, line: Line, sums: Sums) -> Line:
        """The same least squares as for a group, with each group's terms times its multiples."""
        units = line.shared
        by_scale = self._multiples(line.scale, units.scale)
        by_offset = jnp.zeros_like(by_scale)
        if line.offset is not None:
            by_offset = self._multiples(line.offset, units.offset)
        terms = Sums(
            total=by_offset**2 * sums.total,
            point=by_scale * by_offset * sums.point,
            square=by_scale**2 * sums.square,
            miss=by_offset * sums.miss,
            overlap=by_scale * sums.overlap,
        )
        totals = Sums(*(self._by_block(term).sum(axis=1) for term in terms))
        stretch, shift = totals.best_change(with_offset=not self.symmetric)
        scale_unit = self._moved_unit(units.scale, stretch)
        scale = _times_unit(by_scale, scale_unit)
        if shift is None:
            return Line(scale, None, Line(scale_unit, None))
        offset_unit = self._moved_unit(units.offset, shift)
        return Line(scale, _times_unit(by_offset, offset_unit), Line(scale_unit, offset_unit))

    def code_streams(self, rows: int) -> dict[str, Stream]:
        return super().streams(rows)

    def streams(self, rows: int) -> dict[str, Stream]:
        multiples = Stream(self.group_count(rows), self.multiple_bits)
        return self.code_streams(rows) | dict.fromkeys(self.multiple_parts, multiples)

    def line_shapes(self, rows: int, columns: int) -> Parts:
        units = jax.ShapeDtypeStruct((rows // SUPER_BLOCK, columns), jnp.dtype(self.scale_dtype))
        return dict.fromkeys(self.proportional_parts, units)

    def encode_line(self, line: Line) -> Parts:
        def packed(values: jax.Array, unit: jax.Array) -> jax.Array:
            above = self._multiples(values, unit) - self.least_multiple
            return pack(above / self.multiple_step, self.multiple_bits)

        parts = super().encode_line(line.shared)
        parts[_SCALE_MULTIPLES] = packed(line.scale, line.shared.scale)
        if line.offset is not None:
            parts[_OFFSET_MULTIPLES] = packed(line.offset, line.shared.offset)
        return parts

    def decode_line(self, parts: Parts, rows: int) -> Line:
        def unpacked(name: str, unit: jax.Array) -> jax.Array:
            codes = unpack(parts[name], self.multiple_bits, self.group_count(rows))
            above = codes.astype(jnp.float32) * self.multiple_step
            return _times_unit(above + self.least_multiple, unit)

        units = super().decode_line(parts, rows)
        scale = unpacked(_SCALE_MULTIPLES, units.scale)
        if units.offset is None:
            return Line(scale, None)
        return Line(scale, unpacked(_OFFSET_MULTIPLES, units.offset))

    def _covering_unit(self, values: jax.Array) -> jax.Array:
        """The least unit whose multiples reach all the values of a super-block."""
        low = self._by_block(values).min(axis=1)
        high = self._by_block(values).max(axis=1)
        if self.is_signed:
            unit = jnp.where(high > -low, high, low) / self.least_multiple
        else:
            unit = jnp.maximum(high, 0) / self.most_multiple
        return self.storable_scale(self.covering(unit))

    def _moved_unit(self, unit: jax.Array, change: jax.Array) -> jax.Array:
        """A unit moves by at most half of itself, so that it keeps its sign."""
        return self.storable_scale(unit * (1 + jnp.clip(change / unit, -0.5, 0.5)))

    def _multiples(self, values: jax.Array, unit: jax.Array) -> jax.Array:
        exact = values / expand_groups(unit, len(values))
        step = self.multiple_step
        nearest = jnp.round((exact - (step - 1)) / step) * step + (step - 1)
        return jnp.clip(nearest, self.least_multiple, self.most_multiple)

    def _by_block(self, per_group: jax.Array) -> jax.Array:
        return per_group.reshape(-1, self.group_count(SUPER_BLOCK), per_group.shape[1])


def _times_unit(multiples: jax.Array, unit: jax.Array) -> jax.Array:
    """[groups, out], from each group's multiple and its super-block's unit."""
    return multiples * expand_groups(unit, len(multiples))
