"""How long a quantization takes, roughly, from a count of its multiply-adds."""

import math
import time
from functools import cache, partial

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.fitting.method import Method
from jaxoff.fitting.phases import Phases
from jaxoff.fitting.spec import Spec
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params
from jaxoff.models.stage import Blueprint
from jaxoff.quant.matmul import matmul
from jaxoff.runtime.tiers import BYTES_PER_SECOND, to_device

_ROUNDING = 100  # multiply-adds that take about as long as rounding and packing one weight
_ASSUMED_ACCELERATOR_FLOPS = 40e12  # of one that is not at hand
_SHARE_OF_MATMUL_RATE = 0.6
_COMPILE_SECONDS = 30


def job_seconds(params: Params, spec: Spec, phases: Phases) -> float:
    blocks = phases.blocks
    machine = blocks.machine
    if machine.elsewhere:
        rate = _ASSUMED_ACCELERATOR_FLOPS
    else:
        rate = _SHARE_OF_MATMUL_RATE * _first_matmul_rate(machine.compute)
    # CPU devices share their cores.
    rate *= jax.process_count() if machine.compute.on_cpu else machine.parallel.devices
    traffic = blocks.needs.in_banks(blocks.placement.experts_per_group).traffic
    moving = traffic / BYTES_PER_SECOND[blocks.placement.activations]
    computing = flops(params.architecture, spec) / rate
    return _COMPILE_SECONDS + computing + moving + phases.writing_seconds


def flops(architecture: Architecture, spec: Spec) -> float:
    """Those of the matmuls, two to a multiply-add.

    All samples are taken to have the full length.
    """
    workload = spec.workload
    blocks = [stage.blueprint for stage in architecture.chain.blocks]

    def forward(samples: int, length: int) -> int:
        head = architecture.width * architecture.vocab_size
        per_token = head + sum(_forward_multiply_adds(block, length) for block in blocks)
        return samples * length * per_token

    tokens = workload.count * workload.length
    total = sum(_block_multiply_adds(spec.method, x, tokens, workload.length) for x in blocks)
    total += forward(workload.written, workload.length)
    if spec.weighing is not None:
        # A walk forward and back takes as long as four forward, and weighing the solve three more.
        passes = 7 if spec.method.solves and spec.choices else 4
        total += forward(passes * spec.weighing.samples, workload.length)
    if spec.tuning is not None:
        tuning = spec.tuning.workload
        passes = 1 + 4 * tuning.passes  # the reference runs once
        total += forward(tuning.written + passes * tuning.count, tuning.length)
    return 2 * total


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


def _block_multiply_adds(method: Method, blueprint: Blueprint, tokens: int, length: int) -> float:
    # Both streams pass the block. Plain rounding has only the held-out samples in them.
    passes = 2 * method.validation if method.only_rounds else 2
    # Experts' targets are not stored, and are made again by each pass that needs them.
    target_passes = 0
    total = _ROUNDING * sum(math.prod(blueprint.shapes[name]) for name in blueprint.kernels)
    if method.annealing_steps is not None:
        total += _solve_multiply_adds(blueprint, tokens, method.annealing_steps)
        target_passes += 2
    if method.trains:
        passes += 3 * method.epochs
        target_passes += 1
    if method.solves and method.trains:
        passes += 1
    if blueprint.experts:
        passes += target_passes
    return total + passes * tokens * _forward_multiply_adds(blueprint, length)


def _forward_multiply_adds(blueprint: Blueprint, length: int) -> int:
    """For one token of a sample of that length."""
    shapes = [blueprint.shapes[kernel_of(layer)] for layer in blueprint.layers]
    width = shapes[0][0]
    total = sum(map(math.prod, shapes)) + blueprint.attentions * 2 * length * width
    if blueprint.experts:
        stacks = sum(math.prod(blueprint.shapes[name]) for name in blueprint.stacked)
        total += int(stacks * blueprint.experts.active_share)
    return total


def _solve_multiply_adds(blueprint: Blueprint, tokens: int, steps: int) -> int:
    """The moments, the widest inversions and the annealing."""
    total = 0
    for sublayer in blueprint.sublayers:
        for problems in sublayer.problems:
            is_two_sided = problems.writes or bool(sublayer.probed)
            for layers in problems.layers:
                shapes = [blueprint.shapes[kernel_of(layer)] for layer in layers]
                rows, columns = shapes[0]
                if problems.writes:
                    total += tokens * rows * (rows + columns) + 2 * rows**3
                else:
                    total += tokens * 2 * rows**2
                for _, columns in shapes:
                    # Where outputs are weighed, the annealing also runs twice as long.
                    per_weight = 2 * (rows + 2 * columns) if is_two_sided else rows
                    total += steps * rows * columns * per_weight
    if experts := blueprint.experts:
        count, width, _ = blueprint.shapes[kernel_of(experts.layers[0])]
        inner = experts.mlp_width
        total += tokens * experts.routing.per_token * (2 * width**2 + inner * (inner + width))
        total += count * (2 * width**3 + steps * width * inner * (6 * width + 2 * inner))
    return total
