"""Which leaves of a user's tree are kernels, and how each is read as a matrix. Only names and
shapes can tell.

A wrong guess costs accuracy, speed or the means to scan a stack, and never changes what the weights
mean.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxoff.core.errors import JaxoffWarning
from jaxoff.models.families.gpt2 import FLAX_GPT2_MARK, is_flax_gpt2
from jaxoff.models.names import Leaves
from jaxoff.models.params import FLOATS

_KERNEL_NAMES = ("kernel", "w", "weight")  # Flax's and Haiku's are [in, out], Equinox's [out, in]
_TO_HEADS = ("query", "key", "value", "q", "k", "v", "q_proj", "k_proj", "v_proj")
_FROM_HEADS = ("out", "o", "o_proj", "out_proj", "attn_vec_einsum")
_LEAST_ROWS = 32
# These have two axes as tables, or in a stack of layers.
_NO_KERNEL = re.compile(r".*embed.*|(.*\.)?(b|bias|scale|offset|mean|var)")


class Axes(NamedTuple):
    inputs: tuple[int, ...]  # that the layer sums over
    depth: int = 0  # so many leading ones are a stack of layers


def holds_floats(leaf: Any) -> bool:
    return (
        np.ndim(leaf) > 0 and hasattr(leaf, "dtype") and leaf.dtype.name in FLOATS and leaf.size > 0
    )


def is_kernel(name: str, leaf: Any) -> bool:
    return name.rpartition(".")[2] in _KERNEL_NAMES and np.ndim(leaf) >= 2 and holds_floats(leaf)


def warn_of_other_matrices(leaves: Leaves) -> None:
    """Name the leaves that may be kernels, but for their names."""
    others = [
        name
        for name, leaf in leaves.items()
        if holds_floats(leaf)
        and sum(size > 1 for size in leaf.shape) >= 2
        and not is_kernel(name, leaf)
        and not _NO_KERNEL.fullmatch(name)
    ]
    if others:
        message = (
            f"Left dense, since they are not named {', '.join(_KERNEL_NAMES)}: "
            f"{', '.join(others)}. A rule that names one in full quantizes it, as "
            f"({others[0]!r}, {{'bits': 8}}) does, or with 'skip' says that this is meant."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)


def guess_axes(leaves: Leaves) -> dict[str, Axes]:
    """Of every leaf that holds floats."""
    shapes = {name: leaf.shape for name, leaf in leaves.items() if holds_floats(leaf)}
    stacked = _stacked_leaves(shapes)
    found = {}
    for name, shape in shapes.items():
        layer, dot, kind = name.rpartition(".")
        fused = leaves.get(name.partition("transformer.h.")[0] + FLAX_GPT2_MARK)
        is_flipped = "transformer.h." in name and is_flax_gpt2({FLAX_GPT2_MARK: fused})
        depth = int(name in stacked)
        if len(shape) == depth + 1 or kind == "embedding":
            axes = Axes((len(shape) - depth - 1,))
        elif kind == "weight" and len(shape) == 3 and shapes.get(f"{layer}{dot}bias") == shape[:2]:
            axes = Axes((2,), 1)
        elif kind == "weight" or is_flipped:
            axes = Axes(tuple(range(1, len(shape) - depth)))
        else:
            bias = shapes.get(f"{layer}{dot}bias", ()) if kind in _KERNEL_NAMES else ()
            axes = _layer_axes(layer.rpartition(".")[2], shape[depth:], bias[depth:])
        found[name] = Axes(tuple(axis + depth for axis in axes.inputs), axes.depth + depth)
    return found


def _layer_axes(layer: str, shape: tuple[int, ...], bias: tuple[int, ...]) -> Axes:
    if 0 < len(bias) < len(shape):
        inputs = len(shape) - len(bias)
        if shape[inputs:] == bias:
            return Axes(tuple(range(inputs)))
        if shape[:1] + shape[1 + inputs :] == bias:
            return Axes(tuple(range(1, 1 + inputs)), 1)
    if len(shape) == 3 and layer in (*_TO_HEADS, *_FROM_HEADS):
        return Axes((0,) if layer in _TO_HEADS else (0, 1))
    # Without a bias a stack looks like a convolution. Scales of its own for each leading index harm
    # neither.
    return (
        Axes((len(shape) - 2,), len(shape) - 2)
        if shape[-2] >= _LEAST_ROWS
        else Axes(tuple(range(len(shape) - 1)))
    )


def _layer_rows(name: str, shape: tuple[int, ...]) -> int:
    layer = name.rpartition(".")[0].rpartition(".")[2]
    return math.prod(shape[axis] for axis in _layer_axes(layer, shape, ()).inputs)


def _stacked_leaves(shapes: Mapping[str, tuple[int, ...]]) -> set[str]:
    """Of subtrees that `scan` has stacked: all their kernels, biases and norms have one more axis,
    of one length.
    """
    least_rank = {"kernel": 3, "w": 3, "bias": 2, "b": 2, "scale": 2}
    subtrees = defaultdict[tuple[str, ...], list[list[str]]](list)
    for path in (name.split(".") for name in shapes if name.rpartition(".")[2] in least_rank):
        for count in range(len(path)):
            subtrees[tuple(path[:count])].append(path)
    stacked = set[str]()
    for paths in (paths for paths in subtrees.values() if len(paths) > 1):
        own = {name: shapes[name] for name in map(".".join, paths)}
        has_room = all(
            len(shape) >= least_rank[path[-1]]
            for path, shape in zip(paths, own.values(), strict=True)
        )
        # Attention's projections alone share their first axis anyway: it is their input.
        has_others = any(set(path[-2:]).isdisjoint(_TO_HEADS) for path in paths)
        if not (has_room and has_others and len({shape[0] for shape in own.values()}) == 1):
            continue
        # Kernels alone may just have the same inputs. Taken for a stack, they would then have tiny
        # groups.
        has_vectors = any(least_rank[path[-1]] == 2 for path in paths)
        if has_vectors or all(
            _layer_rows(name, shape[1:]) >= _LEAST_ROWS for name, shape in own.items()
        ):
            stacked |= set(own)
    return stacked
