"""The one trainer of the whole model: for E2E-QP, LoRA fine-tuning and the merge's distillation.

Each step is a walk forward and back. What is trained is one float32 vector, which stays on the host
with AdamW's state: at 70B that is gigabytes, and its arithmetic is slight.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxoff.core.events import Note, Progress
from jaxoff.data.steps import Steps
from jaxoff.formats.upgrades import upgrade_training_state
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.submesh import host_device
from jaxoff.quant.matmul import Weight
from jaxoff.runtime.backward import backward
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Walk
from jaxoff.runtime.scoring import score
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Chain, Head

_CHECKS_PER_EPOCH = 4  # of the held-out loss. Each also saves the state.
_MOST_SECONDS_UNSAVED = 300

State = tuple[jax.Array, optax.OptState]


class Trainable(ABC):
    """Some of a model's numbers, as one vector.

    Attributes:
        params: the model that the walks run.
        wanted: the names of the weights whose gradients give the vector's.
    """

    params: Params
    wanted: Collection[str]

    @abstractmethod
    def start(self) -> np.ndarray: ...

    @abstractmethod
    def install(self, chain: Chain, values: np.ndarray) -> None:
        """Have the next walks run the model at these values."""

    def reduce(self, gradient: jax.Array, weight: Weight) -> jax.Array:
        """What leaves the device of a wanted weight's gradient."""
        return gradient

    @abstractmethod
    def join(self, gradients: Mapping[str, np.ndarray]) -> np.ndarray:
        """The vector's gradient, from what `reduce` gave for each wanted weight."""


class AdamW(NamedTuple):
    clip: float  # the most that the gradient's norm may be, or 0
    epsilon: float = 1e-8
    weight_decay: float = 0

    def at_unit_rate(self) -> optax.GradientTransformation:
        clipping = optax.clip_by_global_norm(self.clip or float(jnp.finfo(jnp.float32).max))
        adam = optax.adamw(1.0, eps=self.epsilon, weight_decay=self.weight_decay)
        return optax.chain(clipping, adam)


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # each step's, before its update
    checks: dict[int, float] = field(default_factory=dict)  # held-out losses, by the steps before

    @property
    def least_check(self) -> float:
        return min(self.checks.values())


@dataclass(frozen=True)
class Course:
    """How a training goes.

    Attributes:
        task: its name in the progress.
        rate_at: by the step, which counts from 0.
        keeps_best: the result is the values at the best check, and not the last ones.
        most_unchecked: the most steps between two checks, however long an epoch is.
        watch: sees the history after each step, and whether a check was due. It may raise.
    """

    task: str
    steps: Steps
    optimizer: AdamW
    rate_at: Callable[[int], float]
    keeps_best: bool = False
    most_unchecked: float = math.inf
    watch: Callable[[History, bool], None] = lambda history, was_due: None

    @property
    def check_interval(self) -> int:
        steps = min(self.steps.per_epoch, self.steps.count)
        return int(min(math.ceil(steps / _CHECKS_PER_EPOCH), self.most_unchecked))


class Teacher:
    """A reference model's final flows, for steps that read their samples in order."""

    def __init__(self, walk: Walk, params: Params, steps: Steps) -> None:
        # It is walked only here, so its weights stay where they are.
        streaming = replace(walk, placement=replace(walk.placement, weights="disk"))
        finals = []
        for samples in (steps.training, steps.held_out):
            flows = walk.first_flows(params.chain, steps.batches(samples))
            finals.append(
                streaming.chain(params).forward(flows, "Running the reference", walk.notify)
            )
        self._training, self._held_out = finals
        self._steps = steps
        self._head = walk.head(params)
        self._remaining: Iterator[Flow] | None = None

    def targets_at(self, step: int) -> tuple[Head, Iterator[Flow]]:
        """From that step's first batch on. A store is read in order, so the steps must be too."""
        place = step % self._steps.per_epoch
        if self._remaining is None or place == 0:
            first = place * self._steps.size // self._steps.rows
            self._remaining = islice(self._training, first, None)
        return self._head, self._remaining

    @property
    def held_out_targets(self) -> tuple[Head, Store]:
        return self._head, self._held_out


