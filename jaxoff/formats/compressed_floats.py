"""compressed-tensors' layers in FP8, NVFP4 and MXFP4. Their codes are our words, as bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.core.row_order import copy_in_row_order
from jaxoff.formats.base import StoredLayer
from jaxoff.formats.quantization_config import FITTED_HERE
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.params import FLOATS
from jaxoff.quant.grids.base import INPUT_SCALE, Grid
from jaxoff.quant.grids.fp8 import BLOCK, FP8
from jaxoff.quant.grids.mxfp4 import MXFP4
from jaxoff.quant.grids.nvfp4 import LAYER_SCALE, NVFP4
from jaxoff.quant.qarray import QArray

LAYOUTS = {
    FP8.kind: "float-quantized",
    NVFP4.kind: "nvfp4-pack-quantized",
    MXFP4.kind: "mxfp4-pack-quantized",
}
_LAYER_SCALES = {LAYER_SCALE: "weight_global_scale", INPUT_SCALE: "input_global_scale"}
_GRIDS = (
    FP8.standard(),
    replace(FP8.standard(), group_size=BLOCK),
    NVFP4.standard(),
    MXFP4.standard(),
)


def float_schemes(grid: Grid) -> dict[str, Any]:
    """A config group's "weights", and perhaps its "input_activations"."""
    weights, inputs = _weights_and_inputs(grid)
    own = {"weights": weights | FITTED_HERE}
    return own | {"input_activations": inputs} if grid.activation_bits else own


def write_floats(layer: str, kernel: QArray) -> dict[str, LazyTensor]:
    rows, columns = kernel.shape
    is_fp8 = kernel.kind == FP8.kind
    step = BLOCK if is_fp8 and kernel.group_size else 1
    code_dtype = ml_dtypes.float8_e4m3fn if is_fp8 else np.uint8
    scale_dtype = np.uint8 if kernel.kind == MXFP4.kind else kernel.scales.dtype

    def codes() -> np.ndarray:
        return copy_in_row_order(np.asarray(kernel.codes).T).view(code_dtype)

    def scales() -> np.ndarray:
        return np.asarray(kernel.scales)[:, ::step].view(scale_dtype).T

    def layer_scale(part: str) -> LazyTensor:
        def make() -> np.ndarray:
            if not (values := np.asarray(kernel.parts[part])).all():
                raise JaxoffError(
                    f"The inputs of {layer} were never measured. Quantize the model with "
                    "`quantize`."
                )
            return values[0, :1]

        return LazyTensor((1,), np.float32, make)

    return {
        "weight" if is_fp8 else "weight_packed": LazyTensor(
            (columns, rows * kernel.bits // 8), code_dtype, codes
        ),
        "weight_scale": LazyTensor(
            (-(-columns // step), kernel.scales.shape[0]), scale_dtype, scales
        ),
    } | {name: layer_scale(part) for part, name in _LAYER_SCALES.items() if part in kernel.parts}


def read_floats(group: Mapping[str, Any], stored: StoredLayer) -> QArray:
    grid = _grid_in(group, stored)
    rows = stored.rows
    columns = stored.columns
    if grid.kind == FP8.kind:
        step = grid.group_size or 1
        codes = stored.take("weight", (columns, rows), "float8_e4m3fn")
        scales = stored.take("weight_scale", (-(-columns // step), grid.group_count(rows)), *FLOATS)
        scales = read_mapped(scales).repeat(step, axis=0)[:columns]
    else:
        codes = stored.take("weight_packed", (columns, rows // 2), "uint8")
        dtype = "uint8" if grid.kind == MXFP4.kind else grid.scale_dtype
        scales = stored.take("weight_scale", (columns, grid.group_count(rows)), dtype).view(
            grid.scale_dtype
        )
    parts = {"codes": np.ascontiguousarray(codes).view(np.uint32).T, "scales": scales.T}
    for part in _LAYER_SCALES.keys() & grid.part_shapes(rows, columns).keys():
        value = float(read_mapped(stored.take(_LAYER_SCALES[part], (1,), *FLOATS))[0])
        if not 0 < value < np.inf:
            raise JaxoffError(
                f"{stored.name}.{_LAYER_SCALES[part]} is {value}; expected a positive number."
            )
        parts[part] = np.full((1, columns), value, np.float32)
    return QArray.on_grid(parts, (rows, columns), grid)


def _grid_in(group: Mapping[str, Any], stored: StoredLayer) -> Grid:
    def agrees(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> bool:
        return all(
            theirs.get(key) == value
            for key, value in ours.items()
            if key not in ("scale_dtype", "observer")
        )

    given = group.get("input_activations")
    for grid in _GRIDS:
        weights, inputs = _weights_and_inputs(grid)
        fits = stored.rows % max(grid.block_rows, 4) == 0 and not group.get("output_activations")
        if fits and agrees(weights, group["weights"]) and (not given or agrees(inputs, given)):
            return replace(grid, activation_bits=grid.input_bits if given else None)
    raise JaxoffError(
        f"{stored.name} has float weights or activations of a kind that is not supported. jaxoff "
        "reads the schemes FP8_DYNAMIC, FP8_BLOCK, NVFP4 and MXFP4, with their activations or "
        "without."
    )


def _weights_and_inputs(grid: Grid) -> tuple[dict[str, Any], dict[str, Any]]:
    common = {"type": "float", "num_bits": grid.bits, "symmetric": True}
    grouped = common | {"strategy": "group", "group_size": grid.group_size}
    if grid.kind == NVFP4.kind:
        weights = grouped | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
        return weights, weights | {"dynamic": "local", "observer": "static_minmax"}
    if grid.kind == MXFP4.kind:
        return grouped | {"scale_dtype": "torch.uint8"}, grouped | {
            "scale_dtype": "torch.uint8",
            "dynamic": True,
        }
    if grid.group_size:
        return common | {"strategy": "block", "block_structure": [BLOCK, BLOCK]}, grouped | {
            "dynamic": True
        }
    return common | {"strategy": "channel"}, common | {"strategy": "token", "dynamic": True}
