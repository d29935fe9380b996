"""From a checkpoint to `Params`."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.checks import check_kind
from jaxoff.core.errors import JaxoffError
from jaxoff.core.parallel import Parallel
from jaxoff.formats.base import Format, StoredLayer
from jaxoff.formats.checkpoint import read_checkpoint
from jaxoff.formats.dense import without_repeats
from jaxoff.formats.record import read_record
from jaxoff.formats.registry import DENSE, PACKED_FORMATS
from jaxoff.formats.source import Source, holds_checkpoint
from jaxoff.models.architecture import HEAD
from jaxoff.models.assets import Assets
from jaxoff.models.families import architecture_for
from jaxoff.models.names import Leaves, nest
from jaxoff.models.params import FLOATS, Params, assemble, check_names, checked_leaves, config_of
from jaxoff.parallel.pipeline import submeshes_by_stage
from jaxoff.parallel.resting import distribute_leaves

QUANTIZED_ALREADY = "This model is quantized already. Start from the full-precision model."


def load(source: str | os.PathLike[str], *, revision: str | None = None, parallel: Parallel | None = None) -> Params:
    """Open a Hub model, an export or a checkpoint of `save`. Safetensors weights are mapped, not read.

    Args:
        parallel: put the weights on these devices, each of which reads only its own slice.
    """
    check_kind("parallel", parallel, Parallel, optional=True)
    found = Source.find(source, revision)
    config = found.config()
    # These refuse what is not supported, before gigabytes are downloaded.
    architecture = architecture_for(config)
    if parallel is not None:
        submeshes_by_stage(architecture, parallel)
    _stored_format(config)
    origin, report = read_record(found.folder)
    assets = replace(found.assets(), name=origin or found.name)
    if holds_checkpoint(found.folder):
        architecture, leaves = read_checkpoint(found.folder, config, parallel)
    else:
        mapped = params_from_tensors(config, found.tensors(), assets, str(source))
        architecture, leaves = mapped.architecture, checked_leaves(mapped)
        leaves = leaves if parallel is None else distribute_leaves(architecture, leaves, parallel)
    params = assemble(nest(leaves), architecture, assets, report)
    checked_leaves(params)
    return params


def load_shapes(source: str | os.PathLike[str], revision: str | None = None) -> Params:
    """A full-precision model's `Params` with only shapes and dtypes for leaves, from its config."""
    found = Source.find(source, revision)
    shapes = shapes_of(found.config())
    shapes.assets = found.assets()
    return shapes


def shapes_of(model_config: Any) -> Params:
    config = config_of(model_config)
    architecture = architecture_for(config, own_head=architecture_for(config).implies_own_head)
    if _stored_format(config) is not DENSE:
        raise JaxoffError(QUANTIZED_ALREADY)
    dtype = config.get("dtype") or config.get("torch_dtype")
    dtype = jnp.dtype(dtype if dtype in FLOATS else "float32")
    leaves = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in architecture.shapes.items()}
    return assemble(nest(leaves), architecture, Assets())


def params_from_tensors(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], assets: Assets, holder: str
) -> Params:
    """`tensors` go by PyTorch's names. `holder` says in errors where they are from."""
    stored_format = _stored_format(config)
    plain_config = {key: value for key, value in config.items() if key != "quantization_config"}
    architecture = architecture_for(plain_config)
    tensors = without_repeats(architecture, architecture.stored_names(tensors))
    architecture = architecture_for(plain_config, own_head=architecture.torch_name(HEAD) in tensors)

    leaves: Leaves = {}
    for layer in architecture.layers:
        stored = StoredLayer(tensors, layer, architecture.shapes[f"{layer}.kernel"])
        try:
            kernel = stored_format.read_layer(config.get("quantization_config") or {}, stored)
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise JaxoffError(f"The quantization_config of {holder} is incomplete or damaged: {error!r}.") from error
        if kernel is not None:
            leaves[f"{layer}.kernel"] = kernel

    ordinary = {architecture.torch_name(name): name for name in architecture.shapes if name not in leaves}
    check_names(tensors, ordinary, holder)
    for stored_name, name in ordinary.items():
        leaves[name] = tensors[stored_name].T if architecture.is_transposed(name) else tensors[stored_name]
    params = assemble(nest({name: leaves[name] for name in architecture.shapes}), architecture, assets)
    checked_leaves(params)
    return params


def _stored_format(config: Mapping[str, Any]) -> Format:
    quantization = config.get("quantization_config")
    if not quantization:
        return DENSE
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else quantization
    if not isinstance(method, str) or method not in PACKED_FORMATS:
        raise JaxoffError(
            f"The model is quantized with {method!r}; jaxoff reads {' and '.join(PACKED_FORMATS)}. "
            "Start from the full-precision model."
        )
    return PACKED_FORMATS[method]
