"""The solve: a block's layers in their order of use, each on inputs that carry the error of all
before it.

The sublayers pose the problems. This sums their terms into the moments that `quant.solver` solves a
layer from.
"""

import math
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.models.names import kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Sublayer, Terms
from jaxoff.models.stage import Blueprint
from jaxoff.planning.block_needs import FLOAT, BlockSizes
from jaxoff.quant.matmul import transposed_product
from jaxoff.quant.solver import exact_matmul

ANNEALING_STEPS = {"solve": 9, "block_ap": 20}  # by method
PROBING_TOKENS = 10  # for each channel of the block
_MOST_GRADIENT = 4  # a token's squared gradient counts up to so many times the sample's mean
_STRIP = 384
_MOST_STRIPS = 4


class Moments(NamedTuple):
    """Token-weighted sums over the quantized stream's inputs X."""

    gram: jax.Array  # H = X^T X
    cross: jax.Array  # X^T target


def add_moments(total: Moments, terms: Terms, compute: Compute) -> Moments:
    """The terms are [parts, tokens, ...] and the total [parts, ...], so that devices meet only at
    the end.

    Only the upper triangle of H is right until `finish_moments`.
    """
    # With the root on both sides, H is the Gram matrix of what was multiplied, whatever the matmul
    # rounds to.
    root = jnp.sqrt(terms.token_weights.astype(jnp.float32))[..., None]
    x = terms.inputs * root
    y = terms.target * root
    gram = total.gram
    width = x.shape[-1]
    # Strips of rows, each from the diagonal on. Devices that share out the rows would have to
    # exchange them.
    strips = (
        min(max(width // _STRIP, 1), _MOST_STRIPS)
        if jax.typeof(gram).sharding.mesh.size <= 1
        else 1
    )
    for start, stop in pairwise(width * at // strips for at in range(strips + 1)):
        strip = gram[:, start:stop, start:] + transposed_product(
            x[..., start:stop], x[..., start:], compute
        )
        gram = jax.lax.dynamic_update_slice(gram, strip, (0, start, start))
    return Moments(gram, total.cross + transposed_product(x, y, compute))


@partial(jax.jit, donate_argnums=0)
def finish_moments(total: Moments) -> Moments:
    gram, cross = (parts.sum(axis=0) for parts in total)
    # Not one `where` of H and its transpose: if the width is a power of two, XLA for CPUs unrolls
    # that in full, and from 1024 on it overflows the stack.
    return Moments(jnp.triu(gram) + jnp.triu(gram, 1).T, cross)


@partial(jax.jit, static_argnums=2)
def residual_of(moments: Moments, weight: jax.Array, writes: bool) -> jax.Array:
    """X^T (Y - X W).

    For a layer that only reads, Y = X_reference W, so one small matrix serves q, k and v alike.
    """
    weight = weight.astype(jnp.float32)
    return (
        moments.cross - exact_matmul(moments.gram, weight)
        if writes
        else exact_matmul(moments.cross, weight)
    )


def probe_gradients(
    sublayer: Sublayer, flow: Flow, first_sample: jax.Array
) -> dict[str, jax.Array]:
    """By probed layer.

    Their Gram matrix is the Gauss-Newton matrix of the sublayer's output, in the layer's.
    """
    output, pull_back = jax.vjp(*sublayer.probe(flow))
    # Random signs stand for all directions at once. Each sample's depend only on its number.
    signs = random_signs(output.shape, first_sample.astype(jnp.uint32) * output[0].size)

    def cap(gradient: jax.Array) -> jax.Array:
        energy = (gradient.astype(jnp.float32) ** 2).sum(axis=-1, keepdims=True)
        typical = energy.sum(axis=1, keepdims=True) / jnp.maximum(
            (energy > 0).sum(axis=1, keepdims=True), 1
        )
        return gradient * jnp.sqrt(jnp.minimum(_MOST_GRADIENT * typical / (energy + 1e-30), 1))

    return jax.tree.map(cap, pull_back(signs * flow["mask"][..., None])[0])


def random_signs(shape: tuple[int, ...], first: jax.Array) -> jax.Array:
    """A hash of each entry's number, by MurmurHash3's multipliers.

    `jax.random` would take a sixth of the probing.
    """
    state = first + jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ (state >> shift)) * jnp.uint32(multiplier)
    return jnp.where(state >> 31, 1.0, -1.0)


def keeps_inner(compute: Compute) -> bool:
    """What a sublayer's last layers read is needed twice.

    An accelerator is quicker to make it than to fetch it.
    """
    return compute.on_cpu


def device_bytes(sizes: BlockSizes) -> int:
    """The layers for the matmul, the packed ones, and the worst of the three steps
    for one layer.
    """
    largest = max(sizes.kernels) * FLOAT
    gram = sizes.widest**2 * FLOAT
    solved = sum(sizes.kernels) * sizes.operand_bytes + sizes.packed
    measuring = 2 * gram // sizes.tensor_shards + 2 * largest + sizes.forward
    inverting = 2 * gram + 3 * largest
    annealing = gram * sizes.operand_bytes // FLOAT + (11 if sizes.compute.on_cpu else 10) * largest
    return solved + max(measuring, inverting, annealing) + (sizes.problems - 1) * 2 * gram


def multiply_adds(blueprint: Blueprint, tokens: int, steps: int) -> int:
    """Of the moments, the widest inversions and the annealing, which is twice as long where outputs
    are weighed.
    """
    total = 0
    for sublayer in blueprint.sublayers:
        for layers, writes in (
            (layers, each.writes) for each in sublayer.problems for layers in each.layers
        ):
            rows, columns = blueprint.shapes[kernel_of(layers[0])]
            total += tokens * rows * (rows + (columns if writes else rows)) + writes * 2 * rows**3
            for name in layers:
                columns = blueprint.shapes[kernel_of(name)][1]
                total += (
                    steps
                    * rows
                    * columns
                    * (2 * (rows + 2 * columns) if writes or sublayer.probed else rows)
                )
    if experts := blueprint.experts:
        count, width, _ = blueprint.shapes[kernel_of(experts.layers[0])]
        inner = experts.mlp_width
        total += tokens * experts.routing.per_token * (2 * width**2 + inner * (inner + width))
        total += count * (2 * width**3 + steps * width * inner * (6 * width + 2 * inner))
    return total
