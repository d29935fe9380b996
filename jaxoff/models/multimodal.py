"""Checkpoints in which the language model is one tower among others.

Its leaves have the names of a plain one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from jaxoff.core.errors import JaxoffError
from jaxoff.core.model_classes import class_name_in
from jaxoff.models.names import Renames

# From transformers' names in memory, and from both kinds in checkpoints.
IN_LANGUAGE_MODEL: Renames = (
    (r"^(model\.)?language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?(language|text)_model\.(model\.)?", "model."),
)
# By kind of data, a pattern that is found in the names of the layers that only such data passes.
TOWERS = {"images": r"vision|visual|image|video", "audio": r"audio|speech"}
_SHARED_KEYS = ("dtype", "torch_dtype", "eos_token_id")  # A config may give these for all towers.


@dataclass(frozen=True, eq=False)
class Multimodal:
    """A subclass that sets `model_type` goes in the file of its language model's family."""

    model_type: ClassVar[str]
    torch_class: ClassVar[str]
    text_type: ClassVar[str]  # where `text_config` names none
    text_module: ClassVar[str] = "language_model"  # the language model's name in the class
    tied_by_default: ClassVar[bool] = True
    written_names: ClassVar[Renames] = ()
    auto_suffix: ClassVar[str] = "ForImageTextToText"

    config: dict[str, Any]

    def text_config(self) -> dict[str, Any]:
        if (name := class_name_in(self.config)) not in ("", self.torch_class):
            raise JaxoffError(
                f"The class {name!r} is not supported. Supported: {self.torch_class}."
            )
        if not isinstance(given := self.config.get("text_config"), Mapping):
            raise JaxoffError(
                f"The model's config has text_config={given!r}; expected the language model's "
                "config."
            )
        tied = self.config.get("tie_word_embeddings", self.tied_by_default)
        return {
            "model_type": self.text_type,
            **given,
            "tie_word_embeddings": tied,
            "architectures": None,
        }


def language_model_config(multimodal: Multimodal | None, config: dict[str, Any]) -> dict[str, Any]:
    """The config of the language model alone, from a whole one of the class `multimodal`."""
    if multimodal is None:
        return config
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    return replace(multimodal, config=config).text_config() | shared


class LanguageModelFirst(Multimodal):
    """Published with the whole of a language model, and its head, under `language_model`."""

    written_names = (
        (r"^model\.language_model\.", "language_model.model."),
        (r"^lm_head\.", "language_model.lm_head."),
    )


def tower_key(name: str) -> str:
    """Without the parts of the name in which checkpoints and transformers' versions differ."""
    return name.removeprefix("model.").replace(".vision_model.", ".")
