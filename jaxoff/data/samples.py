"""Tokenized samples, padded to one shape, so that every batch runs the same compiled code."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxoff.data.inputs import IGNORED, Batch, check_token_ids
from jaxoff.data.tokenizing import Example
from jaxoff.models.params import Params, decoder_start


@dataclass(frozen=True)
class Samples:
    columns: Batch

    @classmethod
    def of(cls, examples: Sequence[Example], params: Params) -> "Samples":
        for example in examples:
            check_token_ids(np.array([*example.prompt, *example.target]), params.architecture, "The data")
        if not params.architecture.encoder:
            ids, mask = pad_rows([[*example.prompt, *example.target] for example in examples])
            labels = [[IGNORED] * len(example.prompt) + list(example.target) for example in examples]
            return cls({"input_ids": ids, "attention_mask": mask, "labels": pad_rows(labels, IGNORED)[0]})
        ids, mask = pad_rows([example.prompt for example in examples])
        start = decoder_start(params)
        decoder_ids, decoder_mask = pad_rows([[start, *example.target[:-1]] for example in examples])
        labels_column = pad_rows([example.target for example in examples], IGNORED)[0]
        decoder = {"decoder_input_ids": decoder_ids, "decoder_attention_mask": decoder_mask}
        return cls({"input_ids": ids, "attention_mask": mask, "labels": labels_column} | decoder)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, columns={name: column[rows] for name, column in self.columns.items()})

    @property
    def length(self) -> int:
        return max(column.shape[1] for column in self.columns.values())

    @property
    def tokens(self) -> int:
        return sum(int(column.sum()) for name, column in self.columns.items() if name.endswith("attention_mask"))

    @property
    def fingerprint(self) -> dict[str, Any]:
        """All that may be published about the data."""
        digest = hashlib.sha256()
        for name, column in sorted(self.columns.items()):
            digest.update(f"{name}{column.shape}".encode() + column.tobytes())
        return {"samples": len(self), "tokens": self.tokens, "sha256": digest.hexdigest()}

    def split(self, validation: float, seed: int) -> tuple["Samples", "Samples"]:
        """Shuffled training samples, and held-out ones. Where none can be spared, a training sample stands in."""
        shuffled = self[np.random.default_rng(seed).permutation(len(self))]
        count = min(max(round(validation * len(self)), 1 if validation else 0), len(self) - 1)
        return shuffled[count:], shuffled[: max(count, 1)]

    def batches(self, size: int) -> Iterator[Batch]:
        """The last one is filled up with rows of padding."""
        for start in range(0, len(self), size):
            rows = self[start : start + size]
            filling = ((0, size - len(rows)), (0, 0))
            yield {
                name: np.pad(column, filling, constant_values=IGNORED if name == "labels" else 0)
                for name, column in rows.columns.items()
            }


def next_tokens(batch: Batch) -> np.ndarray:
    """The token that each position of the last hidden state should predict, or IGNORED."""
    if "decoder_input_ids" in batch:
        return batch["labels"]
    return np.pad(batch["labels"][:, 1:], ((0, 0), (0, 1)), constant_values=IGNORED)


def pad_rows(rows: Sequence[Sequence[int]], filler: int = 0, left: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """int32 [rows, longest], and where it is not padding."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    mask = mask[:, ::-1] if left else mask
    ids = np.full(mask.shape, filler, np.int32)
    ids[mask] = np.concatenate(rows)
    return ids, np.ascontiguousarray(mask)
