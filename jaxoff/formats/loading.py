"""From a checkpoint to `Params`."""

import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.cache_folders import work_root
from jaxoff.core.checks import check_kind
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.core.filemap import read_mapped
from jaxoff.core.parallel import Parallel
from jaxoff.formats.adapter_base import check_trained_on, with_bases
from jaxoff.formats.base import Format, StoredLayer
from jaxoff.formats.cache_scales import is_for_rounding_attention, scales_to_carry
from jaxoff.formats.checkpoint import read_carried, read_checkpoint
from jaxoff.formats.dense import tied_names, without_foreign, without_repeats
from jaxoff.formats.expert_layouts import split_experts
from jaxoff.formats.merging import merge_adapter
from jaxoff.formats.mlx_adapters import read_adapter
from jaxoff.formats.published import (
    METHODS,
    is_published_config,
    without_zero_offsets,
    wrap_published,
)
from jaxoff.formats.record import read_record
from jaxoff.formats.registry import DENSE, FORMATS
from jaxoff.formats.source import ADAPTER_CONFIG, TREE, Source, holds_checkpoint
from jaxoff.formats.tree_checkpoint import load_tree
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import LICENCE_FILES, Assets, matches
from jaxoff.models.families import architecture_for
from jaxoff.models.head import HEAD
from jaxoff.models.names import Leaves, kernel_of, layer_of, nest, torch_name
from jaxoff.models.params import (
    FLOATS,
    Params,
    assemble,
    check_names,
    checked_leaves,
    config_of,
    grids_of,
)
from jaxoff.parallel.pipeline import submeshes_by_stage
from jaxoff.parallel.resting import distribute_leaves
from jaxoff.quant.qarray import is_published

QUANTIZED_ALREADY = "This model is quantized already. Start from the full-precision model."


Location = str | os.PathLike[str]  # It is a folder, a model's single file, or a Hub id.
Tree = TypeVar("Tree")


@overload
def load(
    source: Location,
    *,
    revision: str | None = None,
    parallel: Parallel | None = None,
    adapter: Location | None = None,
    ignore_code: bool = False,
) -> Params: ...
@overload
def load(source: Location, *, like: Tree) -> Tree: ...
def load(
    source: Location,
    *,
    revision: str | None = None,
    parallel: Parallel | None = None,
    adapter: Location | None = None,
    ignore_code: bool = False,
    like: Any = None,
) -> Any:
    """Open a Hub model, an export, a GGUF file, an MLX folder, a checkpoint or a LoRA adapter.

    Safetensors weights are mapped, not read. A GGUF file on the Hub is given as
    "OWNER/REPOSITORY/FILE.gguf".

    Args:
        parallel: put the weights on these devices, each of which reads only its own slice.
        adapter: a LoRA adapter of PEFT or mlx-lm, which is merged into `source`. So is one that
            `source` itself holds.
        ignore_code: take a model that has code of its own for transformers' class of its
            `model_type`. Without it, such a model is refused.
        like: for a checkpoint of a model of your own: a tree or NNX module with the same leaves, or
            only their shapes, whose structure the result takes. Without it that comes as nested
            dicts. Any other source gives `Params`.
    """
    is_tree = isinstance(source, str | os.PathLike) and (Path(source).expanduser() / TREE).exists()
    if is_tree and (revision, parallel, adapter) == (None, None, None):
        return load_tree(Path(source).expanduser(), like)
    if like is not None and not is_tree:
        raise JaxoffError(
            f"like is for a model of your own, and {source} is no folder that jaxoff.save wrote "
            "of one."
        )
    return load_with_scratch(source, revision, parallel, adapter, work_root(), ignore_code)


