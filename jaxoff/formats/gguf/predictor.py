"""The layer that predicts a further token, which llama.cpp drafts with, as one more block.

jaxoff does not run it, so it is rounded without data. The model checks every draft, so this can
cost some speed, and never changes the text.
"""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.carried import as_ordinary
from jaxoff.formats.expert_layouts import split_experts
from jaxoff.formats.gguf.blocks import ggml_type, row_bytes, to_blocks
from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.formats.gguf.layout import FilledSlot, Slot, slots_of
from jaxoff.formats.gguf.recipes import fitting_grid
from jaxoff.formats.tensor_files import LazyTensor
from jaxoff.models.architecture import Architecture
from jaxoff.models.families import architecture_for
from jaxoff.models.gguf.description import Predictor
from jaxoff.models.gguf.metadata import UnsupportedError
from jaxoff.models.names import scale_of, torch_name
from jaxoff.models.params import FLOATS, Params, checked_leaves, grids_of, model_dtype
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, is_published, pack_latent

# The MLP or the routed experts are nearly all of its bytes. The rest serves every token.
_MLP = re.compile(r".*\.ffn_(gate|up|down)(_exps)?\.weight")
_MLP_TYPE = "Q4_K"
_OTHER_TYPE = "Q8_0"


def predictor_slots(params: Params) -> list[FilledSlot]:
    """Empty if there is no such layer that llama.cpp takes. A dense model's stays dense."""
    try:
        found = _find(params)
    except UnsupportedError:
        return []
    if not found:
        return []
    dtype = model_dtype(params.architecture, checked_leaves(params))
    is_quantized = bool(grids_of(params))
    filled = []
    for slot, tensors in found:
        sources = [as_ordinary(tensor, dtype) for tensor in tensors]
        type_name = _MLP_TYPE if _MLP.fullmatch(slot.names[0]) else _OTHER_TYPE
        grid = fitting_grid(type_name, slot.span)
        if grid is None or slot.needs_float32 or not is_quantized:
            filled.append(FilledSlot(slot, sources, None))
        else:
            blocks = [_as_blocks(slot.names[0], source, grid) for source in sources]
            filled.append(FilledSlot(slot, blocks, ggml_type(grid)))
    return filled


def predictor_caveats(params: Params) -> list[str]:
    try:
        _find(params)
    except UnsupportedError as reason:
        return [f"The GGUF export leaves out the layer that predicts a further token: {reason}."]
    return []


def _find(params: Params) -> list[tuple[Slot, list[Any]]]:
    """Each of the block's slots, with the checkpoint's tensors for it."""
    architecture = params.architecture
    predictor = description_of(architecture).predictor(architecture)
    if predictor is None:
        return []
    carried = params.assets.tensors
    if not any(name.startswith(predictor.block) for name in carried):
        return []
    try:
        tensors = split_experts(architecture.chain, carried)
    except JaxoffError as error:
        raise UnsupportedError(str(error).rstrip(".")) from None
    return [
        (slot, [_checked(tensors, name, slot) for name in slot.leaves])
        for slot in _slots(architecture, predictor)
    ]


def _slots(architecture: Architecture, predictor: Predictor) -> list[Slot]:
    """They have the checkpoint's names of tensors for leaves."""
    depth = len(architecture.chain.blocks)
    deeper = architecture_for(
        architecture.text_config | predictor.config | {"num_hidden_layers": depth + 1}
    )
    prefix = f"{deeper.chain.blocks[-1].prefix}."
    slots = []
    for slot in slots_of(deeper):
        if slot.leaves[0].startswith(prefix):
            names = (predictor.block + torch_name(x).removeprefix(prefix) for x in slot.leaves)
            slots.append(Slot(slot.names, tuple(names), slot.is_stacked, slot.shape, slot.change))

    width = architecture.width
    for name, module in predictor.modules.items():
        is_norm = name.endswith("norm")
        shape = (width,) if is_norm else (width, 2 * width)
        leaf = scale_of(module) if is_norm else module
        change = description_of(architecture).change(architecture, leaf)
        slots.append(
            Slot((f"blk.{depth}.nextn.{name}.weight",), (f"{module}.weight",), False, shape, change)
        )
    return slots


def _checked(tensors: Mapping[str, Any], name: str, slot: Slot) -> Any:
    if (tensor := tensors.get(name)) is None:
        raise UnsupportedError(f"the checkpoint has no {name}")
    if tuple(tensor.shape) != slot.shape:
        raise UnsupportedError(f"{name} has the shape {tensor.shape}, and not {slot.shape}")
    if not is_published(tensor) and tensor.dtype.name not in FLOATS:
        raise UnsupportedError(f"{name} has the dtype {tensor.dtype}")
    return tensor


def _as_blocks(name: str, source: LazyTensor, grid: Grid) -> LazyTensor:
    outputs, inputs = source.shape

    def make() -> np.ndarray:
        return to_blocks(name, _rounded(np.array(source.make()).T, grid))

    return LazyTensor((outputs, row_bytes(grid, inputs)), np.uint8, make)


@partial(jax.jit, static_argnums=1)
def _rounded(kernel: jax.Array, grid: Grid) -> QArray:
    """With the scales that leave the least error, where all inputs count alike."""
    kernel = kernel.astype(jnp.float32)
    alike = jnp.ones(len(kernel))
    return pack_latent(grid.latent_at(kernel, grid.search(kernel, alike), alike), grid)
