"""Every move between memories. The CPU backend has the same memory kinds, so it runs the same code."""

from typing import Any

import jax
import numpy as np
from jax.sharding import SingleDeviceSharding

from jaxoff.filemap import release


def working_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def to_device(tree: Any) -> Any:
    return jax.device_put(tree, SingleDeviceSharding(working_device(), memory_kind="device"))


def to_host(tree: Any) -> Any:
    """To pinned memory, from which a transfer to the device overlaps with computation."""
    return jax.device_put(tree, SingleDeviceSharding(working_device(), memory_kind="pinned_host"))


def pin(tree: Any) -> Any:
    """`to_host` for weights that may be mapped: their file's pages are let go once they are read."""
    pinned = jax.block_until_ready(to_host(tree))
    release(tree)
    return pinned


def to_numpy(tree: Any) -> Any:
    """Copies, since on CPU a view would keep the device's buffer alive."""
    return jax.tree.map(np.array, jax.device_get(tree))
