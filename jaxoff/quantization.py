"""`quantize`: check everything, find the job's journal, fit what it lacks, and assemble the result."""

import hashlib
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import jax
import numpy as np

import jaxoff
from jaxoff.block_walk import fit_blocks
from jaxoff.calibration import Workload, needs_to_write, warn_if_scarce, workload_of, write_samples
from jaxoff.config import Config, Offload
from jaxoff.data.samples import Samples
from jaxoff.errors import JaxoffError
from jaxoff.events import Listener, Note, ignore
from jaxoff.filemap import in_file_order, pieces
from jaxoff.formats.json_files import json_digest
from jaxoff.formats.loading import as_params
from jaxoff.names import Leaves, nest, refill
from jaxoff.offload import folders
from jaxoff.offload.footprint import SMALL_RESULT
from jaxoff.offload.journal import JOURNAL_VERSION, Journal
from jaxoff.offload.workspace import Workspace
from jaxoff.params import Params, assemble, checked_leaves
from jaxoff.planning import needs_of
from jaxoff.quant.grid import Scheme
from jaxoff.quant.qarray import is_quantized
from jaxoff.report import Report
from jaxoff.schemes import schemes_for
from jaxoff.sizes import bytes_of

Tree = TypeVar("Tree")
RECIPE_VERSION = 1  # raise it when the same settings come to give other codes, so that no run mixes the two


def quantize(
    params: Tree, cfg: Config | None = None, *, offload: Offload | None = None, on_event: Listener | None = None
) -> Tree:
    """The same tree, with a `QArray` for each kernel of the blocks. `params` is never changed.

    `params` is `Params`, or a plain dict or `nnx.State` with the same names if `cfg.model` says what it is.
    Finished blocks go to a journal, so the same call after a crash goes on where it stopped. The keywords
    take the place of the fields of `cfg`.
    """
    started = time.perf_counter()
    cfg = Config() if cfg is None else cfg
    source = as_params(params, cfg)
    cfg = replace(cfg, offload=offload or cfg.offload)
    notify = on_event or cfg.on_event or ignore
    leaves, architecture = checked_leaves(source), source.architecture
    schemes, workload = schemes_for(source, cfg), workload_of(source, cfg)
    workspace = Workspace(needs_of(source, schemes, cfg, workload), cfg.offload, notify)
    writing = Workspace(needs_to_write(source, workload), cfg.offload, notify) if workload.self_written else None
    folder = workspace.root / f"jaxoff-job-{_job_digest(source, schemes, cfg, workload)[:16]}"
    folders.remove_expired(workspace.root)
    workspace.check_disk(folder)
    if cfg.method != "rtn":
        warn_if_scarce(architecture, workload.given.tokens if workload.given else workload.count * workload.length)

    with folders.holding(folder), closing(Journal(folder, source.assets.name, len(architecture.blocks))) as journal:
        _announce(schemes, cfg, workload, workspace, journal, notify)
        earlier_seconds, samples = sum(block.seconds for block in journal.blocks), workload.given
        if writing is not None:
            samples = Samples(
                journal.samples(lambda: write_samples(source, workload, cfg.seed, writing, notify).columns)
            )
        if (result := journal.result()) is None:
            walk = partial(fit_blocks, source, schemes, cfg, samples, journal, workspace.placement, notify)
            journal.finish(result := {"held_out_kl": workspace.run(walk, folder)})
        quantized = leaves | _finished_leaves(journal)
    if cfg.method == "rtn":
        folders.remove(folder)  # as quick to redo as to read back; the maps outlive their files

    if not isinstance(params, Params):
        return refill(params, quantized)
    packed = [leaf for leaf in quantized.values() if is_quantized(leaf)]
    report = Report(
        settings=cfg.settings(),
        versions={"jaxoff": jaxoff.__version__} | {name: version(name) for name in ("jax", "flax", "optax", "numpy")},
        calibration=None if samples is None else samples.fingerprint,
        blocks=tuple(journal.blocks),
        bytes_before=source.nbytes,
        bytes_after=sum(map(bytes_of, quantized.values())),
        bits_per_weight=8 * sum(leaf.nbytes for leaf in packed) / sum(leaf.size for leaf in packed),
        held_out_kl=result["held_out_kl"],
        seconds=earlier_seconds + time.perf_counter() - started,
    )
    outcome: Any = assemble(nest(quantized), architecture, source.assets, report)
    outcome.after_export = partial(folders.remove, folder)
    return outcome


def _announce(
    schemes: Mapping[str, Scheme],
    cfg: Config,
    workload: Workload,
    workspace: Workspace,
    journal: Journal,
    notify: Listener,
) -> None:
    for scheme, count in Counter(schemes.values()).items():
        notify(Note(f"Layers: {count} at {scheme}, by {cfg.method}"))
    if workload.count:
        notify(Note(f"Calibration: {workload.count} samples of up to {workload.length} tokens"))
    notify(Note(f"Placement: {workspace.placement}"))
    if journal.blocks:
        notify(Note(f"Resuming: {len(journal.blocks)} blocks are finished already, in {journal.folder}"))


def _finished_leaves(journal: Journal) -> Leaves:
    leaves = {name: leaf for index in range(len(journal.blocks)) for name, leaf in journal.block(index).items()}
    # A map holds a file descriptor, and a sweep over small models would run out of them.
    return jax.tree.map(np.array, leaves) if sum(map(bytes_of, leaves.values())) <= SMALL_RESULT else leaves


def _job_digest(source: Params, schemes: Mapping[str, Scheme], cfg: Config, workload: Workload) -> str:
    """Of all that decides the result, and nothing else: not paths, times, placement or the export's format."""
    # Self-written text is in the journal, so its job is found again on a device with other defaults.
    data = workload.given.fingerprint if workload.given else [cfg.samples, cfg.seq_len]
    config = {key: value for key, value in source.config.items() if not key.startswith(("_", "transformers_"))}
    grids = {layer: asdict(scheme) for layer, scheme in schemes.items()}
    job = [JOURNAL_VERSION, RECIPE_VERSION, config, grids, cfg.method, asdict(cfg.training), cfg.seed, data]
    return json_digest([*job, _finite_digest(checked_leaves(source))])


def _finite_digest(leaves: Leaves) -> str:
    """One read of the weights serves both to name the job and to refuse a broken model before the work."""
    digest = hashlib.sha256()
    for name, leaf in leaves.items():
        ordered = in_file_order(leaf)
        digest.update(f"{name} {ordered.dtype} {np.isfortran(np.asarray(leaf))}".encode())
        for piece in pieces(ordered):
            if not _all_finite(piece):
                raise JaxoffError(f"{name} holds NaN or infinity, so the model is broken. Download or train it again.")
            digest.update(piece.view(np.uint8).data)
    return digest.hexdigest()


def _all_finite(values: np.ndarray) -> bool:
    """By the exponent's bits, since NumPy's isfinite is slow on 16-bit floats."""
    unsigned = f"u{values.dtype.itemsize}"
    exponent = np.array(np.inf, values.dtype).view(unsigned)
    return bool((values.view(unsigned) & exponent).max() != exponent)
