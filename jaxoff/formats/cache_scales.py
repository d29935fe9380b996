"""FP8 scales for a server's KV cache.

They are among a model's carried tensors, for compressed-tensors alone.
"""

from collections.abc import Iterable

from jaxoff.models.architecture import Architecture

SCHEME = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "tensor", "dynamic": False}
TENSORS = {"keys": "self_attn.k_scale", "values": "self_attn.v_scale"}
_KEY_LAYERS = {"self_attn.k_proj", "self_attn.qkv_proj"}


def cache_scales_in(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.endswith(tuple(TENSORS.values()))]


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
    return (
        [stage.prefix for stage in blocks]
        if is_plain and not architecture.torch_class.multimodal
        else []
    )
