"""From a `Config` to the leaves of any tree that get quantized, each with its grid and its axes."""

import math
from typing import Any, NamedTuple

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.models.custom.kernels import Axes, guess_axes, is_kernel, warn_of_other_matrices
from jaxoff.models.custom.sequential import Sequential
from jaxoff.models.names import flatten, is_embedding_name, layer_of, matrix_of
from jaxoff.models.params import Params, check_distinct_names, check_not_torch
from jaxoff.planning.layer_grids import draft_grids, make_grids
from jaxoff.planning.wishes import apply_rules
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, is_quantized

_FOR_FAMILIES = (
    "recipe",
    "kv_cache_bits",
    "average_bits",
    "max_size",
    "activation_bits",
    "embedding_bits",
    "effort",
    "engine",
    "e2e_epochs",
    "format",
    "seq_len",
    "column",
)


class Kernel(NamedTuple):
    grid: Grid
    shape: tuple[int, ...]
    axes: Axes
    is_table: bool = False  # a family's embedding or head

    def from_matrix(self, matrix: QArray) -> QArray:
        return matrix.reshape_parts(self.shape, *self.axes)


def is_custom_model(params: Any, cfg: Config) -> bool:
    nameless = cfg.model is None and cfg.method == "rtn" and not isinstance(params, Params | str)
    return nameless or isinstance(cfg.model, Sequential)


def family_kernels(params: Params, cfg: Config) -> dict[str, Kernel]:
    """By leaf name."""
    architecture = params.architecture
    kernels = {}
    for layer, grid in draft_grids(params, cfg).grids.items():
        name = matrix_of(layer)
        axes = Axes((0,))
        if is_embedding_name(name):
            axes = Axes((1,))
        kernels[name] = Kernel(
            grid, architecture.chain.shapes[name], axes, name in architecture.chain.all_tables
        )
    return kernels


def custom_kernels(tree: Any, cfg: Config) -> dict[str, Kernel]:
    """By leaf name.

    No runtime asks for one group size here, so "auto" suits each layer by itself.
    """
    check_not_torch(tree)
    leaves = flatten(tree)
    given = cfg.first_given(*_FOR_FAMILIES)
    if given is None and cfg.own_share not in ("auto", 0):
        given = "own_share"
    if given:
        raise JaxoffError(f"{given} is given, and applies only to the built-in model families.")
    if any(map(is_quantized, leaves.values())):
        raise JaxoffError(QUANTIZED_ALREADY)
    check_distinct_names(tree)
    axes = guess_axes(leaves)
    named = [pattern for pattern, _ in cfg.rules if pattern in leaves]
    if unfit := [name for name in named if name not in axes]:
        raise JaxoffError(
            f"A rule names {unfit[0]}, which is no array of floats and so cannot be quantized."
        )
    names = {layer_of(name): name for name, leaf in leaves.items() if is_kernel(name, leaf)}
    warn_of_other_matrices({name: leaf for name, leaf in leaves.items() if name not in named})
    if not names and not named:
        raise JaxoffError(
            "The params have no leaf to quantize: a float array of two or more axes, named "
            '"kernel", "w" or "weight". '
            "A rule that names a leaf in full selects any other."
        )
    others = [name for name in named if name not in names.values()]
    kernels = {}
    for layer, wish in apply_rules(names, cfg, others).items():
        name = names.get(layer, layer)
        leaf = leaves[name]
        rows = math.prod(leaf.shape[axis] for axis in axes[name].inputs)
        grids = make_grids({layer: wish}, {layer: rows}, leaf.dtype.name, cfg.positive_scales)
        kernels[name] = Kernel(grids[layer], leaf.shape, axes[name])
    return kernels
