"""The devices on which a stage runs, and how its weights and batches lie on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxoff.core.parallel import AXES, Parallel
from jaxoff.models.names import Leaves
from jaxoff.models.parts.sublayer import Axis
from jaxoff.models.stage import Blueprint, stack_experts
from jaxoff.parallel.experts import expert_axes
from jaxoff.parallel.moves import move_array
from jaxoff.parallel.table import Sizes, batch_partition, shard_count, weight_partition
from jaxoff.quant.qarray import is_published, is_quantized

DEVICE = "device"
PINNED = "pinned_host"


def working_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def host_device() -> Any:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves it out
        return working_device()


def submeshes_of(parallel: Parallel) -> tuple["Submesh", ...]:
    """One for each pipeline stage."""
    if parallel.devices == 1:
        return (Submesh(Mesh(np.array([[working_device()]]), AXES[1:]), alone=True),)
    return tuple(Submesh(Mesh(devices, AXES[1:])) for devices in parallel.mesh.devices)


@dataclass(frozen=True)
class Submesh:
    mesh: Mesh  # [data, tensor]
    alone: bool = False  # the job's only device, whose arrays need no mesh

    @property
    def sizes(self) -> Sizes:
        return self.mesh.shape

    def sharding(self, partition: PartitionSpec, kind: str = DEVICE) -> Sharding:
        if self.alone:
            return SingleDeviceSharding(self.mesh.devices.item(), memory_kind=kind)
        return NamedSharding(self.mesh, partition, memory_kind=kind)

    def whole(self, tree: Any) -> Any:
        """A copy on every device."""
        return jax.tree.map(lambda leaf: move_array(leaf, self.sharding(PartitionSpec())), tree)

    def batch(self, tree: Any) -> Any:
        return jax.tree.map(
            lambda x: move_array(x, self.sharding(batch_partition(np.shape(x), self.sizes))), tree
        )

    def weight_sharding(
        self, axes: Sequence[Axis | None], shape: Sequence[int], kind: str = DEVICE
    ) -> Sharding:
        return self.sharding(weight_partition(axes, shape, self.sizes), kind)

    def weight(self, axes: Sequence[Axis | None], weight: Any, kind: str = DEVICE) -> Any:
        """`weight` is an array, or a tree of arrays with its axes, such as a `QArray`."""
        axes = stored_axes(axes, weight)
        return jax.tree.map(
            lambda part: move_array(part, self.weight_sharding(axes, part.shape, kind)), weight
        )

    def weights(self, blueprint: Blueprint, weights: Leaves, kind: str = DEVICE) -> Leaves:
        """A stage's weights, as its module is to be bound to them.

        `in_model_order` is the way back.
        """
        return {
            name: self.weight(
                blueprint.axes.get(name, ()), self._regroup(blueprint, name, leaf, back=False), kind
            )
            for each in weights.items()
            # One stack at a time is held twice.
            for name, leaf in stack_experts(dict([each])).items()
        }

    def in_model_order(self, blueprint: Blueprint, name: str, leaf: Any) -> Any:
        return self._regroup(blueprint, name, leaf, back=True)

    def interleaving(self, blueprint: Blueprint) -> int:
        """A fused layer's columns are q, k, v.

        Each of so many devices needs those of its own heads instead.
        """
        fused = (axes[-1] for axes in blueprint.axes.values() if axes[-1] and axes[-1].fused > 1)
        return shard_count(next(fused, None), self.sizes)

    def partial_sums(self, shape: tuple[int, ...]) -> jax.Array:
        """Zeros, [data, *shape], for each data-parallel rank to add to.

        The tensor axis shares out the rows.
        """
        partition = PartitionSpec("data", None if shape[0] % self.sizes["tensor"] else "tensor")
        return _zeros((self.sizes["data"], *shape), self.sharding(partition))()

    def zeros_by_expert(self, *shape: int) -> jax.Array:
        return _zeros(shape, self._expert_sharding(shape[0]))()

    def by_expert(self, tree: Any) -> Any:
        """Arrays with a leading axis of experts, each on the device that works on its expert."""
        return jax.tree.map(lambda leaf: move_array(leaf, self._expert_sharding(len(leaf))), tree)

    def by_columns(self, matrices: Any) -> Any:
        """Matrices of one shape, with their columns shared out among as many of the devices as
        divide them.
        """
        ways = {("tensor", "data"): self.mesh.size, ("tensor",): self.sizes["tensor"]}
        choices = (names for names, count in ways.items() if matrices[0].shape[1] % count == 0)
        sharding = self.sharding(PartitionSpec(None, next(choices, None)))
        return matrices if self.alone else jax.lax.with_sharding_constraint(matrices, sharding)

    def _expert_sharding(self, count: int) -> Sharding:
        return self.sharding(PartitionSpec(expert_axes(count, self.sizes) or None))

    def _regroup(self, blueprint: Blueprint, name: str, leaf: Any, back: bool) -> Any:
        """Columns from [projections, devices, rest] to [devices, projections, rest], or back."""
        axis = blueprint.axes.get(name, (None,))[-1]
        if axis is None or axis.fused == 1 or (shards := shard_count(axis, self.sizes)) == 1:
            return leaf
        if is_published(leaf):  # its columns may share their scales
            leaf = leaf.dequantize()
        split = (shards, axis.fused, -1) if back else (axis.fused, shards, -1)
        return jax.tree.map(
            lambda x: x.reshape(*x.shape[:-1], *split).swapaxes(-3, -2).reshape(x.shape), leaf
        )


def stored_axes(axes: Sequence[Axis | None], weight: Any) -> Sequence[Axis | None]:
    """A quantized token table has a column for each token."""
    return axes[::-1] if is_quantized(weight) and weight.input_axes == (1,) else axes


@cache
def _zeros(shape: tuple[int, ...], sharding: Sharding) -> Callable[[], jax.Array]:
    return jax.jit(lambda: jnp.zeros(shape), out_shardings=sharding)
