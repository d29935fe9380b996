"""What a folder for MLX can hold."""

import shlex
import warnings
from collections.abc import Iterable, Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.ladder import Size
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.json_files import write_json
from jaxoff.formats.menus import Menu
from jaxoff.formats.mlx import reader, writer
from jaxoff.formats.mlx.agreement import agreement_of, description_of, is_described
from jaxoff.formats.mlx.layers import FLOAT_MODES, GROUP_SIZES, WIDTHS, mode_of, stored_layer
from jaxoff.formats.mlx.menu import ModuleWidths
from jaxoff.formats.mlx.names import Names
from jaxoff.formats.tensor_files import LazyTensor, Modules, write_shards
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import matrix_of, torch_name
from jaxoff.models.params import Params, grids_of
from jaxoff.models.sizes import input_count
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mlx import MXFP8, Affine, OneLevelNVFP4
from jaxoff.quant.grids.nvfp4 import NVFP4
from jaxoff.quant.qarray import QArray

_OWN_KINDS = {Affine.kind, OneLevelNVFP4.kind, MXFP8.kind}
_USUAL_GROUP_SIZES = (64, 32)
# A bias is a zero point times a scale, rounded to 16 bits. Up to this width that moves it by at
# most a sixteenth of a step.
_MOST_BITS_WITH_ZERO_POINTS = 4
_QUANTIZE_AGAIN = "Quantize the model with the format 'mlx'"


class MLX(Format):
    name = "mlx"
    read_as = "MLX's folders"
    grid_kinds = (Affine.kind, IntGrid.kind, *(grid.kind for grid in FLOAT_MODES.values()))
    holds_tables = packs_tables = True
    widths = asymmetric_widths = WIDTHS
    own_runtime = "MLX"
    in_peft = False

    def holds(self, architecture: Architecture) -> bool:
        return is_described(architecture)

    def check(self, architecture: Architecture, grids: Grids) -> None:
        reason = agreement_of(architecture).obstacle or _grids_obstacle(architecture, grids)
        if reason:
            raise JaxoffError(f"The format 'mlx' cannot hold this model: {reason}.")

    def check_model(self, params: Params, grids: Grids) -> None:
        super().check_model(params, grids)
        for message in self.caveats(params.architecture):
            warnings.warn(message, JaxoffWarning, stacklevel=1)

    def usual_group_size(self, rows: int) -> int | None:
        return next((size for size in _USUAL_GROUP_SIZES if rows % size == 0), None)

    def own_grid(self, architecture: Architecture, layer: str, wished: Grid) -> Grid | None:
        if not is_described(architecture):
            return wished  # `check` refuses the model.
        if layer.endswith(description_of(architecture).dense_layers):
            return None
        if wished.kind == NVFP4.kind:
            return OneLevelNVFP4.standard()
        if wished.kind != IntGrid.kind:
            return wished
        if self.usual_group_size(input_count(architecture, layer)) is None:
            return None
        return Affine(wished.bits, wished.group_size, False, wished.scale_dtype)

    def menu(self, architecture: Architecture, cfg: Config) -> Menu | None:
        return ModuleWidths(self, architecture, cfg) if cfg.allocates else None

    def extra_bytes(self, params: Params) -> int:
        return 0

    def is_default_for(self, architecture: Architecture, kinds: Set[str], grids: Grids) -> bool:
        return bool(kinds & _OWN_KINDS) and not self.foreign_kinds(kinds)

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        return ("MLX", "jaxoff")

    def caveats(self, architecture: Architecture) -> list[str]:
        caveats = list(agreement_of(architecture).caveats)
        if architecture.torch_class.multimodal:
            caveats.append(
                "The folder for MLX holds only the language model. The other towers are left out, "
                "so it takes only text."
            )
        return caveats

    def loading_line(self, params: Params, location: str, vision_stem: str | None = None) -> str:
        return f"mlx_lm.generate --model {shlex.quote(location)} --prompt Hello"

    def card_entries(self) -> dict[str, Any]:
        return {"library_name": "mlx", "pipeline_tag": "text-generation", "tags": ["jaxoff", "mlx"]}

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        return False  # `write_files` stacks them as it does the packed ones.

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        return stored_layer(kernel if kernel.input_axes == (0,) else kernel.T)

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        architecture = params.architecture
        write_shards(folder, writer.stored_modules(architecture, modules), shard_bytes, self.name)
        stored = writer.stored_config(architecture, grids_of(params), config)
        write_json(folder / "config.json", stored)

    def ladder_remarks(self, size: Size, importance: Iterable[str]) -> list[str]:
        fetch = f"hf download OWNER/REPOSITORY --include '{size.path}/*' --local-dir ."
        return [f"From the Hub, `{fetch}` fetches one size."]

    def marks(self, config: Mapping[str, Any]) -> bool:
        quantization = config.get("quantization")
        return isinstance(quantization, Mapping) and "group_size" in quantization

    def plain_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        return reader.plain_config(dict(config))

    def plain_tensors(
        self, architecture: Architecture, tensors: Mapping[str, np.ndarray]
    ) -> Mapping[str, Any]:
        return reader.plain_tensors(architecture, tensors)


def _grids_obstacle(architecture: Architecture, grids: Grids) -> str | None:
    for layer, grid in grids.items():
        if reason := _grid_obstacle(architecture, layer, grid):
            return reason
    names = Names(architecture)
    first_of: dict[tuple[str, ...], str] = {}
    for layer in architecture.chain.expert_layers:
        first = first_of.setdefault(names.place_of(torch_name(matrix_of(layer))).names, layer)
        if grids.get(layer) != grids.get(first):
            return f"{first} and {layer} go into one tensor, and need one grid"
    return None


def _grid_obstacle(architecture: Architecture, layer: str, grid: Grid) -> str | None:
    if grid.activation_bits:
        return "it has quantized activations. Leave out activation_bits"
    if layer.endswith(description_of(architecture).dense_layers):
        return f"mlx-lm would round {layer} again. {_QUANTIZE_AGAIN}, which keeps it dense"
    if not grid.has_any_width:
        return None
    if grid.bits not in WIDTHS:
        return f"{layer} has {grid.bits} bits, and MLX takes {', '.join(map(str, WIDTHS))}"
    if mode_of(grid, input_count(architecture, layer)) is None:
        sizes = ", ".join(map(str, sorted(GROUP_SIZES)))
        return f"{layer} is at {grid}, and MLX takes groups of {sizes}"
    has_zero_points = grid.kind == IntGrid.kind and not grid.symmetric
    is_rounded = has_zero_points and grid.scale_dtype != "float32"
    if is_rounded and grid.bits > _MOST_BITS_WITH_ZERO_POINTS:
        return f"its biases are too coarse for the zero points of {layer}. {_QUANTIZE_AGAIN}"
    return None
