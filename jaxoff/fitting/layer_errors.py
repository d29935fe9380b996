"""The report's figures for each layer: how far its weights have moved, and its output."""

import math
from collections.abc import Collection

import jax

from jaxoff.fitting.loss import output_distance, relative_distance
from jaxoff.fitting.problems.staged import StageSource
from jaxoff.models.names import Leaves
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import unpack_kernels

_MOST_TOKENS = 256  # on which an output's error is measured

# By kernel: its "error", and where there is data its "output_error".
Errors = dict[str, dict[str, float]]


def layer_errors(
    source: type[StageSource],
    blueprint: Blueprint,
    names: Collection[str],
    packed: Leaves,
    exact: Leaves,
    flows: Store,
) -> Errors:
    """Of those kernels, on the first batch of `flows`. The `exact` ones may be on the host."""
    inputs = Leaves()
    if names and len(flows):
        inputs = source.layer_inputs(
            blueprint, unpack_kernels(blueprint, packed), next(iter(flows))
        )
    errors = Errors()
    for name in names:
        figures = fetch_whole(_distances(packed[name], to_device(exact[name]), inputs.get(name)))
        errors[name] = {key: float(value) for key, value in figures.items()}
    return errors


@jax.jit
def _distances(packed: QArray, exact: jax.Array, inputs: jax.Array | None) -> dict[str, jax.Array]:
    figures = {"error": relative_distance(packed, exact)}
    if inputs is not None:
        figures["output_error"] = output_distance(
            packed, exact, inputs[:: math.ceil(len(inputs) / _MOST_TOKENS)]
        )
    return figures
