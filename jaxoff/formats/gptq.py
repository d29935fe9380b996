"""GPTQ checkpoints. We write version 1, which every GPTQ runtime reads, and read versions 1 and 2.

Version 1 stores each zero point minus one, so it cannot hold a zero point of 0. Such a group is written
mirrored, with code' = top - code, zero' = top and scale' = -scale, which gives exactly the same weights.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.base import Format, Schemes, StoredLayer, as_float16, marlin_runs
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import FLOATS
from jaxoff.quant.grid import expand_groups
from jaxoff.quant.packing import WORD_BITS, pack, packed_rows, unpack
from jaxoff.quant.qarray import QArray

_WIDTHS = (2, 3, 4, 8)


class GPTQ(Format):
    name = "gptq"
    scale_dtype = "float16"
    widths = asymmetric_widths = _WIDTHS
    mixes_widths = False

    def check(self, architecture: Architecture, schemes: Schemes) -> None:
        if reason := _obstacle(architecture, schemes):
            raise JaxoffError(f"The format 'gptq' cannot hold this model: {reason}. Use the format 'auto'.")

    def runtimes(self, architecture: Architecture, schemes: Schemes) -> tuple[str, ...]:
        symmetric = all(scheme.symmetric for scheme in schemes.values())
        readers = {
            "jaxoff": True,
            "jaxoff_torch": True,
            "auto-round": symmetric,
            "vLLM": marlin_runs(architecture, schemes, ()),
        }
        return tuple(name for name, runs in readers.items() if runs)

    def quantization_config(self, architecture: Architecture, schemes: Schemes) -> dict[str, Any]:
        scheme = next(iter(schemes.values()))
        return {
            "quant_method": self.name,
            "checkpoint_format": "gptq",
            "bits": scheme.bits,
            "group_size": scheme.group_size or -1,
            "sym": scheme.symmetric,
            "desc_act": False,
        }

    def write_layer(self, architecture: Architecture, layer: str, kernel: QArray) -> dict[str, LazyTensor]:
        (rows, columns), scheme = kernel.shape, kernel.scheme
        groups = scheme.groups(rows)

        def zero_points() -> np.ndarray:
            if kernel.symmetric:
                return np.full((groups, columns), scheme.middle_code, np.uint8)
            return np.asarray(kernel.zero_points)

        def qweight() -> np.ndarray:
            words, mirrored = kernel.codes, zero_points() == 0
            if mirrored.any():
                codes = kernel.unpacked()
                codes = jnp.where(expand_groups(jnp.asarray(mirrored), rows), scheme.top_code - codes, codes)
                words = pack(codes, scheme.bits)
            return np.asarray(words).view(np.int32)

        def qzeros() -> np.ndarray:
            stored = np.where(zero_points() == 0, scheme.top_code, zero_points()) - 1
            return np.asarray(pack(stored.T, scheme.bits)).view(np.int32).T

        def scales() -> np.ndarray:
            half = as_float16(layer, np.asarray(kernel.scales), self.name)
            return np.where(zero_points() == 0, -half, half)

        return {
            "qweight": LazyTensor(kernel.codes.shape, np.int32, qweight),
            "qzeros": LazyTensor((groups, packed_rows(columns, scheme.bits)), np.int32, qzeros),
            "scales": LazyTensor((groups, columns), np.float16, scales),
            "g_idx": LazyTensor((rows,), np.int32, lambda: _group_of_row(rows, groups)),
        }

    def read_layer(self, config: Mapping[str, Any], stored: StoredLayer) -> QArray | None:
        if "qweight" not in stored:
            return None
        version = config.get("checkpoint_format", config.get("format", "gptq"))
        if version not in ("gptq", "gptq_v2"):
            raise JaxoffError(f"The checkpoint_format {version!r} is not supported; expected gptq or gptq_v2.")
        group_size = None if config["group_size"] == -1 else config["group_size"]
        scheme = stored.scheme(config["bits"], group_size, config.get("sym", True))
        rows, columns, bits = stored.rows, stored.columns, scheme.bits
        groups = scheme.groups(rows)
        if "g_idx" in stored and (stored.take("g_idx", (rows,), "int32") != _group_of_row(rows, groups)).any():
            raise JaxoffError(f"{stored.name} has reordered groups (desc_act), which are not supported.")
        words = stored.take("qzeros", (groups, packed_rows(columns, bits)), "int32").view(np.uint32)
        zero = np.array(unpack(words.T, bits, columns)).T
        if version == "gptq":
            if (zero == scheme.top_code).any():
                raise JaxoffError(f"{stored.name} has a zero point of 0, on which GPTQ v1 readers disagree.")
            zero += 1
        return QArray(
            codes=stored.take("qweight", (packed_rows(rows, bits), columns), "int32").view(np.uint32),
            scales=stored.take("scales", (groups, columns), *FLOATS),
            zero_points=None if scheme.symmetric and (zero == scheme.middle_code).all() else zero,
            shape=(rows, columns),
            bits=bits,
            group_size=scheme.group_size,
        )


def _obstacle(architecture: Architecture, schemes: Schemes) -> str | None:
    if architecture.encoder:
        return "no GPTQ runtime reads an encoder-decoder"
    if any(scheme.activation_bits for scheme in schemes.values()):
        return "it has quantized activations"
    if len(set(schemes.values())) > 1 or len(schemes) < len(architecture.layers):
        return "it needs one scheme for all layers, and the rules make several or skip some"
    for layer, scheme in schemes.items():
        if scheme.bits not in _WIDTHS:
            return f"it has {scheme.bits} bits, and GPTQ runtimes read {', '.join(map(str, _WIDTHS))}"
        shape = architecture.shapes[f"{layer}.kernel"]
        if any(size % WORD_BITS for size in shape):
            return f"{layer} is {shape[0]} x {shape[1]}, and both must be multiples of {WORD_BITS}"
    return None


def _group_of_row(rows: int, groups: int) -> np.ndarray:
    return np.arange(rows, dtype=np.int32) // (rows // groups)
