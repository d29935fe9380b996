"""A LoRA adapter as the `peft` library stores it."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.adapter_base import BASE_NAME, TrainedOn
from jaxoff.formats.adapter_config import MERGE_IN_PEFT, check_adapter_config
from jaxoff.formats.json_files import read_json, write_json
from jaxoff.formats.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source
from jaxoff.formats.tensor_files import LazyTensor, write_tensors
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import GENERATION_CONFIG, Assets

_PREFIX = "base_model.model."
# The modules that PEFT puts between one that it wraps and that one's tensors.
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|original_module|token_adapter)(?=\.|$)")
_STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_DEFAULT_RANK_AND_ALPHA = 8


@dataclass(frozen=True)
class Adapter:
    name: str
    config: Mapping[str, Any]  # checked
    tensors: Mapping[str, np.ndarray]  # by PEFT's names
    # By the path of a wrapper in a model in memory, which may set them.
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
                f"{MERGE_IN_PEFT}"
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
        files = assets.tokenizer_files
        # A fine-tune may have added stop tokens.
        if GENERATION_CONFIG in assets.files:
            files[GENERATION_CONFIG] = assets.files[GENERATION_CONFIG]
        Assets(files).write(staging)
        trained_on.write(staging)

    @cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """The tensors, by names that start with their module's in the model."""
        parts = {}
        for name, tensor in self.tensors.items():
            # torch.compile adds a module of its own to the names.
            parts[name.replace("_orig_mod.", "").removeprefix(_PREFIX)] = tensor
        return parts

    @property
    def peft_version(self) -> tuple[int, ...]:
        """That of the PEFT that saved it. It is empty for those that did not write it down."""
        numbers = re.findall(r"\d+", str(self.config.get("peft_version")))
        return tuple(map(int, numbers[:3]))

    def rank(self, key: str) -> int:
        """`key` is the name of a module, or of a parameter that `target_parameters` names."""
        return int(self._setting(key, "r", "rank_pattern"))

    def scaling(self, key: str) -> float:
        alpha = self._setting(key, "lora_alpha", "alpha_pattern")
        if self.config.get("use_rslora"):
            return alpha / math.sqrt(self.rank(key))
        return alpha / self.rank(key)

    def _setting(self, key: str, name: str, patterns: str) -> float:
        for pattern, value in (self.config.get(patterns) or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", key):
                return value
        return self.config.get(name, _DEFAULT_RANK_AND_ALPHA)

    def targets(self, module: str) -> bool:
        """Whether PEFT may have wrapped the module.

        If the config names none, it chooses by the family.
        """
        if self.config.get("target_modules") in (None, "all-linear"):
            return not _is_among(module, self.config.get("exclude_modules"))
        return self.names_target(module)

    def names_target(self, module: str) -> bool:
        """Whether the config itself has the module among its targets."""
        targets = self.config.get("target_modules") or ()
        if _is_among(module, self.config.get("exclude_modules")) or not _is_among(module, targets):
            return False
        blocks = self.config.get("layers_to_transform")
        if blocks in (None, []) or module in targets:
            return True
        index = re.search(r"\.(\d+)\.", module)
        return index is not None and int(index[1]) in np.atleast_1d(blocks)

    def targets_parameter(self, parameter: str) -> bool:
        return _is_among(parameter, self.config.get("target_parameters"))

    def saves(self, module: str) -> bool:
        """Whether PEFT trained and saved a copy of the whole module."""
        return _is_among(module, self.config.get("modules_to_save"))

    def saves_own_copy(self, module: str) -> bool:
        """Such a module is no longer tied to any other."""
        return self.saves(module) and not self.config.get("ensure_weight_tying")

    def token_indices(self, module: str) -> Sequence[int]:
        """Those of the table's rows that were trained."""
        indices = self.config.get("trainable_token_indices") or []
        if not isinstance(indices, Mapping):
            return indices
        for name, own in indices.items():
            if _is_among(module, [name]):
                return own
        # A tied head is not named, and has its table's.
        return next(iter(indices.values()))


def without_wrappers(name: str) -> str:
    """The name that a module or a tensor had before PEFT wrapped it."""
    return _WRAPPERS.sub("", name)


def _is_among(module: str, names: str | Iterable[str] | None) -> bool:
    """PEFT takes a single string for a regular expression, and a list's for the ends of names."""
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{each}") for each in names or ())
