"""Writing a GGUF file.

The blocks are written from our codes: the library would choose new scales.
"""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces
from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.blocks import ggml_type
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.for_ollama import modelfile_of
from jaxoff.formats.gguf.header import (
    ALIGNMENT,
    FLOAT_TYPES,
    GGUF_WEIGHTS,
    MAX_PARTS,
    PREDICTOR,
    split_names,
)
from jaxoff.formats.gguf.layout import FilledSlot, Slot, slots_of
from jaxoff.formats.gguf.model import model_entries
from jaxoff.formats.gguf.predictor import predictor_slots
from jaxoff.formats.gguf.tokenizer import tokenizer_metadata
from jaxoff.formats.gguf.tokenizer_files import ALL_STOPS
from jaxoff.formats.gguf.usage import stop_tokens
from jaxoff.formats.gguf.zeros import TENSOR_BYTES, ZERO_PAGES
from jaxoff.formats.ollama.modelfile import MODELFILE
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.formats.zero_pages import count_zero_pages
from jaxoff.models.names import is_kernel_name, matrix_of, torch_name
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.models.text_model import decoder_start

_TYPE_NAMES = {dtype: name for name, dtype in FLOAT_TYPES.items()}
Entry = tuple[str, str, LazyTensor]  # a tensor's name, type and values
_PART_HEADER_BYTES = 256  # a bound on the start of a part, with its keys and its padding


def write_gguf(folder: Path, params: Params, modules: Modules, split_bytes: int) -> None:
    """Writes the model's file or its parts, Ollama's Modelfile, and perhaps a predictor's file."""
    stored = {name: tensor for module in modules for name, tensor in module.items()}
    tensors = list(_tensors_of(params, stored))
    tensor_bytes = sum(tensor.nbytes for _, _, tensor in tensors)
    file_type = _file_type(params, tensors)
    parts = _parts_of(tensors, _key_bytes(params), split_bytes)
    names = split_names(Path(GGUF_WEIGHTS).stem, len(parts)) if parts[1:] else [GGUF_WEIGHTS]
    zero_pages = 0
    # The first part counts the zeros of all, so it is written last.
    for number, name in reversed(list(enumerate(names))):
        if number:
            writer = import_gguf().GGUFWriter(folder / name, "")
            writer.kv_data[0].clear()
        else:
            writer = _start_header(folder / name, params, file_type, tensor_bytes)
        if parts[1:]:
            writer.add_uint16("split.no", number)
            writer.add_uint16("split.count", len(parts))
            writer.add_int32("split.tensors.count", len(tensors))
        if not number:
            writer.add_uint32(ZERO_PAGES, 0)  # It comes last, and is filled in after the tensors.
        end_of_keys = _write_header(writer, parts[number])
        # The library would need each tensor whole, and a stack of experts may take gigabytes.
        with disk.reopen_work(folder / name) as file:
            zero_pages += count_zero_pages(file, _append_tensors(file, parts[number]))
            if not number:
                file.seek(end_of_keys - 4)
                file.write(zero_pages.to_bytes(4, "little"))
    disk.create_with(folder / MODELFILE, modelfile_of(params, names[0]).encode())
    if predictor := _predictor_tensors(params):
        outer = [entry for entry in tensors if not entry[0].startswith("blk.")]
        _write_predictor(folder / PREDICTOR, params, file_type, outer + predictor)


def _write_predictor(path: Path, params: Params, file_type: str, tensors: list[Entry]) -> None:
    """It has a file of its own, since Ollama fails on a model that has this block in it."""
    writer = _start_header(path, params, file_type, 0, has_predictor=True)
    _write_header(writer, tensors)
    with disk.reopen_work(path) as file:
        _append_tensors(file, tensors)


def _parts_of(tensors: list[Entry], key_bytes: int, split_bytes: int) -> list[list[Entry]]:
    """Runs of tensors whose files take at most `split_bytes`, unless a single one is larger.

    The first has the keys too, and perhaps nothing else.
    """
    parts: list[list[Entry]] = [[]]
    filled = key_bytes + _PART_HEADER_BYTES
    for entry in tensors:
        name, _, tensor = entry
        size = _listing_bytes(name) + tensor.nbytes
        if filled + size > split_bytes:
            parts.append([])
            filled = _PART_HEADER_BYTES
        parts[-1].append(entry)
        filled += size
    if len(parts) > MAX_PARTS:
        raise JaxoffError(
            f"split_size makes {len(parts)} parts, and {MAX_PARTS} is the most. Give a larger one."
        )
    return parts


def _write_header(writer: Any, tensors: list[Entry]) -> int:
    """Returns where its keys end."""
    types = import_gguf().GGMLQuantizationType
    for name, kind, tensor in tensors:
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes, types[kind])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        end_of_keys = int(writer.fout[0].tell())
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    return end_of_keys


def _append_tensors(file: BinaryIO, tensors: list[Entry]) -> list[range]:
    """Returns the places of their bytes in the file."""
    file.seek(0, os.SEEK_END)
    extents = [_append_tensor(file, tensor) for _, _, tensor in tensors]
    file.write(bytes(-file.tell() % ALIGNMENT))
    return extents


