"""The static scales of a finished model: NVFP4's for each layer's inputs, and FP8's for the KV
cache.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.fitting.peaks import measure_peaks
from jaxoff.formats.base import Grids
from jaxoff.formats.cache_scales import TENSORS, cached_blocks
from jaxoff.formats.registry import COMPRESSED_TENSORS, choose_format
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves, flatten, layer_of
from jaxoff.models.params import Params, model_dtype
from jaxoff.quant.grids.base import INPUT_SCALE
from jaxoff.quant.grids.nvfp4 import layer_scale_for
from jaxoff.quant.small_floats import E4M3_MAX
from jaxoff.runtime.run import Run


def check_cache_scales(architecture: Architecture, grids: Grids, cfg: Config) -> None:
    if not cfg.kv_cache_bits:
        return
    if not cached_blocks(architecture):
        raise JaxoffError(
            f"No runtime takes scales for a {architecture.class_name}'s cache. Leave out "
            "kv_cache_bits."
        )
    if (chosen := choose_format(cfg.format, architecture, grids)) is not COMPRESSED_TENSORS:
        raise JaxoffError(
            "kv_cache_bits needs the format 'compressed-tensors', and the format is "
            f"{chosen.name!r}."
        )


def with_activation_scales(run: Run, params: Params, with_cache: bool) -> Params:
    walk = partial(measure_peaks, params=params, with_cache=with_cache)
    name = "cache-peaks" if with_cache else "peaks"
    peaks = run.journal.once(name, lambda: run.walk(walk))
    architecture = params.architecture
    leaves = flatten(params)
    if broken := [name for name, peak in peaks.items() if not np.isfinite(peak).all()]:
        raise JaxoffError(
            f"The activations of {broken[0]} are not finite, so the model itself is broken."
        )
    changed = Leaves()
    for stage in architecture.blocks:
        for full, own in stage.leaves.items():
            if INPUT_SCALE in getattr(leaves[full], "parts", ()):
                scale = layer_scale_for(peaks[f"{stage.prefix}.{layer_of(own)}"])
                scales = np.full(
                    leaves[full].parts[INPUT_SCALE].shape, np.asarray(scale), np.float32
                )
                changed[full] = leaves[full].with_parts({INPUT_SCALE: scales})
    params = params.with_leaves(changed)
    dtype = model_dtype(architecture, leaves)
    cache = {
        architecture.name_in_checkpoint(f"{block}.{name}"): np.maximum(
            peaks[f"{block}.{kind}"] / E4M3_MAX, 2.0**-14
        )
        for block in (cached_blocks(architecture) if with_cache else ())
        for kind, name in TENSORS.items()
    }
    tensors = dict(params.assets.tensors) | {
        name: scale.astype(dtype) for name, scale in cache.items()
    }
    params.assets = replace(params.assets, tensors=tensors)
    return params
