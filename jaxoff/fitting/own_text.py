"""Calibration text that the model writes itself, the nearest thing to its training data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.core.events import Progress
from jaxoff.data.openings import Opening, draw_openings, keep_most_varied
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.tokenizing import Example
from jaxoff.models.params import Params, without_tokenizer
from jaxoff.models.tasks import pad_rows
from jaxoff.runtime.decoding import decode
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.sampling import Sampling


class Writing(NamedTuple):
    """The placed phase in which the model writes."""

    run: Run
    per_round: int  # texts. Each round goes to the journal.
    rows: int  # texts that are written at once
    reading_seconds: float  # to read all the weights once for each token
    seconds: float


def all_samples(
    params: Params, workload: Workload, seed: int, writing: Writing | None, journal: Journal
) -> Samples | None:
    """The workload's given samples, and those that `params` is to write."""
    own = workload.own
    if own is None:
        return workload.given
    assert writing is not None
    has_tokenizer = writing.run.machine.may_load_tokenizer
    writer = own.writer if has_tokenizer else without_tokenizer(own.writer)
    openings = draw_openings(writer, own.count, own.length, [seed, own.draw])
    texts: list[np.ndarray] = []
    rounds = 0
    # Rounds that the journal has may be of another size, from other hardware.
    while len(texts) < own.count:
        work = _Round(params, own, openings, seed, writing, rounds, len(texts))
        texts.extend(writing.run.walk_once(work, journal, f"samples-{rounds}")["tokens"])
        rounds += 1
    kinds = [opening.kind for opening in openings]
    kept = keep_most_varied(np.array(texts[: own.count]), kinds, own.kept)
    joined = kept.reshape(workload.written, -1)[:, : workload.length]
    written = Samples.of([Example([], row) for row in joined], params)
    return written if workload.given is None else workload.given.joined(written)


@dataclass(frozen=True)
class _Round:
    params: Params
    own: OwnText
    openings: Sequence[Opening]
    seed: int
    writing: Writing
    number: int
    texts_before: int

    @property
    def _parts(self) -> int:
        return math.ceil(self.writing.per_round / self.writing.rows)

    def __call__(self, walk: Walk) -> dict[str, np.ndarray]:
        own = self.own
        per_round = self.writing.per_round
        rows = self.writing.rows
        self._show(0, np.zeros((rows, 0)))
        # The last round and its last part are filled up, so that they run the same compiled code.
        numbers = [(self.texts_before + at) % own.count for at in range(per_round)]
        begun, _ = pad_rows([self.openings[number].tokens for number in numbers], -1)
        free = own.length - begun.shape[1]
        forced = np.pad(begun[:, 1:], ((0, 0), (0, free)), constant_values=-1)
        key = jax.random.fold_in(jax.random.key(self.seed), own.draw)
        key = jax.random.fold_in(key, self.number)
        # Random numbers are drawn for the whole round, so that a text does not depend on its part.
        whole = Sampling(key, np.float32(1), np.zeros(0, np.int32), batch_rows=per_round)
        written = []
        for part in range(self._parts):
            chosen = (part * rows + np.arange(rows)) % per_round
            sampling = replace(whole, forced=forced[chosen], first_row=part * rows)
            prompts = begun[chosen, :1].tolist()
            show = partial(self._show, part)
            written.append(decode(walk, self.params, prompts, own.length - 1, sampling, show))
        return {"tokens": np.hstack([begun[:, :1], np.vstack(written)[:per_round]])}

    def _show(self, part: int, tokens: np.ndarray) -> None:
        steps = self.own.length - 1
        rounds_left = math.ceil((self.own.count - self.texts_before) / self.writing.per_round)
        done = (self.number * self._parts + part) * steps + tokens.shape[1]
        total = (self.number + rounds_left) * self._parts * steps
        self.writing.run.notify(Progress("Writing calibration text", done, total))
