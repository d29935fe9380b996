"""The bytes of GGUF's quantized types, written from our codes and read back into the same codes.

One table says where each bit of a block lies, and serves both ways. A layer on the integer grid
takes the smallest of Q4_0, Q5_0 and Q8_0 that holds its `code - zero_point`, and a larger group
repeats its scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxoff.core.row_order import copy_in_row_order
from jaxoff.formats.base import as_float16
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.packing import pack, unpack
from jaxoff.quant.qarray import QArray

_CODES = "codes"
_SCALE = "scale_multiples"
_OFFSET = "offset_multiples"
_INTEGER_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
INTEGER_BLOCK = 32  # The types that hold the integer grid have blocks of so many weights.


class Run(NamedTuple):
    """Some bits of consecutive values of a part, which go into as many consecutive bytes."""

    part: str
    first: int  # value, within the block
    length: int
    low_bit: int  # of each value
    bits: int
    byte: int
    shift: int  # within each byte


def _planes(
    part: str, count: int, byte: int, bits: int, stride: int, low_bit: int = 0
) -> Iterator[Run]:
    """`stride` values fill the lowest bits of as many bytes, the next ones the bits above those,
    and so on.
    """
    for index, first in enumerate(range(0, count, stride)):
        row, place = divmod(index, 8 // bits)
        yield Run(part, first, stride, low_bit, bits, byte + row * stride, place * bits)


def _half(part: str, byte: int) -> Iterator[Run]:
    """A float16, as its two bytes."""
    return _planes(part, 2, byte, 8, 2)


def _six_bit_pairs(byte: int) -> Iterator[Run]:
    for at, part in enumerate((_SCALE, _OFFSET)):
        yield from (
            Run(part, 0, 4, 0, 6, byte + 4 * at, 0),
            Run(part, 4, 4, 4, 2, byte + 4 * at, 6),
        )
        yield Run(part, 4, 4, 0, 4, byte + 8, 4 * at)


_UNITS = (*_half("scales", 0), *_half("offsets", 2))
_LAYOUTS: dict[str, tuple[Run, ...]] = {
    "Q4_0": (*_half("scales", 0), *_planes(_CODES, 32, 2, 4, 16)),
    "Q5_0": (*_half("scales", 0), *_planes(_CODES, 32, 2, 1, 1, 4), *_planes(_CODES, 32, 6, 4, 16)),
    "Q8_0": (*_half("scales", 0), *_planes(_CODES, 32, 2, 8, 32)),
    "Q4_1": (*_UNITS, *_planes(_CODES, 32, 4, 4, 16)),
    "Q5_1": (*_UNITS, *_planes(_CODES, 32, 4, 1, 1, 4), *_planes(_CODES, 32, 8, 4, 16)),
    "IQ4_NL": (*_half("scales", 0), *_planes(_CODES, 32, 2, 4, 16)),
    "MXFP4": (*_planes("scales", 1, 0, 8, 1), *_planes(_CODES, 32, 1, 4, 16)),
    "IQ4_XS": (
        *(*_half("scales", 0), *_planes(_SCALE, 8, 2, 2, 1, 4), *_planes(_SCALE, 8, 4, 4, 1)),
        *_planes(_CODES, 256, 8, 4, 16),
    ),
    "Q2_K": (
        *(
            Run(_SCALE, 0, 16, 0, 4, 0, 0),
            Run(_OFFSET, 0, 16, 0, 4, 0, 4),
            *_planes(_CODES, 256, 16, 2, 32),
        ),
        *(*_half("scales", 80), *_half("offsets", 82)),
    ),
    "Q3_K": (
        *(*_planes(_CODES, 256, 0, 1, 32, 2), *_planes(_CODES, 256, 32, 2, 32)),
        *(
            *_planes(_SCALE, 16, 96, 4, 8),
            *_planes(_SCALE, 16, 104, 2, 4, 4),
            *_half("scales", 108),
        ),
    ),
    "Q4_K": (*_UNITS, *_six_bit_pairs(4), *_planes(_CODES, 256, 16, 4, 32)),
    "Q5_K": (
        *_UNITS,
        *_six_bit_pairs(4),
        *_planes(_CODES, 256, 16, 1, 32, 4),
        *_planes(_CODES, 256, 48, 4, 32),
    ),
    "Q6_K": (
        *(*_planes(_CODES, 256, 0, 4, 64), *_planes(_CODES, 256, 128, 2, 32, 4)),
        *(*_planes(_SCALE, 16, 192, 8, 16), *_half("scales", 208)),
    ),
}
# The bytes whose top bit differs from ours: two's complement, and the sign of a minimum where we
# have an offset.
_FLIPPED = {"Q8_0": slice(2, 34), "Q6_K": slice(192, 208), "Q4_1": slice(3, 4), "Q5_1": slice(3, 4)}
READ_TYPES = tuple(_LAYOUTS)


def grid_of_type(name: str) -> Grid:
    if name in _INTEGER_BITS:
        return IntGrid(_INTEGER_BITS[name], INTEGER_BLOCK, True, "float16")
    return GRIDS[name.lower()].standard()


def ggml_type(grid: Grid) -> str | None:
    """None if GGUF has no type for it."""
    if grid.kind == IntGrid.kind:
        return next(
            (
                name
                for name, bits in _INTEGER_BITS.items()
                if bits >= grid.bits + (not grid.symmetric)
            ),
            None,
        )
    return grid.kind.upper() if grid.kind.upper() in _LAYOUTS else None


def row_bytes(grid: Grid, rows: int) -> int:
    name = str(ggml_type(grid))
    return rows // grid_of_type(name).block_rows * _block_bytes(name)


def to_blocks(layer: str, kernel: QArray) -> np.ndarray:
    """uint8 [out, row bytes]."""
    name = str(ggml_type(kernel.grid))
    columns = kernel.codes.shape[1]
    values = (
        _as_signed_type(layer, kernel, name) if name in _INTEGER_BITS else _unpacked_parts(kernel)
    )
    count = kernel.rows // grid_of_type(name).block_rows
    values = {
        part: copy_in_row_order(each.T).view(np.uint8).reshape(columns, count, -1)
        for part, each in values.items()
    }
    blocks = np.zeros((columns, count, _block_bytes(name)), np.uint8)
    for part, first, length, low_bit, bits, byte, shift in _LAYOUTS[name]:
        blocks[..., byte : byte + length] |= (
            values[part][..., first : first + length] >> low_bit & 2**bits - 1
        ) << shift
    blocks[..., _FLIPPED.get(name, slice(0))] ^= 0x80
    return blocks.reshape(columns, -1)


def from_blocks(name: str, data: np.ndarray) -> QArray:
    """The inverse, for any of `READ_TYPES`. The result is [in, out]."""
    grid = grid_of_type(name)
    layout = _LAYOUTS[name]
    blocks = np.array(data).reshape(len(data), -1, _block_bytes(name))
    blocks[..., _FLIPPED.get(name, slice(0))] ^= 0x80
    lengths = {
        run.part: max(each.first + each.length for each in layout if each.part == run.part)
        for run in layout
    }
    values = {
        part: np.zeros((*blocks.shape[:2], length), np.uint8) for part, length in lengths.items()
    }
    for part, first, length, low_bit, bits, byte, shift in layout:
        values[part][..., first : first + length] |= (
            blocks[..., byte : byte + length] >> shift & 2**bits - 1
        ) << low_bit
    flat = {part: each.reshape(len(data), -1) for part, each in values.items()}
    widths = _packed_widths(grid)
    parts = {
        part: np.array(pack(each.T, widths[part]))
        if part in widths
        else each.view(grid.scale_dtype).T
        for part, each in flat.items()
    }
    return QArray.on_grid(parts, flat[_CODES].shape[::-1], grid)


def _block_bytes(name: str) -> int:
    return max(run.byte + run.length for run in _LAYOUTS[name])


def _packed_widths(grid: Grid) -> dict[str, int]:
    return {_CODES: grid.bits} | dict.fromkeys((_SCALE, _OFFSET), getattr(grid, "multiple_bits", 0))


def _unpacked_parts(kernel: QArray) -> dict[str, np.ndarray]:
    widths = _packed_widths(kernel.grid)
    groups = kernel.grid.group_count(kernel.rows)
    return {
        part: np.asarray(
            unpack(each, widths[part], kernel.rows if part == _CODES else groups)
            if part in widths
            else each
        )
        for part, each in kernel.parts.items()
        if each is not None
    }


def _as_signed_type(layer: str, kernel: QArray, name: str) -> dict[str, np.ndarray]:
    def repeated(per_group: np.ndarray, count: int) -> np.ndarray:
        return np.repeat(np.asarray(per_group), count // len(per_group), axis=0)

    zero = (
        np.uint8(2 ** (kernel.bits - 1))
        if kernel.symmetric
        else repeated(kernel.zero_points, kernel.rows)
    )
    # It may wrap on the way.
    codes = np.asarray(kernel.unpacked()) - zero + np.uint8(2 ** (_INTEGER_BITS[name] - 1))
    return {
        _CODES: codes,
        "scales": as_float16(layer, repeated(kernel.scales, kernel.rows // INTEGER_BLOCK), "gguf"),
    }
