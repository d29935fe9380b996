"""`quantize`: check everything, find the job's journal, fit what it lacks, and
assemble the result.
"""

import time
import warnings
from collections import Counter
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np

from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffWarning
from jaxoff.core.events import Listener, Note
from jaxoff.core.parallel import Parallel
from jaxoff.core.report import Report, bits_per_weight, library_versions
from jaxoff.data.inputs import is_traced
from jaxoff.data.samples import Workload
from jaxoff.fitting.chain import fit_blocks
from jaxoff.fitting.problems.tables import fit_tables
from jaxoff.jobs.activation_scales import with_activation_scales
from jaxoff.jobs.arguments import as_params, run_for
from jaxoff.jobs.fake_quant import quantize_traced
from jaxoff.jobs.own_training import describe_training
from jaxoff.jobs.prepare import Job, prepare
from jaxoff.jobs.quantize_custom import quantize_custom
from jaxoff.jobs.tune import tune_on
from jaxoff.jobs.weighing import weigh
from jaxoff.models.architecture import Architecture
from jaxoff.models.custom.reports import attach_report
from jaxoff.models.families.gpt2 import is_flax_gpt2, with_flipped_kernels
from jaxoff.models.names import flatten, kernel_of, refill
from jaxoff.models.params import Params
from jaxoff.planning.kernel_choice import is_custom_model
from jaxoff.quant.qarray import describe_grid, is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.identity import Widths, model_digest
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import to_device

Tree = TypeVar("Tree")


def quantize(
    params: Tree,
    cfg: Config | None = None,
    *,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Tree:
    """The same tree, with a `QArray` for each kernel of the blocks. `params` is never changed.

    `params` is `Params`; or a dict or `nnx.State` of the model that `cfg.model` names; or any
    pytree or NNX module, with its stages for `cfg.model` or with the method "rtn", which alone
    works under `jit` and `vmap`. Finished blocks go to a journal, so the same call after a crash
    goes on where it stopped. The keywords take the place of the fields of `cfg`.
    """
    started = time.perf_counter()
    check_kind("cfg", cfg, Config, optional=True)
    cfg = (cfg or Config()).override(offload=offload, parallel=parallel, on_event=on_event)
    # Inside `jit`, even a move of constants is traced.
    if any(map(is_traced, jax.tree.leaves((params, to_device(0))))):
        return quantize_traced(params, cfg)
    if is_custom_model(params, cfg):
        return quantize_custom(params, cfg)
    source = as_params(params, cfg)
    job = prepare(run_for(source, cfg), source, cfg)
    run = job.phases["blocks"]
    choices = job.choices
    workload = job.workload
    blocks = len(source.architecture.blocks)
    described = {layer: describe_grid(grid) for layer, grid in job.grids.items()}
    grids = [described, choices and [choices.sets, choices.budget]]
    training = describe_training(cfg.training, source.architecture.width)
    identity = [
        model_digest(source),
        grids,
        [job.method.name, training, cfg.seed, workload.identity],
    ]
    identity += ["positive scales"] * cfg.positive_scales
    widths = (
        None if choices is None else Widths(choices.sets, choices.labels, choices.cost.tolist())
    )
    if cfg.method != "rtn":
        _warn_if_scarce(source.architecture, workload)
    if workload.count:
        run.notify(Note(f"Calibration: {workload}"))

    with run.open_journal(
        source, identity, workload, blocks=blocks, disk_bytes=job.peaks["disk"], widths=widths
    ) as run:
        started -= sum(block.seconds for block in run.journal.blocks)
        outcome: Any = _fit_model(run, source, job, cfg, started)
        if workload.for_tuning:
            outcome = tune_on(run, outcome, cfg, source, workload.for_tuning)
    # Plain rounding is as quick to redo as to read back; the maps outlive their files.
    if run.samples is None:
        folders.remove(run.journal.folder)
    if isinstance(params, Params):
        return outcome
    leaves = (
        with_flipped_kernels(flatten(outcome))
        if is_flax_gpt2(flatten(params))
        else flatten(outcome)
    )
    attach_report(filter(is_quantized, leaves.values()), outcome.report)
    return refill(params, leaves)


def _fit_model(run: Run, source: Params, job: Job, cfg: Config, started: float) -> Params:
    architecture = source.architecture
    journal = run.journal
    grids = job.grids
    measured: dict[str, np.ndarray] = {}
    # The first release fitted tables without data, and the blocks that it has finished are fitted
    # to those.
    if "widths" in job.phases and (job.choices or not journal.blocks or journal.has("widths")):
        weighing = job.phases["widths"].replace(journal=journal, samples=run.samples)
        measured = journal.once(
            "widths", partial(weigh, weighing, source, grids, job.choices, job.method, job.workload)
        )
        grids = job.choices.at(measured["columns"]) if job.choices else grids
    in_blocks = Counter(grid for layer, grid in grids.items() if layer in architecture.layers)
    for grid, count in in_blocks.items():
        run.notify(Note(f"Layers: {count} at {grid}, by {job.method.name}"))
    tables = fit_tables(run, source, grids, measured)
    for grid in {table.grid for table in tables.values()}:
        run.notify(Note(f"Embedding and head: {grid}"))
    if (result := journal.result()) is None:
        fitting = run.replace(
            compute=run.compute.for_fitting(
                max(grid.bits for grid in in_blocks), architecture.width
            )
        )
        if len(journal.blocks) < len(architecture.blocks):
            fitting.record_compute(is_resumed=bool(journal.blocks))
        kl = fitting.walk(
            partial(fit_blocks, source=source, grids=grids, method=job.method, tables=tables)
        )
        journal.finish(result := {"held_out_kl": kl})

    params = source.with_leaves(
        journal.finished_leaves(run.offload.host_memory is not None) | tables
    )
    if cfg.measures_peaks:
        params = with_activation_scales(run, params, with_cache=bool(cfg.kv_cache_bits))
    packed = list(filter(is_quantized, flatten(params).values()))
    params.after_export = (partial(folders.remove, journal.folder),)
    params.report = Report(
        settings=cfg.settings(),
        versions=library_versions() | {"arithmetic": ", then ".join(journal.computed_with)},
        calibration=None if run.samples is None else run.samples.fingerprint,
        blocks=tuple(journal.blocks),
        bytes_before=source.nbytes,
        bytes_after=params.nbytes,
        bits_per_weight=bits_per_weight(packed),
        held_out_kl=result["held_out_kl"],
        memory=job.peaks,
        seconds=time.perf_counter() - started,
    )
    return params


def _warn_if_scarce(architecture: Architecture, workload: Workload) -> None:
    tokens = workload.tokens
    widest = max(architecture.shapes[kernel_of(layer)][0] for layer in architecture.layers)
    if tokens < 2 * widest:
        warnings.warn(
            f"There is too little calibration data: {tokens} tokens, for layers with up to "
            f"{widest} inputs. The result will be poorer than it could be. Give at least "
            f"{2 * widest} tokens.",
            JaxoffWarning,
            stacklevel=3,
        )
