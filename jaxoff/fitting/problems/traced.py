"""The layer problems of a user's own stage, whose products are tapped as it runs.

As in the built-in families, each layer is solved on inputs that carry the error of all before it.
A kernel that cannot be tapped poses no problem.
"""

from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.data.samples import Samples
from jaxoff.fitting.problems.base import LayerProblem
from jaxoff.fitting.problems.moments import Moments, add_gram, add_moments, random_signs, sum_parts
from jaxoff.fitting.problems.stage_sensitivity import MOST_CHANNELS, measure_sensitivities
from jaxoff.fitting.problems.staged import StageSource, Survey
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Terms
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.matmul import values_of
from jaxoff.quant.qarray import QArray, round_to_nearest
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.tiers import to_device
from jaxoff.tracing.taps import LayerGroup, Taps, Uses, as_rows, run_tapped

# A language model must also do well on text unlike its samples. Here the samples are taken to be
# typical, so they get only this share of its damping.
_DAMPING_SHARE = 0.1

PullBack = Callable[[jax.Array], tuple[Uses]]


class _Sums(NamedTuple):
    moments: Moments
    directions: Leaves  # by kernel
    signs_drawn: jax.Array


class TracedSource(StageSource):
    @classmethod
    def survey(
        cls, walk: Walk, params: Params, samples: Samples, flows: Store, solves: bool
    ) -> Survey:
        """Each layer has its own count of tokens, and so its own scarcity."""
        return Survey(1, measure_sensitivities(walk, params, flows) if solves else {})

    @classmethod
    def layer_inputs(cls, blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
        return _layer_inputs(blueprint, weights, flow)

    def problems(self) -> Iterator[LayerProblem]:
        first = next(iter(self.quantized))
        groups = solvable_groups(self.blueprint, self._exact, first)
        for name, grid in self.grids.items():
            if not any(name in group.kernels for group in groups):
                self.accept(name, round_to_nearest(self._exact[name], grid))
        root = None if self.sensitivity is None else _root_of(self.sensitivity)
        for group in groups:
            writes = False
            if group is groups[-1] and len(group.kernels) == 1:
                writes = fetch_whole(_writes(self.blueprint, group.kernels[0], self._exact, first))
            yield self._measure(group, bool(writes), root)

    def accept(self, name: str, kernel: QArray) -> None:
        super().accept(name, kernel)
        self._current[name] = kernel.dequantize()

    @cached_property
    def _exact(self) -> Leaves:
        weights = to_device(self.weights)
        return weights | {name: weights[name].astype(jnp.float32) for name in self.grids}

    @cached_property
    def _current(self) -> Leaves:
        """The stage with the layers that are solved so far."""
        return dict(self._exact)

    def _measure(self, group: LayerGroup, writes: bool, root: jax.Array | None) -> LayerProblem:
        def zeros(rows: int, columns: int) -> jax.Array:
            return self.submesh.whole(np.zeros((1, rows, columns), np.float32))

        rows, columns = self.blueprint.shapes[group.kernels[0]]
        moments = Moments(zeros(rows, rows), zeros(rows, columns if writes else rows))
        widths = {name: self.blueprint.shapes[name][1] for name in group.kernels}
        directions = {name: zeros(n, n) for name, n in widths.items() if n <= MOST_CHANNELS}
        add = partial(
            _add_batch, self.blueprint, group.kernels[0], writes, self._current, self._exact, root
        )
        start = _Sums(moments, directions, self.submesh.whole(np.uint32(0)))
        sums = fold(add, start, self.quantized, self.reference)
        scarcity = _DAMPING_SHARE * scarcity_of(group.tokens * len(self.quantized), rows)
        return LayerProblem(
            weights={name: self._exact[name] for name in group.kernels},
            sums=sums.moments,
            scarcity=self.submesh.whole(np.float32(scarcity)),
            writes=writes,
            directions=jax.tree.map(sum_parts, sums.directions),
        )


def solvable_groups(blueprint: Blueprint, weights: Leaves, flow: Flow) -> list[LayerGroup]:
    """The kernels that read each input, in order of use. It needs only shapes."""
    groups: list[LayerGroup] = []

    def trace(weights: Leaves, flow: Flow) -> None:
        _, taps = _run_tapped(blueprint, weights, flow)
        groups.extend(taps.groups())

    jax.eval_shape(trace, weights, flow)
    return [group for group in groups if blueprint.shapes[group.kernels[0]][0] <= MOST_CHANNELS]


def _run_tapped(
    blueprint: Blueprint, weights: Leaves, flow: Flow, offsets: Uses | None = None
) -> tuple[Flow, Taps]:
    def run(kernels: Leaves) -> Flow:
        return blueprint.bind(weights | kernels)(flow)

    kernels = {name: values_of(weights[name]) for name in blueprint.kernels}
    return run_tapped(run, kernels, offsets or {})


@partial(jax.jit, static_argnums=0)
def _layer_inputs(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
    _, taps = _run_tapped(blueprint, weights, flow)
    return {name: as_rows(uses) for name, uses in taps.inputs.items()}


@jax.jit
def _root_of(sensitivity: jax.Array) -> jax.Array:
    """Random signs times this have `sensitivity` for their covariance."""
    return jnp.linalg.cholesky(sensitivity + jnp.diag(1e-3 * (jnp.diag(sensitivity) + 1))).T


def _linearize(
    blueprint: Blueprint, names: Collection[str], weights: Leaves, flow: Flow
) -> tuple[jax.Array, PullBack]:
    """The stage's output, and its VJP to the outputs of those kernels."""
    _, taps = _run_tapped(blueprint, weights, flow)
    offsets = Uses()
    for name in names:
        columns = blueprint.shapes[name][1]
        offsets[name] = [jnp.zeros((*inputs.shape[:-1], columns)) for inputs in taps.inputs[name]]

    def run(offsets: Uses) -> jax.Array:
        output, _ = _run_tapped(blueprint, weights, flow, offsets)
        return as_tokens(output)["hidden"]

    return jax.vjp(run, offsets)


@partial(jax.jit, static_argnums=(0, 1))
def _writes(blueprint: Blueprint, name: str, weights: Leaves, flow: Flow) -> jax.Array:
    """Whether the layer's output is added to the stage's as it is, as by a residual connection."""
    output, pull_back = _linearize(blueprint, [name], weights, flow)
    signs = random_signs(output.shape, jnp.uint32(0))
    (gradients,) = pull_back(signs)
    gradient = as_rows(gradients[name])
    expected = as_rows([signs])
    return jnp.array(gradient.shape == expected.shape and (gradient == expected).all())


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=6)
def _add_batch(
    blueprint: Blueprint,
    name: str,
    writes: bool,
    current: Leaves,
    exact: Leaves,
    root: jax.Array | None,
    sums: _Sums,
    flow: Flow,
    exact_flow: Flow,
) -> _Sums:
    """Add to the moments of that kernel's inputs, and to the directions of its group's outputs."""
    _, taps = _run_tapped(blueprint, current, flow)
    inputs = as_rows(taps.inputs[name])
    exact_output, exact_taps = _run_tapped(blueprint, exact, exact_flow)
    output, pull_back = _linearize(blueprint, sums.directions, current, flow)
    if writes:
        # It aims at the full-precision output, and so also repairs the stream's drift.
        drift = as_rows([as_tokens(exact_output)["hidden"] - output])
        target = drift
    else:
        target = as_rows(exact_taps.inputs[name]) - inputs
    terms = Terms(inputs[None], target[None], jnp.ones((1, len(inputs))))
    moments = add_moments(sums.moments, terms, blueprint.compute)

    signs = random_signs(output.shape, sums.signs_drawn)
    (gradients,) = pull_back(signs if root is None else signs @ root)
    directions = {
        probed: add_gram(sums.directions[probed], as_rows(uses)[None], blueprint.compute)
        for probed, uses in gradients.items()
    }
    return _Sums(moments, directions, sums.signs_drawn + jnp.uint32(output.size))
