"""What GGUF can hold."""

import shlex
import warnings
from collections.abc import Callable, Iterable, Set
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.gguf_package import import_gguf
from jaxoff.core.ladder import Size
from jaxoff.core.sizes import format_bytes
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.gguf.blocks import (
    INTEGER_BLOCK,
    READ_TYPES,
    ggml_type,
    grid_of_type,
    row_bytes,
    to_blocks,
)
from jaxoff.formats.gguf.descriptions import description_of, is_described
from jaxoff.formats.gguf.for_ollama import chat_template_of, picture_remarks
from jaxoff.formats.gguf.header import (
    GGUF_PARTS,
    GGUF_WEIGHTS,
    IMPORTANCE,
    PREDICTOR,
    VISION,
    VISION_PATTERN,
    stem_of,
)
from jaxoff.formats.gguf.importance import write_importance
from jaxoff.formats.gguf.layout import block_span
from jaxoff.formats.gguf.menu import Types
from jaxoff.formats.gguf.model import model_entries
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.formats.gguf.ollama_engine import engine_obstacle, engine_remarks
from jaxoff.formats.gguf.predictor import predictor_caveats, predictor_slots
from jaxoff.formats.gguf.reader import GGUFModel
from jaxoff.formats.gguf.recipes import (
    check_suits,
    fitting_grid,
    llama_cpp_types,
    types_to_choose_from,
)
from jaxoff.formats.gguf.tokenizer import tokenizer_caveats, tokenizer_metadata
from jaxoff.formats.gguf.vision import vision_caveats, vision_file
from jaxoff.formats.gguf.writer import overhead_bytes, write_gguf
from jaxoff.formats.importance import Importance
from jaxoff.formats.menus import Menu
from jaxoff.formats.ollama.modelfile import MODELFILE
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import MODULES
from jaxoff.models.gguf.metadata import UnsupportedError
from jaxoff.models.params import Params
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import QArray

# No other format packs these grids. It leaves MXFP4 to the formats that transformers loads.
_OWN_KINDS = {name.lower() for name in READ_TYPES} - {"mxfp4"}
_STAND_IN_RECIPE = "Q4_K_S"  # A size starts from this mix, until its types are chosen.
_DRAFTING = (
    "For faster decoding, add `--spec-type draft-mtp -md FILE` with the file whose name starts "
    "with `mtp-`."
)


class GGUF(Format):
    name = "gguf"
    weight_files = (GGUF_WEIGHTS, GGUF_PARTS)
    editable_files = (MODELFILE,)
    optional_files: ClassVar = {PREDICTOR: "mtp-{}.gguf", VISION: VISION_PATTERN}
    single_file = GGUFModel
    split_bytes = 50 * 10**9  # The Hub has long refused larger files.
    has_importance = True
    grid_kinds = None  # `check` says which have no type.
    holds_tables = True
    holds_dense_models = True
    scale_dtype = "float16"
    widths = (4, 5, 8)
    asymmetric_widths = (3, 4, 7)
    group_size = INTEGER_BLOCK
    own_runtime = "llama.cpp"
    in_peft = False

    def holds(self, architecture: Architecture) -> bool:
        return is_described(architecture)

    def check_model(self, params: Params, grids: Grids) -> None:
        import_gguf()
        super().check_model(params, grids)
        tokenizer_metadata(params)
        messages = [*self.caveats(params.architecture), *_padding_warnings(grids)[:1]]
        messages += [*tokenizer_caveats(params), *chat_template_of(params).differences]
        messages += [*predictor_caveats(params), *vision_caveats(params)]
        for runtime, obstacle in self.runtime_obstacles(params, grids).items():
            messages.append(f"Do not run this model in {runtime}: {obstacle}.")
        for message in messages:
            warnings.warn(message, JaxoffWarning, stacklevel=1)

    def check(self, architecture: Architecture, grids: Grids) -> None:
        try:
            model_entries(architecture)
            for layer, grid in grids.items():
                _check_grid(architecture, layer, grid)
            _check_experts(architecture, grids)
        except UnsupportedError as reason:
            raise JaxoffError(f"The format 'gguf' cannot hold this model: {reason}.") from None

    def is_default_for(self, architecture: Architecture, kinds: Set[str], grids: Grids) -> bool:
        others = kinds - {IntGrid.kind}
        return bool(others) and others <= _OWN_KINDS and self.passes_check(architecture, grids)

    def mix(self, architecture: Architecture, cfg: Config) -> dict[str, Grid | None] | None:
        if not _chooses_types(cfg):
            return None
        self.check(architecture, {})
        if cfg.recipe:
            check_suits(architecture, cfg.recipe)
        types = llama_cpp_types(architecture, cfg.recipe or _STAND_IN_RECIPE)
        return {
            layer: fitting_grid(type_name, block_span(architecture, layer))
            for layer, type_name in types.items()
        }

    def menu(self, architecture: Architecture, cfg: Config) -> Menu | None:
        if not _chooses_types(cfg):
            return super().menu(architecture, cfg)
        types = types_to_choose_from(cfg.recipe)
        measures_harms = cfg.method != "rtn" and architecture.head.predicts_tokens
        if cfg.recipe and not (types and measures_harms):
            return None
        return Types(architecture, types)

    def extra_bytes(self, params: Params) -> int:
        return overhead_bytes(params)

    def vision_bytes(self, params: Params) -> int:
        vision = vision_file(params)
        return vision.nbytes if vision else 0

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        return ("llama.cpp", "Ollama")

    def runtime_obstacles(self, params: Params, grids: Grids) -> dict[str, str]:
        found = (engine_obstacle(params), chat_template_of(params).obstacle)
        if reasons := [reason for reason in found if reason]:
            return {"Ollama": "; and ".join(reasons)}
        return {}

    def runtime_remarks(self, params: Params) -> dict[str, str]:
        remarks = {
            "llama.cpp": [
                *_vision_usage(params),
                *vision_caveats(params),
                *tokenizer_caveats(params),
                *[_DRAFTING] * bool(predictor_slots(params)),
            ],
            "Ollama": [
                f"`ollama create NAME -f {MODELFILE}`.",
                *picture_remarks(params),
                *chat_template_of(params).remarks,
                *engine_remarks(params),
            ],
        }
        return {runtime: " ".join(own) for runtime, own in remarks.items() if own}

    def caveats(self, architecture: Architecture) -> list[str]:
        caveats = []
        if architecture.torch_class.multimodal and architecture.config.get("audio_config"):
            caveats.append("The GGUF export leaves out the audio tower, so it takes no sound.")
        return caveats + description_of(architecture).caveats(architecture)

    def loading_line(self, params: Params, location: str, vision_stem: str | None = None) -> str:
        """`location` is an export's folder, or the file itself where that stands alone.

        `vision_stem` is the one of `write_vision`, if that was not the file's own.
        """
        if Path(location).suffix.lower() != GGUFModel.suffix or Path(location).is_dir():
            location = f"{location}/{GGUF_WEIGHTS}"
        file = shlex.quote(location)
        if MODULES in params.assets.files:
            return f"llama-embedding -m {file}"
        if vision_file(params) is None:
            return f"llama-cli -m {file}"
        name = Path(location).name
        vision = location.removesuffix(name) + VISION_PATTERN.format(vision_stem or stem_of(name))
        return f"llama-cli -m {file} --mmproj {shlex.quote(vision)}"

    def card_entries(self) -> dict[str, Any]:
        return {"library_name": "gguf", "tags": ["jaxoff", "gguf", "llama.cpp"]}

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        return False

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        matrix = kernel if kernel.input_axes == (0,) else kernel.T
        shape = (matrix.shape[1], row_bytes(matrix.grid, matrix.rows))
        return {"weight": LazyTensor(shape, np.uint8, lambda: to_blocks(layer, matrix))}

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        write_gguf(folder, params, modules, shard_bytes)

    def write_vision(
        self, folder: Path, params: Params, fetch: Callable[[str], Any], stem: str | None = None
    ) -> Path | None:
        vision = vision_file(params)
        if vision is None:
            return None
        path = folder / (VISION_PATTERN.format(stem) if stem else VISION)
        vision.write(path, fetch)
        return path

    def write_importance(
        self, folder: Path, architecture: Architecture, importance: Importance
    ) -> Path:
        write_importance(folder / IMPORTANCE, architecture, importance)
        return folder / IMPORTANCE

    def ladder_remarks(self, size: Size, importance: Iterable[str]) -> list[str]:
        return [
            f"From the Hub, `llama-cli -hf OWNER/REPOSITORY:{size.tag}` fetches a size by its tag.",
            *(f"`{x}` is an importance matrix for `llama-quantize --imatrix`." for x in importance),
        ]


