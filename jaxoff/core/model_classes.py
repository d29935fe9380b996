"""transformers' classes of one family, which differ in what follows the last norm.

It needs no JAX, since `jaxoff_torch.load` shares it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ModelClass:
    suffix: str  # of its name, after the family's
    auto_suffix: str  # after "AutoModel"
    peft_type: str


BARE = ModelClass("Model", "", "FEATURE_EXTRACTION")
ENCODER = ModelClass("EncoderModel", "ForTextEncoding", "FEATURE_EXTRACTION")
SEQUENCE_CLASSIFIER = ModelClass(
    "ForSequenceClassification", "ForSequenceClassification", "SEQ_CLS"
)
TOKEN_CLASSIFIER = ModelClass("ForTokenClassification", "ForTokenClassification", "TOKEN_CLS")
CLASSIFIERS = (SEQUENCE_CLASSIFIER, TOKEN_CLASSIFIER)


def class_name_in(config: Mapping[str, Any]) -> str:
    names = config.get("architectures")
    return str(names[0]) if names and isinstance(names, list | tuple) else ""


def class_in(config: Mapping[str, Any]) -> ModelClass | None:
    """None for a language model, and for a name that says nothing."""
    name = class_name_in(config)
    found = next(
        (each for each in (*CLASSIFIERS, ENCODER, BARE) if name.endswith(each.suffix)), None
    )
    # Such as GPT2LMHeadModel and Qwen2ForRewardModel.
    return None if found is BARE and ("Head" in name or "For" in name) else found
