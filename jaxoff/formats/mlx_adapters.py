"""An adapter that mlx-lm has trained, in PEFT's terms, by which it is then merged.

There a layer gains `scale * x @ lora_a @ lora_b`. The factors of a stack of experts and of a token
table lie otherwise, and DoRA's magnitudes are named `m`.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.linalg

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.adapter_config import check_adapter_config
from jaxoff.formats.json_files import read_json
from jaxoff.formats.mlx.names import Names
from jaxoff.formats.mlx.reader import check_stack, interleaved, plain_tensors
from jaxoff.formats.peft import Adapter
from jaxoff.formats.source import ADAPTER_CONFIG, Source
from jaxoff.formats.tensor_files import map_tensors
from jaxoff.models.architecture import Architecture
from jaxoff.models.head import HEAD
from jaxoff.models.mlx.description import Tensors
from jaxoff.models.names import is_embedding_name, layer_of, torch_name

_WEIGHTS = "adapters.safetensors"
_SETTINGS = "lora_parameters"
_A = "lora_A.weight"  # [rank, in]
_B = "lora_B.weight"  # [out, rank]
_PEFT_PARTS = {"lora_a": _A, "lora_b": _B, "m": "lora_magnitude_vector"}


def read_adapter(source: Source, architecture: Architecture) -> Adapter:
    """PEFT's or mlx-lm's, for a base of this architecture."""
    settings = read_json(source.folder / ADAPTER_CONFIG)
    if "peft_type" in settings or not settings.keys() & {_SETTINGS, "fine_tune_type"}:
        return Adapter.read(source)
    if not source.has([_WEIGHTS]):
        raise JaxoffError(f"{source.location} has an {ADAPTER_CONFIG}, but no {_WEIGHTS}.")
    name = f"The adapter {source.location}"
    tensors = map_tensors(source.folder / _WEIGHTS)
    config: dict[str, Any] = {"peft_type": "LORA"}
    if settings.get("fine_tune_type") == "full":
        return Adapter(name, config, plain_tensors(architecture, tensors))
    rank, scale = _rank_and_scale(source, settings.get(_SETTINGS))
    factors, joined = _factors(source, architecture, tensors)
    config |= {
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": dict.fromkeys(joined, 2 * rank),
        "alpha_pattern": dict.fromkeys(joined, 2 * scale * rank),
        "use_dora": settings.get("fine_tune_type") == "dora",
    }
    check_adapter_config(name, config)
    return Adapter(name, config, factors)


def _rank_and_scale(source: Source, settings: Any) -> tuple[int, float]:
    match settings:
        case {"rank": int(rank), "scale": int(scale) | float(scale)}:
            return rank, scale
    raise JaxoffError(
        f"{source.location} has {_SETTINGS}={settings!r} in its config; expected a rank and a "
        "scale."
    )


def _factors(
    source: Source, architecture: Architecture, tensors: Mapping[str, np.ndarray]
) -> tuple[Tensors, set[str]]:
    """By PEFT's names; and patterns of the layers in which two of mlx-lm's are joined."""
    names = Names(architecture)
    tables = {torch_name(leaf) for leaf in architecture.chain.shapes if is_embedding_name(leaf)}
    factors = Tensors()
    halves: dict[str, dict[int, np.ndarray]] = {}
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        if part not in _PEFT_PARTS:
            raise JaxoffError(f"{source.location} has {name}, which is no part of an adapter.")
        if stack := names.stack_named(f"{module}.weight"):
            check_stack(name, tensor, len(stack.names))
            for weight, own in zip(stack.names, tensor, strict=True):
                key = _part_of(weight, _PEFT_PARTS[part])
                if stack.half is None:
                    factors[key] = own
                else:
                    halves.setdefault(key, {})[stack.half] = own
            continue
        weight = names.plain_name(f"{module}.weight")
        if weight not in tables:
            factors[_part_of(weight, _PEFT_PARTS[part])] = tensor.T
            continue
        # A table has a row for each token, as a layer has for each output.
        own_part = (_PEFT_PARTS | {"lora_a": _B, "lora_b": _A})[part]
        factors[_part_of(weight, own_part)] = tensor
        if architecture.head.tied and weight == torch_name(architecture.embedding):
            factors[f"{layer_of(HEAD)}.{own_part}"] = tensor
    factors |= {key: _joined(key, found) for key, found in halves.items()}
    return factors, {re.escape(key.split(".")[-3]) for key in halves}


def _part_of(weight: str, part: str) -> str:
    return f"{weight.removesuffix('.weight')}.{part}"


def _joined(key: str, halves: Mapping[int, np.ndarray]) -> np.ndarray:
    """One factor of twice the rank, from those of the even and the odd outputs."""
    present = next(iter(halves.values()))
    even, odd = (
        read_mapped(halves[half]).astype(np.float32) if half in halves else np.zeros(present.shape)
        for half in range(2)
    )
    if key.endswith(_A):
        return np.vstack([even, odd], dtype=np.float32)
    apart = scipy.linalg.block_diag(even, odd).astype(np.float32)
    return interleaved(*np.split(apart, 2))
