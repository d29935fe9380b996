"""Checkpoints of `Params`: one logical Orbax checkpoint, or each process's own shards.

A checkpoint's folder has the files of an export, with `checkpoint.json` and the folder `weights`
for weights. The local layout is one such folder for each process. Its shards are safetensors, since
Orbax has every save pass words between the processes.
"""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core import disk
from jaxoff.core.checks import check_choice
from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_unchanged, release, verify_contents
from jaxoff.core.parallel import Parallel
from jaxoff.core.sizes import bytes_of
from jaxoff.formats.carried import carried_bytes, carried_modules
from jaxoff.formats.checksums import checksum, verify_checksums
from jaxoff.formats.destination import as_folder, check_destination, stage_files, staging_of
from jaxoff.formats.exporting import stored_config
from jaxoff.formats.json_files import write_json
from jaxoff.formats.orbax_context import check_orbax_path, orbax_context
from jaxoff.formats.record import write_record
from jaxoff.formats.source import (
    CHECKPOINT,
    CHECKPOINT_CARRIED,
    CHECKPOINT_WEIGHTS,
    CONFIG,
    holds_checkpoint,
    own_part,
)
from jaxoff.formats.tensor_files import LazyTensor, map_tensors, write_tensors
from jaxoff.formats.tree_checkpoint import save_tree
from jaxoff.formats.upgrades import CHECKPOINT_FORMAT, JsonObject
from jaxoff.models.architecture import Architecture
from jaxoff.models.families import architecture_for
from jaxoff.models.head import HEAD
from jaxoff.models.names import Leaves, flatten, nest
from jaxoff.models.params import Params, abstract_leaf, check_names, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.moves import (
    assemble_shards,
    fetch_whole,
    local_shards,
    local_spans,
    move_array,
    slices_of,
)
from jaxoff.parallel.resting import shardings_of
from jaxoff.quant.qarray import (
    QArray,
    describe_grid,
    grid_from_description,
    is_quantized,
    split_parts,
)

_SHARDS = f"{CHECKPOINT_WEIGHTS}/shards.safetensors"
_local_saves = itertools.count()
_CHUNK_BYTES = 8 * 2**20  # so that a device can read its slice without the rest


