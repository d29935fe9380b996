"""What a run tells its listener. Algorithms never print."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Note:
    """Something that the run decided or found."""

    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Progress:
    task: str
    done: int
    total: int

    def __str__(self) -> str:
        return f"{self.task}: {self.done}/{self.total}"


@dataclass(frozen=True)
class BlockFitted:
    """A block's held-out loss after plain rounding, and as it was kept. None where there was no data."""

    name: str
    loss_before: float | None
    loss_after: float | None
    seconds: float

    def __str__(self) -> str:
        if self.loss_before is None or self.loss_after is None:
            return f"{self.name}: rounded"
        return f"{self.name}: held-out loss {self.loss_before:.2e} -> {self.loss_after:.2e} ({self.seconds:.1f} s)"


Event = Note | Progress | BlockFitted
Listener = Callable[[Event], None]


def ignore(event: Event) -> None:
    """The listener of a run that nobody watches."""
