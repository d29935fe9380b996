"""From a `Config` to each layer's grid and the intended format, with all that can fail checked."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.formats.registry import checked_format, choose_format
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, checked_leaves, grids_of, model_dtype
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid, PositiveIntGrid

AUTO_GROUP_SIZES = (128, 64, 32)
Wish = dict[str, Any]  # a layer's bits, group_size and symmetric, as `Config` spells them


def grids_for(params: Params, cfg: Config) -> dict[str, Grid]:
    """By layer name: the blocks' in order of use, then the tables'. Layers that a rule skips are absent."""
    if grids_of(params):
        raise JaxoffError(QUANTIZED_ALREADY)
    architecture = params.architecture
    chosen_format = choose_format(cfg.format, architecture)
    wishes = apply_rules(architecture.layers, cfg)
    _check_experts_are_alike(architecture, wishes)
    rows = {layer: architecture.shapes[f"{layer}.kernel"][0] for layer in wishes}
    for table in architecture.tables if cfg.embedding_bits else ():
        layer = table.removesuffix(".kernel")
        wishes[layer] = {"bits": cfg.embedding_bits, "group_size": cfg.group_size, "symmetric": True}
        rows[layer] = architecture.width
    if chosen_format.group_size:
        own_size = {"group_size": chosen_format.group_size}
        wishes |= {layer: wish | own_size for layer, wish in wishes.items() if wish["group_size"] == "auto"}
    scale_dtype = chosen_format.scale_dtype or model_dtype(architecture, checked_leaves(params))
    grids = resolve_group_sizes(wishes, rows, scale_dtype, cfg.positive_scales)
    if cfg.activation_bits:
        grids |= _with_activations({layer: grids[layer] for layer in architecture.layers if layer in grids}, cfg)
    checked_format(cfg.format, params, grids)
    return grids


def _check_experts_are_alike(architecture: Architecture, wishes: Mapping[str, Wish]) -> None:
    for names in (
        names for stage in architecture.blocks for name, names in stage.stacks.items() if name.endswith(".kernel")
    ):
        first, *others = (name.removesuffix(".kernel") for name in names)
        if other := next((layer for layer in others if wishes.get(layer) != wishes.get(first)), None):
            raise JaxoffError(
                f"The rules treat {other} otherwise than {first}. A block's experts run together, so a rule must "
                "match all of them, as '*.experts.*' does."
            )


def resolve_group_sizes(
    wishes: Mapping[str, Wish], rows: Mapping[str, int], scale_dtype: str, positive_scales: bool
) -> dict[str, Grid]:
    """All the layers that leave their group size open get the same one."""

    def divisors(sizes: Any, layers: Any) -> list[int]:
        return [size for size in sizes if all(rows[layer] % size == 0 for layer in layers)]

    automatic = {layer for layer, wish in wishes.items() if wish["group_size"] == "auto" and wish["bits"] < 8}
    auto_size = next(iter(divisors(AUTO_GROUP_SIZES, automatic)), None)
    grids, kind = dict[str, Grid](), PositiveIntGrid if positive_scales else IntGrid
    for layer, wish in wishes.items():
        size = auto_size if layer in automatic else wish["group_size"]
        size = None if size in ("auto", "channel") else size
        if size is not None and rows[layer] % size:
            fitting = ", ".join([*map(str, divisors((256, *AUTO_GROUP_SIZES, 16, 8), rows)), "'channel'"])
            raise JaxoffError(
                f"group_size is {size}, which does not divide the {rows[layer]} inputs of {layer}. "
                f"Sizes that work for this model: {fitting}."
            )
        grids[layer] = kind(wish["bits"], size, wish["symmetric"], scale_dtype)
    return grids


def _with_activations(grids: Mapping[str, Grid], cfg: Config) -> dict[str, Grid]:
    if cfg.allocates or any((each.bits, each.group_size, each.symmetric) != (8, None, True) for each in grids.values()):
        raise JaxoffError(
            "activation_bits=8 needs symmetric 8-bit weights with one scale per channel, which is what int8 "
            "kernels take. Leave bits, group_size and symmetric at their defaults."
        )
    return {layer: replace(grid, activation_bits=cfg.activation_bits) for layer, grid in grids.items()}


def pinned_layers(architecture: Architecture, cfg: Config) -> set[str]:
    """Those whose width a rule gives."""
    return {layer for layer, wish in apply_rules(architecture.layers, cfg).items() if wish.get("pinned")}


def apply_rules(layers: Collection[str], cfg: Config) -> dict[str, Wish]:
    # Where widths are yet to be allocated, 4 stands in, so that every layer gets groups.
    default = {"bits": 4 if cfg.allocates else int(cfg.bits), "group_size": cfg.group_size, "symmetric": cfg.symmetric}
    wishes = dict.fromkeys(layers, default)
    unclaimed = dict.fromkeys(layers)
    for pattern, action in cfg.rules:
        matched = [layer for layer in unclaimed if fnmatchcase(layer, pattern)]
        if not matched:
            raise JaxoffError(
                f"The rule {pattern!r} matches no layer, or only layers of earlier rules. "
                f"Layers have names like {next(iter(layers))} and {[*layers][-1]}."
            )
        for layer in matched:
            del unclaimed[layer]
            if action == SKIP:
                del wishes[layer]
            else:
                wishes[layer] = default | action | {"pinned": "bits" in action}
    if not wishes:
        raise JaxoffError("The rules skip every layer, which leaves nothing to quantize.")
    return wishes
