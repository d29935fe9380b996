import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxoff.core.compute import Compute
from jaxoff.fitting.problems.moments import Moments, add_moments, finish_moments
from jaxoff.models.parts.sublayer import Terms
from jaxoff.quant.grids.base import expand_groups
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import plain_latent
from jaxoff.quant.solver import damping, input_hessian, output_hessian, solve_layer
from jaxoff.quant.symmetric import invert
from tests.tiny import stock_compiler_options

GRID = IntGrid(3, 32, False)
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(160, 64)).astype(np.float32)
X = (
    RANDOM.normal(size=(2000, 40)) @ RANDOM.normal(size=(40, 160)) + RANDOM.normal(size=(2000, 160))
).astype("f")


def solved(x, y, sensitivity=None, grid=GRID, dtype=jnp.float32, steps=10):
    outputs = None if sensitivity is None else output_hessian(sensitivity).astype(dtype)
    inputs = input_hessian(x.T @ x, 0.5).astype(dtype)
    return solve_layer(WEIGHT, x.T @ (y - x @ WEIGHT), inputs, outputs, 0.5, steps, grid)


def error(latent, y):
    return np.mean((X @ GRID.fake_quant(latent) - y) ** 2)


def test_it_more_than_halves_the_error_of_plain_rounding():
    assert error(solved(X, X @ WEIGHT), X @ WEIGHT) < 0.5 * error(
        plain_latent(WEIGHT, GRID), X @ WEIGHT
    )


def test_it_moves_towards_a_target_that_the_weights_miss():
    target = X @ (1.5 * WEIGHT)
    assert error(solved(X, target), target) < 0.2 * error(solved(X, X @ WEIGHT), target)


def by_gptq(damped, grid):
    """The textbook form: round a row, update the others through the inverse, and
    eliminate the row.
    """
    groups, inverse, weight = (
        grid.search(WEIGHT, jnp.ones(len(WEIGHT))),
        np.linalg.inv(damped),
        WEIGHT.astype(np.float64),
    )
    zero = jnp.full_like(groups.scale, grid.middle_code) if grid.symmetric else groups.zero
    scale, zero = (np.array(expand_groups(part, len(weight))) for part in (groups.scale, zero))
    for row in np.argsort(-np.diag(damped)):
        rounded = (
            np.clip(np.round(weight[row] / scale[row]), -zero[row], grid.top_code - zero[row])
            * scale[row]
        )
        weight -= np.outer(inverse[:, row] / inverse[row, row], weight[row] - rounded)
        inverse -= np.outer(inverse[:, row], inverse[row]) / inverse[row, row]
    return weight


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "grid", [IntGrid(2, 32, True), GRID, IntGrid(8, None, True, "bfloat16")], ids=str
)
def test_it_leaves_less_error_than_gptq(grid, dtype):
    gram = (X.T @ X).astype(np.float64)
    damped = gram + np.diag(damping(np.diag(gram), 0.5))
    ours = grid.fake_quant(solved(X, X @ WEIGHT, grid=grid, dtype=dtype))
    our_cost, their_cost = (
        np.sum(error * (damped @ error))
        for error in (ours - WEIGHT, by_gptq(damped, grid) - WEIGHT)
    )
    assert our_cost < their_cost


def test_it_stays_stable_where_one_direction_owns_both_sides():
    x, sensitivity = X + 300 * X[:, :1], np.ones((64, 64), "f")
    result = GRID.fake_quant(solved(x, x @ WEIGHT, sensitivity, dtype=jnp.bfloat16, steps=50))
    assert np.mean((result - WEIGHT) ** 2) < 0.2
    assert np.mean((x @ (result - WEIGHT)) ** 2) < 0.1 * np.mean(
        (x @ (GRID.fake_quant(plain_latent(WEIGHT, GRID)) - WEIGHT)) ** 2
    )


def test_errors_go_where_the_outputs_matter_least():
    directions = np.random.default_rng(1).normal(size=(64, 4)).astype("f")

    def harm(sensitivity):
        return float(
            np.mean(
                (X @ (GRID.fake_quant(solved(X, X @ WEIGHT, sensitivity)) - WEIGHT) @ directions)
                ** 2
            )
        )

    assert harm(directions @ directions.T) < 0.6 * harm(None)
    assert harm(np.zeros((64, 64), "f")) == pytest.approx(harm(None), rel=0.05)


@pytest.mark.parametrize(
    "x", [X[:3], X * (np.arange(160) > 120), 0 * X], ids=["3 tokens", "dead", "all dead"]
)
def test_it_survives_singular_inputs(x):
    result = GRID.fake_quant(solved(x, x @ WEIGHT))
    assert np.mean((result - WEIGHT) ** 2) < 0.2


@pytest.mark.parametrize("width", [7, 389, 600])  # one sweep, a prime, and three sweeps
def test_the_inverse_of_strongly_correlated_channels(width):
    x = (
        np.random.default_rng(width).normal(size=(50, width))
        + np.random.default_rng(0).normal(size=(50, 1)) * 10
    )
    matrix = np.eye(width) + 2 * np.corrcoef(x.T)
    assert (
        np.linalg.norm(invert(jnp.asarray(matrix, jnp.float32)) - np.linalg.inv(matrix), 2) < 1e-3
    )


def test_moments_that_are_summed_in_strips():
    x, y = (np.random.default_rng(0).normal(size=(1, 9, width)).astype("f") for width in (1157, 3))
    total = Moments(jnp.zeros((1, 1157, 1157)), jnp.zeros((1, 1157, 3)))
    for _ in range(2):
        total = jax.jit(add_moments, static_argnums=2)(
            total, Terms(x, y, np.full((1, 9), 0.5)), Compute()
        )
    np.testing.assert_allclose(finish_moments(total).gram, x[0].T @ x[0], atol=1e-4)


def test_moments_whose_width_is_a_large_power_of_two():
    upper = np.random.default_rng(0).normal(size=(1024, 1024)).astype("f")
    total = Moments(jnp.asarray(upper[None]), jnp.zeros((1, 1024, 3)))
    gram = finish_moments.lower(total).compile(stock_compiler_options())(total).gram
    np.testing.assert_array_equal(gram, np.where(np.tri(1024), upper.T, upper))
