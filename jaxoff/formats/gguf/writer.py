"""Writing a GGUF file.

The blocks are written from our codes: the library would choose new scales.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core import disk
from jaxoff.core.errors import JaxoffError
from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.blocks import ggml_type
from jaxoff.formats.gguf.container import (
    TYPE_NAMES,
    Entry,
    add_entries,
    add_file_type,
    append_tensors,
    key_bytes,
    listing_bytes,
    write_header,
    write_whole,
)
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.for_ollama import modelfile_of
from jaxoff.formats.gguf.header import (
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
        end_of_keys = write_header(writer, parts[number])
        with disk.reopen_work(folder / name) as file:
            zero_pages += count_zero_pages(file, append_tensors(file, parts[number]))
            if not number:
                file.seek(end_of_keys - 4)
                file.write(zero_pages.to_bytes(4, "little"))
    disk.create_with(folder / MODELFILE, modelfile_of(params, names[0]).encode())
    if predictor := _predictor_tensors(params):
        outer = [entry for entry in tensors if not entry[0].startswith("blk.")]
        # It has a file of its own, since Ollama fails on a model that has this block in it.
        writer = _start_header(folder / PREDICTOR, params, file_type, 0, has_predictor=True)
        write_whole(folder / PREDICTOR, writer, outer + predictor)


def _parts_of(tensors: list[Entry], header_bytes: int, split_bytes: int) -> list[list[Entry]]:
    """Runs of tensors whose files take at most `split_bytes`, unless a single one is larger.

    The first has the keys too, and perhaps nothing else.
    """
    parts: list[list[Entry]] = [[]]
    filled = header_bytes + _PART_HEADER_BYTES
    for entry in tensors:
        name, _, tensor = entry
        size = listing_bytes(name) + tensor.nbytes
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


def overhead_bytes(params: Params) -> int:
    """A bound on the header, the padding, RoPE's tensors, and what float32 adds to leaves."""
    architecture = params.architecture
    leaves = checked_leaves(params)
    slots = slots_of(architecture)
    vectors = description_of(architecture).vectors(architecture)
    names = (*vectors, *(name for slot in slots for name in slot.names))
    total = _key_bytes(params) + sum(map(listing_bytes, names))
    widened = (leaves[leaf] for slot in slots if slot.needs_float32 for leaf in slot.leaves)
    total += sum(leaf.size * (4 - leaf.dtype.itemsize) for leaf in widened)
    return total + sum(vector.nbytes for vector in vectors.values())


def _key_bytes(params: Params) -> int:
    writer = _start_header(None, params, "F32", 0)
    writer.add_uint32(ZERO_PAGES, 0)
    return key_bytes(writer)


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
        yield name, kind or TYPE_NAMES[dtype], whole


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
    description = description_of(params.architecture)
    writer = import_gguf().GGUFWriter(path, description.name)
    general = {}
    if isinstance(licence := params.assets.licence.get("license"), str):
        general["license"] = licence
    entries = model_entries(params.architecture)
    if params.chain.prompt_stages:
        entries["decoder_start_token_id"] = decoder_start(params)
    if has_predictor:
        entries |= {"block_count": entries["block_count"] + 1, "nextn_predict_layers": 1}
    add_entries(writer, description.name, entries)
    add_file_type(writer, file_type)
    for method, value in (general | tokenizer_metadata(params)).items():
        getattr(writer, f"add_{method}")(value)
    if len(stops := stop_tokens(params)) > 1:
        writer.add_array(ALL_STOPS, stops)
    writer.add_uint64(TENSOR_BYTES, tensor_bytes)
    return writer
