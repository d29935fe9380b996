"""MLX's widths and group sizes as a choice for each of its modules."""

from collections.abc import Mapping

from jaxoff.formats.menus import Widths
from jaxoff.formats.mlx.names import Names
from jaxoff.models.names import matrix_of, torch_name
from jaxoff.models.sizes import input_count, weight_count
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray


class ModuleWidths(Widths):
    """MLX fuses no layers. The tables have a choice where a size counts them."""

    def sets(self, grids: Mapping[str, Grid]) -> list[list[str]]:
        architecture = self._architecture
        names = Names(architecture)
        by_module: dict[tuple[str, ...], list[str]] = {}
        for layer in grids:
            if layer in architecture.chain.layers or self._cfg.max_size is not None:
                place = names.place_of(torch_name(matrix_of(layer)))
                by_module.setdefault(place.names, []).append(layer)
        return list(by_module.values())

    def bytes_of(self, grids: Mapping[str, Grid]) -> int:
        layer, grid = next(iter(grids.items()))
        rows = input_count(self._architecture, layer)
        columns = len(grids) * weight_count(self._architecture.chain, layer) // rows
        return abstract_qarray((rows, columns), grid).nbytes
