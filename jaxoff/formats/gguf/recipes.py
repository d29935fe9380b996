"""The type that llama.cpp gives each tensor under each recipe. A file of that name may be no larger
than these make it.

They are those of llama.cpp's build 9222. Where an importance matrix changes a type, the smaller one
stands here.
"""

from jaxoff.formats.gguf.blocks import grid_of_type
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import layer_of
from jaxoff.quant.grids.base import Grid

_TYPES = ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")
_SHORT_ROWS = {
    "Q2_K": "IQ4_NL",
    "Q3_K": "IQ4_NL",
    "IQ4_XS": "IQ4_NL",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
# Each type's squared error on bell-shaped weights, over that of Q4_0.
RELATIVE_ERRORS = {
    **{"Q2_K": 9.2, "Q3_K": 2.9, "IQ4_XS": 0.75, "IQ4_NL": 0.73, "Q4_K": 0.72},
    **{"Q5_0": 0.25, "Q5_K": 0.18, "Q5_1": 0.17, "Q6_K": 0.04, "Q8_0": 0.004},
}


def types_to_choose_from(recipe: str | None) -> tuple[str, ...]:
    """From the smallest on.

    People take Q4_0 and Q8_0 for their kernels, and some back ends are slow on IQ4_XS.
    """
    if recipe in ("Q4_0", "Q8_0"):
        return ()
    return tuple(name for name in _TYPES if name != "IQ4_XS" or recipe in (None, name))


def fitting_grid(type_name: str, rows: int) -> Grid | None:
    """That type, or the one that llama.cpp falls back on for such rows.

    None if no type fits them.
    """
    grids = map(grid_of_type, (type_name, _SHORT_ROWS.get(type_name, type_name)))
    return next((grid for grid in grids if rows % grid.block_rows == 0), None)


def llama_cpp_types(architecture: Architecture, recipe: str) -> dict[str, str]:
    """By layer and by table, before `fitting_grid`."""
    plain = recipe[:4] if "_K" in recipe else recipe
    names = {each: tensor_name(architecture, each) for each in architecture.chain.layers}
    kinds = {name: name.rpartition(".")[2] for name in names.values()}
    values = [name for name, kind in kinds.items() if kind.endswith(_VALUES)]
    block_of = {
        layer: index
        for index, stage in enumerate(architecture.chain.blocks)
        for layer in stage.layers
    }
    has_eight_experts = (
        architecture.chain.experts is not None and architecture.chain.experts.count == 8
    )
    sharing = architecture.sizes.heads // getattr(
        architecture.chain.blocks[0].blueprint.spec, "kv_heads", architecture.sizes.heads
    )

    def raised_type(layer: str) -> str | None:
        kind = kinds[names[layer]]
        if has_eight_experts and kind.endswith((*_VALUES, "attn_k")):
            return "Q8_0"
        if kind.endswith(_VALUES):
            return _value_type(recipe, values.index(names[layer]), len(values), sharing)
        if kind.startswith("ffn_down"):
            return _down_type(recipe, block_of[layer], len(architecture.chain.blocks))
        if kind == "attn_output" and has_eight_experts:
            return None if recipe in ("Q3_K_L", "Q4_0", "Q6_K", "Q8_0") else "Q5_K"
        return (
            {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K", "Q3_K_L": "Q5_K"}.get(recipe)
            if kind == "attn_output"
            else None
        )

    head = "Q8_0" if recipe == "Q8_0" else "Q6_K"
    tables = {
        layer_of(name): head if name == architecture.head.name else plain
        for name in architecture.chain.tables
    }
    return {layer: raised_type(layer) or plain for layer in architecture.chain.layers} | tables


def _value_type(recipe: str, index: int, count: int, sharing: int) -> str | None:
    """`sharing` is the number of query heads for each head of values."""
    return {
        "Q2_K": "Q4_K" if sharing >= 4 else "Q3_K",
        "Q3_K_M": "Q5_K" if index < 2 else "Q4_K",
        "Q3_K_L": "Q5_K",
        **dict.fromkeys(("IQ4_NL", "IQ4_XS"), "Q5_K" if sharing >= 4 else None),
        "Q4_K_S": "Q5_K" if index < 4 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(index, count) else None),
    }.get(recipe)


def _down_type(recipe: str, index: int, count: int) -> str | None:
    return {
        "Q2_K": "Q3_K",
        "Q3_K_M": "Q5_K" if index < count // 16 else "Q4_K",
        "Q3_K_L": "Q5_K",
        "Q4_K_S": "Q5_K" if index < count // 8 else None,
        **dict.fromkeys(("Q4_K_M", "Q5_K_M"), "Q6_K" if _is_favoured(index, count) else None),
    }.get(recipe)


def _is_favoured(index: int, count: int) -> bool:
    """The first eighth of the blocks, the last, and every third between."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
