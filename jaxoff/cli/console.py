"""Events on stderr: a progress bar in a terminal, and plain lines anywhere else."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from rich import progress
from rich.console import Console

from jaxoff.cli import cluster
from jaxoff.core.clock import Pace
from jaxoff.core.events import Event, Listener, Progress, ignore

_SECONDS_BETWEEN_LINES = 15
_MOST_SILENT_SECONDS = 60

Show = Callable[[Progress], None]


@contextmanager
def show_events() -> Iterator[Listener]:
    if not cluster.prints():
        yield ignore
        return
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    with _bar(console) if console.is_terminal else _lines(console) as show:
        yield _Listener(console, show)


class _Listener:
    """A task that is no part of a planned job gets its time left from its own pace."""

    def __init__(self, console: Console, show: Show) -> None:
        self._console = console
        self._show = show
        self._pace: Pace | None = None

    def __call__(self, event: Event) -> None:
        if not isinstance(event, Progress):
            self._console.print(str(event))
            return
        if self._pace is None or not self._pace.goes_on_with(event):
            self._pace = Pace(event, time.monotonic())
        self._pace.add(event, time.monotonic())
        if event.job_share is None:
            event = replace(event, seconds_left=self._pace.seconds_left)
        self._show(event)


@contextmanager
def _bar(console: Console) -> Iterator[Show]:
    description = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(), progress.TimeElapsedColumn(), description
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as bars:
        bar = bars.add_task("", total=None)

        def show(event: Progress) -> None:
            share = event.share if event.job_share is None else event.job_share
            # A bar that is once full stops its clock, and another task may follow.
            bars.update(bar, description=str(event), total=1, completed=min(share, 0.999))

        yield show


@contextmanager
def _lines(console: Console) -> Iterator[Show]:
    log = _Log(console)
    has_ended = threading.Event()

    def keep_alive() -> None:
        while not has_ended.wait(_MOST_SILENT_SECONDS / 4):
            log.repeat_if_silent()

    thread = threading.Thread(target=keep_alive, name="jaxoff-log", daemon=True)
    thread.start()
    try:
        yield log.show
    finally:
        has_ended.set()
        thread.join()


class _Log:
    """Not too many lines, and yet some during a step that takes minutes."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._latest: tuple[Progress, float] | None = None  # with its time
        self._last_line = 0.0

    def show(self, event: Progress) -> None:
        now = time.monotonic()
        self._latest = event, now
        if event.done == 0 or now - self._last_line > _SECONDS_BETWEEN_LINES:
            self._print(event)

    def repeat_if_silent(self) -> None:
        now = time.monotonic()
        if self._latest is None or now - self._last_line < _MOST_SILENT_SECONDS:
            return
        event, then = self._latest
        if event.seconds_left is not None:
            event = replace(event, seconds_left=max(event.seconds_left - (now - then), 0))
        self._print(event)

    def _print(self, event: Progress) -> None:
        self._console.print(str(event))
        self._last_line = time.monotonic()
