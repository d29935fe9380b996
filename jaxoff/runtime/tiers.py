"""Every move between memories.

The CPU backend has the same memory kinds, so it makes the same moves.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
from jax.sharding import SingleDeviceSharding

from jaxoff.core.filemap import read_mapped
from jaxoff.core.parallel import Parallel
from jaxoff.parallel.pipeline import dispatch_ahead
from jaxoff.parallel.submesh import DEVICE, PINNED, working_device

Item = TypeVar("Item")
Result = TypeVar("Result")
# Assumed, between each tier and the device.
BYTES_PER_SECOND = {"device": 500e9, "host": 10e9, "disk": 2e9}


@dataclass(frozen=True)
class Placement:
    """An `Offload` with every "auto" decided, and the devices.

    A tier is "device", "host" or "disk".
    """

    weights: str
    activations: str
    blocks_per_group: int
    prefetch: bool
    parallel: Parallel
    experts_per_group: int = 0  # of a model that has routed experts
    rows_on_disk: bool = False  # those that routed experts read by token, or else on the host

    def __str__(self) -> str:
        group = "1 block" if self.blocks_per_group == 1 else f"{self.blocks_per_group} blocks"
        group += f" in banks of {self.experts_per_group} experts" * bool(self.experts_per_group)
        prefetch = "with" if self.prefetch else "without"
        return (
            f"weights on {self.weights}, activations on {self.activations}, {group} at a time, "
            f"{prefetch} prefetch"
        )


def to_device(tree: Any) -> Any:
    """Each array stays on the devices that it has.

    A `Submesh` gives them to those that have none.
    """
    return _in_memory(DEVICE, tree)


def to_host(tree: Any) -> Any:
    """To pinned memory, from which a transfer to the device overlaps with computation."""
    return _in_memory(PINNED, tree)


def _in_memory(kind: str, tree: Any) -> Any:
    def sharding(leaf: Any) -> Any:
        own = (
            leaf.sharding if isinstance(leaf, jax.Array) else SingleDeviceSharding(working_device())
        )
        return own.with_memory_kind(kind)

    return jax.device_put(tree, jax.tree.map(sharding, tree))


def read_in(move: Callable[[Any], Any], tree: Any) -> Any:
    """`move` for weights that may be mapped: it gets a checked copy, so that no array aliases their
    file.
    """
    return jax.block_until_ready(move(read_mapped(tree)))


def prefetch_map(
    fetch: Callable[[Item], Result], items: Iterable[Item], enabled: bool
) -> Iterator[Result]:
    """`map(fetch, items)`, with the next item fetched in a thread while the caller works on this
    one.
    """
    if not enabled:
        yield from map(fetch, items)
        return
    device = working_device()

    def fetch_there(item: Item) -> Result:
        with jax.default_device(device):  # the caller's choice is local to its thread
            return fetch(item)

    with ThreadPoolExecutor(1, "jaxoff-prefetch") as thread:
        yield from map(
            Future.result, dispatch_ahead((thread.submit(fetch_there, item) for item in items), 2)
        )
