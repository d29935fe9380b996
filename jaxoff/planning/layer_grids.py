"""From what a `Config` wishes for each layer to its grid, with all that can fail checked."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.recipes import MIX_FORMATS
from jaxoff.formats.base import Format
from jaxoff.formats.loading import QUANTIZED_ALREADY
from jaxoff.formats.menus import AUTO_GROUP_SIZES
from jaxoff.formats.registry import choose_format, holding_format
from jaxoff.models.chain import StageChain
from jaxoff.models.params import Params, checked_leaves, grids_of, model_dtype
from jaxoff.models.sizes import input_count
from jaxoff.planning.wishes import Wish, family_wishes, open_tables, with_usual_tables
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import INPUT_SCALE, Grid
from jaxoff.quant.grids.integer import IntGrid, PositiveIntGrid


@dataclass(frozen=True)
class Draft:
    """The grids of a family's model, before a size or a recipe has chosen among any.

    Attributes:
        grids: by layer: the blocks' in order of use, then the tables'. A layer that stays dense is
            absent.
        pinned: the layers that keep their grid, whatever is chosen.
        is_mix: the format has set the grids of the other layers.
        format: the one whose menu the other layers choose from.
    """

    grids: dict[str, Grid]
    pinned: set[str]
    is_mix: bool
    format: Format


def draft_grids(params: Params, cfg: Config) -> Draft:
    if grids_of(params):
        raise JaxoffError(QUANTIZED_ALREADY)
    architecture = params.architecture
    wishes = family_wishes(architecture, cfg)
    name = MIX_FORMATS[cfg.recipe] if cfg.recipe else cfg.format
    intended = choose_format(name, architecture, kinds={wish.grid for wish in wishes.values()})
    if intended.packs_tables:
        wishes = with_usual_tables(wishes, architecture.chain, cfg, intended.widths)
    mix = intended.mix(architecture, cfg)
    if mix is None:
        grids = _wished_grids(params, wishes, intended, cfg)
        if cfg.activation_bits:
            grids |= _with_activations(architecture.chain, grids, cfg)
        pinned = {layer for layer, wish in wishes.items() if wish.is_pinned}
        return Draft(grids, pinned, False, holding_format(cfg.format, params, grids))
    # A mix takes nothing from a rule, so any rule takes its layers out of it.
    ruled = {layer: wish for layer, wish in wishes.items() if wish.is_ruled}
    found = mix | _wished_grids(params, ruled, intended, cfg)
    kept = [layer for layer in architecture.chain.layers if layer in wishes]
    kept += open_tables(architecture.chain.tables, cfg)
    kept += [table for table in architecture.chain.further_tables if table in wishes]
    grids = {layer: grid for layer in kept if (grid := found[layer])}
    holding_format(cfg.format, params, grids)
    return Draft(grids, set(ruled), True, intended)


def _wished_grids(
    params: Params, wishes: Mapping[str, Wish], intended: Format, cfg: Config
) -> dict[str, Grid]:
    """The format settles the scales' dtype, the group size and the grid, if it has a need."""
    architecture = params.architecture
    wishes = dict(wishes)
    rows = {layer: input_count(architecture, layer) for layer in wishes}
    for layer, wish in wishes.items():
        usual_size = intended.usual_group_size(rows[layer])
        if usual_size and wish.is_integer and wish.group_size == "auto":
            wishes[layer] = replace(wish, group_size=usual_size)
    scale_dtype = intended.scale_dtype or model_dtype(architecture, checked_leaves(params))
    wished = make_grids(wishes, rows, scale_dtype, cfg.positive_scales)
    grids = {layer: intended.own_grid(architecture, layer, grid) for layer, grid in wished.items()}
    return {layer: grid for layer, grid in grids.items() if grid is not None}


