"""Comparing two runs of the solve that differ only in the order of their sums.

Their results cannot be compared. The annealing is a discrete search: now and then the last bit of a
moment flips a code, the layer ends in another local minimum, and every later layer is posed another
problem. On one device, moving a tiny model's weights by one ulp changes up to 70% of a layer's
codes, and a block's loss by up to 10%.

So the second run is given the first one's answers. Its problems must then be the first one's too.
"""

import sys
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import jaxoff.jobs.quantize  # noqa: F401 (it loads the solver's callers)
from jaxoff.quant.grids.base import Latent
from jaxoff.quant.hessians import Hessian
from jaxoff.quant.solver import solve_layer

_TOLERANCE = 1e-4  # another order of sums moves a problem by about 1e-6


class Solved(NamedTuple):
    weight: np.ndarray  # [in, out]
    residual: np.ndarray  # [in, out]
    inputs: Hessian
    outputs: Hessian | None
    scarcity: np.ndarray
    steps: int
    latent: Latent

    def distance_to(self, other):
        """Of their weights, in whatever order of columns."""
        if self.weight.shape != other.weight.shape:
            return np.inf
        return np.abs(np.sort(self.weight) - np.sort(other.weight)).max()

    def in_the_order_of(self, other):
        """A mesh reorders the columns of a fused layer, so that each device has whole heads."""
        order = cdist(other.weight.T, self.weight.T).argmin(axis=1)
        assert len(set(order)) == len(order)
        outputs = self.outputs
        if outputs is not None:
            outputs = Hessian(outputs.root[order], outputs.resolvent[order][:, order])
        return self._replace(
            weight=self.weight[:, order],
            residual=self.residual[:, order],
            outputs=outputs,
            latent=jax.tree.map(lambda leaf: leaf[:, order], self.latent),
        )


class Replay:
    def __init__(self):
        self.layers = []
        self.flipped = []  # by replayed layer: the share of codes that its own solve set otherwise

    def recording(self):
        return _in_place_of_the_solver(self._record)

    @contextmanager
    def checking(self):
        with _in_place_of_the_solver(self._check):
            yield
        # Most layers keep nearly all of their codes, unless the annealing itself shards wrongly.
        assert np.median(self.flipped) < 0.05

    def _record(self, *arguments):
        latent = solve_layer(*arguments)
        self.layers.append(_on_host(arguments, latent))
        return latent

    def _check(self, *arguments):
        latent = solve_layer(*arguments)
        actual = _on_host(arguments, latent)
        expected = min(self.layers, key=actual.distance_to).in_the_order_of(actual)
        _assert_same_problem(actual, expected)
        differs = np.round(actual.latent.steps) != np.round(expected.latent.steps)
        self.flipped.append(differs.mean())
        return jax.device_put(expected.latent, jax.tree.map(lambda leaf: leaf.sharding, latent))


def _on_host(arguments, latent):
    *problem, _grid = arguments
    return jax.tree.map(np.array, Solved(*problem, latent))


def _assert_same_problem(actual, expected):
    def assert_close(actual, expected, size=None):
        size = size or np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=_TOLERANCE * size)

    for part in ("weight", "inputs", "outputs", "scarcity", "steps"):
        jax.tree.map(assert_close, getattr(actual, part), getattr(expected, part))
    # The residual is a difference of terms of the size of H W, and nothing in the first layers.
    size = np.abs(expected.inputs.root[:, None] ** 2 * expected.weight).max()
    assert_close(actual.residual, expected.residual, size)


@contextmanager
def _in_place_of_the_solver(function):
    with pytest.MonkeyPatch.context() as patch:
        for name, module in list(sys.modules.items()):
            if name.startswith("jaxoff.") and vars(module).get("solve_layer") is solve_layer:
                patch.setattr(module, "solve_layer", function)
        yield
