"""RoPE in the older keys of a config, which are the only ones that most of mlx-lm's models read."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from jaxoff.models.parts.rope import Rope, yarn_gain

ALL_SCALINGS = ("linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
ORIGINAL_LENGTH = "original_max_position_embeddings"
_OUR_OWN_SETTINGS = ("kind", "original", "max_positions")


def rope_parameters(rope: Rope) -> dict[str, Any]:
    """All the settings, spelled so that transformers and mlx-lm both understand them."""
    settings = rope.settings
    kind = settings["kind"]
    entry = {key: value for key, value in settings.items() if key not in _OUR_OWN_SETTINGS}
    entry |= {"rope_type": kind, "type": kind, "rope_theta": float(settings["rope_theta"])}
    if kind in ("llama3", "yarn", "longrope"):
        entry[ORIGINAL_LENGTH] = settings["original"]
    if kind == "yarn":
        entry.setdefault("factor", settings["max_positions"] / settings["original"])
        entry |= _amplitude_as_mscale(rope.amplitude, entry)
    return entry


def older_keys(rope: Rope) -> dict[str, Any]:
    parameters = rope_parameters(rope)
    scaling = None if parameters["type"] == "default" else parameters
    return {"rope_theta": parameters["rope_theta"], "rope_scaling": scaling}


def as_computed(parameters: Mapping[str, Any], scalings: Collection[str]) -> dict[str, Any]:
    """The settings of the RoPE that a model of mlx-lm, which has `scalings`, makes of these."""
    kind = parameters["type"]
    if kind not in scalings:
        return {**parameters, "rope_type": "default"}
    # It always rounds the ends of YaRN's ramp.
    computed = {key: value for key, value in parameters.items() if key != "truncate"}
    if kind == "longrope":
        computed["short_factor"] = computed["long_factor"]
        computed.pop("factor", None)
        computed.pop("attention_factor", None)
    return computed


def _amplitude_as_mscale(amplitude: float, yarn: Mapping[str, Any]) -> dict[str, float]:
    """mlx-lm passes over `attention_factor`, and takes the ratio of two gains in its place."""
    factor = yarn["factor"]
    divisor = yarn_gain(factor, yarn.get("mscale_all_dim", 0))
    if factor <= 1 or math.isclose(yarn_gain(factor, yarn.get("mscale", 1)) / divisor, amplitude):
        return {}
    mscale = (amplitude * divisor - 1) / (yarn_gain(factor) - 1)
    return {"attention_factor": amplitude, "mscale": mscale}
