"""From a GGUF file, ours or another program's, to a config, leaves and a tokenizer."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import read_mapped
from jaxoff.core.gguf_package import import_gguf
from jaxoff.formats.gguf.blocks import READ_TYPES, from_blocks, grid_of_type
from jaxoff.formats.gguf.descriptions import READ_NAMES, description_in
from jaxoff.formats.gguf.header import (
    FLOAT_TYPES,
    GGUF_PARTS,
    GGUF_WEIGHTS,
    IMPORTANCE,
    Tensor,
    is_gguf,
    open_file,
    part_names,
)
from jaxoff.formats.gguf.layout import Slot, slots_of
from jaxoff.formats.gguf.model import read_config
from jaxoff.formats.gguf.pooling import pooling_files
from jaxoff.formats.gguf.tokenizer_files import generation_files, special_ids, tokenizer_files
from jaxoff.formats.gguf.zeros import zeroed_tensor
from jaxoff.formats.single_file import SingleFile
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.chain import StageChain
from jaxoff.models.families import architecture_for
from jaxoff.models.gguf.metadata import ARCHITECTURE, Metadata, UnsupportedError
from jaxoff.models.names import Leaves, is_kernel_name, layer_of
from jaxoff.models.params import check_names

_EMBEDDING = "token_embd.weight"
_MAX_EXPERTS = 2**16  # in all blocks together. Each has leaves of its own


class GGUFModel(SingleFile):
    label = "GGUF"
    suffix = ".gguf"
    exported_name = GGUF_WEIGHTS
    exported_parts = GGUF_PARTS
    is_one = staticmethod(is_gguf)
    part_names = staticmethod(part_names)

    def __init__(self, path: Path) -> None:
        file = open_file(path)
        self._path = path
        self._tensors = file.tensors
        self._general = Metadata(file.entries, "", file.tensors, {})
        with self._refusing():
            if zeroed := zeroed_tensor(self._general, file.tensors):
                raise UnsupportedError(
                    f"it is damaged, with zeros in place of the weights of {zeroed}. Download or "
                    "copy it again"
                )
            self.config = self._read_config()
            self.architecture = architecture_for(self.config)

    @staticmethod
    def models_in(folder: Path) -> list[str]:
        """A file named mmproj is only a vision tower, and one named mtp only makes drafts."""
        names = (path.name for path in folder.glob("*.gguf"))
        names = (name for name in names if not re.search("mmproj|^mtp-", name))
        names = (name for name in names if name != IMPORTANCE)
        return sorted({part_names(name)[0] for name in names})

    @property
    def is_quantized(self) -> bool:
        return any(tensor.kind not in FLOAT_TYPES for tensor in self._tensors.values())

    @property
    def licence(self) -> dict[str, str]:
        name = self._general.entries.get("general.license")
        return {"license": name} if isinstance(name, str) else {}

    def files(self) -> dict[str, bytes]:
        files = generation_files(self._general, self._ids) | self._pooling_files
        try:
            return files | tokenizer_files(self._general, self._ids)
        except UnsupportedError as reason:
            message = (
                f"jaxoff cannot read the tokenizer of {self._path}: {reason}. The model takes "
                "only token ids."
            )
            warnings.warn(message, JaxoffWarning, stacklevel=1)
            return files

    def leaves(self) -> Leaves:
        architecture = self.architecture
        slots = slots_of(self.architecture)
        with self._refusing():
            tensors = _in_our_layout(self._tensors)
        check_names(tensors, (name for slot in slots for name in slot.names), str(self._path))
        leaves: Leaves = {}
        with self._refusing():
            for slot in slots:
                leaves |= _read_slot(
                    architecture, slot, [_checked(slot, name, tensors[name]) for name in slot.names]
                )
        return {name: leaves[name] for name in architecture.chain.shapes}

    def _read_config(self) -> ModelConfig:
        """It also takes the tensors that are no leaves out of `_tensors`."""
        general = self._general
        tensors = self._tensors
        if general.entries.get("general.type") == "imatrix":
            raise UnsupportedError("it is an importance matrix, and no model")
        if general.entries.get(ARCHITECTURE) == "clip":
            raise UnsupportedError("it is only a vision tower. Give the language model's file")
        if (name := general.text(ARCHITECTURE)) not in READ_NAMES:
            raise UnsupportedError(
                f"its architecture is {name[:40]!r}, and jaxoff reads {', '.join(READ_NAMES)}"
            )
        if _EMBEDDING not in tensors or len(tensors[_EMBEDDING].shape) != 2:
            raise UnsupportedError(f"it has no matrix {_EMBEDDING}, so it is not a whole model")
        description = description_in(name, replace(general, prefix=f"{name}."))
        vocab_size = tensors[_EMBEDDING].shape[0]
        if len(general.texts("tokenizer.ggml.tokens", [])) not in (0, vocab_size):
            raise UnsupportedError(
                f"its tokenizer does not have the {vocab_size} tokens of its embedding"
            )
        vectors = {
            each: _dense(tensors.pop(each)) for each in description.rope_tensors if each in tensors
        }
        metadata = Metadata(
            {**general.entries, f"{name}.vocab_size": vocab_size}, f"{name}.", tensors, vectors
        )
        if (
            metadata.depth > len(tensors)
            or metadata.depth * metadata.size("expert_count", 0, least=0) > _MAX_EXPERTS
        ):
            raise UnsupportedError(
                f"its {len(tensors)} tensors cannot be so many blocks or experts"
            )
        if metadata.size("nextn_predict_layers", 0, least=0) and not any(
            name.startswith("blk.0.") for name in tensors
        ):
            raise UnsupportedError("it has only a layer that makes drafts, and no whole model")
        skipped = tuple(description.unread_tensors(metadata))
        self._tensors = {
            name: tensor for name, tensor in tensors.items() if not name.startswith(skipped)
        }
        self._pooling_files = pooling_files(metadata)
        self._ids = special_ids(general, vocab_size)
        named = {f"{key}_token_id": self._ids.get(key) for key in ("bos", "eos", "pad")}
        return read_config(description, metadata) | named

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except JaxoffError as reason:
            raise JaxoffError(f"{self._path} cannot be read: {str(reason).rstrip('.')}.") from None


def _in_our_layout(given: dict[str, Tensor]) -> dict[str, Tensor]:
    """llama.cpp's converter may fuse the experts' gate and up layers, and it splits latent
    attention's last layer.
    """
    tensors = dict(given)
    for name, tensor in given.items():
        if (
            name.endswith(".ffn_gate_up_exps.weight")
            and len(tensor.shape) == 3
            and tensor.shape[1] % 2 == 0
        ):
            experts, outputs, inputs = tensors.pop(name).shape
            for part, half in zip(("gate", "up"), np.split(tensor.data, 2, axis=1), strict=True):
                tensors[name.replace("gate_up", part)] = replace(
                    tensor, shape=(experts, outputs // 2, inputs), data=half
                )
        elif name.endswith(".attn_k_b.weight") and (
            values := given.get(other := name.replace("_k_b", "_v_b"))
        ):
            del tensors[name], tensors[other]
            tensors[name.replace("_k_b", "_kv_b")] = _join_latent(tensor, values)
    return tensors


def _join_latent(keys: Tensor, values: Tensor) -> Tensor:
    """From [heads, latent, channels] and [heads, channels, latent].

    Their blocks lie across each other.
    """
    if len(keys.shape) != 3 or len(values.shape) != 3 or keys.shape[:2] != values.shape[::2]:
        raise UnsupportedError(
            f"its attn_k_b and attn_v_b have the shapes {keys.shape} and {values.shape}"
        )
    both = np.concatenate([_dense(keys).swapaxes(1, 2), _dense(values)], axis=1)
    rows = np.ascontiguousarray(both.reshape(-1, both.shape[-1]))
    return Tensor("F32", rows.shape, rows.view(np.uint8))


def _checked(slot: Slot, name: str, tensor: Tensor) -> Tensor:
    """With the slot's shape. ggml does not count leading axes of 1."""
    shape = slot.tensor_shape
    if (1,) * (4 - len(tensor.shape)) + tensor.shape != (1,) * (4 - len(shape)) + shape:
        raise UnsupportedError(
            f"{name} has the shape {tensor.shape}, but its header asks for {shape}"
        )
    return replace(tensor, shape=shape, data=tensor.data.reshape(*shape[:-1], -1))


