"""A model's inputs, and the one tensor that stands for its output.

No batch has padding: only samples of one shape are joined. So every row that a layer reads is real,
however the model lays its tokens out.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from jaxoff.core.errors import JaxoffError
from jaxoff.data.samples import Samples
from jaxoff.models.tasks import next_tokens
from jaxoff_torch.engine.failures import explaining
from jaxoff_torch.engine.model import TorchModel

# About how many of an input's numbers become one position, as the pixels of a patch do.
_NUMBERS_PER_POSITION = {"pixel_values": 768, "input_features": 160, "input_values": 320}


@dataclass(frozen=True)
class Batch:
    """
    Attributes:
        labels: [rows, length], the token that each position should predict, or IGNORED.
        awaits_answer: the model is yet to write what follows these inputs.
        joins: others of its shape may be joined to it along the first axis.
    """

    kwargs: Mapping[str, Any] = field(default_factory=dict)
    args: tuple[Any, ...] = ()
    labels: torch.Tensor | None = None
    awaits_answer: bool = False
    joins: bool = True

    @property
    def tensors(self) -> list[torch.Tensor]:
        return list(filter(torch.is_tensor, tree_leaves((self.args, dict(self.kwargs)))))

    @property
    def kind(self) -> tuple[str, ...]:
        """Batches of one kind take the same way through a model."""
        return tuple(sorted(self.kwargs))

    @property
    def is_text(self) -> bool:
        return not self.args and self.kwargs.keys() <= {"input_ids", "decoder_input_ids"}

    @property
    def tokens(self) -> int:
        """An estimate of the rows that a layer reads of it."""
        counts = [1]
        for name, value in (*(("", each) for each in self.args), *self.kwargs.items()):
            if name in _NUMBERS_PER_POSITION and torch.is_tensor(value):
                counts.append(value.numel() // _NUMBERS_PER_POSITION[name])
            elif torch.is_tensor(value) and (name.endswith("input_ids") or not name):
                counts.append(value.numel() // value.shape[-1] ** value.is_floating_point())
        return max(counts)

    def inputs_on(self, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies, since a model may write to its inputs."""

        def moved(tensor: torch.Tensor) -> torch.Tensor:
            dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
            return tensor.to(device, dtype, copy=True)

        return tree_map_only(torch.Tensor, moved, (self.args, dict(self.kwargs)))


def run(model: TorchModel, batch: Batch) -> torch.Tensor:
    """Its logits, or else the first floats that it returns."""
    args, kwargs = batch.inputs_on(model.weights.device)
    if model.is_of_transformers:
        settings = {"use_cache": False, "return_dict": True}
        kwargs |= {name: value for name, value in settings.items() if name in model.arguments}
        if model.generates and "kwargs" in model.arguments:
            kwargs["use_cache"] = False
    output = model.module(*args, **kwargs)
    candidates: list[Any] = [getattr(output, "logits", None), *tree_leaves(output)]
    for each in candidates:
        if torch.is_tensor(each) and each.is_floating_point() and each.ndim:
            return each
    raise JaxoffError(f"The {model.class_name} returns no tensor of floats.")


def running(model: TorchModel) -> Any:
    """The context for any call of the model."""
    return explaining(f"The {model.class_name} fails on its samples")


def text_samples(samples: Samples) -> list[Batch]:
    """One for each, without its padding."""
    columns = samples.columns
    labels = next_tokens(columns)
    batches = []
    for row in range(len(samples)):
        kwargs = {}
        for prefix in ("", "decoder_") if "decoder_input_ids" in columns else ("",):
            is_real = columns[f"{prefix}attention_mask"][row]
            kwargs[f"{prefix}input_ids"] = _as_row(columns[f"{prefix}input_ids"][row, is_real])
        if all(ids.numel() for ids in kwargs.values()):
            batches.append(Batch(kwargs, labels=_as_row(labels[row, is_real])))
    return batches


def _as_row(ids: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(ids.astype(np.int64))[None]


def joined(samples: Iterable[Batch], most_tokens: int) -> list[Batch]:
    """In batches of up to so many tokens, or of one sample."""
    groups: list[list[Batch]] = []
    filling: dict[Any, list[Batch]] = {}
    for sample in samples:
        shapes = [each.shape for each in sample.tensors]
        key = sample.kind, tuple(shapes), sample.labels is None, sample.awaits_answer
        group = filling.get(key) if sample.joins else None
        if group is None or (len(group) + 1) * sample.tokens > most_tokens:
            group = filling[key] = []
            groups.append(group)
        group.append(sample)
    return list(map(_join, groups))


def _join(samples: list[Batch]) -> Batch:
    def join(*parts: Any) -> Any:
        return torch.cat(parts) if torch.is_tensor(parts[0]) else parts[0]

    if len(samples) == 1:
        return samples[0]
    kwargs, args, labels = tree_map(join, *((dict(x.kwargs), x.args, x.labels) for x in samples))
    return Batch(kwargs, args, labels, samples[0].awaits_answer)


def digest_of(samples: Iterable[Batch]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(repr(sample.kind).encode())
        for leaf in tree_leaves((sample.args, dict(sample.kwargs))):
            if torch.is_tensor(leaf):
                digest.update(f"{leaf.dtype}{leaf.shape}".encode())
                digest.update(leaf.detach().cpu().flatten().view(torch.uint8).clone().numpy())
            else:
                digest.update(repr(leaf).encode())
    return digest.hexdigest()
