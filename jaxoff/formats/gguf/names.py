"""llama.cpp's names for our leaves."""

from jaxoff.formats.gguf.descriptions import description_of
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import matrix_of


def tensor_name(architecture: Architecture, layer: str) -> str:
    """Without ".weight", for a key of `grids`. A block's experts share it.

    gpt-oss's fused layer becomes two tensors of one type, and this is the first.
    """
    return tensor_names(architecture, matrix_of(layer))[0].removesuffix(".weight")


def tensor_names(architecture: Architecture, leaf: str) -> tuple[str, ...]:
    """The full names of a leaf's tensors. Several share the leaf's outputs equally."""
    description = description_of(architecture)
    if in_block := description.locate(leaf):
        prefix, key = in_block
        table = description.names
    else:
        prefix = ""
        key = leaf
        table = {**description.outer_names, "lm_head": "output"}
    suffix = ""
    if key not in table:
        key, _, part = key.rpartition(".")
        suffix = ".bias" if part == "bias" else ".weight"
    names = table[key]
    if isinstance(names, str):
        names = (names,)
    return tuple(prefix + name + suffix for name in names)
