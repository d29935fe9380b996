"""RoPE, between transformers' `rope_parameters` and GGUF.

GGUF has keys for linear scaling and YaRN. Every other scaling is a tensor, by which each frequency
is divided.
"""

import math
from typing import Any

import numpy as np

from jaxoff.formats.gguf.metadata import Entries, Metadata, UnsupportedError
from jaxoff.models.parts.rope import Rope, rope_from_config

DIVISORS = "rope_freqs.weight"
SHORT = "rope_factors_short.weight"
LONG = "rope_factors_long.weight"
ORIGINAL = "rope.scaling.original_context_length"
AMPLITUDE = "rope.scaling.attn_factor"
_STILL = 1e30  # the divisor of a pair of channels that does not turn
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope_entries(rope: Rope) -> Entries:
    settings = rope.settings
    kind = rope.settings["kind"]
    entries: Entries = {"rope.dimension_count": 2 * len(rope.frequencies)}
    entries["rope.freq_base"] = float(settings["rope_theta"])
    if kind not in ("linear", "yarn", "longrope"):
        return entries
    entries |= {"rope.scaling.type": kind, ORIGINAL: int(settings["original"])}
    factor = float(settings.get("factor", settings["max_positions"] / settings["original"]))
    if kind != "longrope":
        entries["rope.scaling.factor"] = factor
    amplitude = rope.amplitude / (yarn_gain(factor) if kind == "yarn" else 1)
    return entries if math.isclose(amplitude, 1, rel_tol=1e-6) else entries | {AMPLITUDE: amplitude}


def rope_vectors(rope: Rope) -> dict[str, np.ndarray]:
    if rope.long_frequencies is not None:
        return {
            LONG: divisors_of(rope, rope.long_frequencies),
            SHORT: divisors_of(rope, rope.frequencies),
        }
    return (
        {DIVISORS: divisors_of(rope, rope.frequencies)}
        if rope.settings["kind"] in ("llama3", "proportional")
        else {}
    )


def divisors_of(rope: Rope, frequencies: tuple[float, ...]) -> np.ndarray:
    plain = float(rope.settings["rope_theta"]) ** -(np.arange(len(frequencies)) / len(frequencies))
    return (plain / np.maximum(frequencies, plain / _STILL)).astype(np.float32)


def yarn_gain(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def rope_parameters(metadata: Metadata, head_dim: int) -> dict[str, Any]:
    """What llama.cpp computes from the keys and the tensors."""
    channels = metadata.size("rope.dimension_count", head_dim, least=2, most=head_dim)
    plain = plain_rope(metadata.number("rope.freq_base", 1e4))
    if channels != head_dim:  # transformers rounds the product down
        share = channels / head_dim
        plain["partial_rotary_factor"] = (
            share if int(share * head_dim) == channels else (channels + 0.5) / head_dim
        )
    kind = metadata.text("rope.scaling.type", "linear")
    amplitude = metadata.number(AMPLITUDE, 1.0)
    factor = (
        1.0
        if kind == "none"
        else metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1.0))
    )
    context = metadata.size("context_length", most=2**31)
    original = {
        "original_max_position_embeddings": metadata.size(ORIGINAL, 0, least=0, most=2**31)
        or context
    }
    if kind not in ("none", "linear", "yarn", "longrope") or (
        metadata.vectors and (factor != 1 or kind == "yarn")
    ):
        raise UnsupportedError(
            f"its RoPE scaling, {kind!r} with these settings, is not one that transformers has"
        )
    if any(
        each.shape != (channels // 2,) or not (each > 0).all() for each in metadata.vectors.values()
    ):
        raise UnsupportedError(f"its RoPE's divisors are not {channels // 2} positive numbers")
    if (
        DIVISORS in metadata.vectors
        and amplitude == 1
        and (named := _named_scaling(plain, metadata.vectors[DIVISORS]))
    ):
        return named
    if metadata.vectors:
        short, long = (
            metadata.vectors.get(DIVISORS, metadata.vectors.get(name)) for name in (SHORT, LONG)
        )
        if short is None or long is None:
            raise UnsupportedError(f"it has only one of {SHORT} and {LONG}")
        factors = {
            "short_factor": short.tolist(),
            "long_factor": long.tolist(),
            "attention_factor": amplitude,
        }
        return plain | original | factors | {"rope_type": "longrope"}
    if kind == "yarn":
        gain = {} if amplitude == 1 else {"attention_factor": amplitude * yarn_gain(factor)}
        return plain | original | gain | {"rope_type": "yarn", "factor": factor}
    check_no_amplitude(metadata)
    return plain if factor == 1 else plain | {"rope_type": "linear", "factor": factor}


def plain_rope(theta: float) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": theta}


def check_no_amplitude(metadata: Metadata) -> None:
    if metadata.number(AMPLITUDE, 1.0) != 1:
        raise UnsupportedError(
            "llama.cpp and transformers apply the attention factor of its RoPE scaling differently"
        )


def _named_scaling(plain: dict[str, Any], divisors: np.ndarray) -> dict[str, Any] | None:
    """Llama 3's or Gemma 4's, if it has these divisors."""
    share = float((divisors < _STILL / 2).mean())
    llama3 = _LLAMA3 | {
        "factor": round(float(divisors.max()), 4) or 1,
        "original_max_position_embeddings": 8192,
    }
    proportional = {"rope_type": "proportional", "partial_rotary_factor": share or 1}
    for candidate in (plain, plain | llama3, plain | proportional) if len(plain) == 2 else ():
        rope = rope_from_config({"rope_parameters": candidate}, 2 * len(divisors), 1)
        if np.allclose(divisors_of(rope, rope.frequencies), divisors, rtol=1e-5):
            return candidate
    return None
