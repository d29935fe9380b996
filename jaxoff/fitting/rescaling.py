"""Rescale a layer's input channels at no cost to inference, wherever a sublayer offers a `Folding`.

The block computes what it did, and its weights or its activations round better.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.models.names import Leaves, is_kernel_name
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Folding, Sublayer
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.table import constrain_weights
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.rounding import round_to_dtype
from jaxoff.quant.solver import damping
from jaxoff.runtime.store import Store, first_tokens, fold
from jaxoff.runtime.walk import bind_sharded, unpack_kernels

_BALANCING_TOKENS = 2048  # enough for a size of each channel
_BALANCE = 1 / 8  # the power of a channel's size by which it is balanced
_MOST_FACTOR = 3
# Smoothing moves this share of an outlier into the weights. That is more than half, since only the
# weights' error can be made up for.
_MIGRATION = 0.7
_MOST_SMOOTHING = 32
# Aligning tries so many factors over one octave, after which a float's points repeat.
_ALIGNMENTS = 65
_MOST_ALIGNING = 2**0.5
_GROWTH_CREDIT = 1.5  # it would be 2, but a row that grows can coarsen its groups' scales

Sizes = list[jax.Array]  # for each folding, by channel: its peak if smoothing, or else its energy


class Rescaled(NamedTuple):
    weights: Leaves
    row_factors: Leaves  # by kernel: what its rows were multiplied by, and its inputs divided by


def rescale_block(
    blueprint: Blueprint, weights: Leaves, grids: Mapping[str, Grid], flows: Store
) -> Leaves:
    """`flows` are the block's inputs at full precision."""
    if blueprint.adapted:
        return weights  # an adapter is made for the channels as they are
    is_smoothing = smooths(grids)
    some = flows if is_smoothing else first_tokens(flows, _BALANCING_TOKENS)
    add = partial(_add_channel_sizes, blueprint, is_smoothing, unpack_kernels(blueprint, weights))
    sizes = fold(add, None, some)
    del add
    return rescale_sharded(blueprint, is_smoothing, tuple(grids.items()), weights, sizes).weights


def smooths(grids: Mapping[str, Grid]) -> bool:
    """Only integer activations need it: floats keep their precision beside an outlier."""
    return any(grid.activation_bits and grid.kind == IntGrid.kind for grid in grids.values())


@partial(jax.jit, static_argnums=(0, 1))
def _add_channel_sizes(
    blueprint: Blueprint, smooths: bool, weights: Leaves, so_far: Sizes | None, flow: Flow
) -> Sizes:
    sizes = Sizes()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        inner = sublayer.inner(flow)
        for channels in sublayer.folded_channels(flow, inner):
            squares = jnp.where(flow["mask"][..., None], channels**2, 0)
            if smooths:
                sizes.append(jnp.sqrt(squares.max(axis=(0, 1))))
            else:
                sizes.append(squares.sum(axis=(0, 1)))
        flow = sublayer.finish(flow, inner)
    if so_far is None:
        return sizes
    return jax.tree.map(jnp.maximum if smooths else jnp.add, so_far, sizes)


@partial(jax.jit, static_argnums=(0, 1, 2))
def rescale_sharded(
    blueprint: Blueprint,
    smooths: bool,
    grids: tuple[tuple[str, Grid], ...],
    weights: Leaves,
    sizes: Sizes,
) -> Rescaled:
    weights, row_factors = rescale(blueprint.sublayers, smooths, dict(grids), weights, sizes)
    return Rescaled(constrain_weights(blueprint.axes, weights), row_factors)


