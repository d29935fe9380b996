"""From a checkpoint, or from a module in memory, to a `TorchModel`."""

import json
import re
import warnings
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from jaxoff.core.cache_folders import work_root
from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.loading import QUANTIZED_ALREADY, Location, assets_of, find_with_adapters
from jaxoff.formats.record import read_record
from jaxoff.formats.registry import DENSE
from jaxoff.formats.source import Source
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.assets import GENERATION_CONFIG, Assets
from jaxoff.models.params import check_names
from jaxoff.quant.qarray import QArray
from jaxoff_torch.engine.adapters import merge_adapter, read_adapter
from jaxoff_torch.engine.checkpoint import Checkpoint, Matrix
from jaxoff_torch.engine.classes import class_for, empty_model
from jaxoff_torch.engine.failures import explaining, quietly
from jaxoff_torch.engine.llama4 import with_experts_apart
from jaxoff_torch.engine.model import TorchModel, put_tensor, tied_names
from jaxoff_torch.engine.stored import declared_dtype, decoded_tensors
from jaxoff_torch.engine.weights import Weights
from jaxoff_torch.packed import PackedLinear
from jaxoff_torch.tensors import as_numpy, as_torch

_FOR_TRAINING = r"\bmasked_spec_embed$"  # which speech models are often published without


def open_model(
    source: Location,
    cfg: Config,
    revision: str | None = None,
    adapter: Location | None = None,
    shapes_will_do: bool = False,
) -> TorchModel:
    """With `shapes_will_do`, no weights are downloaded and no adapter is merged."""
    found, adapter_sources = find_with_adapters(source, revision, adapter)
    if found.file is not None:
        raise JaxoffError(f"{source} is a single file, which only a built-in family is read from.")
    config = found.config()
    quantization = config.pop("quantization_config", None)
    origin, report = read_record(found.folder)
    model_class = class_for(config, found.location, cfg.ignore_code, is_export=report is not None)
    module = empty_model(model_class, config, found.location)
    adapters = list(map(read_adapter, adapter_sources))
    assets = _with_tokenizer(assets_of(found, adapter_sources, origin), cfg.tokenizer)

    stored = None
    # An index may list tied tensors that no file has.
    repeated = [name for names in tied_names(module) if len(names) > 1 for name in names]
    if shapes_will_do:
        with suppress(JaxoffError):  # they are on the Hub, or opening them says what is wrong
            stored = found.tensors(repeated, at_once=True)
    else:
        stored = found.tensors(repeated)
    packed: dict[str, QArray] = {}
    if stored is None:
        tensors = _usual_tensors(module, declared_dtype(config))
    else:
        tensors, packed = decoded_tensors(stored, quantization, declared_dtype(config))
    if cfg.format != DENSE.name:
        tensors = with_experts_apart(module, tensors)
    checkpoint = Checkpoint(module, tensors, found.location)
    _check_is_whole(module, checkpoint, found.location)
    has_weights = stored is not None and not (shapes_will_do and adapters)
    model = TorchModel(
        module, checkpoint, Weights(checkpoint), config, assets, has_weights, packed, report
    )
    if has_weights:
        for each in adapters:
            merge_adapter(model, each, work_root(cfg.offload.dir))
        _fill(model)
        _derive_the_rest(model)
    return model


def model_of(module: Any, cfg: Config) -> TorchModel:
    """The module is not changed, and its weights are not copied until they are needed."""
    if hasattr(module, "peft_config"):
        raise JaxoffError("The module has PEFT's adapters on it. Call merge_and_unload() first.")
    config: dict[str, Any] = {}
    assets = Assets()
    state = _without_repeats(module)
    if isinstance(module, transformers.PreTrainedModel):
        config = json.loads(module.config.to_json_string())
        config["architectures"] = [type(module).__name__]
        assets = _assets_in_memory(module)
        state = revert_weight_conversion(module, state)
    is_packed = any(isinstance(each, PackedLinear) for each in module.modules())
    if config.get("quantization_config") or is_packed:
        raise JaxoffError(QUANTIZED_ALREADY)
    tensors = {name: _lazy(tensor, name) for name, tensor in state.items()}
    shapes_only = {
        id(each): torch.nn.Parameter(each.to("meta"), requires_grad=False)
        for each in module.parameters()
    }
    with explaining(f"The {type(module).__name__} cannot be copied"):
        own = deepcopy(module, shapes_only).eval().float()
    if isinstance(own, transformers.PreTrainedModel):
        own.set_experts_implementation("eager")
    if cfg.format != DENSE.name:
        tensors = with_experts_apart(own, tensors)
    checkpoint = Checkpoint(own, tensors, f"The {type(module).__name__}")
    assets = _with_tokenizer(assets, cfg.tokenizer)
    model = TorchModel(own, checkpoint, Weights(checkpoint), config, assets)
    _fill(model)
    _move_buffers(model)
    return model


