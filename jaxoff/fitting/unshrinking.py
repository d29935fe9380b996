"""Undoing the shrinkage of a fitted branch, by one factor on the scales of its last layer.

Least squares answers noise by shrinking. That error has the same sign in every expert and every
block, so it adds up where the rest averages out. The factor leaves an error that is uncorrelated
with the branch at full precision. It is measured on held-out tokens, since a layer shrinks less on
those that it was fitted to.
"""

import jax
import jax.numpy as jnp

from jaxoff.fitting.loss import outlier_shares
from jaxoff.quant.qarray import QArray

_MOST_GAIN = 1.25


def overlaps(
    exact: jax.Array,
    drift: jax.Array,
    present: jax.Array,
    weights: jax.Array,
    gates: jax.Array | int = 1,
) -> jax.Array:
    """[2]: the exact branch's overlaps with the target, `exact + drift`, and the present one."""
    sizes = jnp.mean(exact**2 + drift**2 + present**2, axis=-1)
    weighted = exact * (weights * outlier_shares(sizes, weights) * gates**2)[..., None]
    return jnp.stack([((exact + drift) * weighted).sum(), (present * weighted).sum()])


@jax.jit
def unshrink(writer: QArray, sums: jax.Array) -> QArray:
    """`sums` are of `overlaps`, with a leading axis if `writer` is a stack.

    Without tokens it stays as it is.
    """
    wanted = sums[..., 0]
    present = sums[..., 1]
    gains = jnp.where(present > 0, jnp.clip(wanted / present, 1 / _MOST_GAIN, _MOST_GAIN), 1)
    return writer.with_parts(writer.grid.multiply_scales(writer.parts, gains[..., None, None]))
