"""The type that llama.cpp gives each tensor under each recipe. A file of that name may be no larger
than these make it.

They are those of llama.cpp's build 9222. Where an importance matrix changes a type, the smaller one
stands here.
"""

from typing import NamedTuple

from jaxoff.core.errors import JaxoffError
from jaxoff.formats.gguf.blocks import grid_of_type
from jaxoff.formats.gguf.layout import block_span
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import layer_of
from jaxoff.quant.grids.base import Grid

_CODEBOOK_TYPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
_PLAIN_TYPES = ("Q2_K", "Q3_K", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")
# Q2_K and Q3_K are no smaller than IQ2_S and IQ3_S, and have more error.
_ALL_TYPES = (*_CODEBOOK_TYPES, "IQ4_XS", *_PLAIN_TYPES[2:])
_SHORT_ROWS = {
    **dict.fromkeys((*_CODEBOOK_TYPES, "Q2_K", "Q3_K", "IQ4_XS"), "IQ4_NL"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_LEAST_RECIPES = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS")
_LOW_RECIPES = (*_LEAST_RECIPES, "IQ2_S", "IQ2_M")
# The type of most layers, where a recipe's name does not start with it.
_MOST_LAYERS = {
    **{"IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S"},
    "MXFP4_MOE": "Q8_0",
}
# Each type's squared error on bell-shaped weights, over that of Q4_0. Those of the codebooks are
# as the solve leaves them, since it gains less there.
RELATIVE_ERRORS = {
    **{"IQ1_S": 28.5, "IQ1_M": 24.3, "IQ2_XXS": 15.2, "IQ2_XS": 11.5, "IQ2_S": 8.0},
    **{"Q2_K": 9.2, "IQ3_XXS": 4.4, "IQ3_S": 2.35, "Q3_K": 2.9},
    **{"IQ4_XS": 0.75, "IQ4_NL": 0.73, "Q4_K": 0.72},
    **{"Q5_0": 0.25, "Q5_K": 0.18, "Q5_1": 0.17, "Q6_K": 0.04, "Q8_0": 0.004},
}


def types_to_choose_from(recipe: str | None) -> tuple[str, ...]:
    """From the smallest on.

    People take Q4_0, Q8_0 and MXFP4 for their kernels, so those recipes have no choice. Some back
    ends are slow on the IQ types with super-blocks. A recipe may take them only if it has one in
    llama.cpp. A size, for which `recipe` is None, may take all.
    """
    if recipe in ("Q4_0", "Q8_0", "MXFP4_MOE"):
        return ()
    if recipe is None or (recipe.startswith("IQ") and recipe != "IQ4_NL"):
        return _ALL_TYPES
    return _PLAIN_TYPES


def check_suits(architecture: Architecture, recipe: str) -> None:
    """Raises if no layer could have the type that gives the recipe its name and its size."""
    if recipe == "MXFP4_MOE" and not architecture.chain.experts:
        raise JaxoffError(
            "The recipe MXFP4_MOE is for routed experts, and this model has none. It would be Q8_0."
        )
    type_name = _MOST_LAYERS.get(recipe, recipe)
    if type_name not in _CODEBOOK_TYPES:
        return
    spans = sorted({block_span(architecture, layer) for layer in architecture.chain.layers})
    block = grid_of_type(type_name).block_rows
    if all(span % block for span in spans):
        raise JaxoffError(
            f"The recipe {recipe} needs rows of a multiple of {block} weights, and this model's "
            f"have {', '.join(map(str, spans))}. The smallest recipe for such rows is IQ4_NL."
        )


def fitting_grid(type_name: str, rows: int) -> Grid | None:
    """That type, or the one that llama.cpp falls back on for such rows.

    None if no type fits them.
    """
    grids = map(grid_of_type, (type_name, _SHORT_ROWS.get(type_name, type_name)))
    return next((grid for grid in grids if rows % grid.block_rows == 0), None)


class _Place(NamedTuple):
    """A tensor's number among those of its kind, and how many there are."""

    number: int
    total: int

    def is_in_first(self, share: int) -> bool:
        return self.number < self.total // share

    @property
    def is_outer(self) -> bool:
        """In the first eighth or the last."""
        return self.is_in_first(8) or self.number >= 7 * self.total // 8

    @property
    def is_favoured(self) -> bool:
        """Outer, or one of every three between."""
        return self.is_outer or (self.number - self.total // 8) % 3 == 2


class _Traits(NamedTuple):
    """What of a model llama.cpp's rules ask about."""

    experts: int
    shares_values: bool  # among four query heads or more


def llama_cpp_types(architecture: Architecture, recipe: str) -> dict[str, str]:
    """By layer and by table, before `fitting_grid`."""
    chain = architecture.chain
    plain = recipe[:4] if "_K" in recipe else _MOST_LAYERS.get(recipe, recipe)
    names = {layer: tensor_name(architecture, layer) for layer in chain.layers}
    values = [name for name in dict.fromkeys(names.values()) if name.endswith(_VALUES)]
    heads = architecture.sizes.heads
    value_heads = getattr(chain.blocks[0].blueprint.spec, "kv_heads", heads)
    traits = _Traits(chain.experts.count if chain.experts else 0, heads >= 4 * value_heads)
    special_type = _low_type if recipe in _LOW_RECIPES else _special_type
    types = {}
    for index, stage in enumerate(chain.blocks):
        for layer in stage.layers:
            name = names[layer]
            place = _Place(index, len(chain.blocks))
            if name in values:
                place = _Place(values.index(name), len(values))
            types[layer] = special_type(recipe, name.rpartition(".")[2], place, traits) or plain
    for name in chain.tables:
        if name == architecture.head.name:
            types[layer_of(name)] = _head_type(recipe, architecture.width)
        else:
            types[layer_of(name)] = _embedding_type(recipe) or plain
    return types


def _head_type(recipe: str, width: int) -> str:
    if recipe in ("Q8_0", "MXFP4_MOE") or width % grid_of_type("Q6_K").block_rows:
        return "Q8_0"
    return "Q5_K" if recipe in (*_LOW_RECIPES, "IQ3_XXS") else "Q6_K"


def _embedding_type(recipe: str) -> str | None:
    if recipe in _LEAST_RECIPES:
        return "Q2_K"
    return "IQ3_S" if recipe in (*_LOW_RECIPES, "IQ3_XXS") else None


def _low_type(recipe: str, kind: str, place: _Place, traits: _Traits) -> str | None:
    """The type of a tensor that does not take the recipe's plain one, up to IQ2_M."""
    raised = "Q2_K" if recipe in _LEAST_RECIPES else "IQ3_S"
    if kind.endswith(_VALUES):
        return "Q4_K" if traits.shares_values or traits.experts >= 4 else raised
    if kind.startswith("ffn_down"):
        return raised if place.is_in_first(8) else None
    if traits.experts == 8:
        return {"attn_k": "Q4_K", "attn_output": "Q5_K"}.get(kind)
    if kind == "attn_output":
        return {"IQ1_S": "IQ2_XXS", "IQ1_M": "IQ2_XXS", "IQ2_S": raised, "IQ2_M": raised}.get(
            recipe
        )
    return None


def _special_type(recipe: str, kind: str, place: _Place, traits: _Traits) -> str | None:
    """The type of a tensor that does not take the recipe's plain one, above IQ2_M."""
    if recipe == "MXFP4_MOE":
        return "MXFP4" if kind.endswith("_exps") else None
    if traits.experts == 8 and kind.endswith((*_VALUES, "attn_k")):
        return "Q8_0"
    if kind.endswith(_VALUES):
        return _value_type(recipe, place, traits)
    if kind.startswith("ffn_down"):
        return _down_type(recipe, place, traits)
    if kind == "attn_output":
        return _output_type(recipe, traits)
    if kind in ("attn_q", "attn_k"):
        return {"IQ3_XXS": "IQ2_S", "IQ3_XS": "IQ3_XXS"}.get(recipe)
    is_inner_mlp = kind.startswith(("ffn_gate", "ffn_up")) and not place.is_outer
    return "IQ3_XXS" if recipe == "IQ3_XS" and is_inner_mlp else None


def _value_type(recipe: str, place: _Place, traits: _Traits) -> str | None:
    if traits.shares_values and recipe in ("Q2_K_S", "Q2_K", "IQ3_XXS", "IQ3_XS", "IQ3_S"):
        return "Q4_K"
    if traits.shares_values and recipe in ("IQ4_NL", "IQ4_XS"):
        return "Q5_K"
    return {
        "Q2_K": "Q3_K",
        "IQ3_M": "Q4_K",
        "Q3_K_M": "Q5_K" if place.number < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if place.number < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if place.is_favoured else None),
    }.get(recipe)


def _down_type(recipe: str, place: _Place, traits: _Traits) -> str | None:
    is_early = place.is_in_first(8)
    return {
        "Q2_K_S": "Q4_K" if is_early else None,
        "Q2_K": "Q3_K",
        "IQ3_M": "Q4_K" if is_early or (traits.experts == 8 and place.is_favoured) else None,
        "Q3_K_M": "Q5_K" if place.is_in_first(16) else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if is_early else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if place.is_favoured else None),
    }.get(recipe)


def _output_type(recipe: str, traits: _Traits) -> str | None:
    if traits.experts == 8:
        return None if recipe in ("Q2_K_S", "Q3_K_L", "Q4_0", "Q6_K", "Q8_0") else "Q5_K"
    return {
        "Q2_K": "Q3_K",
        "IQ3_XXS": "IQ3_S",
        "IQ3_M": "Q4_K",
        "Q3_K_M": "Q4_K",
        "Q3_K_L": "Q5_K",
    }.get(recipe)
