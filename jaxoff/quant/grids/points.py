"""What the named grids share: `weight = scale * point - offset`, where a code picks one of a fixed
set of points.

A grid says what its points are, and how a group's scale and offset are stored. The fitting is all
here, and it only ever settles on values that can be stored.
"""

from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple, Self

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


class Line(NamedTuple):
    """Each group's map from points to weights. The arrays are float32 [groups, out]."""

    scale: jax.Array
    offset: Any  # None on a symmetric grid
    shared: Any = None  # as in `Groups`

    @property
    def groups(self) -> Groups:
        return Groups(
            self.scale, None if self.offset is None else self.offset / self.scale, self.shared
        )

    def weights(self, points: jax.Array) -> jax.Array:
        """Here and below, weights and points are [groups, group size, out]."""
        return points * self.scale[:, None] - (0 if self.offset is None else self.offset[:, None])

    def steps(self, weights: jax.Array) -> jax.Array:
        return (weights if self.offset is None else weights + self.offset[:, None]) / self.scale[
            :, None
        ]


class Sums(NamedTuple):
    """Over each group, weighted by importance.

    A miss is a weight less what its point now stands for.
    """

    total: jax.Array  # of the importance
    point: jax.Array
    square: jax.Array  # of the point
    miss: jax.Array
    overlap: jax.Array  # of the miss and the point

    @classmethod
    def of(cls, points: jax.Array, misses: jax.Array, importance: jax.Array) -> "Sums":
        return cls(
            *(
                (importance * each).sum(axis=1)
                for each in (1, points, points**2, misses, misses * points)
            )
        )

    def after(self, old: Line, new: Line) -> "Sums":
        """Of the same points under another line."""
        stretch = new.scale - old.scale
        shift = 0 if old.offset is None else new.offset - old.offset
        miss = self.miss - stretch * self.point + shift * self.total
        return self._replace(
            miss=miss, overlap=self.overlap - stretch * self.square + shift * self.point
        )

    def best_change(self, with_offset: bool) -> tuple[jax.Array, Any]:
        """Of the scale and the offset, by least squares.

        Where the two cannot be told apart, the scale stays.
        """
        if not with_offset:
            return self.overlap / (self.square + 1e-30), None
        mean = self.point / (self.total + 1e-30)
        spread = self.square - mean * self.point
        stretch = jnp.where(
            spread > 1e-4 * self.square, (self.overlap - mean * self.miss) / (spread + 1e-30), 0
        )
        return stretch, stretch * mean - self.miss / (self.total + 1e-30)


