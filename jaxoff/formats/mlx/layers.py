"""A quantized layer as MLX stores it: `weight`, `scales`, and in the affine mode `biases`.

Each is the transpose of a `QArray`'s part, and the codes are the same stream of bits.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.params import FLOATS
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mlx import MXFP8, Affine, OneLevelNVFP4
from jaxoff.quant.grids.mxfp4 import MXFP4
from jaxoff.quant.grids.nvfp4 import LAYER_SCALE, NVFP4
from jaxoff.quant.packing import WORD_BITS
from jaxoff.quant.qarray import QArray
from jaxoff.quant.small_floats import E2M1_MAX, E4M3_MAX

AFFINE = "affine"
WIDTHS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (128, 64, 32)
FLOAT_MODES: dict[str, Grid] = {
    "mxfp4": MXFP4.standard(),
    "nvfp4": OneLevelNVFP4.standard(),
    "mxfp8": MXFP8.standard(),
}
PARTS = ("weight", "scales", "biases", "global_scale")


class Mode(NamedTuple):
    """A layer's entry in the config."""

    group_size: int
    bits: int
    mode: str


def mode_of(grid: Grid, rows: int) -> Mode | None:
    """None if MLX has no such groups. A larger group of the integer grid repeats its scale."""
    for name, own in FLOAT_MODES.items():
        if own.kind == grid.kind:
            return Mode(grid.block_rows, grid.bits, name)
    sizes = [size for size in GROUP_SIZES if (grid.group_size or rows) % size == 0]
    if not sizes or (grid.kind == Affine.kind and grid.group_size not in sizes):
        return None
    return Mode(sizes[0], grid.bits, AFFINE)


def stored_layer(matrix: QArray) -> dict[str, LazyTensor]:
    """`matrix` is [in, out]."""
    mode = cast(Mode, mode_of(matrix.grid, matrix.rows))
    groups = matrix.rows // mode.group_size
    shape = (matrix.shape[1], groups)
    dtype = matrix.scales.dtype
    tensors = {"weight": LazyTensor.of(matrix.codes, transposed=True)}
    if mode.mode != AFFINE:
        as_bytes = LazyTensor(shape, np.uint8, lambda: np.asarray(matrix.scales).view(np.uint8).T)
        return tensors | {"scales": as_bytes}

    def by_group(part: np.ndarray) -> np.ndarray:
        return np.repeat(part, groups // len(part), axis=0).T

    return tensors | {
        "scales": LazyTensor(shape, dtype, lambda: by_group(np.asarray(matrix.scales))),
        "biases": LazyTensor(shape, dtype, lambda: by_group(-_offsets_of(matrix))),
    }


def read_layer(name: str, parts: Mapping[str, np.ndarray], rows: int) -> QArray:
    """As [in, out]. Like mlx-lm, it tells the mode by the tensors' shapes and dtypes."""
    words = parts["weight"]
    scales = parts["scales"]
    grid = None
    if words.ndim == scales.ndim == 2 and scales.size:
        grid = _grid_of(words.shape[1] * WORD_BITS / rows, rows / scales.shape[1], scales.dtype)
    if grid is not None and ("biases" in parts) != grid.symmetric:
        own = {"codes": words.T, "scales": scales.view(grid.scale_dtype).T}
        if "biases" in parts:
            own["offsets"] = -read_mapped(parts["biases"]).T
        if "global_scale" in parts and grid.kind == OneLevelNVFP4.kind:
            grid = NVFP4.standard()
            divisor = E2M1_MAX * E4M3_MAX / read_mapped(parts["global_scale"])
            own[LAYER_SCALE] = np.full((1, len(words)), divisor, np.float32)
        matrix = QArray.on_grid(own, (rows, len(words)), grid)
        if matrix.is_well_formed():
            return matrix
    found = ", ".join(f"{part} {each.dtype}{list(each.shape)}" for part, each in parts.items())
    raise JaxoffError(f"{name} has {found}, which is in no mode of MLX for {rows} inputs.")


def _grid_of(bits: float, group_size: float, scale_dtype: np.dtype) -> Grid | None:
    if scale_dtype == np.uint8:
        by_sizes = {(grid.bits, grid.block_rows): grid for grid in FLOAT_MODES.values()}
        return by_sizes.get(cast(tuple[int, int], (bits, group_size)))
    if bits in WIDTHS and group_size in GROUP_SIZES and scale_dtype.name in FLOATS:
        return Affine(int(bits), int(group_size), False, scale_dtype.name)
    return None


def _offsets_of(matrix: QArray) -> np.ndarray:
    if matrix.kind == Affine.kind:
        return np.asarray(matrix.extras["offsets"])
    zero = matrix.zero_points
    if zero is None:
        zero = cast(IntGrid, matrix.grid).middle_code
    scales = np.asarray(matrix.scales)
    return (scales.astype(np.float32) * np.asarray(zero)).astype(scales.dtype)
