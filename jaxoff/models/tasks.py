"""How a model takes a prompt and a target: as one sequence, or the prompt in an encoder and the
target in a decoder.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.models.parts.layers import Flow

IGNORED = -100
# In Hugging Face's manner. Each is [samples, length], and the last two are an encoder-decoder's.
COLUMNS = ("input_ids", "attention_mask", "labels", "decoder_input_ids", "decoder_attention_mask")
Batch = dict[str, np.ndarray]
Ids = Sequence[int] | np.ndarray
Rows = Sequence[Ids]


class CausalLM:
    """In its methods, `start` is the token that a decoder of its own starts from."""

    auto_suffix = "ForCausalLM"  # transformers and PEFT each put their prefix before it
    peft_type = "CAUSAL_LM"
    continues_prompt = True
    predicting = "input_ids"  # the column that the labels go with

    def batch_of(self, prompts: Rows, targets: Rows, labels: Rows, start: int) -> Batch:
        """`labels` are the targets, with IGNORED for those that are not to be predicted."""
        shape = (
            len(prompts),
            max(len(prompt) + len(target) for prompt, target in zip(prompts, targets, strict=True)),
        )
        ids = np.zeros(shape, np.int32)
        mask = np.zeros(shape, bool)
        padded = np.full(shape, IGNORED, np.int32)
        for row, (prompt, target, own) in enumerate(zip(prompts, targets, labels, strict=True)):
            middle = len(prompt)
            end = len(prompt) + len(target)
            ids[row, :middle] = prompt
            ids[row, middle:end] = target
            mask[row, :end] = True
            padded[row, middle:end] = own
        return {"input_ids": ids, "attention_mask": mask, "labels": padded}

    def complete(self, batch: Batch, start: int, padding: int) -> Batch:
        """With what transformers would derive from the rest."""
        labels = np.where(
            batch.get("attention_mask", 1), batch["input_ids"].astype(np.int64), IGNORED
        )
        return {"labels": labels} | batch

    def first_flow(self, batch: Mapping[str, Any]) -> Flow:
        tokens = batch["input_ids"]
        positions = np.broadcast_to(np.arange(tokens.shape[1], dtype=np.int32), tokens.shape)
        mask = _mask_of(tokens, batch.get("attention_mask"))
        ends_padded = isinstance(mask, np.ndarray) and (mask[:, :-1] >= mask[:, 1:]).all()
        lengths = {"lengths": mask.sum(axis=1, dtype=np.int32)} if ends_padded else {}
        return {"tokens": tokens, "positions": positions, "mask": mask} | lengths

    def start_decoding(
        self, tokens: Any, mask: Any, start: int, encode: Callable[[Flow], Flow]
    ) -> Flow:
        """The first tokens for the decoder, their mask, and whatever else it needs
        at every step.
        """
        return {"tokens": tokens, "mask": mask}


class Seq2SeqLM(CausalLM):
    auto_suffix = "ForSeq2SeqLM"
    peft_type = "SEQ_2_SEQ_LM"
    continues_prompt = False
    predicting = "decoder_input_ids"

    def batch_of(self, prompts: Rows, targets: Rows, labels: Rows, start: int) -> Batch:
        shifted = [np.r_[start, target[:-1]] for target in targets]
        columns = (*pad_rows(prompts), pad_rows(labels, IGNORED)[0], *pad_rows(shifted))
        return dict(zip(COLUMNS, columns, strict=True))

    def complete(self, batch: Batch, start: int, padding: int) -> Batch:
        if "labels" not in batch or "decoder_input_ids" in batch:
            return batch
        shifted = np.pad(batch["labels"][:, :-1], ((0, 0), (1, 0)), constant_values=start)
        return batch | {"decoder_input_ids": np.where(shifted == IGNORED, padding, shifted)}

    def first_flow(self, batch: Mapping[str, Any]) -> Flow:
        tokens = batch["input_ids"]
        decoder_tokens = batch.get("decoder_input_ids")
        if decoder_tokens is None:
            raise JaxoffError("The model has an encoder and a decoder: pass decoder_input_ids too.")
        return {
            "tokens": tokens,
            "mask": _mask_of(tokens, batch.get("attention_mask")),
            "decoder_tokens": decoder_tokens,
            "decoder_mask": _mask_of(decoder_tokens, batch.get("decoder_attention_mask")),
        }

    def start_decoding(
        self, tokens: Any, mask: Any, start: int, encode: Callable[[Flow], Flow]
    ) -> Flow:
        first = np.full((len(tokens), 1), start, np.int32)
        encoded = encode(
            self.first_flow(
                {"input_ids": tokens, "attention_mask": mask, "decoder_input_ids": first}
            )
        )
        return encoded | {"tokens": first, "mask": np.ones(first.shape, bool)}


def next_tokens(batch: Batch) -> np.ndarray:
    """The token that each position of the last hidden state should predict, or IGNORED."""
    if "decoder_input_ids" in batch:
        return batch["labels"]
    return np.pad(batch["labels"][:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


def pad_rows(rows: Rows, filler: int = 0, left: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """int32 [rows, longest], and where it is not padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    ids = np.full(mask.shape, filler, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, np.ascontiguousarray(mask)


def _mask_of(tokens: Any, given: Any) -> Any:
    return np.ones(tokens.shape, bool) if given is None else given != 0
