"""FP8 scales for a server's KV cache.

They are among a model's carried tensors, for compressed-tensors alone.
"""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from jaxoff.core.errors import JaxoffWarning
from jaxoff.models.architecture import Architecture
from jaxoff.models.loaders import ONE_HEAD_DIM

SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}
TENSORS = {"keys": "self_attn.k_scale", "values": "self_attn.v_scale"}
_KEY_LAYERS = {"self_attn.k_proj", "self_attn.qkv_proj"}
# Other programs also store those of the queries and the scores, or put them on the projections.
_ROUNDING = re.compile(
    r".*\.((self_)?attn|attention|[qkv]+_proj)\.(q|k|v|kv|prob)_(scale|zero_point)"
)


def cache_scales_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(tuple(TENSORS.values()))]


def is_for_rounding_attention(name: str) -> bool:
    """Whether a tensor only tells a server how to round what attention reads."""
    return _ROUNDING.fullmatch(name) is not None


def scales_to_carry(quantization: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    """Those of a packed source, if they mean what an export would say of them."""
    scheme = quantization.get("kv_cache_scheme")
    if not scheme:
        return []
    if isinstance(scheme, Mapping) and SCHEME.items() <= (SCHEME | dict(scheme)).items():
        return cache_scales_in(names)
    message = (
        "The model's kv_cache_scheme is not FP8 with one fixed scale a tensor. Exports leave it "
        "out, so their cache is not quantized."
    )
    warnings.warn(message, JaxoffWarning, stacklevel=1)
    return []


def cached_blocks(architecture: Architecture) -> list[str]:
    """Their prefixes.

    Empty if a block's attention keeps something else than keys and values of its own.
    """
    blocks = [
        stage
        for stage in architecture.chain.blocks
        if any(x.startswith("self_attn.") for x in stage.blueprint.layers)
    ]
    is_plain = all(_KEY_LAYERS.intersection(stage.blueprint.layers) for stage in blocks)
    return [stage.prefix for stage in blocks] if is_plain else []


def config_for_scales(architecture: Architecture, config: dict[str, Any]) -> dict[str, Any]:
    """compressed-tensors asks the config for a head's width, which no scale of ours depends on."""
    if not architecture.torch_class.loaders.heads_differ:
        return config
    if architecture.torch_class.multimodal:
        return config | {"text_config": config["text_config"] | {ONE_HEAD_DIM: True}}
    return config | {ONE_HEAD_DIM: True}
