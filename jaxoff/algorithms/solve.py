"""Solve a block's layers in their order of use, each on inputs that carry the error of all before it.

A layer's target is the full-precision stream's output of that layer. A layer that writes to the residual
stream aims at the full-precision residual after it, and so also repairs the drift of the quantized one.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.algorithms.loss import token_weights
from jaxoff.algorithms.moments import Measure, Moments, measured, of_inputs, of_memory, of_output, sensitivities
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow, matmul_dtype
from jaxoff.models.stage import Blueprint, adapted_weight
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.table import constrain_batch
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import pack_latent
from jaxoff.quant.solver import exact_matmul, input_hessian, output_hessian, remaining_share, solve_layer
from jaxoff.runtime.store import HostStore, Store, first_tokens
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import bind_sharded, unpack_kernels

ANNEALING_STEPS = {"solve": 10, "block_ap": 24}  # by method
_SENSITIVITY_TOKENS = 10  # for each channel of the block


class Surroundings(NamedTuple):
    """What the solve knows of the world around a block. Both are on the device."""

    scarcity: jax.Array  # of the tokens; see `quant.solver`
    sensitivity: jax.Array | None = None  # [width, width]: how much each direction of the residual stream matters


class Solved(NamedTuple):
    latents: dict[str, Latent]
    weights: Leaves  # with the kernels packed
    outputs: Store | None  # of those weights, if they were asked for


def trace_sublayers(blueprint: Blueprint, weights: Leaves, flows: Store) -> list[Store]:
    """`flows` before each sublayer, and after the last."""
    trace, weights = [flows], unpack_kernels(weights)
    for index in range(len(blueprint.sublayers)):
        trace.append(trace[-1].map(partial(_through, blueprint, index, weights)))
    return trace


def solve_block(
    blueprint: Blueprint,
    weights: Leaves,
    grids: Mapping[str, Grid],
    inputs: Store,
    trace: Sequence[Store],
    around: Surroundings,
    steps: int,
    with_outputs: bool,
) -> Solved:
    """The kernels that `grids` names. They may wait on the host. `trace` is from `trace_sublayers`."""
    submesh, latents, packed, current = (
        inputs.submesh,
        dict[str, Latent](),
        dict(weights),
        unpack_kernels(to_device(weights)),
    )
    importance = HostStore(submesh).fill(
        map(token_weights, trace[-1])
    )  # one number a token, like the tokens themselves

    def solve(layers: Sequence[str], known: Mapping[str, jax.Array | None], measure: Measure, *stores: Store) -> None:
        if not (names := [f"{layer}.kernel" for layer in layers if f"{layer}.kernel" in grids]):
            return
        moments = measured(measure, blueprint, index, current, submesh, *stores)
        own = weights | to_device({name: weights[name] for name in names})
        residuals = {name: _residual(moments, adapted_weight(own, name), measure is of_output) for name in names}
        gram = moments.gram
        del moments  # the inversion is the peak of a wide layer's memory
        reading = input_hessian(gram, around.scarcity).astype(matmul_dtype())
        for name in names:
            writing = None if known.get(name) is None else output_hessian(known[name]).astype(matmul_dtype())
            weight, residual = submesh.by_columns((own[name].astype(jnp.float32), residuals.pop(name)))
            latent = solve_layer(weight, residual, reading, writing, around.scarcity, steps, grids[name])
            latents[name] = submesh.weight(blueprint.axes[name], latent)
            del weight, residual, latent
            packed[name] = submesh.weight(blueprint.axes[name], pack_latent(latents[name], grids[name]))
            current.update(unpack_kernels({name: packed[name]}))

    for index, sublayer in enumerate(blueprint.sublayers):
        known: Leaves = {f"{sublayer.output}.kernel": around.sensitivity}
        if sublayer.attends:  # an MLP's matrices would be nearly diagonal, and large
            some = first_tokens(trace[index], _SENSITIVITY_TOKENS * blueprint.shapes[f"{sublayer.output}.kernel"][1])
            known |= sensitivities(blueprint, index, current, submesh, some)
        solve(sublayer.inputs, known, of_inputs, inputs, trace[index])
        solve(sublayer.memory_inputs, known, of_memory, inputs, trace[index])
        mixed = inputs.map(partial(_mixed, blueprint, index, _dtype_of_mixed(grids), current))
        solve([sublayer.output], known, of_output, inputs, trace[index + 1], mixed, importance)
        if with_outputs or index + 1 < len(blueprint.sublayers):
            inputs = inputs.empty_like().fill(map(partial(_written, blueprint, index, current), inputs, mixed))
        del mixed
    return Solved(latents, packed, inputs if with_outputs else None)


def remaining_shares(
    blueprint: Blueprint, weights: Leaves, trace: Sequence[Store], scarcity: float
) -> dict[str, float]:
    """For each layer, the share of plain rounding's error that the solve is expected to leave."""
    submesh, weights, shares = trace[0].submesh, unpack_kernels(weights), dict[str, float]()
    importance = HostStore(submesh).fill(map(token_weights, trace[-1]))
    for index, (sublayer, flows) in enumerate(zip(blueprint.sublayers, trace, strict=False)):
        mixed = map(partial(_mixed, blueprint, index, matmul_dtype(), weights), flows)
        for layers, measure, more in (
            (sublayer.inputs, of_inputs, ()),
            (sublayer.memory_inputs, of_memory, ()),
            ((sublayer.output,), of_output, (mixed, importance)),
        ):
            if layers:
                gram = measured(measure, blueprint, index, weights, submesh, flows, flows, *more).gram
                share = remaining_share(gram, submesh.whole(np.float32(scarcity)))
                shares |= dict.fromkeys(layers, float(fetch_whole(share)))
    return shares


def _dtype_of_mixed(grids: Mapping[str, Grid]) -> type:
    """What the output layer would round it to anyway."""
    return jnp.float32 if any(grid.activation_bits for grid in grids.values()) else matmul_dtype()


@partial(jax.jit, static_argnums=2)
def _residual(moments: Moments, weight: jax.Array, writes: bool) -> jax.Array:
    """C - H W. For an input layer Y = X_reference W, so one small matrix serves q, k and v alike."""
    weight = weight.astype(jnp.float32)
    return moments.cross - exact_matmul(moments.gram, weight) if writes else exact_matmul(moments.cross, weight)


@partial(jax.jit, static_argnums=(0, 1))
def _through(blueprint: Blueprint, index: int, weights: Leaves, flow: Flow) -> Flow:
    block = bind_sharded(blueprint, weights)
    return constrain_batch(block.through(block.sublayers()[index], flow))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _mixed(blueprint: Blueprint, index: int, dtype: type, weights: Leaves, flow: Flow) -> jax.Array:
    block = bind_sharded(blueprint, weights)
    return block.mixed(block.sublayers()[index], flow).astype(dtype)


@partial(jax.jit, static_argnums=(0, 1))
def _written(blueprint: Blueprint, index: int, weights: Leaves, flow: Flow, mixed: jax.Array) -> Flow:
    block = bind_sharded(blueprint, weights)
    return constrain_batch(block.written(block.sublayers()[index], flow, mixed))
