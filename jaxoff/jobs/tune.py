"""`tune`: E2E-QP on a quantized model."""

import time
from dataclasses import asdict, replace
from functools import partial

from jaxoff.core.config import Config, Offload
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener
from jaxoff.core.parallel import Parallel
from jaxoff.data.samples import Workload
from jaxoff.fitting.own_text import place_writing
from jaxoff.fitting.training.tuning import train_scales
from jaxoff.jobs.arguments import as_params, check_comparable, run_for
from jaxoff.jobs.tokenizer_room import place_with_openings
from jaxoff.models.params import Params, checked_leaves, grids_of
from jaxoff.planning.workloads import tuning_workload
from jaxoff.runtime import folders
from jaxoff.runtime.identity import model_digest
from jaxoff.runtime.run import Run


def tune(
    qparams: Params,
    cfg: Config | None = None,
    reference: Params | None = None,
    *,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
    on_event: Listener | None = None,
) -> Params:
    """`qparams` with its scales trained end to end, for `cfg.e2e_epochs` or else one epoch.

    The result is never worse on the held-out samples. The same call after a crash goes on from the
    last check.

    Args:
        cfg: its `data`, `samples`, `seq_len`, `seed`, `tuning`, and the `batch_size` and
            `validation` of `training`.
        reference: the full-precision model, for the KL loss.
    """
    cfg = Config() if cfg is None else cfg
    params = as_params(qparams, cfg)
    if not grids_of(params):
        raise JaxoffError(
            "This model has no quantized layer to tune. A dense export keeps no codes."
        )
    if reference is None and (cfg.tuning.loss == "kl" or cfg.data is None):
        raise JaxoffError(
            "Tuning needs the full-precision model (--reference) for the KL loss, or else data "
            "(--data)."
        )
    if reference is not None:
        check_comparable(params, reference)
    run = run_for(params, cfg.override(offload=offload, parallel=parallel, on_event=on_event))
    workload = tuning_workload(run, reference or params, cfg)

    def placed(run: Run) -> Run:
        if workload.own:
            place_writing(run, reference or params, workload)
        return place_tuning(run, params, cfg, workload)

    return tune_on(place_with_openings(run, workload, placed), params, cfg, reference, workload)


def place_tuning(run: Run, params: Params, cfg: Config, workload: Workload) -> Run:
    bits = max(
        (
            grid.bits
            for layer, grid in grids_of(params).items()
            if layer in params.architecture.layers
        ),
        default=8,
    )
    run = run.replace(compute=run.compute.for_fitting(bits, params.architecture.width))
    footprint = run.footprint(params, workload.rows, workload.length)
    return run.place(footprint.tuning(workload.count, workload.rows * cfg.tuning.accumulate))


def tune_on(
    run: Run, params: Params, cfg: Config, reference: Params | None, workload: Workload
) -> Params:
    # Within `quantize`.
    fitted = run.split_samples(cfg.training.validation)[0] if run.samples else None
    started = time.perf_counter()
    run = place_tuning(run, params, cfg, workload)
    teacher = None if cfg.tuning.loss == "next_token" else reference
    epochs = workload.passes
    models = [model_digest(model) for model in (params, reference) if model is not None]
    training = replace(cfg.training, batch_size=workload.rows)
    # Adam's steps are as noisy over a larger batch if its rate grows by the root.
    tuning = replace(cfg.tuning, lr=cfg.tuning.lr * (training.rows / cfg.training.rows) ** 0.5)
    recipe = [epochs, asdict(cfg.tuning), training.rows, training.validation]
    identity = ["tune", models, recipe, cfg.seed, workload.identity]
    with run.open_journal(reference or params, identity, workload, blocks=0) as run:
        run.record_compute(is_resumed=run.journal.latest_state() is not None)
        train = partial(
            train_scales, params=params, teacher=teacher, tuning=tuning, training=training
        )
        scales, figures, kl = run.walk(partial(train, epochs=epochs, fitted=fitted))
    run.notify(figures)

    leaves = checked_leaves(params)
    report = params.report
    if report is not None:
        kl = (
            report.held_out_kl
            if teacher is None and figures.loss_after == figures.loss_before
            else kl
        )
        report = replace(
            report,
            tuned=figures,
            held_out_kl=kl,
            seconds=report.seconds + time.perf_counter() - started,
        )
    tuned = params.with_leaves(
        {name: leaves[name].with_parts(parts) for name, parts in scales.items()}, report
    )
    tuned.after_export = (*params.after_export, partial(folders.remove, run.journal.folder))
    return tuned
