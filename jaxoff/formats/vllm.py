"""What vLLM makes of an export. It is a runtime of several formats, each of which says `in_vllm`.

`benchmarks/vllm_loaders.py` checks this against its loaders. What is said of its kernels comes from
its source.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxoff.core.filemap import read_mapped
from jaxoff.formats.base import Format, Grids
from jaxoff.formats.registry import FORMATS, formats_for
from jaxoff.models.architecture import Architecture
from jaxoff.models.chain import StageChain
from jaxoff.models.names import kernel_of
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.grids.fp8 import BLOCK, FP8
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mxfp4 import MXFP4

_MARLIN_GROUP_SIZES = (None, 32, 64, 128)
_NEGATIVE_SCALES = (
    "with VLLM_MARLIN_INPUT_DTYPE=int8, negative scales give garbage without an error. For that "
    "setting, quantize with --positive-scales"
)
_MXFP4_ACTIVATIONS = (
    "on Blackwell, MXFP4 runs with 4-bit activations, which this model was not fitted or scored "
    "with. To keep them at 16 bits, serve it with --linear-backend marlin"
)


class _Fault(NamedTuple):
    reason: str
    remedy: str


def obstacle(architecture: Architecture, grids: Grids, chosen: Format) -> str | None:
    """Why vLLM does not run the export packed, and the remedy if there is one."""
    served = [each for each in formats_for(architecture) if each.in_vllm]
    if not architecture.torch_class.loaders.vllm or not served:
        return f"jaxoff writes no packed {architecture.model_type} model that it reads"
    if architecture.torch_class.kind or not architecture.causal:
        return "only for causal language models is it known to read these exports"
    unread = {grid.kind for grid in grids.values()}
    for each in FORMATS.values():
        if each.in_vllm:
            unread = each.foreign_kinds(unread)
    if unread:
        return (
            f"jaxoff writes no file for it with the grid {min(unread)}. Use a recipe such as "
            "W4A16 or NVFP4A16"
        )
    if not chosen.in_vllm:
        remedy = f"it needs --format {served[0].name}"
        if served[0].vllm_widths:
            remedy += f", with symmetric {_widths_of(served[0])} bits"
        return remedy
    if fault := _fault(architecture.chain, grids):
        return f"{fault.reason}. {fault.remedy}"
    if chosen.vllm_widths and not all(
        grid.symmetric and grid.bits in chosen.vllm_widths for grid in grids.values()
    ):
        widths = _widths_of(chosen)
        others = "".join(f", or --format {each.name}" for each in served if not each.vllm_widths)
        return (
            f"it reads {chosen.name} only at symmetric {widths} bits. Use --symmetric with --bits "
            f"{widths}{others}"
        )
    return None


def note(
    architecture: Architecture, grids: Grids, chosen: Format, positive_scales: bool
) -> str | None:
    """What a plan says of vLLM, if anything."""
    if reason := obstacle(architecture, grids, chosen):
        return f"no: {reason}"
    notes = []
    if any(map(_gains_activations, grids.values())):
        notes.append(_MXFP4_ACTIVATIONS)
    if any(map(_is_slow, grids.values())):
        notes.append(
            "not all by Marlin, its fast kernel. For that, use --bits 4 or 8 with the default grid"
        )
    if not positive_scales and any(map(_has_signed_int8_path, grids.values())):
        notes.append(_NEGATIVE_SCALES)
    return "; ".join(notes) or None


def caveats(architecture: Architecture, grids: Grids, fetch: Callable[[str], Any]) -> list[str]:
    """What a model card says of vLLM. `fetch` gives a leaf by name."""
    if fault := _fault(architecture.chain, grids):
        return [f"Do not serve this model with vLLM: {fault.reason}."]
    found = []
    if any(map(_gains_activations, grids.values())):
        found.append(f"In vLLM {_MXFP4_ACTIVATIONS}.")
    for layer, grid in grids.items():
        if _has_signed_int8_path(grid):
            scales = np.float32(read_mapped(fetch(kernel_of(layer)).scales))
            if (scales < 0).any():
                found.append(f"Some scales of this model are negative. In vLLM {_NEGATIVE_SCALES}.")
                break
    return found


def _fault(chain: StageChain, grids: Grids) -> _Fault | None:
    """Why its loaders refuse or misread these grids, on any card from Ampere on."""
    if split := split_fusion(chain, grids):
        reason = f"it fuses {_listed(split)}, and needs one grid for them"
        return _Fault(reason, "Give them the same --rule")
    if _loses_dense_experts(chain, grids):
        reason = "it passes over the experts that stay dense, without an error"
        return _Fault(reason, "Let no rule skip them")
    if layer := _first_split_block(chain, grids):
        reason = f"it fuses {layer}, whose outputs do not fill whole FP8 blocks"
        return _Fault(reason, "Use FP8_DYNAMIC")
    for grid in dict.fromkeys(grids[layer] for layer in chain.expert_layers if layer in grids):
        if fault := _experts_fault(grid):
            return fault
    return None


def _loses_dense_experts(chain: StageChain, grids: Grids) -> bool:
    """Dense experts are stacked as `gate_up_proj`, for transformers.

    vLLM knows that name only in families whose experts have a `gate_proj`.
    """
    if chain.experts is None or "gate_proj" in chain.experts.readers:
        return False
    return not chain.expert_layers <= grids.keys()


def _first_split_block(chain: StageChain, grids: Grids) -> str | None:
    """A layer whose last block of FP8 scales would reach into the next that is fused with it."""
    for layers in chain.layers_by_input:
        *followed, last = layers
        if last.endswith("k_proj"):
            followed.append(last)  # Keys that also serve as values are loaded a second time.
        for layer in followed:
            grid = grids.get(layer)
            is_in_blocks = grid is not None and grid.kind == FP8.kind and grid.group_size
            if is_in_blocks and chain.shapes[kernel_of(layer)][1] % BLOCK:
                return layer
    return None


def _experts_fault(grid: Grid) -> _Fault | None:
    if grid.activation_bits:
        return None
    if grid.kind == FP8.kind:
        return _Fault("it takes FP8 experts only with FP8 activations", "Add --activation-bits 8")
    if grid.kind != IntGrid.kind:
        return None
    if grid.bits == 8 and not grid.symmetric:
        return _Fault(
            "it has no kernel for asymmetric 8-bit experts", "Use --symmetric with a --group-size"
        )
    if grid.group_size is None:
        # Only Marlin takes them, at 4 and 8 bits, and on Hopper it prefers another kernel.
        return _Fault(
            "it takes experts with one scale for each output only at some widths and on some cards",
            "Give a --group-size, such as 128",
        )
    return None


def split_fusion(chain: StageChain, grids: Grids) -> list[str]:
    """The first layers that vLLM would fuse into one, and that are not all on one grid."""
    for layers in chain.layers_by_input:
        if len({grids.get(layer) for layer in layers}) > 1:
            return layers
    return []


def _is_slow(grid: Grid) -> bool:
    """Whether it is an integer grid of weights alone that Marlin does not take."""
    if grid.kind != IntGrid.kind or grid.activation_bits:
        return False
    has_width = grid.bits == 4 or (grid.bits == 8 and grid.symmetric)
    return not has_width or grid.group_size not in _MARLIN_GROUP_SIZES


def _gains_activations(grid: Grid) -> bool:
    """It has one scheme for MXFP4, whatever the config says of the activations."""
    return grid.kind == MXFP4.kind and not grid.activation_bits


def _has_signed_int8_path(grid: Grid) -> bool:
    """Marlin rounds activations to int8 only beside 4-bit weights.

    Of those, only the symmetric grid has scales with a sign.
    """
    return grid.kind == IntGrid.kind and grid.bits == 4 and grid.symmetric


def _widths_of(served: Format) -> str:
    return " or ".join(map(str, served.vllm_widths))


def _listed(layers: list[str]) -> str:
    return ", ".join(dict.fromkeys(layer.rpartition(".")[2] for layer in layers))
