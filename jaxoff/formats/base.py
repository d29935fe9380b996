"""What every checkpoint format provides."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.carried import carried_bytes, carried_modules
from jaxoff.formats.json_files import write_json
from jaxoff.formats.tensor_files import INDEX, SINGLE, LazyTensor, Modules, write_shards
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import QArray

Grids = Mapping[str, Grid]  # by layer name; a layer that is absent stays dense


class Format:
    """A format differs from an ordinary checkpoint only in its quantized layers and
    their config.
    """

    name: ClassVar[str]
    weight_files: ClassVar[tuple[str, ...]] = (SINGLE, INDEX, "model-*-of-*.safetensors")
    editable_files: ClassVar[tuple[str, ...]] = ()  # It writes these beside the weights.
    scale_dtype: ClassVar[str | None] = None  # None: the model's own
    widths: ClassVar[tuple[int, ...]] = tuple(range(2, 9))
    asymmetric_widths: ClassVar[tuple[int, ...]] = widths
    mixes_widths: ClassVar[bool] = True
    group_size: ClassVar[int | None] = None  # one that costs nothing more than any larger
    holds_tables: ClassVar[bool] = False  # a quantized embedding or head
    holds_cache_scales: ClassVar[bool] = False
    grid_kinds: ClassVar[tuple[str, ...] | None] = (IntGrid.kind,)  # None: any

    def check_model(self, params: Params, grids: Grids) -> None:
        if self.grid_kinds and (
            others := {grid.kind for grid in grids.values()} - set(self.grid_kinds)
        ):
            raise JaxoffError(
                f"The format {self.name!r} cannot hold the grid {min(others)!r}. Use the format "
                "'auto'."
            )
        if not self.holds_tables and not grids.keys() <= params.architecture.layers:
            raise JaxoffError(
                f"The format {self.name!r} cannot hold a quantized embedding or head. "
                "Use the format 'gguf' or 'dense', or leave out embedding_bits."
            )
        self.check(params.architecture, grids)

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        """The weights, and what describes them."""
        rename = params.architecture.name_in_checkpoint
        own = ({rename(name): each for name, each in module.items()} for module in modules)
        write_shards(folder, (*own, *carried_modules(params, self.holds_cache_scales)), shard_bytes)
        write_json(folder / "config.json", config)

    def extra_bytes(self, params: Params) -> int:
        """A bound on what the weight files hold beside the leaves' tensors and their names."""
        return carried_bytes(params)

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        """Beside packed layers, transformers would take a tensor for each expert to
        be packed too.
        """
        return True

    def packs(self, architecture: Architecture) -> bool:
        """Whether fewer bits make a smaller file."""
        return True

    def check(self, architecture: Architecture, grids: Grids) -> None:
        """Raise unless the format holds these layers in a way that loaders read rightly."""

    def quantization_config(self, params: Params, for_peft: bool) -> dict[str, Any] | None:
        """The entry of that name in `config.json`, if the format has one.

        `for_peft`: as in `write_export`.
        """

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        """The layer's tensors, by the last part of their names."""
        raise NotImplementedError

    def reads(self, config: Mapping[str, Any]) -> bool:
        """A checkpoint whose `quantization_config` names this format."""
        return True

    def read_layer(self, config: Mapping[str, Any], stored: "StoredLayer") -> QArray | None:
        """Take a quantized layer's tensors out of `stored`. None if the layer is dense."""


class StoredLayer:
    """One layer's tensors in a checkpoint. What nobody takes is later reported as unexpected."""

    def __init__(self, tensors: dict[str, np.ndarray], name: str, shape: tuple[int, ...]) -> None:
        self._tensors = tensors
        self.name = name
        self.rows, self.columns = shape

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def shape_of(self, part: str) -> tuple[int, ...]:
        return self._tensors[f"{self.name}.{part}"].shape

    def take(self, part: str, shape: tuple[int, ...], *dtypes: str) -> np.ndarray:
        name = f"{self.name}.{part}"
        if part not in self:
            raise JaxoffError(
                f"The checkpoint lacks {name}, which its quantization_config calls for."
            )
        tensor = self._tensors.pop(name)
        if tensor.shape != shape or tensor.dtype.name not in dtypes:
            raise JaxoffError(
                f"{name} is {tensor.dtype}{list(tensor.shape)}, but the checkpoint's config calls "
                f"for {' or '.join(dtypes)}{list(shape)}."
            )
        return tensor

    def grid(self, bits: Any, group_size: Any, symmetric: Any) -> IntGrid:
        """The checked grid, from the values in a config."""
        groups_fit = group_size is None or (
            type(group_size) is int and group_size > 0 == self.rows % group_size
        )
        if type(bits) is not int or not 2 <= bits <= 8 or not groups_fit:
            raise JaxoffError(
                f"The checkpoint's config gives {self.name} {bits!r} bits in groups of "
                f"{group_size!r}; expected 2 to 8 bits, in groups that divide {self.rows}."
            )
        return IntGrid(bits, group_size, bool(symmetric))


def as_float16(layer: str, scales: np.ndarray, format_name: str) -> np.ndarray:
    """Scales that were fitted for another format lose a little here.

    More than a little is refused.
    """
    exact = scales.astype(np.float32)
    with np.errstate(over="ignore"):
        half = exact.astype(np.float16)
    if np.abs(half - exact).max() > 2**-9 * np.abs(exact).max():
        raise JaxoffError(
            f"The scales of {layer} do not fit float16. Quantize again with the format "
            f"{format_name!r}."
        )
    return half
