"""Arrays onto devices and off them, also where other processes own some of the devices."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Sharding, SingleDeviceSharding

Span = tuple[tuple[int, int], ...]  # a shard's start and stop in each dimension


def moved(array: Any, sharding: Sharding) -> jax.Array:
    """Of a NumPy array, which every process must have, each device reads only its own slice."""
    if isinstance(array, jax.Array) and array.committed and array.sharding == sharding:
        return array
    if sharding.is_fully_addressable and not is_remote(array):
        return jax.device_put(array, sharding)
    if is_remote(array):
        if array.sharding.with_memory_kind(sharding.memory_kind) == sharding:
            return jax.device_put(array, sharding)
        if _spans_by_process(array.sharding, array.shape) == _spans_by_process(sharding, array.shape):
            return assembled(array.shape, sharding, local_shards(array).__getitem__)
    whole = to_numpy(array) if is_remote(array) else np.asarray(array)
    return assembled(whole.shape, sharding, lambda span: whole[slices_of(span)])


def assembled(shape: tuple[int, ...], sharding: Sharding, shard_at: Callable[[Span], Any]) -> jax.Array:
    """With no word between processes."""
    shards = [
        jax.device_put(shard_at(_span(index, shape)), SingleDeviceSharding(device, memory_kind=sharding.memory_kind))
        for device, index in sharding.addressable_devices_indices_map(shape).items()
    ]
    return jax.make_array_from_single_device_arrays(shape, sharding, shards)


def local_spans(shape: tuple[int, ...], sharding: Sharding) -> list[Span]:
    """The parts that this process holds, each once."""
    return sorted({_span(index, shape) for index in sharding.addressable_devices_indices_map(shape).values()})


def local_shards(array: jax.Array) -> dict[Span, jax.Array]:
    return {_span(shard.index, array.shape): shard.data for shard in array.addressable_shards}


def slices_of(span: Span) -> tuple[slice, ...]:
    return tuple(slice(*ends) for ends in span)


def is_remote(array: Any) -> bool:
    """Whether other processes hold a part of it."""
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def to_numpy(tree: Any) -> Any:
    """Whole arrays, in every process. Copies, since on CPU a view would keep the device's buffer alive."""
    return jax.tree.map(np.array, fetched(tree))


def fetched(tree: Any) -> Any:
    """`jax.device_get`, also for arrays that span processes, all of which must then call it."""

    def gathered(leaf: Any) -> Any:
        if not is_remote(leaf):
            return leaf
        return leaf.addressable_data(0) if leaf.is_fully_replicated else multihost_utils.process_allgather(leaf, True)

    return jax.device_get(jax.tree.map(gathered, tree))


def settle() -> None:
    """Wait for all work under way, before collectives on another mesh of the same devices.

    XLA's CPU backend orders programs on one local device apart from those on several. Their messages then
    cross on the connection that they share.
    """
    if jax.distributed.is_initialized() and jax.default_backend() == "cpu":
        jax.block_until_ready([array for array in jax.live_arrays() if is_remote(array) and not array.is_deleted()])


def _span(index: Any, shape: tuple[int, ...]) -> Span:
    return tuple(part.indices(length)[:2] for part, length in zip(index, shape, strict=True))


def _spans_by_process(sharding: Any, shape: tuple[int, ...]) -> set[tuple[int, Span]]:
    return {(device.process_index, _span(at, shape)) for device, at in sharding.devices_indices_map(shape).items()}
