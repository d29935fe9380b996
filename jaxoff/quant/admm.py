"""ADMM (Boyd et al., 2011, section 9) between a quadratic f and a grid, with an annealed penalty.

For a change E of the weights, f = tr(E^T H E G) / 2 - tr(E^T R G). Each weight is rescaled so that
its own curvature is 1, which leaves f the Hessian C. With the primal variable W, its copy Z on the
grid, the scaled dual variable U and the penalty rho, an iteration needs only V = W + U:

    Z = project(V),    U = V - Z,    V <- V - (I + C / rho)^-1 (U + f'(Z) / rho)

Under a low penalty many codes change at once, so the search leaves local minima. At 1 a code
changes only where that alone would pay, and the search freezes. So rho rises, but the resolvent (I
+ C / rho)^-1 keeps one value of it, and is inverted once. With G, it is approximated by H's
resolvent from the left and G's from the right.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.quant.grids.base import Grid, Groups, Latent
from jaxoff.quant.hessians import RESOLVENT_PENALTY, Hessian, InputHessian


class Schedule(NamedTuple):
    first_penalty: float
    last_penalty: float
    relaxation: float  # by which each change of V is lengthened


_THOROUGH = Schedule(0.5, 0.9, 1.0)
# A few iterations have no time to settle from a low penalty, so they start higher and step further.
_QUICK = Schedule(0.7, 1.0, 1.4)
_MOST_QUICK_ITERATIONS = 8
# Two resolvents shrink the step too much. It would diverge if the whole relaxation times
# RESOLVENT_PENALTY^2 / rho passed 2.
_TWO_SIDED_RELAXATION = 3.6
_MOST_PROLONGING = 12


def anneal(
    weight: jax.Array,
    residual: jax.Array | None,
    inputs: InputHessian,
    outputs: Hessian | None,
    steps: int,
    grid: Grid,
) -> Latent:
    """`weight` and `residual`, R, are [in, out]. `inputs` is H, and `outputs` is G.

    None stands for an R of 0, and for the identity as G. `steps` is for independent channels.
    Correlated ones have more to gain, and take more.
    """
    independence = inputs.independence * (1 if outputs is None else outputs.independence)
    prolonging = jnp.clip(independence**-2, 1, _MOST_PROLONGING)
    iterations = jnp.round(steps * prolonging).astype(jnp.int32)
    is_quick = iterations <= _MOST_QUICK_ITERATIONS
    first, last, relaxation = jnp.where(is_quick, jnp.array(_QUICK), jnp.array(_THOROUGH))
    if outputs is not None:
        relaxation *= _TWO_SIDED_RELAXATION
    importance = inputs.root**2
    # In this unit each weight's curvature is 1.
    unit = inputs.root[:, None] * (1 if outputs is None else outputs.root)

    def times_output_resolvent(matrix: jax.Array) -> jax.Array:
        return matrix if outputs is None else outputs.resolve_columns(matrix)

    def times_output_hessian(matrix: jax.Array) -> jax.Array:
        """Times G's C, and times its resolvent too."""
        if outputs is None:
            return matrix
        return RESOLVENT_PENALTY * (matrix - outputs.resolve_columns(matrix))

    start = weight
    linear_term: jax.Array | float = 0
    if residual is not None:
        resolved = inputs.resolve_rows(residual / importance[:, None] * unit)
        start += resolved / RESOLVENT_PENALTY / unit
        linear_term = times_output_hessian(resolved)

    def iterate(index: jax.Array, state: tuple[jax.Array, Groups]) -> tuple[jax.Array, Groups]:
        v, groups = state
        z, groups = grid.project(v, groups, importance)
        penalty = first * (last / first) ** (index / jnp.maximum(iterations - 1, 1))
        dual = (v - z) * unit
        error = times_output_hessian((z - weight) * unit) * (RESOLVENT_PENALTY / penalty)
        change = inputs.resolve_rows(times_output_resolvent(dual) - error) + error
        return v - relaxation * (change - linear_term / penalty) / unit, groups

    groups = grid.search_roughly(start, importance)
    v, groups = jax.lax.fori_loop(0, iterations, iterate, (start, groups))
    return grid.latent_at(v, groups, importance)
