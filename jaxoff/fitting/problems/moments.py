"""The sums over tokens from which a layer is solved. Every source of problems keeps them so."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.models.parts.sublayer import Terms
from jaxoff.parallel.submesh import Submesh
from jaxoff.quant.matmul import product, transposed_product
from jaxoff.quant.rounding import round_to_dtype
from jaxoff.quant.symmetric import add_to_upper, mirrored

_BUCKET = 8  # channels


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


class Sketch(NamedTuple):
    """In place of `Moments`, where there are too few tokens to know all of a wide layer's H.

    S adds up the channels of X in buckets, [tokens, rank]. Each array has a leading axis of parts.
    """

    energies: jax.Array  # H's diagonal, [1, in]
    products: jax.Array  # S^T X, [rank, in]
    core: jax.Array  # S^T S, [rank, rank]
    # X^T T, [in, out], where T is what the layer's outputs miss. None if it should stay as it is.
    residual: jax.Array | None = None


Sums = Moments | Sketch


def sketch_rank(rows: int) -> int:
    return math.ceil(rows / _BUCKET)


def zero_sketch(submesh: Submesh, rows: int, targets: int = 0) -> Sketch:
    rank = sketch_rank(rows)
    shapes = (1, rows), (rank, rows), (rank, rank)
    sketch = Sketch(*map(submesh.partial_sums, shapes))
    return sketch._replace(residual=submesh.partial_sums((rows, targets))) if targets else sketch


def zero_moments(submesh: Submesh, shape: tuple[int, ...], writes: bool) -> Moments:
    """For a kernel of this shape. `writes` is as in `LayerProblem`."""
    rows, columns = shape
    targets = columns if writes else rows
    return Moments(submesh.partial_sums((rows, rows)), submesh.partial_sums((rows, targets)))


def add_moments(total: Moments, terms: Terms, compute: Compute) -> Moments:
    """Add one batch, whose terms are [parts, tokens, ...]."""
    root = _root_of(terms)
    x = terms.inputs * root
    gram = add_to_upper(
        total.gram, lambda some, others: transposed_product(x[..., some], x[..., others], compute)
    )
    if total.cross is None:
        return Moments(gram)
    return Moments(gram, total.cross + transposed_product(x, terms.target * root, compute))


def add_to_sketch(total: Sketch, terms: Terms, compute: Compute) -> Sketch:
    """Add one batch, whose terms are [parts, tokens, ...]."""
    root = _root_of(terms)
    # A huge token's energy must be that of what is multiplied, or H would be indefinite.
    x = round_to_dtype(terms.inputs * root, compute.dtype)
    residual = total.residual
    if residual is not None:
        residual += transposed_product(x, terms.target * root, compute)
    padded = jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[-1] % _BUCKET)))
    buckets = sum(jnp.split(padded, _BUCKET, axis=-1), jnp.float32(0))
    return Sketch(
        total.energies + (x * x).sum(axis=1, keepdims=True),
        total.products + transposed_product(buckets, x, compute),
        total.core + transposed_product(buckets, buckets, compute),
        residual,
    )


def _root_of(terms: Terms) -> jax.Array:
    """With the token weights' root on both sides, H is the Gram matrix of what was multiplied,
    whatever the matmul rounds to.
    """
    return jnp.sqrt(terms.token_weights.astype(jnp.float32))[..., None]


def add_gram(total: jax.Array, rows: jax.Array, compute: Compute) -> jax.Array:
    """Add the whole Gram matrix of [parts, tokens, channels], as for the gradients of outputs.

    A `total` of [parts, blocks, size, size] gets only the blocks on the diagonal.
    """
    if total.ndim == 4:
        rows = rows.reshape(*rows.shape[:2], *total.shape[1:3]).swapaxes(1, 2)
        return total + product(rows.mT, rows, compute)
    return total + transposed_product(rows, rows, compute)


@partial(jax.jit, donate_argnums=0)
def sum_parts(parts: jax.Array) -> jax.Array:
    return parts.sum(axis=0)


@partial(jax.jit, donate_argnums=0)
def finish_moments(total: Moments) -> Moments:
    """The whole matrices, without the axis of parts. `total` is used up."""
    gram, cross = jax.tree.map(lambda parts: parts.sum(axis=0), total)
    return Moments(mirrored(gram), cross)


def random_signs(shape: tuple[int, ...], first: jax.Array) -> jax.Array:
    """A cotangent that stands for all directions of an output at once.

    Each sign is a hash of its entry's number, counted from `first`, by MurmurHash3's multipliers.
    `jax.random` would take a sixth of the probing's time.
    """
    state = first + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * jnp.uint32(multiplier)
    return jnp.where(state >> 31, 1.0, -1.0)
