"""compressed-tensors, which transformers and vLLM read: `pack-quantized`, and for T5 and W8A8
`int-quantized`.

Tensors are [out, in] there, so each is the transpose of ours. Packed codes and zero points are
unsigned; those of `int-quantized` are int8, lower by 2**(bits - 1).
"""

import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import release
from jaxoff.core.model_classes import BARE
from jaxoff.formats.base import Format, Grids, StoredLayer, own_runtimes
from jaxoff.formats.cache_scales import SCHEME, cache_scales_in, config_for_scales
from jaxoff.formats.compressed_floats import LAYOUTS, float_schemes, read_floats, write_floats
from jaxoff.formats.packed_experts import transformers_obstacle
from jaxoff.formats.quantization_config import TOKEN_ACTIVATIONS, group_of, integer_settings
from jaxoff.formats.tensor_files import LazyTensor, Modules
from jaxoff.models.architecture import Architecture
from jaxoff.models.assets import MODULES
from jaxoff.models.names import is_kernel_name, layer_of
from jaxoff.models.params import FLOATS, Params, grids_of
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.packing import pack, packed_rows, unpack
from jaxoff.quant.qarray import QArray


class CompressedTensors(Format):
    name = "compressed-tensors"
    read_as = name
    grid_kinds = (IntGrid.kind, *LAYOUTS)
    holds_activations = True
    holds_cache_scales = True
    in_vllm = True

    def holds(self, architecture: Architecture) -> bool:
        return architecture.torch_class.loaders.compressed_tensors_fault is None

    def packs(self, architecture: Architecture) -> bool:
        return not architecture.torch_class.loaders.reads_weights_itself

    def check(self, architecture: Architecture, grids: Grids) -> None:
        if reason := architecture.torch_class.loaders.compressed_tensors_fault:
            others = "'dense'"
            if architecture.torch_class.loaders.gptq:
                others = "'gptq' or 'dense'"
            raise JaxoffError(
                f"compressed-tensors cannot hold a {architecture.model_type} model: {reason}. Use "
                f"the format {others}."
            )
        if not self.packs(architecture) and any(grid.activation_bits for grid in grids.values()):
            raise JaxoffError(
                f"transformers would run a {architecture.model_type} model without its quantized "
                "activations. Leave out activation_bits, or use the format 'dense' for the "
                "weights alone."
            )
        if not self.packs(architecture) and any(grid.kind in LAYOUTS for grid in grids.values()):
            raise JaxoffError(
                f"transformers cannot load a {architecture.model_type} model in FP8 or FP4. Use "
                "the format 'dense'."
            )
        sizes = sorted({grid.group_size for grid in grids.values() if grid.group_size})
        if not self.packs(architecture) and len(sizes) > 1:
            raise JaxoffError(
                f"transformers cannot load a {architecture.model_type} model with the group sizes "
                f"{sizes} as compressed-tensors. Use one group size, or the format 'dense'."
            )

    def is_default_for(self, architecture: Architecture, kinds: Set[str], grids: Grids) -> bool:
        if self.foreign_kinds(kinds) or transformers_obstacle(architecture, grids):
            return False
        if kinds <= {IntGrid.kind}:
            # Any other fault of an integer grid has a remedy, which `check` then tells the user.
            return self.holds(architecture)
        return self.passes_check(architecture, grids)

    def why_passed_over(self, architecture: Architecture, grids: Grids) -> str | None:
        if self.foreign_kinds({grid.kind for grid in grids.values()}):
            return None
        return transformers_obstacle(architecture, grids)

    def loading_fault(self, architecture: Architecture, grids: Grids) -> str | None:
        reason = self.why_passed_over(architecture, grids)
        if reason is None:
            return None
        return (
            f"Do not load this model with transformers, which would not give its weights: {reason}."
        )

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        return own_runtimes(grids)

    def peft_obstacle(self, architecture: Architecture, grids: Grids) -> str | None:
        """PEFT needs weights that are unpacked as they load, which takes one plain grid."""
        distinct = set(grids.values())
        is_plain = len(distinct) <= 1 and not any(grid.activation_bits for grid in distinct)
        unpacks = is_plain and not transformers_obstacle(architecture, grids)
        if unpacks or not self.packs(architecture):
            return None
        return (
            f"PEFT cannot train on a base in the format {self.name!r} that has several grids, "
            "quantized activations or experts that transformers cannot unpack. Use the format "
            "'auto', which stores it dense."
        )

    def quantization_config(self, params: Params, for_peft: bool) -> dict[str, Any]:
        architecture = params.architecture
        grids = grids_of(params)
        layers_by_kind: dict[tuple[Grid, bool], list[str]] = {}
        # Routed experts come first, since transformers takes the first group that speaks of experts
        # for theirs. Then a grid with groups: it can unpack a layer that has none, but not the
        # other way round.
        routed = architecture.chain.expert_layers
        for layer, grid in sorted(
            grids.items(), key=lambda item: (item[0] not in routed, item[1].group_size is None)
        ):
            layers_by_kind.setdefault((grid, layer in routed), []).append(layer)
        scales = cache_scales_in(params.assets.tensors)
        carried = len(params.assets.tensors)
        is_uniform = len(layers_by_kind) == 1 and not (
            routed or carried > len(scales) or architecture.torch_class.multimodal
        )
        groups = {
            f"group_{index}": {"targets": ["Linear"] if is_uniform else _targets(params, layers)}
            | schemes_of(grid, self.packs(architecture))
            for index, ((grid, _), layers) in enumerate(layers_by_kind.items())
        }
        layouts = {group["format"] for group in groups.values()}
        linear = (layer_of(name) for name in architecture.chain.shapes if is_kernel_name(name))
        dense = [
            layer
            for layer in linear
            if layer not in grids and layer not in ("lm_head", architecture.torch_class.classifier)
        ]
        config = {
            "quant_method": self.name,
            "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": [*_head_names(architecture), *_targets(params, dense)],
        } | ({"kv_cache_scheme": SCHEME} if scales else {})
        if self._unpacks_on_loading(params, for_peft):
            config["dequantize"] = True
        return config

    def _unpacks_on_loading(self, params: Params, for_peft: bool) -> bool:
        """Otherwise transformers unpacks the layers when the model is first called.

        That is too late for T5's `generate`, for PEFT, for sentence-transformers, which passes by
        that call, and in some versions for zero points. But on loading, transformers unpacks every
        layer by the first group's width, and drops the rounding of activations.
        """
        architecture = params.architecture
        if not self.packs(architecture):
            return True
        grids = grids_of(params)
        routed = architecture.chain.expert_layers
        beside_experts = {grid for layer, grid in grids.items() if layer not in routed}
        first, *others = beside_experts or list(grids.values())[:1]
        if others or first.activation_bits:
            return False
        return for_peft or MODULES in params.assets.files or not first.symmetric

    def loading_line(self, params: Params, location: str, vision_stem: str | None = None) -> str:
        line = super().loading_line(params, location)
        is_embedder = self.library(params) == "sentence-transformers"
        if not is_embedder or self._unpacks_on_loading(params, for_peft=False):
            return line
        return (
            f"model = {line}; inner = model[0].auto_model; "
            "inner(inner.dummy_inputs['input_ids'].to(model.device))  # this call unpacks it"
        )

    def write_files(
        self,
        folder: Path,
        params: Params,
        modules: Modules,
        config: dict[str, Any],
        shard_bytes: int,
    ) -> None:
        if any(grid.kind in LAYOUTS and grid.bits == 4 for grid in grids_of(params).values()):
            # transformers unpacks FP4 into bfloat16, and then fails on a model of any other dtype.
            config = config | {key: "bfloat16" for key in ("dtype", "torch_dtype") if key in config}
        if cache_scales_in(params.assets.tensors):
            config = config_for_scales(params.architecture, config)
        super().write_files(folder, params, modules, config, shard_bytes)

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        return layer_tensors(layer, kernel, self.packs(architecture))

    def read_layer(self, config: Mapping[str, Any], stored: StoredLayer) -> QArray | None:
        if "weight_scale" not in stored:
            return None
        if (group := group_of(config, stored.name))["weights"].get("type") == "float":
            return read_floats(group, stored)
        *settings, activation_bits = integer_settings(group)
        grid = stored.grid(*settings)
        rows = stored.rows
        columns = stored.columns
        bits = grid.bits
        groups = grid.group_count(rows)
        zero = None
        if "weight_packed" in stored:
            stored.take("weight_shape", (2,), "int64", "int32")
            codes = (
                stored.take("weight_packed", (columns, packed_rows(rows, bits)), "int32")
                .view(np.uint32)
                .T
            )
            if not grid.symmetric:
                words = stored.take(
                    "weight_zero_point", (packed_rows(columns, bits), groups), "int32"
                )
                zero = np.array(unpack(words.view(np.uint32), bits, columns)).T
        else:
            codes = np.array(
                pack(_to_unsigned(stored.take("weight", (columns, rows), "int8"), bits), bits)
            )
            if not grid.symmetric:
                zero = _to_unsigned(
                    stored.take("weight_zero_point", (columns, groups), "int8"), bits
                )
        scales = stored.take("weight_scale", (columns, groups), *FLOATS).T
        return QArray(codes, scales, zero, (rows, columns), bits, grid.group_size, activation_bits)


