"""From a model's modules and config to those of mlx-lm. Only the language model is written."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.formats.base import Grids
from jaxoff.formats.mlx.agreement import description_of
from jaxoff.formats.mlx.layers import mode_of
from jaxoff.formats.mlx.names import Names
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.multimodal import language_model_config
from jaxoff.models.names import matrix_of, torch_name
from jaxoff.models.sizes import input_count

# mlx-lm would act on these, though they mean nothing to transformers.
_STRAY_KEYS = ("rope_traditional", "model_file", "quantize_activations")


def stored_config(architecture: Architecture, grids: Grids, config: ModelConfig) -> ModelConfig:
    """`config` is the one for transformers."""
    description = description_of(architecture)
    text_config = language_model_config(architecture.torch_class.multimodal, config)
    stray = (*_STRAY_KEYS, *description.stray_keys)
    kept = {key: value for key, value in text_config.items() if key not in stray}
    kept["architectures"] = [architecture.torch_class.family.language_model]
    quantization = _quantization(architecture, grids)
    # The Hub reads the second of these, and MLX the first.
    entries = {"quantization": quantization, "quantization_config": quantization}
    return description.stored_config(kept | description.entries(architecture)) | entries


def stored_modules(architecture: Architecture, modules: Modules) -> Modules:
    names = Names(architecture)
    stored = Modules()
    stacks: dict[str, list[LazyTensor]] = {}
    for module in modules:
        own = {}
        for name, tensor in module.items():
            tensor = _as_stored(architecture, name, tensor)
            place = names.place_of(name)
            for index, stored_name in enumerate(place.names):
                share = _every(len(place.names), index, tensor)
                if place.is_expert:
                    stacks.setdefault(stored_name, []).append(share)
                else:
                    own[stored_name] = share
        stored.append(own)
    return stored + [{name: LazyTensor.stacked(own, len(own))} for name, own in stacks.items()]


def _as_stored(architecture: Architecture, name: str, tensor: LazyTensor) -> LazyTensor:
    if change := description_of(architecture).change(name):
        return LazyTensor.of(change.to_file(np.asarray(tensor.make())).astype(tensor.dtype))
    layer, _, part = name.rpartition(".")
    is_dense_kernel = part == "weight" and tensor.dtype != np.uint32
    if is_dense_kernel and is_kept_as_kernel(architecture, layer):
        return tensor.transposed()
    return tensor


def is_kept_as_kernel(architecture: Architecture, layer: str) -> bool:
    """Whether PyTorch has the layer's weight as [in, out], which MLX never has."""
    return layer in architecture.chain.layers and not architecture.names.stores_transposed


def _every(step: int, start: int, tensor: LazyTensor) -> LazyTensor:
    """Every so many outputs."""
    if step == 1:
        return tensor
    shape = (tensor.shape[0] // step, *tensor.shape[1:])
    return LazyTensor(shape, tensor.dtype, lambda: np.asarray(tensor.make())[start::step])


def _quantization(architecture: Architecture, grids: Grids) -> dict[str, Any]:
    """The most common mode, and each module that has another."""
    names = Names(architecture)
    modes: dict[str, Any] = {}
    for layer, grid in grids.items():
        mode = mode_of(grid, input_count(architecture, layer))
        for name in names.place_of(torch_name(matrix_of(layer))).names:
            modes[name.removesuffix(".weight")] = mode
    ((usual, _),) = Counter(modes.values()).most_common(1)
    others: Mapping[str, Any] = {x: mode._asdict() for x, mode in modes.items() if mode != usual}
    return {**usual._asdict(), **others}
