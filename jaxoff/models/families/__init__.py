"""A file for each family, with all that jaxoff knows of it: its blocks, its config, its loaders
and its names in each format. A class that sets `model_type` is found here by that alone.
"""

from collections.abc import Mapping
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.core.plugins import classes_in, descendants
from jaxoff.models.architecture import Architecture
from jaxoff.models.multimodal import Multimodal
from jaxoff.models.parts.sublayer import Block

FAMILIES = classes_in(__name__, "model_type")


# Each name by which users know a block, and our class for it.
BLOCK_CLASSES = {
    name: block.__name__
    for block in descendants(Block)
    for name in (block.__name__, *vars(block).get("aliases", ()))
}


def architecture_for(config: Mapping[str, Any], own_head: bool = False) -> Architecture:
    """`own_head`: the weights hold a head of their own.

    That counts for more than the config's tying.
    """
    try:
        if not issubclass(family := _family_of(config), Multimodal):
            return family(config, own_head).architecture()
        text_config = (multimodal := family(dict(config))).text_config()
        return _family_of(text_config)(text_config, own_head, multimodal).architecture()
    except JaxoffError:
        raise
    except (TypeError, ValueError, AttributeError, ArithmeticError, LookupError) as error:
        raise JaxoffError(f"The model's config has a value of the wrong kind: {error}.") from error


def is_built_in(config: Mapping[str, Any]) -> bool:
    """A multimodal model's class and its language model must be built in too."""
    try:
        if issubclass(family := _family_of(config), Multimodal):
            _family_of(family(dict(config)).text_config())
    except JaxoffError:
        return False
    return True


def _family_of(config: Mapping[str, Any]) -> Any:
    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in FAMILIES:
        return FAMILIES[model_type]
    raise JaxoffError(
        f"The model_type {model_type!r} is not built in. Those are: {', '.join(sorted(FAMILIES))}. "
        "`jaxoff quantize` and jaxoff_torch.quantize take any model that transformers runs."
    )
