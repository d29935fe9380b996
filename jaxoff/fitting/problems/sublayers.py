"""Feeds the solve: one pass over the stored streams for each batch of layer problems that a
sublayer poses.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.loss import token_weights
from jaxoff.fitting.problems.moments import (
    PROBING_TOKENS,
    Moments,
    add_moments,
    finish_moments,
    keeps_inner,
    probe_gradients,
    residual_of,
)
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import Submesh
from jaxoff.parallel.table import constrain_batch, split_tokens
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.matmul import transposed_product
from jaxoff.quant.qarray import pack_latent
from jaxoff.quant.solver import input_hessian, output_hessian, remaining_share, solve_layer
from jaxoff.runtime.store import Store, first_tokens, fold
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.runtime.walk import bind_sharded, unpack_kernels


class Trace(NamedTuple):
    """The full-precision stream through one block."""

    flows: list[Store]  # before each sublayer, and after the last
    # How much each token's error counts: one number a token, so it never goes to disk.
    importance: Store


def trace_sublayers(blueprint: Blueprint, weights: Leaves, flows: Store) -> Trace:
    weights = unpack_kernels(blueprint, weights)
    stores = [flows]
    batches = iter(flows)

    def through(index: int, flow: Flow) -> Flow:
        # In two steps, which the solve compiles anyway.
        return _finish(
            blueprint,
            index,
            weights,
            flow,
            _inner(blueprint, index, blueprint.compute.dtype, weights, flow),
        )

    for index in range(len(blueprint.sublayers)):
        stores.append(flows.empty_like())
        batches = stores[-1].keeping(map(partial(through, index), batches))
    return Trace(stores, Store(flows.submesh).fill(map(token_weights, batches)))


def solve_block(
    blueprint: Blueprint,
    weights: Leaves,
    grids: Mapping[str, Grid],
    *,
    inputs: Store,
    trace: Trace,
    scarcity: jax.Array,
    sensitivity: jax.Array | None,
    steps: int,
    is_last: bool,
) -> tuple[dict[str, Latent], Leaves, Store | None]:
    """The latents of the kernels that `grids` names, on the host; the weights with those packed;
    and their outputs.

    If no training follows, it `is_last`, and gives the outputs. Otherwise it gives the latents.

    Those kernels may wait on the host. `inputs` is the quantized stream, and `trace` the
    full-precision one.
    """
    submesh = inputs.submesh
    dtype = blueprint.compute.dtype
    latents = dict[str, Latent]()
    packed = dict(weights)
    current = unpack_kernels(blueprint, to_device(weights))
    # An output layer would round its inputs to the matmul's dtype anyway, unless it rounds them
    # itself.
    inner_dtype = jnp.float32 if any(grid.activation_bits for grid in grids.values()) else dtype

    def solve(
        layers: Sequence[str], all_moments: list[Moments], writes: bool, directions: Leaves
    ) -> None:
        moments = all_moments.pop(0)
        names = [kernel_of(layer) for layer in layers if kernel_of(layer) in grids]
        own = weights | to_device({name: weights[name] for name in names})
        residuals = {
            name: residual_of(moments, blueprint.adapted_kernel(own, name), writes)
            for name in names
        }
        gram = moments.gram
        del moments  # the inversion is the peak of a wide layer's memory
        reading = input_hessian(gram, scarcity).astype(dtype)
        for name in names:
            writing = output_hessian(directions[name]).astype(dtype) if name in directions else None
            weight, residual = submesh.by_columns(
                (own[name].astype(jnp.float32), residuals.pop(name))
            )
            latent = solve_layer(weight, residual, reading, writing, scarcity, steps, grids[name])
            del weight, residual
            latent = submesh.weight(blueprint.axes[name], latent)
            packed[name] = submesh.weight(blueprint.axes[name], pack_latent(latent, grids[name]))
            latents.update({} if is_last else {name: to_host(latent)})
            del latent
            current.update(unpack_kernels(blueprint, {name: packed[name]}))

    # The same; a sublayer's are made and stored by the first pass that reads them.
    flows: Iterable[Flow] = inputs
    for index, sublayer in enumerate(blueprint.sublayers):
        before, after = trace.flows[index : index + 2]
        directions = _probe(blueprint, index, current, before)
        inner = inputs.empty_like()
        make_inner = partial(_inner, blueprint, index, inner_dtype, current)
        for number, problems in enumerate(sublayer.problems):
            kernels = [kernel_of(name) for names in problems.layers for name in names]
            if grids.keys().isdisjoint(kernels):
                continue
            batches: Iterable[tuple[Any, ...]] = zip(flows, before, strict=True)
            if problems.writes:
                kept = inner if keeps_inner(blueprint.compute) else None
                batches = _writing_batches(flows, after, trace.importance, make_inner, kept)
                if sensitivity is not None:
                    directions = dict.fromkeys(
                        kernels, _output_directions(blueprint, index, current, sensitivity)
                    )
            all_moments = _measure(blueprint, (index, number), current, submesh, batches)
            flows = inputs
            del batches
            for layers in problems.layers:
                solve(layers, all_moments, problems.writes, directions)
        pairs = zip(flows, inner, strict=True) if len(inner) else _with_inner(flows, make_inner)
        inputs = inputs.empty_like()
        flows = inputs.keeping(starmap(partial(_finish, blueprint, index, current), pairs))
        del pairs
    if is_last:
        deque(flows, maxlen=0)
    return latents, packed, inputs if is_last else None


def _with_inner(
    flows: Iterable[Flow], make_inner: Callable[[Flow], Any]
) -> Iterator[tuple[Flow, Any]]:
    return ((flow, make_inner(flow)) for flow in flows)


def _writing_batches(
    flows: Iterable[Flow],
    after: Store,
    importance: Store,
    make_inner: Callable[[Flow], Any],
    kept: Store | None,
) -> Iterator[tuple[Any, ...]]:
    for (flow, inner), target, weights in zip(
        _with_inner(flows, make_inner), after, importance, strict=True
    ):
        if kept is not None:
            kept.append(inner)
        yield flow, target, inner, weights


def remaining_shares(
    blueprint: Blueprint, weights: Leaves, trace: Trace, scarcity: float
) -> Iterator[tuple[str, float]]:
    """For each layer, the share of plain rounding's error that the solve is expected to leave."""
    submesh = trace.importance.submesh
    weights = unpack_kernels(blueprint, weights)
    for index, (sublayer, flows) in enumerate(zip(blueprint.sublayers, trace.flows, strict=False)):
        make_inner = partial(_inner, blueprint, index, blueprint.compute.dtype, weights)
        for number, problems in enumerate(sublayer.problems):
            writing = _writing_batches(flows, flows, trace.importance, make_inner, None)
            batches = writing if problems.writes else ((flow, flow) for flow in flows)
            all_moments = _measure(blueprint, (index, number), weights, submesh, batches)
            for layers, moments in zip(problems.layers, all_moments, strict=True):
                share = float(
                    fetch_whole(remaining_share(moments.gram, submesh.whole(np.float32(scarcity))))
                )
                yield from ((layer, share) for layer in layers)


