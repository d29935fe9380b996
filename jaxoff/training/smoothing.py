"""Move outlier channels from the activations into the weights (SmoothQuant, Xiao et al., 2023).

A layer's input channel is divided by a factor where it is made, in a norm or in the carrier's columns, and the
layer's row is multiplied by it. The factors are powers of two, so the block computes exactly what it did, in
any dtype.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.models.block import Sublayer
from jaxoff.models.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.names import Leaves
from jaxoff.offload.activations import Store, fold
from jaxoff.offload.walk import bound, ready
from jaxoff.quant.grid import Scheme

_STRENGTH = 0.5  # of the difficulty, the share that the weights take
_MOST_DOUBLINGS = 5  # so that float16 weights neither overflow nor vanish
Peaks = list[
    tuple[jax.Array, jax.Array]
]  # for each sublayer, by channel: of its input layers' inputs, and its output's


def smoothed(blueprint: Blueprint, weights: Leaves, schemes: Mapping[str, Scheme], flows: Store) -> Leaves:
    if any(name.endswith(":a") for name in weights):  # an adapter is made for the channels as they are
        return weights
    peaks = fold(partial(_peaks, blueprint, ready(weights)), None, flows)
    return _rescaled(blueprint, tuple(schemes), weights, peaks)


@partial(jax.jit, static_argnums=0)
def _peaks(blueprint: Blueprint, weights: Leaves, so_far: Peaks | None, flow: Flow) -> Peaks:
    def peak(inputs: jax.Array) -> jax.Array:
        # Each token has a grid of its own, so a channel counts by its size beside the token's others.
        share = jnp.abs(inputs) / (jnp.sqrt(jnp.mean(inputs**2, axis=-1, keepdims=True)) + 1e-30)
        return jnp.where(flow["mask"][..., None], share, 0).max(axis=(0, 1))

    block, peaks = bound(blueprint, weights), Peaks()
    for sublayer in block.sublayers():
        peaks.append((peak(block.normed(sublayer, flow)), peak(block.mixed(sublayer, flow))))
        flow = block.through(sublayer, flow)
    return peaks if so_far is None else jax.tree.map(jnp.maximum, so_far, peaks)


@partial(jax.jit, static_argnums=(0, 1))
def _rescaled(blueprint: Blueprint, quantized: tuple[str, ...], weights: Leaves, peaks: Peaks) -> Leaves:
    weights = dict(weights)

    def multiply(name: str, factor: jax.Array) -> None:
        if name in weights:
            weights[name] = weights[name] * factor.astype(weights[name].dtype)

    for sublayer, (normed, mixed) in zip(blueprint.sublayers, peaks, strict=True):
        kernels = [f"{layer}.kernel" for layer in sublayer.inputs]
        if not set(kernels) <= set(quantized):  # a skipped layer stays as it is
            continue
        factor = _factor(normed, jnp.abs(jnp.hstack([weights[name] for name in kernels])).max(axis=1))
        for name in kernels:
            multiply(name, factor[:, None])
        for part in ("scale", "bias"):
            multiply(f"{sublayer.norm}.{part}", 1 / factor)
        if sublayer.carrier and (output := f"{sublayer.output}.kernel") in quantized:
            rows = jnp.abs(weights[output]).max(axis=1)
            shared = _factor(*(_by_carrier_channel(sublayer, each).max(axis=1) for each in (mixed, rows)))
            multiply(
                output, jnp.broadcast_to(shared[:, None], _by_carrier_channel(sublayer, rows).shape).reshape(-1, 1)
            )
            for part in ("kernel", "bias"):
                multiply(f"{sublayer.carrier}.{part}", 1 / shared.ravel())
    return weights


def _by_carrier_channel(sublayer: Sublayer, channels: jax.Array) -> jax.Array:
    """[the carrier's units, the output layer's units that read each, channels a unit]: heads may share values."""
    own, readers = sublayer.axes[sublayer.linears.index(str(sublayer.carrier))].units, sublayer.axes[-1].units
    return channels.reshape(own, readers // own, -1)


def _factor(activations: jax.Array, weights: jax.Array) -> jax.Array:
    logs = _STRENGTH * jnp.log2(activations + 1e-30) - (1 - _STRENGTH) * jnp.log2(weights.astype(jnp.float32) + 1e-30)
    doublings = jnp.clip(jnp.round(logs - jnp.median(logs)), -_MOST_DOUBLINGS, _MOST_DOUBLINGS).astype(jnp.int32)
    return (1 << (doublings + _MOST_DOUBLINGS)) / 2**_MOST_DOUBLINGS
