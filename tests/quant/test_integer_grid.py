import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from jaxoff.quant.grids.base import Groups, Latent
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import abstract_qarray, plain_latent, round_to_nearest
from jaxoff.quant.rounding import round_to_dtype
from tests.tiny import case

WEIGHT = np.random.default_rng(0).normal(size=(128, 48)).astype(np.float32)
each_scale_dtype = pytest.mark.parametrize(
    ("symmetric", "dtype"),
    [
        (True, "float16"),
        (False, "float16"),
        (True, "bfloat16"),
        (False, "float32"),
        case(False, "bfloat16", in_ci=False),
        case(True, "float32", in_ci=False),
    ],
)


@pytest.mark.parametrize(
    ("bits", "group_size", "symmetric"),
    [
        (2, 32, True),
        (2, 32, False),
        (3, None, True),
        (4, 64, False),
        (5, 16, True),
        (6, 128, False),
        (7, 32, True),
        (8, None, False),
    ],
)
def test_rounding_is_within_half_a_step_and_really_packed(bits, group_size, symmetric):
    grid = IntGrid(bits, group_size, symmetric)
    packed = round_to_nearest(WEIGHT, grid)
    step = np.repeat(np.abs(packed.scales), group_size or 128, axis=0)
    assert (np.abs(packed.dequantize() - WEIGHT) <= 0.501 * step).all()
    assert packed.codes.nbytes == WEIGHT.size * bits // 8
    assert packed.nbytes == abstract_qarray(WEIGHT.shape, grid).nbytes


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_a_symmetric_grid_uses_all_of_its_codes_in_every_group(bits):
    weight = np.linspace(-0.9, 1, 128, dtype=np.float32)[:, None] * np.array([1, -1], np.float32)
    codes = np.asarray(round_to_nearest(weight, IntGrid(bits, None, True)).unpacked())
    assert set(codes[:, 0]) == set(codes[:, 1]) == set(range(2**bits))


@each_scale_dtype
def test_training_sees_exactly_the_packed_weights(symmetric, dtype):
    grid = IntGrid(4, 32, symmetric, dtype)
    weight = WEIGHT * np.logspace(-8, 0, 48, dtype=np.float32)
    trained = jax.jit(lambda weight: grid.fake_quant(plain_latent(weight, grid)))(weight)
    np.testing.assert_array_equal(trained, round_to_nearest(weight, grid).dequantize())


@each_scale_dtype
def test_odd_groups_are_as_near_as_the_grid_allows(symmetric, dtype):
    ramp = np.linspace(1, 2, 32)
    weight = np.stack(
        [0 * ramp, 0 * ramp + 0.3, 0 * ramp - 0.3, ramp, 1e-8 * ramp, 1e-6 * ramp], 1
    ).astype(np.float32)
    error = np.abs(
        round_to_nearest(weight, IntGrid(4, 32, symmetric, dtype)).dequantize() - weight
    ).max(axis=0)
    coarsest = 2.0**-24 if dtype == "float16" else 0  # its smallest scale
    assert error[0] == 0
    assert (error[1:3] <= 0.3 * 2**-8).all()
    assert (error[3:] <= np.maximum(weight.max(axis=0)[3:] / 8, coarsest) * 0.65).all()


def test_the_gradient_is_1_at_the_outer_codes_and_0_beyond_them():
    grid = IntGrid(3, None, True)
    steps = jnp.array([[-4.6], [-4.2], [-4.0], [0.3], [3.0], [3.3], [3.6]])
    gradient = jax.grad(
        lambda steps: grid.fake_quant(Latent(steps, Groups(jnp.ones((1, 1)), None))).sum()
    )
    assert gradient(steps).ravel().tolist() == [0, 1, 1, 1, 1, 1, 0]


def test_the_gradients_are_pytorchs_straight_through_ones():
    import torch

    grid, rng = IntGrid(3, 8, False), np.random.default_rng(0)
    parts = [rng.normal(0, 4, (16, 5)), rng.uniform(0.5, 2, (2, 5)), rng.uniform(1, 6, (2, 5))]
    cotangent = rng.normal(size=(16, 5))

    def loss(steps, scale, zero):
        return (grid.fake_quant(Latent(steps, Groups(scale, zero))) * cotangent).sum()

    ours = jax.jit(jax.grad(loss, argnums=(0, 1, 2)))(*map(np.float32, parts))

    theirs = [torch.tensor(part, requires_grad=True) for part in parts]
    steps, zero = (part + (part.round() - part).detach() for part in theirs[::2])
    scale, zero = (part.repeat_interleave(8, dim=0) for part in (theirs[1], zero))
    (((steps + zero).clamp(-1e-9, 7 + 1e-9) - zero) * scale).backward(torch.tensor(cotangent))
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(own, other.grad, atol=1e-5)


@pytest.mark.optimized
@pytest.mark.parametrize("symmetric", [False, case(True, in_ci=False)])
def test_compiled_sums_over_a_layer_of_real_size_are_the_eager_ones(symmetric):
    """XLA's CPU backend hands only large sums to a library with fusions of its own."""
    grid, weight = (
        IntGrid(4, 128, symmetric),
        np.random.default_rng(0).normal(size=(768, 768)).astype(np.float32),
    )

    def error(stretch, weight):
        steps, (scale, zero, _) = plain_latent(weight, grid)
        return ((grid.fake_quant(Latent(steps, Groups(scale * stretch, zero))) - weight) ** 2).sum()

    for function in (error, jax.grad(error)):
        arguments = jnp.full((6, 768), 1.1), weight
        np.testing.assert_allclose(
            jax.jit(function)(*arguments), function(*arguments), rtol=1e-3, atol=0.5
        )


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_rounding_to_a_dtype_is_numpys_cast(dtype):
    values = (WEIGHT * np.logspace(-9, 3, 48)).astype(np.float32)
    rounded = jax.jit(round_to_dtype, static_argnums=1)(values, dtype)
    np.testing.assert_array_equal(rounded, values.astype(dtype).astype(np.float32))
