"""A LoRA adapter as the `peft` library stores it."""

import math
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.formats.adapter_base import BASE_NAME, TrainedOn
from jaxoff.formats.json_files import read_json, write_json
from jaxoff.formats.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jaxoff.formats.tensor_files import LazyTensor, write_tensors
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import Assets

_PREFIX = "base_model.model."
_MERGE_IN_PEFT = (
    "Merge it with PEFT's merge_and_unload() where that can, and give jaxoff the result."
)
# With these, the adapted layer is no sum of the base's weights and B @ A.
_UNSUPPORTED_KEYS = (
    *(
        "layer_replication",
        "target_parameters",
        "alora_invocation_tokens",
        "use_qalora",
        "use_bdlora",
    ),
    *("arrow_config", "kasa_config", "monteclora_config", "megatron_config"),
)
_UNDERSTOOD_KEYS = (
    *(
        "peft_type",
        "task_type",
        "r",
        "lora_alpha",
        "rank_pattern",
        "alpha_pattern",
        "use_rslora",
        "use_dora",
    ),
    *(
        "target_modules",
        "exclude_modules",
        "layers_to_transform",
        "layers_pattern",
        "modules_to_save",
        "bias",
    ),
    *(
        "lora_bias",
        "trainable_token_indices",
        "ensure_weight_tying",
        "fan_in_fan_out",
        "init_lora_weights",
    ),
    # These say where it is from, or how it was trained.
    *(
        "base_model_name_or_path",
        "revision",
        "auto_mapping",
        "peft_version",
        "inference_mode",
        "runtime_config",
    ),
    *(
        "lora_dropout",
        "megatron_core",
        "qalora_group_size",
        "velora_config",
        "loftq_config",
        "eva_config",
    ),
    *("corda_config", "astra_config", "lora_ga_config"),
)
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]  # checked
    tensors: Mapping[str, np.ndarray]  # by PEFT's names
    # By module, of a model in memory, which may set them.
    scalings: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, source: Source) -> "Adapter":
        name = f"The adapter {source.location}"
        config = read_json(source.folder / ADAPTER_CONFIG)
        check_adapter_config(name, config)
        if (start := config.get("init_lora_weights", True)) not in _STARTS_THAT_KEEP_THE_BASE:
            raise JaxoffError(
                f"{name} has init_lora_weights={start!r}, so it may fit only a base that PEFT has "
                "changed. Save it with PEFT's path_initial_model_for_weight_conversion. Or: "
                f"{_MERGE_IN_PEFT}"
            )
        return cls(name, config, source.adapter_tensors())

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        adapters: Mapping[str, tuple[np.ndarray, np.ndarray]],
        rank: int,
        alpha: float,
        use_rslora: bool = False,
    ) -> "Adapter":
        """`adapters` are each layer's A [in, rank] and B [rank, out]."""
        modules = {architecture.names.in_class(layer): pair for layer, pair in adapters.items()}
        tensors = {
            f"{_PREFIX}{module}.lora_{letter}.weight": matrix.T
            for module, pair in modules.items()
            for letter, matrix in zip("AB", pair, strict=True)
        }
        config = {
            "peft_type": "LORA",
            "task_type": (architecture.torch_class.kind or architecture.chain.task).peft_type,
            "r": rank,
            "lora_alpha": alpha,
            "use_rslora": use_rslora,
            "lora_dropout": 0.0,
            "target_modules": list(modules),
            "fan_in_fan_out": not architecture.names.stores_transposed,
        }
        return cls("The adapter", config, tensors)

    def write_files(
        self, staging: Path, assets: Assets, base: str, revision: str | None, trained_on: TrainedOn
    ) -> None:
        """Write the adapter with the tokenizer, which trainers look for beside it.

        `base` is a Hub id or a folder.
        """
        write_tensors(
            staging / ADAPTER_WEIGHTS, {name: LazyTensor.of(x) for name, x in self.tensors.items()}
        )
        write_json(
            staging / ADAPTER_CONFIG,
            {**self.config, BASE_NAME: base, "revision": revision},
        )
        Assets(assets.tokenizer_files).write(staging)
        trained_on.write(staging)

    @property
    def parts(self) -> dict[str, np.ndarray]:
        """The tensors, by names that start with their module's in the model."""
        return {
            name.removeprefix(_PREFIX).replace(".base_layer.", "."): x
            for name, x in self.tensors.items()
        }

    def rank(self, module: str) -> int:
        return self._setting(module, "r", "rank_pattern")

    def scaling(self, module: str) -> float:
        rank = self.rank(module)
        alpha = self._setting(module, "lora_alpha", "alpha_pattern")
        return self.scalings.get(
            module, alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)
        )

    def _setting(self, module: str, key: str, patterns: str) -> Any:
        own = self.config.get(patterns) or {}
        return next(
            (own[each] for each in own if re.fullmatch(rf"(.*\.)?({each})", module)),
            self.config.get(key, 8),
        )

    def targets(self, module: str) -> bool:
        """Whether PEFT would wrap the module.

        If the config names none, it chooses by the family.
        """
        targets = self.config.get("target_modules")
        blocks = self.config.get("layers_to_transform")
        if _names(self.config.get("exclude_modules") or [], module):
            return False
        if blocks not in (None, []) and module not in (targets or ()):
            index = re.search(r"\.(\d+)\.", module)
            if not index or int(index[1]) not in np.atleast_1d(blocks):
                return False
        return targets in (None, "all-linear") or _names(targets, module)

    def saves_own_copy(self, module: str) -> bool:
        """Such a module is no longer tied to any other."""
        saved = self.config.get("modules_to_save") or ()
        return any(map(module.endswith, saved)) and not self.config.get("ensure_weight_tying")

    def token_indices(self, module: str) -> list[int]:
        """Of the table's rows that were trained."""
        indices = self.config["trainable_token_indices"]
        return (
            next(indices[key] for key in indices if module.endswith(key))
            if isinstance(indices, dict)
            else indices
        )


def _names(modules: Any, module: str) -> bool:
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, module))
    return any(f".{module}".endswith(f".{each}") for each in modules)


def check_adapter_config(name: str, config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise JaxoffError(
            f"{name} has peft_type={kind!r}, and jaxoff merges only PEFT's 'LORA'. {_MERGE_IN_PEFT}"
        )
    if unsupported := [key for key in _UNSUPPORTED_KEYS if config.get(key)]:
        raise JaxoffError(
            f"{name} sets {unsupported[0]}, which jaxoff cannot merge. {_MERGE_IN_PEFT}"
        )
    if unknown := [key for key, value in config.items() if value and key not in _UNDERSTOOD_KEYS]:
        message = (
            f"{name} sets {', '.join(unknown)}, which jaxoff does not know. It is merged as plain "
            "LoRA."
        )
        warnings.warn(message, JaxoffWarning, stacklevel=1)
