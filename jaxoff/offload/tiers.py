"""Every move between memories. The CPU backend has the same memory kinds, so it runs the same code."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from jaxoff.filemap import release

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Placement:
    """An `Offload` with every "auto" decided. A tier is "device", "host" or "disk"."""

    weights: str
    activations: str
    blocks_per_group: int
    prefetch: bool

    def __str__(self) -> str:
        group = "1 block" if self.blocks_per_group == 1 else f"{self.blocks_per_group} blocks"
        prefetch = "with" if self.prefetch else "without"
        return f"weights on {self.weights}, activations on {self.activations}, {group} at a time, {prefetch} prefetch"


def working_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, SingleDeviceSharding(working_device(), memory_kind="device"))


def to_host(tree: Any) -> Any:
    """To pinned memory, from which a transfer to the device overlaps with computation."""
    return jax.device_put(tree, SingleDeviceSharding(working_device(), memory_kind="pinned_host"))


def read_in(move: Callable[[Any], Any], tree: Any) -> Any:
    """`move` for weights that may be mapped: their file's pages are let go once they are read."""
    moved = jax.block_until_ready(move(tree))
    release(tree)
    return moved


def to_numpy(tree: Any) -> Any:
    """Copies, since on CPU a view would keep the device's buffer alive."""
    return jax.tree.map(np.array, jax.device_get(tree))


def one_ahead(fetch: Callable[[Item], Result], items: Iterable[Item], enabled: bool) -> Iterator[Result]:
    """`map(fetch, items)`, with the next item fetched in a thread while the caller works on this one."""
    if not enabled:
        yield from map(fetch, items)
        return
    device = working_device()

    def fetch_there(item: Item) -> Result:
        with jax.default_device(device):  # the caller's choice is local to its thread
            return fetch(item)

    with ThreadPoolExecutor(1, "jaxoff-prefetch") as thread:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(thread.submit(fetch_there, item))
            if len(pending) > 1:
                yield pending.popleft().result()
        if pending:
            yield pending.popleft().result()
