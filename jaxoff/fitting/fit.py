"""The one function that fits a model to its grids, for `quantize`, own stages and `merge`."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np

from jaxoff.core.events import Note
from jaxoff.core.report import Report, bits_per_weight, library_versions
from jaxoff.data.samples import Split
from jaxoff.fitting.chain import ChainFit
from jaxoff.fitting.harms import COLUMNS, weigh
from jaxoff.fitting.own_text import Writer, all_samples
from jaxoff.fitting.peaks import measure_peaks, with_activation_scales
from jaxoff.fitting.phases import Phases
from jaxoff.fitting.spec import Spec
from jaxoff.fitting.tables import fit_tables
from jaxoff.fitting.training.tuning import tune_scales
from jaxoff.formats.json_files import json_digest
from jaxoff.formats.upgrades import has_unweighed_blocks
from jaxoff.models.names import Leaves, flatten
from jaxoff.models.params import Params
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import describe_grid, is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.budget import trim_heap
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.resuming import open_journal, record_compute
from jaxoff.runtime.run import Run
from jaxoff.runtime.shared import Shared, open_shared

_WEIGHED = "widths"  # the name of the backward walk's entry in the journal


def fit(params: Params, spec: Spec, phases: Phases, started: float) -> Params:
    """Do what the job's journal lacks, and return the quantized model with its report.

    The journal stays until the result's `after_export` is called. `started` is when the job began,
    by `time.perf_counter`.
    """
    run = phases.blocks
    digest = model_digest(params, spec.shown_names)
    identity = [*spec.purpose, digest, *spec.identity]
    blocks = len(params.chain.blocks)
    disk_bytes = phases.peaks["disk"]
    is_calibrated = spec.workload.count > 0
    with open_journal(
        run, identity, params.assets.name, blocks, disk_bytes, is_calibrated
    ) as journal:
        started -= sum(block.seconds for block in journal.blocks)
        writer = Writer(params, digest)
        drawn = all_samples(writer, spec.workload, spec.seed, phases.writing, journal)
        samples = None if drawn is None else Split.of(drawn, spec.method.validation, spec.seed)

        with _sharing(params, digest, spec, run, samples) as shared:
            measured = _weigh(params, spec, phases, samples, journal, shared)
            if spec.choices is not None:
                spec = replace(spec, grids=spec.choices.at(measured[COLUMNS]))
            tables = _fit_tables(params, spec, run, measured, journal, shared)
            held_out_kl = _fit_blocks(params, spec, run, samples, tables, journal, shared)
        trim_heap()
        has_host_budget = run.machine.offload.host_memory is not None
        fitted = params.with_leaves(journal.finished_leaves(has_host_budget) | tables)
        if spec.measures_peaks:
            fitted = _with_static_scales(fitted, spec, run, samples, journal)

        fitted.after_export = (partial(folders.remove, journal.folder),)
        fitted.report = Report(
            settings=spec.settings,
            spec=spec.describe(),
            versions=library_versions() | {"arithmetic": ", then ".join(journal.computed_with)},
            calibration=None if drawn is None else drawn.fingerprint,
            blocks=tuple(journal.blocks),
            bytes_before=params.nbytes,
            bytes_after=fitted.nbytes,
            bits_per_weight=bits_per_weight(list(filter(is_quantized, flatten(fitted).values()))),
            held_out_kl=held_out_kl,
            memory=phases.peaks,
            seconds=time.perf_counter() - started,
        )
        if spec.tuning is not None:
            # This journal is still held, so that it cannot expire before the tuning has ended.
            assert phases.place_tuning is not None
            seen = samples.training if samples else None
            fitted = tune_scales(fitted, params, spec.tuning, phases.place_tuning(fitted), seen)
    if samples is None:
        # Plain rounding is as quick to do again as to read back. The maps outlive their files.
        folders.remove(journal.folder)
    return fitted


@contextmanager
def _sharing(
    params: Params, digest: str, spec: Spec, run: Run, samples: Split | None
) -> Iterator[Shared]:
    """What this job has in common with the other sizes of its ladder, if it is part of one."""
    if samples is None or not spec.workload.is_shared:
        yield Shared()
        return
    with open_shared(run, [digest, spec.seed], params.assets.name) as journal:
        yield Shared(journal).at(samples.training.fingerprint)


def _weigh(
    params: Params,
    spec: Spec,
    phases: Phases,
    samples: Split | None,
    journal: Journal,
    shared: Shared,
) -> dict[str, np.ndarray]:
    """What the backward walk finds, if the job has one."""
    if spec.weighing is None:
        return {}
    if spec.choices is None and has_unweighed_blocks(len(journal.blocks), journal.has(_WEIGHED)):
        return {}
    assert phases.weighing is not None
    assert samples is not None
    work = partial(weigh, params, spec.weighing, samples, shared)
    return phases.weighing.walk_once(work, journal, _WEIGHED)


def _fit_tables(
    params: Params,
    spec: Spec,
    run: Run,
    moments: Mapping[str, np.ndarray],
    journal: Journal,
    shared: Shared,
) -> Leaves:
    tables = fit_tables(params, spec.grids, moments, run.compute, journal, shared, run.notify)
    for grid in {table.grid for table in tables.values()}:
        run.notify(Note(f"Embedding and head: {grid}"))
    return spec.fixed_tables | tables


def _fit_blocks(
    params: Params,
    spec: Spec,
    run: Run,
    samples: Split | None,
    tables: Leaves,
    journal: Journal,
    shared: Shared,
) -> float | None:
    """Add the blocks to the journal. Returns their KL on held-out tokens."""
    layers = params.chain.layers
    counts = Counter[Grid](grid for layer, grid in spec.grids.items() if layer in layers)
    for grid, count in counts.items():
        run.notify(Note(f"Layers: {count} at {grid}, by {spec.method.name}"))
    if (result := journal.result()) is not None:
        return result["held_out_kl"]
    compute = spec.compute_for_blocks(run.compute)
    run = replace(run, machine=replace(run.machine, compute=compute))
    if len(journal.blocks) < len(params.chain.blocks):
        record_compute(run, journal, is_resumed=bool(journal.blocks))
    # A block is rescaled by which of its layers are quantized, and by grids with coarse scales.
    rescaling = {
        layer: describe_grid(grid) if grid.has_coarse_scales else None
        for layer, grid in spec.grids.items()
        if layer in layers
    }
    shared = shared.at(spec.method.rows, json_digest(rescaling))
    work = ChainFit(params, spec.grids, tables, spec.method, spec.source, samples, journal, shared)
    held_out_kl = run.walk(work, journal)
    journal.finish({"held_out_kl": held_out_kl})
    return held_out_kl


def _with_static_scales(
    fitted: Params, spec: Spec, run: Run, samples: Split | None, journal: Journal
) -> Params:
    assert samples is not None
    work = partial(measure_peaks, fitted, samples.whole, spec.measures_cache)
    peaks = run.walk_once(work, journal, "cache-peaks" if spec.measures_cache else "peaks")
    return with_activation_scales(fitted, peaks, spec.measures_cache)
