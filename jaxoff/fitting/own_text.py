"""Calibration text that the model writes itself, the nearest thing to its training data.

It is written once for a model and a seed, into a work folder of its own, where later jobs find it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.core.events import Progress, Task
from jaxoff.data.openings import Opening, draw_openings, keep_most_varied
from jaxoff.data.samples import OwnText, Samples, Workload
from jaxoff.data.tokenizing import Example
from jaxoff.models.params import Params
from jaxoff.models.tasks import pad_rows
from jaxoff.runtime import folders
from jaxoff.runtime.decoding import decode
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.resuming import open_kept
from jaxoff.runtime.run import Run, Walk
from jaxoff.runtime.sampling import Sampling

Entry = dict[str, np.ndarray]  # of a journal. Its "tokens" are [texts, length].


class Writing(NamedTuple):
    """The placed phase in which the model writes.

    Attributes:
        rows: the texts of a part, which are written at once.
        moving_seconds: to bring all the weights and the cache to the device for each token.
    """

    run: Run
    rows: int
    moving_seconds: float


class Writer(NamedTuple):
    params: Params
    digest: str  # as `model_digest` gives it


def all_samples(
    writer: Writer,
    workload: Workload,
    seed: int,
    writing: Writing | None,
    journal: Journal | None = None,
) -> Samples | None:
    """The workload's given samples, and those that the model is to write."""
    own = workload.own
    if own is None:
        return workload.given
    assert writing is not None
    has_tokenizer = writing.run.machine.may_load_tokenizer
    openings = draw_openings(own.writer, own.count, own.length, [seed, own.draw], has_tokenizer)

    def from_kept_text(first: int) -> Entry:
        identity = [writer.digest, seed, own.count, has_tokenizer, *own.identity]
        with open_kept(writing.run, identity, writer.params.assets.name, folders.TEXT) as kept:

            def write_part(first: int) -> Entry:
                part = _Part(writer.params, own, openings, seed, writing.rows, first)
                return writing.run.walk(part, kept)

            return {"tokens": _texts_in(kept, own.count, write_part)[first:]}

    if journal is None:
        texts = from_kept_text(0)["tokens"]
    else:
        # The job has its own copy, so that it can go on whatever becomes of the kept one.
        texts = _texts_in(journal, own.count, from_kept_text)
    return with_own_texts(workload, texts, openings)


def with_own_texts(workload: Workload, texts: np.ndarray, openings: Sequence[Opening]) -> Samples:
    """The given samples, and those that are joined from the most varied of the `texts`."""
    own = workload.own
    assert own is not None
    varied = keep_most_varied(texts, [opening.kind for opening in openings], own.kept)
    joined = varied.reshape(workload.written, -1)[:, : workload.length]
    written = Samples.of([Example([], row) for row in joined], own.writer)
    return written if workload.given is None else workload.given.joined(written)


def _texts_in(journal: Journal, wanted: int, make: Callable[[int], Entry]) -> np.ndarray:
    """`make` gets the number of the first text that the journal lacks, and gives some more.

    The entries that are there may be of any size, since other hardware may have written them.
    """
    texts: list[np.ndarray] = []
    for number in count():
        if len(texts) >= wanted:
            break
        texts.extend(journal.once(f"samples-{number}", partial(make, len(texts)))["tokens"])
    return np.array(texts[:wanted])


@dataclass(frozen=True)
class _Part:
    """Call it with a walk, and it writes `rows` texts, from the one of the number `first` on."""

    params: Params
    own: OwnText
    openings: Sequence[Opening]
    seed: int
    rows: int
    first: int

    def __call__(self, walk: Walk) -> Entry:
        own = self.own
        steps = own.length - 1

        def show(tokens: np.ndarray) -> None:
            done = self.first * steps + min(self.rows, own.count - self.first) * tokens.shape[1]
            walk.notify(Progress(Task.WRITING, done, own.count * steps))

        show(np.zeros((self.rows, 0)))
        # The last part is filled up, so that it runs the same compiled code.
        chosen = (self.first + np.arange(self.rows)) % own.count
        begun = pad_rows([opening.tokens for opening in self.openings], -1)[0][chosen]
        free = own.length - begun.shape[1]
        # Random numbers are drawn for all the texts, so that a text does not depend on its part.
        sampling = Sampling(
            key=jax.random.fold_in(jax.random.key(self.seed), own.draw),
            temperature=np.float32(1),
            endings=np.zeros(0, np.int32),
            forced=np.pad(begun[:, 1:], ((0, 0), (0, free)), constant_values=-1),
            first_row=self.first,
            batch_rows=own.count,
        )
        written = decode(walk, self.params, begun[:, :1].tolist(), steps, sampling, show)
        return {"tokens": np.hstack([begun[:, :1], written])}