def load_with_scratch(
    source: Location,
    revision: str | None,
    parallel: Parallel | None,
    adapter: Location | None,
    scratch: Path,
    ignore_code: bool = False,
) -> Params:
    """`scratch` is the folder on whose disk the merged weights lie."""
    check_kind("parallel", parallel, Parallel, optional=True)
    found, adapter_sources = find_with_adapters(source, revision, adapter)
    config = found.config()
    # These refuse what is not supported, before gigabytes are downloaded.
    architecture_for(config)
    architecture = architecture_for(_stored_format(config).plain_config(config))
    if parallel is not None:
        submeshes_by_stage(architecture.chain, parallel)
    found.check_code(ignore_code)
    adapters = [read_adapter(each, architecture) for each in adapter_sources]
    origin, report = read_record(found.folder) if found.owns_folder else (None, None)
    assets = assets_of(found, adapter_sources, origin)
    is_checkpoint = not found.single_file and holds_checkpoint(found.folder)
    if found.single_file:
        params = assemble(nest(found.single_file.leaves()), architecture, assets)
    elif is_checkpoint:
        architecture, leaves = read_checkpoint(found.folder, config, None if adapters else parallel)
        params = assemble(
            nest(leaves), architecture, replace(assets, tensors=read_carried(found.folder))
        )
    else:
        params = params_from_tensors(
            config, found.tensors(tied_names(architecture)), assets, found.location
        )
    if grids_of(params) and not is_checkpoint:
        params.assets = replace(params.assets, was_packed=True)
    params.report = report
    for each_source, each in zip(adapter_sources, adapters, strict=True):
        is_chosen = adapter is not None and each is adapters[-1]
        check_trained_on(each_source, params, found.location, is_chosen)
        params = merge_adapter(params, each, scratch)
    leaves = checked_leaves(params)
    if parallel is None or (is_checkpoint and not adapters):
        return params
    return params.with_leaves(distribute_leaves(params.chain, leaves, parallel), params.report)


def load_shapes(
    source: Location,
    revision: str | None = None,
    adapter: Location | None = None,
    ignore_code: bool = False,
) -> Params:
    """A full-precision model's `Params` with only shapes and dtypes for leaves. Its weights are not
    downloaded.

    Where they are at hand, they count for more than the config, which may be wrong about the dtype
    and the head.
    """
    found, adapters = find_with_adapters(source, revision, adapter)
    if found.single_file and found.single_file.is_quantized and not adapters:
        raise JaxoffError(QUANTIZED_ALREADY)
    config = found.config()
    found.check_code(ignore_code)
    assets = assets_of(found, adapters, None)
    # Merging makes a quantized base dense.
    shapes = shapes_of(_stored_format(config).plain_config(config) if adapters else config)
    if found.single_file:
        shapes = assemble(nest(found.single_file.leaves()), shapes.architecture, assets)
    else:
        with suppress(JaxoffError):  # `load` says what is wrong with them
            tensors = found.tensors(tied_names(shapes.architecture), at_once=True)
            shapes = params_from_tensors(config, tensors, assets, found.location)
    shapes.assets = replace(assets, tensors=shapes.assets.tensors)
    for each in adapters:
        shapes = merge_adapter(shapes, read_adapter(each, shapes.architecture), None)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), shapes)


def find_with_adapters(
    source: Location, revision: str | None, adapter: Location | None
) -> tuple[Source, list[Source]]:
    found, adapters = with_bases(Source.find(source, revision))
    if adapter is not None:
        given = Source.find(adapter)
        if not (given.folder / ADAPTER_CONFIG).is_file():
            raise JaxoffError(
                f"{adapter} has no {ADAPTER_CONFIG}, so it is no adapter of PEFT or mlx-lm."
            )
        adapters += [] if any(given.folder.samefile(each.folder) for each in adapters) else [given]
    return found, adapters


def assets_of(model: Source, adapters: list[Source], origin: str | None) -> Assets:
    """A fine-tune's tokenizer and chat template take the place of its base's, and the base's
    licence stays.
    """
    assets = replace(model.assets(), name=origin or model.name)
    for own in (adapter.assets() for adapter in adapters):
        files = {
            name: data
            for name, data in own.files.items()
            if name not in assets.files or not matches(name, LICENCE_FILES)
        }
        folders = assets.folders + own.folders
        licence = assets.licence or own.licence
        assets = replace(assets.with_files(files), name=own.name, folders=folders, licence=licence)
    return assets


def shapes_of(model_config: Any) -> Params:
    config = config_of(model_config)
    if _stored_format(config) is not DENSE:
        raise JaxoffError(QUANTIZED_ALREADY)
    config = DENSE.plain_config(config)
    architecture = architecture_for(config, own_head=architecture_for(config).head.is_implied)
    given = (
        each.get(key)
        for each in (config, architecture.text_config)
        for key in ("dtype", "torch_dtype")
    )
    dtype = next(filter(None, given), None)
    dtype = jnp.dtype(dtype if dtype in FLOATS else "float32")
    leaves = {
        name: jax.ShapeDtypeStruct(shape, dtype)
        for name, shape in architecture.chain.shapes.items()
    }
    return assemble(nest(leaves), architecture, Assets())


