"""Taking a model that PEFT has wrapped apart into its base and its adapters,
without changing it.
"""

import re
from typing import Any

import torch

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.adapter_config import check_adapter_config
from jaxoff.formats.peft import Adapter, without_wrappers
from jaxoff_torch.tensors import as_numpy

_ADAPTERS_OWN = re.compile(r"\.(lora_|modules_to_save\.|trainable_tokens_)")


def split_adapters(module: Any, model: Any) -> tuple[dict[str, torch.Tensor], list[Adapter]]:
    """The base's state dict, and the adapters that a forward pass would add.

    `model` is the one in `module`.
    """
    configs = {
        name: config.to_dict() for name, config in getattr(module, "peft_config", {}).items()
    }
    for name, config in configs.items():
        check_adapter_config(f"The adapter {name!r}", config)
    if not any(map(_is_wrapped, model.modules())):
        return model.state_dict(), []
    import peft

    named = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
    layers = named.values()
    active = list(
        dict.fromkeys(
            name for each in layers if not each.disable_adapters for name in each.active_adapters
        )
    )
    merged = {name for layer in layers for name in layer.merged_adapters}
    if merged and merged != set(active):
        raise JaxoffError(
            "The module has other adapters merged than active. Call its unmerge_adapter() first."
        )
    if len(active) > 1 and any(configs[name].get("use_dora") for name in active):
        raise JaxoffError(
            "The module has several active adapters, with DoRA among them. Set one as active."
        )

    def adapter(name: str) -> Adapter:
        state = peft.get_peft_model_state_dict(
            module, adapter_name=name, save_embedding_layers=False
        )
        # Merged layers hold their update already, but a saved module still stands beside its
        # original.
        kept = {key: tensor for key, tensor in state.items() if not (merged and ".lora_" in key)}
        scalings = {
            path: layer.scaling[name] for path, layer in named.items() if name in layer.scaling
        }
        # Here the layers themselves say which are wrapped.
        config = configs[name] | {"target_modules": None}
        return Adapter(
            f"The adapter {name!r}",
            config,
            {key: as_numpy(x, key) for key, x in kept.items()},
            scalings,
        )

    base = {
        without_wrappers(name): x
        for name, x in model.state_dict().items()
        if not _ADAPTERS_OWN.search(name)
    }
    return base, [each for each in map(adapter, active) if each.tensors]


def _is_wrapped(layer: Any) -> bool:
    return type(layer).__module__.startswith("peft.")
