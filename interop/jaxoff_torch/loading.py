"""An export as a transformers model whose layers stay packed. Nothing here imports JAX."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from safetensors.torch import load_file

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import class_in
from jaxoff.formats.json_files import entries_of, read_json
from jaxoff.formats.quantization_config import group_of, integer_settings, was_run_by_torch
from jaxoff_torch.names import names_in_memory
from jaxoff_torch.packed import PackedExperts, PackedLinear, pack, packed_length, unpack

Tensors = dict[str, torch.Tensor]
CONFIG_ERRORS = (KeyError, TypeError, ValueError, AttributeError, StrictDataclassError)


def load(
    folder: str | os.PathLike[str], *, dtype: torch.dtype | None = None, device: Any = "cpu"
) -> Any:
    """A compressed-tensors, gptq or dense export, in eval mode. It saves memory, and is slower than
    a dense model.

    PEFT can put LoRA adapters on it and train them, but not merge them into packed layers.

    Args:
        dtype: of the activations and the unquantized weights. By default the config's.
        device: a torch device, or "auto" for the accelerator if there is one.
    """
    folder = Path(folder).expanduser()
    if (folder / "adapter_config.json").exists():
        raise JaxoffError(
            f"{folder} holds an adapter. Merge it first, with `jaxoff export` or `jaxoff quantize`."
        )
    settings = read_json(folder / "config.json")
    if "quantization" in settings:
        raise JaxoffError(f"{folder} is a folder for MLX. Open it with jaxoff.load or mlx_lm.load.")
    quantization = settings.pop("quantization_config", None) or {}
    try:
        config = transformers.AutoConfig.for_model(**settings)
        # An adapter that PEFT saves names its base by this.
        config.name_or_path = str(folder.resolve())
        dtype = dtype or config.dtype or torch.float32
        auto = _auto_class(config)
        if was_run_by_torch(entries_of(folder / "jaxoff.json")):
            raise JaxoffError(
                f"{folder} was fitted through the model's own code, which may need dense weights. "
                "Open it with transformers' from_pretrained."
            )
        if quantization:
            with torch.device("meta"):
                model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
            _pack_layers(model, quantization, tensors := _read_tensors(folder))
            _fill(model, tensors, dtype)
        else:
            options = {
                "use_safetensors": True,
                "trust_remote_code": False,
                "output_loading_info": True,
            }
            model, faults = auto.from_pretrained(folder, config=config, dtype=dtype, **options)
            if any(faults.values()):
                raise ValueError(faults)
    except (*CONFIG_ERRORS, RuntimeError, OSError, SafetensorError) as error:
        raise JaxoffError(
            f"{folder} is damaged, or its tensors do not match its config: {error!r}"
        ) from error
    if (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_dict(
            read_json(folder / "generation_config.json")
        )
    if quantization:
        model.save_pretrained = partial(_refuse_to_save, folder)
    return model.to(device_for(device)).eval()


def _auto_class(config: Any) -> Any:
    if found := class_in(config.to_dict()):
        return getattr(transformers, f"AutoModel{found.auto_suffix}")
    if hasattr(config, "text_config"):
        return transformers.AutoModelForImageTextToText
    return (
        transformers.AutoModelForSeq2SeqLM
        if config.is_encoder_decoder
        else transformers.AutoModelForCausalLM
    )


def device_for(device: Any) -> Any:
    return (
        (torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if device == "auto"
        else device
    )


def _refuse_to_save(folder: Path, *_: Any, **__: Any) -> None:
    raise JaxoffError(
        f"transformers would reload these packed layers as random ones. Copy {folder} instead."
    )


def _read_tensors(folder: Path) -> Tensors:
    single = folder / "model.safetensors"
    index = folder / "model.safetensors.index.json"
    if not single.is_file() and not index.is_file():
        raise JaxoffError(f"{folder} has no {single.name}. Write one with `jaxoff export`.")
    files = (
        [single.name] if single.is_file() else sorted(set(read_json(index)["weight_map"].values()))
    )
    return {
        name: tensor
        for file in files
        for name, tensor in load_file(folder / Path(file).name).items()
    }


def _pack_layers(model: Any, quantization: Mapping[str, Any], tensors: Tensors) -> None:
    """The quantized layers' tensors are taken out of `tensors`."""
    readers = {
        "compressed-tensors": ("weight_scale", _compressed_tensors),
        "gptq": ("qweight", _gptq),
    }
    if quantization.get("quant_method") not in readers:
        raise JaxoffError(
            f"The model is quantized with {quantization.get('quant_method')!r}; expected "
            f"{list(readers)}."
        )
    marker, read = readers[quantization["quant_method"]]
    by_module: dict[str, dict[str, str]] = {}
    for key in tensors:
        by_module.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = key
    in_memory = names_in_memory(
        model, (name for name, parts in by_module.items() if marker in parts)
    )
    _unstack_experts(model, in_memory.values())
    for name, own_name in in_memory.items():
        old = model.get_submodule(own_name)
        # GPT-2's Conv1D keeps [in, out].
        columns, rows = old.weight.shape if isinstance(old, torch.nn.Linear) else (old.nf, old.nx)
        own = {part: tensors.pop(key) for part, key in by_module[name].items() if part != "bias"}
        layer = read(quantization, name, rows, own)
        shapes = {
            tuple(part.shape) for part in (layer.scales, layer.zero_points) if part is not None
        }
        fits = (
            layer.codes.shape == (columns, packed_length(rows, layer.bits))
            and layer.codes.dtype == torch.int32
        )
        if not fits or shapes != {(columns, layer.scales.shape[1])} or rows % layer.scales.shape[1]:
            raise ValueError(f"{name} should be {rows} x {columns} at {layer.bits} bits")
        layer.bias = old.bias
        model.set_submodule(own_name, layer)


