"""Whole models between transformers and `Params`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from jaxoff.core.cache_folders import work_root
from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import class_in
from jaxoff.formats.carried import carried_modules
from jaxoff.formats.exporting import stored_config, stored_modules
from jaxoff.formats.loading import params_from_tensors
from jaxoff.formats.merging import merge_adapter
from jaxoff.formats.own_code import check_own_code
from jaxoff.formats.registry import DENSE
from jaxoff.models.assets import GENERATION_CONFIG, Assets
from jaxoff.models.names import torch_name
from jaxoff.models.params import Params, checked_leaves
from jaxoff.quant.qarray import is_quantized
from jaxoff_torch.adapters import split_adapters
from jaxoff_torch.loading import CONFIG_ERRORS, device_for
from jaxoff_torch.packed import PackedLinear
from jaxoff_torch.tensors import as_numpy, as_torch


def from_torch(module: Any, tokenizer: Any = None, *, ignore_code: bool = False) -> Params:
    """`Params` from a transformers model. Dtypes and tying are kept, and PEFT's active LoRA
    adapters are merged.

    Weights on the CPU are shared, not copied, so a later in-place change to the module shows in
    them. Weights on an accelerator are copied to the host, where they wait for their turn.

    Args:
        ignore_code: take a model that was loaded with `trust_remote_code` for transformers' own
            class of its `model_type`. Without it, such a model is refused.
    """
    model = module.get_base_model() if hasattr(module, "get_base_model") else module
    if not isinstance(model, transformers.PreTrainedModel):
        raise JaxoffError(f"module is a {type(module).__name__}; expected a transformers model.")
    if getattr(model.config, "quantization_config", None) or any(
        isinstance(x, PackedLinear) for x in model.modules()
    ):
        raise JaxoffError(
            "The module is quantized already. Open its checkpoint with jaxoff.load instead, or "
            "for an adapter on it, the full-precision model with jaxoff.load(base, "
            "adapter=folder)."
        )
    assets = Assets() if tokenizer is None else Assets().with_tokenizer(tokenizer)
    if getattr(model, "generation_config", None) is not None:
        assets = assets.with_files(
            {GENERATION_CONFIG: model.generation_config.to_json_string().encode()}
        )
    if model.name_or_path and Path(model.name_or_path).is_dir():
        # So that no export overwrites it.
        assets = replace(assets, folders=(Path(model.name_or_path).resolve(),))
    config = json.loads(model.config.to_json_string(use_diff=False))
    if type(model).__module__.startswith("transformers_modules."):
        check_own_code(config, f"The {type(model).__name__}", ignore_code)
    names = [type(model).__name__]
    # The config names the class that it was saved by.
    if class_in(config) is not class_in({"architectures": names}):
        config["architectures"] = names
    state, adapters = split_adapters(module, model)
    tensors = {name: as_numpy(tensor, name) for name, tensor in state.items()}
    params = params_from_tensors(config, tensors, assets, f"The {type(model).__name__}")
    for adapter in adapters:
        params = merge_adapter(params, adapter, work_root())
    return params


def to_torch(params: Params, *, dtype: torch.dtype | None = None, device: Any = "cpu") -> Any:
    """A transformers model in eval mode, with weights of its own. Quantized layers become dense,
    and their inputs are no longer quantized.

    Args:
        dtype: by default each weight keeps its own, and quantized layers take the embedding's.
            `torch.float32` holds them exactly.
        device: as for `load`.
    """
    leaves = checked_leaves(params)
    architecture = params.architecture
    model_class = getattr(transformers, architecture.torch_class.name)
    try:
        config = model_class.config_class.from_dict(stored_config(architecture, leaves))
    except CONFIG_ERRORS as error:  # in an entry that jaxoff does not use
        raise JaxoffError(f"transformers refuses the model's config: {error}") from error
    model_dtype = dtype or config.dtype
    quantized = {torch_name(name) for name, leaf in leaves.items() if is_quantized(leaf)}
    state = {
        name: as_torch(lazy.make())
        for module in carried_modules(params)
        for name, lazy in module.items()
    }
    for module in stored_modules(architecture, leaves, DENSE):
        for name, lazy in module.items():
            tensor = as_torch(lazy.make())
            is_cast = dtype or name in quantized or (quantized and lazy.parts)
            state[architecture.names.in_checkpoint(name)] = (
                tensor.to(model_dtype) if is_cast else tensor
            )

    model = model_class.from_pretrained(
        None, config=config, state_dict=dict(state), dtype=model_dtype
    )
    # from_pretrained casts by rules of its own, which would round the weights of a mixed-precision
    # model.
    for name, weight in model.named_parameters():
        weight.data = state.get(name, weight.data)
    if GENERATION_CONFIG in params.assets.files:
        generation = json.loads(params.assets.files[GENERATION_CONFIG])
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model.to(device_for(device)).eval()
