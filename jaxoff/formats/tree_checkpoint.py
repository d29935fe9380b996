"""Checkpoints of any other tree than `Params`: one safetensors file, and a manifest
of its leaves.
"""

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
from jaxoff.formats.json_files import read_versioned, write_json
from jaxoff.formats.source import TREE, TREE_WEIGHTS
from jaxoff.formats.tensor_files import LazyTensor, can_store, map_tensors, write_tensors
from jaxoff.models.custom.nnx_layers import rebuild, state_of
from jaxoff.models.custom.reports import attach_report, report
from jaxoff.models.names import Leaves, flatten, nest
from jaxoff.models.params import check_distinct_names, check_names, check_not_torch
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import QArray, is_quantized

TREE_VERSION = 1


def save_tree(tree: Any, folder: Path, overwrite: bool) -> None:
    check_not_torch(tree)
    check_distinct_names(tree)
    # A module's state has what is shared once. It also splits a `QArray` that is in no variable
    # into its parts.
    once = flatten(state_of(tree))
    entries = {}
    arrays = Leaves()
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
    for name, leaf in leaves.items():
        entries[name], parts = _describe_leaf(name, leaf)
        arrays |= {
            f"{name}:{key}": fetch_whole(part) for key, part in parts.items() if part is not None
        }
    figures = report(tree)
    manifest = {"version": TREE_VERSION, "leaves": entries, "report": figures and figures.to_json()}
    manifest["checksums"] = {name: checksum(np.atleast_1d(array)) for name, array in arrays.items()}

    def write() -> None:
        check_destination(folder, (), overwrite, sum(map(bytes_of, arrays.values())))
        with stage_files(folder) as staging:
            write_tensors(
                staging / TREE_WEIGHTS,
                {name: LazyTensor.of(array) for name, array in arrays.items()},
            )
            write_json(staging / TREE, manifest)

    hosts.run_on_first(write)


def _describe_leaf(name: str, leaf: Any) -> tuple[dict[str, Any], Mapping[str, Any]]:
    """Its entry in the manifest, and its arrays."""
    if is_quantized(leaf):
        leaf.check(name)
        return {"layout": leaf.layout | {"input_axes": leaf.input_axes}}, leaf.parts
    if type(leaf) in (bool, int, float, str):
        return {"value": leaf}, {}
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return {"key": str(jax.random.key_impl(leaf))}, {"array": jax.random.key_data(leaf)}
    if isinstance(leaf, jax.Array | np.ndarray | np.generic) and can_store(leaf.dtype):
        return {}, {"array": leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)}
    kind = getattr(leaf, "dtype", None)
    raise JaxoffError(
        f"{name} is a {type(leaf).__name__}{f' of {kind}' if kind else ''}, which cannot be saved. "
        "Leaves must be QArrays, arrays of real numbers, random keys, numbers or strings."
    )


def load_tree(folder: Path, like: Any) -> Any:
    """As nested dicts, or in the structure of `like`.

    The arrays are read, so the folder may then be overwritten.
    """
    manifest = read_versioned(folder / TREE, TREE_VERSION)
    stored = {
        name: np.array(read_mapped(array))
        for name, array in map_tensors(folder / TREE_WEIGHTS).items()
    }
    try:
        check_names(stored, manifest["checksums"], str(folder / TREE_WEIGHTS))
        verify_checksums(
            folder,
            {name: np.atleast_1d(array) for name, array in stored.items()},
            manifest["checksums"],
        )
        parts: dict[str, Leaves] = {name: {} for name in manifest["leaves"]}
        for (name, _, key), array in (
            (each.rpartition(":"), array) for each, array in stored.items()
        ):
            parts[name][key] = array
        leaves = {
            name: _rebuild_leaf(name, entry, parts[name])
            for name, entry in manifest["leaves"].items()
        }
        if manifest["report"] is not None:
            attach_report(
                filter(is_quantized, leaves.values()), Report.from_json(manifest["report"])
            )
    except (AttributeError, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise JaxoffError(f"{folder / TREE} is damaged: {error!r}.") from error
    if like is None:
        return nest(leaves)
    wanted = flatten(state_of(like))
    if odd := min(leaves.keys() ^ wanted.keys(), default=None):
        raise JaxoffError(
            f"Only {'`like`' if odd in wanted else folder} has the leaf {odd}. Pass the same model."
        )
    for name, leaf in wanted.items():
        if np.shape(leaves[name]) != np.shape(leaf):
            raise JaxoffError(
                f"{name} has shape {np.shape(leaves[name])} in {folder}, and {np.shape(leaf)} in "
                "`like`."
            )
        if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct) and isinstance(
            leaves[name], np.ndarray
        ):
            # A NumPy array cannot be indexed by a traced one.
            leaves[name] = jnp.asarray(leaves[name])
    return rebuild(like, leaves)


def _rebuild_leaf(name: str, entry: Mapping[str, Any], parts: Leaves) -> Any:
    if "layout" in entry:
        leaf = QArray.from_parts(
            parts, **entry["layout"] | {"input_axes": tuple(entry["layout"]["input_axes"])}
        )
        leaf.check(name)
        return leaf
    if "key" in entry:
        return jax.random.wrap_key_data(parts["array"], impl=entry["key"])
    return entry["value"] if "value" in entry else parts["array"]
