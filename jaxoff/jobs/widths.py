"""A size in place of a width: which layers may differ, what each choice costs, and choosing."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from jaxoff.algorithms.allocation import allocate, temper_harms
from jaxoff.algorithms.method import Method
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.sizes import format_bytes, parse_bytes
from jaxoff.formats.exporting import export_bytes, stored_bytes, stored_modules
from jaxoff.formats.registry import choose_format
from jaxoff.jobs.layer_grids import pinned_layers
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, abstract_leaves
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray

_HEADER_BYTES = 200  # for each tensor, in the shard and in the index


@dataclass(frozen=True)
class Choices:
    """Sets of layers that share a width or a GGUF type, and each set's cost at each of those."""

    grids: Mapping[str, Grid]  # all that is settled, and the widths of the layers that a rule fixed
    sets: list[list[str]]
    widths: tuple[Any, ...]  # bits, or the types' names
    options: Mapping[str, tuple[Grid, ...]]  # by layer, its grid at each
    cost: np.ndarray  # [sets, widths]
    budget: int

    @property
    def among_types(self) -> bool:
        return isinstance(self.widths[0], str)

    def at(self, columns: Any) -> dict[str, Grid]:
        chosen = zip(self.sets, columns, strict=True)
        return dict(self.grids) | {layer: self.options[layer][at] for layers, at in chosen for layer in layers}

    def provisional(self) -> dict[str, Grid]:
        """An allocation of about the final size, for planning: as even as the budget allows."""
        columns, room = np.zeros(len(self.sets), int), self.budget - self.cost[:, 0].sum()
        for steps in np.diff(np.maximum.accumulate(self.cost, axis=1)).T:
            widened = np.cumsum(steps) <= room
            columns, room = columns + widened, room - steps[widened].sum()
            if not widened.all():
                break
        return self.at(columns)


def choices_for(params: Params, grids: Mapping[str, Grid], cfg: Config) -> Choices:
    """Raises if no allocation is small enough."""
    architecture = params.architecture
    chosen_format, pinned = choose_format(cfg.format, architecture, grids), pinned_layers(architecture, cfg)
    fused = [[layer for layer in architecture.layers if layer in grids]]
    if chosen_format.mixes_widths:
        fused = [[layer for layer in layers if layer in grids] for layers in architecture.layers_by_input]
    if cfg.format == "auto" and chosen_format.packs(architecture):
        # transformers unpacks all routed experts by one scheme.
        fused = [layers for layers in fused if architecture.expert_layers.isdisjoint(layers)]
        fused.append([layer for layer in architecture.expert_layers if layer in grids])
    settled, sets = dict(grids), []
    for layers in fused:
        if fixed := [grids[layer] for layer in layers if layer in pinned]:
            others = (layer for layer in layers if layer not in pinned)
            is_integer = fixed[0].kind == "int"
            settled |= {
                layer: replace(grids[layer], bits=fixed[0].bits) if is_integer else fixed[0] for layer in others
            }
        elif layers:
            sets.append(layers)
    if not sets:
        raise JaxoffError("The rules fix the width of every layer, which leaves nothing to allocate.")

    def cost_of(layer: str, bits: int) -> int:
        return kernel_cost(architecture.shapes[f"{layer}.kernel"], settled[layer], bits)

    @cache
    def kernel_cost(shape: tuple[int, ...], grid: Grid, bits: int) -> int:
        kernel = abstract_qarray(shape, replace(grid, bits=bits))
        if cfg.average_bits is not None:
            return kernel.size * bits
        if not chosen_format.packs(architecture):
            return kernel.nbytes
        return stored_bytes([chosen_format.write_layer(architecture, "", kernel)])

    free = {layer for layers in sets for layer in layers}
    in_blocks = {layer: settled[layer] for layer in architecture.layers if layer in settled}
    if cfg.average_bits is not None:
        per_bit = sum(cost_of(layer, 1) for layer in in_blocks)
        total, rest = math.floor(cfg.average_bits * per_bit + 1e-6), 0
    else:
        total, rest = parse_bytes(cfg.max_size), unquantized_bytes(params, settled, cfg)
    rest += sum(cost_of(layer, grid.bits) for layer, grid in in_blocks.items() if layer not in free)
    symmetric = all(settled[layer].symmetric for layer in free)
    widths = chosen_format.widths if symmetric else chosen_format.asymmetric_widths
    cost = np.array([[sum(cost_of(layer, bits) for layer in layers) for bits in widths] for layers in sets])
    if (least := rest + int(cost.min(axis=1).sum())) > total:
        if cfg.average_bits is not None:
            raise JaxoffError(
                f"average_bits is {cfg.average_bits}, and the rules need {least / per_bit:.2f} at least."
                if pinned
                else f"average_bits is {cfg.average_bits}, and this format's least width is {widths[0]}."
            )
        raise JaxoffError(
            f"max_size is {format_bytes(total)}, and the model needs {least:,} bytes even at {widths[0]} bits."
        )
    options = {layer: tuple(replace(settled[layer], bits=bits) for bits in widths) for layer in free}
    return Choices(settled, sets, widths, options, cost, total - rest)


def unquantized_bytes(params: Params, grids: Mapping[str, Grid], cfg: Config) -> int:
    """All of the weight files but the quantized layers' tensors."""
    architecture, leaves = params.architecture, abstract_leaves(params, grids)
    chosen_format = choose_format(cfg.format, architecture, grids)
    if not chosen_format.packs(architecture):
        size = format_bytes(export_bytes(params, grids, cfg.format))
        warnings.warn(
            f"max_size bounds the packed weights in jaxoff, but {chosen_format.name} does not pack a "
            f"{architecture.model_type} model: the export will take {size}.",
            JaxoffWarning,
            stacklevel=4,
        )
    quantized = {f"{layer}.kernel" for layer in grids} - set(architecture.tables)
    others = {name: leaf for name, leaf in leaves.items() if name not in quantized}
    headers = _HEADER_BYTES * (len(others) + 4 * len(grids)) + chosen_format.extra_bytes(params)
    return stored_bytes(stored_modules(architecture, others, chosen_format)) + headers


def choose_widths(params: Params, choices: Choices, by_layer: Mapping[str, np.ndarray], method: Method) -> np.ndarray:
    """The columns of `choices` that do the least harm, one for each of its sets. `by_layer` has their harms."""
    harm = np.array([sum(by_layer[layer] for layer in layers) for layers in choices.sets])
    if not np.isfinite(harm).all():
        raise JaxoffError("The model's gradients are not finite, so no widths can be chosen. Pass bits instead.")
    if method.solves:
        sizes = [sum(weight_count(params.architecture, layer) for layer in layers) for layers in choices.sets]
        harm = temper_harms(harm, np.array(sizes))
    return allocate(harm, choices.cost, choices.budget)


def weight_count(architecture: Architecture, layer: str) -> int:
    """Of a layer or a table."""
    return math.prod(architecture.shapes.get(layer) or architecture.shapes[f"{layer}.kernel"])
