"""Which directions of a layer's output matter to its sublayer, as those of q, k and v do.

Random signs are pulled back from the sublayer's output to each layer's. The Gram matrix of those
gradients is the Gauss-Newton matrix G.
"""

from collections.abc import Iterable, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.problems.moments import add_gram, random_signs, sum_parts
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.submesh import Submesh
from jaxoff.parallel.table import split_tokens
from jaxoff.runtime.store import Store, first_tokens, fold
from jaxoff.runtime.walk import bind_sharded

_PROBING_TOKENS = 10  # for each channel of the block
HEAD_PROBING_TOKENS = 2048
_MOST_GRADIENT = 4  # a token's squared gradient counts up to so many times its sample's mean

Probed = tuple[Leaves, jax.Array]  # the sums by kernel, and the number of samples so far


def probe_directions(blueprint: Blueprint, index: int, weights: Leaves, flows: Store) -> Leaves:
    """By kernel, G, for the layers that the sublayer of that index wants probed."""
    kernels = [kernel_of(layer) for layer in blueprint.sublayers[index].probed]
    if not kernels:
        return {}
    shapes = {name: (blueprint.shapes[name][1],) * 2 for name in kernels}
    some = first_tokens(flows, _PROBING_TOKENS * blueprint.shapes[kernels[0]][0])
    return _probe(blueprint, index, weights, shapes, some, flows.submesh)


def probe_heads(blueprint: Blueprint, index: int, weights: Leaves, flows: Store) -> Leaves:
    """The same, but only G's block for each head, [heads, size, size].

    Few tokens are enough for those, and the solve multiplies by them in next to no time.
    """
    sublayer = blueprint.sublayers[index]
    shapes = {}
    for layer in sublayer.probed:
        _, axis = sublayer.axes[layer]
        if axis is not None:
            heads = axis.units * axis.fused
            size = blueprint.shapes[kernel_of(layer)][1] // heads
            shapes[kernel_of(layer)] = heads, size, size
    some = first_tokens(flows, HEAD_PROBING_TOKENS)
    return _probe(blueprint, index, weights, shapes, some, flows.submesh) if shapes else {}


def _probe(
    blueprint: Blueprint,
    index: int,
    weights: Leaves,
    shapes: Mapping[str, tuple[int, ...]],
    flows: Iterable[Flow],
    submesh: Submesh,
) -> Leaves:
    sums = {name: submesh.partial_sums(shape) for name, shape in shapes.items()}
    start = sums, submesh.whole(np.int32(0))
    sums, _ = fold(partial(add_probes, blueprint, index, weights), start, flows)
    return jax.tree.map(sum_parts, sums)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def add_probes(
    blueprint: Blueprint, index: int, weights: Leaves, probed: Probed, flow: Flow
) -> Probed:
    sums, seen = probed
    sublayer = bind_sharded(blueprint, weights).sublayers()[index]
    output, pull_back = jax.vjp(*sublayer.probe(flow))
    # Each sample's signs depend only on its number, and so not on the size of a batch.
    signs = random_signs(output.shape, seen.astype(jnp.uint32) * output[0].size)
    (gradients,) = pull_back(signs * flow["mask"][..., None])
    by_kernel = {kernel_of(layer): gradient for layer, gradient in gradients.items()}
    for name, total in sums.items():
        rows = split_tokens(capped(by_kernel[name]), len(total))
        sums[name] = add_gram(total, rows, blueprint.compute)
    return sums, seen + jnp.int32(len(flow["mask"]))


def capped(gradient: jax.Array) -> jax.Array:
    """[batch, length, out], with no token far above the others of its sample."""
    energy = (gradient.astype(jnp.float32) ** 2).sum(axis=-1, keepdims=True)
    real_tokens = jnp.maximum((energy > 0).sum(axis=1, keepdims=True), 1)
    typical = energy.sum(axis=1, keepdims=True) / real_tokens
    return gradient * jnp.sqrt(jnp.minimum(_MOST_GRADIENT * typical / (energy + 1e-30), 1))
