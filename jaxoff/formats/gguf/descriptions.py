"""Finding what a family says of its GGUF file, which stands with it in `models/families/`."""

from jaxoff.core.plugins import descendants
from jaxoff.models import families  # noqa: F401 - Importing it defines the descriptions.
from jaxoff.models.architecture import Architecture
from jaxoff.models.gguf.description import GGUFDescription
from jaxoff.models.gguf.metadata import Metadata, UnsupportedError

# Each comes after its base.
_DESCRIPTIONS = [kind() for kind in descendants(GGUFDescription) if "name" in vars(kind)]
READ_NAMES = sorted({description.name for description in _DESCRIPTIONS})


def is_described(architecture: Architecture) -> bool:
    return any(description.holds(architecture) for description in _DESCRIPTIONS)


def description_of(architecture: Architecture) -> GGUFDescription:
    for description in reversed(_DESCRIPTIONS):
        if description.holds(architecture):
            return description
    raise UnsupportedError(
        f"jaxoff knows no architecture of llama.cpp for a {architecture.model_type} model"
    )


def description_in(name: str, metadata: Metadata) -> GGUFDescription:
    """The description of a file whose architecture has this name, one of `READ_NAMES`."""
    for description in reversed(_DESCRIPTIONS):
        if description.name == name and description.reads(metadata):
            return description
    raise UnsupportedError(f"jaxoff knows no family for this kind of {name}")
