"""Symmetric matrices, of which only the upper triangle is computed. That saves nearly half."""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular

from jaxoff.quant.matmul import exact_matmul, transposed_copy

_LEAST_STRIP = 384  # rows that are worth a product of their own
_FEW_STRIPS = 4  # more save little, and pay only from the next size on
_WIDE_STRIP = 1024
_MOST_STRIPS = 8
_MOST_SWEEPS = 16
_LEAST_SWEEP = 192


def add_to_upper(total: jax.Array, product: Callable[[slice, slice], jax.Array]) -> jax.Array:
    """Add a symmetric matrix to `total`, [..., n, n], in strips of rows from the diagonal on.

    `product(rows, columns)` gives that part of the matrix.
    """
    width = total.shape[-1]
    strips = max(min(width // _LEAST_STRIP, _FEW_STRIPS), min(width // _WIDE_STRIP, _MOST_STRIPS))
    # Devices that share out the rows would have to exchange them, so they take one strip.
    if not strips or jax.typeof(total).sharding.mesh.size > 1:
        strips = 1
    for start, stop in pairwise(width * at // strips for at in range(strips + 1)):
        strip = total[..., start:stop, start:] + product(slice(start, stop), slice(start, None))
        corner = (0,) * (total.ndim - 2) + (start, start)
        total = jax.lax.dynamic_update_slice(total, strip, corner)
    return total


def mirrored(upper: jax.Array) -> jax.Array:
    # This is not one `where` of the matrix and its transpose. If the width is a power of two, XLA
    # for CPUs unrolls that in full, and from 1024 on it overflows the stack.
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def whitened(covariance: jax.Array, rows: jax.Array) -> jax.Array:
    """L^-1 times `rows`, where `covariance` is L L^T."""
    root = jnp.linalg.cholesky(covariance, symmetrize_input=False)
    return exact_matmul(solve_triangular(root, jnp.eye(len(root)), lower=True), rows)


def invert(matrix: jax.Array) -> jax.Array:
    """A positive definite one, by Goodnight's sweeps (1979) over runs of its columns.

    Each sweep is one symmetric product, added in place. Solving against the identity would take
    three more such matrices.
    """
    width = len(matrix)
    most = min(max(width // _LEAST_SWEEP, 1), _MOST_SWEEPS)
    sweeps = next(count for count in range(most, 0, -1) if width % count == 0)
    size = width // sweeps

    def sweep(index: jax.Array, upper: jax.Array) -> jax.Array:
        start = index * size
        diagonal = start + jnp.arange(size)[:, None]
        rows = jax.lax.dynamic_slice_in_dim(upper, start, size)
        columns = transposed_copy(jax.lax.dynamic_slice_in_dim(upper, start, size, 1))
        rows = jnp.where(jnp.arange(width) >= diagonal, rows, columns)
        pivot = jax.lax.dynamic_slice_in_dim(rows, start, size, 1)
        # With the identity taken off the pivot, one product also updates its rows and columns, but
        # leaves 2 I on it.
        rows -= jnp.arange(width) == diagonal
        rows = whitened(pivot, rows)
        left = transposed_copy(-rows)
        return add_to_upper(upper, lambda some, others: exact_matmul(left[some], rows[:, others]))

    return 2 * jnp.eye(width) - mirrored(jax.lax.fori_loop(0, sweeps, sweep, matrix))
