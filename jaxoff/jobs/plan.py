"""What a quantization will take, from the model's config alone."""

import os
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.algorithms.method import forward_multiply_adds
from jaxoff.core.compute import Compute
from jaxoff.core.config import Config
from jaxoff.core.display import Summarized
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_bytes, format_seconds
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.loading import load_shapes
from jaxoff.formats.registry import choose_format
from jaxoff.formats.runtimes import runtime_notes, runtimes_of
from jaxoff.jobs.arguments import as_params, run_for
from jaxoff.jobs.prepare import Job, prepare
from jaxoff.jobs.weighing import weighed_samples
from jaxoff.models.architecture import Architecture
from jaxoff.quant.matmul import matmul
from jaxoff.runtime.tiers import BYTES_PER_SECOND, Placement, to_device

_ASSUMED_ACCELERATOR_FLOPS = 40e12
_SHARE_OF_MATMUL_RATE = 0.6
_COMPILE_SECONDS = 30


@dataclass(frozen=True, repr=False)
class Plan(Summarized):
    """Peaks in bytes. All figures but `output_bytes` are estimates.

    Attributes:
        device_bytes: of each device.
        host_bytes: an upper bound on the resident memory of each process. On CPU it includes its devices'.
        disk_bytes: in the offload folder, beside the output. Of that, `journal_bytes` stay until the export.
        runtimes: those that run the output packed.
        runtime_notes: by runtime, why it is out and which flag would bring it in, or what to know of one that is in.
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

    def summary(self) -> dict[str, str]:
        several = f"{self.parallel.devices}, as {self.parallel}; memory is per device and per host"
        return {f"{count} layers": grid for grid, count in self.schemes.items()} | {
            "calibration": f"{self.samples} samples of {self.seq_len} tokens" if self.samples else "none",
            "devices": "1" if self.parallel.devices == 1 else several,
            "placement": str(self.placement),
            "device memory": format_bytes(self.device_bytes),
            "host memory": format_bytes(self.host_bytes),
            "work folder": format_bytes(self.disk_bytes),
            "output": f"{format_bytes(self.output_bytes)}, {self.format}",
            "runs packed in": ", ".join(self.runtimes) or "nothing: these are ordinary weights",
            **self.runtime_notes,
            "time": f"roughly {format_seconds(self.seconds)}",
        }

    def in_brief(self) -> str:
        summary = self.summary()
        parts = (f"{summary[label]} {label}" for label in ("device memory", "host memory", "work folder"))
        return f"{', '.join(parts)}, {summary['time']}"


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
    run = run_for(params, replace(cfg, on_event=None), accelerator)
    job = prepare(run, params, cfg)
    chosen = choose_format(cfg.format, params.architecture, job.grids)
    workload, peaks = job.workload, job.peaks
    rate = _ASSUMED_ACCELERATOR_FLOPS if run.elsewhere else _SHARE_OF_MATMUL_RATE * matmul_rate(run.compute)
    rate *= jax.process_count() if run.compute.on_cpu else run.parallel.devices  # CPU devices share their cores
    seconds = _COMPILE_SECONDS + flops(params.architecture, job, cfg.e2e_epochs) / rate + job.writing_seconds
    blocks = job.phases["blocks"]
    traffic = blocks.needs.in_banks(blocks.placement.experts_per_group).traffic
    seconds += traffic / BYTES_PER_SECOND[blocks.placement.activations]
    return Plan(
        schemes=dict(Counter(map(str, job.grids.values()))),
        samples=workload.count,
        seq_len=workload.length,
        parallel=run.parallel,
        placement=blocks.placement,
        device_bytes=peaks["device"],
        host_bytes=peaks["host"],
        disk_bytes=peaks["disk"],
        journal_bytes=sum(phase.needs.disk for phase in job.phases.values()),
        format=chosen.name,
        output_bytes=export_bytes(params, job.grids, cfg.format),
        runtimes=runtimes_of(params.architecture, job.grids, chosen),
        runtime_notes=runtime_notes(params.architecture, job.grids, chosen, cfg.positive_scales),
        seconds=seconds,
    )


def flops(architecture: Architecture, job: Job, e2e_epochs: int) -> float:
    """Of the matmuls, two to a multiply-add. Every block is taken to see samples of the full length."""
    length, tokens = job.workload.length, job.workload.count * job.workload.length
    # Beside the fitting, in forward passes over the samples: writing them, choosing widths, and E2E-QP.
    weighed = (
        weighed_samples(architecture, job.workload, job.choices) / tokens * length if "widths" in job.phases else 0
    )
    passes = job.workload.self_written + (4 + 3 * job.method.solves * bool(job.choices)) * weighed + 5 * e2e_epochs
    return 2 * sum(
        job.method.multiply_adds(block, tokens, length) + passes * tokens * forward_multiply_adds(block, length)
        for block in (stage.blueprint for stage in architecture.blocks)
    )


def matmul_rate(compute: Compute) -> float:
    """FLOP/s of this device, measured in a fraction of a second."""
    size = 1024 if compute.on_cpu else 4096
    matrix, multiply = to_device(jnp.ones((size, size), compute.dtype)), jax.jit(partial(matmul, compute=compute))
    seconds = []
    for _ in range(4):
        started = time.perf_counter()
        multiply(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
