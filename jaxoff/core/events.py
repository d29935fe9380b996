"""What a run tells its listener. Algorithms never print."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from jaxoff.core.printable import on_one_line, printable
from jaxoff.core.sizes import format_seconds


class Task:
    """The names of a quantization's tasks, which its plan and its `Progress` share."""

    WRITING = "Writing calibration text"
    ANSWERING = "Answering the samples"
    WEIGHING = "Weighing layers"
    TABLES = "Fitting the token table"
    REPLAYING = "Replaying"
    BLOCKS = "Quantizing"
    PEAKS = "Measuring activations"
    IMPORTANCE = "Measuring the importance matrix"
    TUNING = "Tuning scales"


@dataclass(frozen=True)
class Note:
    """Something that the run decided or found."""

    text: str

    def __str__(self) -> str:
        return printable(self.text)


@dataclass(frozen=True)
class Progress:
    """How far a task has come.

    Attributes:
        job_share: of the whole job, from 0 to 1, if the task is one of several that were planned.
        seconds_left: an estimate, for that whole job.
    """

    task: str
    done: int
    total: int
    job_share: float | None = field(default=None, compare=False)
    seconds_left: float | None = field(default=None, compare=False)

    @property
    def share(self) -> float:
        """Of this task, from 0 to 1."""
        return self.done / max(self.total, 1)

    def __str__(self) -> str:
        parts = [f"{self.task}: {self.done}/{self.total}"]
        if self.job_share is not None:
            parts.append(f"{self.job_share:.0%} of the job")
        if self.seconds_left is not None:
            parts.append(f"{format_seconds(self.seconds_left)} left")
        return ", ".join(parts)


@dataclass(frozen=True)
class BlockFitted:
    """A block's held-out loss after plain rounding, and as it was kept.

    None where there was no data.
    """

    name: str
    loss_before: float | None
    loss_after: float | None
    seconds: float
    # "bits", and the relative "error".
    layers: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    # Of routed experts: the calibration "tokens" of each, and the share of the held-out choices
    # that are "rerouted".
    routing: dict[str, Any] | None = field(default=None, repr=False)
    # The share of the held-out loss that Block-AP's training took off, if there was one. With
    # routed experts, the largest share among the sublayers.
    training_gain: float | None = field(default=None, repr=False)

    def __str__(self) -> str:
        name = on_one_line(self.name)
        if self.loss_before is None or self.loss_after is None:
            return f"{name}: rounded"
        losses = f"held-out loss {self.loss_before:.2e} -> {self.loss_after:.2e}"
        routing = ""
        if self.routing:
            tokens = self.routing["tokens"]
            routing = (
                f", {min(tokens)} to {max(tokens)} tokens an expert, "
                f"{self.routing['rerouted']:.1%} rerouted"
            )
        return f"{name}: {losses}{routing} ({self.seconds:.1f} s)"


@dataclass(frozen=True)
class Tuned:
    """The held-out loss before and after E2E-QP."""

    loss: str
    loss_before: float
    loss_after: float
    steps: int

    def __str__(self) -> str:
        return (
            f"E2E-QP: held-out {self.loss} loss {self.loss_before:.4g} -> {self.loss_after:.4g} "
            f"({self.steps} steps)"
        )


@dataclass(frozen=True)
class Trained:
    """Where a LoRA training stands after so many steps.

    The losses are in nats per predicted token.
    """

    step: int
    steps: int
    # The mean over the steps since the last such event. None before the first step.
    loss: float | None
    held_out_loss: float | None  # None if no sample is held out

    def __str__(self) -> str:
        losses = {"loss": self.loss, "held-out loss": self.held_out_loss}
        shown = ", ".join(
            f"{name} {value:.4f}" for name, value in losses.items() if value is not None
        )
        return f"Step {self.step} of {self.steps}: {shown}"


Event = Note | Progress | BlockFitted | Tuned | Trained
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a run that nobody watches."""
