"""llama.cpp's codebooks, and the search for the entry that is nearest to a run of weights.

An entry gives each weight of a run of 4 or 8 one of a few levels. Trying all entries would take
longer than the rest of a solve. So space is cut into 65,536 cells, each of which lists the 8
entries nearest to its middle, and only those are tried. That adds 1 to 2% to the squared error.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.gguf_package import import_gguf

_WORD_BITS = 16  # A word has a field for each weight of a run: its level, or its part of a cell.
_CANDIDATES = 8
_CELLS_AT_ONCE = 4096


@dataclass(frozen=True)
class Codebook:
    """An entry is handled as a word, with the number of each weight's level in a field.

    Attributes:
        name: of the type whose entries it has, as the gguf package calls it.
        run: the weights of an entry.
        levels: in rising order. All but the last two are evenly spaced.
        middles: of the intervals into which each axis is cut, in rising order.
    """

    name: str
    run: int
    levels: tuple[float, ...]
    middles: tuple[float, ...]

    def nearest(self, runs: jax.Array, importance: jax.Array) -> jax.Array:
        """The words, [n, out], for `runs`, [n, run, out]. `importance` is [n, run, 1]."""
        borders = np.convolve(self.middles, [0.5, 0.5], "valid").astype(np.float32)
        intervals = sum(((runs > border).astype(jnp.int32) for border in borders), jnp.int32(0))
        cells = self._join(intervals)

        def keep_better(
            best: tuple[jax.Array, jax.Array], candidates: jax.Array
        ) -> tuple[tuple[jax.Array, jax.Array], None]:
            words = jax.lax.optimization_barrier(_look_up(candidates, cells))
            error = sum(
                importance[:, at] * (runs[:, at] - self._level(words >> shift)) ** 2
                for at, shift in enumerate(self.shifts)
            )
            # The first candidate stands even where the error is not finite.
            is_kept = (best[0] <= error) & (best[1] >= 0)
            return (jnp.where(is_kept, best[0], error), jnp.where(is_kept, best[1], words)), None

        start = jnp.zeros_like(cells, jnp.float32), jnp.full_like(cells, -1)
        (_, words), _ = jax.lax.scan(keep_better, start, jnp.asarray(_candidates(self)))
        return words

    def values(self, words: jax.Array) -> jax.Array:
        """[n, out] -> [n, run, out]."""
        return self._level(words[:, None] >> self.shifts[:, None])

    def word_of(self, indices: jax.Array) -> jax.Array:
        return jax.lax.optimization_barrier(_look_up(_entries(self), indices))

    def index_of(self, words: jax.Array) -> jax.Array:
        indices = np.zeros(2**_WORD_BITS, np.uint16)
        indices[_entries(self)] = np.arange(len(_entries(self)))
        return _look_up(indices, words)

    @cached_property
    def shifts(self) -> np.ndarray:
        """Where each weight's field starts in a word."""
        return np.arange(0, _WORD_BITS, _WORD_BITS // self.run, dtype=np.int32)

    def fields(self, words: np.ndarray) -> np.ndarray:
        """[n] -> [n, run]."""
        return words[:, None] >> self.shifts & (2 ** (_WORD_BITS // self.run) - 1)

    def _join(self, fields: jax.Array) -> jax.Array:
        return sum((fields[:, at] << shift for at, shift in enumerate(self.shifts)), jnp.int32(0))

    def _level(self, words: jax.Array) -> jax.Array:
        """The level in the lowest field."""
        numbers = words & (2 ** (_WORD_BITS // self.run) - 1)
        first, second, *_, last = self.levels
        even = first + (second - first) * numbers.astype(jnp.float32)
        return jnp.where(numbers == len(self.levels) - 1, last, even)


def _look_up(table: np.ndarray | jax.Array, indices: jax.Array) -> jax.Array:
    found = (
        jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    return found.astype(jnp.int32)


@cache
def _entries(book: Codebook) -> np.ndarray:
    """The word of each index."""
    published = getattr(import_gguf().quants, book.name)
    published.init_grid()
    numbers = np.searchsorted(published.grid_map, published.grid.reshape(-1, book.run))
    return (numbers << book.shifts).sum(axis=1).astype(np.uint16)


@cache
def _candidates(book: Codebook) -> np.ndarray:
    """Words, [candidates, cells]."""
    words = _entries(book)
    entries = np.array(book.levels, np.float32)[book.fields(words)]
    middles = np.array(book.middles, np.float32)[book.fields(np.arange(2**_WORD_BITS))]
    nearest = []
    for some in np.split(middles, len(middles) // _CELLS_AT_ONCE):
        distances = (entries**2).sum(axis=1) - 2 * some @ entries.T
        # The index breaks ties, which are many, so that all machines list the same entries.
        keys = distances.astype(np.float64) * 2**20 + np.arange(len(words))
        nearest.append(np.sort(np.argpartition(keys, _CANDIDATES)[:, :_CANDIDATES]))
    return words[np.vstack(nearest).T]
