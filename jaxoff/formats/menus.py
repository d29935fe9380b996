"""What a format lets a size choose among: which layers must share a grid, and what each costs."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

from jaxoff.core.config import Config
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.sizes import input_count
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray

if TYPE_CHECKING:
    from jaxoff.formats.base import Format

AUTO_GROUP_SIZES = (128, 64, 32)
_HEADER_BYTES = 200  # Each tensor takes at most this, in its shard's header.
_MOST_TENSORS = 4  # A quantized layer has at most so many.


class Options(NamedTuple):
    """The grids that the free layers may take, in columns that start with the narrowest.

    Attributes:
        labels: a width or a name for each column. Columns that differ only in their scales have
            the same one.
        grids: by layer, its grid in each column.
        smallest: the first column in a message's words, such as "at 2 bits".
    """

    labels: tuple[int | str, ...]
    grids: dict[str, tuple[Grid, ...]]
    smallest: str


class Menu(ABC):
    """A format's offer for one model and one `Config`.

    Wherever a method takes `grids`, they go by layer, and a layer that is absent stays dense.

    Attributes:
        proxy: if there is one, the blocks' layers are measured on this grid alone, and
            `relative_error` gives their harm on the others.
        rounds_head_inputs: the runtime rounds the head's inputs to 8 bits, in blocks as long as
            those of the head's grid.
    """

    proxy: Grid | None = None
    rounds_head_inputs: bool = False

    @abstractmethod
    def sets(self, grids: Mapping[str, Grid]) -> list[list[str]]:
        """The layers that have a choice, in sets that must share one grid."""

    @abstractmethod
    def options(self, grids: Mapping[str, Grid], sets: Sequence[Sequence[str]]) -> Options:
        """The options of the layers in `sets`, whose `grids` stand in for their choice."""

    @abstractmethod
    def bytes_of(self, grids: Mapping[str, Grid]) -> int:
        """What one set's layers take on these grids."""

    def header_bytes(self, grids: Mapping[str, Grid], carried: int) -> int:
        """A bound on what the weight files take beyond `export_bytes`.

        `carried` counts the tensors that are no leaves of the model.
        """
        return 0

    def relative_error(self, grid: Grid) -> float:
        """The squared error of an option over that of `proxy`."""
        raise NotImplementedError


class Widths(Menu):
    """The integer grid at each width that the format holds, and perhaps in several group sizes."""

    def __init__(self, chosen: "Format", architecture: Architecture, cfg: Config) -> None:
        self._format = chosen
        self._architecture = architecture
        self._cfg = cfg
        self._packs = chosen.packs(architecture)
        self._written: dict[tuple[tuple[int, ...], Grid], int] = {}

    def sets(self, grids: Mapping[str, Grid]) -> list[list[str]]:
        architecture = self._architecture
        sets = [list(architecture.chain.layers)]
        if self._format.mixes_widths:
            sets = architecture.chain.layers_by_input
        if self._cfg.format == "auto" and self._packs:
            # "auto" is for transformers, which unpacks all routed experts by one scheme.
            sets = [
                layers for layers in sets if architecture.chain.expert_layers.isdisjoint(layers)
            ]
            sets.append(list(architecture.chain.expert_layers))
        quantized = ([layer for layer in layers if layer in grids] for layers in sets)
        return [layers for layers in quantized if layers]

    def options(self, grids: Mapping[str, Grid], sets: Sequence[Sequence[str]]) -> Options:
        widths = self._format.widths
        if not all(grids[layer].symmetric for layers in sets for layer in layers):
            widths = self._format.asymmetric_widths
        columns = list(product(widths, self._group_sizes()))
        options = {}
        for layers in sets:
            rows = math.gcd(*(input_count(self._architecture, layer) for layer in layers))
            for layer in layers:
                options[layer] = tuple(
                    _option(grids[layer], bits, size, rows) for bits, size in columns
                )
        return Options(tuple(bits for bits, _ in columns), options, f"at {widths[0]} bits")

    def _group_sizes(self) -> tuple[int | None, ...]:
        """None leaves each layer the group size that it has."""
        cfg = self._cfg
        in_rules = any("group_size" in action for _, action in cfg.rules)
        is_settled = cfg.group_size != "auto" or in_rules or self._format.group_size
        if is_settled or not self._format.mixes_widths or not self._packs:
            return (None,)
        return AUTO_GROUP_SIZES

    def bytes_of(self, grids: Mapping[str, Grid]) -> int:
        total = 0
        for layer, grid in grids.items():
            key = (self._architecture.chain.shapes[kernel_of(layer)], grid)
            # A model may have tens of thousands of layers, and only a few shapes.
            if key not in self._written:
                tensors = self._format.write_layer(self._architecture, layer, abstract_qarray(*key))
                self._written[key] = sum(tensor.nbytes for tensor in tensors.values())
            total += self._written[key]
        return total

    def header_bytes(self, grids: Mapping[str, Grid], carried: int) -> int:
        chain = self._architecture.chain
        unquantized = len(chain.shapes) - len(grids.keys() & chain.layers)
        return _HEADER_BYTES * (unquantized + _MOST_TENSORS * len(grids) + carried)


def _option(grid: Grid, bits: int, group_size: int | None, rows: int) -> Grid:
    """The grid's own group size stands in for None, and for one that does not divide `rows`."""
    if group_size is None or rows % group_size:
        group_size = grid.group_size
    return replace(grid, bits=bits, group_size=group_size)
