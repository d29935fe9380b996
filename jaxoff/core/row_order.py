"""Copies of host arrays in row order. Kernels are [in, out], and most files hold them [out, in]."""

import numpy as np
from numpy.typing import DTypeLike

_STRIP = 256  # columns
_PADDING = 40  # values


def copy_in_row_order(array: np.ndarray, dtype: DTypeLike | None = None) -> np.ndarray:
    """NumPy's own copy of a transposed matrix is several times slower.

    It reads across the columns, and where those lie a power of two apart, their cache lines evict
    each other. So they pass through a strip in which they lie a little further apart.
    """
    if array.ndim != 2 or array.strides[1] <= array.strides[0]:
        return np.array(array, dtype, order="C")
    rows, columns = array.shape
    copy = np.empty(array.shape, array.dtype if dtype is None else dtype)
    strip = np.empty((rows + _PADDING, min(_STRIP, columns)), copy.dtype, order="F")[:rows]
    for start in range(0, columns, _STRIP):
        width = min(_STRIP, columns - start)
        strip[:, :width] = array[:, start : start + width]
        copy[:, start : start + width] = strip[:, :width]
    return copy