def _measure(
    blueprint: Blueprint,
    at: tuple[int, int],
    weights: Leaves,
    submesh: Submesh,
    batches: Iterable[tuple[Any, ...]],
) -> list[Moments]:
    """`at` counts the sublayer, and its batch of problems.

    `batches` are the arguments of their `pose`.
    """
    problems = blueprint.sublayers[at[0]].problems[at[1]]
    shapes = (blueprint.shapes[kernel_of(layers[0])] for layers in problems.layers)
    start = [
        Moments(
            submesh.partial_sums((rows, rows)),
            submesh.partial_sums((rows, columns if problems.writes else rows)),
        )
        for rows, columns in shapes
    ]
    return list(
        map(finish_moments, fold(partial(_accumulate, blueprint, at, weights), start, batches))
    )


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _accumulate(
    blueprint: Blueprint, at: tuple[int, int], weights: Leaves, totals: list[Moments], batch: Any
) -> Any:
    posed = bind_sharded(blueprint, weights).sublayers()[at[0]].problems[at[1]].pose(*batch)
    posed = jax.tree.map(partial(split_tokens, parts=len(totals[0].gram)), posed)
    return [
        add_moments(total, terms, blueprint.compute)
        for total, terms in zip(totals, posed, strict=True)
    ]


def _probe(blueprint: Blueprint, index: int, weights: Leaves, flows: Store) -> Leaves:
    """By kernel, the matrix of the directions of its output that matter to the sublayer."""
    shapes = {
        kernel_of(name): blueprint.shapes[kernel_of(name)]
        for name in blueprint.sublayers[index].probed
    }
    if not shapes:
        return {}
    start = {
        name: flows.submesh.partial_sums((columns, columns))
        for name, (_, columns) in shapes.items()
    }
    some = first_tokens(flows, PROBING_TOKENS * next(iter(shapes.values()))[0])
    total, _ = fold(
        partial(_add_probes, blueprint, index, weights),
        (start, flows.submesh.whole(np.int32(0))),
        some,
    )
    return _sum_parts(total)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def _add_probes(blueprint: Blueprint, index: int, weights: Leaves, state: Any, flow: Flow) -> Any:
    total, seen = state
    for layer, gradient in probe_gradients(
        bind_sharded(blueprint, weights).sublayers()[index], flow, seen
    ).items():
        gradient = split_tokens(gradient, len(total[kernel_of(layer)]))
        total[kernel_of(layer)] += transposed_product(gradient, gradient, blueprint.compute)
    return total, seen + jnp.int32(len(flow["mask"]))


@partial(jax.jit, donate_argnums=0)
def _sum_parts(tree: Any) -> Any:
    return jax.tree.map(lambda parts: parts.sum(axis=0), tree)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _inner(blueprint: Blueprint, index: int, dtype: Any, weights: Leaves, flow: Flow) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype), bind_sharded(blueprint, weights).sublayers()[index].inner(flow)
    )


@partial(jax.jit, static_argnums=(0, 1))
def _finish(blueprint: Blueprint, index: int, weights: Leaves, flow: Flow, inner: Any) -> Flow:
    return constrain_batch(bind_sharded(blueprint, weights).sublayers()[index].finish(flow, inner))


@partial(jax.jit, static_argnums=(0, 1))
def _output_directions(
    blueprint: Blueprint, index: int, weights: Leaves, sensitivity: jax.Array
) -> jax.Array:
    return blueprint.bind(weights).sublayers()[index].output_directions(sensitivity)
