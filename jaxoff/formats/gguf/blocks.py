"""The bytes of GGUF's quantized types, written from our codes and read back into the same codes.

A layer on the integer grid takes the smallest of Q4_0, Q5_0 and Q8_0 that holds its
`code - zero_point`, and a larger group repeats its scale.
"""

import numpy as np

from jaxoff.core.row_order import copy_in_row_order
from jaxoff.formats.base import as_float16
from jaxoff.formats.gguf.block_layouts import CODES, FLIPPED, LAYOUTS
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.scalar import ScalarGrid
from jaxoff.quant.packing import Stream, pack, unpack
from jaxoff.quant.qarray import QArray

_INTEGER_BITS = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
INTEGER_BLOCK = 32  # The types that hold the integer grid have blocks of so many weights.
READ_TYPES = tuple(LAYOUTS)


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
    return grid.kind.upper() if grid.kind.upper() in LAYOUTS else None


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
    for run in LAYOUTS[name]:
        bits = values[run.part][..., run.values] >> run.low_bit & 2**run.bits - 1
        blocks[..., run.bytes] |= bits << run.shift
    blocks[..., FLIPPED.get(name, slice(0))] ^= 0x80
    return blocks.reshape(columns, -1)


def from_blocks(name: str, data: np.ndarray) -> QArray:
    """The inverse, for any of `READ_TYPES`. The result is [in, out]."""
    grid = grid_of_type(name)
    layout = LAYOUTS[name]
    blocks = np.array(data).reshape(len(data), -1, _block_bytes(name))
    blocks[..., FLIPPED.get(name, slice(0))] ^= 0x80
    rows = blocks.shape[1] * grid.block_rows
    streams = _streams(grid, rows)
    parts = {}
    for part in dict.fromkeys(run.part for run in layout):
        runs = [run for run in layout if run.part == part]
        values = np.zeros((*blocks.shape[:2], max(run.values.stop for run in runs)), np.uint8)
        for run in runs:
            bits = blocks[..., run.bytes] >> run.shift & 2**run.bits - 1
            values[..., run.values] |= bits << run.low_bit
        values = values.reshape(len(data), -1)
        if part in streams:
            parts[part] = np.array(pack(values.T, streams[part].bits))
        else:
            parts[part] = values.view(grid.scale_dtype).T
    return QArray.on_grid(parts, (rows, len(data)), grid)


def _block_bytes(name: str) -> int:
    return max(run.bytes.stop for run in LAYOUTS[name])


def _streams(grid: Grid, rows: int) -> dict[str, Stream]:
    assert isinstance(grid, ScalarGrid)
    return grid.streams(rows)


def _unpacked_parts(kernel: QArray) -> dict[str, np.ndarray]:
    parts = {name: part for name, part in kernel.parts.items() if part is not None}
    for name, (count, bits) in _streams(kernel.grid, kernel.rows).items():
        parts[name] = unpack(parts[name], bits, count)
    return {name: np.asarray(part) for name, part in parts.items()}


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
        CODES: codes,
        "scales": as_float16(layer, repeated(kernel.scales, kernel.rows // INTEGER_BLOCK), "gguf"),
    }
