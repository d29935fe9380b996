"""The sums over a block's tokens that its layers are solved from."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow, matmul, transpose_for_matmul
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.submesh import Submesh
from jaxoff.parallel.table import split_tokens
from jaxoff.runtime.store import fold
from jaxoff.runtime.walk import bind_sharded

Terms = tuple[jax.Array, jax.Array, jax.Array]  # a batch's X, what X is crossed with, and each token's weight
Measure = Callable[..., Terms]  # (block, index of the sublayer, an item of each store)
_MOST_GRADIENT = 4  # a token's squared gradient counts up to so many times the sample's mean


class Moments(NamedTuple):
    """Token-weighted sums over the quantized stream's inputs X."""

    gram: jax.Array  # X^T X
    cross: jax.Array  # X^T (what the layer should have read - X), or X^T (what it should write)


Sums = TypeVar("Sums", Moments, Leaves)


def of_inputs(block: Any, index: int, flow: Flow, before: Flow) -> Terms:
    sublayer = block.sublayers()[index]
    # After a norm all tokens are of one size, so they count alike. Every query reads the first one's key.
    x = block.normed(sublayer, flow)
    return x, block.normed(sublayer, before) - x, flow["mask"]


def of_memory(block: Any, index: int, flow: Flow, before: Flow) -> Terms:
    # These are the encoder's tokens, under its mask. They are normed already.
    return flow["memory"], before["memory"] - flow["memory"], flow["memory_mask"]


def of_output(block: Any, index: int, flow: Flow, after: Flow, mixed: jax.Array, importance: jax.Array) -> Terms:
    bias = block.part(block.sublayers()[index].output).bias
    return mixed, after["hidden"] - flow["hidden"] - (0 if bias is None else bias[...]), importance


def measured(
    measure: Measure, blueprint: Blueprint, index: int, weights: Leaves, submesh: Submesh, *stores: Iterable[Any]
) -> Moments:
    sublayer = blueprint.sublayers[index]
    layer = {of_inputs: sublayer.inputs, of_memory: sublayer.memory_inputs, of_output: [sublayer.output]}[measure][0]
    rows, columns = blueprint.shapes[f"{layer}.kernel"]
    start = Moments(*map(submesh.partial_sums, ((rows, rows), (rows, columns if measure is of_output else rows))))
    return _added_up(fold(partial(_accumulate, measure, blueprint, index, weights), start, *stores))


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _accumulate(
    measure: Measure, blueprint: Blueprint, index: int, weights: Leaves, total: Moments, *batch: Any
) -> Moments:
    """`total` is [parts, ...]: each data-parallel device sums over its own tokens, and they meet only at the end."""
    x, y, importance = measure(bind_sharded(blueprint, weights), index, *batch)
    # With the root on both sides, H is the Gram matrix of what was multiplied, whatever the matmul rounds to.
    root = jnp.sqrt(importance.astype(jnp.float32))[..., None]
    x, y = (split_tokens(each * root, len(total.gram)) for each in (x, y))
    return Moments(total.gram + _product(x, x), total.cross + _product(x, y))


def _product(x: jax.Array, y: jax.Array) -> jax.Array:
    return matmul(transpose_for_matmul(x[0]), y[0])[None] if len(x) == 1 else matmul(x.mT, y)


@partial(jax.jit, donate_argnums=0)
def _added_up(parts: Sums) -> Sums:
    return jax.tree.map(lambda part: part.sum(axis=0), parts)


def sensitivities(blueprint: Blueprint, index: int, weights: Leaves, submesh: Submesh, flows: Iterable[Flow]) -> Leaves:
    """By kernel, for the layers that a sublayer mixes: the Gauss-Newton matrix of its output, in theirs."""
    sublayer = blueprint.sublayers[index]
    widths = {name: blueprint.shapes[f"{name}.kernel"][1] for name in (*sublayer.inputs, *sublayer.memory_inputs)}
    start = {f"{name}.kernel": submesh.partial_sums((width, width)) for name, width in widths.items()}
    total, _ = fold(partial(_add_sensitivities, blueprint, index, weights), (start, submesh.whole(np.int32(0))), flows)
    return _added_up(total)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _add_sensitivities(blueprint: Blueprint, index: int, weights: Leaves, state: Any, flow: Flow) -> Any:
    (total, seen), block = state, bind_sharded(blueprint, weights)
    sublayer = block.sublayers()[index]
    output, pull_back = jax.vjp(
        lambda projections: block.part(sublayer.output)(block.mix(sublayer, flow, projections)),
        block.projected(sublayer, flow),
    )
    # Random signs stand for all directions at once. Each sample's depend only on its number.
    keys = jax.vmap(partial(jax.random.fold_in, jax.random.key(0)))(seen + jnp.arange(len(output)))
    signs = jax.vmap(lambda key: jax.random.rademacher(key, output.shape[1:], jnp.float32))(keys)
    (gradients,) = pull_back(signs * flow["mask"][..., None])
    sums = {}
    for layer, gradient in gradients.items():
        energy = (gradient.astype(jnp.float32) ** 2).sum(axis=-1, keepdims=True)
        typical = energy.sum(axis=1, keepdims=True) / jnp.maximum((energy > 0).sum(axis=1, keepdims=True), 1)
        parts = total[f"{layer}.kernel"]
        capped = split_tokens(
            gradient * jnp.sqrt(jnp.minimum(_MOST_GRADIENT * typical / (energy + 1e-30), 1)), len(parts)
        )
        sums[f"{layer}.kernel"] = parts + _product(capped, capped)
    return sums, seen + jnp.int32(len(output))