def _assets_in_memory(module: Any) -> Assets:
    assets = Assets()
    if getattr(module, "generation_config", None) is not None:
        text = module.generation_config.to_json_string()
        assets = assets.with_files({GENERATION_CONFIG: text.encode()})
    if module.name_or_path and Path(module.name_or_path).is_dir():
        # So that no export overwrites it.
        assets = replace(assets, folders=(Path(module.name_or_path).resolve(),))
    return assets


def _with_tokenizer(assets: Assets, tokenizer: Any) -> Assets:
    if tokenizer is None:
        return assets
    if isinstance(tokenizer, str | Path):
        tokenizer = Source.find(tokenizer).assets().required_tokenizer()
    return assets.with_tokenizer(tokenizer)


def _without_repeats(module: Any) -> dict[str, torch.Tensor]:
    """Its state, with each tied parameter under the one name that transformers stores."""
    copies = getattr(module, "all_tied_weights_keys", {})
    repeats = set()
    for names in tied_names(module):
        repeats |= set(names) - {min(names, key=lambda name: name in copies)}
    state = module.state_dict()
    return {name: x for name, x in state.items() if name not in repeats and torch.is_tensor(x)}


def _lazy(tensor: torch.Tensor, name: str) -> LazyTensor:
    if tensor.is_meta:
        raise JaxoffError(f"{name} is on the meta device. Give the checkpoint's folder instead.")
    dtype = as_numpy(tensor.new_empty(0), name).dtype
    return LazyTensor(tuple(tensor.shape), dtype, lambda: as_numpy(tensor, name))


def _usual_tensors(module: Any, dtype: str) -> dict[str, LazyTensor]:
    """The shapes that transformers would save, under its names."""

    def absent() -> None:
        raise AssertionError("Only the shapes of this model were read.")

    state = revert_weight_conversion(module, _without_repeats(module))
    return {name: LazyTensor(tuple(x.shape), np.dtype(dtype), absent) for name, x in state.items()}


def _check_is_whole(module: Any, checkpoint: Checkpoint, holder: str) -> None:
    """transformers would fill what is missing with random numbers, and only log that."""
    may_lack = [*(module._keys_to_ignore_on_load_missing or ()), _FOR_TRAINING]
    missing = [
        names[0]
        for names in tied_names(module)
        if checkpoint.conversions.keys().isdisjoint(names)
        and not any(re.search(pattern, names[0]) for pattern in may_lack)
    ]
    check_names((), missing, holder)
    passed_over = module._keys_to_ignore_on_load_unexpected or ()
    for name in checkpoint.unused:
        is_expected = any(re.search(pattern, name) for pattern in passed_over)
        if name.endswith(".weight") and not is_expected:
            message = f"{holder} has {name}, for which a {type(module).__name__} has no place."
            warnings.warn(f"{message} Is its config right?", JaxoffWarning, stacklevel=1)
            return


def _fill(model: TorchModel) -> None:
    """Give the module all that the checkpoint has."""
    module = model.module
    stored = model.checkpoint.conversions

    def read(name: str) -> torch.Tensor:
        tensor = as_torch(model.checkpoint.read(Matrix(name))).to(model.weights.device)
        return tensor.float() if tensor.is_floating_point() else tensor

    made: dict[str, torch.Tensor] = {}
    for names in tied_names(module):
        for name in names:
            source = next((each for each in (name, *names) if each in stored), None)
            if source is None:
                continue
            if source not in made:
                like = module.get_parameter(source)
                is_matrix = like.ndim > 1 and like.is_floating_point()
                made[source] = model.weights.streamed(source) if is_matrix else read(source)
                made[source]._is_hf_initialized = True
            put_tensor(module, name, made[source])
    for name in dict(module.named_buffers(remove_duplicate=False)).keys() & stored.keys():
        put_tensor(module, name, buffer := read(name))
        buffer._is_hf_initialized = True


def _derive_the_rest(model: TorchModel) -> None:
    """Such as RoPE's frequencies, which are not stored. transformers' own start makes them."""
    module = model.module
    for name, tensor in _all_tensors(module):
        if tensor.is_meta:
            put_tensor(module, name, torch.zeros_like(tensor, device="cpu"))
    failure = f"transformers cannot start the {model.class_name}"
    with explaining(failure), quietly(), torch.random.fork_rng(devices=[]):
        module.initialize_weights()
        if settings := model.assets.generation_config:
            module.generation_config = transformers.GenerationConfig.from_dict(settings)
    _move_buffers(model)


def _move_buffers(model: TorchModel) -> None:
    for name, tensor in _all_tensors(model.module):
        put_tensor(model.module, name, tensor.to(model.weights.device))


def _all_tensors(module: Any) -> list[tuple[str, torch.Tensor]]:
    options = {"remove_duplicate": False}
    return [*module.named_parameters(**options), *module.named_buffers(**options)]
