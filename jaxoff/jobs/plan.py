"""What a quantization will take, from the model's config alone."""

import math
import os
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.algorithms.block_ap import epochs_of
from jaxoff.algorithms.solve import ANNEALING_STEPS
from jaxoff.core.config import Config, batch_size_of, fitting_batch_size
from jaxoff.core.display import html_table
from jaxoff.core.events import Note, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_bytes, format_seconds
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.loading import as_params, load_shapes
from jaxoff.formats.registry import choose_format
from jaxoff.jobs.calibration import Workload, needs_to_write, streaming_seconds, workload_of
from jaxoff.jobs.layer_grids import grids_for
from jaxoff.jobs.widths import Choices, batches_at_once, choices_for
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import nest
from jaxoff.models.params import Params, abstract_leaves, assemble, checked_leaves
from jaxoff.models.parts.layers import matmul, matmul_dtype
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.choice import parallel_for
from jaxoff.quant.grids.base import Grid
from jaxoff.runtime.budget import Needs, Placed, on_accelerator, place
from jaxoff.runtime.footprint import Footprint
from jaxoff.runtime.tiers import Placement, to_device

_TOKENIZER_BYTES = 200 * 10**6
_TORCH_BYTES = 400 * 10**6  # transformers imports it with any tokenizer, where it is installed
_ASSUMED_ACCELERATOR_FLOPS = 40e12
_SHARE_OF_MATMUL_RATE = 0.6
_COMPILE_SECONDS = 30


@dataclass(frozen=True, repr=False)
class Plan:
    """Peaks in bytes. All figures but `output_bytes` are estimates.

    Attributes:
        device_bytes: of each device.
        host_bytes: an upper bound on the resident memory of each process. On CPU it includes its devices'.
        disk_bytes: in the offload folder, beside the output. Of that, `journal_bytes` stay until the export.
        runtimes: those that run the output packed.
    """

    schemes: dict[str, int]
    samples: int
    seq_len: int
    parallel: Parallel
    placement: Placement
    device_bytes: int
    host_bytes: int
    disk_bytes: int
    journal_bytes: int
    format: str
    output_bytes: int
    runtimes: tuple[str, ...]
    seconds: float

    def summary(self) -> dict[str, str]:
        return {f"{count} layers": grid for grid, count in self.schemes.items()} | {
            "calibration": f"{self.samples} samples of {self.seq_len} tokens" if self.samples else "none",
            "devices": "1"
            if self.parallel.devices == 1
            else f"{self.parallel.devices}, as {self.parallel}; memory is per device and per host",
            "placement": str(self.placement),
            "device memory": format_bytes(self.device_bytes),
            "host memory": format_bytes(self.host_bytes),
            "work folder": format_bytes(self.disk_bytes),
            "output": f"{format_bytes(self.output_bytes)}, {self.format}",
            "runs packed in": ", ".join(self.runtimes) or "nothing: these are ordinary weights",
            "time": f"roughly {format_seconds(self.seconds)}",
        }

    def in_brief(self) -> str:
        summary = self.summary()
        parts = (f"{summary[label]} {label}" for label in ("device memory", "host memory", "work folder"))
        return f"{', '.join(parts)}, {summary['time']}"

    def _repr_html_(self) -> str:
        return html_table(self.summary().items())

    def __repr__(self) -> str:
        return "\n".join(f"{label:<16}{value}" for label, value in self.summary().items())


def plan(params_or_id: Any, cfg: Config | None = None, *, accelerator: bool = False) -> Plan:
    """What `quantize(params, cfg)` will take. Raises what `quantize` would refuse. No weights are downloaded.

    Args:
        params_or_id: `Params`, a Hub id or a folder.
        accelerator: plan for a GPU or TPU that this machine lacks, within the budgets of `cfg.offload`.
    """
    cfg = Config() if cfg is None else cfg
    if isinstance(params_or_id, str | os.PathLike):
        params_or_id = load_shapes(params_or_id)
    params = as_params(params_or_id, cfg)
    elsewhere = accelerator and not on_accelerator()
    job = prepare(params, replace(cfg, on_event=None), elsewhere)
    workload, peaks = job.workload, job.peaks
    chosen = choose_format(cfg.format, params.architecture)
    rate = _ASSUMED_ACCELERATOR_FLOPS if elsewhere else _SHARE_OF_MATMUL_RATE * matmul_rate()
    # CPU devices of one process share its cores.
    rate *= job.parallel.devices if accelerator or on_accelerator() else jax.process_count()
    seconds = _COMPILE_SECONDS + flops(params.architecture, cfg, workload) / rate
    if workload.self_written:
        writing = job.phases["writing"], job.placed["writing"].placement
        seconds += streaming_seconds(params, workload, *writing, on_cpu=not (accelerator or on_accelerator()))
    return Plan(
        schemes=dict(Counter(map(str, job.grids.values()))),
        samples=workload.count,
        seq_len=workload.length,
        parallel=job.parallel,
        placement=job.placed["blocks"].placement,
        device_bytes=peaks["device"],
        host_bytes=peaks["host"],
        disk_bytes=peaks["disk"],
        journal_bytes=sum(needs.disk for needs in job.phases.values()),
        format=chosen.name,
        output_bytes=export_bytes(params, job.grids, cfg.format),
        runtimes=chosen.runtimes(params.architecture, job.grids),
        seconds=seconds,
    )


