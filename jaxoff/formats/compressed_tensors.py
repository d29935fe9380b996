"""compressed-tensors, which transformers and vLLM read: `pack-quantized`, and for T5 `int-quantized`.

Tensors are [out, in] there, so each is the transpose of ours. Packed codes and zero points are unsigned;
those of `int-quantized` are int8, lower by 2**(bits - 1).
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.errors import JaxoffError
from jaxoff.filemap import release
from jaxoff.formats.base import Format, Schemes, StoredLayer, marlin_runs
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.params import FLOATS
from jaxoff.quant.grid import Scheme
from jaxoff.quant.packing import pack, packed_rows, unpack
from jaxoff.quant.qarray import QArray

# transformers' T5 reads `wo.weight` itself, which a packed layer does not have.
_LAYOUTS = {"llama": "pack-quantized", "t5": "int-quantized"}


class CompressedTensors(Format):
    name = "compressed-tensors"

    def holds(self, architecture: Architecture) -> bool:
        return architecture.model_type in _LAYOUTS

    def packs(self, architecture: Architecture) -> bool:
        return _LAYOUTS[architecture.model_type] == "pack-quantized"

    def check(self, architecture: Architecture, schemes: Schemes) -> None:
        if not self.holds(architecture):
            raise JaxoffError(
                f"compressed-tensors cannot hold a {architecture.model_type} model: transformers would load "
                "random weights without an error. Use the format 'gptq' or 'dense'."
            )
        sizes = sorted({scheme.group_size for scheme in schemes.values() if scheme.group_size})
        if not self.packs(architecture) and len(sizes) > 1:
            raise JaxoffError(
                f"transformers cannot load a {architecture.model_type} model with the group sizes {sizes} as "
                "compressed-tensors. Use one group size, or the format 'dense'."
            )

    def runtimes(self, architecture: Architecture, schemes: Schemes) -> tuple[str, ...]:
        return ("jaxoff", "vLLM") if marlin_runs(architecture, schemes, (4,)) else ("jaxoff",)

    def quantization_config(self, architecture: Architecture, schemes: Schemes) -> dict[str, Any]:
        layout = _LAYOUTS[architecture.model_type]
        layers_by_scheme: dict[Scheme, list[str]] = {}
        # A scheme with groups comes first: it can unpack a layer that has none, but not the other way round.
        for layer, scheme in sorted(schemes.items(), key=lambda item: item[1].group_size is None):
            layers_by_scheme.setdefault(scheme, []).append(layer)
        groups = {
            f"group_{index}": {
                "targets": layers if len(layers_by_scheme) > 1 else ["Linear"],
                "format": layout,
                "weights": {
                    "type": "int",
                    "num_bits": scheme.bits,
                    "symmetric": scheme.symmetric,
                    "strategy": "group" if scheme.group_size else "channel",
                    "group_size": scheme.group_size,
                },
            }
            for index, (scheme, layers) in enumerate(layers_by_scheme.items())
        }
        config = {
            "quant_method": self.name,
            "format": layout,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": ["lm_head", *(layer for layer in architecture.layers if layer not in schemes)],
        }
        # Unless transformers unpacks while it loads, T5's `generate` meets int8 weights, and some versions fail
        # on zero points. But it then unpacks every layer by the first group's width, which matters if packed.
        first, *others = layers_by_scheme
        on_loading = not self.packs(architecture) or not (first.symmetric or others)
        return config | {"dequantize": True} if on_loading else config

    def write_layer(self, architecture: Architecture, layer: str, kernel: QArray) -> dict[str, LazyTensor]:
        (rows, columns), bits, zero = kernel.shape, kernel.bits, kernel.zero_points
        groups = kernel.scheme.groups(rows)
        tensors = {"weight_scale": LazyTensor.of(kernel.scales, transposed=True)}
        if not self.packs(architecture):
            tensors["weight"] = LazyTensor((columns, rows), np.int8, lambda: _signed(kernel.unpacked(), bits))
            zero_points = LazyTensor((columns, groups), np.int8, lambda: _signed(zero, bits))
        else:
            tensors["weight_shape"] = LazyTensor.of(np.array([columns, rows], np.int64))
            tensors["weight_packed"] = LazyTensor(
                kernel.codes.shape[::-1], np.int32, lambda: np.asarray(kernel.codes).view(np.int32).T
            )
            zero_points = LazyTensor(
                (packed_rows(columns, bits), groups), np.int32, lambda: np.asarray(pack(zero.T, bits)).view(np.int32)
            )
        return tensors if kernel.symmetric else tensors | {"weight_zero_point": zero_points}

    def read_layer(self, config: Mapping[str, Any], stored: StoredLayer) -> QArray | None:
        if "weight_scale" not in stored:
            return None
        scheme = _scheme_of(config, stored)
        rows, columns, bits = stored.rows, stored.columns, scheme.bits
        groups, zero = scheme.groups(rows), None
        if "weight_packed" in stored:
            stored.take("weight_shape", (2,), "int64", "int32")
            codes = stored.take("weight_packed", (columns, packed_rows(rows, bits)), "int32").view(np.uint32).T
            if not scheme.symmetric:
                words = stored.take("weight_zero_point", (packed_rows(columns, bits), groups), "int32")
                zero = np.array(unpack(words.view(np.uint32), bits, columns)).T
        else:
            codes = np.array(pack(_unsigned(stored.take("weight", (columns, rows), "int8"), bits), bits))
            if not scheme.symmetric:
                zero = _unsigned(stored.take("weight_zero_point", (columns, groups), "int8"), bits)
        scales = stored.take("weight_scale", (columns, groups), *FLOATS).T
        return QArray(codes, scales, zero, (rows, columns), bits, scheme.group_size)


def _signed(codes: Any, bits: int) -> np.ndarray:
    return (np.asarray(codes).T - np.uint8(2 ** (bits - 1))).view(np.int8)


def _unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    codes = values.T.view(np.uint8) + np.uint8(2 ** (bits - 1))
    release(values)
    if codes.max() >= 2**bits:
        raise JaxoffError(f"The checkpoint's config says {bits} bits, but its weights need more.")
    return codes


def _scheme_of(config: Mapping[str, Any], stored: StoredLayer) -> Scheme:
    def precedence(target: str) -> int | None:
        if target.startswith("re:"):
            return 1 if re.match(target.removeprefix("re:"), stored.name) else None
        return {stored.name: 0, "Linear": 2}.get(target)

    matches = [
        (rank, group)
        for group in config["config_groups"].values()
        for rank in map(precedence, group["targets"])
        if rank is not None
    ]
    if not matches:
        raise JaxoffError(f"{stored.name} is quantized, but no group of the quantization_config names it.")
    group = min(matches, key=lambda match: match[0])[1]
    weights = group["weights"]
    extras = [key for key in ("input_activations", "output_activations") if group.get(key)]
    extras += [key for key in ("kv_cache_scheme", "transform_config") if config.get(key)]
    if weights.get("type", "int") != "int" or extras:
        raise JaxoffError(
            f"The checkpoint uses {extras[0] if extras else 'float weights (FP8 or FP4)'}; "
            "only integer quantization of the weights is supported."
        )
    group_size = None if weights.get("group_size") in (None, -1) else weights["group_size"]
    return stored.scheme(weights["num_bits"], group_size, weights.get("symmetric", True))
