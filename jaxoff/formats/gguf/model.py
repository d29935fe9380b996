"""A Llama's sizes and RoPE in GGUF's terms. Keys are the names of `GGUFWriter`'s methods, without `add_`."""

from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.parts.rope import rope_settings

_PLAIN_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def gguf_architecture(architecture: Architecture) -> str:
    return architecture.model_type if architecture.model_type.startswith("qwen") else "llama"


def model_metadata(architecture: Architecture) -> dict[str, Any]:
    """Raises for a model that llama.cpp would compute otherwise."""
    specs: list[Any] = [stage.blueprint.spec for stage in architecture.blocks]
    spec = specs[0]
    if spec.activation not in ("silu", "swish") or (spec.qk_norm and spec.qkv_bias):
        raise JaxoffError(
            "The format 'gguf' cannot hold this model: llama.cpp has another activation, or no such biases."
        )
    return (
        {
            # llama.cpp has no sliding window for these models, and within one window none is needed.
            "context_length": min([architecture.max_positions, *(each.window for each in specs if each.window)]),
            "vocab_size": spec.vocab_size,
            "embedding_length": spec.width,
            "block_count": len(specs),
            "feed_forward_length": spec.mlp_width,
            "head_count": spec.heads,
            "head_count_kv": spec.kv_heads,
            "key_length": spec.head_dim,
            "value_length": spec.head_dim,
            "layer_norm_rms_eps": spec.epsilon,
            "rope_dimension_count": spec.head_dim,
        }
        | _rope(architecture)
        | ({} if architecture.causal else {"causal_attention": False})
    )


def rope_divisors(architecture: Architecture) -> np.ndarray | None:
    """llama3's scaling is a tensor, by which each frequency is divided."""
    settings = rope_settings(architecture.config, architecture.max_positions)
    if settings["kind"] != "llama3":
        return None
    scaled = np.array(architecture.blocks[0].blueprint.spec.rope.frequencies)  # type: ignore[attr-defined]
    return (float(settings["rope_theta"]) ** -(np.arange(len(scaled)) / len(scaled)) / scaled).astype(np.float32)


def _rope(architecture: Architecture) -> dict[str, Any]:
    settings = rope_settings(architecture.config, architecture.max_positions)
    kind, metadata = settings["kind"], {"rope_freq_base": float(settings["rope_theta"])}
    if kind == "default" or (kind == "llama3" and gguf_architecture(architecture) == "llama"):
        return metadata
    plain = all(settings.get(key, value) == value for key, value in _PLAIN_YARN.items())
    if kind not in ("linear", "yarn") or not plain or "factor" not in settings:
        raise JaxoffError(f"The format 'gguf' cannot hold this model's RoPE scaling, {kind!r} with these settings.")
    scaling = {"type": kind, "factor": float(settings["factor"]), "orig_ctx_len": settings["original"]}
    return metadata | {f"rope_scaling_{key}": value for key, value in scaling.items()}
