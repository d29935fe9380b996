"""The walk that finds the largest activations of the finished model, for the scales that a server
is given.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.events import Progress
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.stage import FIRST_EXPERT, Blueprint
from jaxoff.parallel.experts import across_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.run import Run
from jaxoff.runtime.store import fold
from jaxoff.runtime.walk import bind_sharded


def measure_peaks(run: Run, *, params: Params, with_cache: bool) -> dict[str, np.ndarray]:
    """Of the layers' inputs, by a block's prefix and the layer's name within it, which all its
    experts share.

    `with_cache` adds each block's "keys" and "values".
    """
    assert run.samples is not None
    flows = run.first_flows(params.architecture, run.samples.batches(1))
    chain = run.chain(params)
    peaks: dict[str, np.ndarray] = {}
    for index, visit in enumerate(chain):
        run.notify(Progress("Measuring activations", index, len(chain.stages)))
        if visit.blueprint.bank or visit.blueprint.layers:
            found = fold(
                partial(_add_peaks, visit.blueprint, with_cache, visit.weights), None, flows
            )
            for name, peak in (
                (f"{visit.stage.prefix}.{name}", peak) for name, peak in fetch_whole(found).items()
            ):
                peaks[name] = np.maximum(peaks.get(name, 0), peak.reshape(1))
        flows = flows.map(visit)
    run.notify(Progress("Measuring activations", len(chain.stages), len(chain.stages)))
    return peaks


@partial(jax.jit, static_argnums=(0, 1))
def _add_peaks(
    blueprint: Blueprint, with_cache: bool, weights: Leaves, so_far: Any, flow: Flow
) -> Leaves:
    peaks = (
        _expert_peaks(blueprint, weights, flow)
        if blueprint.bank
        else _peaks(blueprint, with_cache, weights, flow)
    )
    return peaks if so_far is None else jax.tree.map(jnp.maximum, so_far, peaks)


def _peaks(blueprint: Blueprint, with_cache: bool, weights: Leaves, flow: Flow) -> Leaves:
    peaks = Leaves()
    cache = Cache()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        inner = sublayer.inner(flow)
        if with_cache:
            sublayer.inner(flow | {"offset": jnp.int32(0)}, cache)
        for problems in sublayer.problems:
            posed = (
                problems.pose(flow, flow, inner, flow["mask"])
                if problems.writes
                else problems.pose(flow, flow)
            )
            for layers, terms in zip(problems.layers, posed, strict=True):
                peaks |= dict.fromkeys(layers, _peak(terms.inputs, terms.token_weights > 0))
        flow = sublayer.finish(flow, inner)
    return peaks | {
        name: jnp.abs(cache[name]).max().astype(jnp.float32)
        for name in cache.keys() & {"keys", "values"}
    }


def _expert_peaks(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
    spec = blueprint.experts
    assert spec is not None
    stacked = {name: weights[name] for name in blueprint.stacked}
    inner = across_experts(
        partial(spec.inner_peaks, blueprint.compute), stacked, weights[FIRST_EXPERT], flow
    )
    return dict.fromkeys(spec.layers[:-1], _peak(flow["normed"], flow["mask"])) | {
        spec.layers[-1]: inner.max()
    }


def _peak(inputs: jax.Array, is_real: jax.Array) -> jax.Array:
    return jnp.where(is_real[..., None], jnp.abs(inputs), 0).max().astype(jnp.float32)
