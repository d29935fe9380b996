"""The names by which people ask for a grid, a format or a whole model.

They are here, apart from what they name, so that the command checks and lists them without JAX.
"""

from pathlib import Path
from typing import Any

from jaxoff.core.plugins import names_in

_KINDS = names_in(Path(__file__).parents[1] / "quant" / "grids", "kind")
# The encodings of published models can only be read, and MLX's grids come with its format.
_UNLISTED = ("published_", "mlx_")
# `register_grid` appends to this list.
GRID_NAMES = [
    "int",
    *(kind for kind in _KINDS if kind != "int" and not kind.startswith(_UNLISTED)),
]
# Each is a module or a package of `jaxoff.formats`. "auto" asks them in this order.
FORMAT_NAMES = (
    "dense",
    "compressed-tensors",
    "gptq",
    "gguf",
    "mlx",
    "bitsandbytes",
    "flax",
)
GGUF_RECIPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "Q2_K_S", "Q2_K"),
    *("IQ3_XXS", "IQ3_XS", "IQ3_S", "IQ3_M", "Q3_K_S", "Q3_K_M", "Q3_K_L"),
    *("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M", "MXFP4_MOE"),
    *("Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
# A mix is a recipe under which a format gives each layer its grid. This has each mix's format.
MIX_FORMATS = dict.fromkeys(GGUF_RECIPES, "gguf")
# In these, several sizes stand in one folder. The first goes by recipes, the second by widths.
RECIPE_LADDER = "gguf"
WIDTH_LADDER = "mlx"
_SERVER_RECIPES: dict[str, dict[str, Any]] = {
    "W4A16": {"bits": 4},
    "W8A16": {},
    "W8A8": {"activation_bits": 8},
    "FP8_DYNAMIC": {"grid": "fp8", "activation_bits": 8},
    "FP8_BLOCK": {"grid": "fp8", "group_size": 128, "activation_bits": 8},
    "NVFP4A16": {"grid": "nvfp4"},
    "NVFP4": {"grid": "nvfp4", "activation_bits": 4},
    "MXFP4A16": {"grid": "mxfp4"},
    "MXFP4": {"grid": "mxfp4", "activation_bits": 4},
}
# The fields of `Config` that each recipe stands for.
RECIPES: dict[str, dict[str, Any]] = {
    **{name: {"recipe": name, "format": format} for name, format in MIX_FORMATS.items()},
    **{name: fields | {"format": "compressed-tensors"} for name, fields in _SERVER_RECIPES.items()},
}
EFFICIENTQAT = "EFFICIENTQAT"
