"""Checkpoints that are published in FP8 or MXFP4. Their layers become `QArray`s over the file's own
bytes.
"""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.quantization_config import FITTED_HERE
from jaxoff.models.params import FLOATS
from jaxoff.quant.grids.published import FP8, MXFP4, BlockFP8
from jaxoff.quant.qarray import QArray

METHODS = ("fp8", "fbgemm_fp8", "mxfp4")
_MX_BLOCK = 32
_FP8 = {"type": "float", "num_bits": 8}
# For a runtime's rounding of activations, which a model in full precision does without.
_OF_ACTIVATIONS = (
    ".input_scale",
    ".input_scale_ub",
    ".input_zero_point",
    ".output_scale",
    ".output_zero_point",
    "activation_scale",
)


def is_published_config(quantization: Any) -> bool:
    """`quantization` is a model's `quantization_config`."""
    if not isinstance(quantization, Mapping):
        return False
    if quantization.get("quant_method") != "compressed-tensors" or quantization.get(
        "transform_config"
    ):
        return quantization.get("quant_method") in METHODS
    schemes = [each.items() for each in _weight_schemes(quantization)]
    return bool(schemes) and all(
        _FP8.items() <= each and not FITTED_HERE.items() <= each for each in schemes
    )


def wrap_published(
    quantization: Mapping[str, Any], tensors: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """With one `QArray`, [out, in], in place of each layer's codes and scales."""
    needed = without_zero_offsets(
        {name: each for name, each in tensors.items() if not name.endswith(_OF_ACTIVATIONS)}
    )
    wrapped: dict[str, Any] = dict(needed)
    for name, tensor in needed.items():
        if name.endswith("_zero_point"):
            raise JaxoffError(f"{name} is not zero, and jaxoff reads only symmetric FP8.")
        if name.endswith(".weight_blocks"):
            layer = name.removesuffix("_blocks")
            wrapped[layer] = _mxfp4(
                layer, wrapped.pop(name), _take_scales(wrapped, layer, "_scales")
            ).T
        elif tensor.dtype == ml_dtypes.float8_e4m3fn:
            # Despite its name, the first multiplies too.
            scales = _take_scales(wrapped, name, "_scale_inv", "_scale")
            wrapped[name] = _fp8(name, tensor, scales, _block_of(quantization)).T
    return wrapped


def without_zero_offsets(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Some programs store zero points for a symmetric grid too. They are zeros."""
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not name.endswith("_zero_point") or read_mapped(tensor).astype(np.float32).any()
    }


def _weight_schemes(quantization: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    groups = quantization.get("config_groups")
    schemes = (
        (each.get("weights") for each in groups.values() if isinstance(each, Mapping))
        if isinstance(groups, Mapping)
        else ()
    )
    return [scheme for scheme in schemes if isinstance(scheme, Mapping)]


def _block_of(quantization: Mapping[str, Any]) -> Any:
    given = (
        quantization.get("weight_block_size"),
        *(each.get("block_structure") for each in _weight_schemes(quantization)),
    )
    return next(filter(None, given), None)


def _take_scales(tensors: dict[str, Any], name: str, *suffixes: str) -> np.ndarray:
    for suffix in suffixes:
        if name + suffix in tensors:
            return tensors.pop(name + suffix)
    raise JaxoffError(
        f"The checkpoint lacks {name}{suffixes[0]}, without which {name} means nothing."
    )


def _fp8(name: str, codes: np.ndarray, scales: np.ndarray, block: Any) -> QArray:
    if (
        codes.ndim != 2
        or codes.shape[1] % 4
        or scales.dtype.name not in (*FLOATS, "float8_e8m0fnu")
    ):
        raise JaxoffError(
            f"{name} is FP8{list(codes.shape)} with {scales.dtype} scales, which is not supported."
        )
    columns, rows = codes.shape
    words = np.ascontiguousarray(codes).view(np.uint32).T
    if scales.size == 1 or scales.shape in ((columns,), (columns, 1)):
        by_channel = np.broadcast_to(read_mapped(scales).reshape(1, -1), (1, columns)).copy()
        return QArray(words, by_channel, None, (rows, columns), 8, None, kind=FP8.kind)
    is_square = (
        isinstance(block, list)
        and len(block) == 2
        and type(block[0]) is int
        and block[0] == block[1] > 0
    )
    if not is_square or scales.shape != (-(-columns // block[0]), -(-rows // block[0])):
        raise JaxoffError(
            f"{name} is {columns} x {rows}, its scales are {list(scales.shape)}, and the config's "
            f"blocks are {block}. Expected one scale, one for each output, or one for each square "
            "block."
        )
    return QArray(words, scales.T, None, (rows, columns), 8, block[0], kind=BlockFP8.kind)


def _mxfp4(name: str, blocks: np.ndarray, exponents: np.ndarray) -> QArray:
    if (
        not blocks.dtype == exponents.dtype == np.uint8
        or blocks.ndim != 3
        or blocks.shape != (*exponents.shape, _MX_BLOCK // 2)
    ):
        raise JaxoffError(
            f"{name} has blocks {list(blocks.shape)} and scales {list(exponents.shape)}, which is "
            "not MXFP4."
        )
    words = blocks.reshape(len(blocks), -1).view(np.uint32).T
    scales = exponents.view(ml_dtypes.float8_e8m0fnu).T
    return QArray(
        words, scales, None, (len(scales) * _MX_BLOCK, len(blocks)), 4, _MX_BLOCK, kind=MXFP4.kind
    )
