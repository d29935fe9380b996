"""Feeds the solve for a user's own stage. That poses no problems, so its layers' inputs are tapped
as it runs.

As in the built-in families, each layer is solved on inputs that carry the error of all before it.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.problems.moments import (
    Moments,
    add_moments,
    finish_moments,
    random_signs,
    residual_of,
)
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Terms
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import pack_latent, plain_latent
from jaxoff.quant.solver import (
    exact_matmul,
    input_hessian,
    output_hessian,
    scarcity_of,
    solve_layer,
)
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.tracing.taps import LayerGroup, as_rows, find_groups, run_tapped

MOST_CHANNELS = 16384  # of which a square matrix is made
_ANNEALING_STEPS = 32
# A language model must also do well on text unlike its samples. Here the samples are taken to be
# typical.
_DAMPING_SHARE = 0.1


def solvable_groups(blueprint: Blueprint, weights: Leaves, flow: Flow) -> list[LayerGroup]:
    groups = find_groups(blueprint, weights, flow)
    return [group for group in groups if blueprint.shapes[group.kernels[0]][0] <= MOST_CHANNELS]


def solve_tapped(
    blueprint: Blueprint,
    weights: Leaves,
    grids: Mapping[str, Grid],
    *,
    inputs: Store,
    reference: Store,
    sensitivity: jax.Array | None,
) -> tuple[dict[str, Latent], Leaves]:
    """The latents, on the host, and the weights with those packed. A kernel that cannot be tapped
    is plainly rounded.

    `inputs` is the quantized stream before the stage, and `reference` the full-precision one.
    """
    whole = inputs.submesh.whole
    first = next(iter(inputs))
    exact = to_device(weights)
    exact |= {name: exact[name].astype(jnp.float32) for name in grids}
    current = dict(exact)
    latents = dict[str, Latent]()
    packed = dict(weights)
    groups = solvable_groups(blueprint, exact, first)
    root = None if sensitivity is None else _root_of(sensitivity)

    def zeros(*shape: int) -> jax.Array:
        return whole(np.zeros(shape, np.float32))

    def keep(name: str, latent: Latent) -> None:
        packed[name] = pack_latent(latent, grids[name])
        latents[name] = to_host(latent)
        current[name] = packed[name].dequantize()

    for name in (name for name in grids if not any(name in group.kernels for group in groups)):
        keep(name, plain_latent(exact[name], grids[name]))
    for group in groups:
        rows, columns = blueprint.shapes[group.kernels[0]]
        names = group.kernels
        writes = (
            group is groups[-1]
            and len(names) == 1
            and bool(fetch_whole(_writes(blueprint, names, exact, first)))
        )
        probed = {
            name: size for name in names if (size := blueprint.shapes[name][1]) <= MOST_CHANNELS
        }
        sums = Moments(zeros(1, rows, rows), zeros(1, rows, columns if writes else rows))
        start = (
            sums,
            {name: zeros(size, size) for name, size in probed.items()},
            whole(np.uint32(0)),
        )
        measure = partial(_measure, blueprint, names[0], writes, (current, exact), root)
        moments, directions, _ = fold(measure, start, inputs, reference)
        moments = finish_moments(moments)
        scarcity = whole(np.float32(_DAMPING_SHARE * scarcity_of(group.tokens * len(inputs), rows)))
        residuals = {name: residual_of(moments, exact[name], writes) for name in names}
        reading = input_hessian(moments.gram, scarcity)
        for name in names:
            writing = output_hessian(directions.pop(name)) if name in probed else None
            problem = exact[name], residuals.pop(name), reading, writing, scarcity
            keep(name, solve_layer(*problem, _ANNEALING_STEPS, grids[name]))
    return latents, packed


@jax.jit
def _root_of(sensitivity: jax.Array) -> jax.Array:
    """Random signs times this have `sensitivity` for their covariance."""
    return jnp.linalg.cholesky(sensitivity + jnp.diag(1e-3 * (jnp.diag(sensitivity) + 1))).T


def _linearize(
    blueprint: Blueprint, names: Any, weights: Leaves, flow: Flow
) -> tuple[jax.Array, Any]:
    """The stage's output, and its VJP to the outputs of those layers."""
    uses = run_tapped(blueprint, weights, flow)[1].inputs
    offsets = {
        name: [jnp.zeros((*x.shape[:-1], blueprint.shapes[name][1])) for x in uses[name]]
        for name in names
    }
    return jax.vjp(
        lambda offsets: as_tokens(run_tapped(blueprint, weights, flow, offsets)[0])["hidden"],
        offsets,
    )


@partial(jax.jit, static_argnums=(0, 1))
def _writes(blueprint: Blueprint, names: tuple[str], weights: Leaves, flow: Flow) -> jax.Array:
    """Whether the layer's output is added to the stage's as it is, as by a residual connection."""
    output, pull_back = _linearize(blueprint, names, weights, flow)
    signs = random_signs(output.shape, jnp.uint32(0))
    gradient = as_rows(pull_back(signs)[0][names[0]])
    signs = as_rows([signs])
    return jnp.array(gradient.shape == signs.shape and (gradient == signs).all())


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=5)
def _measure(
    blueprint: Blueprint,
    name: str,
    writes: bool,
    weights: Any,
    root: Any,
    state: Any,
    flow: Flow,
    exact_flow: Flow,
) -> Any:
    """Adds a batch to the moments of the kernel's inputs, and to the directions that matter of the
    group's outputs.
    """
    current, exact = weights
    moments, directions, seen = state
    inputs = as_rows(run_tapped(blueprint, current, flow)[1].inputs[name])
    exact_output, exact_taps = run_tapped(blueprint, exact, exact_flow)
    output, pull_back = _linearize(blueprint, directions, current, flow)
    if writes:  # it aims at the full-precision output, and so also repairs the stream's drift
        target = exact_matmul(inputs, exact[name]) + as_rows(
            [as_tokens(exact_output)["hidden"] - output]
        )
    else:
        target = as_rows(exact_taps.inputs[name]) - inputs
    moments = add_moments(
        moments, Terms(inputs[None], target[None], jnp.ones((1, len(inputs)))), blueprint.compute
    )
    signs = random_signs(output.shape, seen)
    for probed, uses in pull_back(signs if root is None else signs @ root)[0].items():
        directions[probed] += exact_matmul(as_rows(uses).T, as_rows(uses))
    return moments, directions, seen + jnp.uint32(output.size)
