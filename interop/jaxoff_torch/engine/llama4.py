"""Llama 4 stores its experts as stacks, but transformers gives a quantized one a module for each.

So a job that packs them sees them apart from the start, both in the model and in its checkpoint.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.quantizers.base import SequentialLlama4TextExperts

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.tensor_files import LazyTensor

_LAYERS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def with_experts_apart(module: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Changes the module, and returns its tensors. Those of any other model stay as they are."""
    stacked = [
        name for name, x in module.named_modules() if type(x).__name__ == "Llama4TextExperts"
    ]
    for name in stacked:
        with torch.device("meta"):
            apart = SequentialLlama4TextExperts(module.config.get_text_config())
        module.set_submodule(name, apart.eval().requires_grad_(False))
    split = {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", name)
        if not (stacked and match):
            split[name] = tensor
            continue
        count, inputs, outputs = tensor.shape
        layers = _LAYERS[match[2]]
        for expert in range(count):
            for at, layer in enumerate(layers):
                make = partial(_part, tensor, expert, at, len(layers))
                lazy = LazyTensor((outputs // len(layers), inputs), tensor.dtype, make)
                split[f"{match[1]}.{expert}.{layer}.weight"] = lazy
    return split


def _part(stack: LazyTensor, expert: int, at: int, parts: int) -> np.ndarray:
    return np.split(read_mapped(np.asarray(stack.make())[expert]), parts, axis=1)[at].T
