"""bitsandbytes' NF4, the base that QLoRA trains on. Its layers stay packed in transformers, also
under PEFT.

A layer's codes are one column of bytes, in the order of [out, in], with the earlier code in the
high half.
"""

import json
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.row_order import copy_in_row_order
from jaxoff.formats.base import Format, Grids, StoredLayer
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import flatten, is_kernel_name, layer_of
from jaxoff.models.params import Params, grids_of, model_dtype
from jaxoff.quant.grids.nf4 import NF4
from jaxoff.quant.qarray import QArray

_STATE = "weight.quant_state.bitsandbytes__nf4"
_KIND = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": False}


class BitsAndBytes(Format):
    name = "bitsandbytes"
    stays_packed_in_peft = True
    read_as = "bitsandbytes (only NF4, without double quantization)"
    grid_kinds = (NF4.kind,)

    def reads(self, config: Mapping[str, Any]) -> bool:
        return _KIND.items() <= config.items()

    def holds(self, architecture: Architecture) -> bool:
        loaders = architecture.torch_class.loaders
        return not (
            architecture.chain.experts
            or architecture.torch_class.multimodal
            or loaders.reads_weights_itself
        )

    def check(self, architecture: Architecture, grids: Grids) -> None:
        if not self.holds(architecture):
            raise JaxoffError(
                f"transformers would not load all the layers of a {architecture.model_type} model "
                "from the format 'bitsandbytes'. Use the format 'dense'."
            )

    def is_default_for(self, architecture: Architecture, kinds: Set[str], grids: Grids) -> bool:
        return kinds == {NF4.kind} and self.holds(architecture)

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        return ("jaxoff", "bitsandbytes")

    def quantization_config(self, params: Params, for_peft: bool) -> dict[str, Any]:
        architecture = params.architecture
        grids = grids_of(params)
        linear = (layer_of(name) for name in architecture.chain.shapes if is_kernel_name(name))
        dense = dict.fromkeys(["lm_head", *(layer for layer in linear if layer not in grids)])
        names = (
            rename(f"{layer}.weight")
            for layer in dense
            for rename in (architecture.names.in_class, architecture.names.in_checkpoint)
        )
        return _KIND | {
            "quant_method": self.name,
            "bnb_4bit_quant_storage": "uint8",
            "bnb_4bit_compute_dtype": model_dtype(architecture, flatten(params)),
            "llm_int8_skip_modules": list(
                dict.fromkeys(name.removesuffix(".weight") for name in names)
            ),
        }

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        def codes() -> np.ndarray:
            return _swap_halves(
                copy_in_row_order(np.asarray(kernel.codes).T).view(np.uint8)
            ).reshape(-1, 1)

        state = {
            "quant_type": "nf4",
            "blocksize": kernel.group_size,
            "dtype": "float32",
            "shape": kernel.shape[::-1],
        }
        return {
            "weight": LazyTensor((kernel.size // 2, 1), np.uint8, codes),
            "weight.absmax": LazyTensor(
                (kernel.scales.size,), np.float32, lambda: np.asarray(kernel.scales).T.ravel()
            ),
            "weight.quant_map": LazyTensor.of(np.array(NF4.table, np.float32)),
            _STATE: LazyTensor.of(np.frombuffer(json.dumps(state).encode(), np.uint8)),
        }

    def read_layer(self, config: Mapping[str, Any], stored: StoredLayer) -> QArray | None:
        if _STATE not in stored:
            return None
        rows = stored.rows
        columns = stored.columns
        try:
            size = json.loads(stored.take(_STATE, stored.shape_of(_STATE), "uint8").tobytes())[
                "blocksize"
            ]
        except ValueError as error:
            raise JaxoffError(f"{stored.name}.{_STATE} is damaged: {error}") from error
        grid = replace(NF4.standard(), group_size=stored.grid(4, size, True).group_size)
        if rows % 8 or stored.take("weight.quant_map", (16,), "float32").tolist() != list(
            NF4.table
        ):
            raise JaxoffError(
                f"{stored.name} has other points than NF4's, or an odd number of inputs."
            )
        codes = _swap_halves(stored.take("weight", (rows * columns // 2, 1), "uint8")).reshape(
            columns, -1
        )
        scales = stored.take(
            "weight.absmax", (grid.group_count(rows) * columns,), "float32"
        ).reshape(columns, -1)
        return QArray.on_grid(
            {"codes": codes.view(np.uint32).T, "scales": scales.T}, (rows, columns), grid
        )


def _swap_halves(values: np.ndarray) -> np.ndarray:
    return values << 4 | values >> 4
