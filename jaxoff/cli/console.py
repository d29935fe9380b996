"""Events on stderr: progress bars in a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from jaxoff.cli import cluster
from jaxoff.core.events import Event, Listener, Progress, ignore
from jaxoff.core.sizes import format_seconds

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def show_events() -> Iterator[Listener]:
    if not cluster.prints():
        yield ignore
        return
    console = Console(stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True)
    if not console.is_terminal:
        yield _Lines(console)
        return
    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
    )
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False
    ) as bars:
        yield _Bars(console, bars)


class _Lines:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._marks: dict[str, list[tuple[float, int]]] = {}
        self._last_line = 0.0

    def __call__(self, event: Event) -> None:
        if isinstance(event, Progress):
            self._show(event, self._time_left(event))
        else:
            self._console.print(str(event))

    def _time_left(self, event: Progress) -> str:
        """From the pace since the first step ended, because that step also compiles."""
        marks = self._marks.setdefault(event.task, [])
        now = time.monotonic()
        if event.done == 0:
            marks.clear()
        if len(marks) < 2 and event.done not in (done for _, done in marks):
            marks.append((now, event.done))
        since, done_then = marks[-1]
        if not done_then < event.done < event.total:
            return ""
        seconds = (now - since) / (event.done - done_then) * (event.total - event.done)
        return f"{format_seconds(seconds)} left"

    def _show(self, event: Progress, left: str) -> None:
        if event.done == 0 or time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._console.print(f"{event}, {left}" if left else str(event))
            self._last_line = time.monotonic()


class _Bars(_Lines):
    def __init__(self, console: Console, bars: progress.Progress) -> None:
        super().__init__(console)
        self._bars = bars
        self._tasks: dict[str, progress.TaskID] = {}

    def _show(self, event: Progress, left: str) -> None:
        if event.task not in self._tasks:
            self._tasks[event.task] = self._bars.add_task(event.task, total=event.total, left="")
        self._bars.update(self._tasks[event.task], completed=event.done, left=left)