def rescale(
    sublayers: Sequence[Sublayer],
    smooths: bool,
    grids: Mapping[str, Grid],
    weights: Leaves,
    sizes: Sizes,
) -> Rescaled:
    """The kernels that change come back in float32."""
    foldings = [each for sublayer in sublayers for each in sublayer.foldings()]
    block = Rescaled(weights, {})
    for folding, size in zip(foldings, sizes, strict=True):
        if _is_quantized(folding, grids) and (smooths or folding.balances):
            readers = [block.weights[name] for name in folding.readers]
            kernel = jnp.hstack(readers).astype(jnp.float32)
            choose = _smoothing_factor if smooths else _balancing_factor
            factor = choose(_by_unit(folding, size), _by_unit(folding, kernel))
            block = _fold(folding, factor, block)
    # A later folding rescales columns, which would undo the alignment of their rows.
    for folding in reversed(foldings):
        if not _is_quantized(folding, grids):
            continue
        if all(grids[name].has_coarse_scales for name in folding.readers):
            block = _fold(folding, _aligning_factor(folding, grids, block.weights), block)
    return block


def _is_quantized(folding: Folding, grids: Mapping[str, Grid]) -> bool:
    """A skipped layer stays as it is."""
    return all(
        name in grids for name in (*folding.makers, *folding.readers) if is_kernel_name(name)
    )


def _by_unit(folding: Folding, rows: jax.Array) -> jax.Array:
    """[a reader's rows, ...] -> [units, the runs of rows that read each, channels a unit, ...]."""
    return rows.reshape(folding.units, folding.sharing, -1, *rows.shape[1:])


def _fold(folding: Folding, factor: jax.Array, block: Rescaled) -> Rescaled:
    """`factor` is [units, channels a unit]."""
    weights = dict(block.weights)
    row_factors = dict(block.row_factors)

    def multiply(name: str, factor: jax.Array, offset: float = 0) -> None:
        if name in weights:
            product = (weights[name].astype(jnp.float32) + offset) * factor - offset
            weights[name] = product if is_kernel_name(name) else product.astype(weights[name].dtype)

    vector, *other_makers = folding.makers
    storable = _storable_factor(weights.get(vector), factor.ravel(), folding.offset)
    factor = storable.reshape(factor.shape)
    by_row = jnp.repeat(factor, folding.sharing, axis=0).ravel()
    for name in folding.readers:
        multiply(name, by_row[:, None])
        row_factors[name] = by_row * row_factors.get(name, 1)
    multiply(vector, 1 / factor.ravel(), folding.offset)
    for name in other_makers:
        multiply(name, 1 / factor.ravel())
    return Rescaled(weights, row_factors)


def _balancing_factor(energy: jax.Array, kernel: jax.Array) -> jax.Array:
    """The rows of a group share a step.

    This makes it finer for a row with large inputs or small weights.
    """
    shares = (kernel**2 / ((kernel**2).mean(axis=(0, 1, 2)) + 1e-30)).mean(axis=(1, 3)) + 1e-30
    energy = (energy.ravel() + damping(energy.ravel(), 1)).reshape(energy.shape).mean(axis=1)
    return _around_one(energy**_BALANCE / shares**_BALANCE, _MOST_FACTOR)


def _aligning_factor(folding: Folding, grids: Mapping[str, Grid], weights: Leaves) -> jax.Array:
    """Each channel's, under which its rows fall nearest to the grid's points.

    Other grids fit a group's scale to its largest weight. A power of two misses that by up to a
    fifth, and the few weights that make the first token's huge activations cannot bear it.
    """
    moves = jnp.geomspace(1 / _MOST_ALIGNING, _MOST_ALIGNING, _ALIGNMENTS)

    def errors(name: str) -> jax.Array:
        """[moves, units, channels a unit], over the layer's own size."""
        grid = grids[name]
        kernel = weights[name].astype(jnp.float32)
        groups = grid.cover(kernel)

        def error(move: jax.Array) -> jax.Array:
            misses = grid.fake_quant(Latent.of(kernel * move, groups)) - kernel * move
            return _by_unit(folding, (misses**2).sum(axis=1)).sum(axis=1) / move**_GROWTH_CREDIT

        return jax.lax.map(error, moves) / ((kernel**2).sum() + 1e-30)

    return moves[jnp.argmin(sum(map(errors, folding.readers), jnp.float32(0)), axis=0)]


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