def schemes_of(grid: Grid, packs: bool = True) -> dict[str, Any]:
    """A config group without its targets. Unless it `packs`, a code takes a byte."""
    if grid.kind in LAYOUTS:
        return {"format": LAYOUTS[grid.kind]} | float_schemes(grid)
    weights = {"type": "int", "num_bits": grid.bits, "symmetric": grid.symmetric}
    weights |= {
        "strategy": "group" if grid.group_size else "channel",
        "group_size": grid.group_size,
    }
    layout = "int-quantized" if grid.activation_bits or not packs else "pack-quantized"
    return {"format": layout, "weights": weights} | (
        {"input_activations": TOKEN_ACTIVATIONS} if grid.activation_bits else {}
    )


def layer_tensors(layer: str, kernel: QArray, packs: bool = True) -> dict[str, LazyTensor]:
    if kernel.kind in LAYOUTS:
        return write_floats(layer, kernel)
    rows, columns = kernel.shape
    bits = kernel.bits
    zero = kernel.zero_points
    groups = kernel.grid.group_count(rows)
    tensors = {"weight_scale": LazyTensor.of(kernel.scales, transposed=True)}
    if not packs or kernel.activation_bits:
        tensors["weight"] = LazyTensor(
            (columns, rows), np.int8, lambda: _to_signed(kernel.unpacked(), bits)
        )
        zero_points = LazyTensor((columns, groups), np.int8, lambda: _to_signed(zero, bits))
    else:
        tensors["weight_shape"] = LazyTensor.of(np.array([columns, rows], np.int64))
        tensors["weight_packed"] = LazyTensor(
            kernel.codes.shape[::-1],
            np.int32,
            lambda: np.asarray(kernel.codes).view(np.int32).T,
        )
        zero_points = LazyTensor(
            (packed_rows(columns, bits), groups),
            np.int32,
            lambda: np.asarray(pack(zero.T, bits)).view(np.int32),
        )
    return tensors if kernel.symmetric else tensors | {"weight_zero_point": zero_points}


