from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxoff.core.compute import Compute
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.matmul import matmul, reads_packed, with_values
from jaxoff.quant.qarray import round_to_nearest
from tests.tiny import case, relative_error

X, WEIGHT = (
    np.random.default_rng(0).normal(size=shape).astype("f") for shape in ((2, 5, 16), (16, 8))
)


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_bf16_has_the_gradients_of_float32(platform):
    def gradients(precision):
        return jax.grad(
            lambda *pair: (matmul(*pair, Compute(platform, precision)) ** 2).sum(), (0, 1)
        )(X, WEIGHT)

    for coarse, exact in zip(gradients("bfloat16"), gradients("float32"), strict=True):
        assert 0 < relative_error(coarse, exact) < 0.02


@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_a_quantized_weight_rounds_its_inputs_packed_or_not(platform):
    packed = round_to_nearest(WEIGHT, IntGrid(8, None, True, activation_bits=4))
    step = np.abs(X).max(axis=-1, keepdims=True) / 7.5
    expected = np.clip(np.round(X / step), -8, 7) * step @ np.asarray(packed.dequantize())
    tie = X.min(axis=-1) == -np.abs(X).max(axis=-1)  # a negative peak lies just between two levels
    for weight in (packed, with_values(packed, packed.dequantize())):
        assert (
            relative_error(np.asarray(matmul(X, weight, Compute(platform)))[~tie], expected[~tie])
            < 1e-5
        )
    assert relative_error(X @ np.asarray(packed.dequantize()), expected) > 1e-2


@pytest.mark.parametrize(
    ("platform", "grid", "tokens", "is_packed"),
    [
        ("cpu", IntGrid(4, None, True), 2, True),
        ("cpu", IntGrid(6, 48, False), 1, True),  # Codes straddle words.
        ("gpu", IntGrid(2, 48, False), 2, True),
        ("gpu", IntGrid(3, 32, True), 1, True),
        ("cpu", IntGrid(5, 48, False), 2, False),  # A run of codes straddles groups.
        ("gpu", IntGrid(8, 32, True), 5, False),
        *(
            case(platform, IntGrid(bits, 32, bits % 2 == 0), 2, True, in_ci=False)
            for platform in ("cpu", "gpu")
            for bits in range(2, 9)
        ),
    ],
    ids=str,
)
def test_a_packed_product_and_its_gradients_are_those_of_the_dense_matrix(
    platform, grid, tokens, is_packed
):
    random = np.random.default_rng(grid.bits)
    packed = round_to_nearest(random.normal(size=(96, 7)).astype("f"), grid)
    assert reads_packed(packed, tokens) == is_packed
    x, cotangent = (random.normal(size=(1, tokens, width)).astype("f") for width in (96, 7))

    @jax.jit
    def with_gradients(x, scales):
        def product(x, scales):
            return matmul(x, replace(packed, scales=scales), Compute(platform))

        result, pull_back = jax.vjp(product, x, scales)
        return result, *pull_back(cotangent)

    dense = np.asarray(packed.dequantize(), np.float64)
    to_scales = (x[0].T @ cotangent[0] * dense).reshape(len(packed.scales), -1, 7).sum(
        axis=1
    ) / packed.scales
    for actual, expected in zip(
        with_gradients(x, packed.scales), (x @ dense, cotangent @ dense.T, to_scales), strict=True
    ):
        assert relative_error(actual, expected) < 1e-5
