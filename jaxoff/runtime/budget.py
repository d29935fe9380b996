"""How much memory there is, and the fastest placement that stays within it."""

import ctypes
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import jax
import psutil

from jaxoff.core.cards import PINNED_LIMIT
from jaxoff.core.config import Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import format_bytes, parse_bytes
from jaxoff.parallel import hosts
from jaxoff.parallel.experts import expert_axes
from jaxoff.parallel.submesh import working_device
from jaxoff.runtime.spill import CHUNK_BYTES
from jaxoff.runtime.tiers import Placement

RUNTIME_BYTES = 900 * 10**6  # Python, JAX, XLA's compiler and Orbax
# Three stores being read, each a chunk ahead, one being written, and Orbax's copies.
_SPILL_BUFFERS = 10 * CHUNK_BYTES
# Of memory that was found rather than given: allocators fragment, and others want some too.
_HEADROOM = 0.9
_DEVICES_PER_HOST = 8  # assumed of a machine that is not at hand
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


@dataclass(frozen=True)
class ExpertNeeds:
    """Of a block's routed experts, which move and are worked on in banks.

    Bytes are one device's.
    """

    count: int
    weights: int  # of each
    working: int = 0  # on the device for each expert of the bank in work
    fixed: int = 0  # and beside that, whatever the bank's size
    stored: int = 0  # more activations for each bank that a block is cut into
    rows: int = 0  # that the experts read by token: one process's, on the host or on disk
    row_traffic: int = 0  # into those and out of them, over the whole job

    def bank_sizes(self, most: int | str, parallel: Parallel) -> list[int]:
        """From the largest down.

        Banks are equal, and as many devices as possible have equal parts of each.
        """
        sizes = {"tensor": parallel.tensor, "data": parallel.data}
        least = math.prod(sizes[axis] for axis in expert_axes(self.count, sizes))
        most = self.count if isinstance(most, str) else max(most, least)
        return [size for size in range(most, 0, -1) if self.count % size == 0 == size % least]


@dataclass(frozen=True)
class Needs:
    """A job's bytes, before anything is placed.

    Those of weights and activations are one device's.
    """

    parallel: Parallel
    working: int  # on the device while one block is in work, beside the stream of weights
    block: int  # the largest block's weights without its routed experts, or piece of the head
    blocks: int
    weights: int  # all that would be placed
    activations: int = 0  # all stores at their fullest
    # More on the device where the weights stay there, as for the stages of a pipeline.
    overlapping: int = 0
    # In place of `working`, at a time when the visiting block's weights have left the device.
    fitting: int = 0
    unpacked: int = 0  # dense copies of weights that stay there, which only save time
    host: int = 0  # on the host wherever the rest is
    pinned: int = 0  # the same, in pinned memory
    disk: int = 0  # the journal
    last_entry: int = 0  # of the journal: it comes once the stores have shrunk
    traffic: int = 0  # into the stores and out of them, over the whole job
    repeated: bool = False  # each weight is needed many times
    experts: ExpertNeeds | None = None

    def in_banks(self, size: int) -> "Needs":
        """With the routed experts counted in."""
        if (experts := self.experts) is None:
            return self
        banks = experts.count // size
        bank = size * experts.weights
        block = self.block + bank if banks == 1 else max(self.block, bank)
        return replace(
            self,
            working=max(self.working, experts.fixed + size * experts.working),
            fitting=self.fitting + block - self.block,  # a bank stays, or the next one comes
            block=block,
            blocks=self.blocks if banks == 1 else self.blocks * (banks + 1),
            activations=self.activations + banks * experts.stored,
            host=self.host + bank,  # while it is stacked
            experts=None,
        )


@dataclass(frozen=True)
class Usage:
    device: int
    host: int  # the resident memory of the process. On CPU that includes the device's.
    disk: int
    pinned: int


