import numpy as np
import pytest

from jaxoff.quant.grid import Scheme, fake_quant, min_max
from jaxoff.quant.rounding import round_with_feedback
from jaxoff.quant.solver import factorize, solve_layer

SCHEME = Scheme(3, 32, False)
RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.normal(size=(160, 64)).astype(np.float32)
X = (RANDOM.normal(size=(2000, 40)) @ RANDOM.normal(size=(40, 160)) + RANDOM.normal(size=(2000, 160))).astype("f")


def solved(x, y, sensitivity=None):
    return solve_layer(WEIGHT, x.T @ (y - x @ WEIGHT), factorize(x.T @ x, 0.5), 0.5, sensitivity, SCHEME)


def error(latent, y):
    return np.mean((X @ fake_quant(latent, SCHEME) - y) ** 2)


def test_it_more_than_halves_the_error_of_plain_rounding():
    assert error(solved(X, X @ WEIGHT), X @ WEIGHT) < 0.5 * error(min_max(WEIGHT, SCHEME), X @ WEIGHT)


def test_it_moves_towards_a_target_that_the_weights_miss():
    target = X @ (1.5 * WEIGHT)
    assert error(solved(X, target), target) < 0.2 * error(solved(X, X @ WEIGHT), target)


def test_the_feedback_is_that_of_optimal_brain_surgeon():
    """The textbook form: round a row, update the others through the inverse, and eliminate the row."""
    curvature, latent = factorize(X.T @ X, 0.5), min_max(WEIGHT, SCHEME)
    damped = np.array(curvature.matrix, np.float64)
    inverse, weight = np.linalg.inv(damped), WEIGHT.astype(np.float64)
    scale, zero = (np.repeat(part, 32, axis=0) for part in (latent.scale, np.round(latent.zero)))
    for row in range(160):
        rounded = (np.clip(np.round(weight[row] / scale[row]) + zero[row], 0, 7) - zero[row]) * scale[row]
        weight -= np.outer(inverse[:, row] / inverse[row, row], weight[row] - rounded)
        inverse -= np.outer(inverse[:, row], inverse[row]) / inverse[row, row]
    ours = round_with_feedback(WEIGHT, scale, zero, curvature.factor, SCHEME) * scale
    assert np.mean(np.abs(ours - weight) < 1e-4) > 0.99


def test_errors_go_where_the_outputs_matter_least():
    directions = np.random.default_rng(1).normal(size=(64, 4)).astype("f")

    def harm(sensitivity):
        return float(np.mean((X @ (fake_quant(solved(X, X @ WEIGHT, sensitivity), SCHEME) - WEIGHT) @ directions) ** 2))

    assert harm(directions @ directions.T) < 0.6 * harm(None)
    assert harm(np.zeros((64, 64), "f")) == pytest.approx(harm(None), rel=0.05)


@pytest.mark.parametrize("x", [X[:3], X * (np.arange(160) > 120), 0 * X], ids=["3 tokens", "dead", "all dead"])
def test_it_survives_singular_inputs(x):
    result = fake_quant(solved(x, x @ WEIGHT), SCHEME)
    assert np.mean((result - WEIGHT) ** 2) < 0.2
