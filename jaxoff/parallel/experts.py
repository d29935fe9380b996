"""Experts among devices: each device has some of them whole, and sees all the tokens."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxoff.models.parts.experts import bank_size
from jaxoff.parallel.table import Sizes, traced_mesh


def expert_axes(count: int, sizes: Sizes) -> tuple[str, ...]:
    """The mesh's axes that share the work on so many experts."""
    choices = (("tensor", "data"), ("tensor",), ("data",))
    return next(
        (axes for axes in choices if count % math.prod(sizes[axis] for axis in axes) == 0), ()
    )


def across_experts(function: Callable[..., Any], stacked: Any, first: Any, *shared: Any) -> Any:
    """Under `jit`: `function(stacked, first, *shared)`, on each device for its own experts.

    `first` is the number of the first expert. The devices' results are joined along their leading
    axis.
    """
    mesh = traced_mesh(stacked)
    if mesh is None or mesh.size == 1:
        return function(stacked, first, *shared)
    axes = expert_axes(bank_size(stacked), mesh.shape)

    def on_device(own: Any, first: jax.Array, shared: Any) -> Any:
        return function(
            own, first + bank_size(own) * (jax.lax.axis_index(axes) if axes else 0), *shared
        )

    split = PartitionSpec(axes or None)
    whole = PartitionSpec()
    mapped = jax.shard_map(
        on_device, mesh=mesh, in_specs=(split, whole, whole), out_specs=split, check_vma=False
    )
    return mapped(stacked, first, shared)


def map_experts(function: Callable[..., Any], stacked: Any, *shared: Any) -> Any:
    """Under `jit`: `function(*shared, expert)` for each slice of `stacked`, with stacked results.

    Each device takes its experts one after another, so that only one needs scratch memory.
    """

    def on_device(own: Any, first: jax.Array, *shared: Any) -> Any:
        return jax.lax.map(partial(function, *shared), own)

    return across_experts(on_device, stacked, 0, *shared)