def usage_of(
    needs: Needs, placement: Placement, on_cpu: bool, returns_memory: bool, devices: int
) -> Usage:
    """`devices` are those of one process."""
    rows = needs.experts.rows if needs.experts else 0
    needs = needs.in_banks(placement.experts_per_group)
    held = dict.fromkeys(("device", "host", "disk"), 0)
    held[placement.activations] += needs.activations
    # The devices that share a layer spill one copy.
    held["disk"] *= max(devices // needs.parallel.tensor, 1)
    buffers = min(_SPILL_BUFFERS, 2 * held["disk"])
    if placement.weights != "disk":
        held[placement.weights] += needs.weights
    if placement.weights == "device":
        held["device"] += needs.overlapping + needs.unpacked
    if placement.weights != "device":
        held["device"] += needs.block * min(
            placement.blocks_per_group * (1 + placement.prefetch), needs.blocks
        )
    # The block in flight: its file's pages, and its pinned copy.
    held["host"] += needs.pinned + 2 * needs.block
    working = max(needs.working, needs.fitting - needs.block * (placement.weights != "device"))
    device = working + held["device"]
    retained = working if on_cpu and not returns_memory else 0  # see `return_freed_memory`
    pinned = buffers + devices * held["host"]
    # An accelerator's pool of pinned memory grows by doubling, up to its limit, and never shrinks.
    pool = pinned if on_cpu else max(min(2 ** pinned.bit_length(), _pinned_limit()), pinned)
    host = RUNTIME_BYTES + needs.host + pool + devices * (on_cpu * device + retained)
    if placement.rows_on_disk:
        held["disk"] += rows
    else:
        host += rows
    return Usage(device, host, needs.disk + max(held["disk"] - needs.last_entry, 0), pinned)


def _pinned_limit() -> int:
    return int(float(os.environ.get(PINNED_LIMIT, 64)) * 2**30)


def place(
    needs: Needs, offload: Offload, on_cpu: bool, elsewhere: bool, failed_at: Mapping[str, int]
) -> tuple[Placement, Usage]:
    """`elsewhere`: on another machine than this one, of which only the given budgets are known.

    `failed_at` has, by a field of `Usage`, a figure at which that memory ran out.
    """
    devices = needs.parallel.devices
    devices = min(devices, _DEVICES_PER_HOST) if elsewhere else devices // jax.process_count()
    found_device, found_host = (math.inf, math.inf) if elsewhere else _found_memory()
    given_device = math.inf if offload.device_memory is None else parse_bytes(offload.device_memory)
    # No budget reaches past the device's pool.
    device_budget = min(
        given_device, found_device / (1 if offload.device_memory is None else _HEADROOM)
    )
    host_budget = found_host if offload.host_memory is None else parse_bytes(offload.host_memory)

    # A walk that needs each weight once gains nothing by copying them all first: prefetch hides the
    # reads. But the stages of a pipeline work at the same time only if they all keep their weights.
    weight_tiers: tuple[str, ...] = ("device", "disk") if needs.parallel.pipeline > 1 else ("disk",)
    weight_tiers = ("device", "host", "disk") if needs.repeated else weight_tiers
    placements = [
        Placement(weights, tier, offload.blocks_per_group, prefetch, needs.parallel, bank, on_disk)
        for weights, (tier, on_disk), bank, prefetch in product(
            weight_tiers if offload.weights == "auto" else [offload.weights],
            _activation_tiers(needs, offload),
            needs.experts.bank_sizes(offload.experts_per_group, needs.parallel)
            if needs.experts
            else [0],
            (True, False) if offload.prefetch == "auto" else [bool(offload.prefetch)],
        )
    ]
    returns_memory = offload.host_memory is not None
    options = [
        (placement, usage_of(needs, placement, on_cpu, returns_memory, devices))
        for placement in placements
    ]
    options = [
        option
        for option in options
        if all(getattr(option[1], name) < at for name, at in failed_at.items())
    ]
    pool = _pinned_limit()
    options = [(placement, usage) for placement, usage in options if on_cpu or usage.pinned <= pool]
    if not options:
        raise JaxoffError(
            f"The job would pin more than JAX's {format_bytes(pool)}. Use the disk, or raise "
            f"{PINNED_LIMIT}."
        )
    within_device = [
        (placement, usage) for placement, usage in options if usage.device <= device_budget
    ]
    if not within_device:
        least = min(usage.device for _, usage in options)
        raise _refusal("device", least, device_budget, device_budget < given_device)
    for placement, usage in within_device:
        if usage.host <= host_budget:
            return placement, usage
    raise _refusal(
        "host",
        min(usage.host for _, usage in within_device),
        host_budget,
        offload.host_memory is None,
    )


def _activation_tiers(needs: Needs, offload: Offload) -> list[tuple[str, bool]]:
    """The fastest first, each with whether the experts' rows are on disk too."""
    has_rows = bool(needs.experts and needs.experts.rows)
    if offload.activations != "auto":
        return [(offload.activations, has_rows and offload.activations == "disk")]
    return [("device", False), ("host", False), ("disk", False), *[("disk", True)] * has_rows]


def _refusal(memory: str, least: int, budget: float, found: bool) -> JaxoffError:
    smallest = f"{math.ceil(least / 2**20)}MiB"
    has = (
        f"only {format_bytes(budget)} is free"
        if found
        else f"{memory}_memory is {format_bytes(budget)}"
    )
    return JaxoffError(
        f"The job needs {format_bytes(least)} of {memory} memory, and {has}. The smallest budget "
        f"that works is {smallest} (--{memory}-memory). Shorter samples, smaller batches and "
        "tiers left at 'auto' need less."
    )


def _found_memory() -> tuple[float, float]:
    """What this process may use in all, on the device and on the host."""
    host = psutil.virtual_memory().available + min(
        psutil.Process().memory_info().rss, RUNTIME_BYTES
    )
    # In a container.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            host = min(host, int(Path(limit).read_text()))
    stats = working_device().memory_stats() or {}
    device = stats.get("bytes_limit", math.inf) - stats.get("bytes_in_use", 0)
    # All the processes must choose one placement, so the one with the least decides.
    device, host = map(min, zip(*hosts.gather_values([device, host]), strict=True))
    return _HEADROOM * device, _HEADROOM * host


def return_freed_memory() -> None:
    """Have glibc hand large freed blocks back. Otherwise each thread's heap keeps its own peak for
    good.

    This is process-wide and costs page faults, so it is done only where the caller set a host
    budget.
    """
    _mallopt(_M_MMAP_THRESHOLD, 2**20)


def return_freed_chunks() -> None:
    """The same for spill's chunks alone, which costs little time.

    Orbax's threads would each keep several.
    """
    _mallopt(_M_ARENA_MAX, 1)
    _mallopt(_M_MMAP_THRESHOLD, CHUNK_BYTES // 2)
    # Setting the one above stops glibc from raising this itself.
    _mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def trim_heap() -> None:
    """Hand back what glibc has kept of freed memory so far, which otherwise grows with the depth.

    Unlike the two above, this changes no setting of the process.
    """
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def _mallopt(parameter: int, value: int) -> None:
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).mallopt(parameter, value)
