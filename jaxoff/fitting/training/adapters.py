"""LoRA's walks: LoRA-GA's start, and the training."""

import math
from collections.abc import Collection, Sequence
from functools import partial

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Progress, Trained
from jaxoff.core.finetuning import Finetuning
from jaxoff.data.steps import Steps
from jaxoff.fitting.training.lora import Adapters, Factors, by_factor, by_layer, draw_adapters
from jaxoff.fitting.training.lora_ga import adapter_from
from jaxoff.fitting.training.trainer import AdamW, Course, History, Trainer
from jaxoff.models.names import kernel_of, layer_of
from jaxoff.models.params import Params
from jaxoff.models.tasks import Batch
from jaxoff.parallel.moves import to_numpy
from jaxoff.quant.matmul import Weight
from jaxoff.runtime.backward import backward
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run, Walk

GRADIENT_SAMPLES = 32  # from which LoRA-GA starts


def decompose_gradients(
    params: Params,
    batches: Sequence[Batch],
    layers: Collection[str],
    rank: int,
    gamma: float,
    walk: Walk,
) -> Adapters:
    """LoRA-GA's start. Each layer's gradient leaves the device as two factors."""
    adapters = Adapters()

    def decompose(name: str, gradient: jax.Array, weight: Weight) -> None:
        adapters[layer_of(name)] = to_numpy(adapter_from(gradient, rank, gamma))
        walk.notify(Progress("Decomposing gradients", len(adapters), len(layers)))

    walk.notify(Progress("Decomposing gradients", 0, len(layers)))
    objective = Objective(walk.head(params), batches)
    flows = walk.first_flows(params.chain, batches)
    backward(walk.chain(params), flows, objective, set(map(kernel_of, layers)), decompose)
    return {layer: adapters[layer] for layer in layers}


def start_adapters(
    base: Params,
    layers: Sequence[str],
    steps: Steps,
    settings: Finetuning,
    run: Run,
    journal: Journal,
) -> Adapters:
    if not settings.from_gradients:
        shapes = {layer: base.chain.shapes[kernel_of(layer)] for layer in layers}
        return draw_adapters(shapes, settings.rank, steps.seed)

    def decompose(walk: Walk) -> dict[str, np.ndarray]:
        batches = steps.batches(steps.training[:GRADIENT_SAMPLES])
        start = decompose_gradients(base, batches, layers, settings.rank, settings.gamma, walk)
        return by_factor(start)

    # An SVD on other hardware may choose other signs, and the trained factors are right only beside
    # their own start. So the journal keeps it.
    return by_layer(run.walk_once(decompose, journal, "start"), layers)


def train_adapters(
    base: Params, start: Adapters, steps: Steps, settings: Finetuning, journal: Journal, walk: Walk
) -> tuple[Adapters, History]:
    """The adapters are for the unchanged base."""

    def watch(history: History, was_due: bool) -> None:
        done = len(history.losses)
        if done:
            _check_finite(history.losses[-1], done - 1)
        held_out_loss = history.checks.get(done)
        if held_out_loss is not None:
            _check_finite(held_out_loss, done)
        if was_due:
            since_last = history.losses[done - 1 - (done - 1) % course.check_interval :]
            loss = float(np.mean(since_last)) if done else None
            walk.notify(Trained(done, steps.count, loss, held_out_loss))

    course = Course(
        task="Training",
        steps=steps,
        optimizer=AdamW(settings.clip, weight_decay=settings.weight_decay),
        rate_at=partial(_rate_at, settings, steps.count),
        watch=watch,
    )
    factors = Factors(base, start, settings)
    trainer = Trainer(walk, factors, course)
    values = trainer.train(journal)
    _check_finite(float(values.sum()), steps.count)
    return factors.at(values), trainer.history


def _rate_at(settings: Finetuning, steps: int, step: int) -> float:
    """transformers' linear schedule."""
    rising = int(settings.warmup * steps)
    if step < rising:
        return settings.peak_rate * (step / rising)
    return settings.peak_rate * ((steps - step) / (steps - rising))


def _check_finite(value: float, step: int) -> None:
    if not math.isfinite(value):
        remedy = "Use a smaller rate (--lr)." if step else "The model itself is broken."
        raise JaxoffError(f"The loss is not finite after {step} steps. {remedy}")
