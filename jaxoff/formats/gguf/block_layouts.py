"""Where each bit of a block lies, in each of GGUF's quantized types.

The one table serves for writing and for reading.
"""

from collections.abc import Iterator
from typing import NamedTuple

CODES = "codes"
_HIGH = "high_codes"
_SIGNS = "signs"
_SCALE = "scale_multiples"
_OFFSET = "offset_multiples"


class Run(NamedTuple):
    """Some bits of evenly spaced values of a part, which go into as many evenly spaced bytes."""

    part: str
    values: slice  # within the block
    low_bit: int  # of each value
    bits: int
    bytes: slice
    shift: int  # within each byte


def _spaced(first: int, count: int, step: int = 1) -> slice:
    """It stops right behind its last element."""
    return slice(first, first + (count - 1) * step + 1, step)


def _planes(
    part: str, count: int, byte: int, bits: int, stride: int, low_bit: int = 0
) -> Iterator[Run]:
    """`stride` values fill the lowest bits of as many bytes, the next ones the bits above those,
    and so on.
    """
    for index, first in enumerate(range(0, count, stride)):
        row, place = divmod(index, 8 // bits)
        into = _spaced(byte + row * stride, stride)
        yield Run(part, _spaced(first, stride), low_bit, bits, into, place * bits)


class _Records(NamedTuple):
    """So many little-endian numbers of `size` bytes each, from a block's byte `start` on."""

    start: int
    length: int
    size: int

    def hold(self, part: str, bits: int, *places: int, low_bit: int = 0) -> Iterator[Run]:
        """Each record has consecutive values of the part, one from each of these bits on."""
        for index, place in enumerate(places):
            values = _spaced(index, self.length, len(places))
            byte, shift = divmod(place, 8)
            below = min(bits, 8 - shift)
            into = _spaced(self.start + byte, self.length, self.size)
            yield Run(part, values, low_bit, below, into, shift)
            if below < bits:
                into = _spaced(self.start + byte + 1, self.length, self.size)
                yield Run(part, values, low_bit + below, bits - below, into, 0)


def _in_order(part: str, count: int, byte: int, bits: int = 8, low_bit: int = 0) -> Iterator[Run]:
    """Each byte is filled from its lowest bit on, before the next."""
    records = _Records(byte, count * bits // 8, 1)
    return records.hold(part, bits, *range(0, 8, bits), low_bit=low_bit)


def _half(part: str, byte: int) -> Iterator[Run]:
    """A float16, as its two bytes."""
    return _in_order(part, 2, byte)


def _six_bit_pairs(byte: int) -> Iterator[Run]:
    first_four = _spaced(0, 4)
    last_four = _spaced(4, 4)
    for at, part in enumerate((_SCALE, _OFFSET)):
        yield Run(part, first_four, 0, 6, _spaced(byte + 4 * at, 4), 0)
        yield Run(part, last_four, 4, 2, _spaced(byte + 4 * at, 4), 6)
        yield Run(part, last_four, 0, 4, _spaced(byte + 8, 4), 4 * at)


def _signs_and_scales(byte: int, record_bytes: int) -> Iterator[Run]:
    """For each group of 32 weights, 32 bits: four times seven signs, and then its scale."""
    groups = _Records(byte, 8, record_bytes)
    yield from groups.hold(_SIGNS, 7, 0, 7, 14, 21)
    yield from groups.hold(_SCALE, 4, 28)


_UNIT = tuple(_half("scales", 0))
_UNITS = (*_UNIT, *_half("offsets", 2))
LAYOUTS: dict[str, tuple[Run, ...]] = {
    "Q4_0": (*_UNIT, *_planes(CODES, 32, 2, 4, 16)),
    "Q5_0": (*_UNIT, *_in_order(CODES, 32, 2, 1, low_bit=4), *_planes(CODES, 32, 6, 4, 16)),
    "Q8_0": (*_UNIT, *_in_order(CODES, 32, 2)),
    "Q4_1": (*_UNITS, *_planes(CODES, 32, 4, 4, 16)),
    "Q5_1": (*_UNITS, *_in_order(CODES, 32, 4, 1, low_bit=4), *_planes(CODES, 32, 8, 4, 16)),
    "IQ4_NL": (*_UNIT, *_planes(CODES, 32, 2, 4, 16)),
    "MXFP4": (*_in_order("scales", 1, 0), *_planes(CODES, 32, 1, 4, 16)),
    "IQ4_XS": (
        *_UNIT,
        *_in_order(_SCALE, 8, 2, 2, low_bit=4),
        *_in_order(_SCALE, 8, 4, 4),
        *_planes(CODES, 256, 8, 4, 16),
    ),
    "Q2_K": (
        *_Records(0, 16, 1).hold(_SCALE, 4, 0),
        *_Records(0, 16, 1).hold(_OFFSET, 4, 4),
        *_planes(CODES, 256, 16, 2, 32),
        *_half("scales", 80),
        *_half("offsets", 82),
    ),
    "Q3_K": (
        *_planes(CODES, 256, 0, 1, 32, low_bit=2),
        *_planes(CODES, 256, 32, 2, 32),
        *_planes(_SCALE, 16, 96, 4, 8),
        *_planes(_SCALE, 16, 104, 2, 4, low_bit=4),
        *_half("scales", 108),
    ),
    "Q4_K": (*_UNITS, *_six_bit_pairs(4), *_planes(CODES, 256, 16, 4, 32)),
    "Q5_K": (
        *_UNITS,
        *_six_bit_pairs(4),
        *_planes(CODES, 256, 16, 1, 32, low_bit=4),
        *_planes(CODES, 256, 48, 4, 32),
    ),
    "Q6_K": (
        *_planes(CODES, 256, 0, 4, 64),
        *_planes(CODES, 256, 128, 2, 32, low_bit=4),
        *_in_order(_SCALE, 16, 192),
        *_half("scales", 208),
    ),
    "IQ1_S": (
        *_UNIT,
        *_in_order(CODES, 32, 2),
        *_Records(34, 8, 2).hold(_HIGH, 3, 0, 3, 6, 9),
        *_Records(34, 8, 2).hold(_SCALE, 3, 12),
        *_Records(34, 8, 2).hold(_SIGNS, 1, 15),
    ),
    "IQ1_M": (
        *_in_order(CODES, 32, 0),
        *_Records(32, 16, 1).hold(_HIGH, 3, 0, 4),
        *_Records(32, 16, 1).hold(_SIGNS, 1, 3, 7),
        *_Records(48, 4, 2).hold(_SCALE, 3, 0, 3, 6, 9),
        # The unit is cut into four, for the bits that the multiples leave free.
        *_Records(48, 2, 4).hold("scales", 4, 12),
        *_Records(48, 2, 4).hold("scales", 4, 28, low_bit=4),
    ),
    "IQ2_XXS": (*_UNIT, *_Records(2, 8, 8).hold(CODES, 8, 0, 8, 16, 24), *_signs_and_scales(6, 8)),
    "IQ2_XS": (
        *_UNIT,
        *_Records(2, 32, 2).hold(CODES, 8, 0),
        *_Records(2, 32, 2).hold(_HIGH, 1, 8),
        *_Records(2, 32, 2).hold(_SIGNS, 7, 9),
        *_in_order(_SCALE, 16, 66, 4),
    ),
    "IQ2_S": (
        *_UNIT,
        *_in_order(CODES, 32, 2),
        *_in_order(_SIGNS, 32, 34),
        *_in_order(_HIGH, 32, 66, 2),
        *_in_order(_SCALE, 16, 74, 4),
    ),
    "IQ3_XXS": (*_UNIT, *_in_order(CODES, 64, 2), *_signs_and_scales(66, 4)),
    "IQ3_S": (
        *_UNIT,
        *_in_order(CODES, 64, 2),
        *_in_order(_HIGH, 64, 66, 1),
        *_in_order(_SIGNS, 32, 74),
        *_in_order(_SCALE, 8, 106, 4),
    ),
}
# The bytes whose top bit differs from ours: two's complement, and the sign of a minimum where we
# have an offset.
FLIPPED = {"Q8_0": slice(2, 34), "Q6_K": slice(192, 208), "Q4_1": slice(3, 4), "Q5_1": slice(3, 4)}
