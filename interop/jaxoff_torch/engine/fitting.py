"""The quantization of a `TorchModel`: do what the job's journal lacks."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import psutil
import torch

from jaxoff.core.clock import JobClock
from jaxoff.core.events import Listener, Note
from jaxoff.core.filemap import pieces
from jaxoff.core.report import Report, bits_per_weight, library_versions
from jaxoff.fitting.solve import solve
from jaxoff.formats.json_files import json_digest
from jaxoff.jobs.quantize import warn_if_scarce
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime import folders
from jaxoff.runtime.budget import return_freed_memory
from jaxoff.runtime.device import announce_device
from jaxoff.runtime.identity import check_piece
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.resuming import open_journal, record_compute
from jaxoff_torch.engine.batches import joined
from jaxoff_torch.engine.blocks import Blocks
from jaxoff_torch.engine.failures import ForeignError, explaining_memory
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.lockstep import Lockstep
from jaxoff_torch.engine.measures import measure
from jaxoff_torch.engine.needs import Phases, weight_room
from jaxoff_torch.engine.parking import Parking
from jaxoff_torch.engine.planning import legs_of, phases_of
from jaxoff_torch.engine.proof import prove
from jaxoff_torch.engine.result import Quantized
from jaxoff_torch.engine.samples import Parts, parts_of
from jaxoff_torch.engine.source import GroupSource, Measuring
from jaxoff_torch.engine.stock import check_will_load
from jaxoff_torch.engine.weighing import weigh
from jaxoff_torch.engine.weights import Supply


def fit(job: Job) -> Quantized:
    """The journal stays until the result is exported."""
    started = time.perf_counter()
    model = job.model
    notify = JobClock(job.machine.notify)
    notify.expect(legs_of(job))
    phases = phases_of(job)
    run = replace(phases.blocks, machine=replace(phases.blocks.machine, compute=job.compute))
    if job.machine.offload.host_memory is not None:
        return_freed_memory()
    _announce(job, notify)
    if job.steps is not None:
        widest = max(layer.inputs for layer in job.layers)
        warn_if_scarce(job.calibration.tokens, widest, job.has_second_stream)
    identity = [_digest(job), *job.identity]
    checking_room = _checking_room(job, phases)
    if model.is_of_transformers:
        check_will_load(job, checking_room)
    kernels = Kernels(model.weights, job.layers, job.grids)
    count = len({layer.block for layer in job.layers})
    with open_journal(run, identity, model.assets.name, count, phases.peaks["disk"]) as journal:
        started -= sum(block.seconds for block in journal.blocks)
        blocks = Blocks(job.layers, kernels, journal, notify)
        if (result := journal.result()) is None:
            record_compute(run, journal, is_resumed=bool(journal.blocks))
            result = {"held_out_kl": None, "calibration": None}
            if job.calibration.count:
                with _through_plain_operators():
                    parts = parts_of(job, phases, journal, notify)
                    kl = _fit_blocks(job, phases, parts, blocks, journal, notify)
                result = {"held_out_kl": kl, "calibration": parts.fingerprint}
            blocks.finish_before(None)
            journal.finish(result)
        packed = list(kernels.finished.values())
        dense_bytes = sum(x.size for x in job.layers) * np.dtype(model.dtype).itemsize
        versions = {"torch": torch.__version__, "arithmetic": ", then ".join(journal.computed_with)}
        report = Report(
            settings=job.settings,
            spec=job.describe(),
            versions=library_versions() | versions,
            blocks=tuple(journal.blocks),
            bytes_before=model.nbytes,
            bytes_after=model.nbytes - dense_bytes + sum(each.nbytes for each in packed),
            bits_per_weight=bits_per_weight(packed),
            memory=phases.peaks,
            seconds=time.perf_counter() - started,
            task_seconds=dict(notify.seconds),
            **result,
        )
    forget = partial(folders.remove, journal.folder)
    if not job.calibration.count or not model.is_of_transformers:
        forget()  # it is quick to do again, or no export will follow. The maps outlive their files.
    return Quantized(report, job, kernels, checking_room, forget)


def _fit_blocks(
    job: Job, phases: Phases, parts: Parts, blocks: Blocks, journal: Journal, notify: Listener
) -> float | None:
    """Returns the KL on the held-out tokens, for a model that writes them."""
    model = job.model
    run = phases.blocks
    survey = prove(model, job.layers, parts.training, weight_room(run), journal.folder)
    directions = {}
    if job.steps is not None:
        directions = journal.once("directions", partial(_weigh, job, phases, parts, notify))
    on_host = run.placement.activations != "disk" and model.weights.device.type != "cpu"
    parking = Parking(phases.activation_room, None if on_host else journal.folder)
    lockstep = Lockstep(model, job.layers, survey, blocks.kernels, parking)
    tokens = phases.sizes.batch_tokens(job.machine, has_logits=False)
    training = joined(parts.training, tokens) if job.steps is not None else []
    held_out = joined(parts.held_out, phases.sizes.batch_tokens(job.machine, has_logits=True))
    measuring = Measuring(
        lockstep=lockstep,
        training=[lockstep.add(each, job.has_second_stream) for each in training],
        held_out=[lockstep.add(each, has_second_stream=True) for each in held_out],
        kernels=blocks.kernels,
        directions=directions,
        submesh=submeshes_of(job.machine.parallel)[0],
        compute=job.compute,
        run_length=tokens,
        is_thin=job.is_wide,
    )
    blocks.start(lockstep.ranks)
    supply = Supply(job.compute, weight_room(run))
    with model.weights.supplied(supply), explaining_memory(), lockstep.started():
        for group in lockstep.groups():
            model.weights.forget()
            blocks.finish_before(group[0])
            is_new = not any(layer.name in blocks.kernels.finished for layer in group)
            if is_new and job.steps is not None:
                source = GroupSource(measuring, group)
                solve(source, job.grids, job.steps)
                blocks.add_solved(group, source.errors, source.losses)
                del source
        blocks.finish_before(None)
        for pair in measuring.training:
            for lane in filter(None, (pair.exact, pair.quantized)):
                lane.abandon()
        if parts.is_all_seen and job.steps is not None:
            return None
        outputs = (
            (pair.batch, lockstep.finish(pair.quantized or pair.exact), lockstep.finish(pair.exact))
            for pair in measuring.held_out
        )
        measured = measure(model, outputs, has_reference=True)
    if model.generates and all(each.labels is not None for each in held_out):
        return measured.kl
    figures = ", ".join(f"{name} {value}" for name, value in measured.summary().items())
    notify(Note(f"Held out: {figures}"))
    return None


def _weigh(job: Job, phases: Phases, parts: Parts, notify: Listener) -> dict[str, np.ndarray]:
    tokens = phases.sizes.batch_tokens(job.machine, has_logits=True)
    batches = joined(parts.weighed(job.effort.weighed), tokens)
    supply = Supply(job.compute, weight_room(phases.whole))
    try:
        return weigh(
            job.model, job.layers, batches, job.most_channels, supply, job.cfg.seed, notify
        )
    except ForeignError as error:
        notify(Note(f"All of a layer's outputs count alike, since there is no gradient: {error}"))
        return {}


def _announce(job: Job, notify: Listener) -> None:
    model = job.model
    notify(Note(f"Engine: the {model.class_name} is run by its own PyTorch code"))
    announce_device(notify)
    if job.calibration.count:
        notify(Note(f"Calibration: {job.calibration}"))
    described = job.describe()
    for grid, count in described["grids"].items():
        notify(Note(f"Layers: {count} at {grid}, by {job.method}"))
    for reason, names in described["dense"].items():
        notify(Note(f"Dense ({reason}): {names}"))


def _digest(job: Job) -> str:
    """One read of the weights both names the job and refuses a broken model before the work."""
    model = job.model
    checkpoint = model.checkpoint
    config = {
        key: x for key, x in model.config.items() if not key.startswith(("_", "transformers_"))
    }
    digest = hashlib.sha256(json_digest([config, model.class_name]).encode())
    # Other tensors may be bounds, and so infinite.
    quantized = {checkpoint.conversions[layer.matrix.parameter] for layer in job.layers}
    finite = {name for each in quantized for name in each.sources}
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(f"{name} {np.dtype(tensor.dtype)} {tensor.shape}".encode())
        for piece in pieces(tensor.make()):
            if name in finite:
                check_piece(name, piece)
            digest.update(piece.view(np.uint8).data)
    for name, values in sorted(checkpoint.changed.items()):
        digest.update(name.encode())
        for piece in pieces(values):
            digest.update(piece.view(np.uint8).data)
    return digest.hexdigest()


def _checking_room(job: Job, phases: Phases) -> float:
    """The bytes of weights that transformers may load at once. Unpacking takes as much again."""
    if job.machine.offload.host_memory is not None:
        return phases.blocks.needs.working / 2
    return psutil.virtual_memory().available / 3


@contextmanager
def _through_plain_operators() -> Iterator[None]:
    """`nn.TransformerEncoderLayer` would otherwise run as one operator, which shows no product."""
    was_enabled = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_enabled)
