"""A checkpoint's tensors as ordinary ones, whichever of its layers are packed."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.base import StoredLayer
from jaxoff.formats.carried import as_ordinary
from jaxoff.formats.compressed_tensors import CompressedTensors
from jaxoff.formats.published import is_published_config, wrap_published
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.params import FLOATS
from jaxoff.quant.qarray import QArray


def declared_dtype(config: Mapping[str, Any]) -> str:
    parts = (config, config.get("text_config") or {})
    given = (each.get(key) for each in parts for key in ("dtype", "torch_dtype"))
    return next((each for each in given if each in FLOATS), "float32")


def decoded_tensors(
    stored: Mapping[str, np.ndarray], quantization: Any, dtype: str
) -> tuple[dict[str, LazyTensor], dict[str, QArray]]:
    """All the tensors, and the kernels of those among them that someone has quantized.

    Weights that are published in FP8 count as full precision, and take `dtype`.
    """
    if not quantization:
        return {name: LazyTensor.of(each) for name, each in stored.items()}, {}
    if is_published_config(quantization):
        wrapped = wrap_published(quantization, stored)
        return {name: as_ordinary(each, dtype) for name, each in wrapped.items()}, {}
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else quantization
    if method != CompressedTensors.name:
        raise JaxoffError(
            f"The model is quantized with {method!r}. Of a family that is not built in, jaxoff "
            f"reads {CompressedTensors.name} and FP8. Start from the full-precision model."
        )
    rest = dict(stored)
    packed = {}
    for layer in [name.rpartition(".")[0] for name in stored if name.endswith(".weight_scale")]:
        try:
            own = StoredLayer(rest, layer, _kernel_shape(rest, layer))
            kernel = CompressedTensors().read_layer(quantization, own)
        except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
            raise JaxoffError(
                f"{layer}, or the model's quantization_config, is incomplete or damaged: {error!r}."
            ) from error
        assert kernel is not None
        if kernel.activation_bits:
            raise JaxoffError(f"{layer} rounds its inputs, which only a built-in family can.")
        packed[f"{layer}.weight"] = kernel
    tensors = {name: LazyTensor.of(each) for name, each in rest.items()}
    for name, kernel in packed.items():
        tensors[name] = LazyTensor(kernel.shape[::-1], np.float32, partial(_decode, kernel))
    return tensors, packed


def _kernel_shape(tensors: Mapping[str, np.ndarray], layer: str) -> tuple[int, int]:
    if f"{layer}.weight_shape" in tensors:
        outputs, inputs = read_mapped(tensors[f"{layer}.weight_shape"]).tolist()
    elif f"{layer}.weight_packed" in tensors:
        outputs, pairs = tensors[f"{layer}.weight_packed"].shape  # of FP4
        inputs = 2 * pairs
    else:
        outputs, inputs = tensors[f"{layer}.weight"].shape
    return inputs, outputs


def _decode(kernel: QArray) -> np.ndarray:
    return np.asarray(read_mapped(kernel).dequantize()).T
