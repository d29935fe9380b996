"""Merging a LoRA adapter into a `TorchModel`, whose modules have the names that PEFT saw."""

from pathlib import Path

import jax
import numpy as np
from transformers.pytorch_utils import Conv1D

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.adapter_base import TrainedOn
from jaxoff.formats.adapter_config import MERGE_IN_PEFT
from jaxoff.formats.adapter_updates import IS_THIS_THE_BASE, UpdateReader
from jaxoff.formats.merged_tensors import write_and_map
from jaxoff.formats.merging import checked_merge
from jaxoff.formats.peft import Adapter
from jaxoff.formats.source import Source
from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.model import TorchModel, tied_names


def read_adapter(source: Source) -> Adapter:
    if TrainedOn.read(source) is not None:
        raise JaxoffError(
            f"jaxoff trained the adapter {source.location}, and only its own merge checks the "
            "base. Merge it first, with `jaxoff export`."
        )
    return Adapter.read(source)


def merge_adapter(model: TorchModel, adapter: Adapter, scratch: Path) -> None:
    """The merged weights lie on the disk of `scratch`, in float32."""
    checkpoint = model.checkpoint
    reader = _ModuleUpdates(adapter, model)
    merges = {}
    for name, update in reader.read().items():
        if checkpoint.is_as_stored(name):
            start = checkpoint.as_stored(name)
        else:
            start = checkpoint.read(Matrix(name))
        start = start.T if reader.is_kept_as_kernel(name) else start
        result = jax.ShapeDtypeStruct(start.shape, np.float32)
        merges[name] = checked_merge(adapter, name, start, update, result)
    for name, merged in write_and_map(merges, scratch).items():
        checkpoint.changed[name] = merged.T if reader.is_kept_as_kernel(name) else merged


class _ModuleUpdates(UpdateReader):
    def __init__(self, adapter: Adapter, model: TorchModel) -> None:
        super().__init__(adapter)
        self._model = model
        self._tied = {name for names in tied_names(model.module) if names[1:] for name in names}

    def _find(self, name: str) -> str:
        # It may have been trained on the bare model.
        names = (name, f"{self._model.module.base_model_prefix}.{name}")
        if self._tied.intersection(names):
            raise JaxoffError(
                f"{self._adapter.name} changes {name}, which is tied to another weight. "
                f"{MERGE_IN_PEFT}"
            )
        for each in names:
            if each in self._model.checkpoint.conversions:
                return each
        raise JaxoffError(
            f"{self._adapter.name} changes {name}, for which jaxoff finds no place in a "
            f"{self._model.class_name}. {IS_THIS_THE_BASE} If it is: {MERGE_IN_PEFT}"
        )

    def is_kept_as_kernel(self, target: str) -> bool:
        path, _, last = target.rpartition(".")
        return last == "weight" and isinstance(self._model.module.get_submodule(path), Conv1D)
