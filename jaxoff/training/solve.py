"""Solve a block's layers in their order of use, each on inputs that carry the error of all before it.

A layer's target is the full-precision stream's output of that layer. A layer that writes to the residual
stream aims at the full-precision residual after it, and so also repairs the drift of the quantized one.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.models.layers import Flow
from jaxoff.models.stage import Blueprint, adapted_weight
from jaxoff.names import Leaves
from jaxoff.offload.activations import HostStore, Store, fold
from jaxoff.offload.walk import bound, ready
from jaxoff.parallel.moves import fetched
from jaxoff.parallel.table import as_batch, dealt
from jaxoff.quant.grid import Latent, Scheme
from jaxoff.quant.qarray import pack_latent
from jaxoff.quant.solver import exact_matmul, factorize, remaining_share, solve_layer
from jaxoff.training.loss import token_weights

Terms = tuple[jax.Array, jax.Array, jax.Array]  # a batch's X, what X is crossed with, and each token's weight


class Moments(NamedTuple):
    """Token-weighted sums over the quantized stream's inputs X."""

    gram: jax.Array  # X^T X
    cross: jax.Array  # X^T (what the layer should have read - X), or X^T (what it should write)


def trace_sublayers(blueprint: Blueprint, weights: Leaves, flows: Store) -> list[Store]:
    """`flows` before each sublayer, and after the last."""
    trace, weights = [flows], ready(weights)
    for index in range(len(blueprint.sublayers)):
        trace.append(trace[-1].map(partial(_through, blueprint, index, weights)))
    return trace


def solve_block(
    blueprint: Blueprint, weights: Leaves, schemes: Mapping[str, Scheme], inputs: Store, trace: Sequence[Store]
) -> dict[str, Latent]:
    """The kernels that `schemes` names. `trace` is the full-precision stream's, from `trace_sublayers`."""
    importance = HostStore(inputs.site).fill(
        map(token_weights, trace[-1])
    )  # one number a token, like the tokens themselves
    solved: dict[str, Latent] = {}
    current, site = dict(weights), inputs.site

    def solve(layers: Sequence[str], measure: Callable[..., Terms], index: int, reference: Store) -> None:
        names = [f"{layer}.kernel" for layer in layers if f"{layer}.kernel" in schemes]
        if not names:
            return
        moments = _measured(measure, blueprint, index, current, layers[0], inputs, reference, importance)
        writes = measure is _output_moments
        residuals = {name: _residual(moments, adapted_weight(weights, name), writes) for name in names}
        gram = moments.gram
        del moments  # the factorization is the peak of a wide layer's memory
        curvature = factorize(gram)
        for name in names:
            solve_columns = site.by_columns(solve_layer, weights[name].shape[1])
            latent = solve_columns((weights[name], residuals.pop(name)), curvature, schemes[name])
            solved[name] = site.weight(blueprint.axes[name], latent)
            current[name] = site.weight(blueprint.axes[name], pack_latent(solved[name], schemes[name]))

    for index, sublayer in enumerate(blueprint.sublayers):
        if index:
            inputs = inputs.map(partial(_through, blueprint, index - 1, ready(current)))
        solve(sublayer.inputs, _input_moments, index, trace[index])
        solve(sublayer.memory_inputs, _memory_moments, index, trace[index])
        solve([sublayer.output], _output_moments, index, trace[index + 1])
    return solved


def remaining_shares(blueprint: Blueprint, weights: Leaves, trace: Sequence[Store]) -> dict[str, float]:
    """For each layer, the share of plain rounding's error that the solve is expected to leave."""
    importance, shares = HostStore(trace[0].site).fill(map(token_weights, trace[-1])), dict[str, float]()
    for index, sublayer in enumerate(blueprint.sublayers):
        kinds = (sublayer.inputs, sublayer.memory_inputs, (sublayer.output,))
        for layers, measure in zip(kinds, (_input_moments, _memory_moments, _output_moments), strict=True):
            if layers:
                stores = (trace[index], trace[index], importance)
                gram = _measured(measure, blueprint, index, weights, layers[0], *stores).gram
                shares |= dict.fromkeys(layers, float(fetched(remaining_share(factorize(gram)))))
    return shares


def _measured(
    measure: Callable[..., Terms], blueprint: Blueprint, index: int, weights: Leaves, layer: str, *stores: Store
) -> Moments:
    rows, columns = weights[f"{layer}.kernel"].shape
    site, shapes = stores[0].site, ((rows, rows), (rows, columns if measure is _output_moments else rows))
    start = Moments(*map(site.partial_sums, shapes))
    return _added_up(fold(partial(_accumulate, measure, blueprint, index, ready(weights)), start, *stores))


@partial(jax.jit, donate_argnums=0)
def _added_up(parts: Moments) -> Moments:
    return jax.tree.map(lambda part: part.sum(axis=0), parts)


def _input_moments(block: Any, index: int, flow: Flow, before: Flow, importance: jax.Array) -> Terms:
    sublayer = block.sublayers()[index]
    # After a norm all tokens are of one size, so they count alike. Every query reads the first one's key.
    x = block.normed(sublayer, flow)
    return x, block.normed(sublayer, before) - x, flow["mask"]


def _memory_moments(block: Any, index: int, flow: Flow, before: Flow, importance: jax.Array) -> Terms:
    # These are the encoder's tokens, under its mask. They are normed already.
    return flow["memory"], before["memory"] - flow["memory"], flow["memory_mask"]


def _output_moments(block: Any, index: int, flow: Flow, after: Flow, importance: jax.Array) -> Terms:
    sublayer = block.sublayers()[index]
    bias = block.part(sublayer.output).bias
    wanted = after["hidden"] - flow["hidden"] - (0 if bias is None else bias[...])
    return block.mixed(sublayer, flow), wanted, importance


def _moments(parts: int, x: jax.Array, y: jax.Array, importance: jax.Array) -> Moments:
    """[parts, ...]: each data-parallel device sums over its own tokens, so that they meet only once, at the end."""
    x, y, importance = (dealt(array, parts) for array in (x, y, importance[..., None]))
    weighted = (x * importance).mT
    return Moments(exact_matmul(weighted, x), exact_matmul(weighted, y))


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def _accumulate(
    measure: Callable[..., Terms], blueprint: Blueprint, index: int, weights: Leaves, total: Moments, *batch: Any
) -> Moments:
    return jax.tree.map(jnp.add, total, _moments(len(total.gram), *measure(bound(blueprint, weights), index, *batch)))


@partial(jax.jit, static_argnums=2)
def _residual(moments: Moments, weight: jax.Array, writes: bool) -> jax.Array:
    """C - H W. For an input layer Y = X_reference W, so one small matrix serves q, k and v alike."""
    weight = weight.astype(jnp.float32)
    return moments.cross - exact_matmul(moments.gram, weight) if writes else exact_matmul(moments.cross, weight)


@partial(jax.jit, static_argnums=(0, 1))
def _through(blueprint: Blueprint, index: int, weights: Leaves, flow: Flow) -> Flow:
    block = bound(blueprint, weights)
    return as_batch(block.through(block.sublayers()[index], flow))
