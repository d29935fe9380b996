"""Ordinary weights under PyTorch's names: the `dense` format, and the unquantized part of every other."""

import re
from collections.abc import Mapping

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces, release
from jaxoff.formats.base import Format
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import HEAD, Architecture
from jaxoff.quant.qarray import QArray


class Dense(Format):
    name = "dense"
    holds_tables = True
    grid_kinds = None

    def packs(self, architecture: Architecture) -> bool:
        return False

    def write_layer(self, architecture: Architecture, layer: str, kernel: QArray) -> dict[str, LazyTensor]:
        # Float32, since code times scale does not fit 16 bits. A loader casts it to the config's dtype.
        transposed = kernel.input_axes == (0,) and architecture.is_transposed(f"{layer}.kernel")

        def weight() -> np.ndarray:
            values = kernel.dequantize()
            return np.asarray(values.T if transposed else values)

        return {"weight": LazyTensor(kernel.shape[::-1] if transposed else kernel.shape, np.float32, weight)}


def without_repeats(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A checkpoint's tensors under their full names, without buffers and without copies of tied weights."""
    prefix, head = architecture.base_prefix, architecture.torch_name(HEAD)
    bare = not any(name.startswith(prefix) for name in tensors)
    used = (name for name in tensors if not re.fullmatch(architecture.unused_tensors, name))
    kept = {prefix + name if bare and name != head else name: tensors[name] for name in used}
    table = architecture.torch_name(architecture.embedding)
    for copy in (*architecture.embedding_copies, *([head] if architecture.tied else [])):
        if copy not in kept:
            continue
        if table not in kept or _equal(kept[table], kept[copy]):
            kept.setdefault(table, kept.pop(copy))
        elif copy != head:
            raise JaxoffError(f"{copy} differs from {table}; a model with separate tables is not supported.")
    return kept


def _equal(left: np.ndarray, right: np.ndarray) -> bool:
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    pairs = zip(pieces(left), pieces(right), strict=True)
    equal = all(np.array_equal(a.view(np.uint8), b.view(np.uint8)) for a, b in pairs)
    release([left, right])
    return equal
