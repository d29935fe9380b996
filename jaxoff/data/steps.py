"""Which samples each step of a training reads.

That follows from the seed alone, so a run can go on from any step.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from jaxoff.data.samples import Samples
from jaxoff.models.tasks import Batch

_SHORTEST = 32  # tokens


@dataclass(frozen=True)
class Steps:
    training: Samples
    held_out: Samples  # perhaps none
    size: int  # samples of a step. An epoch's last may have fewer.
    rows: int  # of each of a step's batches
    count: int
    seed: int
    # Each epoch reads the samples as they are, at their whole length. A teacher's outputs, which
    # are made once and stored, need that.
    in_order: bool = False
    # By a length, the rows of a batch whose samples are no longer than that.
    more_rows: Mapping[int, int] = field(default_factory=dict)

    @property
    def per_epoch(self) -> int:
        return math.ceil(len(self.training) / self.size)

    def batches_at(self, step: int) -> list[Batch]:
        epoch, place = divmod(step, self.per_epoch)
        order = np.arange(len(self.training))
        if not self.in_order:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.training))
        return self.batches(self.training[order[place * self.size : (place + 1) * self.size]])

    def held_out_batches(self) -> Iterator[list[Batch]]:
        """A step's worth at a time, unless there is room for all beside a teacher's outputs."""
        size = len(self.held_out) if self.in_order else self.size
        for start in range(0, len(self.held_out), size):
            yield self.batches(self.held_out[start : start + size])

    def batches(self, samples: Samples) -> list[Batch]:
        """Without most of the padding that longer samples elsewhere call for.

        Few lengths mean few compilations.
        """
        if self.in_order:
            return list(samples.batches(self.rows))
        masks = (
            column for name, column in samples.columns.items() if name.endswith("attention_mask")
        )
        longest = max(int(mask.sum(axis=1).max()) for mask in masks)
        length = max(2 ** (longest - 1).bit_length(), _SHORTEST)
        allowed = (rows for most, rows in self.more_rows.items() if length <= most)
        return list(samples[:, :length].batches(max(allowed, default=self.rows)))
