"""Tokenized samples, padded to one shape, so that every batch runs the same compiled code."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from jaxoff.data.inputs import check_token_ids
from jaxoff.data.tokenizing import Example
from jaxoff.models.params import Params, decoder_start
from jaxoff.models.tasks import IGNORED, Batch


@dataclass(frozen=True)
class Samples:
    columns: Batch

    @classmethod
    def of(cls, examples: Sequence[Example], params: Params) -> "Samples":
        for example in examples:
            check_token_ids(np.array([*example.prompt, *example.target]), params.architecture, "The data")
        prompts, targets = [example.prompt for example in examples], [example.target for example in examples]
        return cls(params.architecture.task.batch_of(prompts, targets, decoder_start(params)))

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


@dataclass(frozen=True)
class Workload:
    """The calibration data, or the size of what the model is yet to write."""

    count: int
    length: int
    given: Samples | None = None
    from_text: bool = False
    for_tuning: "Workload | None" = None  # where E2E-QP has a length of its own

    @property
    def self_written(self) -> bool:
        return self.given is None and self.count > 0

    @property
    def identity(self) -> Any:
        return self.given.fingerprint if self.given else [self.count, self.length]
