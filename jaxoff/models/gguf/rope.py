"""RoPE, between transformers' `rope_parameters` and GGUF.

GGUF has keys for linear scaling and YaRN. Every other scaling is a tensor, by which each frequency
is divided.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxoff.models.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.models.parts.rope import Rope, rope_from_config, yarn_gain

DIVISORS = "rope_freqs.weight"
SHORT = "rope_factors_short.weight"
LONG = "rope_factors_long.weight"
ALL_SCALINGS = (DIVISORS, LONG, SHORT)
ORIGINAL = "rope.scaling.original_context_length"
AMPLITUDE = "rope.scaling.attn_factor"
_STILL = 1e30  # the divisor of a pair of channels that does not turn
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope_entries(rope: Rope) -> Entries:
    settings = rope.settings
    kind = settings["kind"]
    entries: Entries = {
        "rope.dimension_count": 2 * len(rope.frequencies),
        "rope.freq_base": float(settings["rope_theta"]),
    }
    if kind not in ("linear", "yarn", "longrope"):
        return entries
    entries["rope.scaling.type"] = kind
    entries[ORIGINAL] = int(settings["original"])
    factor = scaling_factor(rope)
    if kind != "longrope":
        entries["rope.scaling.factor"] = factor
    amplitude = rope.amplitude
    if kind == "yarn":
        amplitude /= yarn_gain(factor)  # llama.cpp applies that gain by itself.
    if not math.isclose(amplitude, 1, rel_tol=1e-6):
        entries[AMPLITUDE] = amplitude
    return entries


def scaling_factor(rope: Rope) -> float:
    """By how much a scaling stretches the context."""
    settings = rope.settings
    return float(settings.get("factor", settings["max_positions"] / settings["original"]))


def rope_vectors(rope: Rope) -> dict[str, np.ndarray]:
    if rope.long_frequencies is not None:
        return {
            LONG: divisors_of(rope, rope.long_frequencies),
            SHORT: divisors_of(rope, rope.frequencies),
        }
    if rope.settings["kind"] in ("llama3", "proportional"):
        return {DIVISORS: divisors_of(rope, rope.frequencies)}
    return {}


def divisors_of(rope: Rope, frequencies: tuple[float, ...]) -> np.ndarray:
    plain = float(rope.settings["rope_theta"]) ** -(np.arange(len(frequencies)) / len(frequencies))
    return (plain / np.maximum(frequencies, plain / _STILL)).astype(np.float32)


def rope_parameters(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    """What llama.cpp computes from the keys and the tensors, in transformers' terms."""
    channels = metadata.size("rope.dimension_count", head_dim, least=2, most=head_dim)
    plain = plain_rope(metadata.number("rope.freq_base", 1e4))
    if channels != head_dim:
        share = channels / head_dim
        if int(share * head_dim) != channels:  # transformers rounds the product down.
            share = (channels + 0.5) / head_dim
        plain["partial_rotary_factor"] = share
    kind = metadata.text("rope.scaling.type", "linear")
    amplitude = metadata.number(AMPLITUDE, 1.0)
    factor = 1.0
    if kind != "none":
        factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0))
    context = metadata.size("context_length", most=2**31)
    original_length = metadata.size(ORIGINAL, 0, least=0, most=2**31) or context
    original = {"original_max_position_embeddings": original_length}
    vectors = metadata.vectors
    scales_twice = bool(vectors) and (factor != 1 or kind == "yarn")
    if kind not in ("none", "linear", "yarn", "longrope") or scales_twice:
        raise UnsupportedError(
            f"its RoPE scaling, {kind!r} with these settings, is not one that transformers has"
        )
    if any(each.shape != (channels // 2,) or not (each > 0).all() for each in vectors.values()):
        raise UnsupportedError(f"its RoPE's divisors are not {channels // 2} positive numbers")
    if vectors:
        if DIVISORS in vectors and amplitude == 1:
            named = _named_scaling(plain, vectors[DIVISORS])
            if named is not None:
                return named
        return plain | original | _longrope(vectors, amplitude)
    if kind == "yarn":
        yarn = plain | original
        if amplitude != 1:
            yarn["attention_factor"] = amplitude * yarn_gain(factor)
        return yarn | {"rope_type": "yarn", "factor": factor}
    check_no_amplitude(metadata)
    if factor == 1:
        return plain
    return plain | {"rope_type": "linear", "factor": factor}


def _longrope(vectors: Mapping[str, np.ndarray], amplitude: float) -> dict[str, Any]:
    """LongRoPE takes any divisors, so it also stands for a scaling that has no name."""
    short = vectors.get(DIVISORS, vectors.get(SHORT))
    long = vectors.get(DIVISORS, vectors.get(LONG))
    if short is None or long is None:
        raise UnsupportedError(f"it has only one of {SHORT} and {LONG}")
    return {
        "short_factor": short.tolist(),
        "long_factor": long.tolist(),
        "attention_factor": amplitude,
        "rope_type": "longrope",
    }


def plain_rope(theta: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}


def check_no_amplitude(metadata: Metadata) -> None:
    if metadata.number(AMPLITUDE, 1.0) != 1:
        raise UnsupportedError(
            "llama.cpp and transformers apply the attention factor of its RoPE scaling differently"
        )


def _named_scaling(plain: dict[str, Any], divisors: np.ndarray) -> dict[str, Any] | None:
    """Llama 3's scaling or Gemma 4's, if it has these divisors."""
    if "partial_rotary_factor" in plain:
        return None
    share = float((divisors < _STILL / 2).mean())
    llama3 = _LLAMA3 | {
        "factor": round(float(divisors.max()), 4) or 1,
        "original_max_position_embeddings": 8192,
    }
    proportional = {"rope_type": "proportional", "partial_rotary_factor": share or 1}
    for candidate in (plain, plain | llama3, plain | proportional):
        rope = rope_from_config({"rope_parameters": candidate}, 2 * len(divisors), 1)
        if np.allclose(divisors_of(rope, rope.frequencies), divisors, rtol=1e-5):
            return candidate
    return None
