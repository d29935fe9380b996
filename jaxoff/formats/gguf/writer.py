"""GGUF, for llama.cpp and Ollama. The blocks are written from our codes: the library would choose new scales.

Q4_0, Q5_0 and Q8_0 each hold a float16 scale and 32 signed levels. A layer takes the smallest of them that
holds its `code - zero_point`, and a larger group repeats its scale.
"""

import json
import warnings
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.base import Format, Grids, as_float16
from jaxoff.formats.gguf.model import gguf_architecture, model_metadata, rope_divisors
from jaxoff.formats.gguf.tokenizer import tokenizer_metadata
from jaxoff.formats.gguf.usage import stop_tokens
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params, grids_of
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray

GGUF_WEIGHTS, MODELFILE = "model.gguf", "Modelfile"
BLOCK = 32
_LEVEL_BITS = (4, 5, 8)


class GGUF(Format):
    name = "gguf"
    scale_dtype = "float16"
    widths, asymmetric_widths = _LEVEL_BITS, (3, 4, 7)
    group_size = BLOCK
    holds_tables = True

    def check_model(self, params: Params, grids: Grids) -> None:
        if not find_spec("gguf"):
            raise JaxoffError("The format 'gguf' needs the package of that name. Install jaxoff's `gguf` extra.")
        super().check_model(params, grids)
        model_metadata(params.architecture)
        tokenizer_metadata(params)
        if padded := [grid for grid in grids.values() if _level_bits(grid) > grid.bits]:
            message = (
                f"GGUF stores layers of {padded[0]} in {_level_bits(padded[0])} bits. Symmetric 4, 5 and 8 waste none."
            )
            warnings.warn(message, JaxoffWarning, stacklevel=1)

    def check(self, architecture: Architecture, grids: Grids) -> None:
        if reason := _obstacle(architecture, grids):
            raise JaxoffError(f"The format 'gguf' cannot hold this model: {reason}.")

    def extra_bytes(self, params: Params) -> int:
        values = (value if isinstance(value, list) else [value] for value in tokenizer_metadata(params).values())
        # A string has 8 bytes of length. Then come the model's sizes, and RoPE's divisors.
        texts = (str(item) if isinstance(item, dict) else item for items in values for item in items)
        return sum(8 + len(item.encode()) if isinstance(item, str) else 4 for item in texts) + 4096

    def write_layer(self, architecture: Architecture, layer: str, kernel: QArray) -> dict[str, LazyTensor]:
        row_bytes = kernel.rows // BLOCK * (2 + _level_bits(kernel.grid) * BLOCK // 8)
        shape = (kernel.size // kernel.rows, row_bytes)
        return {"weight": LazyTensor(shape, np.uint8, lambda: _blocks(layer, kernel).reshape(shape))}

    def write_files(
        self, folder: Path, params: Params, modules: Modules, config: dict[str, Any], shard_bytes: int
    ) -> None:
        import gguf

        architecture, name = params.architecture, gguf_architecture(params.architecture)
        grids = grids_of(params)
        kinds = {layer.removesuffix(".embedding"): f"Q{_level_bits(grid)}_0" for layer, grid in grids.items()}
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[name.upper()], len(architecture.blocks))
        writer, tensors = gguf.GGUFWriter(folder / GGUF_WEIGHTS, name), []
        for torch_name, lazy in (item for module in modules for item in module.items()):
            lazy = _as_llama_cpp_reads(architecture, torch_name, lazy)
            kind = "BF16" if np.dtype(lazy.dtype).name == "bfloat16" else kinds.get(torch_name.removesuffix(".weight"))
            own_name = names.get_name(torch_name, try_suffixes=(".weight", ".bias"))
            ggml_type = kind and gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(own_name, lazy.shape, lazy.dtype, lazy.nbytes, ggml_type)
            tensors.append(lazy)
        if (divisors := rope_divisors(architecture)) is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
            tensors.append(LazyTensor.of(divisors))
        commonest = max(sorted(set(kinds.values())), key=list(kinds.values()).count)
        general = {"name": params.assets.name or name, "quantization_version": gguf.GGML_QUANT_VERSION}
        if isinstance(licence := params.assets.licence.get("license"), str):
            general["license"] = licence
        general["file_type"] = gguf.LlamaFileType[f"MOSTLY_{commonest}"]
        for method, value in (general | model_metadata(architecture) | tokenizer_metadata(params)).items():
            getattr(writer, f"add_{method}")(gguf.RopeScalingType(value) if method == "rope_scaling_type" else value)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for lazy in tensors:
                writer.write_tensor_data(np.ascontiguousarray(lazy.make()).view(np.uint8))
        finally:
            writer.close()
        (folder / MODELFILE).write_text(_modelfile(params), encoding="utf-8")


