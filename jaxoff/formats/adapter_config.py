"""The check of a PEFT adapter's config: what it may say for the adapter to be merged."""

import math
import re
import reprlib
import warnings
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import NamedTuple

from jaxoff.core.errors import JaxoffError, JaxoffWarning

MERGE_IN_PEFT = (
    "Merge it with PEFT's merge_and_unload() where that can, and give jaxoff the result."
)
# With these, the adapted layer is no sum of the base's weights and B @ A.
_UNSUPPORTED_KEYS = (
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "monteclora_config",
    "megatron_config",
)
# These say where the adapter is from or how it was trained, or else what its tensors show.
_IGNORED_KEYS = (
    "peft_type",
    "peft_version",
    "base_model_name_or_path",
    "revision",
    "inference_mode",
    "runtime_config",
    "bias",
    "lora_bias",
    "fan_in_fan_out",
    "layers_pattern",
    "init_lora_weights",
    "lora_dropout",
    "megatron_core",
    "qalora_group_size",
    "velora_config",
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
)


class _Kind(NamedTuple):
    words: str
    holds: Callable[[object], bool]


def _is_index(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _is_rank(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) > 0


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_pattern(value: object) -> bool:
    if not isinstance(value, str):
        return False
    try:
        re.compile(value)
    except re.error:
        return False
    return True


def _is_list(value: object, holds: Callable[[object], bool]) -> bool:
    """A config in memory also has sets and ranges."""
    return isinstance(value, list | tuple | set | range) and all(map(holds, value))


def _is_table(value: object, holds: Callable[[object], bool]) -> bool:
    """Each key becomes a group of a longer regular expression."""
    return isinstance(value, Mapping) and all(
        _is_pattern(f"({key})") and holds(each) for key, each in value.items()
    )


def _is_indices(value: object) -> bool:
    return _is_list(value, _is_index)


_SWITCH = _Kind("true or false", lambda value: isinstance(value, bool))
_NAMES = _Kind("a list of names", lambda value: _is_list(value, _is_text))
_MODULES = _Kind(
    "a list of names, or a regular expression",
    lambda value: _is_pattern(value) or _is_list(value, _is_text),
)
_KINDS = {
    "r": _Kind("a positive integer", _is_rank),
    "lora_alpha": _Kind("a number", _is_number),
    "rank_pattern": _Kind("ranks by regular expression", lambda value: _is_table(value, _is_rank)),
    "alpha_pattern": _Kind(
        "numbers by regular expression", lambda value: _is_table(value, _is_number)
    ),
    "use_rslora": _SWITCH,
    "use_dora": _SWITCH,
    "ensure_weight_tying": _SWITCH,
    "target_modules": _MODULES,
    "exclude_modules": _MODULES,
    "target_parameters": _NAMES,
    "modules_to_save": _NAMES,
    "layers_to_transform": _Kind(
        "an integer, or a list of them", lambda value: _is_index(value) or _is_indices(value)
    ),
    "trainable_token_indices": _Kind(
        "a list of integers, or such lists by module",
        lambda value: _is_indices(value) or _is_table(value, _is_indices),
    ),
    "task_type": _Kind("a name", _is_text),
    "auto_mapping": _Kind("an object", lambda value: isinstance(value, Mapping)),
}
_NEVER_NULL = ("r", "lora_alpha")


def check_adapter_config(name: str, config: Mapping[str, object]) -> None:
    """`name` is what messages call the adapter."""
    if (peft_type := config.get("peft_type")) != "LORA":
        raise JaxoffError(
            f"{name} has peft_type={peft_type!r}, and jaxoff merges only PEFT's 'LORA'. "
            f"{MERGE_IN_PEFT}"
        )
    unknown = []
    for key, value in config.items():
        if key in _KINDS:
            _check_kind(name, key, value)
        elif value and key in _UNSUPPORTED_KEYS:
            raise JaxoffError(f"{name} sets {key}, which jaxoff cannot merge. {MERGE_IN_PEFT}")
        elif value and key not in _IGNORED_KEYS:
            unknown.append(key)
    for key in unknown:
        # These are the names by which PEFT turns on its variants of LoRA.
        if key.startswith("use_") or key.endswith("_config"):
            raise JaxoffError(
                f"{name} sets {key}, a variant that jaxoff does not know. If that only changes "
                f"the training, remove it from the config. Or: {MERGE_IN_PEFT}"
            )
    if unknown:
        warnings.warn(
            f"{name} sets {', '.join(unknown)}, which jaxoff does not know and passes over.",
            JaxoffWarning,
            stacklevel=1,
        )


def _check_kind(name: str, key: str, value: object) -> None:
    if value is None and key not in _NEVER_NULL:
        return
    kind = _KINDS[key]
    if not kind.holds(value):
        raise JaxoffError(
            f"{name} has {key}={reprlib.repr(value)} in its config; expected {kind.words}."
        )
