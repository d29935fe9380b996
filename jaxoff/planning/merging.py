"""The specs of the two fits by which `merge` brings adapters onto a quantized base's grids."""

from dataclasses import asdict

from jaxoff.core.config import Config, Training, Tuning
from jaxoff.core.filemap import read_mapped
from jaxoff.data.samples import Samples, Workload
from jaxoff.fitting.problems.sublayers import SublayerSource
from jaxoff.fitting.spec import Spec, TuningSpec
from jaxoff.formats.cache_scales import cache_scales_in
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.parallel.moves import fetch_whole
from jaxoff.planning.method import method_of
from jaxoff.planning.resolve import resolve_tuning
from jaxoff.planning.workloads import DISTILLING_STEPS, distilling_rows
from jaxoff.quant.grids.base import INPUT_SCALE, Grid
from jaxoff.quant.grids.integer import IntGrid, PositiveIntGrid
from jaxoff.quant.qarray import QArray, describe_grid, is_quantized

_MOST_PASSES = 4


def solving_spec(base: Params, samples: Samples, seed: int) -> Spec:
    """The embedding and the head have no adapter, and stay as the base has them."""
    chain = base.chain
    leaves = checked_leaves(base)
    kernels = {x: leaves[kernel_of(x)] for x in grids_of(base) if x in chain.layers}
    grids = {layer: _grid_to_fit(kernel) for layer, kernel in kernels.items()}
    described = {layer: [describe_grid(grid), type(grid).__name__] for layer, grid in grids.items()}
    # The solve rescales channels, so the scales that were measured on the base no longer hold.
    has_cache_scales = bool(cache_scales_in(base.assets.tensors))
    has_input_scales = any(INPUT_SCALE in kernel.parts for kernel in kernels.values())
    return Spec(
        grids=grids,
        method=method_of("solve", Training(), len(samples), samples.length),
        source=SublayerSource,
        workload=Workload(len(samples), samples.length, samples),
        seed=seed,
        identity=(described, seed, samples.fingerprint),
        purpose=("merge",),
        fixed_tables={x: leaves[x] for x in chain.all_tables if is_quantized(leaves[x])},
        measures_peaks=has_cache_scales or has_input_scales,
        measures_cache=has_cache_scales,
    )


def distillation_spec(samples: Samples, rate: float, seed: int) -> TuningSpec:
    rows = distilling_rows(len(samples), samples.length)
    passes = min(max(round(DISTILLING_STEPS * rows / len(samples)), 1), _MOST_PASSES)
    workload = Workload(len(samples), samples.length, samples, passes=passes, rows=rows)
    cfg = Config(training=Training(batch_size=rows), tuning=Tuning(lr=rate), seed=seed)
    return resolve_tuning(cfg, workload, has_reference=True)


def _grid_to_fit(kernel: QArray) -> Grid:
    """A base without negative scales may be meant for a runtime that takes none."""
    grid = kernel.grid
    if isinstance(grid, IntGrid) and (fetch_whole(read_mapped(kernel.scales)) >= 0).all():
        return PositiveIntGrid(**asdict(grid))
    return grid
