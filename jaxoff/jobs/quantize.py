"""`quantize`: check everything, find the job's journal, fit what it lacks, and assemble the result."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import jaxoff
from jaxoff.core.config import Config, Offload, checked_config, fitting_batch_size
from jaxoff.core.events import Listener, Note, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.report import Report
from jaxoff.core.sizes import bytes_of
from jaxoff.data.samples import Samples
from jaxoff.formats.loading import as_params
from jaxoff.jobs.calibration import Workload, samples_of, warn_if_scarce
from jaxoff.jobs.plan import prepare
from jaxoff.jobs.quantize_custom import is_custom_model, quantize_custom
from jaxoff.jobs.tune import tune_on
from jaxoff.jobs.widths import choose_widths
from jaxoff.models.families.gpt2 import is_flax_gpt2, with_flipped_kernels
from jaxoff.models.names import Leaves, flatten, nest, refill
from jaxoff.models.params import Params, assemble, checked_leaves
from jaxoff.quant.qarray import describe_grid, is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.block_walk import fit_blocks
from jaxoff.runtime.identity import job_folder, model_digest
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.precision import fitting_precision
from jaxoff.runtime.token_tables import quantized_tables
from jaxoff.runtime.workspace import Workspace, check_disk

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

    `params` is `Params`; or a dict or `nnx.State` of the model that `cfg.model` names; or, for the method
    "rtn", any pytree. Finished blocks go to a journal, so the same call after a crash goes on where it stopped.
    The keywords take the place of the fields of `cfg`.
    """
    started = time.perf_counter()
    cfg = Config() if cfg is None else cfg
    cfg = checked_config(cfg).override(offload=offload, parallel=parallel, on_event=on_event)
    if is_custom_model(params, cfg):
        return quantize_custom(params, cfg)
    source = as_params(params, cfg)
    architecture, notify, job = source.architecture, cfg.on_event or ignore, prepare(source, cfg)
    cfg, grids, choices, workload = replace(cfg, parallel=job.parallel), job.grids, job.choices, job.workload
    workspaces = {phase: Workspace(needs, cfg.offload, notify) for phase, needs in job.phases.items()}
    wanted = [{layer: describe_grid(grid) for layer, grid in grids.items()}, choices and [choices.sets, choices.budget]]
    recipe = [cfg.method, asdict(cfg.training), cfg.seed, workload.identity]
    folder = job_folder(workspaces["blocks"].root, [model_digest(source), wanted, recipe])
    check_disk(folder, job.peaks["disk"])
    if cfg.method != "rtn":
        warn_if_scarce(architecture, workload.given.tokens if workload.given else workload.count * workload.length)

    with (
        folders.hold_job_folder(folder),
        closing(Journal(folder, source.assets.name, len(architecture.blocks))) as journal,
    ):
        _announce(workload, workspaces["blocks"], journal, notify)
        started -= sum(block.seconds for block in journal.blocks)
        samples = samples_of(source, workload, cfg, journal)
        if choices is not None and samples is not None:
            weigh = partial(choose_widths, source, choices, samples, cfg, workspaces["widths"].placement, notify)
            chosen = journal.once("widths", lambda: {"columns": workspaces["widths"].run(weigh, folder)})
            grids = choices.at(chosen["columns"])
        in_blocks = {layer: grid for layer, grid in grids.items() if layer in architecture.layers}
        for grid, count in Counter(in_blocks.values()).items():
            notify(Note(f"Layers: {count} at {grid}, by {cfg.method}"))
        for grid in {grid for layer, grid in grids.items() if layer not in in_blocks}:
            notify(Note(f"Embedding and head: {grid}"))
        tables = quantized_tables(source, grids)
        if (result := journal.result()) is None:
            training = replace(cfg.training, batch_size=fitting_batch_size(cfg, workload.count, workload.length))
            fitting = replace(cfg, training=training)
            walk = partial(
                fit_blocks, source, grids, fitting, samples, journal, workspaces["blocks"].placement, notify, tables
            )
            with fitting_precision(in_blocks.values(), architecture.width):
                journal.finish(result := {"held_out_kl": workspaces["blocks"].run(walk, folder)})
        outcome: Any = _assembled(
            source, cfg, samples, journal, tables, started, held_out_kl=result["held_out_kl"], memory=job.peaks
        )
        if cfg.e2e_epochs:
            outcome = tune_on(outcome, cfg, source, workload.for_tuning or replace(workload, given=samples))
    if samples is None:
        folders.remove(folder)  # plain rounding is as quick to redo as to read back; the maps outlive their files
    if isinstance(params, Params):
        return outcome
    return refill(params, with_flipped_kernels(flatten(outcome)) if is_flax_gpt2(flatten(params)) else flatten(outcome))


def _assembled(
    source: Params,
    cfg: Config,
    samples: Samples | None,
    journal: Journal,
    tables: Leaves,
    started: float,
    **figures: Any,
) -> Params:
    leaves = checked_leaves(source) | journal.finished_leaves() | tables
    packed = [leaf for leaf in leaves.values() if is_quantized(leaf)]
    report = Report(
        settings=cfg.settings(),
        versions={"jaxoff": jaxoff.__version__} | {name: version(name) for name in ("jax", "flax", "optax", "numpy")},
        calibration=None if samples is None else samples.fingerprint,
        blocks=tuple(journal.blocks),
        bytes_before=source.nbytes,
        bytes_after=sum(map(bytes_of, leaves.values())),
        bits_per_weight=8 * sum(leaf.nbytes for leaf in packed) / sum(leaf.size for leaf in packed),
        seconds=time.perf_counter() - started,
        **figures,
    )
    params = assemble(nest(leaves), source.architecture, source.assets, report)
    params.after_export = (partial(folders.remove, journal.folder),)
    return params


def _announce(workload: Workload, workspace: Workspace, journal: Journal, notify: Listener) -> None:
    if workload.count:
        notify(Note(f"Calibration: {workload.count} samples of up to {workload.length} tokens"))
    notify(Note(f"Placement: {workspace.placement}"))
    if journal.blocks:
        notify(Note(f"Resuming: {len(journal.blocks)} blocks are finished already, in {journal.folder}"))