def params_from_tensors(
    config: Mapping[str, Any], tensors: Mapping[str, np.ndarray], assets: Assets, holder: str
) -> Params:
    """`tensors` go by PyTorch's names. `holder` says in errors where they are from."""
    stored_format = _stored_format(config)
    plain_config = stored_format.plain_config(config)
    architecture = architecture_for(plain_config)
    tensors = stored_format.plain_tensors(architecture, tensors)
    torch_class = architecture.torch_class
    classifier = torch_class.classifier
    if classifier and not any(name.startswith(f"{classifier}.") for name in tensors):
        language_model = torch_class.family.language_model
        message = f"{holder} has no {classifier}, which a {torch_class.name} needs."
        warnings.warn(f"{message} It is taken for a {language_model}.", JaxoffWarning, stacklevel=1)
        plain_config["architectures"] = [language_model]
        architecture = architecture_for(plain_config)
    tensors, carried = _sort_tensors(architecture, config.get("quantization_config"), tensors)
    tensors = without_repeats(architecture, tensors)
    assets = replace(assets, tensors=carried)
    architecture = architecture_for(plain_config, own_head=torch_name(HEAD) in tensors)
    tensors = without_foreign(architecture, tensors, holder)

    leaves: Leaves = {}
    for layer in architecture.chain.layers:
        stored = StoredLayer(tensors, layer, architecture.chain.shapes[kernel_of(layer)])
        try:
            kernel = stored_format.read_layer(config.get("quantization_config") or {}, stored)
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise JaxoffError(
                f"The quantization_config of {holder} is incomplete or damaged: {error!r}."
            ) from error
        if kernel is not None:
            leaves[kernel_of(layer)] = kernel

    ordinary = {torch_name(name): name for name in architecture.chain.shapes if name not in leaves}
    check_names(without_zero_offsets(tensors), ordinary, holder)
    for stored_name, name in ordinary.items():
        leaves[name] = tensors[stored_name]
        if architecture.names.is_transposed(name):
            leaves[name] = leaves[name].T
        if is_published(leaves[name]) and layer_of(name) not in architecture.chain.layers:
            leaves[name] = np.array(read_mapped(leaves[name]).dequantize())
    params = assemble(
        nest({name: leaves[name] for name in architecture.chain.shapes}), architecture, assets
    )
    checked_leaves(params)
    return params


def _sort_tensors(
    architecture: Architecture, quantization: Any, tensors: Mapping[str, np.ndarray]
) -> tuple[Leaves, Leaves]:
    """The language model's, as `torch_name` has them, with each expert apart; and those that
    exports pass on.
    """
    scales = {}
    if quantization and not is_published_config(quantization):
        scales = {name: tensors[name] for name in scales_to_carry(quantization, tensors)}
    own = Leaves()
    carried = Leaves()
    for name, tensor in tensors.items():
        if is_for_rounding_attention(name):
            continue
        if architecture.names.is_carried(name):
            carried[name] = tensor
        else:
            own[architecture.names.from_tensor(name)] = tensor
    carried |= scales
    own = split_experts(architecture.chain, own)
    if is_published_config(quantization):
        return wrap_published(quantization, own), wrap_published(quantization, carried)
    if packed := [name for name in carried if name.endswith((".weight_scale", ".qweight"))]:
        raise JaxoffError(
            f"{packed[0]} is quantized, outside the language model. Start from the full-precision "
            "model."
        )
    return own, carried


def _stored_format(config: Mapping[str, Any]) -> Format:
    for each in FORMATS.values():
        if each.marks(config):
            return each
    quantization = config.get("quantization_config")
    if not quantization or is_published_config(quantization):
        return DENSE
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else quantization
    stored = FORMATS.get(str(method))
    if stored and stored.reads(quantization):
        return stored
    known = [*METHODS, *(each.read_as for each in FORMATS.values() if each.read_as)]
    raise JaxoffError(
        f"The model is quantized with {method!r}; jaxoff reads {', '.join(known)}. Start from the "
        "full-precision model. An adapter goes on it by --adapter (adapter=)."
    )
