"""How far a whole job has come, and how long the rest will take."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxoff.core.events import Event, Listener, Progress

# The plan counts as if this share of the job had been timed, and had gone just as it says.
_TRUST_IN_PLAN = 0.1
_LEAST_TIMED_SHARE = 0.03  # of a task, from which on its own pace is known


class Leg(NamedTuple):
    """One task of a job, and the seconds that are planned for it."""

    task: str
    seconds: float


class Pace:
    """Of one task. Its first step also compiles, so the pace is taken from the end of that on."""

    def __init__(self, event: Progress, now: float) -> None:
        self.task = event.task
        self.share = self._first_share = self._timed_from = event.share
        self.now = self._timed_since = now

    def goes_on_with(self, event: Progress) -> bool:
        """Not if that is of another task, or of a walk that has started again."""
        return event.task == self.task and event.share >= self.share

    def add(self, event: Progress, now: float) -> None:
        self.share = event.share
        self.now = now
        if self._timed_from == self._first_share:
            self._timed_from = self.share
            self._timed_since = now

    @property
    def seconds_left(self) -> float | None:
        timed_share = self.share - self._timed_from
        if timed_share < _LEAST_TIMED_SHARE:
            return None
        return (1 - self.share) * (self.now - self._timed_since) / timed_share


class JobClock:
    """A listener that adds the whole job's figures to each `Progress`, and passes the events on.

    The plan gives each task's part of the job. The task in work is timed by its own pace, and
    those that follow by how far the plan has been off so far.

    Attributes:
        seconds: by task, how long it has taken.
    """

    def __init__(self, listener: Listener, now: Callable[[], float] = time.monotonic) -> None:
        self._listener = listener
        self._now = now
        self._legs: Sequence[Leg] = ()
        self._at = 0  # the leg in work
        self._pace: Pace | None = None
        self._planned = 0.0  # seconds, for the work that has been timed
        self.seconds: dict[str, float] = {}

    def expect(self, legs: Sequence[Leg]) -> None:
        """In their order. A job that goes on after a crash may leave any of them out."""
        self._legs = legs

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            event = self._with_job(event)
        self._listener(event)

    def _with_job(self, event: Progress) -> Progress:
        tasks = [leg.task for leg in self._legs]
        if event.task not in tasks[self._at :]:
            return event
        self._at = tasks.index(event.task, self._at)
        pace = self._time(event)
        before = sum(leg.seconds for leg in self._legs[: self._at])
        own = self._legs[self._at].seconds
        after = sum(leg.seconds for leg in self._legs[self._at + 1 :])
        total = before + own + after
        trusted = _TRUST_IN_PLAN * total
        slowness = (sum(self.seconds.values()) + trusted) / (self._planned + trusted)
        own_left = pace.seconds_left
        if own_left is None:
            own_left = slowness * own * (1 - pace.share)
        share = (before + own * pace.share) / total
        return replace(event, job_share=share, seconds_left=own_left + slowness * after)

    def _time(self, event: Progress) -> Pace:
        now = self._now()
        pace = self._pace
        if pace is not None:
            self.seconds[pace.task] = self.seconds.get(pace.task, 0) + now - pace.now
        if pace is None or not pace.goes_on_with(event):
            pace = self._pace = Pace(event, now)
        self._planned += (event.share - pace.share) * self._legs[self._at].seconds
        pace.add(event, now)
        return pace
