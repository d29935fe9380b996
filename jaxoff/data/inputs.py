"""Checks of the token ids and batches that callers pass in."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.models.architecture import Architecture
from jaxoff.models.params import Params
from jaxoff.models.positions import Positions
from jaxoff.models.tasks import COLUMNS, IGNORED, Batch
from jaxoff.models.text_model import TextSide, decoder_start, special_tokens


def check_token_ids(ids: np.ndarray, model: Architecture | TextSide, holder: str) -> None:
    outside = ids[(ids < 0) | (ids >= model.vocab_size)]
    if outside.size:
        raise JaxoffError(
            f"{holder} has the token id {outside.flat[0]}, and the model's ids are 0 to "
            f"{model.vocab_size - 1}. Use this model's tokenizer."
        )


def as_array(value: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise JaxoffError(
            f"The rows of {name} differ in length. Pad them, and pass an attention_mask."
        ) from error


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def check_inputs(architecture: Architecture, batch: dict[str, Any]) -> None:
    if "decoder_input_ids" in batch and architecture.chain.task.continues_prompt:
        raise JaxoffError(
            f"A {architecture.model_type} model has no encoder, so it takes no decoder_input_ids."
        )
    shape = batch["input_ids"].shape
    for name, value in batch.items():
        if name == "attention_mask":
            if value.shape != shape:
                raise JaxoffError(
                    f"attention_mask has shape {value.shape}; expected that of input_ids, {shape}."
                )
            continue
        if (
            value.ndim not in (1, 2)
            or not value.size
            or value.dtype.kind not in "iu"
            or value.shape[:-1] != shape[:-1]
        ):
            raise JaxoffError(
                f"{name} is {value.dtype}{list(value.shape)}; expected integers, [batch, length]."
            )
        check_fits(architecture.positions, value.shape[-1], name)
        if not is_traced(value):
            check_token_ids(value, architecture, name)


def check_fits(positions: Positions, length: int, name: str) -> None:
    if positions.limit and length > positions.limit:
        raise JaxoffError(
            f"{name} has {length} tokens, but the model has {positions.limit} positions."
        )


def checked_batch(params: Params, given: Any, needs_labels: bool) -> Batch:
    """A caller's batch, completed as transformers would.

    Entries that jaxoff does not know stay, for their loss.
    """
    if not isinstance(given, Mapping) or given.get("input_ids") is None:
        raise JaxoffError(
            f"The batch is a {type(given).__name__} without input_ids; expected a dict that has "
            "them."
        )
    architecture = params.architecture
    batch = {key: value for key, value in given.items() if value is not None}
    if unsupported := sorted(batch.keys() & {"position_ids", "token_type_ids", "inputs_embeds"}):
        raise JaxoffError(
            f"The batch has {unsupported[0]}, which jaxoff would not apply. Leave it out."
        )
    # A loss of the caller's own may take labels of any kind, unless the decoder's inputs are to be
    # made from them.
    needs_labels |= "labels" in batch and architecture.chain.task.predicting not in batch
    columns = (key for key in COLUMNS if key in batch and (needs_labels or key != "labels"))
    batch |= {key: np.atleast_2d(as_array(batch[key], key)) for key in columns}
    if needs_labels:
        padding = (*special_tokens(params, "pad_token_id"), 0)[0]
        batch = architecture.chain.task.complete(batch, decoder_start(params), padding)
        if "labels" not in batch:
            raise JaxoffError(f"A batch for a {architecture.model_type} model needs labels.")
        labels = batch["labels"]
        shape = batch[architecture.chain.task.predicting].shape
        if labels.shape != shape or labels.dtype.kind not in "iu":
            found = f"{labels.dtype}{list(labels.shape)}"
            raise JaxoffError(f"labels is {found}; expected integers of shape {list(shape)}.")
        check_token_ids(labels[labels != IGNORED], architecture, "labels")
        batch["labels"] = labels.astype(np.int32)
    inputs = ("input_ids", "attention_mask", "decoder_input_ids")
    check_inputs(architecture, {key: batch[key] for key in inputs if key in batch})
    return batch
