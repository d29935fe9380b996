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
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from jaxoff.quant.grids.base import Grid, Groups, Latent

FIRST_PENALTY = 0.5
LAST_PENALTY = 0.9
_RESOLVENT_PENALTY = 0.5
# Two resolvents shrink the step too much. It would diverge if this times _RESOLVENT_PENALTY^2 / rho
# passed 2.
_TWO_SIDED_RELAXATION = 3.6
_MOST_PROLONGING = 12
_MOST_SWEEPS = 16
_LEAST_SWEEP = 192


class Hessian(NamedTuple):
    """H or G, as `root * C * root^T`, where C has ones on its diagonal."""

    root: jax.Array  # [n], of the diagonal
    # [n, n], P = (I + C / rho)^-1. It stands for C too, since P C = rho (I - P).
    resolvent: jax.Array

    @classmethod
    def of(cls, matrix: jax.Array) -> "Hessian":
        root = jnp.sqrt(jnp.diag(matrix))
        return cls(
            root, invert(jnp.eye(len(matrix)) + matrix / root / root[:, None] / _RESOLVENT_PENALTY)
        )

    def astype(self, dtype: DTypeLike) -> "Hessian":
        """The iterations multiply in that dtype."""
        return self._replace(resolvent=self.resolvent.astype(dtype))

    @property
    def independence(self) -> jax.Array:
        """1 if the channels are uncorrelated, and near 0 if a few directions hold nearly all of
        them.
        """
        return (1 + _RESOLVENT_PENALTY) * (1 - jnp.diag(self.resolvent).astype(jnp.float32).mean())


def invert(matrix: jax.Array) -> jax.Array:
    """A positive definite one, by Goodnight's sweeps (1979) over runs of its columns.

    Each sweep is one product, added in place. Solving against the identity would take three more
    such matrices.
    """
    width = len(matrix)
    most = min(max(width // _LEAST_SWEEP, 1), _MOST_SWEEPS)
    sweeps = next(count for count in range(most, 0, -1) if width % count == 0)
    size = width // sweeps

    def sweep(index: jax.Array, matrix: jax.Array) -> jax.Array:
        rows = jax.lax.dynamic_slice_in_dim(matrix, index * size, size)
        pivot = jnp.linalg.cholesky(
            jax.lax.dynamic_slice_in_dim(rows, index * size, size, 1), symmetrize_input=False
        )
        # With the identity taken off the pivot, one product also updates its rows and columns, but
        # leaves 2 I on it.
        rows -= jnp.arange(width) == index * size + jnp.arange(size)[:, None]
        rows = jnp.matmul(
            solve_triangular(pivot, jnp.eye(size), lower=True), rows, precision="highest"
        )
        return matrix + jnp.matmul(-rows.T, rows, precision="highest")

    return 2 * jnp.eye(width) - jax.lax.fori_loop(0, sweeps, sweep, matrix)


def anneal(
    weight: jax.Array,
    residual: jax.Array,
    inputs: Hessian,
    outputs: Hessian | None,
    steps: int,
    grid: Grid,
) -> Latent:
    """`weight` and `residual`, R, are [in, out]. `inputs` is H. `outputs` is G, or None for the
    identity.

    `steps` is for independent channels. Correlated ones have more to gain, and take more.
    """
    independence = inputs.independence * (1 if outputs is None else outputs.independence)
    iterations = jnp.round(steps * jnp.clip(independence**-2, 1, _MOST_PROLONGING)).astype(
        jnp.int32
    )
    dtype = inputs.resolvent.dtype
    importance = inputs.root**2
    # In which each weight's curvature is 1.
    unit = inputs.root[:, None] * (1 if outputs is None else outputs.root)

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(
            left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32
        )

    def times_output_resolvent(matrix: jax.Array) -> jax.Array:
        return matrix if outputs is None else times(matrix, outputs.resolvent)

    def times_output_hessian(matrix: jax.Array) -> jax.Array:
        """And times its resolvent."""
        return (
            matrix
            if outputs is None
            else _RESOLVENT_PENALTY * (matrix - times_output_resolvent(matrix))
        )

    linear_term = times(inputs.resolvent, residual / inputs.root[:, None] ** 2 * unit)
    start = weight + linear_term / _RESOLVENT_PENALTY / unit
    linear_term = times_output_hessian(linear_term)

    def iterate(index: jax.Array, state: tuple[jax.Array, Groups]) -> tuple[jax.Array, Groups]:
        v, groups = state
        z, groups = grid.project(v, groups, importance)
        penalty = FIRST_PENALTY * (LAST_PENALTY / FIRST_PENALTY) ** (index / (iterations - 1))
        dual = (v - z) * unit
        error = times_output_hessian((z - weight) * unit) * (_RESOLVENT_PENALTY / penalty)
        change = (
            times(inputs.resolvent, times_output_resolvent(dual) - error)
            + error
            - linear_term / penalty
        )
        return v - (1 if outputs is None else _TWO_SIDED_RELAXATION) * change / unit, groups

    return Latent.of(
        *jax.lax.fori_loop(0, iterations, iterate, (start, grid.search_roughly(start, importance)))
    )
