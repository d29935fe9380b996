"""Which runtimes compute with an export's weights still packed, and what keeps the others out.

What is said of vLLM comes from the source of its version 0.33, and was not run.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import read_mapped
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.gguf.writer import GGUF, gguf_caveats
from jaxoff.formats.gptq import GPTQ
from jaxoff.formats.registry import COMPRESSED_TENSORS, PACKED_FORMATS, format_warning
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import kernel_of
from jaxoff.models.params import Params, grids_of
from jaxoff.quant.grids.base import Grid

_OWN_RUNTIMES = {"gguf": ("llama.cpp", "Ollama"), "bitsandbytes": ("jaxoff", "bitsandbytes")}
_NEGATIVE_SCALES = (
    "with VLLM_MARLIN_INPUT_DTYPE=int8, negative scales give garbage without an error. For that "
    "setting, quantize with --positive-scales"
)


def runtimes_of(architecture: Architecture, grids: Grids, chosen: Format) -> tuple[str, ...]:
    if chosen.name not in PACKED_FORMATS:
        return _OWN_RUNTIMES.get(chosen.name, ())
    others = {
        "jaxoff_torch": all(grid.kind == "int" for grid in grids.values()),
        "auto-round": isinstance(chosen, GPTQ) and all(grid.symmetric for grid in grids.values()),
        "vLLM": not _vllm_obstacle(architecture, grids, chosen),
    }
    return ("jaxoff", *(name for name, runs in others.items() if runs))


def runtime_notes(
    architecture: Architecture, grids: Grids, chosen: Format, positive_scales: bool
) -> dict[str, str]:
    """By runtime: why it is out and what would bring it in, or what to know of one that is in."""
    notes = {}
    if obstacle := _vllm_obstacle(architecture, grids, chosen):
        notes["vLLM"] = f"no: {obstacle}"
    elif not all(
        grid.activation_bits or grid.kind != "int" or _marlin_takes(grid) for grid in grids.values()
    ):
        notes["vLLM"] = (
            "not all by Marlin, its fast kernel. For that, use --bits 4 or 8 with the default grid"
        )
    elif not positive_scales and any(map(_has_signed_int8_path, grids.values())):
        notes["vLLM"] = _NEGATIVE_SCALES
    if not isinstance(chosen, GGUF):
        notes["llama.cpp"] = f"no: {_llama_cpp_obstacle(architecture, grids)}"
    return notes


def card_caveats(params: Params, chosen: Format, fetch: Callable[[str], Any]) -> list[str]:
    """Where a runtime would load the export and then compute something else.

    `fetch` gives a leaf by name.
    """
    architecture = params.architecture
    grids = grids_of(params)
    if isinstance(chosen, GGUF):
        return gguf_caveats(architecture)
    if chosen.name not in PACKED_FORMATS or not architecture.loaders.vllm:
        return []
    return [
        *filter(None, [format_warning(chosen.name, architecture, grids)]),
        *_vllm_caveats(architecture, grids, fetch),
    ]


def _vllm_caveats(
    architecture: Architecture, grids: Grids, fetch: Callable[[str], Any]
) -> list[str]:
    if split := split_fusion(architecture, grids):
        return [
            f"Do not serve this model with vLLM: it fuses {_listed(split)}, whose grids differ "
            "here."
        ]
    exposed = (layer for layer, grid in grids.items() if _has_signed_int8_path(grid))
    if any(
        (np.float32(read_mapped(fetch(kernel_of(layer)).scales)) < 0).any() for layer in exposed
    ):
        return [f"Some scales of this model are negative. In vLLM {_NEGATIVE_SCALES}."]
    return []


def split_fusion(architecture: Architecture, grids: Grids) -> list[str]:
    """The first layers that vLLM would fuse into one, and that are not all on one grid."""
    return next(
        (
            each
            for each in architecture.layers_by_input
            if len({grids.get(layer) for layer in each}) > 1
        ),
        [],
    )


def _vllm_obstacle(architecture: Architecture, grids: Grids, chosen: Format) -> str | None:
    if not architecture.loaders.vllm or not (
        COMPRESSED_TENSORS.holds(architecture) or architecture.loaders.gptq
    ):
        return f"jaxoff writes no packed {architecture.model_type} model that it reads"
    if architecture.model_class or not architecture.causal:
        return "only for causal language models is it known to read these exports"
    if others := {grid.kind for grid in grids.values()} - set(COMPRESSED_TENSORS.grid_kinds):
        return (
            f"jaxoff writes no file for it with the grid {min(others)}. Use a recipe such as "
            "W4A16 or NVFP4A16"
        )
    if chosen.name not in PACKED_FORMATS:
        packed = (
            "compressed-tensors"
            if COMPRESSED_TENSORS.holds(architecture)
            else "gptq, with symmetric 4 or 8 bits"
        )
        return f"it needs --format {packed}"
    if split := split_fusion(architecture, grids):
        return f"it fuses {_listed(split)}, and needs one grid for them. Give them the same --rule"
    if isinstance(chosen, GPTQ) and not all(
        grid.symmetric and grid.bits in (4, 8) for grid in grids.values()
    ):
        other = ", or --format compressed-tensors" * COMPRESSED_TENSORS.holds(architecture)
        return (
            "it reads gptq only at symmetric 4 or 8 bits. Use --symmetric with --bits 4 or "
            f"8{other}"
        )
    return None


def _marlin_takes(grid: Grid) -> bool:
    return grid.bits in ((4, 8) if grid.symmetric else (4,)) and grid.group_size in (
        None,
        32,
        64,
        128,
    )


def _has_signed_int8_path(grid: Grid) -> bool:
    """Marlin rounds activations to int8 only beside 4-bit weights, and it is the symmetric grid
    that signs scales.
    """
    return (grid.kind, grid.bits, grid.symmetric) == ("int", 4, True)


def _llama_cpp_obstacle(architecture: Architecture, grids: Grids) -> str:
    try:
        GGUF().check(architecture, grids)
    except JaxoffError as error:
        return f"it needs --format gguf. {error}".removesuffix(".")
    return "it needs --format gguf"


def _listed(layers: list[str]) -> str:
    return ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