def _head_names(architecture: Architecture) -> list[str]:
    stored = architecture.names.in_checkpoint("lm_head.weight").removesuffix(".weight")
    names = ["lm_head", stored]
    if classifier := architecture.torch_class.classifier:
        names.append(classifier)
    return list(dict.fromkeys(names))


def _targets(params: Params, layers: list[str]) -> list[str]:
    """Loaders open a bare model with its prefix or without, and each has its own for a multimodal
    one.
    """
    architecture = params.architecture
    layers = [*layers, *_names_in_vllm(architecture, layers)]
    prefix = architecture.names.base_prefix
    any_prefix = f"({re.escape(architecture.names.base_prefix)})?"
    if multimodal := architecture.torch_class.multimodal:
        any_prefix += rf"({multimodal.text_module}\.{any_prefix})?"
    elif not (
        prefix
        and (
            architecture.torch_class.kind is BARE
            or MODULES in params.assets.files
            or architecture.chain.experts
        )
    ):
        return layers
    blocks_by_ending: dict[str, dict[str, None]] = {}
    # One pattern for all the experts and blocks, of which there may be tens of thousands.
    for layer in layers:
        pattern = re.sub(r"(?<=experts\\\.)\d+", r"\\d+", re.escape(layer.removeprefix(prefix)))
        # Or transformers takes it for routed ones.
        pattern = pattern.replace("shared_experts", "shared_expert[s]")
        block = re.search(r"\d+", pattern)
        blocks_by_ending.setdefault(re.sub(r"\d+", "{}", pattern, count=1), {})[
            block[0] if block else ""
        ] = None
    patterns = (
        ending.format(f"({'|'.join(blocks)})") for ending, blocks in blocks_by_ending.items()
    )
    return [f"re:{any_prefix}{pattern}$" for pattern in patterns]


def _names_in_vllm(architecture: Architecture, layers: list[str]) -> list[str]:
    """The further names under which vLLM looks for these layers' grid."""
    names = [
        layer.removesuffix(own) + other
        for own, other in architecture.torch_class.loaders.vllm_names
        for layer in layers
        if layer.endswith(own)
    ]
    return [name for name in names if name not in architecture.chain.layers]


def _to_signed(codes: Any, bits: int) -> np.ndarray:
    return (np.asarray(codes).T - np.uint8(2 ** (bits - 1))).view(np.int8)


def _to_unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    codes = values.T.view(np.uint8) + np.uint8(2 ** (bits - 1))
    release(values)
    if codes.max() >= 2**bits:
        raise JaxoffError(f"The checkpoint's config says {bits} bits, but its weights need more.")
    return codes
