"""The names of leaves, and the way between nested trees and flat tables keyed by dotted name.

A layer is a module such as `model.layers.0.mlp.up_proj`, and its leaves have Flax's names under it.
"""

import re
from collections.abc import Mapping
from typing import Any

import jax

from jaxoff.quant.qarray import is_quantized

Leaves = dict[str, Any]  # dotted name -> NumPy array, JAX array or QArray
Renames = tuple[tuple[str, str], ...]  # patterns, each with its replacement


def kernel_of(layer: str) -> str:
    return f"{layer}.kernel"


def bias_of(layer: str) -> str:
    return f"{layer}.bias"


def scale_of(norm: str) -> str:
    return f"{norm}.scale"


def layer_of(name: str) -> str:
    """The layer whose kernel this is. An embedding goes by its leaf's name among the layers."""
    return name.removesuffix(".kernel")


def matrix_of(layer: str) -> str:
    """The leaf that is quantized of a layer or an embedding. It undoes `layer_of`."""
    return layer if is_embedding_name(layer) else kernel_of(layer)


def is_kernel_name(name: str) -> bool:
    return name.endswith(".kernel")


def is_embedding_name(name: str) -> bool:
    return name.endswith(".embedding")


def is_scale_name(name: str) -> bool:
    return name.endswith(".scale")


def is_bias_name(name: str) -> bool:
    return name.endswith(".bias")


def torch_name(name: str) -> str:
    """What PyTorch calls this leaf, in a plain language model."""
    return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)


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