def _unstack_experts(model: Any, packed: Iterable[str]) -> None:
    """Where experts are packed, give each one layers of its own, which are yet to be replaced."""
    found = (match for name in packed if (match := re.fullmatch(r"(.*\.experts)\.0\.(\w+)", name)))
    for module, has_short_names in {match[1]: match[2].startswith("w") for match in found}.items():
        stacks = model.get_submodule(module)
        names = ("w1", "w3", "w2") if has_short_names else ("gate_proj", "up_proj", "down_proj")
        count, width, inner = stacks.down_proj.shape
        shapes = dict(zip(names, [(width, inner), (width, inner), (inner, width)], strict=True))
        linear = partial(torch.nn.Linear, bias=False, device="meta")
        experts = [
            torch.nn.ModuleDict({name: linear(*shape) for name, shape in shapes.items()})
            for _ in range(count)
        ]
        model.set_submodule(module, PackedExperts(experts, stacks.act_fn))


def _compressed_tensors(
    config: Mapping[str, Any], name: str, rows: int, parts: Tensors
) -> PackedLinear:
    if (
        config.get("kv_cache_scheme")
        or (group := group_of(config, name))["weights"].get("type") == "float"
    ):
        raise JaxoffError(
            "The export has float weights or a kv_cache_scheme. Open it with transformers."
        )
    bits, _, symmetric, activation_bits = integer_settings(group)
    scales = parts.pop("weight_scale")
    middle = 2 ** (bits - 1)
    if "weight_packed" in parts:
        codes = parts.pop("weight_packed")
        zero = None if symmetric else unpack(parts.pop("weight_zero_point").T, bits, len(scales)).T
    else:
        levels = parts.pop("weight").short() + middle
        if levels.min() < 0 or levels.max() >= 2**bits:
            raise ValueError(f"the weights of {name} need more than {bits} bits")
        codes = pack(levels, bits)
        zero = None if symmetric else parts.pop("weight_zero_point").short() + middle
    if unexpected := parts.keys() - {"weight_shape"}:
        raise ValueError(f"{name} has the unexpected {sorted(unexpected)}")
    return PackedLinear(rows, bits, codes, scales, zero, activation_bits)


def _gptq(config: Mapping[str, Any], name: str, rows: int, parts: Tensors) -> PackedLinear:
    bits = config["bits"]
    scales = parts["scales"]
    if "g_idx" in parts and (parts["g_idx"] != torch.arange(rows) // (rows // len(scales))).any():
        raise JaxoffError(f"{name} has reordered groups (desc_act), which are not supported.")
    offset = {"gptq": 1, "gptq_v2": 0}[
        config.get("checkpoint_format", config.get("format", "gptq"))
    ]
    zero = unpack(parts["qzeros"], bits, scales.shape[1]) + offset
    if zero.max() >= 2**bits:
        raise JaxoffError(f"{name} has a zero point of 0, on which GPTQ v1 readers disagree.")
    return PackedLinear(rows, bits, parts["qweight"].T, scales.T, zero.T)


def _fill(model: Any, tensors: Tensors, dtype: torch.dtype) -> None:
    """Give a model on the meta device its weights.

    Tied ones are stored once, under their first name.
    """
    first_names = {id(weight): name for name, weight in model.named_parameters()}
    buffers = dict(model.named_buffers())
    in_memory = names_in_memory(model, tensors)
    weights = {
        name: tensors[key] if name in buffers else torch.nn.Parameter(tensors[key].to(dtype))
        for key, name in in_memory.items()
    }
    state = {
        name: weights[name if name in weights else first_names[id(weight)]]
        for name, weight in model.named_parameters(remove_duplicate=False)
    }
    outcome = model.load_state_dict(weights | state, strict=False, assign=True)
    # Layers that predict further tokens have no place in transformers.
    passed_over = rf"mtp\.|model\.layers\.{getattr(model.config, 'num_hidden_layers', None)}\."
    if unexpected := [name for name in outcome.unexpected_keys if not re.match(passed_over, name)]:
        raise ValueError(f"unexpected tensors, such as {unexpected[0]}")
    if missing := [name for name in outcome.missing_keys if buffers[name].is_meta]:
        raise ValueError(f"missing tensors, such as {missing[0]}")
    _make_derived_buffers(model)


def _make_derived_buffers(model: Any) -> None:
    """Such as RoPE's frequencies, which are not stored. transformers' own start makes them, and
    spares the rest.
    """
    for name, buffer in list(model.named_buffers()):
        module, _, last = name.rpartition(".")
        if buffer.is_meta:
            setattr(model.get_submodule(module), last, torch.empty_like(buffer, device="cpu"))
        else:
            buffer._is_hf_initialized = True
    for weight in model.parameters():
        weight._is_hf_initialized = True
    for module in model.modules():
        module._is_hf_initialized = all(
            hasattr(each, "_is_hf_initialized") for each in module.buffers(recurse=False)
        )
    model.initialize_weights()
