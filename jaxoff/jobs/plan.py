"""What a quantization will take, from the model's config alone."""

import os
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.core.config import Config
from jaxoff.core.display import Summarized
from jaxoff.core.effort import EFFORTS
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_bytes, format_seconds
from jaxoff.data.samples import Workload
from jaxoff.fitting.method import forward_multiply_adds
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.loading import load_shapes
from jaxoff.formats.registry import choose_format
from jaxoff.formats.runtimes import runtime_notes, runtimes_of
from jaxoff.jobs.arguments import as_params, run_for
from jaxoff.jobs.prepare import Job, prepare
from jaxoff.jobs.weighing import weighed_samples
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.quant.matmul import matmul
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import BYTES_PER_SECOND, Placement, to_device

_ASSUMED_ACCELERATOR_FLOPS = 40e12
_SHARE_OF_MATMUL_RATE = 0.6
_COMPILE_SECONDS = 30


@dataclass(frozen=True, repr=False)
class Plan(Summarized):
    """Peaks in bytes. All figures but `output_bytes` are estimates.

    Attributes:
        device_bytes: of each device.
        host_bytes: an upper bound on the resident memory of each process. On CPU it includes its
            devices'.
        disk_bytes: in the offload folder, beside the output. Of that, `journal_bytes` stay until
            the export.
        runtimes: those that run the output packed.
        runtime_notes: by runtime, why it is out and which flag would bring it in, or what to know
            of one that is in.
        seconds_by_effort: the time at each `effort` that would not be refused, with the other
            settings as they are.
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
    runtime_notes: dict[str, str]
    seconds_by_effort: dict[str, float]

    def summary(self) -> dict[str, str]:
        several = f"{self.parallel.devices}, as {self.parallel}; memory is per device and per host"
        return {f"{count} layers": grid for grid, count in self.schemes.items()} | {
            "calibration": f"{self.samples} samples of {self.seq_len} tokens"
            if self.samples
            else "none",
            "devices": "1" if self.parallel.devices == 1 else several,
            "placement": str(self.placement),
            "device memory": format_bytes(self.device_bytes),
            "host memory": format_bytes(self.host_bytes),
            "work folder": format_bytes(self.disk_bytes),
            "output": f"{format_bytes(self.output_bytes)}, {self.format}",
            "runs packed in": ", ".join(self.runtimes) or "nothing: these are ordinary weights",
            **self.runtime_notes,
            "time": f"roughly {format_seconds(self.seconds)}",
            "by effort": ", ".join(
                f"{name} {format_seconds(each)}" for name, each in self.seconds_by_effort.items()
            ),
        }

    def in_brief(self) -> str:
        summary = self.summary()
        parts = (
            f"{summary[label]} {label}" for label in ("device memory", "host memory", "work folder")
        )
        return f"{', '.join(parts)}, {summary['time']}"


def plan(params_or_id: Any, cfg: Config | None = None, *, accelerator: bool = False) -> Plan:
    """What `quantize(params, cfg)` will take. Raises what `quantize` would refuse. No weights are
    downloaded.

    Args:
        params_or_id: `Params`, a Hub id or a folder.
        accelerator: plan for a GPU or TPU that this machine lacks, within the budgets of
            `cfg.offload`.
    """
    cfg = Config() if cfg is None else cfg
    if isinstance(params_or_id, str | os.PathLike):
        params_or_id = load_shapes(params_or_id)
    params = as_params(params_or_id, cfg)
    run = run_for(params, replace(cfg, on_event=None), accelerator)
    jobs = _jobs_by_effort(run, params, cfg)
    job = jobs[cfg.effort]
    chosen = choose_format(cfg.format, params.architecture, job.grids)
    workload = job.workload
    peaks = job.peaks
    rate = (
        _ASSUMED_ACCELERATOR_FLOPS
        if run.elsewhere
        else _SHARE_OF_MATMUL_RATE * matmul_rate(run.compute)
    )
    # CPU devices share their cores.
    rate *= jax.process_count() if run.compute.on_cpu else run.parallel.devices
    seconds = {
        name: _seconds(params.architecture, jobs[name], rate) for name in EFFORTS if name in jobs
    }
    return Plan(
        schemes=dict(Counter(map(str, job.grids.values()))),
        samples=workload.count,
        seq_len=workload.length,
        parallel=run.parallel,
        placement=job.phases["blocks"].placement,
        device_bytes=peaks["device"],
        host_bytes=peaks["host"],
        disk_bytes=peaks["disk"],
        journal_bytes=sum(phase.needs.disk for phase in job.phases.values()),
        format=chosen.name,
        output_bytes=export_bytes(params, job.grids, cfg.format),
        runtimes=runtimes_of(params.architecture, job.grids, chosen),
        runtime_notes=runtime_notes(params.architecture, job.grids, chosen, cfg.positive_scales),
        seconds=seconds[cfg.effort],
        seconds_by_effort=seconds,
    )


def _jobs_by_effort(run: Run, params: Params, cfg: Config) -> dict[str, Job]:
    """Only the chosen one may raise or warn. Samples that are drawn already belong to it alone."""
    others = (
        [] if isinstance(cfg.data, Workload) else [name for name in EFFORTS if name != cfg.effort]
    )
    data, *copies = (
        tee(cfg.data, len(EFFORTS)) if isinstance(cfg.data, Iterator) else [cfg.data] * len(EFFORTS)
    )
    jobs = {cfg.effort: prepare(run, params, replace(cfg, data=data))}
    for effort, data in zip(others, copies, strict=False):
        with suppress(JaxoffError), warnings.catch_warnings(action="ignore"):
            jobs[effort] = prepare(run, params, replace(cfg, effort=effort, data=data))
    return jobs


def _seconds(architecture: Architecture, job: Job, flops_per_second: float) -> float:
    blocks = job.phases["blocks"]
    traffic = blocks.needs.in_banks(blocks.placement.experts_per_group).traffic
    moving = traffic / BYTES_PER_SECOND[blocks.placement.activations] + job.writing_seconds
    return _COMPILE_SECONDS + flops(architecture, job) / flops_per_second + moving


def flops(architecture: Architecture, job: Job) -> float:
    """Of the matmuls, two to a multiply-add.

    Every block is taken to see samples of the full length.
    """
    workload = job.workload
    blocks = [stage.blueprint for stage in architecture.blocks]

    def forward(samples: int, length: int) -> int:
        head = architecture.width * architecture.vocab_size
        return (
            samples
            * length
            * (head + sum(forward_multiply_adds(block, length) for block in blocks))
        )

    total = sum(
        job.method.multiply_adds(block, workload.count * workload.length, workload.length)
        for block in blocks
    )
    weighed = weighed_samples(architecture, workload, job.choices) if "widths" in job.phases else 0
    total += forward(
        workload.written + (4 + 3 * job.method.solves * bool(job.choices)) * weighed,
        workload.length,
    )
    # The reference runs once, and a step is a forward and a backward walk.
    if tuning := workload.for_tuning:
        total += forward(tuning.written + (1 + 4 * tuning.passes) * tuning.count, tuning.length)
    return 2 * total


def matmul_rate(compute: Compute) -> float:
    """FLOP/s of this device, measured in a fraction of a second."""
    size = 1024 if compute.on_cpu else 4096
    matrix = to_device(jnp.ones((size, size), compute.dtype))
    multiply = jax.jit(partial(matmul, compute=compute))
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
