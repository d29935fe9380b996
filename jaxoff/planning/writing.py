"""Placing the phases in which a model writes: for `generate`, and for its own calibration text."""

import math
import warnings
from dataclasses import replace
from itertools import count

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.sizes import format_seconds
from jaxoff.data.samples import OwnText, Workload
from jaxoff.fitting.own_text import Writing
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.decoding import is_resident, slots_for
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run
from jaxoff.runtime.tiers import BYTES_PER_SECOND

_ROWS_PER_ROUND = 288
_CACHE_BYTES = 2**32  # this bounds the rows of a round too
_AFFORDABLE_BYTES = 10**13  # of weights that are read: a quarter of an hour from the host
_SECONDS_FOR_WARNING = 3600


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
    """None if the model writes none of the samples. Warns if the writing takes hours.

    A round is written in parts where that keeps its cache on the device, and saves time.
    """
    own = workload.own
    if own is None:
        return None
    architecture = params.architecture
    machine = replace(machine, compute=machine.compute.for_sampling(architecture.width))
    most_rows = _most_rows(architecture, own.length, machine.compute.cache_dtype.itemsize)
    rounds = math.ceil(own.count / most_rows)
    per_round = math.ceil(own.count / rounds)
    options: list[Writing] = []
    for halvings in count():
        rows = math.ceil(per_round / 2**halvings)
        try:
            options.append(_writing(machine, params, own, per_round, rows))
        except JaxoffError:
            if rows == 1 and not options:
                raise
        if rows == 1 or (options and options[-1].run.placement.activations == "device"):
            break
    writing = min(options, key=lambda option: option.seconds)
    if writing.reading_seconds > _SECONDS_FOR_WARNING:
        remedy = "Pass data (--data FILE) and" if workload.given is None else "Pass"
        warnings.warn(
            f"With its weights on {writing.run.placement.weights}, the model may take "
            f"{format_seconds(writing.reading_seconds)} to write its own calibration text. "
            f"{remedy} own_share=0 (--own-share 0) instead.",
            JaxoffWarning,
            stacklevel=1,  # one place, so that a plan and its run warn once
        )
    return writing


def affordable_texts(params: Params, length: int) -> int:
    """How many are soon written even if the weights wait off the device.

    The hardware has no say in it, since it decides the samples.
    """
    rounds = _AFFORDABLE_BYTES // (length * params.nbytes)
    return rounds * _most_rows(params.architecture, length, itemsize=2)


def _writing(machine: Machine, params: Params, own: OwnText, per_round: int, rows: int) -> Writing:
    run = place_decoding(machine, params, rows, 1, own.length)
    steps = math.ceil(own.count / per_round) * math.ceil(per_round / rows) * own.length
    tier = run.placement.weights
    if run.compute.on_cpu and tier == "device":
        tier = "host"
    reading = steps * run.needs.weights / BYTES_PER_SECOND[tier]
    seconds = reading
    if run.placement.activations != "device":
        # A cache that waits off the device comes and goes for every token.
        seconds += steps * run.needs.activations / BYTES_PER_SECOND[run.placement.activations]
    return Writing(run, per_round, rows, reading, seconds)


def _most_rows(architecture: Architecture, length: int, itemsize: int) -> int:
    per_row = architecture.sizes.cache_bytes(length, itemsize) * len(architecture.chain.blocks)
    return max(min(_ROWS_PER_ROUND, _CACHE_BYTES // per_row), 1)
