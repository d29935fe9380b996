"""The one table from logical axes to mesh axes, and the partitions that follow from it."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxoff.models.parts.sublayer import Axis

MESH_AXES = {
    "heads": "tensor",
    "kv_heads": "tensor",
    "mlp": "tensor",
    "experts": "tensor",
    "vocabulary": "tensor",
}
Sizes = Mapping[str, int]  # of the mesh's axes


def shard_count(axis: Axis | None, sizes: Sizes) -> int:
    """Into how many parts a dimension is split. Heads are never cut, and nothing is padded."""
    if axis is None:
        return 1
    size = sizes[MESH_AXES[axis.name]]
    return 1 if axis.units % size else size


def weight_partition(
    axes: Sequence[Axis | None], shape: Sequence[int], sizes: Sizes
) -> PartitionSpec:
    """For a weight, or for its codes, scales or zero points, whose fewer rows may not divide."""
    return _partition(
        MESH_AXES[axis.name]
        if axis and shard_count(axis, sizes) > 1 and length % shard_count(axis, sizes) == 0
        else None
        for axis, length in zip(axes, shape, strict=False)
    )


def batch_partition(shape: Sequence[int], sizes: Sizes) -> PartitionSpec:
    """By samples, or else by tokens: the batch size is part of the recipe, and must not follow the
    devices.
    """
    dividing = [
        dimension for dimension, length in enumerate(shape[:2]) if length % sizes["data"] == 0
    ]
    return _partition([*[None] * dividing[0], "data"] if dividing and sizes["data"] > 1 else [])


def split_tokens(tokens: jax.Array, parts: int) -> jax.Array:
    """[batch, length, ...] -> [parts, tokens, ...], as `batch_partition` has them.

    Zeros fill the last part.
    """
    rest = tokens.shape[2:]
    tokens = (tokens.swapaxes(0, 1) if len(tokens) % parts else tokens).reshape(-1, *rest)
    return jnp.pad(tokens, [(0, -len(tokens) % parts), *[(0, 0)] * len(rest)]).reshape(
        parts, -1, *rest
    )


def constrain_batch(flow: Any) -> Any:
    """Under `jit`: the flow as stores hold it, so that each stage's output suits the next one's
    compilation.
    """
    mesh = traced_mesh(flow)
    if mesh is None:
        return flow
    shardings = jax.tree.map(
        lambda leaf: NamedSharding(mesh, batch_partition(leaf.shape, mesh.shape)), flow
    )
    return jax.lax.with_sharding_constraint(flow, shardings)


def constrain_weights(axes: Mapping[str, Sequence[Axis | None]], tree: Any) -> Any:
    """Under `jit`: each array that is filed under a weight's name, at any depth, split like that
    weight.
    """
    mesh = traced_mesh(tree)

    def split(path: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
        named = (axes[key.key] for key in path if getattr(key, "key", None) in axes)
        partition = weight_partition(next(named, ()), leaf.shape, mesh.shape)
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(mesh, partition))

    return tree if mesh is None else jax.tree.map_with_path(split, tree)


def traced_mesh(tree: Any) -> Any:
    """None on one device, and on a caller's own kind of mesh."""
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    ours = (("data", "tensor"), (AxisType.Auto, AxisType.Auto))
    return next((mesh for mesh in meshes if (mesh.axis_names, mesh.axis_types) == ours), None)


def _partition(entries: Any) -> PartitionSpec:
    """Without trailing Nones, as `jit` writes them, so that equal partitions compare equal."""
    entries = list(entries)
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)
