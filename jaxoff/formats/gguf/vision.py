"""The file from which llama.cpp reads a vision tower and its projector, which it calls `mmproj`.

jaxoff does not run the tower, so its weights stay as they are. A tower that llama.cpp would compute
wrongly is left out with a warning, since the language model is of use without it.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.core.gguf_package import import_gguf
from jaxoff.core.plugins import descendants
from jaxoff.formats.carried import as_ordinary
from jaxoff.formats.gguf.container import (
    TYPE_NAMES,
    Entry,
    add_entries,
    add_file_type,
    key_bytes,
    listing_bytes,
    write_whole,
)
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models import families  # noqa: F401 - Importing it defines the towers.
from jaxoff.models.gguf.metadata import Entries, UnsupportedError
from jaxoff.models.gguf.vision import TowerTensor, VisionTower
from jaxoff.models.multimodal import tower_key
from jaxoff.models.params import FLOATS, Params, checked_leaves, model_dtype
from jaxoff.quant.qarray import is_published, is_quantized

_TOWERS = {
    model_type: tower
    for tower in descendants(VisionTower)  # type: ignore[type-abstract]
    for model_type in vars(tower).get("model_types", ())
}
_ARCHITECTURE = "clip"


class VisionFile(NamedTuple):
    """Nothing is read until it is written.

    Attributes:
        params: the model that it belongs to.
        entries: the header's keys.
        tensors: those that come from the tower.
        token_rows: the other tensors, each with the token whose embedding it is.
        caveat: as in `VisionTower`.
    """

    params: Params
    entries: Entries
    tensors: list[Entry]
    token_rows: dict[str, int]
    caveat: str | None

    @property
    def nbytes(self) -> int:
        """A bound on the file's size. The vectors' listings leave room for a fourth axis."""
        sizes = {name: tensor.nbytes for name, _, tensor in self.tensors}
        sizes |= dict.fromkeys(self.token_rows, 4 * self.params.architecture.width)
        tensor_bytes = sum(listing_bytes(name) + size for name, size in sizes.items())
        return key_bytes(self._start_header(None)) + tensor_bytes

    def write(self, path: Path, fetch: Callable[[str], Any]) -> None:
        """`fetch` gives a leaf by name."""
        tensors = list(self.tensors)
        for name, token in self.token_rows.items():
            row = _row_of(fetch(self.params.architecture.embedding), token)
            tensors.append((name, "F32", LazyTensor.of(row)))
        write_whole(path, self._start_header(path), tensors)

    def _start_header(self, path: Path | None) -> Any:
        writer = import_gguf().GGUFWriter(path, _ARCHITECTURE)
        writer.add_type("mmproj")
        bytes_by_type = Counter[str]()
        for _, kind, tensor in self.tensors:
            bytes_by_type[kind] += tensor.nbytes
        add_file_type(writer, max(bytes_by_type, key=lambda x: (x != "F32", bytes_by_type[x])))
        if isinstance(licence := self.params.assets.licence.get("license"), str):
            writer.add_license(licence)
        add_entries(writer, _ARCHITECTURE, self.entries)
        return writer


def vision_file(params: Params) -> VisionFile | None:
    """None if the model has no tower that llama.cpp takes. The leaves may be abstract."""
    try:
        return _find(params)
    except UnsupportedError:
        return None


def vision_caveats(params: Params) -> list[str]:
    try:
        found = _find(params)
    except UnsupportedError as reason:
        return [f"The GGUF export leaves out the vision tower, so it takes only text: {reason}."]
    return [found.caveat] if found and found.caveat else []


def _find(params: Params) -> VisionFile | None:
    architecture = params.architecture
    multimodal = architecture.torch_class.multimodal
    if multimodal is None:
        return None
    if multimodal.model_type not in _TOWERS:
        raise UnsupportedError(
            f"jaxoff knows no projector of llama.cpp for {multimodal.model_type}"
        )
    processor = params.assets.image_settings
    if processor is None:
        raise UnsupportedError(
            "nothing says how its pictures are normalized. Add the preprocessor_config.json or "
            "the processor_config.json of the model that it was made from"
        )
    tower = _TOWERS[multimodal.model_type](architecture, processor)
    entries = tower.entries()
    ids = {token: _id_of(params, token) for token in (*tower.markers, *tower.token_rows.values())}
    token_rows = {name: ids[token] for name, token in tower.token_rows.items()}
    return VisionFile(params, entries, _tensors_of(params, tower), token_rows, tower.caveat)


def _id_of(params: Params, token: str) -> int:
    found = params.assets.required_tokenizer().get_added_vocab().get(token)
    if found is None or found >= params.architecture.vocab_size:
        raise UnsupportedError(
            f"llama.cpp marks a picture with the token {token}, which the model does not have"
        )
    return int(found)


def _tensors_of(params: Params, tower: VisionTower) -> list[Entry]:
    leaves = checked_leaves(params)
    dtype = model_dtype(params.architecture, leaves)
    wanted = tower.tensors()
    stored = {tower_key(name): tensor for name, tensor in params.assets.tensors.items()}
    # A plan is made before the weights are downloaded, and then takes the config's word.
    if not stored and isinstance(leaves[params.architecture.embedding], jax.ShapeDtypeStruct):
        stored = {x.source: jax.ShapeDtypeStruct(x.source_shape, dtype) for x in wanted.values()}
    entries = []
    for name, tensor in wanted.items():
        source = as_ordinary(_checked(stored, tensor), dtype)
        if not tensor.is_linear:
            source = source.astype(np.float32)
        values = LazyTensor(tensor.shape, source.dtype, partial(_arranged, source, tensor))
        entries.append((name, TYPE_NAMES[np.dtype(source.dtype)], values))
    return entries


def _checked(stored: Mapping[str, Any], wanted: TowerTensor) -> Any:
    name = wanted.source
    if (tensor := stored.get(name)) is None:
        raise UnsupportedError(f"the checkpoint has no {name}")
    if tuple(tensor.shape) != wanted.source_shape:
        raise UnsupportedError(
            f"{name} has the shape {tensor.shape}, and the config calls for {wanted.source_shape}"
        )
    if not is_published(tensor) and tensor.dtype.name not in FLOATS:
        raise UnsupportedError(f"{name} has the dtype {tensor.dtype}")
    return tensor


def _arranged(source: LazyTensor, tensor: TowerTensor) -> np.ndarray:
    values = np.asarray(read_mapped(source.make()))
    if tensor.to_file:
        values = tensor.to_file(values)
    return np.ascontiguousarray(values).reshape(tensor.shape)


def _row_of(table: Any, token: int) -> np.ndarray:
    """A whole table would take gigabytes if it were decoded."""
    if is_quantized(table):
        return np.asarray(table.T.columns(slice(token, token + 1)).dequantize()).ravel()
    return np.asarray(read_mapped(table[token]), np.float32)
