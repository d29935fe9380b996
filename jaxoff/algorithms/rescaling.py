"""Rescale a layer's input channels at no cost to inference, wherever a sublayer offers a `Folding`.

The block computes what it did, and its weights or its activations round better.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Sublayer
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mxfp4 import MXFP4
from jaxoff.quant.rounding import round_to_dtype
from jaxoff.quant.solver import damping

BALANCING_TOKENS = 2048  # enough for a size of each channel
_BALANCE, _MOST_FACTOR = 1 / 8, 3
_MIGRATION, _MOST_SMOOTHING = 0.7, 32  # more than half, since only the weights' error can be made up for
_DOMINANCE = 100  # of a channel's energy over the median, from which on it is aligned
_ALIGNMENTS, _MOST_ALIGNING = 65, 1.23  # no number is further than that from 1 or 1.5 times a power of two
Sizes = list[jax.Array]  # for each folding, by channel: its peak if smoothing, or else its energy


def smooths(grids: Mapping[str, Grid]) -> bool:
    """Only integer activations need it: floats keep their precision beside an outlier."""
    return any(grid.activation_bits and grid.kind == IntGrid.kind for grid in grids.values())


def add_channel_sizes(sublayers: Sequence[Sublayer], smooths: bool, so_far: Sizes | None, flow: Flow) -> Sizes:
    sizes = Sizes()
    for sublayer in sublayers:
        inner = sublayer.inner(flow)
        for channels in sublayer.folded_channels(flow, inner):
            squares = jnp.where(flow["mask"][..., None], channels**2, 0)
            sizes.append(jnp.sqrt(squares.max(axis=(0, 1))) if smooths else squares.sum(axis=(0, 1)))
        flow = sublayer.finish(flow, inner)
    return sizes if so_far is None else jax.tree.map(jnp.maximum if smooths else jnp.add, so_far, sizes)


def rescale(
    sublayers: Sequence[Sublayer], smooths: bool, grids: Mapping[str, Grid], weights: Leaves, sizes: Sizes
) -> Leaves:
    """The kernels that change come back in float32."""
    weights = dict(weights)

    def multiply(name: str, factor: jax.Array, offset: float = 0) -> None:
        if name in weights:
            product = (weights[name].astype(jnp.float32) + offset) * factor - offset
            weights[name] = product if name.endswith(".kernel") else product.astype(weights[name].dtype)

    for folding, size in zip((each for sublayer in sublayers for each in sublayer.foldings()), sizes, strict=True):
        kernels = {name for name in (*folding.makers, *folding.readers) if name.endswith(".kernel")}
        if not kernels <= set(grids) or not (smooths or folding.balances):  # a skipped layer stays as it is
            continue
        kernel = jnp.hstack([weights[name] for name in folding.readers]).astype(jnp.float32)
        # [units, the runs of rows that read each, channels a unit, ...]
        size, kernel = (x.reshape(folding.units, folding.sharing, -1, *x.shape[1:]) for x in (size, kernel))
        factor = (_smoothing_factor if smooths else _balancing_factor)(size, kernel)
        if not smooths and all(grids[name].kind == MXFP4.kind for name in folding.readers):
            factor = _aligned_factor(factor, size, kernel)
        factor = _storable_factor(weights.get(folding.makers[0]), factor.ravel(), folding.offset).reshape(factor.shape)
        for name in folding.readers:
            multiply(name, jnp.broadcast_to(factor[:, None], size.shape).reshape(-1, 1))
        for name in folding.makers:
            multiply(name, 1 / factor.ravel(), folding.offset if name == folding.makers[0] else 0)
    return weights


def _balancing_factor(energy: jax.Array, kernel: jax.Array) -> jax.Array:
    """The rows of a group share a step. This makes it finer for a row with large inputs or small weights."""
    shares = (kernel**2 / ((kernel**2).mean(axis=(0, 1, 2)) + 1e-30)).mean(axis=(1, 3)) + 1e-30
    energy = (energy.ravel() + damping(energy.ravel(), 1)).reshape(energy.shape).mean(axis=1)
    return _around_one(energy**_BALANCE / shares**_BALANCE, _MOST_FACTOR)


def _aligned_factor(factor: jax.Array, energy: jax.Array, kernel: jax.Array) -> jax.Array:
    """A dominant channel's factor moves a little, so that its largest weights have one bit of mantissa.

    Other grids fit a group's scale to such a weight. A power of two would miss it by up to a fifth, and the few weights
    that make the first token's huge activations cannot bear that.
    """

    def error(move: jax.Array) -> jax.Array:
        rows = kernel * (factor * move)[:, None, :, None]
        return ((rows - jax.lax.reduce_precision(rows, 8, 1)) ** 2).sum(axis=(1, 3)) / move**2

    moves, energy = jnp.geomspace(1 / _MOST_ALIGNING, _MOST_ALIGNING, _ALIGNMENTS), energy.mean(axis=1)
    best = moves[jax.lax.map(error, moves).argmin(axis=0)]
    return factor * jnp.where(energy > _DOMINANCE * jnp.median(energy), best, 1)


def _smoothing_factor(peaks: jax.Array, kernel: jax.Array) -> jax.Array:
    """Outliers move into the weights, as in SmoothQuant (Xiao et al., 2023)."""
    weight_peaks = jnp.abs(kernel).max(axis=(1, 3))
    factor = (peaks.max(axis=1) + 1e-15) ** _MIGRATION / (weight_peaks + 1e-15) ** (1 - _MIGRATION)
    return _around_one(factor, _MOST_SMOOTHING)


def _around_one(factor: jax.Array, most: float) -> jax.Array:
    return jnp.clip(factor / jnp.median(factor), 1 / most, most)


def _storable_factor(vector: jax.Array | None, factor: jax.Array, offset: float) -> jax.Array:
    """The nearest factor that divides the vector into values of its own dtype."""
    if vector is None:
        return factor
    exact = vector.astype(jnp.float32) + offset
    divided = round_to_dtype(exact / factor - offset, vector.dtype) + offset
    return jnp.where(divided == 0, 1, exact / divided)
