"""All that the reading of text needs to know of a model, whichever library computes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from jaxoff.models.assets import Assets
from jaxoff.models.positions import Positions
from jaxoff.models.tasks import CausalLM


@dataclass(frozen=True)
class TextSide:
    """
    Attributes:
        class_name: the model's in transformers, for messages.
        writes_text: it can go on from a first token.
        settings: the entries of its config, among which are the ids of its special tokens.
    """

    class_name: str
    task: CausalLM
    vocab_size: int
    width: int
    positions: Positions
    predicts_tokens: bool
    writes_text: bool
    settings: Mapping[str, Any]


class TextModel(Protocol):
    @property
    def assets(self) -> Assets: ...

    @property
    def text_side(self) -> TextSide: ...


def special_tokens(model: TextModel, key: str) -> tuple[int, ...]:
    """The ids under `key`, such as "eos_token_id", in the generation config or else the model's."""
    value = model.assets.generation_setting(key)
    return token_ids_in(model, model.text_side.settings.get(key) if value is None else value)


def token_ids_in(model: TextModel, value: Any) -> tuple[int, ...]:
    """Of a config's entry, which may be one id, several or none: those that the model has."""
    ids = value if isinstance(value, list) else [value]
    vocab_size = model.text_side.vocab_size
    return tuple(token for token in ids if isinstance(token, int) and 0 <= token < vocab_size)


def first_token(model: TextModel) -> int:
    """What a document starts with. Models without a BOS saw documents joined by their EOS."""
    return (*special_tokens(model, "bos_token_id"), *special_tokens(model, "eos_token_id"), 0)[0]


def decoder_start(model: TextModel) -> int:
    return (
        *special_tokens(model, "decoder_start_token_id"),
        *special_tokens(model, "pad_token_id"),
        0,
    )[0]
