"""Rescale a layer's input channels at no cost to inference.

A channel is divided by a factor where it is made, in a norm or in the carrier's columns, and the layer's row is
multiplied by it. The block computes what it did, and its weights or its activations round better.
"""

from collections.abc import Callable, Mapping
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.models.names import Leaves
from jaxoff.models.parts.block import Sublayer
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.table import constrain_weights
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.rounding import round_to_dtype
from jaxoff.quant.solver import damping
from jaxoff.runtime.store import Store, first_tokens, fold
from jaxoff.runtime.walk import bind_sharded, unpack_kernels

_TOKENS = 2048  # enough for a size of each channel
_BALANCE, _MOST_FACTOR = 1 / 8, 3
_MIGRATION, _MOST_SMOOTHING = 0.7, 32  # more than half, since only the weights' error can be made up for
# For each sublayer, by channel: of its input layers' inputs, and of its output layer's.
Sizes = list[tuple[jax.Array, jax.Array]]


def rescaled(blueprint: Blueprint, weights: Leaves, grids: Mapping[str, Grid], flows: Store) -> Leaves:
    """The kernels that change come back in float32."""
    if any(name.endswith(":a") for name in weights):  # an adapter is made for the channels as they are
        return weights
    smooths = any(grid.activation_bits for grid in grids.values())
    sizes = fold(
        partial(_measure, blueprint, smooths, unpack_kernels(weights)),
        None,
        flows if smooths else first_tokens(flows, _TOKENS),
    )
    return _rescaled(blueprint, smooths, tuple(grids), weights, sizes)


def _balancing(energy: jax.Array, kernel: jax.Array) -> jax.Array:
    """The rows of a group share a step. This makes it finer for a row with large inputs or small weights."""
    shares = (kernel**2 / ((kernel**2).mean(axis=(0, 1, 2)) + 1e-30)).mean(axis=(1, 3)) + 1e-30
    energy = (energy.ravel() + damping(energy.ravel(), 1)).reshape(energy.shape).mean(axis=1)
    return _around_one(energy**_BALANCE / shares**_BALANCE, _MOST_FACTOR)


def _smoothing(peaks: jax.Array, kernel: jax.Array) -> jax.Array:
    """Outliers move into the weights, as in SmoothQuant (Xiao et al., 2023)."""
    weight_peaks = jnp.abs(kernel).max(axis=(1, 3))
    factor = (peaks.max(axis=1) + 1e-15) ** _MIGRATION / (weight_peaks + 1e-15) ** (1 - _MIGRATION)
    return _around_one(factor, _MOST_SMOOTHING)


def _around_one(factor: jax.Array, most: float) -> jax.Array:
    return jnp.clip(factor / jnp.median(factor), 1 / most, most)


@partial(jax.jit, static_argnums=(0, 1))
def _measure(blueprint: Blueprint, smooths: bool, weights: Leaves, so_far: Sizes | None, flow: Flow) -> Sizes:
    def size(inputs: jax.Array) -> jax.Array:
        squares = jnp.where(flow["mask"][..., None], inputs**2, 0)
        return jnp.sqrt(squares.max(axis=(0, 1))) if smooths else squares.sum(axis=(0, 1))

    block, sizes = bind_sharded(blueprint, weights), Sizes()
    for sublayer in block.sublayers():
        mixed = block.mixed(sublayer, flow)
        sizes.append((size(block.normed(sublayer, flow)), size(mixed)))
        flow = block.written(sublayer, flow, mixed)
    return sizes if so_far is None else jax.tree.map(jnp.maximum if smooths else jnp.add, so_far, sizes)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _rescaled(blueprint: Blueprint, smooths: bool, quantized: tuple[str, ...], weights: Leaves, sizes: Sizes) -> Leaves:
    weights = dict(weights)
    factor_for: Callable[..., jax.Array] = _smoothing if smooths else _balancing

    def multiply(name: str, factor: jax.Array) -> None:
        if name in weights:
            product = weights[name].astype(jnp.float32) * factor
            weights[name] = product if name.endswith(".kernel") else product.astype(weights[name].dtype)

    for sublayer, (normed, mixed) in zip(blueprint.sublayers, sizes, strict=True):
        kernels, output = [f"{layer}.kernel" for layer in sublayer.inputs], f"{sublayer.output}.kernel"
        # A skipped layer stays as it is. Balancing the inputs of q and k does harm.
        if set(kernels) <= set(quantized) and (smooths or not sublayer.attends):
            kernel = jnp.hstack([weights[name] for name in kernels]).astype(jnp.float32)
            factor = _storable(weights[f"{sublayer.norm}.scale"], factor_for(normed[None, None], kernel[None, None])[0])
            for name in kernels:
                multiply(name, factor[:, None])
            for part in ("scale", "bias"):
                multiply(f"{sublayer.norm}.{part}", 1 / factor)
        if {f"{sublayer.carrier}.kernel", output} <= set(quantized):
            mixed, kernel = (_by_carrier(sublayer, each.astype(jnp.float32)) for each in (mixed, weights[output]))
            factor = factor_for(mixed, kernel)
            factor = _storable(weights.get(f"{sublayer.carrier}.bias"), factor.ravel()).reshape(factor.shape)
            multiply(output, jnp.broadcast_to(factor[:, None], mixed.shape).reshape(-1, 1))
            for part in ("kernel", "bias"):
                multiply(f"{sublayer.carrier}.{part}", 1 / factor.ravel())
    return constrain_weights(blueprint.axes, weights)


def _storable(vector: jax.Array | None, factor: jax.Array) -> jax.Array:
    """The nearest factor that divides the vector into values of its own dtype."""
    if vector is None:
        return factor
    exact = vector.astype(jnp.float32)
    divided = round_to_dtype(exact / factor, vector.dtype)
    return jnp.where(divided == 0, 1, exact / divided)


def _by_carrier(sublayer: Sublayer, rows: jax.Array) -> jax.Array:
    """[the carrier's units, the output layer's units that read each, channels a unit, ...]: heads may share values."""
    own, readers = sublayer.axes[sublayer.linears.index(str(sublayer.carrier))].units, sublayer.axes[-1].units
    return rows.reshape(own, readers // own, -1, *rows.shape[1:])
