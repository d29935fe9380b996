"""GGUF's types as a choice for each tensor."""

from collections.abc import Mapping, Sequence

from jaxoff.formats.gguf.blocks import ggml_type, grid_of_type, row_bytes
from jaxoff.formats.gguf.header import ALIGNMENT
from jaxoff.formats.gguf.layout import block_span
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.formats.gguf.recipes import RELATIVE_ERRORS, fitting_grid
from jaxoff.formats.menus import Menu, Options
from jaxoff.models.architecture import Architecture
from jaxoff.models.sizes import input_count, weight_count
from jaxoff.quant.grids.base import Grid


class Types(Menu):
    """Each tensor takes one of these types, or llama.cpp's fallback for its rows."""

    proxy = grid_of_type("Q4_0")
    rounds_head_inputs = True

    def __init__(self, architecture: Architecture, types: tuple[str, ...]) -> None:
        self._architecture = architecture
        self._types = types

    def sets(self, grids: Mapping[str, Grid]) -> list[list[str]]:
        by_tensor: dict[str, list[str]] = {}
        for layer in grids:
            by_tensor.setdefault(tensor_name(self._architecture, layer), []).append(layer)
        return list(by_tensor.values())

    def options(self, grids: Mapping[str, Grid], sets: Sequence[Sequence[str]]) -> Options:
        options: dict[str, tuple[Grid, ...]] = {}
        for layers in sets:
            span = block_span(self._architecture, layers[0])
            # Every type gives a grid here: a layer that none fits stays dense, and is in no set.
            fitting = tuple(filter(None, (fitting_grid(name, span) for name in self._types)))
            options |= dict.fromkeys(layers, fitting)
        return Options(self._types, options, "in GGUF's smallest types")

    def bytes_of(self, grids: Mapping[str, Grid]) -> int:
        """The layers make one tensor, which is padded."""
        first, grid = next(iter(grids.items()))
        inputs = input_count(self._architecture, first)
        outputs = len(grids) * weight_count(self._architecture.chain, first) // inputs
        size = outputs * row_bytes(grid, inputs)
        return size + -size % ALIGNMENT

    def relative_error(self, grid: Grid) -> float:
        return RELATIVE_ERRORS[str(ggml_type(grid))]
