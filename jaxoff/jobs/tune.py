"""`tune`: E2E-QP on a quantized model, resumable, with held-out data choosing the result."""

import math
import time
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxoff.algorithms.e2e_qp import Scales, log_scale_gradient
from jaxoff.core.config import Config, Offload, batch_size_of
from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Listener, Note, Progress, Tuned, ignore
from jaxoff.core.parallel import Parallel
from jaxoff.data.samples import Samples
from jaxoff.formats.loading import as_params
from jaxoff.jobs.calibration import Workload, samples_of, tuning_workload
from jaxoff.jobs.evaluate import check_comparable
from jaxoff.jobs.plan import tuning_needs
from jaxoff.models.names import nest
from jaxoff.models.params import Params, assemble, checked_leaves, grids_of
from jaxoff.models.parts.layers import matmul_dtype
from jaxoff.parallel.choice import parallel_for
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime import folders
from jaxoff.runtime.backward import backward
from jaxoff.runtime.identity import job_folder, model_digest
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.scoring import score
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, Head
from jaxoff.runtime.workspace import Workspace, check_disk

CHECKS_PER_EPOCH = 4  # of the held-out loss. Each also saves the state.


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

    The result is never worse on the held-out samples. The same call after a crash goes on from the last check.

    Args:
        cfg: its `data`, `samples`, `seq_len`, `seed`, `tuning`, and the `batch_size` and `validation` of `training`.
        reference: the full-precision model, for the KL loss.
    """
    cfg = Config() if cfg is None else cfg
    params = as_params(qparams, cfg)
    cfg = cfg.override(offload=offload, parallel=parallel, on_event=on_event)
    if not grids_of(params):
        raise JaxoffError("This model has no quantized layer to tune. A dense export keeps no codes.")
    if reference is None and (cfg.tuning.loss == "kl" or cfg.data is None):
        raise JaxoffError("Tuning needs the full-precision model (--reference) for the KL loss, or else data (--data).")
    if reference is not None:
        check_comparable(params, reference)
    workload = tuning_workload(reference or params, cfg)
    cfg = replace(cfg, parallel=parallel_for(params, cfg.parallel, cfg.on_event or ignore))
    return tune_on(params, cfg, reference, workload)


def tune_on(params: Params, cfg: Config, reference: Params | None, workload: Workload) -> Params:
    started, notify = time.perf_counter(), cfg.on_event or ignore
    teacher = None if cfg.tuning.loss == "next_token" else reference
    workspace = Workspace(
        tuning_needs(params, cfg, workload, matmul_dtype(), parallel_for(params, cfg.parallel)), cfg.offload, notify
    )
    models = [model_digest(model) for model in (params, reference) if model is not None]
    training = [cfg.e2e_epochs or 1, asdict(cfg.tuning), batch_size_of(cfg), cfg.training.validation]
    folder = job_folder(workspace.root, ["tune", models, training, cfg.seed, workload.identity])
    check_disk(folder, workspace.usage.disk)
    with folders.hold_job_folder(folder), closing(Journal(folder, params.assets.name, 0)) as journal:
        samples = samples_of(reference or params, workload, cfg, journal)
        assert samples is not None
        run = partial(_train, params, teacher, cfg, samples, journal, workspace.placement, notify)
        scales, figures = workspace.run(run, folder)
    notify(figures)

    leaves = checked_leaves(params)
    leaves |= {name: replace(leaves[name], scales=values) for name, values in scales.items()}
    report = params.report
    if report is not None:
        kl = report.held_out_kl if figures.loss_after == figures.loss_before else None
        kl = figures.loss_after if teacher is not None else kl
        report = replace(report, tuned=figures, held_out_kl=kl, seconds=report.seconds + time.perf_counter() - started)
    tuned = assemble(nest(leaves), params.architecture, params.assets, report)
    tuned.after_export = (*params.after_export, partial(folders.remove, folder))
    return tuned


def _train(
    params: Params,
    teacher: Params | None,
    cfg: Config,
    samples: Samples,
    journal: Journal,
    placement: Placement,
    notify: Listener,
    store: Store,
) -> tuple[dict[str, np.ndarray], Tuned]:
    leaves, architecture = checked_leaves(params), params.architecture
    kernels = {name: leaf for name, leaf in leaves.items() if is_quantized(leaf) and name not in architecture.tables}
    train, held_out = (
        list(part.batches(batch_size_of(cfg))) for part in samples.split(cfg.training.validation, cfg.seed)
    )
    per_step = cfg.tuning.accumulate
    per_epoch = math.ceil(len(train) / per_step)
    steps = per_epoch * (cfg.e2e_epochs or 1)

    def flows_of(batches: Any) -> Store:
        return store.empty_like().fill(map(architecture.first_flow, batches))

    def taught(batches: Any) -> Any:
        """The teacher's head and final flows. It walks once, and is done with."""
        if teacher is None:
            return None
        finals = Chain(teacher, replace(placement, weights="disk")).forward(
            flows_of(batches), lambda done, total: notify(Progress("Running the reference", done, total))
        )
        return teacher_head, finals

    teacher_head = None if teacher is None else Head(teacher, placement)
    train_targets, held_targets = taught(train), taught(held_out)
    chain, head = Chain(params, placement), Head(params, placement)
    scales = Scales(kernels, cfg.tuning, steps)

    def held_out_loss() -> float:
        scores = score(held_out, (head, chain.forward(flows_of(held_out))), held_targets)
        return math.log(scores.perplexity) if scores.kl is None else scores.kl

    if saved := journal.latest_state():
        progress, (best, *state) = saved
        scales.restore(state)
        notify(Note(f"Resuming: {progress['step']} of {steps} steps are finished already, in {journal.folder}"))
    else:
        best, progress = scales.logs, {"step": 0} | dict.fromkeys(("loss_before", "loss_after"), held_out_loss())

    targets: Any = None
    for step in range(progress["step"], steps):
        notify(Progress("Tuning scales", step, steps))
        first = step % per_epoch * per_step
        if train_targets is not None and (targets is None or first == 0):
            targets = islice(train_targets[1], first, None)
        batches, gradients = train[first : first + per_step], dict[str, np.ndarray]()

        def keep(name: str, gradient: jax.Array, kernel: Any, gradients: dict[str, Any] = gradients) -> None:
            gradients[name] = fetch_whole(log_scale_gradient(gradient, kernel))

        chain.scales = scales.stored(scales.logs)
        objective = Objective(head, batches, train_targets and (train_targets[0], targets))
        backward(chain, flows_of(batches), objective, kernels, keep)
        scales.step(gradients)
        if (step + 1) % math.ceil(per_epoch / CHECKS_PER_EPOCH) == 0 or step + 1 == steps:
            chain.scales, progress["step"] = scales.stored(scales.logs), step + 1
            if (loss := held_out_loss()) < progress["loss_after"]:
                best, progress["loss_after"] = scales.logs, loss
            journal.save_state(progress, [best, *jax.device_get(jax.tree.leaves(scales.state))])
    notify(Progress("Tuning scales", steps, steps))
    return scales.stored(best), Tuned(
        "next_token" if teacher is None else "kl", progress["loss_before"], progress["loss_after"], steps
    )
