"""Flax NNX modules that mirror Hugging Face's, and the `Architecture` that chains them.

`LanguageModel` is public.
"""

from jaxoff.models.language_model import LanguageModel

__all__ = ["LanguageModel"]
