"""The report's figures for each layer: how far its weights have moved, and its output."""

from collections.abc import Collection
from functools import partial

import jax

from jaxoff.fitting.loss import output_distance, relative_distance
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import bind_sharded, unpack_kernels
from jaxoff.tracing.taps import as_rows, run_tapped

# By kernel: its "error", and where there is data its "output_error".
Errors = dict[str, dict[str, float]]


def layer_errors(
    blueprint: Blueprint, packed: Leaves, exact: Leaves, names: Collection[str], flows: Store
) -> Errors:
    """On the first batch of `flows`.

    The `exact` kernels, which the packed ones stand for, may be on the host.
    """
    flow = next(iter(flows), None)
    errors = Errors()
    inputs = (
        {}
        if flow is None or not names
        else _layer_inputs(blueprint, unpack_kernels(blueprint, packed), flow)
    )
    for name in names:
        figures = _distances(packed[name], to_device(exact[name]), inputs.get(name))
        errors[name] = {key: float(value) for key, value in fetch_whole(figures).items()}
    return errors


@jax.jit
def _distances(packed: QArray, exact: jax.Array, inputs: jax.Array | None) -> dict[str, jax.Array]:
    figures = {"error": relative_distance(packed, exact)}
    return (
        figures
        if inputs is None
        else figures | {"output_error": output_distance(packed, exact, inputs)}
    )


@partial(jax.jit, static_argnums=0)
def _layer_inputs(blueprint: Blueprint, weights: Leaves, flow: Flow) -> dict[str, jax.Array]:
    """By kernel, [tokens, in], with zeros for padding."""
    if not blueprint.sublayers:
        return {
            name: as_rows(uses)
            for name, uses in run_tapped(blueprint, weights, flow)[1].inputs.items()
        }
    found = dict[str, jax.Array]()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        after = sublayer.finish(flow, inner := sublayer.inner(flow))
        for problems in sublayer.problems:
            posed = (
                problems.pose(flow, after, inner, flow["mask"])
                if problems.writes
                else problems.pose(flow, flow)
            )
            for layers, terms in zip(problems.layers, posed, strict=True):
                inputs = as_rows([terms.inputs * (terms.token_weights != 0)[..., None]])
                found |= {kernel_of(layer): inputs for layer in layers}
        flow = after
    return found
