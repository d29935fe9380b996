"""The matrices H and G of a layer's loss, in the form that the annealing multiplies by.

Each is `root * C * root^T`, where C has ones on its diagonal. What is kept of C is its resolvent
P = (I + C / rho)^-1, which stands for C too, since P C = rho (I - P).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxoff.quant.matmul import exact_matmul, product_in, transposed_copy
from jaxoff.quant.symmetric import invert, whitened

RESOLVENT_PENALTY = 0.5  # rho


class Hessian(NamedTuple):
    """A whole matrix, or with a leading axis the blocks on its diagonal."""

    root: jax.Array  # [n], of the diagonal
    resolvent: jax.Array  # [n, n], or [blocks, n / blocks, n / blocks]

    @classmethod
    def of(cls, matrix: jax.Array) -> "Hessian":
        if matrix.ndim == 3:
            roots, resolvents = jax.vmap(cls.of)(matrix)
            return cls(roots.ravel(), resolvents)
        root = jnp.sqrt(jnp.diag(matrix))
        correlations = matrix / root / root[:, None]
        return cls(root, invert(jnp.eye(len(matrix)) + correlations / RESOLVENT_PENALTY))

    def astype(self, dtype: DTypeLike) -> "Hessian":
        """The products are then in that dtype."""
        return self._replace(resolvent=self.resolvent.astype(dtype))

    @property
    def independence(self) -> jax.Array:
        return _independence(jnp.diagonal(self.resolvent, axis1=-2, axis2=-1))

    def resolve_rows(self, matrix: jax.Array) -> jax.Array:
        """P times the matrix."""
        return product_in(self.resolvent, matrix, self.resolvent.dtype)

    def resolve_columns(self, matrix: jax.Array) -> jax.Array:
        """The matrix times P."""
        dtype = self.resolvent.dtype
        if self.resolvent.ndim == 2:
            return product_in(matrix, self.resolvent, dtype)
        by_block = matrix.reshape(len(matrix), len(self.resolvent), -1).swapaxes(0, 1)
        return product_in(by_block, self.resolvent, dtype).swapaxes(0, 1).reshape(matrix.shape)


class LowRankHessian(NamedTuple):
    """A diagonal matrix plus F F^T, for a thin F. By Woodbury's identity, P = diag(a) - U U^T."""

    root: jax.Array  # [n]
    diagonal: jax.Array  # a, [n]
    factor: jax.Array  # U, [n, rank]
    transposed: jax.Array  # U^T, since a CPU is slow to multiply by a transpose

    @classmethod
    def of(cls, diagonal: jax.Array, factor: jax.Array) -> "LowRankHessian":
        """`diagonal` is that of the whole matrix, and `factor` is F^T, [rank, n]."""
        root = jnp.sqrt(diagonal)
        factor /= root
        unexplained = jnp.maximum(1 - (factor**2).sum(axis=0), 0)
        a = 1 / (1 + unexplained / RESOLVENT_PENALTY)
        core = RESOLVENT_PENALTY * jnp.eye(len(factor)) + exact_matmul(factor * a, factor.T)
        transposed = whitened(core, factor * a)
        return cls(root, a, transposed_copy(transposed), transposed)

    def astype(self, dtype: DTypeLike) -> "LowRankHessian":
        """The products are then in that dtype."""
        return self._replace(
            factor=self.factor.astype(dtype), transposed=self.transposed.astype(dtype)
        )

    @property
    def independence(self) -> jax.Array:
        return _independence(self.diagonal - (self.factor.astype(jnp.float32) ** 2).sum(axis=1))

    def resolve_rows(self, matrix: jax.Array) -> jax.Array:
        """P times the matrix."""
        dtype = self.factor.dtype
        along = product_in(self.transposed, matrix, dtype)
        return self.diagonal[:, None] * matrix - product_in(self.factor, along, dtype)


InputHessian = Hessian | LowRankHessian


def _independence(resolvent_diagonal: jax.Array) -> jax.Array:
    """1 if the channels are uncorrelated, and near 0 if a few directions hold nearly all."""
    return (1 + RESOLVENT_PENALTY) * (1 - resolvent_diagonal.astype(jnp.float32).mean())