def _read_slot(architecture: Architecture, slot: Slot, tensors: list[Tensor]) -> Leaves:
    kind = tensors[0].kind
    first = slot.leaves[0]
    is_alike = all(tensor.kind == kind for tensor in tensors)
    keeps_grid = is_alike and kind in READ_TYPES and _can_keep_grid(architecture.chain, slot, kind)
    if keeps_grid:
        arrays = [read_mapped(tensor.data) for tensor in tensors]
    elif is_alike and kind in FLOAT_TYPES and not slot.change.from_file:
        arrays = [tensor.data.view(FLOAT_TYPES[kind]) for tensor in tensors]
    else:
        arrays = list(map(_dense, tensors))

    def read_leaf(parts: list[np.ndarray]) -> Any:
        rows = slot.from_file(parts)
        if keeps_grid:
            return from_blocks(kind, rows) if is_kernel_name(first) else from_blocks(kind, rows).T
        return rows.T if is_kernel_name(first) else rows.reshape(architecture.chain.shapes[first])

    parts = zip(*arrays, strict=True) if slot.is_stacked else [arrays]
    return {leaf: read_leaf(list(own)) for leaf, own in zip(slot.leaves, parts, strict=True)}


def _can_keep_grid(chain: StageChain, slot: Slot, kind: str) -> bool:
    may_be_quantized = layer_of(slot.leaves[0]) in chain.layers or slot.leaves[0] in chain.tables
    return may_be_quantized and slot.span % grid_of_type(kind).block_rows == 0


def _dense(tensor: Tensor) -> np.ndarray:
    """In float32."""
    gguf = import_gguf()
    try:
        with np.errstate(all="ignore"):
            return gguf.dequantize(read_mapped(tensor.data), gguf.GGMLQuantizationType[tensor.kind])
    except NotImplementedError:
        raise UnsupportedError(
            f"it has tensors of the type {tensor.kind}, which the gguf package cannot decode"
        ) from None
