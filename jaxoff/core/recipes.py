"""The names by which people ask for a grid or a whole model, and the settings that a recipe stands
for.
"""

from typing import Any

GRID_NAMES = (
    *("int", "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", "q4_1", "q5_1"),
    *("fp8", "nvfp4", "mxfp4", "nf4"),
)
GGUF_RECIPES = (
    *("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "IQ4_XS", "IQ4_NL", "Q4_0", "Q4_K_S", "Q4_K_M"),
    *("Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"),
)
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
RECIPES: dict[str, dict[str, Any]] = {
    name: {"recipe": name, "format": "gguf"} for name in GGUF_RECIPES
} | {
    name: settings | {"format": "compressed-tensors"} for name, settings in _SERVER_RECIPES.items()
}
EFFICIENTQAT = "EFFICIENTQAT"
