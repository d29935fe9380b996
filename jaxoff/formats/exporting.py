"""From `Params` to a Hugging Face folder."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from jaxoff.core.checks import check_integer, check_size
from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import check_unchanged, verify_contents
from jaxoff.core.sizes import parse_bytes
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.card import write_card
from jaxoff.formats.carried import as_ordinary
from jaxoff.formats.destination import as_folder, check_destination, stage_files
from jaxoff.formats.expert_layouts import join_experts
from jaxoff.formats.lone_file import (
    check_file_destination,
    format_for_path,
    format_of_file,
    stage_file,
)
from jaxoff.formats.record import write_record
from jaxoff.formats.registry import checked_format, choose_format, meant_format, warn_of_format
from jaxoff.formats.runtimes import card_caveats
from jaxoff.formats.size_bound import check_max_size
from jaxoff.formats.tensor_files import SHARD_BYTES, LazyTensor
from jaxoff.models.architecture import Architecture, tying_config
from jaxoff.models.assets import published_name
from jaxoff.models.names import Leaves, torch_name
from jaxoff.models.params import Params, abstract_leaves, checked_leaves, grids_of, model_dtype
from jaxoff.models.private import without_private
from jaxoff.parallel import hosts
from jaxoff.quant.qarray import is_published, is_quantized

Fetch = Callable[[str], Any]  # It gives a leaf by name, whole.


def export(
    params: Params,
    path: str | os.PathLike[str],
    format: str = "auto",
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    split_size: str | int | None = None,
) -> Path:
    """Write a folder for `from_pretrained`, with config, tokenizer, licence and model card. Returns
    it.

    A `path` that ends in ".gguf" becomes that one file, with NAME.Modelfile beside it.

    Of several processes all call it, and the first one writes.

    Args:
        format: "dense", "compressed-tensors", "bitsandbytes", "gptq", "gguf", "mlx", "flax", or
            "auto": GGUF or MLX for their own recipes and grids, and else the smallest that
            transformers loads.
        overwrite: replace a model that is already in the folder. Other files stay.
        shard_bytes: the most for a file of safetensors.
        split_size: the most for a GGUF file in a folder, such as "4GB". By default, 50 GB.
    """
    check_integer("shard_bytes", shard_bytes, 1)
    folder = as_folder(path)
    format = meant_format(format_for_path(folder, format), params)

    def write(fetch: Fetch) -> None:
        chosen = checked_export(params, folder, format, overwrite)
        warn_of_format(format, params.architecture, grids_of(params))
        most_bytes = split_bytes_of(chosen, split_size, folder) or shard_bytes
        if format_of_file(folder):
            with stage_file(folder, chosen) as staging:
                write_weights(staging, params, chosen, fetch, most_bytes)
                chosen.write_vision(staging, params, fetch)
            return
        title = published_name(folder) or "model"
        with stage_files(folder) as staging:
            write_export(staging, params, chosen, fetch, title, shard_bytes=most_bytes)

    run_export(params, write)
    return folder


def split_bytes_of(chosen: Format, split_size: str | int | None, path: Path | None = None) -> int:
    """The size above which a model of one file is split. It is 0 for any other format."""
    check_size("split_size", split_size)
    is_lone = path is not None and format_of_file(path) is not None
    if split_size is None:
        return sys.maxsize if is_lone else chosen.split_bytes or 0
    if chosen.split_bytes is None:
        raise JaxoffError(
            f"split_size is for GGUF files, and the format is {chosen.name!r}. Leave it out."
        )
    if is_lone:
        raise JaxoffError(f"split_size is given, and {path} names one file. Give a folder.")
    return parse_bytes(split_size)


def run_export(
    params: Params, write: Callable[[Fetch], None], further: Leaves | None = None
) -> None:
    """The first process writes, while the others hand it their shards.

    It may fetch the model's leaves, and the `further` ones.
    """
    hosts.run_on_first_with_arrays(checked_leaves(params) | (further or {}), write)
    for action in params.after_export:
        action()


def write_export(
    staging: Path,
    params: Params,
    chosen: Format,
    fetch: Fetch,
    title: str,
    *,
    shard_bytes: int = SHARD_BYTES,
    for_peft: bool = False,
) -> None:
    """Write all the files into an empty folder.

    With `for_peft`, PEFT is to wrap the layers as soon as transformers has loaded them.
    """
    write_weights(staging, params, chosen, fetch, shard_bytes, for_peft)
    chosen.write_vision(staging, params, fetch)
    params.assets.write(staging)
    write_card(staging, params, chosen, title, card_caveats(params, chosen, fetch))
    write_record(staging, params.assets.name, params.report, chosen.name)


def write_weights(
    staging: Path,
    params: Params,
    chosen: Format,
    fetch: Fetch,
    shard_bytes: int,
    for_peft: bool = False,
) -> None:
    leaves = checked_leaves(params)
    config = stored_config(params.architecture, leaves)
    if quantization := chosen.quantization_config(params, for_peft):
        config["quantization_config"] = quantization
    modules = stored_modules(params.architecture, leaves, chosen, fetch)
    chosen.write_files(staging, params, modules, config, shard_bytes)
    check_max_size(staging, params, chosen)
    verify_contents((leaves, dict(params.assets.tensors)))


def checked_export(params: Params, folder: Path, format: str, overwrite: bool) -> Format:
    leaves = checked_leaves(params)
    architecture = params.architecture
    grids = grids_of(params)
    chosen = choose_format(format, architecture, grids)
    if not grids and not chosen.holds_dense_models:
        raise JaxoffError(
            f"The format {format!r} needs quantized layers, and this model is dense. A dense "
            f"export keeps no codes: quantize with the format {format!r}."
        )
    checked_format(format, params, grids)
    modules = stored_modules(architecture, leaves, chosen)
    size = stored_bytes(modules) + chosen.extra_bytes(params) + chosen.vision_bytes(params)
    check_target(folder, chosen.name, params, overwrite, size)
    return chosen


def check_target(path: Path, format: str, params: Params, overwrite: bool, size: int) -> None:
    """Raise unless `size` bytes in this format may be written to that file or folder."""
    own = format_of_file(path)
    if own is not None and own.name == format:
        check_file_destination(path, own, params.assets, overwrite, size)
    else:
        check_destination(path, params.assets.folders, overwrite, size)


def stored_modules(
    architecture: Architecture,
    leaves: Mapping[str, Any],
    chosen: Format,
    fetch: Fetch | None = None,
) -> list[dict[str, LazyTensor]]:
    """Each module's tensors, by PyTorch's names. The leaves may be abstract: nothing is read yet.

    `fetch` gives a leaf by name, whole, once its values are needed.
    """

    def tensors_of(name: str, leaf: Any) -> dict[str, LazyTensor]:
        module, part = torch_name(name).rsplit(".", 1)
        if is_published(leaf):
            tensor = as_ordinary(leaf, model_dtype(architecture, leaves))
            return {f"{module}.{part}": tensor.transposed()}
        if is_quantized(leaf):
            return {
                f"{module}.{part}": each
                for part, each in chosen.write_layer(architecture, module, leaf).items()
            }
        return {f"{module}.{part}": LazyTensor.of(leaf, architecture.names.is_transposed(name))}

    def make(name: str, key: str) -> Any:
        check_unchanged(leaves[name])
        return tensors_of(name, (fetch or leaves.__getitem__)(name))[key].make()

    modules: dict[str, dict[str, LazyTensor]] = {}
    for name, leaf in leaves.items():
        for key, tensor in tensors_of(name, leaf).items():
            modules.setdefault(key.rpartition(".")[0], {})[key] = replace(
                tensor, make=partial(make, name, key)
            )
    apart = list(modules.values())
    return (
        join_experts(architecture.chain, apart)
        if chosen.stacks_dense_experts(architecture)
        else apart
    )


def stored_bytes(modules: list[dict[str, LazyTensor]]) -> int:
    return sum(tensor.nbytes for module in modules for tensor in module.values())


def export_bytes(params: Params, grids: Grids, format: str) -> int:
    """The size that the export of `params` will have once it is quantized so."""
    architecture = params.architecture
    chosen = choose_format(format, architecture, grids)
    modules = stored_modules(architecture, abstract_leaves(params, grids), chosen)
    return stored_bytes(modules) + chosen.extra_bytes(params)


def stored_config(architecture: Architecture, leaves: Mapping[str, Any]) -> dict[str, Any]:
    dropped = ("quantization_config", "transformers_weights")
    public = without_private(architecture.config)
    config = {key: value for key, value in public.items() if key not in dropped}
    dtype = model_dtype(architecture, leaves)
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key == "dtype" or key in config}
    # Else it may name a class of its own code.
    if not (config.get("auto_map") and config.get("architectures")):
        config["architectures"] = [architecture.torch_class.name]
    config |= tying_config(architecture)
    if architecture.torch_class.multimodal:
        config["text_config"] = {
            key: value for key, value in config["text_config"].items() if key not in dropped
        }
    return config
