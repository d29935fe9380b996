"""What a format says of itself. Planning, jobs and the command ask this, and name no format."""

from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.core.ladder import Size
from jaxoff.formats.carried import carried_bytes, carried_modules
from jaxoff.formats.importance import Importance
from jaxoff.formats.json_files import write_json
from jaxoff.formats.menus import Menu, Widths
from jaxoff.formats.single_file import SingleFile
from jaxoff.formats.tensor_files import INDEX, SINGLE, LazyTensor, Modules, write_shards
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import MODULES
from jaxoff.models.params import Params, grids_of
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import QArray

Grids = Mapping[str, Grid]  # by layer name; a layer that is absent stays dense


class Format:
    """The defaults are those of a folder for transformers, with packed layers of the integer grid.

    Attributes:
        weight_files: patterns of the names of its files of weights.
        editable_files: files beside the weights that it writes for the user to edit.
        optional_files: files beside the weights that a runtime can do without, and that count
            toward no size. Each has a pattern of its name beside a model of another name.
        single_file: its reader, if a model is one file that needs no folder.
        split_bytes: the size above which such a file is split, unless the user gives another.
        has_importance: its own tools make further sizes of a ladder from an importance matrix.
        read_as: how messages describe the checkpoints that `read_layer` reads. None if no
            `quantization_config` names the format.
        grid_kinds: the grids that it holds. None stands for all.
        keeps_codes: it stores the codes, and not only the weights that they stand for.
        holds_dense_models: it takes a model that has no quantized layer.
        holds_tables: it takes a quantized embedding or head.
        packs_tables: its users expect those at the layers' width without asking, and any further
            tables of tokens too.
        holds_activations: it tells a runtime how to round a layer's inputs.
        holds_cache_scales: it gives a server the scales of its KV cache.
        scale_dtype: of the integer grid. None stands for the model's own.
        widths: those of the symmetric integer grid that waste no bits in it.
        asymmetric_widths: those of the asymmetric one.
        mixes_widths: its layers may differ in width.
        group_size: one that takes no more room than any larger one.
        own_runtime: a runtime that reads no other format, and of which every plan speaks.
        in_vllm: vLLM runs it packed.
        vllm_widths: if there are any, vLLM takes only symmetric grids of these widths.
        loading_arguments: the keywords that `from_pretrained` needs for it, as code.
        in_peft: PEFT can load a base model from it.
        stays_packed_in_peft: PEFT wraps its layers as transformers loads them, still packed.
    """

    name: ClassVar[str]
    weight_files: ClassVar[tuple[str, ...]] = (SINGLE, INDEX, "model-*-of-*.safetensors")
    editable_files: ClassVar[tuple[str, ...]] = ()
    optional_files: ClassVar[dict[str, str]] = {}
    single_file: ClassVar[type[SingleFile] | None] = None
    split_bytes: ClassVar[int | None] = None
    has_importance: ClassVar[bool] = False
    read_as: ClassVar[str | None] = None

    grid_kinds: ClassVar[tuple[str, ...] | None] = (IntGrid.kind,)
    keeps_codes: ClassVar[bool] = True
    holds_dense_models: ClassVar[bool] = False
    holds_tables: ClassVar[bool] = False
    packs_tables: ClassVar[bool] = False
    holds_activations: ClassVar[bool] = False
    holds_cache_scales: ClassVar[bool] = False

    scale_dtype: ClassVar[str | None] = None
    widths: ClassVar[tuple[int, ...]] = tuple(range(2, 9))
    asymmetric_widths: ClassVar[tuple[int, ...]] = widths
    mixes_widths: ClassVar[bool] = True
    group_size: ClassVar[int | None] = None

    own_runtime: ClassVar[str | None] = None
    in_vllm: ClassVar[bool] = False
    vllm_widths: ClassVar[tuple[int, ...]] = ()
    loading_arguments: ClassVar[str | None] = None
    in_peft: ClassVar[bool] = True
    stays_packed_in_peft: ClassVar[bool] = False

    # What it holds.

    def holds(self, architecture: Architecture) -> bool:
        """Whether it holds this family on some grid."""
        return True

    def foreign_kinds(self, kinds: Set[str]) -> set[str]:
        """Those of these kinds of grid that it does not hold."""
        if self.grid_kinds is None:
            return set()
        return set(kinds) - set(self.grid_kinds)

    def check(self, architecture: Architecture, grids: Grids) -> None:
        """Raises unless the format holds these layers in a way that loaders read rightly."""

    def passes_check(self, architecture: Architecture, grids: Grids) -> bool:
        try:
            self.check(architecture, grids)
        except JaxoffError:
            return False
        return True

    def check_model(self, params: Params, grids: Grids) -> None:
        """The check before a job or an export, which may look at the tokenizer too, and warn."""
        self.check(params.architecture, grids)

    # Its grids for each layer, and what they cost.

    def usual_group_size(self, rows: int) -> int | None:
        """For a layer of so many inputs that leaves it open. None leaves it to planning."""
        return self.group_size

    def own_grid(self, architecture: Architecture, layer: str, wished: Grid) -> Grid | None:
        """The grid that a layer is fitted to in place of `wished`. None keeps it dense."""
        return wished

    def mix(self, architecture: Architecture, cfg: Config) -> dict[str, Grid | None] | None:
        """The grid of every layer and table, if `cfg` leaves them to the format, as a recipe may.

        A layer that none of its grids fits has None, and stays dense.
        """

    def menu(self, architecture: Architecture, cfg: Config) -> Menu | None:
        """What the layers may choose among, if `cfg` leaves them a choice."""
        if cfg.allocates:
            return Widths(self, architecture, cfg)
        return None

    def packs(self, architecture: Architecture) -> bool:
        """Whether fewer bits make a smaller file."""
        return self.keeps_codes

    def extra_bytes(self, params: Params) -> int:
        """A bound on what the weight files hold beside the leaves' tensors and their names."""
        return carried_bytes(params)

    def vision_bytes(self, params: Params) -> int:
        """A bound on the file of `write_vision`. It needs room, but counts toward no size."""
        return 0

    def weight_bytes(self, export: Path) -> int:
        """The size of a lone file, or of a folder's files of weights."""
        if export.is_file():
            return export.stat().st_size
        return sum(path.stat().st_size for path in self.weight_paths(export))

    def weight_paths(self, folder: Path) -> list[Path]:
        """Without their index."""
        files = (path for pattern in self.weight_files for path in folder.glob(pattern))
        return sorted(path for path in files if path.name != INDEX)

    # Its place under the format "auto".

    def is_default_for(self, architecture: Architecture, kinds: Set[str], grids: Grids) -> bool:
        """Whether "auto" takes it for these kinds of grid. `grids` is empty until they exist."""
        return False

    def why_passed_over(self, architecture: Architecture, grids: Grids) -> str | None:
        """Why transformers would misread it, as a clause, where it is the format of these grids."""

    def instead_of_dense(self, architecture: Architecture) -> str | None:
        """Advice for a user whose export "auto" has left dense, if this format would be smaller."""

    # Who reads it.

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        """The runtimes beside vLLM that compute with its weights still packed."""
        return ()

    def runtime_obstacles(self, params: Params, grids: Grids) -> dict[str, str]:
        """Those of its `runtimes` that refuse this model or compute it wrongly, each with why.

        A reason is a clause with no full stop. A plan and a card give it, and do not list that
        runtime. The leaves of `params` may be abstract.
        """
        return {}

    def runtime_remarks(self, params: Params) -> dict[str, str]:
        """By runtime: sentences for those who use it. They are left out beside an obstacle."""
        return {}

    def caveats(self, architecture: Architecture) -> list[str]:
        """Where its runtimes compute something else than the source does."""
        return []

    def loading_fault(self, architecture: Architecture, grids: Grids) -> str | None:
        """A warning, if a loader would open the export and not give its weights."""

    def peft_obstacle(self, architecture: Architecture, grids: Grids) -> str | None:
        """Why PEFT cannot train on such a base, with the remedy."""
        if self.in_peft:
            return None
        return f"PEFT cannot load a base in the format {self.name!r}. Use the format 'auto'."

    def library(self, params: Params) -> str:
        """The one that gives the model from an export, as the Hub names it."""
        if self.loading_fault(params.architecture, grids_of(params)):
            return "jaxoff"
        if MODULES in params.assets.files:
            return "sentence-transformers"
        return "transformers"

    def location_of(self, export: Path, shown: str) -> str:
        """For `loading_line`: the export by the name `shown`, or its first part if it is split."""
        parts = list(export.glob(self.single_file.exported_parts)) if self.single_file else []
        return f"{shown}/{min(parts).name}" if parts else shown

    def loading_line(self, params: Params, location: str, vision_stem: str | None = None) -> str:
        """The code or the command that opens an export. `vision_stem` is as in `write_vision`."""
        library = self.library(params)
        if library == "jaxoff":
            return f"jaxoff.load({location!r})"
        arguments = [repr(location)]
        if library == "sentence-transformers":
            if self.loading_arguments:
                arguments.append(f"model_kwargs=dict({self.loading_arguments})")
            return f"SentenceTransformer({', '.join(arguments)})"
        if self.loading_arguments:
            arguments.append(self.loading_arguments)
        auto_class = f"AutoModel{params.architecture.torch_class.auto_suffix}"
        return f"{auto_class}.from_pretrained({', '.join(arguments)})"

    def card_entries(self) -> dict[str, Any]:
        """Entries of the model card's front matter, in place of the usual ones."""
        return {}

    # Writing and reading.

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        """The weights, and what describes them."""
        rename = params.architecture.names.in_checkpoint
        own = ({rename(name): each for name, each in module.items()} for module in modules)
        write_shards(folder, (*own, *carried_modules(params, self.holds_cache_scales)), shard_bytes)
        write_json(folder / "config.json", config)

    def write_vision(
        self, folder: Path, params: Params, fetch: Callable[[str], Any], stem: str | None = None
    ) -> Path | None:
        """The vision tower, if the model has one that the format keeps apart from the weights.

        Its name is that beside a model named `stem`, or by default that in an export's folder.
        `fetch` gives a leaf by name.
        """

    def write_importance(
        self, folder: Path, architecture: Architecture, importance: Importance
    ) -> Path:
        """For a ladder: a file from which the format's own tools make further sizes."""
        raise NotImplementedError

    def ladder_remarks(self, size: Size, importance: Iterable[str]) -> list[str]:
        """For a ladder's card: how to fetch one size, and what the matrix is for."""
        raise NotImplementedError

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        """Whether experts that stay dense are written as one tensor for each block.

        Beside packed layers, transformers would take a tensor for each expert to be packed too.
        """
        return True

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
        """Whether it reads a checkpoint with this `quantization_config`, which names it."""
        return self.read_as is not None

    def marks(self, config: Mapping[str, Any]) -> bool:
        """Whether a whole `config.json` is its own, by another key than `quantization_config`."""
        return False

    def plain_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """What the `config.json` of one of its checkpoints would be at full precision."""
        return {key: value for key, value in config.items() if key != "quantization_config"}

    def plain_tensors(
        self, architecture: Architecture, tensors: Mapping[str, np.ndarray]
    ) -> Mapping[str, Any]:
        """For a format whose names or layouts are not PyTorch's. It may give `QArray`s."""
        return tensors

    def read_layer(self, config: Mapping[str, Any], stored: "StoredLayer") -> QArray | None:
        """Take a quantized layer's tensors out of `stored`. None if the layer is dense."""


def own_runtimes(grids: Grids) -> tuple[str, ...]:
    """The runtimes that come with jaxoff, for a format that both of them read."""
    if all(grid.kind == IntGrid.kind for grid in grids.values()):
        return ("jaxoff", "jaxoff_torch")
    return ("jaxoff",)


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
