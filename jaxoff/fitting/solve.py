"""The one driver of the solver: from any source's layer problems to packed kernels.

For the layers that read one input, it finishes their moments, takes each layer's residual, inverts
H once, and then anneals and packs a layer at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxoff.fitting.problems.base import LayerProblem, Matrices, ProblemSource
from jaxoff.fitting.problems.moments import Moments, Sketch, finish_moments, sum_parts
from jaxoff.models.names import Leaves
from jaxoff.parallel.experts import map_experts
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.hessians import Hessian, InputHessian
from jaxoff.quant.matmul import exact_matmul
from jaxoff.quant.qarray import pack_latent
from jaxoff.quant.solver import input_hessian, output_hessian, sketched_hessian, solve_layer
from jaxoff.runtime.tiers import to_host

Latents = dict[str, Latent]
Experts = tuple[Mapping[str, jax.Array], Moments, jax.Array]  # their weights, sums and scarcity
Spread = Callable[[Matrices], Matrices]


def solve(
    source: ProblemSource, grids: Mapping[str, Grid], steps: int, keeps_latents: bool = False
) -> Latents:
    """Solve all of the source's problems, and hand it each packed kernel.

    Args:
        grids: by the kernel's name.
        steps: of the annealing, for uncorrelated channels.
        keeps_latents: return the layers as they were before rounding, for a training to start
            from. Those of experts stay on the device, and others wait on the host.
    """
    latents = Latents()
    for problem in source.problems():
        if problem.is_stacked:
            latents |= _solve_stacks(source, problem, grids, steps, keeps_latents)
        else:
            latents |= _solve_layers(source, problem, grids, steps, keeps_latents)
        del problem  # its matrices leave the device before the next are measured
    return latents


def _solve_layers(
    source: ProblemSource,
    problem: LayerProblem,
    grids: Mapping[str, Grid],
    steps: int,
    keeps_latents: bool,
) -> Latents:
    latents = Latents()
    outputs = partial(_invert_directions, problem, source.dtype)
    for name, latent in _anneal(problem, outputs, grids, steps, source.dtype, source.spread):
        latent = source.gather(name, latent)
        kernel = source.gather(name, pack_latent(latent, grids[name]))
        if keeps_latents:
            latents[name] = to_host(latent)
        del latent
        source.accept(name, kernel)
    return latents


def _solve_stacks(
    source: ProblemSource,
    problem: LayerProblem,
    grids: Mapping[str, Grid],
    steps: int,
    keeps_latents: bool,
) -> Latents:
    own_grids = tuple((name, grids[name]) for name in problem.weights)
    experts = problem.weights, problem.sums, problem.scarcity
    kernels, latents = solve_experts(
        own_grids, steps, source.dtype, problem.writes, keeps_latents, experts
    )
    for name, kernel in kernels.items():
        source.accept(name, kernel)
    return latents


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4))
def solve_experts(
    grids: tuple[tuple[str, Grid], ...],
    steps: int,
    dtype: DTypeLike,
    writes: bool,
    keeps_latents: bool,
    experts: Experts,
) -> tuple[Leaves, Latents]:
    """Each device solves its own."""

    def solve_one(expert: Experts) -> tuple[Leaves, Latents]:
        weights, sums, scarcity = expert
        problem = LayerProblem(weights, sums, scarcity, writes)
        latents = dict(
            _anneal(problem, lambda name: None, dict(grids), steps, dtype, spread=lambda same: same)
        )
        kernels = {name: pack_latent(latents[name], grid) for name, grid in grids}
        return kernels, latents if keeps_latents else {}

    return map_experts(solve_one, experts)


def _anneal(
    problem: LayerProblem,
    outputs_of: Callable[[str], Hessian | None],
    grids: Mapping[str, Grid],
    steps: int,
    dtype: DTypeLike,
    spread: Spread,
) -> Iterator[tuple[str, Latent]]:
    """Each layer's name and latent. The caller may pack one before the next is annealed."""
    inputs, residuals = _invert_inputs(problem)
    inputs = inputs.astype(dtype)

    def anneal_layer(name: str) -> Latent:
        outputs = outputs_of(name)
        weight, residual = spread((problem.weights[name], residuals.pop(name, None)))
        return solve_layer(weight, residual, inputs, outputs, problem.scarcity, steps, grids[name])

    for name in problem.weights:
        yield name, anneal_layer(name)


def _invert_inputs(problem: LayerProblem) -> tuple[InputHessian, dict[str, jax.Array]]:
    """H, and by kernel its residual, where the sums have targets."""
    if isinstance(problem.sums, Sketch):
        energies, products, core, residual = jax.tree.map(sum_parts, problem.sums)
        inputs = sketched_hessian(energies[0], products, core, problem.scarcity)
        return inputs, {} if residual is None else dict.fromkeys(problem.weights, residual)
    gram, cross = finish_moments(problem.sums)
    residuals = {}
    if cross is not None and problem.writes:
        residuals = dict.fromkeys(problem.weights, cross)
    elif cross is not None:
        residuals = {
            name: residual_of(cross, problem.adapted.pop(name, weight))
            for name, weight in problem.weights.items()
        }
    del cross  # the inversion is the peak of a wide layer's memory
    return input_hessian(gram, problem.scarcity), residuals


def _invert_directions(problem: LayerProblem, dtype: DTypeLike, name: str) -> Hessian | None:
    if name not in problem.directions:
        return None
    return output_hessian(problem.directions.pop(name)).astype(dtype)


@jax.jit
def residual_of(cross: jax.Array, weight: jax.Array) -> jax.Array:
    """R = X^T (Y - X W), [in, out], for a layer that only reads, and should give Y = X_reference W.

    `cross` is X^T (X_reference - X), so that one small matrix serves q, k and v alike.
    """
    return exact_matmul(cross, weight.astype(jnp.float32))
