"""What grids share in which each weight has a code of its own, which picks a point on a line.

The codes are a bit stream down each column. So such grids are packed, read and multiplied alike,
and differ in their points and in how a group's line is fitted and stored.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Grid, Latent, Parts, expand_groups
from jaxoff.quant.grids.lines import Line
from jaxoff.quant.packing import (
    Stream,
    codes_by_row,
    codes_by_run,
    pack,
    packed_shape,
    run_length,
    sum_rows,
    unpack,
)


class ScalarGrid(Grid):
    """By default the points are consecutive integers."""

    # Whether a symmetric grid's scale may be negative, which mirrors the points.
    is_signed: ClassVar[bool] = False

    @property
    def span(self) -> tuple[float, float]:
        """The lowest point and the highest."""
        if self.symmetric:
            return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1
        return 0, 2**self.bits - 1

    @abstractmethod
    def round_latent(self, latent: Latent) -> tuple[jax.Array, Parts]:
        """The codes, [in, out], and all the other parts."""

    @abstractmethod
    def point_decoder(self, parts: Parts, rows: int) -> Callable[[jax.Array], jax.Array]:
        """From codes to points, for so many rows that are spread evenly over the groups."""

    def streams(self, rows: int) -> dict[str, Stream]:
        """The parts that are packed, by name."""
        return {"codes": Stream(rows, self.bits)}

    def line_shapes(self, rows: int, columns: int) -> Parts:
        """The shapes and dtypes of all the parts but the `streams`."""
        shape = self.group_count(rows), columns
        per_group = jax.ShapeDtypeStruct(shape, jnp.dtype(self.scale_dtype))
        return dict.fromkeys(self.proportional_parts, per_group)

    def decode_line(self, parts: Parts, rows: int) -> Line:
        scale = parts["scales"].astype(jnp.float32)
        if "offsets" in self.proportional_parts:
            return Line(scale, parts["offsets"].astype(jnp.float32))
        return Line(scale, None)

    def part_shapes(self, rows: int, columns: int) -> Parts:
        streams = self.streams(rows).items()
        packed = {name: packed_shape(count, columns, bits) for name, (count, bits) in streams}
        return packed | self.line_shapes(rows, columns)

    def encode(self, latent: Latent) -> Parts:
        codes, others = self.round_latent(latent)
        return {"codes": pack(codes, self.bits)} | others

    def decode(self, parts: Parts, rows: int) -> jax.Array:
        points = self.point_decoder(parts, rows)(unpack(parts["codes"], self.bits, rows))
        scale, offset, _ = self.decode_line(parts, rows)
        weights = points * expand_groups(scale, rows)
        if offset is None:
            return weights
        return weights - expand_groups(offset, rows)

    def multiplies_packed(self, rows: int) -> bool:
        return rows % run_length(self.bits) == 0

    def multiply(self, x: jax.Array, parts: Parts, on_cpu: bool) -> jax.Array:
        """Each form is the one that XLA makes a single pass over the words of, on its platform."""
        scale, offset, _ = self.decode_line(parts, len(x))
        if on_cpu:
            product = self._multiply_by_runs(x, parts, scale)
        else:
            product = self._multiply_by_rows(x, parts, scale)
        if offset is None:
            return product
        group_sums = x.reshape(len(offset), -1).sum(axis=1, keepdims=True)
        return product - (group_sums * offset).sum(axis=0)

    def _multiply_by_rows(self, x: jax.Array, parts: Parts, scale: jax.Array) -> jax.Array:
        rows = len(x)
        points = self.point_decoder(parts, rows)(codes_by_row(parts["codes"], self.bits, rows))
        return sum_rows(x[:, None] * points * expand_groups(scale, rows))

    def _multiply_by_runs(self, x: jax.Array, parts: Parts, scale: jax.Array) -> jax.Array:
        """A run of codes fills whole words. A piece is as much of a run as has one scale."""
        run = run_length(self.bits)
        runs = len(x) // run
        piece = min(run, self.group_size or len(x))
        scale = expand_groups(scale, len(x) // piece).reshape(runs, run // piece, -1)
        x = x.reshape(runs, run, 1)
        point_of = self.point_decoder(parts, runs)
        codes = codes_by_run(parts["codes"], self.bits)
        terms = [x[:, at] * point_of(code) for at, code in enumerate(codes)]
        pieces = [
            sum(terms[start : start + piece]) * scale[:, start // piece]
            for start in range(0, run, piece)
        ]
        return jnp.ones(runs) @ sum(pieces)

    def finest_step(self, low: jax.Array, high: jax.Array) -> jax.Array:
        """The size of the least scale under which the points cover [low, high], which holds 0."""
        lowest, highest = self.span
        if not self.symmetric:
            return (high - low) / highest
        if not self.is_signed:
            return jnp.maximum(low / lowest, high / highest)
        larger = jnp.maximum(high, -low)
        smaller = jnp.minimum(high, -low)
        return jnp.maximum(larger / -lowest, smaller / (highest + self.spacing / 2))

    def signed_scale(self, step: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
        """The points reach further below 0 than above it.

        The sign turns that longer side towards the larger extreme, so that no code goes unused.
        """
        if self.symmetric and self.is_signed:
            return jnp.where(high > -low, -step, step)
        return step
