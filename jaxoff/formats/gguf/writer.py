"""GGUF, for llama.cpp and Ollama.

The blocks are written from our codes: the library would choose new scales.
"""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import pieces
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.gguf.blocks import ggml_type, grid_of_type, row_bytes, to_blocks
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.header import FLOAT_TYPES, GGUF_WEIGHTS, import_gguf
from jaxoff.formats.gguf.layout import Slot, block_span, slots_of
from jaxoff.formats.gguf.model import model_entries
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.formats.gguf.tokenizer import tokenizer_metadata
from jaxoff.formats.gguf.usage import stop_tokens
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.architecture import Architecture
from jaxoff.models.gguf.metadata import UnsupportedError
from jaxoff.models.names import is_kernel_name, matrix_of
from jaxoff.models.params import Params, checked_leaves, decoder_start, grids_of
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import QArray

MODELFILE = "Modelfile"
BLOCK = 32  # of the types that hold the integer grid
_ALIGNMENT = 32
_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}


class GGUF(Format):
    name = "gguf"
    weight_files = (GGUF_WEIGHTS,)
    editable_files = (MODELFILE,)
    scale_dtype = "float16"
    widths = (4, 5, 8)
    asymmetric_widths = (3, 4, 7)
    group_size = BLOCK
    holds_tables = True
    grid_kinds = None

    def check_model(self, params: Params, grids: Grids) -> None:
        import_gguf()
        super().check_model(params, grids)
        tokenizer_metadata(params)
        for message in (*gguf_caveats(params.architecture), *_padding_warnings(grids)[:1]):
            warnings.warn(message, JaxoffWarning, stacklevel=1)

    def check(self, architecture: Architecture, grids: Grids) -> None:
        try:
            model_entries(architecture)
            _check_grids(architecture, grids)
        except UnsupportedError as reason:
            raise JaxoffError(f"The format 'gguf' cannot hold this model: {reason}.") from None

    def stacks_dense_experts(self, architecture: Architecture) -> bool:
        return False

    def extra_bytes(self, params: Params) -> int:
        """The header, the padding after it and after each tensor, and what float32 adds to narrower
        leaves.
        """
        architecture = params.architecture
        leaves = checked_leaves(params)
        slots = slots_of(architecture)
        vectors = description_of(architecture).vectors(architecture)
        entries = _start_header(None, params, "F32").kv_data[0]
        header = 24 + sum(
            _encoded_bytes(key) + 4 + _encoded_bytes(each.value) for key, each in entries.items()
        )
        names = (*vectors, *(name for slot in slots for name in slot.names))
        # After its name a tensor has a rank, up to three sizes, a type and an offset.
        listing = sum(_encoded_bytes(name) + 4 + 3 * 8 + 4 + 8 + _ALIGNMENT for name in names)
        widened = (leaves[leaf] for slot in slots if slot.needs_float32 for leaf in slot.leaves)
        added = sum(leaf.size * (4 - leaf.dtype.itemsize) for leaf in widened)
        return (
            header
            + _ALIGNMENT
            + listing
            + added
            + sum(vector.nbytes for vector in vectors.values())
        )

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
        tensors = list(
            _tensors_of(params, {name: each for module in modules for name, each in module.items()})
        )
        writer = _start_header(folder / GGUF_WEIGHTS, params, _file_type(params, tensors))
        for name, kind, tensor in tensors:
            writer.add_tensor_info(
                name,
                tensor.shape,
                tensor.dtype,
                tensor.nbytes,
                import_gguf().GGMLQuantizationType[kind],
            )
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        # The library would need each tensor whole, and a stack of experts may take gigabytes.
        with (folder / GGUF_WEIGHTS).open("ab") as file:
            for _, _, tensor in tensors:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                for piece in (
                    piece for part in tensor.parts or [tensor] for piece in pieces(part.make())
                ):
                    file.write(piece.view(np.uint8).data)
            file.write(bytes(-file.tell() % _ALIGNMENT))
        disk.create_with(folder / MODELFILE, _modelfile(params).encode())


def gguf_caveats(architecture: Architecture) -> list[str]:
    caveats = []
    if architecture.multimodal:
        caveats.append(
            "The GGUF file holds only the language model. The other towers are left out, so it "
            "takes only text."
        )
    return caveats + description_of(architecture).caveats(architecture)


def _check_grids(architecture: Architecture, grids: Grids) -> None:
    for layer, grid in grids.items():
        if grid.activation_bits:
            raise UnsupportedError(
                "llama.cpp quantizes activations in its own way. Leave out activation_bits"
            )
        if grid.kind == IntGrid.kind and grid.bits == 8 and not grid.symmetric:
            raise UnsupportedError(
                "it has asymmetric 8-bit layers, whose levels take 9 bits. Use a symmetric grid"
            )
        if grid.kind == IntGrid.kind and (grid.group_size or BLOCK) % BLOCK:
            raise UnsupportedError(
                f"{layer} has groups of {grid.group_size}, and they must be a multiple of {BLOCK}"
            )
        if (kind := ggml_type(grid)) is None:
            raise UnsupportedError(
                f"it has no type for the grid {grid.kind!r}. Use the format 'dense'"
            )
        if (span := block_span(architecture, layer)) % (block := grid_of_type(kind).block_rows):
            raise UnsupportedError(
                f"{layer} has runs of {span} inputs, and for {kind} they must be a multiple of "
                f"{block}"
            )
    first_of: dict[str, str] = {}
    for layer in architecture.expert_layers:
        first = first_of.setdefault(tensor_name(architecture, layer), layer)
        if grids.get(layer) != grids.get(first):
            raise UnsupportedError(
                f"{first} and {layer} go into one tensor, and need one grid. Give them the same "
                "rule"
            )


