"""A quantized `TorchModel` as a folder for transformers.

The export is the source's checkpoint, with other tensors only where a weight has changed. So the
loader does to it just what it did to the source.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import jax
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
from jaxoff.quant.qarray import QArray, abstract_qarray
from jaxoff_torch.engine.checkpoint import Conversion, Matrix, Origin
from jaxoff_torch.engine.failures import explaining
from jaxoff_torch.engine.kernels import Kernels
from jaxoff_torch.engine.layers import Layer
from jaxoff_torch.engine.resolve import Job
from jaxoff_torch.tensors import as_numpy, as_torch

Tensors = dict[str, LazyTensor]
Share = tuple[Layer, Origin]  # the rows of a stored tensor that one layer has


def stored_tensors(job: Job, kernels: Kernels) -> dict[Conversion, Tensors]:
    """Nothing is read, or rounded, until a tensor's values are asked for."""
    checkpoint = job.model.checkpoint
    layers: dict[Conversion, list[Layer]] = {each: [] for each in checkpoint.conversions.values()}
    for layer in job.layers:
        layers[checkpoint.conversions[layer.matrix.parameter]].append(layer)
    stored = {}
    for conversion, own in layers.items():
        if own and job.format != DENSE.name:
            stored[conversion] = _packed(job, kernels, conversion, own)
        elif own or not checkpoint.changed.keys().isdisjoint(conversion.parameters):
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


def unpacks_on_loading(job: Job) -> bool:
    """Then the model's code may read its weights in any way. But they all need one grid."""
    return len(set(job.grids.values())) == 1


def _quantization_config(job: Job) -> dict[str, Any]:
    checkpoint = job.model.checkpoint
    targets: dict[tuple[bool, Grid], dict[str, None]] = {}
    # Routed experts come first, since transformers takes the first group that speaks of them.
    for layer in sorted(job.layers, key=lambda each: each.expert is None):
        is_routed = layer.expert is not None
        origins = checkpoint.origins(layer.matrix) or []
        # Loaders look for a layer by its name in memory, or by that in the files.
        names = [layer.name, *(each.stored.removesuffix(".weight") for each in origins)]
        if is_routed:
            names = [f"re:{_for_all_experts(name)}$" for name in names]
        targets.setdefault((is_routed, job.grids[layer.name]), {}).update(dict.fromkeys(names))
    groups = {
        f"group_{index}": {"targets": list(names)} | schemes_of(grid)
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
    if unpacks_on_loading(job):
        return config | {"dequantize": True}
    if job.model.module.config.is_encoder_decoder:
        raise JaxoffError(
            f"transformers cannot generate with a {job.model.class_name} that has several grids. "
            "Use rules only to skip layers, or --format dense."
        )
    return config


def _for_all_experts(name: str) -> str:
    return re.sub(r"(experts\\\.[a-z_]*)\d+", r"\1\\d+", re.escape(name))


def _packed(job: Job, kernels: Kernels, conversion: Conversion, layers: list[Layer]) -> Tensors:
    checkpoint = job.model.checkpoint
    shares: dict[str, list[Share]] = {name: [] for name in conversion.sources}
    for layer in layers:
        for origin in checkpoint.origins(layer.matrix) or []:
            shares[origin.stored].append((layer, origin))
    tensors = Tensors()
    for name, own in shares.items():
        outputs, inputs = checkpoint.tensors[name].shape
        grids = {job.grids[layer.name] for layer, _ in own}
        if len(grids) != 1 or sum(len(origin.rows) for _, origin in own) != outputs:
            raise JaxoffError(
                f"{', '.join(conversion.parameters)} are stored as one tensor, so a rule must "
                "treat them alike."
            )
        module = name.removesuffix(".weight")
        shapes = layer_tensors(module, abstract_qarray((inputs, outputs), grids.pop()))
        for part, tensor in shapes.items():
            make = partial(_packed_part, kernels, module, own, part)
            tensors[f"{module}.{part}"] = replace(tensor, make=make)
    return tensors


def _packed_part(kernels: Kernels, module: str, shares: list[Share], part: str) -> Any:
    pieces = [read_mapped(kernels.of(layer)).columns(origin.places) for layer, origin in shares]
    order = np.argsort(np.concatenate([origin.rows for _, origin in shares]))
    grid = pieces[0].grid
    fused = grid.fuse([each.parts for each in pieces]) if pieces[1:] else [pieces[0].parts]
    parts = jax.tree.map(lambda *each: np.hstack(each)[:, order], *fused)
    kernel = QArray.on_grid(parts, (pieces[0].rows, len(order)), grid)
    return layer_tensors(module, kernel)[part].make()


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
