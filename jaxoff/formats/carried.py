"""The tensors that jaxoff does not run: other towers, and layers that predict further tokens."""

from typing import Any

import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.cache_scales import cache_scales_in
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.names import flatten
from jaxoff.models.params import Params, model_dtype
from jaxoff.quant.qarray import is_published


def carried_modules(params: Params, with_cache_scales: bool = False) -> Modules:
    """Under the names that they came with."""
    if not params.assets.tensors:
        return []
    dtype = model_dtype(params.architecture, flatten(params))
    left_out = [] if with_cache_scales else cache_scales_in(params.assets.tensors)
    return [
        {name: as_ordinary(each, dtype)}
        for name, each in params.assets.tensors.items()
        if name not in left_out
    ]


def carried_bytes(params: Params) -> int:
    return sum(
        tensor.nbytes for module in carried_modules(params, True) for tensor in module.values()
    )


def as_ordinary(tensor: Any, dtype: str) -> LazyTensor:
    """One that is published in FP8 takes the model's dtype, since no export's
    config speaks of FP8.
    """
    if not is_published(tensor):
        return LazyTensor.of(tensor)
    return LazyTensor(
        tensor.shape,
        np.dtype(dtype),
        lambda: np.asarray(read_mapped(tensor).dequantize().astype(dtype)),
    )
