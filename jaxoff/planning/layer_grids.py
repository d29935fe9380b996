"""From a `Config` to each layer's grid and the intended format, with all that can fail checked."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from jaxoff.core.config import SKIP, Config
from jaxoff.core.errors import JaxoffError
from jaxoff.formats.gguf.layout import block_span
from jaxoff.formats.gguf.recipes import fitting_grid, llama_cpp_types
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.formats.registry import checked_format, choose_format
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import is_kernel_name, kernel_of, layer_of
from jaxoff.models.params import Params, checked_leaves, grids_of, model_dtype
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid, PositiveIntGrid

AUTO_GROUP_SIZES = (128, 64, 32)
Wish = dict[str, Any]  # a layer's grid, bits, group_size and symmetric, as `Config` spells them


def grids_for(params: Params, cfg: Config) -> dict[str, Grid]:
    """By layer name: the blocks' in order of use, then the tables'. Layers that a rule skips are
    absent.
    """
    if grids_of(params):
        raise JaxoffError(QUANTIZED_ALREADY)
    architecture = params.architecture
    wishes = _family_wishes(architecture, cfg)
    _check_experts_are_alike(architecture, wishes)
    rows = {layer: input_count(architecture, layer) for layer in wishes}
    chosen_format = choose_format(
        "gguf" if cfg.recipe else cfg.format, architecture, kinds=_kinds_in(wishes)
    )
    for wish in (
        wish
        for wish in wishes.values()
        if (wish["grid"], wish["group_size"]) == (IntGrid.kind, "auto")
    ):
        wish["group_size"] = chosen_format.group_size or "auto"
    scale_dtype = chosen_format.scale_dtype or model_dtype(architecture, checked_leaves(params))
    by_type = _gguf_mix(architecture, wishes, cfg) if sets_gguf_types(cfg) else {}
    own = {layer: wish for layer, wish in wishes.items() if layer not in by_type}
    found = resolve_group_sizes(own, rows, scale_dtype, cfg.positive_scales) | by_type
    tables = (layer_of(table) for table in architecture.tables)
    grids = {layer: grid for layer in (*architecture.layers, *tables) if (grid := found.get(layer))}
    if cfg.activation_bits:
        grids |= _with_activations(
            {layer: grids[layer] for layer in architecture.layers if layer in grids}, cfg
        )
    checked_format(cfg.format, params, grids)
    return grids


def _family_wishes(architecture: Architecture, cfg: Config) -> dict[str, Wish]:
    """A rule that names a token table does for that one what `embedding_bits` does for all."""
    ruled = {
        pattern: action for pattern, action in reversed(cfg.rules) if pattern in architecture.tables
    }
    for name, action in cfg.rules:
        if name in ruled and (
            action == SKIP or "bits" not in action or set(action) - {"bits", "group_size"}
        ):
            raise JaxoffError(
                f"The rule for {name} is {action!r}. A token table takes bits, and perhaps a "
                "group_size."
            )
        is_layer = layer_of(name) in architecture.layers
        if name in architecture.shapes and not (is_layer or name in ruled):
            raise JaxoffError(
                f"A rule names {name}. Runtimes take only linear layers and token tables quantized."
            )
    wishes = apply_rules(
        architecture.layers,
        replace(cfg, rules=[rule for rule in cfg.rules if rule[0] not in ruled]),
    )
    wish = {
        "grid": IntGrid.kind,
        "bits": cfg.embedding_bits,
        "symmetric": True,
        "ruled": True,
        "pinned": True,
    }
    wish["group_size"] = cfg.group_size if cfg.grid == "int" else "auto"
    tables = (table for table in architecture.tables if cfg.embedding_bits or table in ruled)
    return wishes | {layer_of(table): wish | ruled.get(table, {}) for table in tables}


def input_count(architecture: Architecture, layer: str) -> int:
    """Of a layer or a table."""
    return (
        architecture.shapes[kernel_of(layer)][0]
        if layer in architecture.layers
        else architecture.width
    )


def sets_gguf_types(cfg: Config) -> bool:
    """Whether a recipe or a size chooses among GGUF's types, for the layers that no
    rule speaks of.
    """
    is_plain = not cfg.first_given("group_size", "symmetric", "positive_scales", "activation_bits")
    return bool(cfg.recipe) or (cfg.format == "gguf" and cfg.max_size is not None and is_plain)


def _gguf_mix(
    architecture: Architecture, wishes: Mapping[str, Wish], cfg: Config
) -> dict[str, Grid | None]:
    """llama.cpp's own. For a size, one stands in until the types are chosen."""
    choose_format("gguf", architecture).check(architecture, {})
    return {
        layer: fitting_grid(type_name, block_span(architecture, layer))
        for layer, type_name in llama_cpp_types(architecture, cfg.recipe or "Q4_K_S").items()
        if (layer in wishes or layer not in architecture.layers)
        and not wishes.get(layer, {}).get("ruled")
    }