def _padding_warnings(grids: Grids) -> list[str]:
    integers = (grid for grid in dict.fromkeys(grids.values()) if grid.kind == IntGrid.kind)
    widths = ((grid, grid_of_type(str(ggml_type(grid))).bits) for grid in integers)
    return [
        f"GGUF stores layers of {grid} in {bits} bits. Symmetric 4, 5 and 8 waste none."
        for grid, bits in widths
        if bits > grid.bits
    ]


def _tensors_of(
    params: Params, stored: Mapping[str, LazyTensor]
) -> Iterator[tuple[str, str, LazyTensor]]:
    """Each one's name, type and values. `stored` goes by PyTorch's names."""
    architecture = params.architecture
    kinds = {matrix_of(layer): ggml_type(grid) for layer, grid in grids_of(params).items()}
    for name, vector in description_of(architecture).vectors(architecture).items():
        yield name, "F32", LazyTensor.of(vector)
    for slot in slots_of(architecture):
        first = slot.leaves[0]
        sources = [stored[architecture.torch_name(leaf)] for leaf in slot.leaves]
        if first not in kinds and is_kernel_name(first) and not architecture.is_transposed(first):
            sources = [source.transposed() for source in sources]
        dtypes = {np.dtype(source.dtype) for source in sources}
        dtype = np.dtype(np.float32) if slot.needs_float32 or len(dtypes) > 1 else dtypes.pop()
        for index, name in enumerate(slot.names):
            parts = [_part_of(slot, source.astype(dtype), index) for source in sources]
            whole = LazyTensor.stacked(parts, len(parts)) if slot.is_stacked else parts[0]
            yield name, kinds.get(first) or _TYPE_NAMES[dtype], whole


def _part_of(slot: Slot, source: LazyTensor, index: int) -> LazyTensor:
    outputs, *rest = (source.shape[0], source.shape[-1])[: len(slot.shape)]
    shape = (outputs // len(slot.names), *rest)
    return LazyTensor(
        shape, source.dtype, lambda: slot.to_file(source.make().reshape(outputs, *rest))[index]
    )


def _file_type(params: Params, tensors: list[tuple[str, str, LazyTensor]]) -> str:
    """The recipe's name, or else the commonest type of the matrices, with the
    quantized ones first.
    """
    known = {name.removeprefix("MOSTLY_") for name in import_gguf().LlamaFileType.__members__}
    recipe = str(params.report.settings.get("recipe")).upper() if params.report else ""
    counts = Counter(kind for _, kind, tensor in tensors if len(tensor.shape) > 1)
    commonest = max(counts, key=lambda kind: (kind not in FLOAT_TYPES, counts[kind]))
    if commonest in FLOAT_TYPES:  # a recipe's model that was dequantized since
        return commonest
    return next(
        name for name in (recipe, commonest, f"{commonest}_M", f"{commonest}_MOE") if name in known
    )


def _start_header(path: Path | None, params: Params, file_type: str) -> Any:
    """The library's writer, with all the keys and no tensors yet."""
    gguf = import_gguf()
    description = description_of(params.architecture)
    writer = gguf.GGUFWriter(path, description.name)
    general = {
        "quantization_version": gguf.GGML_QUANT_VERSION,
        "file_type": gguf.LlamaFileType["ALL_F32" if file_type == "F32" else f"MOSTLY_{file_type}"],
    }
    if isinstance(licence := params.assets.licence.get("license"), str):
        general["license"] = licence
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    start = (
        {"decoder_start_token_id": decoder_start(params)}
        if params.architecture.prompt_stages
        else {}
    )
    for key, value in (model_entries(params.architecture) | start).items():
        adders.get(type(value), writer.add_array)(f"{description.name}.{key}", value)
    for method, value in (general | tokenizer_metadata(params)).items():
        getattr(writer, f"add_{method}")(value)
    return writer


def _encoded_bytes(value: Any) -> int:
    """At most: we write no number of more than four bytes."""
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, bytes):
        return 12 + len(value)
    return 12 + sum(map(_encoded_bytes, value)) if isinstance(value, list) else 4


def _modelfile(params: Params) -> str:
    """Ollama finds the chat template in the GGUF file."""
    metadata = tokenizer_metadata(params)
    lines = [
        f"FROM ./{GGUF_WEIGHTS}",
        *([] if "chat_template" in metadata else ["TEMPLATE {{ .Prompt }}"]),
    ]
    stops = (metadata["token_list"][id] for id in stop_tokens(params))
    lines += [f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops]
    return "\n".join(lines) + "\n"
