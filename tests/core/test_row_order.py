import ml_dtypes
import numpy as np
import pytest

from jaxoff.core.row_order import copy_in_row_order


@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.bfloat16, np.uint32])
@pytest.mark.parametrize("new_dtype", [None, np.float32])
def test_a_copy_has_numpys_bytes_and_memory_of_its_own(dtype, new_dtype):
    rng = np.random.default_rng(0)
    for shape in [(0, 3), (1, 1), (256, 5), (257, 1), *rng.integers(2, 700, (8, 2))]:
        matrix = rng.integers(0, 200, shape).astype(dtype)
        for view in (matrix, matrix.T, matrix.T[::2, 1::3], matrix.T[::-1], matrix.T[None]):
            copy = copy_in_row_order(view, new_dtype)
            expected = np.array(view, new_dtype, order="C")
            assert (copy.shape, copy.dtype) == (expected.shape, expected.dtype)
            assert copy.tobytes() == expected.tobytes()
            assert copy.flags.c_contiguous
            assert not np.shares_memory(copy, matrix)
