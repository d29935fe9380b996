"""A model's blocks and layers, found from its modules alone, and why the rest stays dense."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.model import TorchModel, tied_names

_LEAST_WIDTH = 16
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\D*(\d+)(?=\.)")
_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)


@dataclass(frozen=True)
class Layer:
    """
    Attributes:
        name: its module's. An expert's part of a stack has the expert's number in it.
        inputs_last: its matrix is [out, in], as a `Linear` has it.
    """

    name: str
    matrix: Matrix
    block: str
    inputs: int
    outputs: int
    inputs_last: bool

    @property
    def size(self) -> int:
        return self.inputs * self.outputs

    @property
    def expert(self) -> int | None:
        """The number of the routed expert that it is part of."""
        if self.matrix.expert is not None:
            return self.matrix.expert
        match = _EXPERT_NUMBER.search(self.name)
        return int(match[1]) if match else None

    @property
    def role(self) -> str:
        """What it has in common with the same layer of its block's other experts."""
        if self.matrix.expert is not None:
            return self.matrix.parameter
        return _EXPERT_NUMBER.sub("*", self.name)


def find_layers(model: TorchModel) -> tuple[list[Layer], dict[str, str]]:
    """The layers, and by parameter why each other matrix stays dense."""
    module = model.module
    blocks = set(_blocks_in(module, "")) or set(dict(module.named_children()))
    head = module.get_output_embeddings() if model.is_of_transformers else None
    layers = []
    dense = {}
    for names in tied_names(module):
        owners = [module.get_submodule(name.rpartition(".")[0]) for name in names]
        for name in filter(model.checkpoint.conversions.__contains__, names):
            shape = model.checkpoint.shapes[name]
            if len(shape) < 2:
                continue
            block = _block_of(name, blocks)
            inputs_last = _has_inputs_last(module, name, model.checkpoint.shapes)
            if any(isinstance(each, torch.nn.Embedding) for each in owners):
                dense[name] = "a table"
            elif block is None or head in owners:
                dense[name] = "outside the blocks"
            elif _is_router(module, name):
                dense[name] = "a router"
            elif inputs_last is None:
                dense[name] = "no linear layer's"
            elif min(shape[-2:]) < _LEAST_WIDTH:
                dense[name] = "too narrow"
            else:
                layers += _layers_of(name, shape, block, inputs_last)
    return layers, dense


def _blocks_in(module: Any, prefix: str) -> Iterator[str]:
    """The entries of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, _LISTS) and not isinstance(child, torch.nn.ModuleList):
            yield prefix + name
        else:
            yield from _blocks_in(child, f"{prefix}{name}.")


def _block_of(name: str, blocks: set[str]) -> str | None:
    parts = name.split(".")
    paths = (".".join(parts[:count]) for count in range(1, len(parts)))
    return next(filter(blocks.__contains__, paths), None)


def _is_router(module: Any, name: str) -> bool:
    """A gate that stands beside experts. One bit of error in it may choose another expert."""
    parts = name.split(".")
    for at, part in enumerate(parts[:-1]):
        if part in ("gate", "router", "routers"):
            siblings = dict(module.get_submodule(".".join(parts[:at])).named_children())
            if part != "gate" or any("expert" in each for each in siblings):
                return True
    return False


def _has_inputs_last(module: Any, name: str, shapes: dict[str, tuple[int, ...]]) -> bool | None:
    """None for a parameter that is neither a linear layer's matrix nor a stack of experts."""
    path, _, last = name.rpartition(".")
    owner = module.get_submodule(path)
    kind = type(owner).__name__
    if len(shapes[name]) == 2:
        if isinstance(owner, torch.nn.MultiheadAttention):
            return True
        if last != "weight":
            return None
        if isinstance(owner, Conv1D):
            return False
        return True if isinstance(owner, torch.nn.Linear) or "Linear" in kind else None
    if len(shapes[name]) != 3 or "Expert" not in kind:
        return None
    if hasattr(owner, "is_transposed"):
        return not owner.is_transposed
    # The first stack reads the stream, and the last one writes it.
    stacks = [each.shape for each in owner.parameters(recurse=False) if each.ndim == 3]
    first, final = stacks[0], stacks[-1]
    return not (first[1] == final[2] and first[2] != final[1])


def _layers_of(name: str, shape: tuple[int, ...], block: str, inputs_last: bool) -> list[Layer]:
    outputs, inputs = shape[-2:] if inputs_last else reversed(shape[-2:])
    if len(shape) == 2:
        named = {name.removesuffix(".weight"): Matrix(name)}
    else:
        path, _, last = name.rpartition(".")
        named = {f"{path}.{expert}.{last}": Matrix(name, expert) for expert in range(shape[0])}
    return [Layer(own, each, block, inputs, outputs, inputs_last) for own, each in named.items()]


def describe_dense(model: TorchModel, dense: dict[str, str]) -> dict[str, str]:
    """By reason: the weights that stay dense for it, where they are a hundredth of the model."""
    shapes = model.checkpoint.shapes
    total = sum(math.prod(shapes[name]) for name in model.checkpoint.conversions)
    by_reason: dict[str, dict[str, int]] = {}
    for name, reason in dense.items():
        sizes = by_reason.setdefault(reason, {})
        kind = re.sub(r"\b\d+\b", "*", name.removesuffix(".weight"))
        sizes[kind] = sizes.get(kind, 0) + math.prod(shapes[name])
    described = {}
    for reason, sizes in by_reason.items():
        if (share := sum(sizes.values()) / total) >= 0.01:
            names = sorted(sizes, key=sizes.__getitem__, reverse=True)
            more = f" and {len(names) - 2} more" if len(names) > 2 else ""
            described[reason] = f"{', '.join(names[:2])}{more}, {share:.0%} of the weights"
    return described