def save(
    params: Any,
    path: str | os.PathLike[str],
    layout: str = "global",
    *,
    parallel: Parallel | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a checkpoint that `load` opens bit for bit. Returns its folder. Every process calls it.

    Args:
        params: `Params`, or any tree or NNX module of your own, which is saved whole.
        layout: "global" is Orbax's, loads on any devices, and needs a folder that all hosts share.
            "local" is each process's own shards, written with no word to the others; it loads on
            the same devices only.
        parallel: how a local checkpoint splits the weights. By default as they lie, or else over
            all devices.
        overwrite: replace a model that is already in the folder. It stays until the new one is
            whole.
    """
    check_choice("layout", layout, ["global", "local"])
    folder = as_folder(path).absolute()
    if not isinstance(params, Params):
        if layout == "local" or parallel is not None:
            raise JaxoffError(
                'layout="local" and parallel are for Params. A tree of your own is saved whole.'
            )
        save_tree(params, folder, overwrite)
        return folder
    leaves = checked_leaves(params)
    if layout == "global":
        _save_global(params, folder, _arrays(leaves), overwrite)
    else:
        _save_local(params, folder, parallel_for(params, parallel), overwrite)
        if hosts.is_multiprocess():
            return folder  # Another process may have failed, so the journals stay.
    for action in params.after_export:
        action()
    return folder


def _save_global(params: Params, folder: Path, arrays: Leaves, overwrite: bool) -> None:
    check_orbax_path(folder)
    checksums = {name: checksum(array) for name, array in arrays.items()}
    with ExitStack() as stack:
        staging = _stage_checkpoint(params, folder, arrays, overwrite, {"checksums": checksums})
        hosts.run_on_first(lambda: stack.enter_context(staging))
        if not all(hosts.gather_values((staging_of(folder) / CHECKPOINT).exists())):
            raise JaxoffError(
                f'Not every host sees {folder}. Choose a shared folder, or layout="local".'
            )
        tree = nest({name: _for_orbax(array) for name, array in arrays.items()})
        try:
            with orbax_context(_CHUNK_BYTES) as orbax:
                orbax.save(staging_of(folder) / CHECKPOINT_WEIGHTS, tree)
        except ValueError as error:  # TensorStore's word for a full disk
            raise JaxoffError(f"Writing {folder} failed: {error}") from error
        release(arrays)
        hosts.run_on_first(lambda: _empty_commit_mark(staging_of(folder) / CHECKPOINT_WEIGHTS))
        hosts.run_on_first(stack.close)


def _empty_commit_mark(weights: Path) -> None:
    """Orbax writes the folder's whole path into this file, and reads only that it is there."""
    disk.replace_work_file(weights / "commit_success.txt", Path.touch)


def _save_local(params: Params, folder: Path, parallel: Parallel, overwrite: bool) -> None:
    number = next(_local_saves)
    if (folder / CONFIG).exists():
        raise JaxoffError(
            f"{folder} holds a whole model, which would hide a local checkpoint. Choose another."
        )
    leaves = checked_leaves(params)
    shardings = _arrays(shardings_of(params.chain, leaves, parallel))
    shards = Leaves()
    for name, array in _arrays(leaves).items():
        for index, shard in enumerate(_own_shards(array, shardings[name])):
            shards[f"{name}.{index}"] = shard
    checksums = {name: checksum(shard) for name, shard in shards.items()}
    local = {
        "parallel": asdict(parallel),
        "processes": jax.process_count(),
        "process": jax.process_index(),
    }
    # The processes cannot agree on a name for this save. They do share its number, and whatever is
    # not sharded.
    local["save"] = [number, hosts.fingerprint(leaves)]
    facts = {"checksums": checksums, "local": local}
    with _stage_checkpoint(params, own_part(folder), shards, overwrite, facts) as staging:
        (staging / CHECKPOINT_WEIGHTS).mkdir()
        tensors = {name: LazyTensor.of(shard) for name, shard in shards.items()}
        write_tensors(staging / _SHARDS, tensors)


@contextmanager
def _stage_checkpoint(
    params: Params, folder: Path, arrays: Leaves, overwrite: bool, facts: JsonObject
) -> Iterator[Path]:
    """Yields a folder with all the files but the weights. `facts` go into the manifest."""
    leaves = checked_leaves(params)
    manifest = {"leaves": {name: _describe(leaf) for name, leaf in leaves.items()}} | facts
    size = sum(map(bytes_of, arrays.values())) + carried_bytes(params)
    check_destination(folder, params.assets.folders, overwrite, size)
    if any((folder / CHECKPOINT_WEIGHTS).glob("*")) and not holds_checkpoint(folder):
        raise JaxoffError(
            f"{folder / CHECKPOINT_WEIGHTS} is no part of a checkpoint of jaxoff. Choose another "
            "folder."
        )
    params.assets.check()
    check_unchanged(leaves)
    with stage_files(folder) as staging:
        params.assets.write(staging)
        write_record(staging, params.assets.name, params.report, "checkpoint")
        if carried := _write_carried(params, staging / CHECKPOINT_CARRIED):
            manifest["carried"] = carried
        CHECKPOINT_FORMAT.write(staging / CHECKPOINT, manifest)
        write_json(staging / CONFIG, stored_config(params.architecture, leaves))
        yield staging
        verify_contents(leaves)


def _write_carried(params: Params, path: Path) -> dict[str, int]:
    """Write the tensors that the model carries and does not run. Returns their checksums."""
    tensors: dict[str, LazyTensor] = {}
    for module in carried_modules(params, with_cache_scales=True):
        tensors |= module
    if not tensors:
        return {}
    write_tensors(path, tensors)
    return {name: checksum(tensor) for name, tensor in map_tensors(path).items()}


def read_checkpoint(
    folder: Path, config: Mapping[str, Any], parallel: Parallel | None
) -> tuple[Architecture, Leaves]:
    manifest = CHECKPOINT_FORMAT.read(folder / CHECKPOINT)
    try:
        architecture = architecture_for(config, own_head=HEAD in manifest["leaves"])
        check_names(manifest["leaves"], architecture.chain.shapes, str(folder))
        kinds = manifest["leaves"]
        abstract = {
            name: _abstract(name, shape, kinds[name])
            for name, shape in architecture.chain.shapes.items()
        }
        checksums = dict(manifest["checksums"])
        if "local" in manifest:
            parallel = _same_devices(folder, manifest["local"], parallel)
    except (KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise JaxoffError(f"{folder / CHECKPOINT} is damaged: {error!r}.") from error

    wanted = _arrays(abstract)
    shardings = None
    if parallel is not None:
        shardings = _arrays(shardings_of(architecture.chain, abstract, parallel))
    if "local" in manifest:
        arrays = _read_local(folder, wanted, shardings, checksums)
    else:
        arrays = _read_global(folder, wanted, shardings, checksums)
    for name, leaf in abstract.items():
        if is_quantized(leaf):
            parts = {key: arrays.get(f"{name}.{key}") for key in leaf.parts}
            arrays[name] = QArray.from_parts(parts, input_axes=leaf.input_axes, **leaf.layout)
    return architecture, {name: arrays[name] for name in abstract}


def read_carried(folder: Path) -> Leaves:
    checksums = CHECKPOINT_FORMAT.read(folder / CHECKPOINT).get("carried")
    if not checksums:
        return {}
    return verify_checksums(folder, map_tensors(folder / CHECKPOINT_CARRIED), checksums)


def _read_global(
    folder: Path, wanted: Leaves, shardings: Leaves | None, checksums: dict[str, int]
) -> Leaves:
    check_orbax_path(folder)

    def target(name: str) -> Any:
        shape = wanted[name].shape
        dtype = wanted[name].dtype
        if shardings is None:
            # Asks for a NumPy array, and takes no memory.
            return np.broadcast_to(np.zeros((), dtype), shape)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=shardings[name])

    try:
        with orbax_context() as orbax:
            tree = orbax.load(
                folder.absolute() / CHECKPOINT_WEIGHTS,
                nest({name: target(name) for name in wanted}),
            )
    except Exception as error:  # by the file that is damaged, Orbax raises nearly anything
        raise JaxoffError(
            f"The weights in {folder} are damaged, or do not match its config: {error}"[:600]
        ) from error
    return verify_checksums(folder, _arrays(tree), checksums)


def _read_local(folder: Path, wanted: Leaves, shardings: Any, checksums: dict[str, int]) -> Leaves:
    shards = verify_checksums(folder, map_tensors(folder / _SHARDS), checksums)
    arrays = {}
    for name, whole in wanted.items():
        spans = local_spans(whole.shape, shardings[name])
        shape = shardings[name].shard_shape(whole.shape)
        own = {span: shards.get(f"{name}.{index}") for index, span in enumerate(spans)}
        if any(
            shard is None or (shard.shape, shard.dtype) != (shape, whole.dtype)
            for shard in own.values()
        ):
            raise JaxoffError(
                f"The shards of {name} in {folder} are missing, or do not match its config."
            )
        arrays[name] = jax.block_until_ready(
            assemble_shards(whole.shape, shardings[name], own.__getitem__)
        )
        release(list(own.values()))
    return arrays


def _same_devices(folder: Path, saved: Mapping[str, Any], asked: Parallel | None) -> Parallel:
    parallel = Parallel(**saved["parallel"])
    here = (jax.process_count(), jax.process_index())
    if (
        asked not in (None, parallel)
        or here != (saved["processes"], saved["process"])
        or parallel.devices > jax.device_count()
    ):
        raise JaxoffError(
            f"{folder.parent} is a local checkpoint of {saved['processes']} process(es) with "
            f"{parallel}. It loads only that way, each process from its own part. Load it so, and "
            'save it again with layout="global".'
        )
    if any(each != saved.get("save") for each in hosts.gather_values(saved.get("save"))):
        raise JaxoffError(
            f"The parts of {folder.parent} are from different saves. Save it again, from every "
            "process."
        )
    return parallel


def _own_shards(array: Any, sharding: Any) -> list[Any]:
    spans = local_spans(array.shape, sharding)
    if isinstance(array, np.ndarray):
        return [array[slices_of(span)] for span in spans]
    shards = local_shards(move_array(array, sharding))
    return [shards[span] for span in spans]


def _describe(leaf: Any) -> JsonObject | str:
    """A leaf's entry in the manifest: its grid, or its dtype."""
    if is_quantized(leaf):
        return describe_grid(leaf.grid)
    return leaf.dtype.name


def _abstract(name: str, shape: tuple[int, ...], stored: JsonObject | str) -> Any:
    """The inverse of `_describe`: a leaf of shapes and dtypes."""
    if isinstance(stored, str):
        return jax.ShapeDtypeStruct(shape, jnp.dtype(stored))
    return abstract_leaf(name, shape, grid_from_description(**stored))


def _for_orbax(array: Any) -> Any:
    """Orbax refuses a device array that only one of several processes has.

    It takes a NumPy array from the first process.
    """
    if hosts.is_multiprocess() and isinstance(array, jax.Array) and array.is_fully_addressable:
        return fetch_whole(array)
    return array


def _arrays(tree: Any) -> Leaves:
    return split_parts(flatten(tree), ".")
