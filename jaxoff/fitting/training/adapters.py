"""LoRA's walks: LoRA-GA's start, and the training, which takes the gradients of A and B and of no
kernel.
"""

import math
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.events import Note, Progress, Trained
from jaxoff.core.finetuning import Finetuning
from jaxoff.data.steps import Steps
from jaxoff.fitting.training.lora import Adapters, Factors, draw_adapters, rate_at
from jaxoff.fitting.training.lora_ga import adapter_from
from jaxoff.models.names import kernel_of, layer_of
from jaxoff.models.params import Params
from jaxoff.models.stage import factor_names
from jaxoff.models.tasks import Batch
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.parallel.submesh import host_device
from jaxoff.runtime.backward import backward
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run
from jaxoff.runtime.scoring import score
from jaxoff.runtime.walk import Chain, Head

GRADIENT_SAMPLES = 32  # from which LoRA-GA starts
_CHECKS_PER_EPOCH = 4  # of the held-out loss. Each also saves the state.
_MOST_SECONDS_UNSAVED = 300


def decompose_gradients(
    run: Run,
    *,
    params: Params,
    batches: Sequence[Batch],
    layers: Collection[str],
    rank: int,
    gamma: float,
) -> Adapters:
    """LoRA-GA's start. Each layer's gradient leaves the device as two factors."""
    adapters = Adapters()

    def decompose(name: str, gradient: jax.Array, weight: Any) -> None:
        adapters[layer_of(name)] = to_numpy(adapter_from(gradient, rank, gamma))
        run.notify(Progress("Decomposing gradients", len(adapters), len(layers)))

    run.notify(Progress("Decomposing gradients", 0, len(layers)))
    objective = Objective(run.head(params), batches)
    kernels = {kernel_of(layer) for layer in layers}
    backward(
        run.chain(params),
        run.first_flows(params.architecture, batches),
        objective,
        kernels,
        decompose,
    )
    return {layer: adapters[layer] for layer in layers}


def start_adapters(
    run: Run, params: Params, layers: Sequence[str], steps: Steps, settings: Finetuning
) -> Adapters:
    if not settings.from_gradients:
        shapes = {layer: params.architecture.shapes[kernel_of(layer)] for layer in layers}
        return draw_adapters(shapes, settings.rank, run.seed)

    def decompose(run: Run) -> dict[str, np.ndarray]:
        batches = steps.batches(steps.training[:GRADIENT_SAMPLES])
        rank = settings.rank
        gamma = settings.gamma
        return _by_name(
            decompose_gradients(
                run, params=params, batches=batches, layers=layers, rank=rank, gamma=gamma
            )
        )

    # An SVD on other hardware may choose other signs, and the trained factors are right only beside
    # their own start.
    return _by_layer(run.journal.once("start", lambda: run.walk(decompose)), layers)


def train_adapters(
    run: Run, *, params: Params, start: Adapters, steps: Steps, settings: Finetuning
) -> tuple[Adapters, list[float], dict[int, float]]:
    """The adapters for the unchanged base, each step's loss, and the held-out loss by the steps
    before it.
    """
    factors = Factors(start, settings, host_device())
    walk = _Walk(run, params, run.chain(params.with_adapters(factors.adapters())), run.head(params))
    losses = list[float]()
    checks = dict[int, float]()

    def check(step: int, since: int) -> None:
        if len(steps.held_out):
            checks[step] = _finite(walk.held_out_loss(steps), step)
        run.notify(
            Trained(
                step,
                steps.count,
                float(np.mean(losses[since:])) if step else None,
                checks.get(step),
            )
        )

    if saved := run.journal.latest_state():
        losses = saved[0]["losses"]
        checks = dict(saved[0]["checks"])
        factors.restore(saved[1])
        run.notify(
            Note(
                f"Resuming: {len(losses)} of {steps.count} steps are finished, in "
                f"{run.journal.folder}"
            )
        )
    del saved
    walk.use(factors.adapters(settings.scaling))
    run.notify(Progress("Training", len(losses), steps.count))
    if not losses and len(steps.held_out):
        check(0, 0)
    between = math.ceil(min(steps.per_epoch, steps.count) / _CHECKS_PER_EPOCH)
    last_saved = time.monotonic()
    for step in range(len(losses), steps.count):
        loss, gradients = walk.loss_and_gradients(steps.batches_at(step))
        losses.append(_finite(loss, step))
        factors.step(_by_layer(gradients, start), rate_at(settings, step, steps.count))
        del gradients
        walk.use(factors.adapters(settings.scaling))
        if is_due := len(losses) % between == 0 or len(losses) == steps.count:
            check(step + 1, since=step - step % between)
        if is_due or time.monotonic() - last_saved > _MOST_SECONDS_UNSAVED:
            run.journal.save_state(
                {"step": step + 1, "losses": losses, "checks": [*checks.items()]}, factors.saved()
            )
            last_saved = time.monotonic()
        run.notify(Progress("Training", step + 1, steps.count))
    adapters = factors.adapters()
    _finite(sum(float(factor.sum()) for factor in jax.tree.leaves(adapters)), steps.count)
    return adapters, losses, checks


@dataclass(frozen=True)
class _Walk:
    run: Run
    params: Params
    chain: Chain
    head: Head

    def use(self, adapters: Adapters) -> None:
        self.chain.factors = _by_name(adapters)

    def loss_and_gradients(self, batches: Sequence[Batch]) -> tuple[float, dict[str, np.ndarray]]:
        objective = Objective(self.head, batches)
        gradients = dict[str, np.ndarray]()

        def keep(name: str, gradient: jax.Array, factor: Any) -> None:
            gradients[name] = fetch_whole(gradient)

        flows = self.run.first_flows(self.params.architecture, batches)
        backward(self.chain, flows, objective, self.chain.factors.keys(), keep)
        return objective.loss, gradients

    def held_out_loss(self, steps: Steps) -> float:
        """A step's worth of samples at a time, which is what the placement has room for."""
        total = 0.0
        tokens = 0
        for batches in steps.held_out_batches():
            finals = self.chain.forward(self.run.first_flows(self.params.architecture, batches))
            scores = score(batches, (self.head, finals))
            total = total + scores.tokens * math.log(scores.perplexity)
            tokens = tokens + scores.tokens
        return total / tokens


def _finite(value: float, step: int) -> float:
    if not math.isfinite(value):
        remedy = "Use a smaller rate (--lr)." if step else "The model itself is broken."
        raise JaxoffError(f"The loss is not finite after {step} steps. {remedy}")
    return value


def _by_name(adapters: Adapters) -> dict[str, np.ndarray]:
    return {
        name: x
        for layer, pair in adapters.items()
        for name, x in zip(factor_names(layer), pair, strict=True)
    }


def _by_layer(factors: dict[str, np.ndarray], layers: Collection[str]) -> Adapters:
    return {layer: (factors[a], factors[b]) for layer in layers for a, b in [factor_names(layer)]}
