"""Checkpoints of any other tree than `Params`: a safetensors file, and a manifest of its leaves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_unchanged, read_mapped
from jaxoff.core.report import Report
from jaxoff.core.sizes import bytes_of
from jaxoff.formats.checksums import checksum, verify_checksums
from jaxoff.formats.destination import check_destination, stage_files
from jaxoff.formats.source import TREE, TREE_WEIGHTS
from jaxoff.formats.tensor_files import LazyTensor, can_store, map_tensors, write_tensors
from jaxoff.formats.upgrades import TREE_FORMAT, JsonObject
from jaxoff.models.custom.nnx_layers import rebuild, state_of
from jaxoff.models.custom.reports import attach_report, report
from jaxoff.models.names import Leaves, flatten, nest
from jaxoff.models.params import check_distinct_names, check_names, check_not_torch
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import QArray, is_quantized


def save_tree(tree: Any, folder: Path, overwrite: bool) -> None:
    check_not_torch(tree)
    check_distinct_names(tree)
    # A module's state has what is shared once. It also splits a `QArray` that is in no variable
    # into its parts.
    once = flatten(state_of(tree))
    leaves = {
        name: leaf
        for name, leaf in flatten(tree).items()
        if name in once or f"{name}.codes" in once
    }
    if not leaves or "" in leaves:
        raise JaxoffError(
            f"params is a {type(tree).__name__}; expected Params, or a tree of arrays such as a "
            "dict."
        )
    check_unchanged(leaves)
    entries = {}
    arrays = Leaves()
    for name, leaf in leaves.items():
        entries[name], parts = _describe_leaf(name, leaf)
        for key, part in parts.items():
            if part is not None:
                arrays[f"{name}:{key}"] = fetch_whole(part)
    figures = report(tree)
    manifest = {
        "leaves": entries,
        "report": figures and figures.to_json(),
        "checksums": {name: checksum(np.atleast_1d(array)) for name, array in arrays.items()},
    }

    def write() -> None:
        check_destination(folder, (), overwrite, sum(map(bytes_of, arrays.values())))
        with stage_files(folder) as staging:
            write_tensors(
                staging / TREE_WEIGHTS,
                {name: LazyTensor.of(array) for name, array in arrays.items()},
            )
            TREE_FORMAT.write(staging / TREE, manifest)

    hosts.run_on_first(write)


def _describe_leaf(name: str, leaf: Any) -> tuple[JsonObject, Mapping[str, Any]]:
    """The leaf's entry in the manifest, and its arrays."""
    if is_quantized(leaf):
        leaf.check(name)
        return {"layout": leaf.layout | {"input_axes": leaf.input_axes}}, leaf.parts
    if type(leaf) in (bool, int, float, str):
        return {"value": leaf}, {}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return {"key": str(jax.random.key_impl(leaf))}, {"array": jax.random.key_data(leaf)}
    if isinstance(leaf, jax.Array | np.ndarray | np.generic) and can_store(leaf.dtype):
        if not isinstance(leaf, jax.Array):
            leaf = np.asarray(leaf)
        return {}, {"array": leaf}
    kind = type(leaf).__name__
    if dtype := getattr(leaf, "dtype", None):
        kind += f" of {dtype}"
    raise JaxoffError(
        f"{name} is a {kind}, which cannot be saved. "
        "Leaves must be QArrays, arrays of real numbers, random keys, numbers or strings."
    )


def load_tree(folder: Path, like: Any) -> Any:
    """The stored tree, as nested dicts or in the structure of `like`.

    The arrays are read, so the folder may then be overwritten.
    """
    manifest = TREE_FORMAT.read(folder / TREE)
    mapped = map_tensors(folder / TREE_WEIGHTS)
    stored = {name: np.array(read_mapped(array)) for name, array in mapped.items()}
    try:
        leaves = _rebuild_leaves(folder, manifest, stored)
    except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise JaxoffError(f"{folder / TREE} is damaged: {error!r}.") from error
    if like is None:
        return nest(leaves)
    return rebuild(like, _matched(folder, leaves, flatten(state_of(like))))


def _rebuild_leaves(folder: Path, manifest: JsonObject, stored: Leaves) -> Leaves:
    check_names(stored, manifest["checksums"], str(folder / TREE_WEIGHTS))
    as_summed = {name: np.atleast_1d(array) for name, array in stored.items()}
    verify_checksums(folder, as_summed, manifest["checksums"])
    entries = manifest["leaves"]
    parts: dict[str, Leaves] = {name: {} for name in entries}
    for stored_name, array in stored.items():
        name, _, key = stored_name.rpartition(":")
        parts[name][key] = array
    leaves = {name: _rebuild_leaf(name, entry, parts[name]) for name, entry in entries.items()}
    if manifest["report"] is not None:
        attach_report(filter(is_quantized, leaves.values()), Report.from_json(manifest["report"]))
    return leaves


def _rebuild_leaf(name: str, entry: JsonObject, parts: Leaves) -> Any:
    if "layout" in entry:
        layout = entry["layout"] | {"input_axes": tuple(entry["layout"]["input_axes"])}
        leaf = QArray.from_parts(parts, **layout)
        leaf.check(name)
        return leaf
    if "key" in entry:
        return jax.random.wrap_key_data(parts["array"], impl=entry["key"])
    if "value" in entry:
        return entry["value"]
    return parts["array"]


def _matched(folder: Path, leaves: Leaves, wanted: Leaves) -> Leaves:
    """The stored leaves, which must have the names and the shapes of the wanted ones."""
    if odd := min(leaves.keys() ^ wanted.keys(), default=None):
        holder = "`like`" if odd in wanted else folder
        raise JaxoffError(f"Only {holder} has the leaf {odd}. Pass the same model.")
    matched = Leaves()
    for name, like in wanted.items():
        leaf = leaves[name]
        if np.shape(leaf) != np.shape(like):
            raise JaxoffError(
                f"{name} has shape {np.shape(leaf)} in {folder}, and {np.shape(like)} in `like`."
            )
        if isinstance(like, jax.Array | jax.ShapeDtypeStruct) and isinstance(leaf, np.ndarray):
            leaf = jnp.asarray(leaf)  # A NumPy array cannot be indexed by a traced one.
        matched[name] = leaf
    return matched
