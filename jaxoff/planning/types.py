"""A GGUF recipe or size as a choice among GGUF's types, for each tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.sizes import format_bytes, parse_bytes
from jaxoff.fitting.choices import Choices, Proxy
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.gguf.blocks import ggml_type, grid_of_type, row_bytes
from jaxoff.formats.gguf.layout import block_span
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.formats.gguf.recipes import RELATIVE_ERRORS, fitting_grid, types_to_choose_from
from jaxoff.models.params import Params
from jaxoff.planning.layer_grids import input_count, pinned_layers
from jaxoff.planning.widths import set_sizes, weight_count
from jaxoff.quant.grids.base import Grid

_ALIGNMENT = 32  # of each tensor in the file


def type_choices(params: Params, grids: Mapping[str, Grid], cfg: Config) -> Choices | None:
    """`grids` are llama.cpp's mix, whose size is a recipe's budget.

    None if they stay. Raises if nothing fits.
    """
    architecture = params.architecture
    types = types_to_choose_from(cfg.recipe)
    if cfg.recipe and (not types or cfg.method == "rtn" or not architecture.predicts_tokens):
        return None
    pinned = pinned_layers(architecture, cfg)
    by_tensor = dict[str, list[str]]()
    for layer in (layer for layer in grids if layer not in pinned):
        by_tensor.setdefault(tensor_name(architecture, layer), []).append(layer)
    if not (sets := list(by_tensor.values())):
        raise JaxoffError("The rules fix the grid of every layer, which leaves nothing to choose.")
    rows = {layer: input_count(architecture, layer) for layers in sets for layer in layers}
    spans = {layer: block_span(architecture, layer) for layer in rows}
    by_span: dict[int, Any] = {
        span: tuple(fitting_grid(name, span) for name in types) for span in set(spans.values())
    }
    options = {layer: by_span[span] for layer, span in spans.items()}

    def cost_of(layers: list[str], grid: Grid) -> int:
        columns = sum(weight_count(architecture, layer) // rows[layer] for layer in layers)
        return -(-columns * row_bytes(grid, rows[layers[0]]) // _ALIGNMENT) * _ALIGNMENT

    cost = np.array([[cost_of(layers, grid) for grid in options[layers[0]]] for layers in sets])
    budget = sum(cost_of(layers, grids[layers[0]]) for layers in sets)
    if cfg.max_size is not None:
        total = parse_bytes(cfg.max_size)
        rest = export_bytes(params, grids, "gguf") - budget
        if (least := rest + int(cost.min(axis=1).sum())) > total:
            raise JaxoffError(
                f"max_size is {format_bytes(total)}, and the model needs {least:,} bytes even in "
                "GGUF's smallest types."
            )
        budget = total - rest
    ratios = {
        layer: [RELATIVE_ERRORS[str(ggml_type(grid))] for grid in options[layer]]
        for layer in options
        if layer in architecture.layers
    }
    proxy = Proxy(grid_of_type("Q4_0"), ratios)
    sizes = set_sizes(architecture, sets)
    return Choices(
        grids, sets, sizes, types, options, cost, budget, proxy=proxy, rounds_head_inputs=True
    )
