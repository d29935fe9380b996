"""Which samples a job reads: text, images and audio, or tensors for a module of the user's own."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from jaxoff.core.config import Config
from jaxoff.core.effort import DRAWN_LENGTH, Effort
from jaxoff.core.errors import JaxoffError
from jaxoff.data.media import Item, Medium, split_media
from jaxoff.data.samples import Workload
from jaxoff.planning.workloads import calibration_workload, for_device
from jaxoff.runtime.machine import Machine
from jaxoff_torch.engine.batches import Batch, digest_of
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.processing import processed

# Images or clips are drawn until they have so many times the samples or the tokens of text.
_MEDIA_SAMPLES = 4
_MEDIA_TOKENS = 6
_LEAST_MEDIA = 8
_NO_TEXT = Workload(0, 0)


@dataclass(frozen=True)
class Calibration:
    """
    Attributes:
        others: the samples that are no plain text.
        kinds: "images" and "audio", where the samples have them.
    """

    text: Workload = _NO_TEXT
    others: list[Batch] = field(default_factory=list)
    kinds: frozenset[str] = frozenset()

    @property
    def count(self) -> int:
        return self.text.count + len(self.others)

    @property
    def length(self) -> int:
        return max([self.text.length, *(each.tokens for each in self.others)])

    @property
    def tokens(self) -> int:
        return self.text.tokens + sum(each.tokens for each in self.others)

    @property
    def nbytes(self) -> int:
        return self.text.nbytes + sum(x.nbytes for each in self.others for x in each.tensors)

    @property
    def identity(self) -> list[Any]:
        return [self.text.identity, digest_of(self.others)]

    def __str__(self) -> str:
        parts = [str(self.text)] if self.text.count else []
        if self.others:
            what = " with " + " and ".join(sorted(self.kinds)) if self.kinds else ""
            parts.append(f"{len(self.others)} samples{what}")
        return ", and ".join(parts)


def calibration_of(machine: Machine, model: TorchModel, cfg: Config, effort: Effort) -> Calibration:
    if cfg.data is None and cfg.method == "rtn":
        return Calibration()
    if not model.is_of_transformers or _is_inputs(cfg.data):
        return Calibration(others=given_inputs(model, cfg.data, cfg.samples))
    items, text = split_media(cfg.data)
    if not items:
        check_reads_text(model)
        return Calibration(calibration_workload(machine, model, cfg, effort))

    count = for_device(machine, effort.drawn)
    most_tokens = _MEDIA_TOKENS * count * for_device(machine, DRAWN_LENGTH)
    most = _given_or(cfg.samples, _MEDIA_SAMPLES * count)
    others: list[Batch] = []
    for sample in islice(processed(model, items, cfg.seed), most):
        others.append(sample)
        is_enough = sum(each.tokens for each in others) >= most_tokens
        if cfg.samples == "auto" and is_enough and len(others) >= _LEAST_MEDIA:
            break
    workload = _NO_TEXT
    if text is not None:
        check_reads_text(model)
        workload = calibration_workload(machine, model, replace(cfg, data=text), effort)
    elif model.text_side.writes_text and cfg.own_share != 0 and cfg.method != "rtn":
        # Answers about pictures are too narrow a text for the language model.
        own = replace(cfg, data=None, samples=max(_given_or(cfg.samples, count) // 2, 1))
        workload = calibration_workload(machine, model, own, effort)
    return Calibration(workload, others, _kinds_of(items))


def check_reads_text(model: TorchModel) -> None:
    if not model.reads_tokens:
        raise JaxoffError(
            f"A {model.class_name} reads {model.module.main_input_name}, and no text. Give a "
            "folder of images or of audio as the data (--data FOLDER)."
        )


def given_inputs(model: TorchModel, data: Any, samples: int | str) -> list[Batch]:
    """A tensor, a tuple or a dict has the samples along its first axis. Others yield batches."""
    if data is None or isinstance(data, str) or not isinstance(data, Iterable):
        raise JaxoffError(
            f"data is {data!r}, and a {model.class_name} needs its inputs: a tensor, a tuple or a "
            'dict of tensors, or a list of such batches. method="rtn" needs none.'
        )
    most = None if isinstance(samples, str) else samples
    if not isinstance(data, torch.Tensor | np.ndarray | tuple | Mapping):
        batches = [_as_batch(_as_tensors(each), joins=False) for each in islice(data, most)]
    else:
        whole = _as_tensors(data)
        lengths = {len(x) if torch.is_tensor(x) and x.ndim else None for x in tree_leaves(whole)}
        if len(lengths) != 1 or not (count := lengths.pop()):
            raise JaxoffError("The data's tensors must all have the same number of samples.")
        rows = (slice(row, row + 1) for row in range(count)[:most])
        batches = [
            _as_batch(tree_map(lambda x, row=row: x[row], whole), joins=True) for row in rows
        ]
    if not batches:
        raise JaxoffError("The data is empty.")
    return batches


def _is_inputs(data: Any) -> bool:
    """Whether a model of transformers is given tensors that a processor has made."""
    first = data[0] if isinstance(data, list) and data else data
    return isinstance(first, Mapping) and any(
        torch.is_tensor(each) and each.is_floating_point() for each in first.values()
    )


def _as_tensors(inputs: Any) -> Any:
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    return tree_map_only(np.ndarray, torch.tensor, inputs)


def _as_batch(inputs: Any, joins: bool) -> Batch:
    if isinstance(inputs, dict):
        return Batch(inputs, joins=joins)
    return Batch(args=tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), joins=joins)


def _given_or(samples: int | str, usual: int) -> int:
    return usual if isinstance(samples, str) else samples


def _kinds_of(items: list[Item]) -> frozenset[str]:
    media = (
        each for item in items for each in ([item] if isinstance(item, Medium) else item.media)
    )
    return frozenset("images" if each.kind == "image" else "audio" for each in media)
