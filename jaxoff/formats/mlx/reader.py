"""From a folder of MLX to the config and the tensors of a language model in PyTorch's terms."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.mlx.agreement import description_of
from jaxoff.formats.mlx.layers import PARTS, read_layer
from jaxoff.formats.mlx.names import Names, is_of_language_model
from jaxoff.formats.mlx.writer import is_kept_as_kernel
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families import architecture_for
from jaxoff.models.head import HEAD
from jaxoff.models.mlx.description import Tensors
from jaxoff.models.multimodal import language_model_config
from jaxoff.models.names import is_kernel_name, layer_of, torch_name
from jaxoff.quant.qarray import QArray

_QUANTIZATION_KEYS = ("quantization", "quantization_config")
# With these, mlx-lm runs another model than the rest of the config describes.
_UNSUPPORTED_KEYS = ("model_file", "quantize_activations", "rope_traditional")
_DECODED_COLUMNS = 4096  # at a time, since a further table of tokens may take gigabytes


def plain_config(config: ModelConfig) -> ModelConfig:
    multimodal = architecture_for(config).torch_class.multimodal
    text_config = language_model_config(multimodal, config)
    for key in _UNSUPPORTED_KEYS:
        if config.get(key) or text_config.get(key):
            raise JaxoffError(f"The model's config sets MLX's {key}, which is not supported.")
    return {key: value for key, value in text_config.items() if key not in _QUANTIZATION_KEYS}


def plain_tensors(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """A quantized layer or token table is a `QArray`, which lies as PyTorch's weight does.

    MLX quantizes other matrices too, such as routers. Those are decoded.
    """
    if any(map(is_of_language_model, tensors)):
        tensors = {name: each for name, each in tensors.items() if is_of_language_model(name)}
    description = description_of(architecture)
    plain = _unstacked(architecture, tensors)
    plain |= description.rebuilt(architecture, plain, partial(_take_decoded, plain))
    chain = architecture.chain
    for leaf, shape in ({HEAD: (architecture.width, 0)} | chain.shapes).items():
        name = torch_name(leaf)
        module = name.removesuffix(".weight")
        if name not in plain:
            continue
        if f"{module}.scales" in plain:
            rows = shape[0] if is_kernel_name(leaf) else shape[-1]
            if layer_of(leaf) in chain.layers or leaf in (HEAD, *chain.all_tables):
                plain[name] = read_layer(module, _take_parts(plain, module), rows).T
            else:
                plain[name] = _take_decoded(plain, module, rows)
        if is_kernel_name(leaf) and is_kept_as_kernel(architecture, module):
            plain[name] = plain[name].T
        elif (change := description.change(name)) and plain[name].ndim == len(shape):
            plain[name] = change.from_file(read_mapped(plain[name]))
    return plain


def _unstacked(architecture: Architecture, tensors: Mapping[str, np.ndarray]) -> Tensors:
    """By plain names, with each expert apart."""
    names = Names(architecture)
    plain = Tensors()
    halves: dict[str, dict[int, np.ndarray]] = {}
    for name, tensor in tensors.items():
        stack = names.stack_named(name)
        if stack is None:
            plain[names.plain_name(name)] = tensor
            continue
        check_stack(name, tensor, len(stack.names))
        for expert, own_name in enumerate(stack.names):
            if stack.half is None:
                plain[own_name] = tensor[expert, ...]
            else:
                halves.setdefault(own_name, {})[stack.half] = tensor[expert, ...]
    for name, found in halves.items():
        if len(found) < 2 or found[0].shape != found[1].shape or not found[0].ndim:
            raise JaxoffError(f"The two halves of {name} are not quantized alike.")
        plain[name] = interleaved(read_mapped(found[0]), read_mapped(found[1]))
    return plain


def check_stack(name: str, tensor: np.ndarray, count: int) -> None:
    if tensor.shape[:1] != (count,):
        raise JaxoffError(f"{name} has shape {tensor.shape}, but the model has {count} experts.")


def interleaved(even: np.ndarray, odd: np.ndarray) -> np.ndarray:
    return np.stack([even, odd], axis=1).reshape(-1, *even.shape[1:])


def _take_parts(tensors: Tensors, module: str) -> dict[str, np.ndarray]:
    if f"{module}.weight" not in tensors:
        raise JaxoffError(f"The checkpoint lacks {module}.weight.")
    names = {part: f"{module}.{part}" for part in PARTS}
    return {part: tensors.pop(name) for part, name in names.items() if name in tensors}


def _take_decoded(tensors: Tensors, module: str, rows: int) -> np.ndarray:
    """[..., out, in], in the dtype of the scales, as MLX decodes it."""
    parts = _take_parts(tensors, module)
    if "scales" not in parts:
        return read_mapped(parts["weight"])
    outputs = parts["weight"].shape[:-1]
    flat = {part: each.reshape(-1, each.shape[-1]) for part, each in parts.items()}
    matrix = read_layer(module, flat, rows)
    return _decoded(matrix).reshape(*outputs, rows)


def _decoded(matrix: QArray) -> np.ndarray:
    """[out, in]. The values of the float modes all fit bfloat16."""
    dtype = np.dtype("bfloat16") if matrix.symmetric else matrix.scales.dtype
    weight = np.empty(matrix.shape[::-1], dtype)
    for start in range(0, len(weight), _DECODED_COLUMNS):
        run = slice(start, start + _DECODED_COLUMNS)
        weight[run] = np.asarray(read_mapped(matrix.columns(run)).dequantize()).T
    return weight
