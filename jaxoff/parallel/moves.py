"""Arrays onto devices and off them, also where other processes own some of the devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

Span = tuple[tuple[int, int], ...]  # a shard's start and stop in each dimension


def move_array(array: Any, sharding: Sharding) -> jax.Array:
    """Of a NumPy array, which every process must have, each device reads only its own slice."""
    if isinstance(array, jax.Array) and array.committed and array.sharding == sharding:
        return array
    if sharding.is_fully_addressable and not is_remote(array):
        return jax.device_put(array, sharding)
    if is_remote(array):
        if array.sharding.with_memory_kind(sharding.memory_kind) == sharding:
            return jax.device_put(array, sharding)
        if _spans_by_process(array.sharding, array.shape) == _spans_by_process(
            sharding, array.shape
        ):
            return assemble_shards(array.shape, sharding, local_shards(array).__getitem__)
    whole = to_numpy(array) if is_remote(array) else np.asarray(array)
    return assemble_shards(whole.shape, sharding, lambda span: whole[slices_of(span)])


def assemble_shards(
    shape: tuple[int, ...], sharding: Sharding, shard_at: Callable[[Span], Any]
) -> jax.Array:
    """With no word between processes."""
    shards = [
        jax.device_put(
            shard_at(_span(index, shape)),
            SingleDeviceSharding(device, memory_kind=sharding.memory_kind),
        )
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def local_spans(shape: tuple[int, ...], sharding: Sharding) -> list[Span]:
    """The parts that this process holds, each once."""
    return sorted(
        {_span(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()}
    )


def local_shards(array: jax.Array) -> dict[Span, jax.Array]:
    return {_span(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def slices_of(span: Span) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in span)


def is_remote(array: Any) -> bool:
    """Whether other processes hold a part of it."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def to_numpy(tree: Any) -> Any:
    """Whole arrays, in every process.

    Copies, since on CPU a view would keep the device's buffer alive.
    """
    return jax.tree.map(np.array, fetch_whole(tree))


def fetch_whole(tree: Any) -> Any:
    """`jax.device_get`, also for arrays that span processes, all of which must then call it."""

    def whole(leaf: Any) -> Any:
        if not is_remote(leaf):
            return leaf
        return leaf.addressable_data(0) if leaf.is_fully_replicated else all_gather(leaf)

    return jax.device_get(jax.tree.map(whole, tree))


def all_gather(array: Any) -> np.ndarray:
    """All of an array that spans processes, or each process's NumPy array one after another."""
    with ordered_collectives():
        return multihost_utils.process_allgather(array, tiled=True)


@contextmanager
def ordered_collectives() -> Iterator[None]:
    """Around collectives that may be on another mesh of the same devices than those before and
    after them.

    XLA's CPU backend has a queue for each device's own programs, and one for those on several local
    devices. The messages of two queues would cross on the connection that they share.
    """
    _drain_queues()
    yield
    _drain_queues()


def _drain_queues() -> None:
    """By a last program in each.

    To wait for arrays would miss the work whose result was dropped, or read in part.
    """
    if (
        jax.distributed.is_initialized()
        and jax.local_device_count() > 1
        and jax.local_devices()[0].platform == "cpu"
    ):
        jax.block_until_ready([_last_program(marker) for marker in _queue_markers()])


@cache
def _queue_markers() -> list[jax.Array]:
    devices = jax.local_devices()
    together = NamedSharding(Mesh(np.array(devices), "local"), PartitionSpec())
    return [jax.device_put(np.float32(0), place) for place in (*devices, together)]


_last_program = jax.jit(lambda marker: marker + 1)


def _span(index: Any, shape: tuple[int, ...]) -> Span:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def _spans_by_process(sharding: Any, shape: tuple[int, ...]) -> set[tuple[int, Span]]:
    return {
        (device.process_index, _span(at, shape))
        for device, at in sharding.devices_indices_map(shape).items()
    }
