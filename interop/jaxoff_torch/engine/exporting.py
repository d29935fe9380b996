"""A quantized `TorchModel` as a folder for transformers.

The export is the source's checkpoint, with other tensors only where a weight has changed or the
loader needs them otherwise.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.compressed_floats import LAYOUTS
from jaxoff.formats.compressed_tensors import CompressedTensors, layer_tensors, schemes_of
from jaxoff.formats.registry import DENSE
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.private import without_private
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import abstract_qarray
from jaxoff_torch.engine.checkpoint import Conversion, Matrix
from jaxoff_torch.engine.failures import explaining
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.tensors import as_numpy, as_torch

Tensors = dict[str, LazyTensor]


def stored_tensors(job: Job, kernels: Kernels) -> dict[Conversion, Tensors]:
    """Nothing is read, or rounded, until a tensor's values are asked for."""
    checkpoint = job.model.checkpoint
    layers: dict[Conversion, list[Layer]] = {each: [] for each in checkpoint.conversions.values()}
    for layer in job.layers:
        layers[checkpoint.conversions[layer.matrix.parameter]].append(layer)
    stored = {}
    for conversion, own in layers.items():
        is_packed = job.format != DENSE.name
        is_changed = own or not checkpoint.changed.keys().isdisjoint(conversion.parameters)
        if is_packed and conversion.regroups and not (own and own[0].matrix.expert is not None):
            stored[conversion] = _as_in_memory(job, kernels, conversion, own)
        elif is_packed and own:
            stored[conversion] = _packed_as_stored(job, kernels, own)
        elif is_changed:
            stored[conversion] = _dense(job, kernels, conversion, is_quantized=bool(own))
        else:
            stored[conversion] = {name: checkpoint.tensors[name] for name in conversion.sources}
    return stored


def modules_of(job: Job, stored: Mapping[Conversion, Tensors]) -> list[Tensors]:
    """With the tensors that transformers passes over, such as those that predict further tokens."""
    checkpoint = job.model.checkpoint
    return [*stored.values(), *({name: checkpoint.tensors[name]} for name in checkpoint.unused)]


def export_bytes(job: Job) -> int:
    stored = stored_tensors(job, Kernels(job.model.weights, job.layers, job.grids))
    return sum(each.nbytes for module in modules_of(job, stored) for each in module.values())


def stored_config(job: Job) -> dict[str, Any]:
    config = without_private(job.model.config)
    config.pop("transformers_weights", None)
    if job.format == DENSE.name:
        return config
    if any(grid.kind in LAYOUTS and grid.bits == 4 for grid in job.grids.values()):
        # transformers unpacks FP4 into bfloat16, and then fails on a model of any other dtype.
        config |= {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in (*config, "dtype")}
    return config | {"quantization_config": _quantization_config(job)}


def _packs(job: Job, grid: Grid) -> bool:
    """Bytes need no packing. A layer that keeps its `weight` loads in more models."""
    return grid.bits < 8 or job.unpacks_on_loading


def _quantization_config(job: Job) -> dict[str, Any]:
    checkpoint = job.model.checkpoint
    targets: dict[tuple[bool, Grid], dict[str, None]] = {}
    # Routed experts come first, since transformers takes the first group that speaks of them.
    for layer in sorted(job.layers, key=lambda each: each.expert is None):
        origins = checkpoint.origins(layer.matrix) or []
        # Loaders look for a layer by its name in memory, or by that in the files.
        names = [layer.name, *(each.stored.removesuffix(".weight") for each in origins)]
        is_routed = layer.expert is not None
        key = is_routed, job.grids[layer.name]
        targets.setdefault(key, {})[_target(list(dict.fromkeys(names)), is_routed)] = None
    groups = {
        f"group_{index}": {"targets": list(names)} | schemes_of(grid, _packs(job, grid))
        for index, ((_, grid), names) in enumerate(targets.items())
    }
    layouts = {group["format"] for group in groups.values()}
    config = {
        "quant_method": CompressedTensors.name,
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [],
    }
    if job.unpacks_on_loading:
        return config | {"dequantize": True}
    if job.model.module.config.is_encoder_decoder:
        raise JaxoffError(
            f"transformers cannot generate with a {job.model.class_name} that has several grids. "
            "Use rules only to skip layers, or --format dense."
        )
    return config


