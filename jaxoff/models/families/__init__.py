"""A file for each family. A class that sets `model_type` is found here by that alone."""

from collections.abc import Mapping
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.core.plugins import classes_in
from jaxoff.models.architecture import Architecture
from jaxoff.models.parts.sublayer import Block

_FAMILIES = classes_in(__name__, "model_type")
# Each name by which users know a block, and our class for it.
BLOCK_CLASSES = {name: block.__name__ for block in Block.__subclasses__() for name in (block.__name__, *block.aliases)}


def architecture_for(config: Mapping[str, Any], own_head: bool = False) -> Architecture:
    """`own_head`: the weights hold a head of their own. That counts for more than the config's tying."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise JaxoffError(f"The model_type {model_type!r} is not supported. Supported: {', '.join(_FAMILIES)}.")
    try:
        return _FAMILIES[model_type](config, own_head)
    except (TypeError, ValueError, AttributeError, ArithmeticError, IndexError) as error:
        raise JaxoffError(f"The model's config has a value of the wrong kind: {error}.") from error
