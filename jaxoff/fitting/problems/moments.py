"""The sums over tokens from which a layer is solved. Every source of problems keeps them so."""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.models.parts.sublayer import Terms
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.matmul import transposed_product

_STRIP = 384  # the least rows of H that are worth a product of their own
_MOST_STRIPS = 4


class Moments(NamedTuple):
    """Token-weighted sums over a layer's inputs X, which come from the quantized stream.

    While they are summed, each has a leading axis of parts, so that devices which share the tokens
    meet only at the end, and only the upper triangle of H is right. `finish_moments` ends both.

    Attributes:
        gram: H = X^T X, [in, in].
        cross: X^T T, for the targets T of `Terms`. None where a layer should only stay as it is.
    """

    gram: jax.Array
    cross: jax.Array | None = None


def zero_moments(submesh: Submesh, shape: tuple[int, ...], writes: bool) -> Moments:
    """For a kernel of this shape. `writes` is as in `LayerProblem`."""
    rows, columns = shape
    targets = columns if writes else rows
    return Moments(submesh.partial_sums((rows, rows)), submesh.partial_sums((rows, targets)))


def add_moments(total: Moments, terms: Terms, compute: Compute) -> Moments:
    """Add one batch, whose terms are [parts, tokens, ...]."""
    # With the root on both sides, H is the Gram matrix of what was multiplied, whatever the matmul
    # rounds to.
    root = jnp.sqrt(terms.token_weights.astype(jnp.float32))[..., None]
    x = terms.inputs * root
    y = terms.target * root
    gram = total.gram
    width = x.shape[-1]
    # H is summed in strips of rows, each from the diagonal on. Devices that share out the rows
    # would have to exchange them, so they take one strip.
    strips = 1
    if jax.typeof(gram).sharding.mesh.size <= 1:
        strips = min(max(width // _STRIP, 1), _MOST_STRIPS)
    for start, stop in pairwise(width * at // strips for at in range(strips + 1)):
        product = transposed_product(x[..., start:stop], x[..., start:], compute)
        strip = gram[:, start:stop, start:] + product
        gram = jax.lax.dynamic_update_slice(gram, strip, (0, start, start))
    if total.cross is None:
        return Moments(gram)
    return Moments(gram, total.cross + transposed_product(x, y, compute))


def add_gram(total: jax.Array, rows: jax.Array, compute: Compute) -> jax.Array:
    """Add the whole Gram matrix of [parts, tokens, channels], as for the gradients of outputs."""
    return total + transposed_product(rows, rows, compute)


@partial(jax.jit, donate_argnums=0)
def sum_parts(parts: jax.Array) -> jax.Array:
    return parts.sum(axis=0)


@partial(jax.jit, donate_argnums=0)
def finish_moments(total: Moments) -> Moments:
    """The whole matrices, without the axis of parts. `total` is used up."""
    gram, cross = jax.tree.map(lambda parts: parts.sum(axis=0), total)
    # This is not one `where` of H and its transpose. If the width is a power of two, XLA for CPUs
    # unrolls that in full, and from 1024 on it overflows the stack.
    return Moments(jnp.triu(gram) + jnp.triu(gram, 1).T, cross)


def random_signs(shape: tuple[int, ...], first: jax.Array) -> jax.Array:
    """A cotangent that stands for all directions of an output at once.

    Each sign is a hash of its entry's number, counted from `first`, by MurmurHash3's multipliers.
    `jax.random` would take a sixth of the probing's time.
    """
    state = first + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * jnp.uint32(multiplier)
    return jnp.where(state >> 31, 1.0, -1.0)
