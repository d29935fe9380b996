import jax
import numpy as np
import pytest

from jaxoff.core.compute import Compute
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.matmul import matmul, with_values
from jaxoff.quant.qarray import round_to_nearest
from tests.tiny import relative_error

X, WEIGHT = (np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((2, 5, 16), (16, 8)))


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bf16_has_the_gradients_of_float32(platform):
    def gradients(precision):
        return jax.grad(lambda *pair: (matmul(*pair, Compute(platform, precision)) ** 2).sum(), (0, 1))(X, WEIGHT)

    for coarse, exact in zip(gradients("bfloat16"), gradients("float32"), strict=True):
        assert 0 < relative_error(coarse, exact) < 0.02


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_quantized_weight_rounds_its_inputs_packed_or_not(platform):
    packed = round_to_nearest(WEIGHT, IntGrid(8, None, True, activation_bits=4))
    step = np.abs(X).max(axis=-1, keepdims=True) / 7.5
    expected = np.clip(np.round(X / step), -8, 7) * step @ np.asarray(packed.dequantize())
    tie = X.min(axis=-1) == -np.abs(X).max(axis=-1)  # a negative peak lies just between two levels
    for weight in (packed, with_values(packed, packed.dequantize())):
        assert relative_error(np.asarray(matmul(X, weight, Compute(platform)))[~tie], expected[~tie]) < 1e-5
    assert relative_error(X @ np.asarray(packed.dequantize()), expected) > 1e-2
