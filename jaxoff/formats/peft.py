"""A LoRA adapter as the `peft` library reads it."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jaxoff.formats.destination import stage_files
from jaxoff.formats.json_files import write_json
from jaxoff.formats.replacing import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jaxoff.formats.tensor_files import LazyTensor, write_tensors
from jaxoff.models.architecture import Architecture


def write_adapter(
    folder: Path,
    base: Path,
    architecture: Architecture,
    adapters: Mapping[str, tuple[np.ndarray, np.ndarray]],
    rank: int,
    alpha: float,
) -> None:
    tensors = {
        f"base_model.model.{layer}.lora_{letter}.weight": LazyTensor.of(matrix, transposed=True)
        for layer, pair in adapters.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    config = {
        "peft_type": "LORA",
        "task_type": architecture.task.peft_type,
        "base_model_name_or_path": str(base.resolve()),  # never the original, on which the adapter is wrong
        "r": rank,
        "lora_alpha": alpha,
        "use_rslora": True,
        "lora_dropout": 0.0,
        "target_modules": list(adapters),
        "fan_in_fan_out": not architecture.stores_transposed,
    }
    with stage_files(folder) as staging:
        write_tensors(staging / ADAPTER_WEIGHTS, tensors)
        write_json(staging / ADAPTER_CONFIG, config)
