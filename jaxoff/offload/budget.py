"""How much memory there is, and the fastest placement that stays within it."""

import ctypes
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import psutil

from jaxoff.config import Offload
from jaxoff.errors import JaxoffError
from jaxoff.offload.spill import CHUNK_BYTES
from jaxoff.offload.tiers import Placement, working_device
from jaxoff.sizes import format_bytes, parse_bytes

RUNTIME_BYTES = 900 * 10**6  # Python, JAX, XLA's compiler and Orbax
_SPILL_BUFFERS = 8 * CHUNK_BYTES  # two stores being read, each a chunk ahead, one being written, and Orbax's copies
_HEADROOM = 0.9  # of memory that was found rather than given: allocators fragment, and others want some too
_PINNED_POOL = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


@dataclass(frozen=True)
class Needs:
    """A job's bytes, before anything is placed."""

    working: int  # on the device while one block is in work, beside the stream of weights
    block: int  # the largest block's weights, or piece of the head
    blocks: int
    weights: int  # all that would be placed
    activations: int = 0  # all stores at their fullest
    host: int = 0  # on the host wherever the rest is
    disk: int = 0  # the journal
    last_entry: int = 0  # of the journal: it comes once the stores have shrunk
    repeated: bool = False  # each weight is needed many times


@dataclass(frozen=True)
class Usage:
    device: int
    host: int  # the resident memory of the process. On CPU that includes the device's.
    disk: int
    pinned: int


def usage_of(needs: Needs, placement: Placement, on_cpu: bool, returns_memory: bool) -> Usage:
    held = dict.fromkeys(("device", "host", "disk"), 0)
    held[placement.activations] += needs.activations
    if placement.activations == "disk" and needs.activations:
        held["host"] += min(_SPILL_BUFFERS, 2 * needs.activations)
    if placement.weights != "disk":
        held[placement.weights] += needs.weights
    if placement.weights != "device":
        held["device"] += needs.block * min(placement.blocks_per_group * (1 + placement.prefetch), needs.blocks)
    held["host"] += 2 * needs.block  # the one in flight: its file's pages, and its pinned copy
    device = needs.working + held["device"]
    retained = needs.working if on_cpu and not returns_memory else 0  # see `return_freed_memory`
    return Usage(
        device,
        RUNTIME_BYTES + needs.host + held["host"] + on_cpu * device + retained,
        needs.disk + max(held["disk"] - needs.last_entry, 0),
        held["host"],
    )


def place(needs: Needs, offload: Offload, accelerator: bool | None = None) -> tuple[Placement, Usage]:
    """`accelerator` plans for another machine than this one, of which only the given budgets are known."""
    on_cpu = working_device().platform == "cpu" if accelerator is None else not accelerator
    found_device, found_host = _found_memory() if accelerator is None else (math.inf, math.inf)
    device_budget = found_device if offload.device_memory is None else parse_bytes(offload.device_memory)
    host_budget = found_host if offload.host_memory is None else parse_bytes(offload.host_memory)

    # A walk that needs each weight once gains nothing by copying them all first: prefetch hides the reads.
    weight_tiers = ("device", "host", "disk") if needs.repeated else ("disk",)
    placements = [
        Placement(weights, activations, offload.blocks_per_group, prefetch)
        for weights, activations, prefetch in product(
            weight_tiers if offload.weights == "auto" else [offload.weights],
            ("device", "host", "disk") if offload.activations == "auto" else [offload.activations],
            (True, False) if offload.prefetch == "auto" else [bool(offload.prefetch)],
        )
    ]
    options = [
        (placement, usage_of(needs, placement, on_cpu, offload.host_memory is not None)) for placement in placements
    ]
    pool = float(os.environ.get(_PINNED_POOL, 64)) * 2**30
    options = [option for option in options if on_cpu or option[1].pinned <= pool]
    if not options:
        raise JaxoffError(
            f"The job would pin more than JAX's {format_bytes(pool)}. Use the disk, or raise {_PINNED_POOL}."
        )
    within_device = [option for option in options if option[1].device <= device_budget]
    if not within_device:
        least = min(usage.device for _, usage in options)
        raise _refusal("device", least, device_budget, offload.device_memory is None)
    for placement, usage in within_device:
        if usage.host <= host_budget:
            return placement, usage
    raise _refusal("host", min(usage.host for _, usage in within_device), host_budget, offload.host_memory is None)


def _refusal(memory: str, least: int, budget: float, found: bool) -> JaxoffError:
    smallest = f"{math.ceil(least / 2**20)}MiB"
    has = f"only {format_bytes(budget)} is free" if found else f"{memory}_memory is {format_bytes(budget)}"
    return JaxoffError(
        f"The job needs {format_bytes(least)} of {memory} memory, and {has}. The smallest budget that works is "
        f"{smallest} (--{memory}-memory). Shorter samples, smaller batches and tiers left at 'auto' need less."
    )


def _found_memory() -> tuple[float, float]:
    """What this process may use in all, on the device and on the host."""
    host = psutil.virtual_memory().available + min(psutil.Process().memory_info().rss, RUNTIME_BYTES)
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # in a container
        with suppress(OSError, ValueError):
            host = min(host, int(Path(limit).read_text()))
    stats = working_device().memory_stats() or {}
    return _HEADROOM * (stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)), _HEADROOM * host


def return_freed_memory() -> None:
    """Have glibc hand large freed blocks back. Otherwise each thread's heap keeps its own peak for good.

    This is process-wide and costs page faults, so it is done only where the caller set a host budget.
    """
    _mallopt(_M_MMAP_THRESHOLD, 2**20)


def return_freed_chunks() -> None:
    """The same for spill's chunks alone, which costs little time. Orbax's threads would each keep several."""
    _mallopt(_M_ARENA_MAX, 1)
    _mallopt(_M_MMAP_THRESHOLD, CHUNK_BYTES // 2)
    _mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)  # setting the one above stops glibc from raising this itself


def _mallopt(parameter: int, value: int) -> None:
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(parameter, value)
