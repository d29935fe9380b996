"""The JSON files beside a model's weights, which people edit by hand."""

import json
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from jaxoff.core.errors import JaxoffError

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NUMBERS = (*_SAMPLING, "model_max_length")


def read_settings_file(name: str, holder: str, data: bytes) -> Any:
    """Its content. A value that a runtime would fail on, or pass over, is refused.

    `holder` is how messages call the file.
    """
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise JaxoffError(f"{holder} cannot be read: it is not valid JSON ({error}).") from error
    if name == "modules.json":
        if not isinstance(content, list):
            raise JaxoffError(f"{holder} cannot be read: it is not a JSON list.")
    elif not isinstance(content, dict):
        raise JaxoffError(f"{holder} cannot be read: it is not a JSON object.")
    elif name in ("generation_config.json", "tokenizer_config.json"):
        check_numbers(holder, content)
    return content


def check_numbers(holder: str, settings: Mapping[str, Any]) -> None:
    """A stop token whose id is text would stop nothing."""
    for key, value in settings.items():
        if value is None:
            continue
        if key in _NUMBERS and not isinstance(value, int | float):
            raise JaxoffError(f"{holder} has {key}={value!r}; expected a number.")
        if key in _SAMPLING and not abs(value) < 2**31:
            raise JaxoffError(f"{holder} has {key}={value!r}; expected a number below 2**31.")
        if key == "do_sample" and value not in (False, True):
            raise JaxoffError(f"{holder} has {key}={value!r}; expected true or false.")
        if key in ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"):
            ids = value if isinstance(value, list) else [value]
            if not all(isinstance(token, Integral) for token in ids):
                raise JaxoffError(f"{holder} has {key}={value!r}; expected whole numbers.")
