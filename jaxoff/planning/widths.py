"""A size in place of a width: which layers may differ, what each choice costs, and choosing."""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np

from jaxoff.algorithms.allocation import Limit
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.sizes import bytes_of, format_bytes, parse_bytes
from jaxoff.fitting.choices import Choices
from jaxoff.formats.base import Format
from jaxoff.formats.exporting import export_bytes, stored_bytes, stored_modules
from jaxoff.formats.registry import choose_format
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, abstract_leaves
from jaxoff.planning.layer_grids import AUTO_GROUP_SIZES, input_count, pinned_layers
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray

_HEADER_BYTES = 200  # for each tensor, in the shard and in the index


def choices_for(params: Params, grids: Mapping[str, Grid], cfg: Config) -> Choices:
    """Raises if no allocation is small enough."""
    architecture = params.architecture
    chosen_format = choose_format(cfg.format, architecture, grids)
    pinned = pinned_layers(architecture, cfg)
    settled, sets = _free_sets(
        architecture, grids, pinned, chosen_format, is_auto=cfg.format == "auto"
    )
    free = {layer for layers in sets for layer in layers}
    symmetric = all(settled[layer].symmetric for layer in free)
    widths = chosen_format.widths if symmetric else chosen_format.asymmetric_widths
    sizes = AUTO_GROUP_SIZES if _leaves_groups_open(cfg, chosen_format, architecture) else (None,)
    options: dict[str, tuple[Grid, ...]] = {}
    for layers in sets:
        rows = math.gcd(*(input_count(architecture, layer) for layer in layers))
        options |= {layer: _options(settled[layer], rows, widths, sizes) for layer in layers}

    @cache
    def kernel_cost(shape: tuple[int, ...], grid: Grid) -> tuple[int, int, int]:
        """The bits of its codes, the bits of all else, and the bytes that it adds to the export."""
        kernel = abstract_qarray(shape, grid)
        packs = cfg.max_size is not None and chosen_format.packs(architecture)
        stored = (
            stored_bytes([chosen_format.write_layer(architecture, "", kernel)])
            if packs
            else kernel.nbytes
        )
        return kernel.size * grid.bits, 8 * (kernel.nbytes - bytes_of(kernel.codes)), stored

    def costs_of(layers: Iterable[str], column: int | None = None) -> np.ndarray:
        own = {
            layer: settled[layer] if column is None else options[layer][column] for layer in layers
        }
        each = (
            kernel_cost(architecture.shapes[kernel_of(layer)], grid) for layer, grid in own.items()
        )
        return sum(map(np.array, each), np.zeros(3, int))

    columns = range(len(widths) * len(sizes))
    in_blocks = [layer for layer in architecture.layers if layer in settled]
    costs = np.array([[costs_of(layers, at) for at in columns] for layers in sets])
    fixed_codes, _, fixed_bytes = costs_of(set(in_blocks) - free).tolist()
    if cfg.average_bits is not None:
        per_bit = sum(weight_count(architecture, layer) for layer in in_blocks)
        cost = costs[..., 0]
        total = math.floor(cfg.average_bits * per_bit + 1e-6)
        rest = fixed_codes
    else:
        cost = costs[..., 2]
        total = parse_bytes(cfg.max_size)
        rest = unquantized_bytes(params, settled, cfg) + fixed_bytes
    if (least := rest + int(cost.min(axis=1).sum())) > total:
        if cfg.average_bits is not None:
            raise JaxoffError(
                f"average_bits is {cfg.average_bits}, and the rules need {least / per_bit:.2f} at "
                "least."
                if pinned
                else (
                    f"average_bits is {cfg.average_bits}, and this format's least width is "
                    f"{widths[0]}."
                )
            )
        raise JaxoffError(
            f"max_size is {format_bytes(total)}, and the model needs {least:,} bytes even at "
            f"{widths[0]} bits."
        )
    choices = Choices(
        settled,
        sets,
        set_sizes(architecture, sets),
        tuple(bits for bits in widths for _ in sizes),
        options,
        cost,
        total - rest,
    )
    if cfg.average_bits is None or len(sizes) == 1:
        return choices
    # The scales take no more in all than with the group size that "auto" stands for beside `bits`.
    budget = choices.budget + int(costs_of(free)[1])
    return replace(
        choices, cost=cost + costs[..., 1], budget=budget, code_bits=Limit(cost, choices.budget)
    )


