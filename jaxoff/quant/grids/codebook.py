"""Two-level grids on which a run of weights may take only the points that a codebook lists.

A scale is an odd multiple of its super-block's unit. A run's code is the index of its entry, whose
lowest 8 bits are the part "codes". Beside it stand signs, or a small shift of all its points.
"""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.quant.codebooks import Codebook
from jaxoff.quant.grids.base import Groups, Latent, Parts, expand_groups
from jaxoff.quant.grids.two_level import TwoLevelGrid
from jaxoff.quant.packing import Stream, pack, unpack

_OCTET = 8  # weights, whose signs share a byte


class Coded(NamedTuple):
    words: jax.Array  # of the entries, [in / run, out]
    signs: jax.Array  # [in / sign_rows, out]


class CodebookGrid(TwoLevelGrid):
    book: ClassVar[Codebook]
    index_bits: ClassVar[int]
    sign_rows: ClassVar[int] = _OCTET  # So many weights have one entry of the part "signs",
    sign_bits: ClassVar[int]  # which has so many bits.
    typical_point: ClassVar[float]  # It stands for a group's `_size`.
    multiple_step = 2
    ratios: ClassVar[tuple[float, ...]] = (1, 0.88, 1.12, 1.26, 1.45)
    neighbours = ()

    @abstractmethod
    def code(self, steps: jax.Array, importance: jax.Array) -> Coded:
        """For `steps`, [in, out], whose rows are weighted by `importance`, [in, 1]."""

    @abstractmethod
    def points(self, coded: Coded) -> jax.Array:
        """[in, out]."""

    @property
    def span(self) -> tuple[float, float]:
        return -self.book.levels[-1], self.book.levels[-1]

    def code_streams(self, rows: int) -> dict[str, Stream]:
        runs = rows // self.book.run
        streams = {
            "codes": Stream(runs, 8),
            "signs": Stream(rows // self.sign_rows, self.sign_bits),
        }
        if self.index_bits > 8:
            streams["high_codes"] = Stream(runs, self.index_bits - 8)
        return streams

    def reach(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Few entries have a large point, so a group's bulk sets its scale, and not its extreme."""
        reach = _size(weights) * self.book.levels[-1] / self.typical_point
        return -reach, reach

    def nearest_point(self, steps: jax.Array) -> jax.Array:
        return self.weighted_nearest(steps, jnp.ones((*steps.shape[:2], 1)))

    def weighted_nearest(self, steps: jax.Array, importance: jax.Array) -> jax.Array:
        coded = self.code(_rows(steps), _rows(importance))
        return self.points(jax.lax.optimization_barrier(coded)).reshape(steps.shape)

    def latent_at(self, weight: jax.Array, groups: Groups, importance: jax.Array) -> Latent:
        """An octet moves onto its points if it would round to others without `importance`.

        The rest stay where they are, so that a training can tell which are near a border.
        """
        steps = Latent.of(weight, groups).steps
        both = jnp.stack([importance, jnp.ones_like(importance)])[..., None]
        wanted, plain = jax.lax.map(lambda each: self.points(self.code(steps, each)), both)
        differs = _runs(wanted != plain, self.sign_rows).any(axis=1)
        return Latent(jnp.where(expand_groups(differs, len(steps)), wanted, steps), groups)

    def encode(self, latent: Latent) -> Parts:
        rows = len(latent.steps)
        words, signs = self.code(latent.steps, jnp.ones((rows, 1)))
        indices = self.book.index_of(words)
        values = {"codes": indices & 255, "high_codes": indices >> 8, "signs": signs}
        streams = self.code_streams(rows)
        parts = {name: pack(values[name], stream.bits) for name, stream in streams.items()}
        return parts | self.encode_line(self.stored_line(latent.groups))

    def decode(self, parts: Parts, rows: int) -> jax.Array:
        values = {
            name: unpack(parts[name], stream.bits, stream.length).astype(jnp.int32)
            for name, stream in self.code_streams(rows).items()
        }
        words = self.book.word_of(values["codes"] | values.get("high_codes", 0) << 8)
        scale = self.decode_line(parts, rows).scale
        return self.points(Coded(words, values["signs"])) * expand_groups(scale, rows)

    def multiplies_packed(self, rows: int) -> bool:
        return False

    def nearest_words(self, steps: jax.Array, importance: jax.Array) -> jax.Array:
        return self.book.nearest(_runs(steps, self.book.run), _runs(importance, self.book.run))


class SignedCodebookGrid(CodebookGrid):
    """Entries are magnitudes. With 7 bits for 8 signs, the last makes the minus signs even."""

    spacing = 2

    def code(self, steps: jax.Array, importance: jax.Array) -> Coded:
        octets = _runs(steps, _OCTET)
        signs = sum(((octets[:, at] < 0) << at for at in range(_OCTET)), jnp.int32(0))
        if self.sign_bits < _OCTET:
            # A wrong sign costs least where the weight is small or unimportant. The bits of
            # positive floats are in their order, and the last three make room for the place.
            costs = jax.lax.bitcast_convert_type(
                _runs(jnp.abs(steps) * importance, _OCTET), "int32"
            )
            cheapest = (costs & -_OCTET | jnp.arange(_OCTET)[:, None]).min(axis=1) % _OCTET
            signs = (signs ^ _parity(signs) << cheapest) % 2**self.sign_bits
        signs = jax.lax.optimization_barrier(signs)
        magnitudes = jax.lax.optimization_barrier(self._signed(steps, signs))
        return Coded(self.nearest_words(magnitudes, importance), signs)

    def points(self, coded: Coded) -> jax.Array:
        return self._signed(_rows(self.book.values(coded.words)), coded.signs)

    def _signed(self, values: jax.Array, signs: jax.Array) -> jax.Array:
        if self.sign_bits < _OCTET:
            signs |= _parity(signs) << self.sign_bits
        is_negative = signs[:, None] >> jnp.arange(_OCTET)[:, None] & 1
        return jnp.where(_rows(is_negative), -values, values)


class ShiftedCodebookGrid(CodebookGrid):
    """Entries are of -1, 0 and 1, and a sign says which way all the points of some runs move."""

    sign_bits = 1
    shift = 1 / 8

    def code(self, steps: jax.Array, importance: jax.Array) -> Coded:
        def shifted_by(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
            words = self.nearest_words(steps - shift, importance)
            misses = steps - shift - _rows(self.book.values(words))
            return words, _runs(importance * misses**2, self.sign_rows).sum(axis=1)

        words, errors = jax.lax.map(shifted_by, jnp.array([self.shift, -self.shift]))
        is_negative = errors[1] < errors[0]
        chosen = jnp.where(expand_groups(is_negative, len(words[0])), words[1], words[0])
        return Coded(chosen, is_negative.astype(jnp.int32))

    def points(self, coded: Coded) -> jax.Array:
        entries = _rows(self.book.values(coded.words))
        return entries + expand_groups(
            jnp.where(coded.signs, -self.shift, self.shift), len(entries)
        )


def _size(weights: jax.Array) -> jax.Array:
    """Of each group: the root of the mean square."""
    return jnp.sqrt((weights**2).mean(axis=1))


def _parity(bits: jax.Array) -> jax.Array:
    for shift in (4, 2, 1):
        bits ^= bits >> shift
    return bits & 1


def _runs(rows: jax.Array, length: int) -> jax.Array:
    """[in, out] -> [in / length, length, out]."""
    return rows.reshape(-1, length, rows.shape[-1])


def _rows(runs: jax.Array) -> jax.Array:
    """The inverse of `_runs`."""
    return runs.reshape(-1, runs.shape[-1])
