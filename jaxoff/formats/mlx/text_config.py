"""The config of a language model alone."""

from typing import Any

from jaxoff.models.multimodal import Multimodal

# A multimodal config may give these for all its towers.
_SHARED_KEYS = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id")


def language_model_config(multimodal: Multimodal | None, config: dict[str, Any]) -> dict[str, Any]:
    """`config` is a whole config.json, whose class `multimodal` is."""
    if multimodal is None:
        return config
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    return type(multimodal)(config).text_config() | shared