def _kinds_in(wishes: Mapping[str, Wish]) -> set[str]:
    return {wish["grid"] for wish in wishes.values()}


def _check_experts_are_alike(architecture: Architecture, wishes: Mapping[str, Wish]) -> None:
    for names in (
        names
        for stage in architecture.blocks
        for name, names in stage.stacks.items()
        if is_kernel_name(name)
    ):
        first, *others = (layer_of(name) for name in names)
        if other := next(
            (layer for layer in others if wishes.get(layer) != wishes.get(first)), None
        ):
            raise JaxoffError(
                f"The rules treat {other} otherwise than {first}. A block's experts run together, "
                "so a rule must match all of them, as '*.experts.*' does."
            )


def resolve_group_sizes(
    wishes: Mapping[str, Wish], rows: Mapping[str, int], scale_dtype: str, positive_scales: bool
) -> dict[str, Grid]:
    """All the layers that leave their group size open get the same one."""

    def divisors(sizes: Any, layers: Any) -> list[int]:
        return [size for size in sizes if all(rows[layer] % size == 0 for layer in layers)]

    integers = {layer: wish for layer, wish in wishes.items() if wish["grid"] == "int"}
    automatic = {
        layer
        for layer, wish in integers.items()
        if wish["group_size"] == "auto" and wish["bits"] < 8
    }
    auto_size = next(iter(divisors(AUTO_GROUP_SIZES, automatic)), None)
    grids = dict[str, Grid]()
    kind = PositiveIntGrid if positive_scales else IntGrid
    for layer, wish in wishes.items():
        if layer not in integers:
            grids[layer] = _named_grid(layer, wish, rows[layer], scale_dtype)
            continue
        size = auto_size if layer in automatic else wish["group_size"]
        size = None if size in ("auto", "channel") else size
        if size is not None and rows[layer] % size:
            fitting = ", ".join(
                [*map(str, divisors((256, *AUTO_GROUP_SIZES, 16, 8), rows)), "'channel'"]
            )
            raise JaxoffError(
                f"group_size is {size}, which does not divide the {rows[layer]} inputs of {layer}. "
                f"Sizes that work for this model: {fitting}."
            )
        grids[layer] = kind(wish["bits"], size, wish["symmetric"], scale_dtype)
    return grids


def _named_grid(layer: str, wish: Wish, rows: int, model_dtype: str) -> Grid:
    grid = GRIDS[wish["grid"]].standard(model_dtype)  # type: ignore[attr-defined]
    sizes = [grid.group_size or "channel", *grid.other_group_sizes]
    allowed = {
        "bits": [None, grid.bits],
        "group_size": ["auto", *sizes],
        "symmetric": [True, grid.symmetric],
    }
    for name, values in allowed.items():
        if wish[name] not in values:
            expected = " or ".join(map(repr, values[1:]))
            raise JaxoffError(
                f"{name} is {wish[name]!r}, and the grid {grid.kind} has {expected}. Leave {name} "
                "out."
            )
    grid = (
        replace(grid, group_size=wish["group_size"])
        if isinstance(wish["group_size"], int)
        else grid
    )
    if rows % grid.block_rows:
        raise JaxoffError(
            f"The grid {grid} needs a multiple of {grid.block_rows} inputs, and {layer} has "
            f"{rows}. Give such layers another grid by a rule, or use a recipe that suits them: "
            "FP8_DYNAMIC, or any of llama.cpp's."
        )
    return grid


