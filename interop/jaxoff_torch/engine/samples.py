"""A job's samples, with what the model writes of them, and their parts."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jaxoff.core.events import Listener, Progress, Task
from jaxoff.data.openings import draw_openings
from jaxoff.data.samples import Samples, Split, held_out_count
from jaxoff.fitting.own_text import with_own_texts
from jaxoff.runtime.journal import Journal
from jaxoff_torch.engine.batches import Batch, digest_of, joined, text_samples
from jaxoff_torch.engine.job import Job
from jaxoff_torch.engine.model import TorchModel
from jaxoff_torch.engine.needs import Phases, weight_room
from jaxoff_torch.engine.planning import WEIGHED_LENGTH
from jaxoff_torch.engine.weights import Supply
from jaxoff_torch.engine.writing import with_answers, write_answers, write_texts

_ANSWERED_TOKENS = 8192  # of the prompts that are answered at once


@dataclass(frozen=True)
class Parts:
    """The labels of the held-out text leave out the tokens whose context the training text has.

    Attributes:
        is_all_seen: that would leave none, so a KL on them would flatter the model.
    """

    training: list[Batch]
    held_out: list[Batch]
    is_all_seen: bool

    @property
    def fingerprint(self) -> dict[str, Any]:
        """All that may be published about the data."""
        samples = [*self.training, *self.held_out]
        tokens = sum(each.tokens for each in samples)
        return {"samples": len(samples), "tokens": tokens, "sha256": digest_of(samples)}

    def weighed(self, count: int) -> list[Batch]:
        """Of each kind, as many tokens as so many usual samples have. An image is worth less."""
        chosen = []
        for kind in dict.fromkeys(each.kind for each in self.training):
            own = [each for each in self.training if each.kind == kind]
            tokens = np.cumsum([each.tokens for each in own])
            enough = int(np.searchsorted(tokens, count * WEIGHED_LENGTH)) + 1
            chosen += own[: enough if own[0].is_text else max(enough, math.ceil(count / 2))]
        return chosen


def parts_of(job: Job, phases: Phases, journal: Journal, notify: Listener) -> Parts:
    model = job.model
    cfg = job.cfg
    supply = Supply(job.machine.compute.for_sampling(job.width), weight_room(phases.whole))
    with model.weights.supplied(supply):
        text = _text(job, phases, journal, notify)
        others = answered(model, job.calibration.others, notify, journal)
    count = held_out_count(len(others), cfg.training.validation) if others else 0
    training = others[count:]
    held_out = others[: max(count, 1)]
    is_all_seen = count == 0
    if text is not None:
        split = Split.of(text, cfg.training.validation, cfg.seed)
        unseen = split.held_out.unseen_in(split.training)
        is_all_seen &= unseen is None
        training += text_samples(split.training)
        held_out += text_samples(unseen or split.held_out)
    return Parts(training, held_out, is_all_seen)


def answered(
    model: TorchModel, samples: list[Batch], notify: Listener, journal: Journal | None = None
) -> list[Batch]:
    """With what the model answers to those that await it."""
    waiting = joined([each for each in samples if each.awaits_answer], _ANSWERED_TOKENS)

    def write() -> dict[str, np.ndarray]:
        answers = {}
        for number, batch in enumerate(waiting):
            notify(Progress(Task.ANSWERING, number, len(waiting)))
            answers[str(number)] = write_answers(model, batch)
        notify(Progress(Task.ANSWERING, len(waiting), len(waiting)))
        return answers

    finished = [each for each in samples if not each.awaits_answer]
    if waiting:
        answers = write() if journal is None else journal.once("answers", write)
        for number, batch in enumerate(waiting):
            finished += with_answers(model, batch, answers[str(number)])
    return finished


def _text(job: Job, phases: Phases, journal: Journal, notify: Listener) -> Samples | None:
    workload = job.calibration.text
    if (own := workload.own) is None:
        return workload.given
    seed = [job.cfg.seed, own.draw]
    openings = draw_openings(job.model, own.count, own.length, seed)
    write = partial(write_texts, job.model, openings, own.length, phases.written_rows, seed, notify)
    texts = journal.once("samples-0", lambda: {"tokens": write()})["tokens"]
    return with_own_texts(workload, texts, openings)