def _free_sets(
    architecture: Architecture,
    grids: Mapping[str, Grid],
    pinned: set[str],
    chosen_format: Format,
    is_auto: bool,
) -> tuple[dict[str, Grid], list[list[str]]]:
    """The grids, with a pinned layer's width on those that are fused with it; and the sets that are
    left to choose.
    """
    fused = [[layer for layer in architecture.layers if layer in grids]]
    if chosen_format.mixes_widths:
        fused = [
            [layer for layer in layers if layer in grids] for layers in architecture.layers_by_input
        ]
    if is_auto and chosen_format.packs(architecture):
        # transformers unpacks all routed experts by one scheme.
        fused = [layers for layers in fused if architecture.expert_layers.isdisjoint(layers)]
        fused.append([layer for layer in architecture.expert_layers if layer in grids])
    settled = dict(grids)
    sets = []
    for layers in fused:
        if fixed := [grids[layer] for layer in layers if layer in pinned]:
            others = (layer for layer in layers if layer not in pinned)
            is_integer = fixed[0].kind == "int"
            settled |= {
                layer: replace(grids[layer], bits=fixed[0].bits) if is_integer else fixed[0]
                for layer in others
            }
        elif layers:
            sets.append(layers)
    if not sets:
        raise JaxoffError(
            "The rules fix the width of every layer, which leaves nothing to allocate."
        )
    return settled, sets


def _options(
    grid: Grid, rows: int, widths: Iterable[int], sizes: Iterable[int | None]
) -> tuple[Grid, ...]:
    """The grid's own group size stands in for None, and for one that does not divide `rows`."""
    fitting = [size if size and rows % size == 0 else grid.group_size for size in sizes]
    return tuple(
        replace(grid, bits=bits, group_size=size) for bits, size in product(widths, fitting)
    )


def _leaves_groups_open(cfg: Config, chosen: Format, architecture: Architecture) -> bool:
    is_given = cfg.group_size != "auto" or any("group_size" in action for _, action in cfg.rules)
    return (
        not (is_given or chosen.group_size) and chosen.mixes_widths and chosen.packs(architecture)
    )


def unquantized_bytes(params: Params, grids: Mapping[str, Grid], cfg: Config) -> int:
    """All of the weight files but the quantized layers' tensors."""
    architecture = params.architecture
    leaves = abstract_leaves(params, grids)
    chosen_format = choose_format(cfg.format, architecture, grids)
    if not chosen_format.packs(architecture):
        size = format_bytes(export_bytes(params, grids, cfg.format))
        warnings.warn(
            f"max_size bounds the packed weights in jaxoff, but {chosen_format.name} does not "
            f"pack a {architecture.model_type} model: the export will take {size}.",
            JaxoffWarning,
            stacklevel=4,
        )
    quantized = {kernel_of(layer) for layer in grids} - set(architecture.tables)
    others = {name: leaf for name, leaf in leaves.items() if name not in quantized}
    headers = _HEADER_BYTES * (len(others) + 4 * len(grids)) + chosen_format.extra_bytes(params)
    return stored_bytes(stored_modules(architecture, others, chosen_format)) + headers


def set_sizes(architecture: Architecture, sets: Iterable[Iterable[str]]) -> list[int]:
    return [sum(weight_count(architecture, layer) for layer in layers) for layers in sets]


def weight_count(architecture: Architecture, layer: str) -> int:
    """Of a layer or a table."""
    return math.prod(architecture.shapes.get(layer) or architecture.shapes[kernel_of(layer)])
