"""The static scales of a finished model: NVFP4's for each layer's inputs, FP8's for the KV cache.

They follow from the largest activations that one walk over the samples finds.
"""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Progress, Task
from jaxoff.data.samples import Samples
from jaxoff.fitting.problems.family import read_inputs
from jaxoff.formats.cache_scales import TENSORS, cached_blocks
from jaxoff.models.names import Leaves, flatten, layer_of
from jaxoff.models.params import Params, model_dtype
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.stage import FIRST_EXPERT, Blueprint
from jaxoff.parallel.experts import across_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import INPUT_SCALE
from jaxoff.quant.grids.nvfp4 import layer_scale_for
from jaxoff.quant.qarray import is_quantized
from jaxoff.quant.small_floats import E4M3_MAX
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import fold
from jaxoff.runtime.walk import bind_sharded

_LEAST_CACHE_SCALE = 2.0**-14  # float16's least normal number

# By a block's prefix and then a layer's name within it, which all its experts share; or "keys" and
# "values" in place of a layer.
Peaks = dict[str, np.ndarray]


def measure_peaks(params: Params, samples: Samples, with_cache: bool, walk: Walk) -> Peaks:
    flows = walk.first_flows(params.chain, samples.batches(1))
    chain = walk.chain(params)
    peaks = Peaks()
    for index, visit in enumerate(chain):
        walk.notify(Progress(Task.PEAKS, index, len(chain.stages)))
        if visit.blueprint.bank or visit.blueprint.layers:
            found = fold(
                partial(_add_peaks, visit.blueprint, with_cache, visit.weights), None, flows
            )
            for own_name, peak in fetch_whole(found).items():
                name = f"{visit.stage.prefix}.{own_name}"
                peaks[name] = np.maximum(peaks.get(name, 0), peak.reshape(1))
        flows = flows.map(visit)
    walk.notify(Progress(Task.PEAKS, len(chain.stages), len(chain.stages)))
    return peaks


def with_activation_scales(params: Params, peaks: Peaks, with_cache: bool) -> Params:
    for name, peak in peaks.items():
        if not np.isfinite(peak).all():
            raise JaxoffError(
                f"The activations of {name} are not finite, so the model itself is broken."
            )
    architecture = params.architecture
    leaves = flatten(params)
    changed = Leaves()
    for stage in architecture.chain.blocks:
        for name, own_name in stage.leaves.items():
            kernel = leaves[name]
            if is_quantized(kernel) and INPUT_SCALE in kernel.parts:
                scale = np.asarray(layer_scale_for(peaks[f"{stage.prefix}.{layer_of(own_name)}"]))
                scales = np.full(kernel.parts[INPUT_SCALE].shape, scale, np.float32)
                changed[name] = kernel.with_parts({INPUT_SCALE: scales})
    params = params.with_leaves(changed)
    if not with_cache:
        return params
    tensors = dict(params.assets.tensors)
    dtype = model_dtype(architecture, leaves)
    for block in cached_blocks(architecture):
        for kind, name in TENSORS.items():
            scale = np.maximum(peaks[f"{block}.{kind}"] / E4M3_MAX, _LEAST_CACHE_SCALE)
            tensors[architecture.names.in_checkpoint(f"{block}.{name}")] = scale.astype(dtype)
    params.assets = replace(params.assets, tensors=tensors)
    return params


@partial(jax.jit, static_argnums=(0, 1))
def _add_peaks(
    blueprint: Blueprint, with_cache: bool, weights: Leaves, so_far: Leaves | None, flow: Flow
) -> Leaves:
    if blueprint.bank:
        peaks = _expert_peaks(blueprint, weights, flow)
    else:
        peaks = _layer_peaks(blueprint, with_cache, weights, flow)
    if so_far is None:
        return peaks
    return jax.tree.map(jnp.maximum, so_far, peaks)


def _layer_peaks(blueprint: Blueprint, with_cache: bool, weights: Leaves, flow: Flow) -> Leaves:
    peaks = Leaves()
    cache = Cache()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        inner = sublayer.inner(flow)
        if with_cache:
            sublayer.inner(flow | {"offset": jnp.int32(0)}, cache)
        for layer, terms in read_inputs(sublayer, flow, inner):
            peaks[layer] = _peak(terms.inputs, terms.token_weights > 0)
        flow = sublayer.finish(flow, inner)
    for name in cache.keys() & TENSORS.keys():
        peaks[name] = jnp.abs(cache[name]).max().astype(jnp.float32)
    return peaks


def _expert_peaks(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
    spec = blueprint.experts
    assert spec is not None
    *readers, writer = spec.layers
    stacked = {name: weights[name] for name in blueprint.stacked}
    inner_peaks = partial(spec.inner_peaks, blueprint.compute)
    inner = across_experts(inner_peaks, stacked, weights[FIRST_EXPERT], flow)
    return dict.fromkeys(readers, _peak(flow["normed"], flow["mask"])) | {writer: inner.max()}


def _peak(inputs: jax.Array, is_real: jax.Array) -> jax.Array:
    return jnp.where(is_real[..., None], jnp.abs(inputs), 0).max().astype(jnp.float32)