def _with_activations(grids: Mapping[str, Grid], cfg: Config) -> dict[str, Grid]:
    for grid in grids.values():
        if grid.input_bits != cfg.activation_bits or (
            grid.kind == "nvfp4" and not cfg.measures_peaks
        ):
            raise JaxoffError(
                f"activation_bits is {cfg.activation_bits}, which does not go with a layer on the "
                f"grid {grid.kind}. It is 8 for the grids int and fp8, and 4 for nvfp4 and mxfp4, "
                "given by --grid."
            )
    integers = (each for each in grids.values() if each.kind == "int")
    if cfg.allocates or any(
        (each.bits, each.group_size, each.symmetric) != (8, None, True) for each in integers
    ):
        raise JaxoffError(
            "activation_bits=8 needs symmetric 8-bit weights with one scale per channel, which "
            "is what int8 kernels take. Leave bits, group_size and symmetric at their defaults."
        )
    return {
        layer: replace(grid, activation_bits=cfg.activation_bits) for layer, grid in grids.items()
    }


def pinned_layers(architecture: Architecture, cfg: Config) -> set[str]:
    """Those whose width a rule gives.

    Among GGUF's types any rule counts, and so does embedding_bits.
    """
    key = "ruled" if sets_gguf_types(cfg) else "pinned"
    return {layer for layer, wish in _family_wishes(architecture, cfg).items() if wish.get(key)}


def apply_rules(
    layers: Collection[str], cfg: Config, others: Collection[str] = ()
) -> dict[str, Wish]:
    """`others` are leaves that a rule names in full, and that no glob matches."""
    # Where widths are yet to be allocated, 4 stands in, so that every layer gets groups.
    bits = 4 if cfg.allocates or cfg.recipe else cfg.chosen_bits
    integer = {
        "grid": "int",
        "bits": bits,
        "group_size": cfg.group_size,
        "symmetric": cfg.symmetric,
    }
    default = integer if cfg.grid == "int" else integer | {"grid": cfg.grid, "bits": cfg.given_bits}
    wishes = {layer: dict(default) for layer in (*layers, *others)}
    unclaimed = dict.fromkeys(wishes)
    names = list(layers or others)
    for pattern, action in cfg.rules:
        matched = [
            layer
            for layer in unclaimed
            if pattern in (layer, kernel_of(layer))
            or (layer not in others and fnmatchcase(layer, pattern))
        ]
        if not matched:
            raise JaxoffError(
                f"The rule {pattern!r} matches no layer, or only layers of earlier rules. "
                f"Layers have names like {names[0]} and {names[-1]}."
            )
        for layer in matched:
            del unclaimed[layer]
            if action == SKIP:
                del wishes[layer]
            else:
                wishes[layer] = _ruled_wish(default, action)
    if not wishes:
        raise JaxoffError("The rules skip every layer, which leaves nothing to quantize.")
    return wishes


def _ruled_wish(default: Wish, action: Mapping[str, Any]) -> Wish:
    """A width alone means the integer grid.

    A rule that changes the grid takes nothing over from the other one.
    """
    grid = action.get("grid", "int" if "bits" in action else default["grid"])
    if grid != default["grid"]:
        default = {
            "grid": grid,
            "bits": 8 if grid == "int" else None,
            "group_size": "auto",
            "symmetric": True,
        }
    return (
        default
        | dict(action)
        | {"pinned": not action.keys().isdisjoint({"bits", "grid"}), "ruled": True}
    )
