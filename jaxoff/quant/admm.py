"""Put a matrix on its grid so that the change E has a small cost, tr(E^T H E G) - 2 tr(E^T R G).

This is ADMM between that quadratic and the grid (Boyd et al., 2011, section 9), with all of the weights in each step.
A latent weight is its grid point plus a pull, which follows -gradient / penalty, and its code changes when the
pull passes half a step. Under a low penalty many codes change at once, so the search leaves local minima. At 1 a
code changes only where that alone would pay, and the search freezes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve
from jax.typing import DTypeLike

from jaxoff.quant.clipping import search_clipping
from jaxoff.quant.grid import Latent, Scheme, expand_groups, nearest_level, split_groups, storable_scale

FIRST_PENALTY, LAST_PENALTY = 0.45, 0.9
_KNEE = 0.5  # the curvature beyond which a direction's pull is slowed
# With G, the pull is slowed from both sides. It would swing ever wider if this times _KNEE^2 / penalty passed 2.
_TWO_SIDED_RATE = 3.0
_MOST_PROLONGING = 12


class Curvature(NamedTuple):
    """H or G, as `root * C * root^T`, where C has ones on its diagonal."""

    root: jax.Array  # [n]
    slowing: jax.Array  # [n, n], P = (I + C / _KNEE)^-1. It stands for C too, since P C = _KNEE (I - P).

    def astype(self, dtype: DTypeLike) -> "Curvature":
        """The annealing multiplies in that dtype."""
        return self._replace(slowing=self.slowing.astype(dtype))

    @property
    def independence(self) -> jax.Array:
        """1 if the channels are uncorrelated, and near 0 if a few directions hold nearly all of them."""
        return (1 + _KNEE) * (1 - jnp.diag(self.slowing).astype(jnp.float32).mean())


def curvature_of(matrix: jax.Array) -> Curvature:
    root, identity = jnp.sqrt(jnp.diag(matrix)), jnp.eye(len(matrix))
    factor = jnp.linalg.cholesky(identity + matrix / root / root[:, None] / _KNEE, symmetrize_input=False)
    return Curvature(root, cho_solve((factor, True), identity))


def anneal(
    weight: jax.Array, residual: jax.Array, inputs: Curvature, outputs: Curvature | None, steps: int, scheme: Scheme
) -> Latent:
    """`weight` and `residual`, R, are [in, out]. `inputs` is H. `outputs` is G, or None for the identity.

    `steps` is for independent channels. Correlated ones have more to gain, and take more.
    """
    independence = inputs.independence * (1 if outputs is None else outputs.independence)
    taken = jnp.round(steps * jnp.clip(independence**-2, 1, _MOST_PROLONGING)).astype(jnp.int32)
    dtype, importance = inputs.slowing.dtype, split_groups(inputs.root[:, None] ** 2, scheme)
    unit = inputs.root[:, None] * (1 if outputs is None else outputs.root)  # in which each weight's curvature is 1

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)

    def slowed(matrix: jax.Array) -> jax.Array:
        return matrix if outputs is None else times(matrix, outputs.slowing)

    def bent(matrix: jax.Array) -> jax.Array:
        """Times G's C, and slowed."""
        return matrix if outputs is None else _KNEE * (matrix - slowed(matrix))

    drive = times(inputs.slowing, residual / inputs.root[:, None] ** 2 * unit)
    start, drive = weight + drive / _KNEE / unit, bent(drive)
    scale, zero = search_clipping(start, importance.ravel(), scheme)

    def step(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        latent, scale = state
        groups = split_groups(latent, scheme)
        levels = nearest_level(groups / scale[:, None], zero[:, None], scheme)
        overlap = (importance * levels * (groups - levels * scale[:, None])).sum(axis=1)
        scale = storable_scale(scale + overlap / ((importance * levels**2).sum(axis=1) + 1e-30), scheme)
        rounded = (levels * scale[:, None]).reshape(weight.shape)

        penalty = FIRST_PENALTY * (LAST_PENALTY / FIRST_PENALTY) ** (index / (taken - 1))
        pull, error = (latent - rounded) * unit, bent((rounded - weight) * unit) * (_KNEE / penalty)
        change = times(inputs.slowing, slowed(pull) - error) + error - drive / penalty  # P (pull + gradient / penalty)
        return latent - (1 if outputs is None else _TWO_SIDED_RATE) * change / unit, scale

    latent, scale = jax.lax.fori_loop(0, taken, step, (start, scale))
    return Latent(latent / expand_groups(scale, len(weight)), scale, zero)
