"""Between nested trees and flat tables keyed by dotted name, such as `model.norm.scale`."""

import re
from collections.abc import Mapping
from typing import Any

import jax

from jaxoff.quant.qarray import is_quantized

Leaves = dict[str, Any]  # dotted name -> NumPy array, JAX array or QArray
Renames = tuple[tuple[str, str], ...]  # patterns, each with its replacement


def rename(name: str, renames: Renames) -> str:
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def flatten(tree: Any) -> Leaves:
    return {
        _dotted_name(path): leaf
        for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_quantized)
    }


def refill(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """A tree of the type and structure of `tree`, holding `leaves`."""
    return jax.tree.map_with_path(
        lambda path, _: leaves[_dotted_name(path)], tree, is_leaf=is_quantized
    )


def nest(leaves: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, leaf in leaves.items():
        *parents, last = name.split(".")
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = leaf
    return tree


def _dotted_name(path: tuple[Any, ...]) -> str:
    # An NNX variable keeps its array in an attribute, which is no part of the name.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(path, simple=True, separator=".")
