"""E2E-QP on a quantized model: the scales are trained, and held-out samples choose the result."""

import math
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from jaxoff.core.events import Task, Tuned
from jaxoff.data.samples import Samples
from jaxoff.data.steps import Steps
from jaxoff.fitting.block_ap import FINAL_RATE
from jaxoff.fitting.own_text import Writer, all_samples
from jaxoff.fitting.phases import TuningPhases
from jaxoff.fitting.spec import TuningSpec
from jaxoff.fitting.training.scales import Scales
from jaxoff.fitting.training.trainer import AdamW, Course, Teacher, Trainer
from jaxoff.models.params import Params, checked_leaves
from jaxoff.quant.grids.base import Parts
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.resuming import open_journal, record_compute
from jaxoff.runtime.run import Walk

_MOST_UNCHECKED = 256  # steps
_EPSILON = 1e-16  # on a fine grid, Adam's usual one would drown the gradients


class _Outcome(NamedTuple):
    scales: dict[str, Parts]  # by kernel
    figures: Tuned
    kl: float | None  # on the held-out tokens that no training has seen, if there is a teacher


def tune_scales(
    params: Params,
    reference: Params | None,
    spec: TuningSpec,
    phases: TuningPhases,
    fitted: Samples | None = None,
) -> Params:
    """`fitted` are the samples that the blocks were fitted to, if they are known."""
    started = time.perf_counter()
    run = phases.training
    teacher = reference if spec.distils else None
    models = [model_digest(model) for model in (params, reference) if model is not None]
    writer = Writer(reference or params, models[-1])
    identity = ["tune", models, *spec.identity]
    with open_journal(run, identity, writer.params.assets.name, is_calibrated=True) as journal:
        samples = all_samples(writer, spec.workload, spec.seed, phases.writing, journal)
        assert samples is not None
        record_compute(run, journal, is_resumed=journal.latest_state() is not None)
        work = partial(_train, params, teacher, _course(spec, samples), fitted, journal)
        scales, figures, kl = run.walk(work, journal)
    run.notify(figures)

    report = params.report
    if report is not None:
        if teacher is None and figures.loss_after == figures.loss_before:
            kl = report.held_out_kl  # the scales are as they were
        seconds = report.seconds + time.perf_counter() - started
        report = replace(report, tuned=figures, held_out_kl=kl, seconds=seconds)
    leaves = checked_leaves(params)
    kernels = {name: leaves[name].with_parts(parts) for name, parts in scales.items()}
    tuned = params.with_leaves(kernels, report)
    tuned.after_export = (*params.after_export, partial(folders.remove, journal.folder))
    return tuned


def _course(spec: TuningSpec, samples: Samples) -> Course:
    training, held_out = samples.split(spec.validation, spec.seed)
    rows = spec.workload.rows
    size = rows * spec.accumulate
    count = spec.workload.passes * math.ceil(len(training) / size)

    def rate_at(step: int) -> float:
        cosine = (1 + math.cos(math.pi * step / count)) / 2
        return spec.lr * (FINAL_RATE + (1 - FINAL_RATE) * cosine)

    return Course(
        task=Task.TUNING,
        steps=Steps(training, held_out, size, rows, count, spec.seed, in_order=True),
        optimizer=AdamW(spec.clip, _EPSILON),
        rate_at=rate_at,
        keeps_best=True,
        most_unchecked=_MOST_UNCHECKED,
    )


def _train(
    params: Params,
    reference: Params | None,
    course: Course,
    fitted: Samples | None,
    journal: Journal,
    walk: Walk,
) -> _Outcome:
    steps = course.steps
    teacher = None if reference is None else Teacher(walk, reference, steps)
    scales = Scales(params)
    trainer = Trainer(walk, scales, course, teacher)
    best = trainer.train(journal)
    history = trainer.history
    loss = "next_token" if teacher is None else "kl"
    figures = Tuned(loss, history.checks[0], history.least_check, steps.count)

    unseen = None if teacher is None else steps.held_out.unseen_in(steps.training)
    if unseen and fitted:
        unseen = unseen.unseen_in(fitted)
    kl = None if unseen is None else trainer.held_out_loss(replace(steps, held_out=unseen))
    return _Outcome(scales.at(best), figures, kl)