@dataclass(frozen=True)
class Job:
    """All that is decided before the work starts."""

    grids: dict[str, Grid]  # provisional, where there are `choices`
    choices: Choices | None
    workload: Workload
    parallel: Parallel
    phases: dict[str, Needs]
    placed: dict[str, Placed]

    @property
    def peaks(self) -> dict[str, int]:
        usages, journal = {phase: placed.usage for phase, placed in self.placed.items()}, self.phases["blocks"].disk
        return {
            "device": max(usage.device for usage in usages.values()),
            "host": max(usage.host for usage in usages.values()),
            # Only E2E-QP runs beside the whole journal of the blocks.
            "disk": max(usage.disk + (phase == "tuning") * journal for phase, usage in usages.items()),
        }


def prepare(params: Params, cfg: Config, elsewhere: bool = False) -> Job:
    """Raises whatever can be known to fail. `elsewhere`: for accelerators that this machine lacks."""
    grids, workload = grids_for(params, cfg), workload_of(params, cfg, elsewhere)
    choices = choices_for(params, grids, cfg) if cfg.allocates else None
    grids = grids if choices is None else choices.provisional()
    parallel = (cfg.parallel or Parallel()) if elsewhere else parallel_for(params, cfg.parallel, cfg.on_event or ignore)
    data = parallel.without_pipeline().data
    if fitting_batch_size(cfg, workload.count, workload.length) % data and workload.length % data:
        (cfg.on_event or ignore)(Note(f"Replicated: neither a batch's samples nor their tokens divide by {data}"))
    phases = needs_by_phase(params, grids, cfg, workload, jnp.bfloat16 if elsewhere else matmul_dtype(), parallel)
    placed = {phase: place(needs, cfg.offload, elsewhere or None) for phase, needs in phases.items()}
    return Job(grids, choices, workload, parallel, phases, placed)


def needs_by_phase(
    params: Params, grids: Mapping[str, Grid], cfg: Config, workload: Workload, dtype: Any, parallel: Parallel
) -> dict[str, Needs]:
    footprint = Footprint(
        params.architecture,
        checked_leaves(params),
        fitting_batch_size(cfg, workload.count, workload.length),
        workload.length,
        dtype,
        parallel.without_pipeline(),
    )
    phases = {"blocks": footprint.quantization(grids, cfg, workload.count)}
    if workload.self_written:
        phases["writing"] = needs_to_write(params, workload, dtype, parallel)
    if cfg.allocates:
        phases["widths"] = replace(footprint, rows=batch_size_of(cfg)).backward(
            min(workload.count, batches_at_once(cfg, workload.length) * batch_size_of(cfg))
        )
        if cfg.solves:  # it also factors each layer's inputs
            phases["widths"] = replace(
                phases["widths"], working=max(phases[name].working for name in ("widths", "blocks"))
            )
    if cfg.e2e_epochs:
        packed = assemble(nest(abstract_leaves(params, grids)), params.architecture, params.assets)
        phases["tuning"] = tuning_needs(packed, cfg, workload.for_tuning or workload, dtype, parallel)
    libraries = workload.from_text * (_TOKENIZER_BYTES + (_TORCH_BYTES if find_spec("torch") else 0))
    return {phase: replace(needs, host=needs.host + libraries) for phase, needs in phases.items()}


def tuning_needs(params: Params, cfg: Config, workload: Workload, dtype: Any, parallel: Parallel) -> Needs:
    footprint = Footprint(
        params.architecture, checked_leaves(params), batch_size_of(cfg), workload.length, dtype, parallel
    )
    return footprint.tuning(workload.count, batch_size_of(cfg) * cfg.tuning.accumulate)


def flops(architecture: Architecture, cfg: Config, workload: Workload) -> float:
    """Of the matmuls, two to a multiply-add."""
    total = 0.0
    # Each stack of an encoder-decoder sees samples of the full length.
    tokens = workload.count * workload.length * (cfg.training.validation if cfg.method == "rtn" else 1)
    for stage in architecture.blocks:
        shapes, sublayers = stage.blueprint.shapes, stage.blueprint.sublayers
        weights = sum(math.prod(shapes[f"{name}.kernel"]) for sublayer in sublayers for name in sublayer.linears)
        forward = weights + (len(sublayers) - 1) * 2 * workload.length * architecture.width
        per_token: float = (2 + workload.self_written) * forward  # both streams advance
        total += (
            workload.count * workload.length * forward * ((4 + 3 * cfg.solves) * cfg.allocates + 5 * cfg.e2e_epochs)
        )
        if cfg.solves:
            mixed = [shapes[f"{sublayer.output}.kernel"][0] for sublayer in sublayers]
            per_token += sum(rows**2 + rows * architecture.width + 2 * architecture.width**2 for rows in mixed)
            total += sum(2 * rows**3 for rows in mixed) + ANNEALING_STEPS[cfg.method] * _annealing_step(stage.blueprint)
        if cfg.method == "block_ap":
            per_token += (3 * epochs_of(cfg.training) + cfg.solves) * forward
        total += tokens * per_token + 100 * weights  # rounding and packing, at about the time of so many
    return 2 * total


def _annealing_step(blueprint: Blueprint) -> int:
    """Multiply-adds, with the usual prolonging: twofold for a layer whose outputs are weighed too."""
    total = 0
    for sublayer in blueprint.sublayers:
        for name in sublayer.linears:
            rows, columns = blueprint.shapes[f"{name}.kernel"]
            two_sided = sublayer.attends or name == sublayer.output
            total += rows * columns * (2 * (rows + 2 * columns) if two_sided else rows)
    return total


def matmul_rate() -> float:
    """FLOP/s of this device, measured in a fraction of a second."""
    size = 4096 if on_accelerator() else 1024
    matrix, multiply = to_device(jnp.ones((size, size), matmul_dtype())), jax.jit(matmul)
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
