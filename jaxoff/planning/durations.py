"""How long each task of a quantization takes, from a count of its multiply-adds."""

import time
from collections import defaultdict
from functools import cache, partial

import jax
import jax.numpy as jnp

from jaxoff.core.clock import Leg
from jaxoff.core.compute import Compute
from jaxoff.core.events import Task
from jaxoff.data.samples import Workload
from jaxoff.fitting.own_text import Writing
from jaxoff.fitting.phases import Phases
from jaxoff.fitting.spec import Spec
from jaxoff.fitting.tables import tables_in
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning import block_work
from jaxoff.planning.block_work import Work
from jaxoff.quant.matmul import matmul
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import BYTES_PER_SECOND, to_device

_ASSUMED_ACCELERATOR_FLOPS = 40e12  # of one that is not at hand
_SHARE_OF_MATMUL_RATE = 0.8
_DECODING_OVERHEAD = 0.1  # beside a forward pass over the same tokens
COMPILE_SECONDS = 10  # of each task
_BLOCKS_COMPILE_SECONDS = 20  # more


def job_legs(params: Params, spec: Spec, phases: Phases) -> list[Leg]:
    """The job's tasks in their order, with the seconds of each."""
    blocks = phases.blocks
    machine = blocks.machine
    product_rate = rate_of(machine, spec.compute_for_blocks(machine.compute))
    # A CPU's bf16 makes only its matmuls faster.
    other_rate = rate_of(machine, machine.compute)
    writings = [phases.writing, phases.tuning.writing if phases.tuning else None]
    in_turn: list[Writing] = [writing for writing in writings if writing]
    legs = []
    for task, work in job_work(params.architecture, spec):
        seconds = COMPILE_SECONDS + 2 * (work.products / product_rate + work.others / other_rate)
        if task == Task.WRITING:
            seconds += in_turn.pop(0).moving_seconds
        if task == Task.BLOCKS:
            seconds += _BLOCKS_COMPILE_SECONDS
            seconds += _moving_seconds(blocks)
        legs.append(Leg(task, seconds))
    return legs


def seconds_by_task(params: Params, spec: Spec, phases: Phases) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for leg in job_legs(params, spec, phases):
        seconds[leg.task] += leg.seconds
    return dict(seconds)


def job_work(architecture: Architecture, spec: Spec) -> list[tuple[str, Work]]:
    """Each task's, in their order. All samples are taken to have the full length."""
    workload = spec.workload
    length = workload.length
    blocks = [stage.blueprint for stage in architecture.chain.blocks]
    head = architecture.width * architecture.vocab_size

    def forward(samples: float, length: int) -> float:
        return samples * length * (head + sum(block_work.forward(x, length) for x in blocks))

    def writing(workload: Workload) -> list[tuple[str, Work]]:
        if (own := workload.own) is None:
            return []
        products = forward(own.count, own.length)
        return [(Task.WRITING, Work(products, _DECODING_OVERHEAD * products))]

    tasks = writing(workload)
    if spec.weighing is not None:
        samples = spec.weighing.samples
        parts = [block_work.weighing(block, samples, length) for block in blocks]
        tasks.append((Task.WEIGHING, _total(Work(2 * samples * length * head), *parts)))
    if tables := tables_in(architecture.chain, spec.grids):
        each = block_work.table(architecture, is_solved=not spec.method.only_rounds)
        tasks.append((Task.TABLES, _total(*[each] * len(tables))))
    scoring = Work(2 * spec.method.validation * workload.count * length * head)
    parts = [block_work.fitting(spec.method, block, workload) for block in blocks]
    tasks.append((Task.BLOCKS, _total(scoring, *parts)))
    if spec.measures_peaks:
        tasks.append((Task.PEAKS, Work(forward(workload.count, length))))
    if spec.tuning is not None:
        tuning = spec.tuning.workload
        passes = 1 + 4 * tuning.passes  # the reference runs once
        tasks += writing(tuning)
        tasks.append((Task.TUNING, Work(forward(passes * tuning.count, tuning.length))))
    return tasks


def flops_by_task(architecture: Architecture, spec: Spec) -> dict[str, float]:
    """Those of the matmuls, two to a multiply-add."""
    flops: dict[str, float] = defaultdict(float)
    for task, work in job_work(architecture, spec):
        flops[task] += 2 * work.products
    return dict(flops)


def _moving_seconds(run: Run) -> float:
    """Of the activations."""
    placement = run.placement
    seconds = run.needs.traffic / BYTES_PER_SECOND[placement.activations]
    if (experts := run.needs.experts) is None:
        return seconds
    tier = "disk" if placement.rows_on_disk else "host"
    return seconds + experts.row_traffic / BYTES_PER_SECOND[tier]


def _total(*parts: Work) -> Work:
    return Work(sum(part.products for part in parts), sum(part.others for part in parts))


def rate_of(machine: Machine, compute: Compute) -> float:
    """FLOP/s of all the job's devices."""
    if machine.elsewhere:
        return _ASSUMED_ACCELERATOR_FLOPS * machine.parallel.devices
    # CPU devices share their cores.
    devices = jax.process_count() if compute.on_cpu else machine.parallel.devices
    return _SHARE_OF_MATMUL_RATE * _first_matmul_rate(compute) * devices


@cache
def _first_matmul_rate(compute: Compute) -> float:
    """One measurement serves all the plans of a process, so that they can be compared."""
    return matmul_rate(compute)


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