def _append_tensor(file: BinaryIO, tensor: LazyTensor) -> range:
    file.write(bytes(-file.tell() % ALIGNMENT))
    start = file.tell()
    for part in tensor.parts or [tensor]:
        for piece in pieces(part.make()):
            file.write(piece.view(np.uint8).data)
    return range(start, file.tell())


def overhead_bytes(params: Params) -> int:
    """A bound on the header, the padding, RoPE's tensors, and what float32 adds to leaves."""
    architecture = params.architecture
    leaves = checked_leaves(params)
    slots = slots_of(architecture)
    vectors = description_of(architecture).vectors(architecture)
    names = (*vectors, *(name for slot in slots for name in slot.names))
    total = _key_bytes(params) + sum(map(_listing_bytes, names))
    widened = (leaves[leaf] for slot in slots if slot.needs_float32 for leaf in slot.leaves)
    total += sum(leaf.size * (4 - leaf.dtype.itemsize) for leaf in widened)
    return total + sum(vector.nbytes for vector in vectors.values())


def _key_bytes(params: Params) -> int:
    # The file starts with its magic, its version and two counts. One value takes eight bytes.
    total = 24 + 4 + ALIGNMENT
    entries = _start_header(None, params, "F32", 0).kv_data[0]
    values = {key: entry.value for key, entry in entries.items()} | {ZERO_PAGES: 0}
    return total + sum(_encoded_bytes(key) + 4 + _encoded_bytes(x) for key, x in values.items())


def _listing_bytes(name: str) -> int:
    """After its name a tensor has a rank, up to three sizes, a type and an offset. It is padded."""
    return _encoded_bytes(name) + 4 + 3 * 8 + 4 + 8 + ALIGNMENT


def _tensors_of(params: Params, stored: Mapping[str, LazyTensor]) -> Iterator[Entry]:
    """`stored` goes by PyTorch's names."""
    architecture = params.architecture
    kinds = {matrix_of(layer): ggml_type(grid) for layer, grid in grids_of(params).items()}
    for name, vector in description_of(architecture).vectors(architecture).items():
        yield name, "F32", LazyTensor.of(vector)
    for slot in slots_of(architecture):
        first = slot.leaves[0]
        sources = [stored[torch_name(leaf)] for leaf in slot.leaves]
        if (
            first not in kinds
            and is_kernel_name(first)
            and not architecture.names.is_transposed(first)
        ):
            sources = [source.transposed() for source in sources]
        yield from _entries_of(FilledSlot(slot, sources, kinds.get(first)))


def _predictor_tensors(params: Params) -> list[Entry]:
    return [entry for filled in predictor_slots(params) for entry in _entries_of(filled)]


def _entries_of(filled: FilledSlot) -> Iterator[Entry]:
    slot, sources, kind = filled
    dtypes = {np.dtype(source.dtype) for source in sources}
    dtype = np.dtype(np.float32) if slot.needs_float32 or len(dtypes) > 1 else dtypes.pop()
    for index, name in enumerate(slot.names):
        parts = [_part_of(slot, source.astype(dtype), index) for source in sources]
        whole = LazyTensor.stacked(parts, len(parts)) if slot.is_stacked else parts[0]
        yield name, kind or _TYPE_NAMES[dtype], whole


def _part_of(slot: Slot, source: LazyTensor, index: int) -> LazyTensor:
    outputs, *rest = (source.shape[0], source.shape[-1])[: len(slot.shape)]
    shape = (outputs // len(slot.names), *rest)
    return LazyTensor(
        shape, source.dtype, lambda: slot.to_file(source.make().reshape(outputs, *rest))[index]
    )


def _file_type(params: Params, tensors: list[Entry]) -> str:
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


def _start_header(
    path: Path | None,
    params: Params,
    file_type: str,
    tensor_bytes: int,
    has_predictor: bool = False,
) -> Any:
    """The library's writer, with the model's keys and no tensors yet."""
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
    entries = model_entries(params.architecture)
    if params.chain.prompt_stages:
        entries["decoder_start_token_id"] = decoder_start(params)
    if has_predictor:
        entries |= {"block_count": entries["block_count"] + 1, "nextn_predict_layers": 1}
    for key, value in entries.items():
        adders.get(type(value), writer.add_array)(f"{description.name}.{key}", value)
    for method, value in (general | tokenizer_metadata(params)).items():
        getattr(writer, f"add_{method}")(value)
    if len(stops := stop_tokens(params)) > 1:
        writer.add_array(ALL_STOPS, stops)
    writer.add_uint64(TENSOR_BYTES, tensor_bytes)
    return writer


def _encoded_bytes(value: Any) -> int:
    """With four bytes for each number."""
    if isinstance(value, str):
        return 8 + len(value.encode())
    if isinstance(value, bytes):
        return 12 + len(value)
    return 12 + sum(map(_encoded_bytes, value)) if isinstance(value, list) else 4
