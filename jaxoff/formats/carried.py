"""The tensors that an export only passes on: other towers, and layers that predict further tokens."""

from typing import Any

import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.names import flatten
from jaxoff.models.params import Params, model_dtype
from jaxoff.quant.qarray import is_published


def carried_modules(params: Params) -> Modules:
    """Under the names that they came with."""
    if not params.assets.tensors:
        return []
    dtype = model_dtype(params.architecture, flatten(params))
    return [{name: as_ordinary(tensor, dtype)} for name, tensor in params.assets.tensors.items()]


def carried_bytes(params: Params) -> int:
    return sum(tensor.nbytes for module in carried_modules(params) for tensor in module.values())


def as_ordinary(tensor: Any, dtype: str) -> LazyTensor:
    """One that is published in FP8 takes the model's dtype, since no export's config speaks of FP8."""
    if not is_published(tensor):
        return LazyTensor.of(tensor)
    return LazyTensor(tensor.shape, np.dtype(dtype), lambda: np.asarray(read_mapped(tensor).dequantize().astype(dtype)))
