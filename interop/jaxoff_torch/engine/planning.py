"""What a job will take."""

import math
import warnings
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from jaxoff.core.clock import Leg
from jaxoff.core.config import Config
from jaxoff.core.effort import EFFORTS
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Task
from jaxoff.fitting.problems.family import is_worth_sketching
from jaxoff.formats.registry import DENSE
from jaxoff.jobs.plan import Plan
from jaxoff.planning.durations import COMPILE_SECONDS, rate_of
from jaxoff.quant.qarray import abstract_qarray
from jaxoff_torch.engine.exporting import export_bytes
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.needs import Phases, place_phases
from jaxoff_torch.engine.resolving import resolve

WEIGHED_LENGTH = 256  # for which an effort counts the samples that are weighed
_USUAL_PROLONGING = 3  # of the annealing's steps, for a real model's correlated channels
_SHARE_IN_PRODUCTS = 0.5  # of the time. The rest is PyTorch's other operators, and copies.


def plan(model: TorchModel, cfg: Config, on_accelerator: bool = False) -> Plan:
    quiet = replace(cfg, on_event=None)
    chosen = plan_job(resolve(model, quiet, on_accelerator=on_accelerator))
    seconds = {}
    for effort in EFFORTS:
        # Only the chosen effort may raise or warn.
        with suppress(JaxoffError), warnings.catch_warnings(action="ignore"):
            if effort == cfg.effort:
                seconds[effort] = chosen.seconds
            else:
                job = resolve(model, replace(quiet, effort=effort), on_accelerator=on_accelerator)
                seconds[effort] = sum(leg.seconds for leg in legs_of(job))
    return replace(chosen, seconds_by_effort=seconds)


def plan_job(job: Job) -> Plan:
    """At the job's effort alone."""
    phases = phases_of(job)
    described = job.describe()
    task_seconds = {leg.task: leg.seconds for leg in legs_of(job)}
    seconds = sum(task_seconds.values())
    remarks = {"run by": f"transformers' {job.model.class_name}, in PyTorch"}
    if job.format != DENSE.name:
        remarks["runs packed in"] = "not known: transformers unpacks it, and vLLM is not checked"
    remarks |= {f"dense ({reason})": names for reason, names in described["dense"].items()}
    return Plan(
        schemes=described["grids"],
        samples=job.calibration.count,
        seq_len=job.calibration.length,
        parallel=job.machine.parallel,
        placement=phases.blocks.placement,
        device_bytes=phases.peaks["device"],
        host_bytes=phases.peaks["host"],
        disk_bytes=phases.peaks["disk"],
        journal_bytes=phases.blocks.needs.disk,
        format=job.format,
        output_bytes=export_bytes(job),
        runtimes=(),
        runtime_notes={},
        seconds=seconds,
        seconds_by_effort={job.cfg.effort: seconds},
        spec=described,
        flops={task: 2.0 * products for task, products in _products_by_task(job).items()},
        task_seconds=task_seconds,
        remarks=remarks,
    )


def phases_of(job: Job) -> Phases:
    kernels = (abstract_qarray((x.inputs, x.outputs), job.grids[x.name]) for x in job.layers)
    return place_phases(job, journal_bytes=sum(each.nbytes for each in kernels))


def legs_of(job: Job) -> list[Leg]:
    rate = _SHARE_IN_PRODUCTS * rate_of(job.machine, job.compute)
    by_task = _products_by_task(job)
    return [Leg(task, COMPILE_SECONDS + 2 * products / rate) for task, products in by_task.items()]


def _products_by_task(job: Job) -> dict[str, float]:
    """Multiply-adds, as if every sample passed every layer."""
    calibration = job.calibration
    experts: dict[str, int] = defaultdict(int)
    for layer in job.layers:
        experts[layer.role] += 1
    settings = job.model.text_side.settings if job.model.is_of_transformers else {}
    chosen = settings.get("num_experts_per_tok")
    chosen = chosen if isinstance(chosen, int) else 2
    forward = sum(layer.size * min(chosen / experts[layer.role], 1) for layer in job.layers)
    tasks: dict[str, float] = {}
    if own := calibration.text.own:
        tasks[Task.WRITING] = forward * own.count * own.length
    if job.steps is None:
        return tasks | {Task.BLOCKS: forward * calibration.tokens}
    samples = math.ceil(job.effort.weighed * WEIGHED_LENGTH / calibration.length)
    tasks[Task.WEIGHING] = 4 * forward * min(samples * calibration.length, calibration.tokens)
    annealing = 0.0
    for layer in job.layers:
        tokens = calibration.tokens
        is_sketched = job.is_wide and is_worth_sketching(layer.inputs, layer.outputs, tokens)
        annealing += layer.size * layer.inputs / (4 if is_sketched else 1)
    passes = 4 if job.has_second_stream else 1.5  # with the moments
    steps = _USUAL_PROLONGING * job.steps
    return tasks | {Task.BLOCKS: passes * forward * calibration.tokens + steps * annealing}