def _target(names: list[str], is_routed: bool) -> str:
    if len(names) == 1 and not is_routed:
        return names[0]
    pattern = "|".join(map(re.escape, names))
    if is_routed:
        pattern = re.sub(r"(experts\\\.[a-z_]*)\d+", r"\1\\d+", pattern)
    else:
        pattern = pattern.replace("experts", "expert[s]")  # or it is taken for routed ones
    return f"re:({pattern})$"


def _as_in_memory(
    job: Job, kernels: Kernels, conversion: Conversion, layers: list[Layer]
) -> Tensors:
    """Beside packed layers, transformers fails to join or split anything but packed experts."""
    checkpoint = job.model.checkpoint
    quantized = {layer.matrix.parameter: layer for layer in layers}
    tensors = Tensors()
    for name in conversion.parameters:
        if layer := quantized.get(name):
            tensors |= _packed(job, kernels, name, layer, np.arange(layer.outputs))
        else:
            dtype = np.result_type(*(checkpoint.tensors[x].dtype for x in conversion.sources))
            read = LazyTensor(
                checkpoint.shapes[name], dtype, partial(checkpoint.read, Matrix(name))
            )
            tensors[name] = read.astype(dtype)
    return tensors


def _packed_as_stored(job: Job, kernels: Kernels, layers: list[Layer]) -> Tensors:
    tensors = Tensors()
    for layer in layers:
        for origin in job.model.checkpoint.origins(layer.matrix) or []:
            tensors |= _packed(
                job, kernels, origin.stored, layer, origin.places[origin.rows.argsort()]
            )
    return tensors


def _packed(job: Job, kernels: Kernels, name: str, layer: Layer, outputs: np.ndarray) -> Tensors:
    """In place of the weight of that `name`, which has those of the layer's outputs."""
    module = name.removesuffix(".weight")
    write = partial(layer_tensors, module, packs=_packs(job, job.grids[layer.name]))

    def make(part: str) -> Any:
        return write(read_mapped(kernels.of(layer)).columns(outputs))[part].make()

    shapes = abstract_qarray((layer.inputs, len(outputs)), job.grids[layer.name])
    return {
        f"{module}.{part}": replace(tensor, make=partial(make, part))
        for part, tensor in write(shapes).items()
    }


def _dense(job: Job, kernels: Kernels, conversion: Conversion, is_quantized: bool) -> Tensors:
    """Quantized weights are float32, since a code times its scale does not fit 16 bits."""
    model = job.model
    checkpoint = model.checkpoint
    dtype = np.dtype(np.float32 if is_quantized else model.dtype)

    def matrix(own: Matrix) -> np.ndarray:
        if own in kernels:
            return np.asarray(read_mapped(kernels.as_stored(own)).dequantize())
        return checkpoint.read(own).astype(dtype)

    def values(name: str) -> np.ndarray:
        if Matrix(name, 0) not in kernels:
            return matrix(Matrix(name))
        return np.stack([matrix(Matrix(name, at)) for at in range(checkpoint.shapes[name][0])])

    if conversion.converter is None:
        (name,) = conversion.parameters
        lazy = LazyTensor(checkpoint.shapes[name], dtype, partial(values, name))
        return {next(iter(conversion.sources)): lazy}

    def reverted(make: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        with explaining(f"transformers cannot store {conversion.first_parameter} again"):
            return revert_weight_conversion(
                model.module, {x: make(x) for x in conversion.parameters}
            )

    waiting: dict[str, torch.Tensor] = {}

    def take(name: str) -> np.ndarray:
        """All are made at once, and each leaves when it is written."""
        if name not in waiting:
            waiting.update(reverted(lambda parameter: as_torch(values(parameter))))
        return as_numpy(waiting.pop(name).contiguous(), name)

    shapes = reverted(lambda name: torch.empty(checkpoint.shapes[name], device="meta"))
    return {
        name: LazyTensor(tuple(x.shape), dtype, partial(take, name)) for name, x in shapes.items()
    }
