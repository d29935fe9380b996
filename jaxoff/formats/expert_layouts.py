"""The two layouts of routed experts on disk: tensors for each expert, and two stacks for them all.

The stacks are `experts.gate_up_proj`, in which each expert's gate comes before its up layer, and
`experts.down_proj`. Their biases and scales have a suffix, such as `_bias`.
"""

import re
from collections.abc import Mapping

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.chain import StageChain


def split_experts(chain: StageChain, tensors: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """With views of each expert's part in place of the stacks."""
    if (spec := chain.experts) is None:
        return dict(tensors)
    pattern = re.compile(rf"(.*\.{re.escape(spec.module)})\.(gate_up|down)_proj(_\w+)?")
    split = {}
    for name, tensor in tensors.items():
        if not (match := pattern.fullmatch(name)):
            split[name] = tensor
            continue
        module = match[1]
        layers = spec.readers if match[2] == "gate_up" else (spec.writer,)
        suffix = match[3] or ""
        if tensor.shape[:1] != (spec.count,):
            raise JaxoffError(
                f"{name} has shape {tensor.shape}, but the config asks for {spec.count} experts."
            )
        part = "bias" if suffix == "_bias" else f"weight{suffix}"
        for number, own in enumerate(tensor):
            own = own.T if spec.stacks_kernels and part == "weight" else own
            # One scale may serve both layers.
            halves = [own] * len(layers) if own.size == 1 else np.array_split(own, len(layers))
            split |= {
                f"{module}.{number}.{layer}.{part}": half
                for layer, half in zip(layers, halves, strict=True)
            }
    return split


def join_experts(chain: StageChain, modules: Modules) -> Modules:
    """With stacks in place of the experts that are stored as ordinary weights."""
    if (spec := chain.experts) is None:
        return modules
    stacks: dict[str, list[LazyTensor]] = {}
    pattern = re.compile(rf"(.*\.{re.escape(spec.module)})\.\d+\.(\w+)\.(weight|bias)")
    others = Modules()
    order = {layer: at for at, layer in enumerate(chain.expert_layers)}
    for module in sorted(
        modules, key=lambda module: order.get(next(iter(module)).rpartition(".")[0], -1)
    ):
        if not all(matches := list(map(pattern.fullmatch, module))):
            others.append(module)
            continue
        for match in filter(None, matches):
            layer = "down" if match[2] == spec.writer else "gate_up"
            suffix = "_bias" if match[3] == "bias" else ""
            name = f"{match[1]}.{layer}_proj{suffix}"
            tensor = module[match[0]]
            stacks.setdefault(name, []).append(
                tensor.transposed() if spec.stacks_kernels else tensor
            )
    return others + [
        {name: LazyTensor.stacked(parts, spec.count)} for name, parts in stacks.items()
    ]