class PointGrid(Grid):
    """By default the points are consecutive integers, and each group has a float scale and perhaps
    a float offset.
    """

    # Bits, group size, symmetric, scale dtype.
    standard_fields: ClassVar[tuple[int, int | None, bool, str | None]]
    other_group_sizes: ClassVar[tuple[int, ...]] = ()
    is_signed: ClassVar[bool] = False  # a scale may be negative, which mirrors the points
    # The spans that a search tries, over the one that covers a group. A negative one is mirrored.
    ratios: ClassVar[tuple[float, ...]] = tuple(1.06 - 0.04 * step for step in range(10))
    # Where scales are coarse: moves, for `nudge`, that a search tries.
    neighbours: ClassVar[tuple[float, ...]] = ()

    @classmethod
    def standard(cls, model_dtype: str = "float32") -> Self:
        bits, group_size, symmetric, scale_dtype = cls.standard_fields
        return cls(bits, group_size, symmetric, scale_dtype or model_dtype)

    @property
    def span(self) -> tuple[float, float]:
        """The lowest point and the highest."""
        lowest = -(2 ** (self.bits - 1)) if self.symmetric else 0
        return lowest, lowest + 2**self.bits - 1

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(steps), *self.span)

    def code_of(self, points: jax.Array) -> jax.Array:
        return points - self.span[0]

    def point_of(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.float32) + self.span[0]

    def choose_shared(self, line: Line) -> Any:
        """`Groups.shared` for these scales and offsets, which are not rounded yet."""
        return None

    def round_scale(self, scale: jax.Array, shared: Any) -> jax.Array:
        return self.storable_scale(scale if self.is_signed else jnp.maximum(scale, 0))

    def round_offset(self, offset: jax.Array, shared: Any) -> jax.Array:
        return self.storable_scale(offset)

    def refit_shared(self, line: Line, sums: Sums) -> Line:
        return line

    def nudge(self, line: Line, move: jax.Array) -> jax.Array:
        """A scale near the line's, for one of `neighbours`."""
        return line.scale * move

    def line_shapes(self, rows: int, columns: int) -> Parts:
        per_group = jax.ShapeDtypeStruct(
            (self.group_count(rows), columns), jnp.dtype(self.scale_dtype)
        )
        return dict.fromkeys(self.proportional_parts, per_group)

    def encode_line(self, line: Line) -> Parts:
        return {
            name: each.astype(self.scale_dtype)
            for name, each in zip(self.proportional_parts, line, strict=False)
        }

    def decode_line(self, parts: Parts, rows: int) -> Line:
        offset = None if self.symmetric else parts["offsets"].astype(jnp.float32)
        return Line(parts["scales"].astype(jnp.float32), offset)

    @property
    def proportional_parts(self) -> tuple[str, ...]:
        return ("scales",) if self.symmetric else ("scales", "offsets")

    def part_shapes(self, rows: int, columns: int) -> Parts:
        codes = jax.ShapeDtypeStruct((packed_rows(rows, self.bits), columns), jnp.uint32)
        return {"codes": codes} | self.line_shapes(rows, columns)

    def cover(self, weight: jax.Array) -> Groups:
        line = self._spanning(*self._extremes(self.split_groups(weight)))
        return self._round_covering(line._replace(shared=self.choose_shared(line))).groups

    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        """First with any scales, among spans that clip more and more.

        Then among those nearby that can be stored.
        """
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        low, high = self._extremes(weights)

        def free(ratio: jax.Array) -> tuple[jax.Array, Line]:
            line = self._spanning(low * abs(ratio), high * abs(ratio))
            line = line._replace(scale=line.scale * jnp.sign(ratio))
            points = self.nearest_point(line.steps(weights))
            sums = Sums.of(points, misses := weights - line.weights(points), importance)
            stretch, shift = sums.best_change(not self.symmetric)
            gain = stretch * sums.overlap - (0 if shift is None else shift * sums.miss)
            best = Line(line.scale + stretch, None if shift is None else line.offset + shift)
            return (importance * misses**2).sum(axis=1) - gain, best

        line = _least(free, jnp.array(self.ratios, jnp.float32))
        line = self._round_covering(line._replace(shared=self.choose_shared(line)))
        return self._refit(weights, self._best_neighbour(weights, line, importance), importance)[
            1
        ].groups

    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        points, line = self._refit(weights, self._line_of(groups), importance)
        return line.weights(points).reshape(weight.shape), line.groups

    def fake_quant(self, latent: Latent) -> jax.Array:
        line, steps = self._shifted_steps(latent)
        is_clipped = (steps < self.span[0] - self.spacing / 2) | (
            steps > self.span[1] + self.spacing / 2
        )
        points = straight_through(jnp.where(is_clipped, 0, steps), self.nearest_point(steps))
        return line.weights(points).reshape(latent.steps.shape)

    def encode(self, latent: Latent) -> Parts:
        line, steps = self._shifted_steps(latent)
        codes = self.code_of(self.nearest_point(steps)).reshape(latent.steps.shape)
        return {"codes": pack(codes, self.bits)} | self.encode_line(line)

    def decode(self, parts: Parts, rows: int) -> jax.Array:
        points = self.point_of(unpack(parts["codes"], self.bits, rows))
        scale, offset, _ = self.decode_line(parts, rows)
        return points * expand_groups(scale, rows) - (
            0 if offset is None else expand_groups(offset, rows)
        )

    def multiplies_packed(self, rows: int) -> bool:
        return rows % run_length(self.bits) == 0

    def multiply(self, x: jax.Array, parts: Parts, on_cpu: bool) -> jax.Array:
        """In the forms of `IntGrid.multiply`. Offsets need only each group's sum of `x`."""
        scale, offset, _ = self.decode_line(parts, len(x))
        rows = len(x)
        run = run_length(self.bits)
        shift = (
            0
            if offset is None
            else (x.reshape(len(offset), -1).sum(axis=1, keepdims=True) * offset).sum(axis=0)
        )
        if not on_cpu:
            points = self.point_of(codes_by_row(parts["codes"], self.bits, rows))
            return sum_rows(x[:, None] * points * expand_groups(scale, rows)) - shift
        piece = min(run, self.group_size or rows)  # of a run of codes, under one scale
        x = x.reshape(-1, run, 1)
        scale = expand_groups(scale, rows // piece).reshape(rows // run, run // piece, -1)
        terms = [
            x[:, at] * self.point_of(code)
            for at, code in enumerate(codes_by_run(parts["codes"], self.bits))
        ]
        pieces = (
            sum(terms[start : start + piece]) * scale[:, start // piece]
            for start in range(0, run, piece)
        )
        return jnp.ones(len(x)) @ sum(pieces) - shift

    def __str__(self) -> str:
        grouping = (
            f", groups of {self.group_size}" if self.group_size != self.standard_fields[1] else ""
        )
        return (
            self.kind
            + grouping
            + (f", {self.activation_bits}-bit activations" if self.activation_bits else "")
        )

    def _extremes(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jnp.minimum(weights.min(axis=1), 0), jnp.maximum(weights.max(axis=1), 0)

    def _spanning(self, low: jax.Array, high: jax.Array) -> Line:
        """The finest line that covers [low, high].

        A signed scale turns the lowest point to the larger extreme.
        """
        lowest, highest = self.span
        if not self.symmetric:
            return Line((high - low) / highest + 1e-30, -low)
        if not self.is_signed:
            return Line(jnp.maximum(low / lowest, high / highest) + 1e-30, None)
        larger = jnp.maximum(high, -low)
        smaller = jnp.minimum(high, -low)
        step = jnp.maximum(larger / -lowest, smaller / (highest + self.spacing / 2)) + 1e-30
        return Line(jnp.where(high > -low, -step, step), None)

    def _round_covering(self, line: Line) -> Line:
        scale = self.round_scale(
            line.scale if line.shared is not None else self.covering(line.scale), line.shared
        )
        return Line(
            scale,
            None if line.offset is None else self.round_offset(line.offset, line.shared),
            line.shared,
        )

    def _line_of(self, groups: Groups) -> Line:
        scale = self.round_scale(groups.scale, groups.shared)
        offset = (
            None if groups.zero is None else self.round_offset(groups.zero * scale, groups.shared)
        )
        # Without the barrier, XLA would round a group's scale and offset again for each of its
        # weights.
        return jax.lax.optimization_barrier(Line(scale, offset, groups.shared))

    def _shifted_steps(self, latent: Latent) -> tuple[Line, jax.Array]:
        line = self._line_of(latent.groups)
        steps = self.split_groups(latent.steps)
        return line, steps if line.offset is None else steps + (line.offset / line.scale)[:, None]

    def _refit(
        self, weights: jax.Array, line: Line, importance: jax.Array
    ) -> tuple[jax.Array, Line]:
        """The nearest points, and the best line for them.

        The offset makes up for the rounding of the scale.
        """
        points = self.nearest_point(line.steps(weights))
        sums = Sums.of(points, weights - line.weights(points), importance)
        new = line._replace(
            scale=self.round_scale(
                line.scale + sums.best_change(not self.symmetric)[0], line.shared
            )
        )
        if line.offset is not None:
            offset = line.offset - sums.after(line, new).miss / (sums.total + 1e-30)
            new = new._replace(offset=self.round_offset(offset, line.shared))
        return points, jax.lax.optimization_barrier(self.refit_shared(new, sums.after(line, new)))

    def _best_neighbour(self, weights: jax.Array, line: Line, importance: jax.Array) -> Line:
        def stored(move: jax.Array) -> tuple[jax.Array, Line]:
            scale = self.round_scale(self.nudge(line, move), line.shared)
            # The middle of the span stays where it is.
            centred = (
                None
                if line.offset is None
                else line.offset + (scale - line.scale) * self.span[1] / 2
            )
            near = Line(scale, None if centred is None else self.round_offset(centred, line.shared))
            near = jax.lax.optimization_barrier(near)
            return (
                importance * (weights - near.weights(self.nearest_point(near.steps(weights)))) ** 2
            ).sum(1), near

        return (
            _least(stored, jnp.array(self.neighbours, jnp.float32))._replace(shared=line.shared)
            if self.neighbours
            else line
        )


class TableGrid(PointGrid):
    """Its points are unevenly spaced."""

    @property
    @abstractmethod
    def table(self) -> tuple[float, ...]:
        """By code, in rising order."""

    @property
    def span(self) -> tuple[float, float]:
        return self.table[0], self.table[-1]

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        points = jnp.full_like(steps, self.table[0])
        for below, above in zip(self.table, self.table[1:], strict=False):
            points = jnp.where(steps > (below + above) / 2, above, points)
        return points

    def code_of(self, points: jax.Array) -> jax.Array:
        return sum((points > point for point in self.table), jnp.int32(0))

    def point_of(self, codes: jax.Array) -> jax.Array:
        return look_up(self.table, codes)


def look_up(table: tuple[float, ...], codes: jax.Array) -> jax.Array:
    """By selects, which fuse into a vectorized loop where a gather would not."""
    if len(table) == 1:
        return jnp.full(codes.shape, table[0], jnp.float32)
    half = len(table) // 2
    return jnp.where(codes & half, look_up(table[half:], codes), look_up(table[:half], codes))


def _least(candidate: Any, choices: jax.Array) -> Line:
    """For each group, the line with the least error. Only the best so far is kept."""

    def keep_better(best: tuple[jax.Array, Line], choice: jax.Array) -> tuple[Any, None]:
        new = candidate(choice)
        return jax.tree.map(lambda old, own: jnp.where(new[0] < best[0], own, old), best, new), None

    shapes = jax.eval_shape(candidate, choices[0])
    start = (
        jnp.full(shapes[0].shape, jnp.inf),
        jax.tree.map(lambda each: jnp.ones(each.shape), shapes[1]),
    )
    return jax.lax.scan(keep_better, start, choices)[0][1]
