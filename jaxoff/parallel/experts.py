"""Experts among devices: each device has some of them whole."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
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
        if bank_size(own) > 1:
            return jax.lax.map(partial(function, *shared), own)
        # Without a loop, XLA can update a donated argument in place.
        result = function(*shared, jax.tree.map(lambda each: each[0], own))
        return jax.tree.map(lambda each: each[None], result)

    return across_experts(on_device, stacked, 0, *shared)


def in_turns(stacked: Any, first: int, sizes: Sizes) -> Iterator[tuple[np.ndarray, Any]]:
    """A bank, with one expert for each device at a time: their numbers, and their stacks."""
    count = bank_size(stacked)
    turns = count // math.prod(sizes[axis] for axis in expert_axes(count, sizes))
    for turn in range(turns):
        yield first + np.arange(turn, count, turns), _take_turn(stacked, turn)


@jax.jit
def _take_turn(stacked: Any, turn: jax.Array) -> Any:
    def on_device(own: Any, first: jax.Array, turn: jax.Array) -> Any:
        return jax.tree.map(lambda each: jax.lax.dynamic_slice_in_dim(each, turn, 1), own)

    return across_experts(on_device, stacked, 0, turn)