def make_grids(
    wishes: Mapping[str, Wish], rows: Mapping[str, int], scale_dtype: str, positive_scales: bool
) -> dict[str, Grid]:
    """By layer. `rows` has each layer's number of inputs.

    All the layers below 8 bits that leave their group size open get the same one.
    """
    grouped = {
        layer
        for layer, wish in wishes.items()
        if wish.is_integer and wish.group_size == "auto" and _bits_of(wish) < 8
    }
    auto_sizes = _divisors(AUTO_GROUP_SIZES, {rows[layer] for layer in grouped})
    integer_grid = PositiveIntGrid if positive_scales else IntGrid
    grids: dict[str, Grid] = {}
    for layer, wish in wishes.items():
        if not wish.is_integer:
            grids[layer] = _named_grid(layer, wish, rows[layer], scale_dtype)
            continue
        size = None
        if isinstance(wish.group_size, int):
            size = wish.group_size
            _check_group_size(layer, size, rows)
        elif layer in grouped and auto_sizes:
            size = auto_sizes[0]
        grids[layer] = integer_grid(_bits_of(wish), size, wish.symmetric, scale_dtype)
    return grids


def _bits_of(integer: Wish) -> int:
    """A rule may spell the default width as "auto"."""
    return integer.bits if isinstance(integer.bits, int) else 8


def _divisors(sizes: Iterable[int], counts: Collection[int]) -> list[int]:
    return [size for size in sizes if all(count % size == 0 for count in counts)]


def _check_group_size(layer: str, size: int, rows: Mapping[str, int]) -> None:
    if rows[layer] % size:
        fitting = _divisors((256, *AUTO_GROUP_SIZES, 16, 8), rows.values())
        listed = ", ".join([*map(str, fitting), "'channel'"])
        raise JaxoffError(
            f"group_size is {size}, which does not divide the {rows[layer]} inputs of {layer}. "
            f"Sizes that work for this model: {listed}."
        )


def _named_grid(layer: str, wish: Wish, rows: int, model_dtype: str) -> Grid:
    """A named grid has its own width and symmetry, and a few group sizes at most."""
    grid = GRIDS[wish.grid].standard(model_dtype)
    defaults = Wish(wish.grid)
    allowed: dict[str, list[object]] = {
        "bits": [grid.bits],
        "group_size": [grid.group_size or "channel", *grid.other_group_sizes],
        "symmetric": [grid.symmetric],
    }
    for name, values in allowed.items():
        given = getattr(wish, name)
        if given not in (getattr(defaults, name), *values):
            expected = " or ".join(map(repr, values))
            raise JaxoffError(
                f"{name} is {given!r}, and the grid {grid.kind} has {expected}. Leave {name} out."
            )
    if isinstance(wish.group_size, int):
        grid = replace(grid, group_size=wish.group_size)
    if rows % grid.block_rows:
        raise JaxoffError(
            f"The grid {grid} needs a multiple of {grid.block_rows} inputs, and {layer} has "
            f"{rows}. Give such layers another grid by a rule, or use a recipe that suits them: "
            "FP8_DYNAMIC, or any of llama.cpp's."
        )
    return grid


def _with_activations(chain: StageChain, grids: Mapping[str, Grid], cfg: Config) -> dict[str, Grid]:
    """The grids of the blocks' layers, which now round their inputs too."""
    rounding = {
        layer: replace(grid, activation_bits=cfg.activation_bits)
        for layer, grid in grids.items()
        if layer in chain.layers
    }
    distinct = dict.fromkeys(rounding.values())
    for grid in distinct:
        needs_peaks = INPUT_SCALE in grid.part_shapes(grid.block_rows, 1)
        if grid.input_bits != cfg.activation_bits or (needs_peaks and not cfg.measures_peaks):
            raise JaxoffError(
                f"activation_bits is {cfg.activation_bits}, which does not go with a layer on the "
                f"grid {grid.kind}. It is 8 for the grids int and fp8, and 4 for nvfp4 and mxfp4, "
                "given by --grid."
            )
    integers = [grid for grid in distinct if grid.kind == IntGrid.kind]
    are_int8 = all(grid.bits == 8 and grid.symmetric and not grid.group_size for grid in integers)
    if cfg.allocates or not are_int8:
        raise JaxoffError(
            "activation_bits=8 needs symmetric 8-bit weights with one scale per channel, which "
            "is what int8 kernels take. Leave bits, group_size and symmetric at their defaults."
        )
    return rounding
