"""Rotary position embeddings, with the scalings and the spellings of Hugging Face configs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    # Two scalings change their frequencies once a sequence is longer than `short_length`.
    short_length: int = 0
    long_frequencies: tuple[float, ...] | None = None
    dynamic_factor: float | None = None
    # The channels that turn together are neighbours, and not half a head apart.
    interleaved: bool = False
    # That it was made from.
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    def rotate(self, x: jax.Array, positions: jax.Array, length: jax.Array) -> jax.Array:
        """x: [batch, length, heads, head_dim]. `length` is each sequence's so far, [batch].

        Channels beyond the frequencies' stay as they are.
        """
        angles = (positions[:, :, None] * self._frequencies(length[:, None, None]))[:, :, None]
        # As one table behind a barrier, or XLA would compute them again for each head.
        cos, sin = jax.lax.optimization_barrier(
            self.amplitude * jnp.stack([jnp.cos(angles), jnp.sin(angles)])
        )
        turned, rest = jnp.split(x, [2 * len(self.frequencies)], axis=-1)
        first, second = (
            (turned[..., ::2], turned[..., 1::2])
            if self.interleaved
            else jnp.split(turned, 2, axis=-1)
        )
        return jnp.concatenate(
            [first * cos - second * sin, second * cos + first * sin, rest], axis=-1
        )

    def _frequencies(self, length: jax.Array) -> jax.Array:
        frequencies = jnp.array(self.frequencies, jnp.float32)
        if self.long_frequencies is not None:
            return jnp.where(
                length > self.short_length, jnp.array(self.long_frequencies), frequencies
            )
        if self.dynamic_factor is not None:
            growth = 1 + self.dynamic_factor * (jnp.maximum(length / self.short_length, 1) - 1)
            return frequencies / growth ** jnp.linspace(0, 1, len(frequencies))
        return frequencies


def rope_settings(config: Mapping[str, Any], max_positions: int) -> dict[str, Any]:
    """In one spelling, with the "kind" of scaling and the "original" context."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {"rope_theta": config.get("rope_theta", 10000.0), "max_positions": max_positions}
    settings |= {key: value for key, value in given.items() if value is not None}
    key = "original_max_position_embeddings"
    settings["original"] = config.get(key) or settings.get(key, max_positions)
    return settings | {"kind": settings.get("rope_type", settings.get("type", "default"))}


def rope_from_config(
    config: Mapping[str, Any], head_dim: int, max_positions: int, partial: bool = False
) -> Rope:
    """`partial`: the family can turn only a part of each head, in transformers too."""
    settings = rope_settings(config, max_positions)
    kind = settings["kind"]
    if kind not in _SCALINGS:
        raise JaxoffError(
            f"The RoPE type {kind!r} is not supported. Supported: {', '.join(_SCALINGS)}."
        )
    share = settings.setdefault("partial_rotary_factor", config.get("partial_rotary_factor") or 1)
    if not 0 < share <= 1 or (share != 1 and not partial and kind != "proportional"):
        raise JaxoffError(
            f"The model's config sets partial_rotary_factor to {share}, which this family cannot "
            "take."
        )
    channels = head_dim if kind == "proportional" else int(head_dim * share)
    plain = float(settings["rope_theta"]) ** -(np.arange(0, channels, 2) / channels)
    try:
        return replace(_SCALINGS[kind](plain, settings), settings=settings)
    except KeyError as missing:
        raise JaxoffError(
            f"The model's config has RoPE type {kind!r} but lacks its {missing}."
        ) from None


def _floats(values: np.ndarray) -> tuple[float, ...]:
    return tuple(values.tolist())


def _llama3(plain: np.ndarray, settings: Mapping[str, Any]) -> Rope:
    turns = settings["original"] * plain / (2 * math.pi)
    kept = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    return Rope(_floats(plain * (kept + (1 - kept) / settings["factor"])))


def _stretch(settings: Mapping[str, Any]) -> float:
    return settings.get("factor", settings["max_positions"] / settings["original"])


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(plain: np.ndarray, settings: Mapping[str, Any]) -> Rope:
    factor = _stretch(settings)

    def pair_with(turns: float) -> float:
        """The index of the pair that turns so often over the original context."""
        return len(plain) * math.log(
            settings["original"] / (2 * math.pi * turns), settings["rope_theta"]
        )

    first = pair_with(settings.get("beta_fast") or 32)
    last = pair_with(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(plain) - 1)
    stretched = np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
    own = settings.get("mscale")
    overall = settings.get("mscale_all_dim")
    gain = yarn_gain(factor)
    if own and overall:
        gain = yarn_gain(factor, own) / yarn_gain(factor, overall)
    amplitude = settings.get("attention_factor", gain)
    return Rope(_floats(plain * (1 - stretched + stretched / factor)), amplitude)


def _longrope(plain: np.ndarray, settings: Mapping[str, Any]) -> Rope:
    amplitude = math.sqrt(1 + math.log(max(_stretch(settings), 1), settings["original"]))
    return Rope(
        _floats(plain / settings["short_factor"]),
        settings.get("attention_factor", amplitude),
        short_length=settings["original"],
        long_frequencies=_floats(plain / settings["long_factor"]),
    )


def _proportional(plain: np.ndarray, settings: Mapping[str, Any]) -> Rope:
    """The whole head's frequencies, of which the slowest are 0."""
    turns = np.arange(len(plain)) < int(settings["partial_rotary_factor"] * len(plain))
    return Rope(_floats(plain * turns / settings.get("factor", 1)))


def config_by_layer_type(
    config: Mapping[str, Any], layer_type: str, theta: float
) -> dict[str, Any]:
    """For a family with a RoPE for each type of layer.

    The older `rope_scaling` is for full attention alone.
    """
    own = (config.get("rope_parameters") or {}).get(layer_type) or {}
    scaling = (config.get("rope_scaling") or {}) if layer_type == "full_attention" else {}
    return {"rope_theta": theta, "rope_parameters": own | scaling}


_SCALINGS: dict[str, Callable[[np.ndarray, Mapping[str, Any]], Rope]] = {
    "default": lambda plain, _: Rope(_floats(plain)),
    "linear": lambda plain, settings: Rope(_floats(plain / settings["factor"])),
    "dynamic": lambda plain, settings: Rope(
        _floats(plain), short_length=settings["max_positions"], dynamic_factor=settings["factor"]
    ),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
