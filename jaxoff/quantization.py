"""`quantize`: check everything, find the job's journal, fit what it lacks, and assemble the result."""

import time
from collections import Counter
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import jax
import numpy as np

import jaxoff
from jaxoff.block_walk import fit_blocks
from jaxoff.calibration import Workload, samples_of, warn_if_scarce
from jaxoff.config import Config, Offload
from jaxoff.data.samples import Samples
from jaxoff.events import Listener, Note, ignore
from jaxoff.formats.loading import as_params
from jaxoff.jobs import job_folder, model_digest
from jaxoff.names import Leaves, flatten, nest, refill
from jaxoff.offload import folders
from jaxoff.offload.footprint import SMALL_RESULT
from jaxoff.offload.journal import Journal
from jaxoff.offload.workspace import Workspace, check_disk
from jaxoff.parallel.mesh import Parallel
from jaxoff.params import Params, assemble, checked_leaves
from jaxoff.planning import prepare
from jaxoff.quant.qarray import is_quantized
from jaxoff.report import Report
from jaxoff.sizes import bytes_of
from jaxoff.tuning import tune_on
from jaxoff.widths import choose_widths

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

    `params` is `Params`, or a plain dict or `nnx.State` with the same names if `cfg.model` says what it is.
    Finished blocks go to a journal, so the same call after a crash goes on where it stopped. The keywords
    take the place of the fields of `cfg`.
    """
    started = time.perf_counter()
    cfg = Config() if cfg is None else cfg
    source = as_params(params, cfg)
    cfg = cfg.overridden(offload=offload, parallel=parallel, on_event=on_event)
    architecture, notify, job = source.architecture, cfg.on_event or ignore, prepare(source, cfg)
    cfg, schemes, choices, workload = replace(cfg, parallel=job.parallel), job.schemes, job.choices, job.workload
    workspaces = {phase: Workspace(needs, cfg.offload, notify) for phase, needs in job.phases.items()}
    grids = [{layer: asdict(scheme) for layer, scheme in schemes.items()}, choices and [choices.sets, choices.budget]]
    recipe = [cfg.method, asdict(cfg.training), cfg.seed, workload.identity]
    folder = job_folder(workspaces["blocks"].root, [model_digest(source), grids, recipe])
    check_disk(folder, job.peak_disk)
    if cfg.method != "rtn":
        warn_if_scarce(architecture, workload.given.tokens if workload.given else workload.count * workload.length)

    with folders.running(folder), closing(Journal(folder, source.assets.name, len(architecture.blocks))) as journal:
        _announce(workload, workspaces["blocks"], journal, notify)
        started -= sum(block.seconds for block in journal.blocks)
        samples = samples_of(source, workload, cfg, journal)
        if choices is not None and samples is not None:
            weigh = partial(choose_widths, source, choices, samples, cfg, workspaces["widths"].placement, notify)
            chosen = journal.once("widths", lambda: {"columns": workspaces["widths"].run(weigh, folder)})
            schemes = choices.at(chosen["columns"])
        for scheme, count in Counter(schemes.values()).items():
            notify(Note(f"Layers: {count} at {scheme}, by {cfg.method}"))
        if (result := journal.result()) is None:
            walk = partial(fit_blocks, source, schemes, cfg, samples, journal, workspaces["blocks"].placement, notify)
            journal.finish(result := {"held_out_kl": workspaces["blocks"].run(walk, folder)})
        outcome: Any = _assembled(source, cfg, samples, journal, result["held_out_kl"], started)
        if cfg.e2e_epochs:
            outcome = tune_on(outcome, cfg, source, workload.for_tuning or replace(workload, given=samples))
    if samples is None:
        folders.remove(folder)  # plain rounding is as quick to redo as to read back; the maps outlive their files
    return outcome if isinstance(params, Params) else refill(params, flatten(outcome))


def _assembled(
    source: Params, cfg: Config, samples: Samples | None, journal: Journal, kl: float | None, started: float
) -> Params:
    leaves = checked_leaves(source) | _finished_leaves(journal)
    packed = [leaf for leaf in leaves.values() if is_quantized(leaf)]
    report = Report(
        settings=cfg.settings(),
        versions={"jaxoff": jaxoff.__version__} | {name: version(name) for name in ("jax", "flax", "optax", "numpy")},
        calibration=None if samples is None else samples.fingerprint,
        blocks=tuple(journal.blocks),
        bytes_before=source.nbytes,
        bytes_after=sum(map(bytes_of, leaves.values())),
        bits_per_weight=8 * sum(leaf.nbytes for leaf in packed) / sum(leaf.size for leaf in packed),
        held_out_kl=kl,
        seconds=time.perf_counter() - started,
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


def _finished_leaves(journal: Journal) -> Leaves:
    leaves = {name: leaf for index in range(len(journal.blocks)) for name, leaf in journal.block(index).items()}
    # A map holds a file descriptor, and a sweep over small models would run out of them.
    return jax.tree.map(np.array, leaves) if sum(map(bytes_of, leaves.values())) <= SMALL_RESULT else leaves
