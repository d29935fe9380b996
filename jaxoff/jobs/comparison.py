"""Whether figures of two models on the same token ids can be compared."""

import warnings

import numpy as np

from jaxoff.core.errors import JaxoffError, JaxoffWarning
from jaxoff.data.inputs import check_token_ids
from jaxoff.data.samples import Samples
from jaxoff.models.text_model import TextModel

_PROBED_SAMPLES = 4


def check_same_tokens(
    samples: Samples, first: tuple[str, TextModel], second: tuple[str, TextModel]
) -> None:
    """`samples` were made for the first of these named models.

    Raise if their ids are other text to the second.
    """
    name, params = first
    other_name, other = second
    if type(params.text_side.task) is not type(other.text_side.task):
        raise JaxoffError(
            f"Of {name} and {other_name} only one has an encoder, so they predict different tokens."
        )
    ids = np.unique(
        np.concatenate([samples.columns[key].ravel() for key in ("input_ids", "labels")]).clip(0)
    )
    if params.assets.tokenizer_digest != other.assets.tokenizer_digest:
        if params.assets.has_tokenizer and other.assets.has_tokenizer:
            _check_tokenizers(samples, ids, first, second)
        else:
            lacking = other_name if params.assets.has_tokenizer else name
            _warn(
                f"There is no tokenizer with {lacking}, so nothing shows that the models share "
                "their token ids."
            )
    check_token_ids(ids, other.text_side, f"For {other_name}, the data")


def _check_tokenizers(
    samples: Samples, ids: np.ndarray, first: tuple[str, TextModel], second: tuple[str, TextModel]
) -> None:
    """Their files differ, as they do after a conversion, so their behaviour is compared."""
    names = f"{first[0]} and {second[0]}"
    ours = first[1].assets.tokenizer
    theirs = second[1].assets.tokenizer
    # Chat models rename the tokens that their base keeps in reserve.
    renamed = ours.added_tokens_decoder.keys() & theirs.added_tokens_decoder.keys()
    known = min(len(ours), len(theirs))
    for token in (token for token in ids.tolist() if token < known and token not in renamed):
        if (text := ours.decode([token])) != (other_text := theirs.decode([token])):
            raise JaxoffError(
                f"The tokenizers of {names} differ: token {token} is {text!r} and {other_text!r}. "
                "Their perplexities and KL cannot be compared. Compare them with --tasks."
            )
    texts = ours.batch_decode(
        samples.columns["input_ids"][:_PROBED_SAMPLES], skip_special_tokens=True
    )
    if (
        ours(texts, add_special_tokens=False).input_ids
        != theirs(texts, add_special_tokens=False).input_ids
    ):
        _warn(
            f"The tokenizers of {names} split text differently. Both models are given the tokens "
            f"of {first[0]}."
        )


def _warn(message: str) -> None:
    warnings.warn(message, JaxoffWarning, stacklevel=1)
