"""llama.cpp's names for our leaves."""

from jaxoff.formats.gguf.families import family_of
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import matrix_of


def tensor_name(architecture: Architecture, layer: str) -> str:
    """Without ".weight", for a key of `grids`. A block's experts share it.

    gpt-oss's fused layer becomes two tensors of one type, and this is the first.
    """
    return tensor_names(architecture, leaf_of(layer))[0].removesuffix(".weight")


def leaf_of(layer: str) -> str:
    return matrix_of(layer)


def tensor_names(architecture: Architecture, leaf: str) -> tuple[str, ...]:
    """In full. Several tensors share the leaf's outputs equally."""
    family = family_of(architecture)
    prefix, key = family.locate(leaf) or ("", leaf)
    table = family.names if prefix else family.outer_names | {"lm_head": "output"}
    module, _, part = key.rpartition(".")
    found, suffix = (
        (table[key], "")
        if key in table
        else (table[module], ".bias" if part == "bias" else ".weight")
    )
    return tuple(prefix + name + suffix for name in ((found,) if isinstance(found, str) else found))