def _chooses_types(cfg: Config) -> bool:
    """Whether a recipe or a size sets GGUF's types, rather than widths of the integer grid."""
    if cfg.recipe:
        return True
    integer_settings = ("group_size", "symmetric", "positive_scales", "activation_bits")
    is_sized = cfg.format == GGUF.name and cfg.max_size is not None
    return is_sized and not cfg.first_given(*integer_settings)


def _vision_usage(params: Params) -> list[str]:
    vision = vision_file(params)
    if vision is None:
        return []
    size = format_bytes(vision.nbytes)
    return [
        f"For pictures, add `--mmproj FILE` with the file of {size} that starts with `mmproj-`."
    ]


def _check_grid(architecture: Architecture, layer: str, grid: Grid) -> None:
    if grid.activation_bits:
        raise UnsupportedError(
            "llama.cpp quantizes activations in its own way. Leave out activation_bits"
        )
    if grid.kind == IntGrid.kind and grid.bits == 8 and not grid.symmetric:
        raise UnsupportedError(
            "it has asymmetric 8-bit layers, whose levels take 9 bits. Use a symmetric grid"
        )
    if grid.kind == IntGrid.kind and grid.group_size and grid.group_size % INTEGER_BLOCK:
        raise UnsupportedError(
            f"{layer} has groups of {grid.group_size}, and they must be a multiple of "
            f"{INTEGER_BLOCK}"
        )
    kind = ggml_type(grid)
    if kind is None:
        raise UnsupportedError(f"it has no type for the grid {grid.kind!r}. Use the format 'dense'")
    span = block_span(architecture, layer)
    block = grid_of_type(kind).block_rows
    if span % block:
        raise UnsupportedError(
            f"{layer} has runs of {span} inputs, and for {kind} they must be a multiple of {block}"
        )


def _check_experts(architecture: Architecture, grids: Grids) -> None:
    first_of: dict[str, str] = {}
    for layer in architecture.chain.expert_layers:
        first = first_of.setdefault(tensor_name(architecture, layer), layer)
        if grids.get(layer) != grids.get(first):
            raise UnsupportedError(
                f"{first} and {layer} go into one tensor, and need one grid. Give them the same "
                "rule"
            )


def _padding_warnings(grids: Grids) -> list[str]:
    messages = []
    for grid in dict.fromkeys(grids.values()):
        bits = grid_of_type(str(ggml_type(grid))).bits
        if bits > grid.bits:
            messages.append(
                f"GGUF stores layers of {grid} in {bits} bits. Symmetric 4, 5 and 8 waste none."
            )
    return messages
