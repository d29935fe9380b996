"""Tokenized samples, padded to one shape, so that every batch runs the same compiled code."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxoff.data.inputs import check_token_ids
from jaxoff.data.tokenizing import Example
from jaxoff.data.windows import context_hashes
from jaxoff.models.tasks import IGNORED, Batch
from jaxoff.models.text_model import TextModel, decoder_start, first_token

_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Samples:
    columns: Batch

    @classmethod
    def of(cls, examples: Sequence[Example], model: TextModel) -> "Samples":
        prompts = [example.prompt for example in examples]
        targets = [example.target for example in examples]
        labels = [
            example.target if example.labels is None else example.labels for example in examples
        ]
        batch = model.text_side.task.batch_of(prompts, targets, labels, decoder_start(model))
        for ids in (batch["input_ids"], batch["labels"][batch["labels"] != IGNORED]):
            check_token_ids(ids, model.text_side, "The data")
        return cls(batch)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, columns={name: column[rows] for name, column in self.columns.items()})

    @property
    def length(self) -> int:
        return max(column.shape[1] for column in self.columns.values())

    @property
    def tokens(self) -> int:
        return sum(
            int(column.sum())
            for name, column in self.columns.items()
            if name.endswith("attention_mask")
        )

    @property
    def nbytes(self) -> int:
        """With the copies that a job makes of them."""
        return 4 * sum(column.nbytes for column in self.columns.values())

    @property
    def fingerprint(self) -> dict[str, Any]:
        """All that may be published about the data."""
        digest = hashlib.sha256()
        for name, column in sorted(self.columns.items()):
            digest.update(f"{name}{column.shape}".encode() + column.tobytes())
        return {"samples": len(self), "tokens": self.tokens, "sha256": digest.hexdigest()}

    def split(self, validation: float, seed: int) -> tuple["Samples", "Samples"]:
        """Shuffled training samples, and held-out ones.

        Where none can be spared, a training sample stands in.
        """
        shuffled = self[np.random.default_rng(seed).permutation(len(self))]
        count = held_out_count(len(self), validation)
        return shuffled[count:], shuffled[: max(count, 1)]

    def joined(self, more: "Samples") -> Self:
        """`more` are of the same length."""
        return replace(
            self,
            columns={
                name: np.vstack([own, more.columns[name]]) for name, own in self.columns.items()
            },
        )

    def seen_shares(self, training: "Samples") -> np.ndarray:
        """For each sample, the share of its labels that `unseen_in` leaves out."""
        counted = self.columns["labels"] != IGNORED
        return (self._seen_in(training) & counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)

    def unseen_in(self, training: "Samples") -> "Samples | None":
        """Without the labels whose context the training samples have too, such as a shared system
        prompt's.

        A model is fitted to just those, so they would flatter it. None if no label is left.
        """
        labels = np.where(self._seen_in(training), IGNORED, self.columns["labels"])
        return (
            replace(self, columns=self.columns | {"labels": labels})
            if (labels != IGNORED).any()
            else None
        )

    def _seen_in(self, training: "Samples") -> np.ndarray:
        contexts, places = np.unique(self._contexts(), return_inverse=True)
        is_seen = np.zeros(len(contexts), bool)
        for start in range(0, len(training), _ROWS_AT_ONCE):
            theirs = np.unique(training[start : start + _ROWS_AT_ONCE]._contexts())
            nearest = np.searchsorted(contexts, theirs).clip(max=len(contexts) - 1)
            is_seen[nearest[contexts[nearest] == theirs]] = True
        seen = is_seen[places].reshape(self.columns["labels"].shape)
        if "decoder_input_ids" in self.columns:
            return seen
        return np.pad(seen[:, :-1], ((0, 0), (1, 0)), constant_values=True)

    def _contexts(self) -> np.ndarray:
        hashes = context_hashes(self.columns["input_ids"])
        if "decoder_input_ids" not in self.columns:
            return hashes
        return context_hashes(self.columns["decoder_input_ids"]) + hashes.sum(axis=1, keepdims=True)

    def batches(self, size: int) -> Iterator[Batch]:
        """The last one is filled up with rows of padding."""
        for start in range(0, len(self), size):
            rows = self[start : start + size]
            filling = ((0, size - len(rows)), (0, 0))
            yield {
                name: np.pad(column, filling, constant_values=IGNORED if name == "labels" else 0)
                for name, column in rows.columns.items()
            }


def held_out_count(samples: int, validation: float) -> int:
    return min(max(round(validation * samples), 1 if validation else 0), samples - 1)


@dataclass(frozen=True)
class Split:
    """A job's samples, and the two parts that `Samples.split` makes of them."""

    whole: Samples
    training: Samples
    held_out: Samples

    @classmethod
    def of(cls, samples: Samples, validation: float, seed: int) -> "Split":
        return cls(samples, *samples.split(validation, seed))


@dataclass(frozen=True)
class OwnText:
    """What the model is yet to write: `count` texts, of which the most varied are kept."""

    writer: TextModel  # for its tokenizer and its first token, so it may be shapes alone
    count: int
    kept: int
    length: int
    draw: int  # with the seed, it decides the random choices

    @property
    def identity(self) -> list[Any]:
        """Whether the budget has room for the tokenizer is left out: a job goes on with the text
        that it wrote.
        """
        return [
            self.kept,
            self.length,
            self.draw,
            first_token(self.writer),
            self.writer.assets.tokenizer_digest,
        ]


@dataclass(frozen=True)
class Workload:
    """The samples of a job: those that are given, and those that the model writes.

    `count` is of both.
    """

    count: int
    length: int
    given: Samples | None = None
    from_text: bool = False
    own: OwnText | None = None
    passes: int = 1  # of an end-to-end training over them
    rows: int = 1  # of its batches
    for_tuning: "Workload | None" = None  # where that follows the blocks
    is_shared: bool = False  # by the sizes of a ladder

    @property
    def written(self) -> int:
        return self.count - len(self.given or ())

    @property
    def tokens(self) -> int:
        return (self.given.tokens if self.given else 0) + self.written * self.length

    @property
    def identity(self) -> Any:
        given = self.given.fingerprint if self.given else [self.count, self.length]
        return given if self.own is None else [given, *self.own.identity]

    def __str__(self) -> str:
        blend = f", {self.written} of them written by the model" if self.given and self.own else ""
        return f"{self.count} samples of up to {self.length} tokens{blend}"

    @property
    def nbytes(self) -> int:
        return sum(each.given.nbytes for each in (self, self.for_tuning) if each and each.given)
