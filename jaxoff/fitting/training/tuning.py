"""E2E-QP's walks: forward and back through the quantized model, with held-out samples choosing the
result.
"""

import math
from dataclasses import replace
from itertools import islice
from typing import Any

import jax
import numpy as np

from jaxoff.core.config import Training, Tuning
from jaxoff.core.events import Note, Progress, Tuned
from jaxoff.data.samples import Samples
from jaxoff.fitting.training.scales import Scales, log_scale_gradient
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import host_device
from jaxoff.quant.grids.base import Parts
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime.backward import backward
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import score

CHECKS_PER_EPOCH = 4  # of the held-out loss. Each also saves the state.
_MOST_STEPS_UNSAVED = 256


def train_scales(
    run: Run,
    *,
    params: Params,
    teacher: Params | None,
    tuning: Tuning,
    training: Training,
    epochs: int,
    fitted: Samples | None,
) -> tuple[dict[str, Parts], Tuned, float | None]:
    """The best scales by kernel, the figures, and the KL on held-out tokens that no training has
    seen.

    `fitted` are the samples that the blocks were trained on, if known. Without a teacher the loss
    is the next token's, and there is no KL.
    """
    leaves = checked_leaves(params)
    architecture = params.architecture
    kernels = {
        name: leaf
        for name, leaf in leaves.items()
        if is_quantized(leaf) and name not in architecture.tables
    }
    train_samples, held_samples = run.split_samples(training.validation)
    train, held_out = (list(part.batches(training.rows)) for part in (train_samples, held_samples))
    per_epoch = math.ceil(len(train) / tuning.accumulate)
    steps = per_epoch * epochs
    teacher_head = None if teacher is None else run.head(teacher)

    def run_teacher(batches: Any) -> Any:
        """Its head and final flows. It walks once, so its weights stay where they are."""
        if teacher is None:
            return None
        chain = run.replace(placement=replace(run.placement, weights="disk")).chain(teacher)
        return teacher_head, chain.forward(
            run.first_flows(architecture, batches), "Running the reference", run.notify
        )

    train_targets = run_teacher(train)
    held_targets = run_teacher(held_out)
    chain = run.chain(params)
    head = run.head(params)
    first = {
        name: (
            {part: fetch_whole(kernel.parts[part]) for part in kernel.grid.proportional_parts},
            kernel.grid,
        )
        for name, kernel in kernels.items()
    }
    # At 70B its state is gigabytes, and its arithmetic slight.
    scales = Scales(first, tuning, steps, host_device())

    def held_out_loss(batches: Any = held_out) -> float:
        scores = score(
            batches, (head, chain.forward(run.first_flows(architecture, held_out))), held_targets
        )
        return math.log(scores.perplexity) if scores.kl is None else scores.kl

    if saved := run.journal.latest_state():
        progress, (best, *state) = saved
        scales.restore(state)
        run.notify(
            Note(
                f"Resuming: {progress['step']} of {steps} steps are finished already, in "
                f"{run.journal.folder}"
            )
        )
    else:
        best = scales.logs
        progress = {"step": 0} | dict.fromkeys(("loss_before", "loss_after"), held_out_loss())

    targets: Any = None
    gradients: dict[str, np.ndarray] = {}

    def keep(name: str, gradient: jax.Array, kernel: Any) -> None:
        gradients[name] = fetch_whole(log_scale_gradient(gradient, kernel))

    for step in range(progress["step"], steps):
        run.notify(Progress("Tuning scales", step, steps))
        start = step % per_epoch * tuning.accumulate
        if train_targets is not None and (targets is None or start == 0):
            targets = islice(train_targets[1], start, None)
        batches = train[start : start + tuning.accumulate]
        chain.scales = scales.scales_at(scales.logs)
        objective = Objective(head, batches, train_targets and (train_targets[0], targets))
        backward(chain, run.first_flows(architecture, batches), objective, kernels, keep)
        scales.step(gradients)
        if (step + 1) % min(
            math.ceil(per_epoch / CHECKS_PER_EPOCH), _MOST_STEPS_UNSAVED
        ) == 0 or step + 1 == steps:
            chain.scales = scales.scales_at(scales.logs)
            progress["step"] = step + 1
            if (loss := held_out_loss()) < progress["loss_after"]:
                best = scales.logs
                progress["loss_after"] = loss
            run.journal.save_state(progress, [best, *jax.device_get(jax.tree.leaves(scales.state))])
    run.notify(Progress("Tuning scales", steps, steps))
    kind = "next_token" if teacher is None else "kl"
    chain.scales = tuned = scales.scales_at(best)
    unseen = None if teacher is None else held_samples.unseen_in(train_samples)
    unseen = unseen.unseen_in(fitted) if unseen and fitted else unseen
    kl = None if unseen is None else held_out_loss(unseen.batches(training.rows))
    return tuned, Tuned(kind, progress["loss_before"], progress["loss_after"], steps), kl