class Trainer:
    """The loss is the KL from the teacher if there is one, and else that of the next token."""

    def __init__(
        self, walk: Walk, trainable: Trainable, course: Course, teacher: Teacher | None = None
    ) -> None:
        self._walk = walk
        self._trainable = trainable
        self._course = course
        self._teacher = teacher
        self._chain = walk.chain(trainable.params)
        self._head = walk.head(trainable.params)
        self._device = host_device()
        values = jax.device_put(trainable.start(), self._device)
        with jax.default_device(self._device):
            state = values, course.optimizer.at_unit_rate().init(values)
        self._state: State = jax.device_put(state, self._device)
        self._best = self._values if course.keeps_best else None
        self.history = History()

    def train(self, journal: Journal) -> np.ndarray:
        """Go on from the journal's state, if it has one. The model is left at the result."""
        course = self._course
        count = course.steps.count
        self._resume(journal)
        done = len(self.history.losses)
        self._trainable.install(self._chain, self._values)
        self._walk.notify(Progress(course.task, done, count))
        if not done and len(course.steps.held_out):
            self._check()
            course.watch(self.history, True)
        last_saved = time.monotonic()
        for step in range(done, count):
            self._step(step)
            is_due = (step + 1) % course.check_interval == 0 or step + 1 == count
            if is_due and len(course.steps.held_out):
                self._check()
            course.watch(self.history, is_due)
            if is_due or time.monotonic() - last_saved > _MOST_SECONDS_UNSAVED:
                self._save(journal)
                last_saved = time.monotonic()
            self._walk.notify(Progress(course.task, step + 1, count))
        if self._best is None:
            return self._values
        self._trainable.install(self._chain, self._best)
        return self._best

    def held_out_loss(self, steps: Steps) -> float:
        """`steps` are the course's, or the same with fewer labels."""
        targets = self._teacher.held_out_targets if self._teacher else None
        total = 0.0
        tokens = 0
        for batches in steps.held_out_batches():
            flows = self._walk.first_flows(self._trainable.params.chain, batches)
            scores = score(batches, (self._head, self._chain.forward(flows)), targets)
            loss = math.log(scores.perplexity) if scores.kl is None else scores.kl
            total += scores.tokens * loss
            tokens += scores.tokens
        return total / tokens

    @property
    def _values(self) -> np.ndarray:
        values, _ = self._state
        return np.array(values)

    def _step(self, step: int) -> None:
        trainable = self._trainable
        gradients: dict[str, np.ndarray] = {}

        def keep(name: str, gradient: jax.Array, weight: Weight) -> None:
            gradients[name] = fetch_whole(trainable.reduce(gradient, weight))

        batches = self._course.steps.batches_at(step)
        targets = self._teacher.targets_at(step) if self._teacher else None
        objective = Objective(self._head, batches, targets)
        flows = self._walk.first_flows(trainable.params.chain, batches)
        backward(self._chain, flows, objective, trainable.wanted, keep)
        self.history.losses.append(objective.loss)
        inputs = trainable.join(gradients), np.float32(self._course.rate_at(step))
        gradients.clear()
        gradient, rate = jax.device_put(inputs, self._device)
        self._state = _update(self._course.optimizer, self._state, gradient, rate)
        trainable.install(self._chain, self._values)

    def _check(self) -> None:
        history = self.history
        loss = self.held_out_loss(self._course.steps)
        if self._best is not None and history.checks and loss < history.least_check:
            self._best = self._values
        history.checks[len(history.losses)] = loss

    def _save(self, journal: Journal) -> None:
        history = self.history
        progress = {
            "step": len(history.losses),
            "losses": history.losses,
            "checks": list(history.checks.items()),
        }
        arrays = jax.device_get(jax.tree.leaves(self._state))
        if self._best is not None:
            arrays.append(self._best)
        journal.save_state(progress, arrays)

    def _resume(self, journal: Journal) -> None:
        saved = journal.latest_state()
        if saved is None:
            return
        progress, arrays = upgrade_training_state(*saved)
        self.history = History(progress["losses"], dict(progress["checks"]))
        if self._best is not None:
            self._best = arrays.pop()
        state = jax.tree.unflatten(jax.tree.structure(self._state), arrays)
        self._state = jax.device_put(state, self._device)
        finished = f"{progress['step']} of {self._course.steps.count} steps"
        self._walk.notify(Note(f"Resuming: {finished} are finished already, in {journal.folder}"))


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _update(optimizer: AdamW, state: State, gradient: jax.Array, rate: jax.Array) -> State:
    values, moments = state
    updates, moments = optimizer.at_unit_rate().update(gradient, moments, values)
    return values + rate * updates, moments
