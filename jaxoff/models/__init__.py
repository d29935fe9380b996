"""Flax NNX modules that mirror Hugging Face's, and the `Architecture` that chains them.

Of this package only `LanguageModel` is public.
"""

from collections.abc import Mapping
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.families.gpt2 import GPT2
from jaxoff.models.families.llama import Llama, Mistral, Qwen2, Qwen3
from jaxoff.models.families.t5 import T5
from jaxoff.models.language_model import LanguageModel

__all__ = ["LanguageModel"]

_FAMILIES = {family.model_type: family for family in (Llama, Mistral, Qwen2, Qwen3, GPT2, T5)}


def architecture_for(config: Mapping[str, Any], own_head: bool = False) -> Architecture:
    """`own_head`: the weights hold a head of their own. That counts for more than the config's tying."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise JaxoffError(f"The model_type {model_type!r} is not supported. Supported: {', '.join(_FAMILIES)}.")
    try:
        return _FAMILIES[model_type](config, own_head)
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise JaxoffError(f"The model's config has a value of the wrong kind: {error}.") from error
