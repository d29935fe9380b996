"""GPTQ checkpoints. We write version 1, which every GPTQ runtime reads, and read versions 1 and 2.

Version 1 stores each zero point minus one, so it cannot hold a zero point of 0. Such a group is
written mirrored, with code' = top - code, zero' = top and scale' = -scale, which gives exactly the
same weights.
"""

from collections.abc import Mapping
from typing import Any, cast

import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.base import Format, Grids, StoredLayer, as_float16, own_runtimes
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.params import FLOATS, Params, grids_of
from jaxoff.quant.grids.base import expand_groups
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.packing import WORD_BITS, pack, packed_rows, unpack
from jaxoff.quant.qarray import QArray


class GPTQ(Format):
    name = "gptq"
    read_as = name
    scale_dtype = "float16"
    widths = asymmetric_widths = (2, 3, 4, 8)
    mixes_widths = False
    in_vllm = True
    vllm_widths = (4, 8)
    # transformers alone has no GPTQ kernels. auto-round brings some that also run on a CPU.
    loading_arguments = "quantization_config=AutoRoundConfig()"

    def holds(self, architecture: Architecture) -> bool:
        return architecture.torch_class.loaders.gptq

    def check(self, architecture: Architecture, grids: Grids) -> None:
        if reason := _obstacle(architecture, grids):
            raise JaxoffError(
                f"The format 'gptq' cannot hold this model: {reason}. Use the format 'auto'."
            )

    def instead_of_dense(self, architecture: Architecture) -> str | None:
        if not self.holds(architecture):
            return None
        return (
            "transformers alone loads this family only dense. For a small file, use --format gptq."
        )

    def runtimes(self, grids: Grids) -> tuple[str, ...]:
        if _are_symmetric(grids):
            return (*own_runtimes(grids), "auto-round")
        return own_runtimes(grids)

    def library(self, params: Params) -> str:
        if _are_symmetric(grids_of(params)):
            return super().library(params)
        return "jaxoff"  # On a CPU, auto-round takes no zero points.

    def quantization_config(self, params: Params, for_peft: bool) -> dict[str, Any]:
        grid = next(iter(grids_of(params).values()))
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": grid.bits,
            "group_size": grid.group_size or -1,
            "sym": grid.symmetric,
            "desc_act": False,
        }

    def write_layer(
        self, architecture: Architecture, layer: str, kernel: QArray
    ) -> dict[str, LazyTensor]:
        rows, columns = kernel.shape
        grid = cast(IntGrid, kernel.grid)
        groups = grid.group_count(rows)

        def zero_points() -> np.ndarray:
            if kernel.symmetric:
                return np.full((groups, columns), grid.middle_code, np.uint8)
            return np.asarray(kernel.zero_points)

        def qweight() -> np.ndarray:
            words = kernel.codes
            mirrored = zero_points() == 0
            if mirrored.any():
                codes = kernel.unpacked()
                codes = jnp.where(
                    expand_groups(jnp.asarray(mirrored), rows), grid.top_code - codes, codes
                )
                words = pack(codes, grid.bits)
            return np.asarray(words).view(np.int32)

        def qzeros() -> np.ndarray:
            stored = np.where(zero_points() == 0, grid.top_code, zero_points()) - 1
            return np.asarray(pack(stored.T, grid.bits)).view(np.int32).T

        def scales() -> np.ndarray:
            half = as_float16(layer, np.asarray(kernel.scales), self.name)
            return np.where(zero_points() == 0, -half, half)

        return {
            "qweight": LazyTensor(kernel.codes.shape, np.int32, qweight),
            "qzeros": LazyTensor((groups, packed_rows(columns, grid.bits)), np.int32, qzeros),
            "scales": LazyTensor((groups, columns), np.float16, scales),
            "g_idx": LazyTensor((rows,), np.int32, lambda: _group_of_row(rows, groups)),
        }

    def read_layer(self, config: Mapping[str, Any], stored: StoredLayer) -> QArray | None:
        if "qweight" not in stored:
            return None
        version = config.get("checkpoint_format", config.get("format", "gptq"))
        if version not in ("gptq", "gptq_v2"):
            raise JaxoffError(
                f"The checkpoint_format {version!r} is not supported; expected gptq or gptq_v2."
            )
        group_size = None if config["group_size"] == -1 else config["group_size"]
        grid = stored.grid(config["bits"], group_size, config.get("sym", True))
        rows = stored.rows
        columns = stored.columns
        bits = grid.bits
        groups = grid.group_count(rows)
        if (
            "g_idx" in stored
            and (stored.take("g_idx", (rows,), "int32") != _group_of_row(rows, groups)).any()
        ):
            raise JaxoffError(
                f"{stored.name} has reordered groups (desc_act), which are not supported."
            )
        words = stored.take("qzeros", (groups, packed_rows(columns, bits)), "int32").view(np.uint32)
        zero = np.array(unpack(words.T, bits, columns)).T
        if version == "gptq":
            if (zero == grid.top_code).any():
                raise JaxoffError(
                    f"{stored.name} has a zero point of 0, on which GPTQ v1 readers disagree."
                )
            zero += 1
        return QArray(
            codes=stored.take("qweight", (packed_rows(rows, bits), columns), "int32").view(
                np.uint32
            ),
            scales=stored.take("scales", (groups, columns), *FLOATS),
            zero_points=None if grid.symmetric and (zero == grid.middle_code).all() else zero,
            shape=(rows, columns),
            bits=bits,
            group_size=grid.group_size,
        )


def _obstacle(architecture: Architecture, grids: Grids) -> str | None:
    if not architecture.torch_class.loaders.gptq:
        return (
            f"it is for Llama, its relatives and GPT-2, and this is a {architecture.model_type} "
            "model"
        )
    if architecture.torch_class.multimodal:
        return "its loaders would take the other towers to be quantized too"
    if any(grid.activation_bits for grid in grids.values()):
        return "it has quantized activations"
    if len(set(grids.values())) > 1 or len(grids) < len(architecture.chain.layers):
        return "it needs one scheme for all layers, and the rules make several or skip some"
    for layer, grid in grids.items():
        if grid.bits not in GPTQ.widths:
            return (
                f"it has {grid.bits} bits, and GPTQ runtimes read "
                f"{', '.join(map(str, GPTQ.widths))}"
            )
        shape = architecture.chain.shapes[kernel_of(layer)]
        if any(size % WORD_BITS for size in shape):
            return f"{layer} is {shape[0]} x {shape[1]}, and both must be multiples of {WORD_BITS}"
    return None


def _are_symmetric(grids: Grids) -> bool:
    return all(grid.symmetric for grid in grids.values())


def _group_of_row(rows: int, groups: int) -> np.ndarray:
    return np.arange(rows, dtype=np.int32) // (rows // groups)
