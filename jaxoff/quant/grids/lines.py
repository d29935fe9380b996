"""A group's weights are a line of its points. This fits such lines by weighted least squares.

Weights and points are [groups, group size, out], and the importance is [groups, group size, 1].
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Groups

Fit = TypeVar("Fit")
TINY = 1e-30  # It keeps a group of zeros from dividing by 0.


class Line(NamedTuple):
    """`weight = scale * point - offset`. The arrays are float32 [groups, out]."""

    scale: jax.Array
    offset: Any  # It is None on a grid without offsets.
    shared: Any = None  # The upper level of scales, as in `Groups`.

    @property
    def groups(self) -> Groups:
        if self.offset is None:
            return Groups(self.scale, None, self.shared)
        return Groups(self.scale, self.offset / self.scale, self.shared)

    def weights(self, points: jax.Array) -> jax.Array:
        weights = points * self.scale[:, None]
        if self.offset is None:
            return weights
        return weights - self.offset[:, None]

    def steps(self, weights: jax.Array) -> jax.Array:
        """The inverse of `weights`."""
        if self.offset is not None:
            weights = weights + self.offset[:, None]
        return weights / self.scale[:, None]


class Sums(NamedTuple):
    """Sums over each group, weighted by importance.

    A miss is a weight less what its point now stands for.
    """

    total: jax.Array  # of the importance
    point: jax.Array
    square: jax.Array  # of the point
    miss: jax.Array
    overlap: jax.Array  # of the miss and the point

    @classmethod
    def of(cls, points: jax.Array, misses: jax.Array, importance: jax.Array) -> "Sums":
        terms = (1, points, points**2, misses, misses * points)
        return cls(*((importance * term).sum(axis=1) for term in terms))

    def after(self, old: Line, new: Line) -> "Sums":
        """The sums of the same points under another line."""
        stretch = new.scale - old.scale
        miss = self.miss - stretch * self.point
        overlap = self.overlap - stretch * self.square
        if old.offset is not None:
            shift = new.offset - old.offset
            miss += shift * self.total
            overlap += shift * self.point
        return self._replace(miss=miss, overlap=overlap)

    def best_change(self, with_offset: bool) -> tuple[jax.Array, Any]:
        """What to add to the scale, and to the offset if there is one.

        Where the two cannot be told apart, the scale stays.
        """
        if not with_offset:
            return best_stretch(self.overlap, self.square), None
        mean = self.point / (self.total + TINY)
        spread = self.square - mean * self.point
        stretch = best_stretch(self.overlap - mean * self.miss, spread)
        stretch = jnp.where(spread > 1e-4 * self.square, stretch, 0)
        return stretch, stretch * mean - self.miss / (self.total + TINY)


def including_zero(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each group's range, widened to hold 0."""
    return jnp.minimum(low, 0), jnp.maximum(high, 0)


def extremes(weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    return weights.min(axis=1), weights.max(axis=1)


def best_stretch(overlap: jax.Array, square: jax.Array) -> jax.Array:
    """The change of a scale that leaves the least error, from those two of the `Sums`."""
    return overlap / (square + TINY)


def squared_error(misses: jax.Array, importance: jax.Array) -> jax.Array:
    return (importance * misses**2).sum(axis=1)


def least_error(candidate: Callable[[jax.Array], tuple[jax.Array, Fit]], choices: Any) -> Fit:
    """For each group, the first of the fits with the least error.

    `candidate(choice)` gives the errors, [groups, out], and a fit made of such arrays. Only the
    best so far is kept, so memory does not grow with the choices.
    """
    choices = jnp.array(choices, jnp.float32)

    def keep_better(index: jax.Array, best: tuple[jax.Array, Fit]) -> tuple[jax.Array, Fit]:
        new = candidate(choices[index])
        is_better = (new[0] < best[0]) | (index == 0)
        return jax.tree.map(lambda old, own: jnp.where(is_better, own, old), best, new)

    start = jax.tree.map(jnp.zeros_like, jax.eval_shape(candidate, choices[0]))
    return jax.lax.fori_loop(0, len(choices), keep_better, start)[1]
