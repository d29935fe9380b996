"""Which devices a job uses, and what it says about that."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.sharding import NamedSharding

from jaxoff.core.checks import check_kind
from jaxoff.core.events import Listener, Note, ignore
from jaxoff.core.parallel import AXES, Parallel
from jaxoff.models.chain import StageChain
from jaxoff.parallel import hosts
from jaxoff.parallel.pipeline import pipeline_ranks
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.parallel.table import shard_count

_PLURALS = {
    "heads": "heads",
    "kv_heads": "KV heads",
    "mlp": "MLP channels",
    "experts": "experts",
    "vocabulary": "vocabulary tokens",
}


def parallel_for(params: Any, given: Parallel | None, notify: Listener = ignore) -> Parallel:
    """What the caller gave; else how the weights lie; else all the devices."""
    check_kind("parallel", given, Parallel, optional=True)
    parallel = given or _parallel_of_weights(params) or _all_devices(params.chain)
    if parallel.devices > 1 or hosts.is_multiprocess():
        # They refuse what cannot work.
        _ = parallel.mesh, pipeline_ranks(params.chain, parallel.pipeline)
        for text in _describe_devices(params.chain, parallel):
            notify(Note(text))
    return parallel


def _parallel_of_weights(params: Any) -> Parallel | None:
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(params))
    meshes = {
        each.mesh
        for each in shardings
        if isinstance(each, NamedSharding) and each.mesh.axis_names == AXES[1:]
    }
    if not meshes:
        return None
    last = max(meshes, key=lambda mesh: mesh.local_devices[0].id)
    stages_before = jax.local_devices().index(last.local_devices[0]) // len(last.local_devices)
    parallel = Parallel(**last.shape, pipeline=stages_before + 1)
    # A caller's own mesh may have the same names, and lie on later devices without being a later
    # stage.
    return (
        parallel
        if submeshes_of(parallel)[0].mesh in meshes or len(meshes) > 1
        else Parallel(**last.shape)
    )


def _all_devices(chain: StageChain) -> Parallel:
    """Layers are split within a host, where the links are fast, as far as every layer divides."""
    if jax.default_device.value is not None and not hosts.is_multiprocess():
        return Parallel()
    axes = {
        axis
        for stage in chain.blocks
        for axes in stage.blueprint.axes.values()
        for axis in axes
        if axis
    }
    local = jax.local_device_count()
    units = [local, *(axis.units for axis in axes)] if axes else [1]
    tensor = max(size for size in range(1, local + 1) if all(count % size == 0 for count in units))
    return Parallel(data=jax.device_count() // tensor, tensor=tensor)


def _describe_devices(chain: StageChain, parallel: Parallel) -> Iterator[str]:
    processes = f" in {jax.process_count()} processes" if hosts.is_multiprocess() else ""
    yield f"Devices: {parallel.devices}{processes}, as {parallel}"
    tables = (chain.axes[name] for name in chain.tables)
    blocks = (axes for stage in chain.blocks for axes in stage.blueprint.axes.values())
    axes = dict.fromkeys(axis for axes in (*tables, *blocks) for axis in axes if axis)
    for axis in axes:
        if shard_count(axis, {"tensor": parallel.tensor}) < parallel.tensor:
            yield (
                f"Replicated: {axis.units} {_PLURALS[axis.name]} do not divide by "
                f"tensor={parallel.tensor}"
            )
