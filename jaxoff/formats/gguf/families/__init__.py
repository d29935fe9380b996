"""A class for each architecture of llama.cpp. One that sets `name` is found here by that alone."""

from jaxoff.core.plugins import classes_in
from jaxoff.formats.gguf.families.base import Family
from jaxoff.formats.gguf.metadata import UnsupportedError
from jaxoff.models.architecture import Architecture

FAMILIES: dict[str, Family] = {name: kind() for name, kind in classes_in(__name__, "name").items()}


def family_of(architecture: Architecture) -> Family:
    for family in FAMILIES.values():
        if family.holds(architecture):
            return family
    raise UnsupportedError(
        f"jaxoff knows no architecture of llama.cpp for a {architecture.model_type} model"
    )