def _obstacle(architecture: Architecture, grids: Grids) -> str | None:
    if architecture.multimodal:
        return "it has other towers, which the file would lack"
    if architecture.family != "llama":
        return f"it is for Llama and its relatives, and this is a {architecture.model_type} model"
    if architecture.classifier:
        return f"llama.cpp has no {architecture.class_name}"
    for layer, grid in grids.items():
        rows = architecture.shapes[f"{layer}.kernel"][0] if layer in architecture.layers else architecture.width
        if (grid.group_size or rows) % BLOCK:
            return f"{layer} has groups of {grid.group_size or rows}, and they must be a multiple of {BLOCK}"
        if grid.bits == 8 and not grid.symmetric:
            return "it has asymmetric 8-bit layers, whose levels take 9 bits. Use a symmetric grid"
        if grid.activation_bits:
            return "llama.cpp quantizes activations in its own way. Leave out activation_bits"
    return None


def _level_bits(grid: Grid) -> int:
    return next(bits for bits in _LEVEL_BITS if bits >= grid.bits + (not grid.symmetric))


def _blocks(layer: str, kernel: QArray) -> np.ndarray:
    """uint8 [out, in / 32, bytes of a block]."""

    def per_block(per_group: Any) -> np.ndarray:
        return np.repeat(np.asarray(per_group), kernel.rows // BLOCK // len(per_group), axis=0).T[..., None]

    bits, codes = _level_bits(kernel.grid), np.asarray(kernel.unpacked()).T
    zero = np.uint8(2 ** (kernel.bits - 1)) if kernel.symmetric else per_block(kernel.zero_points)
    levels = codes.reshape(len(codes), -1, BLOCK) - zero  # it wraps, into two's complement
    parts = [np.ascontiguousarray(as_float16(layer, per_block(kernel.scales), GGUF.name)).view(np.uint8)]
    if bits == 8:
        return np.concatenate([*parts, levels], axis=-1)
    unsigned = levels + np.uint8(2 ** (bits - 1))
    if bits == 5:
        parts.append(np.packbits(unsigned >> 4, axis=-1, bitorder="little"))
    low = unsigned & 15
    return np.concatenate([*parts, low[..., : BLOCK // 2] | low[..., BLOCK // 2 :] << 4], axis=-1)


def _as_llama_cpp_reads(architecture: Architecture, name: str, tensor: LazyTensor) -> LazyTensor:
    """Vectors are float32. Its Llama rotates neighbouring channels, where Hugging Face's pairs the two halves."""
    head_dim = architecture.blocks[0].blueprint.spec.head_dim  # type: ignore[attr-defined]
    rotated = gguf_architecture(architecture) == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")
    dtype = np.float32 if len(tensor.shape) == 1 else tensor.dtype

    def make() -> np.ndarray:
        values = np.asarray(tensor.make(), dtype)
        halves = (-1, 2, head_dim // 2, *values.shape[1:])
        return values.reshape(halves).swapaxes(1, 2).reshape(values.shape) if rotated else values

    return replace(tensor, dtype=dtype, make=make)


def _modelfile(params: Params) -> str:
    """Ollama finds the chat template in the GGUF file."""
    metadata = tokenizer_metadata(params)
    lines = [f"FROM ./{GGUF_WEIGHTS}", *([] if "chat_template" in metadata else ["TEMPLATE {{ .Prompt }}"])]
    stops = (metadata["token_list"][id] for id in stop_tokens(params))
    lines += [f"PARAMETER stop {json.dumps(stop, ensure_ascii=False)}" for stop in stops]
    return "\n".join(lines) + "\n"
