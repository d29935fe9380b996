"""Checkpoints that come with code for their model. jaxoff never runs it, so it cannot tell what the
code computes.
"""

import warnings
from collections.abc import Mapping
from typing import Any

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.models.families import architecture_for
from jaxoff.models.torch_class import TorchClass


def check_own_code(
    config: Mapping[str, Any], holder: str, ignore_code: bool, is_export: bool = False
) -> None:
    """Raise if the model may be something else than the built-in class of its `model_type`.

    Args:
        holder: says in messages where the config is from.
        ignore_code: the user has said that it is that class.
        is_export: jaxoff wrote it, and so has taken it for that class before.
    """
    classes = own_classes(config)
    if not classes or ignore_code:
        return
    built_in = architecture_for(config).torch_class
    if is_export or _are_adopted(classes, built_in):
        message = f"{_found(holder, classes[0])} It is taken for transformers' {built_in.name}."
        warnings.warn(message, JaxoffWarning, stacklevel=1)
        return
    raise own_code_error(holder, classes[0], built_in.name)


def own_code_error(holder: str, own_class: str, stock_class: str) -> JaxoffError:
    return JaxoffError(
        f"{_found(holder, own_class)} If that code computes what transformers' {stock_class} "
        "does, pass --ignore-code (ignore_code=True). Any other model would come out wrong."
    )


def _found(holder: str, own_class: str) -> str:
    return f"{holder} has code of its own ({own_class}, in auto_map), which jaxoff never runs."


def own_classes(config: Mapping[str, Any]) -> list[str]:
    """A multimodal model may have code for one tower alone."""
    classes = []
    for part in (config, config.get("text_config")):
        if isinstance(part, Mapping) and isinstance(part.get("auto_map"), Mapping):
            entries = part["auto_map"].items()
            classes += [str(name) for key, name in entries if key.startswith("AutoModel")]
    return classes


def _are_adopted(classes: list[str], built_in: TorchClass) -> bool:
    """Whether these are the classes that transformers has since taken in, under the same names."""
    family = built_in.family
    names = {family.name_of(kind) for kind in (None, *family.others)}
    return built_in.loaders.came_as_own_code and all(
        name.rpartition(".")[2] in names for name in classes
    )
