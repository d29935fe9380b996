"""Placing the phases in which a model writes: for `generate`, and for its own calibration text."""

import math
from dataclasses import replace
from itertools import count

from jaxoff.core.errors import JaxoffError
from jaxoff.data.samples import OwnText, Workload
from jaxoff.fitting.own_text import Writing
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.decoding import is_resident, slots_for
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import BYTES_PER_SECOND

# Where a walk is cheap, a part with more rows or a larger cache would only take memory.
_ENOUGH_ROWS = 288
_CACHE_BYTES = 2**32


def place_decoding(
    machine: Machine, params: Params, rows: int, prompt_length: int, length: int
) -> Run:
    """`length` counts the new tokens too.

    Weights that each step would unpack are unpacked once, if there is room.
    """
    footprint = Footprint.of(machine, params, rows, slots_for(length))
    needs = footprint.generation(prompt_length)
    run = Run.place(machine, needs)
    if not is_resident(run.placement):
        return run
    try:
        roomier = Run.place(machine, replace(needs, unpacked=footprint.unpacked_bytes))
    except JaxoffError:
        return run
    return roomier if roomier.placement == run.placement else run


def place_writing(machine: Machine, params: Params, workload: Workload) -> Writing | None:
    """None if the model writes none of the samples.

    Each token of a part takes a walk over all the weights, which speaks for large parts. But a
    large part's cache may have to wait off the device.
    """
    own = workload.own
    if own is None:
        return None
    architecture = params.architecture
    machine = replace(machine, compute=machine.compute.for_sampling(architecture.width))
    enough_rows = _enough_rows(architecture, own.length, machine.compute.cache_dtype.itemsize)
    options: list[Writing] = []
    for halvings in count():
        rows = math.ceil(own.count / 2**halvings)
        try:
            option = _writing(machine, params, own, rows)
        except JaxoffError:
            if rows == 1 and not options:
                raise
        else:
            if rows <= enough_rows or not _walks_cheaply(option.run):
                options.append(option)
        if rows == 1 or (options and options[-1].run.placement.activations == "device"):
            break
    return min(options, key=lambda option: option.moving_seconds)


def _writing(machine: Machine, params: Params, own: OwnText, rows: int) -> Writing:
    run = place_decoding(machine, params, rows, 1, own.length)
    tier = run.placement.weights
    if run.compute.on_cpu and tier == "device":
        tier = "host"
    per_step = run.needs.weights / BYTES_PER_SECOND[tier]
    if run.placement.activations != "device":
        # A cache that waits off the device comes and goes for every token.
        per_step += run.needs.activations / BYTES_PER_SECOND[run.placement.activations]
    return Writing(run, rows, math.ceil(own.count / rows) * own.length * per_step)


def _walks_cheaply(run: Run) -> bool:
    """Whether bringing the weights takes less time than multiplying by them, for enough rows."""
    return run.compute.on_cpu or run.placement.weights == "device"


def _enough_rows(architecture: Architecture, length: int, itemsize: int) -> int:
    per_row = architecture.sizes.cache_bytes(length, itemsize) * len(architecture.chain.blocks)
    return max(min(_ENOUGH_ROWS, _CACHE_BYTES // per_row), 1)
