"""What a quantization will take, from the model's config alone."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import tee
from typing import Any

from jaxoff.core.checks import check_kind
from jaxoff.core.config import Config
from jaxoff.core.display import Summarized
from jaxoff.core.effort import EFFORTS
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_bytes, format_seconds
from jaxoff.data.samples import Workload
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.loading import load_shapes
from jaxoff.formats.registry import auto_refusal, choose_format
from jaxoff.formats.runtimes import runtime_notes, runtimes_of
from jaxoff.jobs.arguments import as_params, machine_for
from jaxoff.jobs.engines import torch_engine_for
from jaxoff.models.params import Params
from jaxoff.planning.durations import (
    flops_by_task,
    seconds_by_task,
)
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.tiers import Placement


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
        spec: what the settings stand for in this job, with no "auto" left.
        flops: by task, those of its matmuls.
        task_seconds: by task, its part of `seconds`.
        remarks: by label, on a model that its own PyTorch code runs, such as what stays dense.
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
    spec: dict[str, Any]
    flops: dict[str, float]
    task_seconds: dict[str, float]
    remarks: dict[str, str] = field(default_factory=dict)

    @property
    def shares_solves(self) -> bool:
        """Whether, in a ladder, it would share its blocks' moments and kernels with other sizes."""
        if self.placement.experts_per_group:
            return False
        return self.spec["annealing_steps"] is not None and not self.spec["second_stream"]

    def summary(self) -> dict[str, str]:
        calibration = "none"
        if self.samples:
            calibration = f"{self.samples} samples of {self.seq_len} tokens"
        devices = "1"
        if self.parallel.devices > 1:
            devices = (
                f"{self.parallel.devices}, as {self.parallel}; memory is per device and per host"
            )
        by_effort = (f"{name} {format_seconds(x)}" for name, x in self.seconds_by_effort.items())
        return {
            **{f"{count} layers": grid for grid, count in self.schemes.items()},
            "method": self._method_in_words(),
            "calibration": calibration,
            "devices": devices,
            "placement": str(self.placement),
            "device memory": format_bytes(self.device_bytes),
            "host memory": format_bytes(self.host_bytes),
            "work folder": format_bytes(self.disk_bytes),
            "output": f"{format_bytes(self.output_bytes)}, {self.format}",
            "runs packed in": ", ".join(self.runtimes) or "nothing: these are ordinary weights",
            **self.runtime_notes,
            **self.remarks,
            "time": f"roughly {format_seconds(self.seconds)}",
            "by effort": ", ".join(by_effort),
        }

    def _method_in_words(self) -> str:
        spec = self.spec
        parts = ["plain rounding"]
        if spec["annealing_steps"] is not None:
            parts = [f"a solve of {spec['annealing_steps']} steps"]
            if not spec["second_stream"]:
                parts[0] += ", on one stream"
        if epochs := spec["block_epochs"]:
            parts.append("1 epoch of Block-AP" if epochs == 1 else f"{epochs} epochs of Block-AP")
        if spec["e2e_samples"]:
            parts.append(f"E2E-QP over {spec['e2e_samples']} samples")
        return f"{spec['method']}: {', then '.join(parts)}"

    def in_brief(self) -> str:
        summary = self.summary()
        parts = (
            f"{summary[label]} {label}" for label in ("device memory", "host memory", "work folder")
        )
        return f"{', '.join(parts)}, {summary['time']}"


def plan(params_or_id: Any, cfg: Config | None = None, *, accelerator: bool = False) -> Plan:
    """What `quantize(params, cfg)` will take.

    It raises what `quantize` or the export would refuse. No weights are downloaded.

    Args:
        params_or_id: `Params`, a Hub id or a folder.
        accelerator: plan for a GPU or TPU that this machine lacks, within the budgets of
            `cfg.offload`.
    """
    cfg = Config() if cfg is None else cfg
    if isinstance(params_or_id, str | os.PathLike):
        check_kind("cfg", cfg, Config)
        if engine := torch_engine_for(params_or_id, cfg):
            model = engine.open_model(params_or_id, cfg, shapes_will_do=True)
            return engine.plan(model, cfg, accelerator)
        params_or_id = load_shapes(params_or_id, ignore_code=cfg.ignore_code)
    params = as_params(params_or_id, cfg)
    machine = machine_for(params, replace(cfg, on_event=None), accelerator)
    # An iterator of data is read again for each effort.
    data = [cfg.data] * len(EFFORTS)
    if isinstance(cfg.data, Iterator):
        data = list(tee(cfg.data, len(EFFORTS)))
    chosen = plan_job(machine, params, replace(cfg, data=data.pop()))
    seconds = {}
    for effort in EFFORTS:
        if effort == cfg.effort:
            seconds[effort] = chosen.seconds
            continue
        # Only the chosen effort may raise or warn.
        with suppress(JaxoffError), warnings.catch_warnings(action="ignore"):
            spec = resolve(machine, params, replace(cfg, effort=effort, data=data.pop()))
            phases = place_phases(machine, params, spec)
            seconds[effort] = sum(seconds_by_task(params, spec, phases).values())
    return replace(chosen, seconds_by_effort=seconds)


def plan_job(
    machine: Machine, params: Params, cfg: Config, workload: Workload | None = None
) -> Plan:
    """At the effort of `cfg` alone. A caller that has read the data passes its `workload`."""
    architecture = params.architecture
    spec = resolve(machine, params, cfg, workload)
    if refusal := auto_refusal(cfg.format, params, spec.grids):
        raise JaxoffError(refusal)
    phases = place_phases(machine, params, spec)
    chosen = choose_format(cfg.format, architecture, spec.grids)
    described = spec.describe()
    task_seconds = seconds_by_task(params, spec, phases)
    seconds = sum(task_seconds.values())
    return Plan(
        schemes=described["grids"],
        samples=spec.workload.count,
        seq_len=spec.workload.length,
        parallel=machine.parallel,
        placement=phases.blocks.placement,
        device_bytes=phases.peaks["device"],
        host_bytes=phases.peaks["host"],
        disk_bytes=phases.peaks["disk"],
        journal_bytes=phases.journal_bytes,
        format=chosen.name,
        output_bytes=export_bytes(params, spec.grids, cfg.format),
        runtimes=runtimes_of(params, spec.grids, chosen),
        runtime_notes=runtime_notes(params, spec.grids, chosen, cfg.positive_scales),
        seconds=seconds,
        seconds_by_effort={cfg.effort: seconds},
        spec=described,
        flops=flops_by_task(architecture, spec),
        task_seconds=task_seconds,
    )
