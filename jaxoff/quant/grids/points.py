"""What the named grids share: `weight = scale * point - offset`, where a code picks one of a fixed
set of points.

A grid says what its points are, and how a group's scale and offset are stored. The fitting is all
here, and it only ever settles on values that can be stored.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Groups, Latent, Parts
from jaxoff.quant.grids.lines import (
    TINY,
    Line,
    Sums,
    extremes,
    including_zero,
    least_error,
    squared_error,
)
from jaxoff.quant.grids.scalar import ScalarGrid
from jaxoff.quant.rounding import straight_through


class PointGrid(ScalarGrid):
    """By default each group has a float scale, and a float offset unless it is symmetric."""

    # The spans that a search tries, over the one that covers a group. A negative one is mirrored.
    ratios: ClassVar[tuple[float, ...]] = tuple(1.06 - 0.04 * step for step in range(10))
    # Where scales are coarse, a search also tries these moves of `nudge`.
    neighbours: ClassVar[tuple[float, ...]] = ()

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        return jnp.clip(jnp.round(steps), *self.span)

    def weighted_nearest(self, steps: jax.Array, importance: jax.Array) -> jax.Array:
        """The importance matters only where weights choose their points together."""
        return self.nearest_point(steps)

    def reach(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """For each group, the range that its points should span at a ratio of 1."""
        return including_zero(*extremes(weights))

    def code_of(self, points: jax.Array) -> jax.Array:
        return points - self.span[0]

    def point_of(self, codes: jax.Array) -> jax.Array:
        return codes.astype(jnp.float32) + self.span[0]

    def choose_shared(self, line: Line) -> Any:
        """`Groups.shared` for these scales and offsets, which are not rounded yet."""
        return None

    def round_scale(self, scale: jax.Array, shared: Any) -> jax.Array:
        if not self.is_signed:
            scale = jnp.maximum(scale, 0)
        return self.storable_scale(scale)

    def round_offset(self, offset: jax.Array, shared: Any) -> jax.Array:
        return self.storable_scale(offset)

    def refit_shared(self, line: Line, sums: Sums) -> Line:
        return line

    def nudge(self, line: Line, move: jax.Array) -> jax.Array:
        """A scale near the line's, for one of `neighbours`."""
        return line.scale * move

    def encode_line(self, line: Line) -> Parts:
        parts = {"scales": line.scale.astype(self.scale_dtype)}
        if line.offset is not None:
            parts["offsets"] = line.offset.astype(self.scale_dtype)
        return parts

    @property
    def proportional_parts(self) -> tuple[str, ...]:
        if self.symmetric:
            return ("scales",)
        return ("scales", "offsets")

    def cover(self, weight: jax.Array) -> Groups:
        line = self._spanning(*self.reach(self.split_groups(weight)))
        return self._round_covering(line).groups

    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        return self.search_among(weight, importance, self.ratios)

    def search_among(
        self, weight: jax.Array, importance: jax.Array, ratios: tuple[float, ...]
    ) -> Groups:
        """It first tries any scales, among spans that clip more and more.

        Then it tries those nearby that can be stored.
        """
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        line = self._round_covering(self._best_span(weights, importance, ratios))
        if self.neighbours:
            line = self._best_neighbour(weights, line, importance)
        _, line = self._refit(weights, line, importance)
        return line.groups

    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        weights = self.split_groups(weight)
        importance = self.split_groups(importance[:, None])
        points, line = self._refit(weights, self.stored_line(groups), importance)
        return line.weights(points).reshape(weight.shape), line.groups

    def fake_quant(self, latent: Latent) -> jax.Array:
        line, steps = self._shifted_steps(latent)
        lowest, highest = self.span
        margin = self.spacing / 2
        is_clipped = (steps < lowest - margin) | (steps > highest + margin)
        points = straight_through(jnp.where(is_clipped, 0, steps), self.nearest_point(steps))
        return line.weights(points).reshape(latent.steps.shape)

    def round_latent(self, latent: Latent) -> tuple[jax.Array, Parts]:
        line, steps = self._shifted_steps(latent)
        codes = self.code_of(self.nearest_point(steps)).reshape(latent.steps.shape)
        return codes, self.encode_line(line)

    def point_decoder(self, parts: Parts, rows: int) -> Callable[[jax.Array], jax.Array]:
        return self.point_of

    def description(self) -> list[str]:
        if self.group_size == self.standard().group_size:
            return [self.kind]
        return [self.kind, f"groups of {self.group_size}"]

    def _spanning(self, low: jax.Array, high: jax.Array) -> Line:
        """The finest line that covers [low, high]."""
        scale = self.signed_scale(self.finest_step(low, high) + TINY, low, high)
        if self.symmetric:
            return Line(scale, None)
        return Line(scale, -low)

    def _round_covering(self, line: Line) -> Line:
        """A line that can be stored and still covers its group, with its upper level."""
        shared = self.choose_shared(line)
        scale = line.scale
        if shared is None:
            scale = self.covering(scale)
        rounded = Line(self.round_scale(scale, shared), None, shared)
        if line.offset is None:
            return rounded
        return rounded._replace(offset=self.round_offset(line.offset, shared))

    def stored_line(self, groups: Groups) -> Line:
        scale = self.round_scale(groups.scale, groups.shared)
        offset = None
        if groups.zero is not None:
            offset = self.round_offset(groups.zero * scale, groups.shared)
        # Without the barrier, XLA would round a group's scale and offset again for each of its
        # weights.
        return jax.lax.optimization_barrier(Line(scale, offset, groups.shared))

    def _shifted_steps(self, latent: Latent) -> tuple[Line, jax.Array]:
        """The stored line, and the steps measured from its point 0 and split into groups."""
        line = self.stored_line(latent.groups)
        steps = self.split_groups(latent.steps)
        if line.offset is not None:
            steps += (line.offset / line.scale)[:, None]
        return line, steps

    def _nearest(
        self, weights: jax.Array, line: Line, importance: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The nearest points under `line`, and by how much they miss the weights."""
        points = self.weighted_nearest(line.steps(weights), importance)
        return points, weights - line.weights(points)

    def _refit(
        self, weights: jax.Array, line: Line, importance: jax.Array
    ) -> tuple[jax.Array, Line]:
        """The nearest points, and the best line for them.

        The offset makes up for the rounding of the scale.
        """
        points, misses = self._nearest(weights, line, importance)
        sums = Sums.of(points, misses, importance)
        stretch, _ = sums.best_change(with_offset=not self.symmetric)
        new = line._replace(scale=self.round_scale(line.scale + stretch, line.shared))
        if line.offset is not None:
            offset = line.offset - sums.after(line, new).miss / (sums.total + TINY)
            new = new._replace(offset=self.round_offset(offset, line.shared))
        return points, jax.lax.optimization_barrier(self.refit_shared(new, sums.after(line, new)))

    def _best_span(
        self, weights: jax.Array, importance: jax.Array, ratios: tuple[float, ...]
    ) -> Line:
        low, high = self.reach(weights)

        def candidate(ratio: jax.Array) -> tuple[jax.Array, Line]:
            line = self._spanning(low * abs(ratio), high * abs(ratio))
            line = line._replace(scale=line.scale * jnp.sign(ratio))
            points, misses = self._nearest(weights, line, importance)
            sums = Sums.of(points, misses, importance)
            stretch, shift = sums.best_change(with_offset=not self.symmetric)
            gain = stretch * sums.overlap
            best = line._replace(scale=line.scale + stretch)
            if shift is not None:
                gain -= shift * sums.miss
                best = best._replace(offset=line.offset + shift)
            return squared_error(misses, importance) - gain, best

        return least_error(candidate, ratios)

    def _best_neighbour(self, weights: jax.Array, line: Line, importance: jax.Array) -> Line:
        def candidate(move: jax.Array) -> tuple[jax.Array, Line]:
            scale = self.round_scale(self.nudge(line, move), line.shared)
            offset = None
            if line.offset is not None:
                # The middle of the span stays where it is.
                centred = line.offset + (scale - line.scale) * self.span[1] / 2
                offset = self.round_offset(centred, line.shared)
            near = jax.lax.optimization_barrier(Line(scale, offset))
            _, misses = self._nearest(weights, near, importance)
            return squared_error(misses, importance), near

        return least_error(candidate, self.neighbours)._replace(shared=line.shared)


class TableGrid(PointGrid):
    """Its points are unevenly spaced."""

    @property
    @abstractmethod
    def table(self) -> tuple[float, ...]:
        """The point of each code, in rising order."""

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
    """`table[codes]` by selects, which fuse into a vectorized loop where a gather would not."""
    if len(table) == 1:
        return jnp.full(codes.shape, table[0], jnp.float32)
    half = len(table) // 2
    return jnp.where(codes & half, look_up(table[half:], codes), look_up(table[:half], codes))
