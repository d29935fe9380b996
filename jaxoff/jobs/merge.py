"""Merging trained adapters into a quantized base, on the grids that it has.

An adapter's update is mostly far smaller than a step of the grid. Rounding the sum would drop it,
and solving for new codes costs as much again as the first quantization did. So there are two
starts, and held-out samples choose:

- the base's own codes, which suit a small update;
- codes that are solved for the merged weights, which suit a large update or a fine grid.

Its scales are then distilled from the adapted model.
"""

import math
from dataclasses import asdict, replace
from functools import partial

import numpy as np

from jaxoff.core.config import Config, Training, Tuning
from jaxoff.core.events import Note
from jaxoff.core.filemap import read_mapped
from jaxoff.data.samples import Samples, Workload
from jaxoff.data.steps import Steps
from jaxoff.fitting.chain import fit_blocks
from jaxoff.fitting.method import Method
from jaxoff.formats.cache_scales import cache_scales_in
from jaxoff.jobs.activation_scales import with_activation_scales
from jaxoff.jobs.tune import tune_on
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.models.tasks import IGNORED
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import INPUT_SCALE, Grid
from jaxoff.quant.grids.integer import IntGrid, PositiveIntGrid
from jaxoff.quant.qarray import QArray, describe_grid, is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import Evaluation, score

# At least so many of both, where the data has them.
_SOLVED_SAMPLES = 64
_SOLVED_TOKENS = 2**13
_DISTILLED_SAMPLES = 256
_DISTILLED_TOKENS = 2**15
# Of a distillation.
_STEPS = 128
_MOST_PASSES = 4
_TOKENS_PER_STEP = 1024
_RATE_FROM_BASE = 4e-3  # its scales must carry the whole update, and not only mend a rounding
# Shares of the base's distance from the adapted model: one that is not worth a distillation, and
# about what one leaves if it starts from the base's codes.
_NEGLIGIBLE = 0.01
_LEFT_BY_SCALES = 0.125
_STAND_INS = 16  # training samples that are scored where none is held out


def fit_back(run: Run, base: Params, adapted: Params, merged: Params, steps: Steps) -> Params:
    """`adapted` is `base` with the adapters beside its layers, and `merged` is their dense sum."""
    scored = steps.held_out or steps.training[:_STAND_INS]

    def measure_distance(name: str, params: Params) -> float:
        """The KL alone would miss much: falling short of an update by a share e costs e^2 of it,
        but e of its gain.
        """
        scores = _score(run, params, adapted, scored, steps.rows)
        assert scores.kl is not None and scores.reference_perplexity is not None
        run.notify(
            Note(f"Merging, {name}: loss {math.log(scores.perplexity):.4f}, KL {scores.kl:.4f}")
        )
        return scores.kl + abs(math.log(scores.perplexity / scores.reference_perplexity))

    # Layers that the base leaves dense take their update exactly.
    leaves = checked_leaves(base)
    sums = checked_leaves(merged)
    kept = base.with_leaves(
        {name: sums[name] for name, leaf in leaves.items() if not is_quantized(leaf)}
    )
    update = measure_distance("the base's codes", kept)
    solved = _solve(
        run, base, merged, _take_samples(steps.training, _SOLVED_SAMPLES, _SOLVED_TOKENS)
    )
    if (error := measure_distance("new codes", solved)) <= _NEGLIGIBLE * update:
        return solved
    start, rate = (
        (solved, Tuning.lr) if error <= _LEFT_BY_SCALES * update else (kept, _RATE_FROM_BASE)
    )
    distilled = _distill(
        run,
        start,
        adapted,
        _take_samples(steps.training, _DISTILLED_SAMPLES, _DISTILLED_TOKENS),
        rate,
    )
    name = "new codes and scales" if start is solved else "the base's codes with new scales"
    result = distilled if measure_distance(name, distilled) < error else solved
    result.after_export = (*distilled.after_export, *solved.after_export)
    return result


def _take_samples(training: Samples, count: int, tokens: int) -> Samples:
    """The first ones, which are in random order. Only predicted tokens count."""
    predicted = np.cumsum((training.columns["labels"] != IGNORED).sum(axis=1))
    return training[: max(count, int(np.searchsorted(predicted, tokens)))]


def _score(run: Run, params: Params, reference: Params, samples: Samples, rows: int) -> Evaluation:
    def walk(run: Run) -> Evaluation:
        flows = run.first_flows(params.architecture, samples.batches(rows))
        ours, theirs = (
            (run.head(each), run.chain(each).forward(flows)) for each in (params, reference)
        )
        return score(samples.batches(rows), ours, theirs)

    return run.place(
        run.footprint(params, rows, samples.length).forward(len(samples), stores=4)
    ).walk(walk)


def _solve(run: Run, base: Params, merged: Params, samples: Samples) -> Params:
    """The embedding and the head have no adapter, and stay as the base has them."""
    architecture = base.architecture
    leaves = checked_leaves(base)
    method = Method("solve", Training())
    grids = {
        layer: _grid_to_fit(leaves[kernel_of(layer)])
        for layer in grids_of(base)
        if layer in architecture.layers
    }
    tables = {name: leaves[name] for name in architecture.tables if is_quantized(leaves[name])}
    footprint = run.footprint(
        merged, method.batch_size(len(samples), samples.length), samples.length
    )
    footprint = replace(footprint, parallel=run.parallel.without_pipeline())
    run = run.place(footprint.quantization(grids, method, len(samples)))
    described = {layer: [describe_grid(grid), type(grid).__name__] for layer, grid in grids.items()}
    identity = ["merge", model_digest(merged), described, run.seed, samples.fingerprint]
    workload = Workload(len(samples), samples.length, samples)
    with run.open_journal(merged, identity, workload, blocks=len(architecture.blocks)) as run:
        if run.journal.result() is None:
            kl = run.walk(
                partial(fit_blocks, source=merged, grids=grids, method=method, tables=tables)
            )
            run.journal.finish({"held_out_kl": kl})
        solved = base.with_leaves(run.journal.finished_leaves(run.offload.host_memory is not None))
        # The solve rescales channels, so the scales that were measured on the base's activations no
        # longer hold.
        has_cache = bool(cache_scales_in(base.assets.tensors))
        if has_cache or any(INPUT_SCALE in leaves[kernel_of(layer)].parts for layer in grids):
            solved = with_activation_scales(run, solved, has_cache)
    solved.after_export = (partial(folders.remove, run.journal.folder),)
    return solved


def _grid_to_fit(kernel: QArray) -> Grid:
    """A base without negative scales may be meant for a runtime that takes none."""
    grid = kernel.grid
    if isinstance(grid, IntGrid) and (fetch_whole(read_mapped(kernel.scales)) >= 0).all():
        return PositiveIntGrid(**asdict(grid))
    return grid


def _distill(run: Run, params: Params, teacher: Params, samples: Samples, rate: float) -> Params:
    rows = max(min(_TOKENS_PER_STEP // samples.length, len(samples) // _STEPS), 1)
    passes = min(max(round(_STEPS * rows / len(samples)), 1), _MOST_PASSES)
    cfg = Config(training=Training(batch_size=rows), tuning=Tuning(lr=rate), seed=run.seed)
    return tune_on(
        run,
        params,
        cfg,
        teacher,
        Workload(len(samples), samples.length, samples, passes=passes, rows=rows),
    )
