"""The class of transformers that a model is, among those of its family."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import ModelClass, class_name_in
from jaxoff.models.loaders import Loaders
from jaxoff.models.multimodal import Multimodal


@dataclass(frozen=True)
class ClassNames:
    """What transformers calls the classes of a family that jaxoff supports.

    Attributes:
        language_model: the name of the language model's class.
        stem: what the other names start with. It is empty if they start as that one does.
        others: the other classes.
    """

    language_model: str
    stem: str
    others: tuple[ModelClass, ...]

    def name_of(self, kind: ModelClass | None) -> str:
        """None stands for the language model."""
        if kind is None:
            return self.language_model
        stem = self.stem or re.split("For|LMHead", self.language_model)[0]
        return stem + kind.suffix

    def unsupported_error(self, config: Mapping[str, Any]) -> JaxoffError:
        supported = ", ".join(map(self.name_of, (None, *self.others)))
        return JaxoffError(
            f"The class {class_name_in(config)!r} is not supported. Supported: {supported}."
        )


@dataclass(frozen=True)
class TorchClass:
    """Formats go by this, and never by the name of a family.

    Attributes:
        name: its name in transformers.
        auto_suffix: what follows "AutoModel" in the name of the class that loads it.
        kind: which of the family's classes it is, or None for the language model.
        classifier: the name of a classifier's last layer.
        multimodal: the class that holds this language model beside other towers.
        loaders: what other programs make of the family.
        family: the names of all the family's classes.
    """

    name: str
    auto_suffix: str
    kind: ModelClass | None
    classifier: str | None
    multimodal: Multimodal | None
    loaders: Loaders
    family: ClassNames
