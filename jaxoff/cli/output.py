"""What a command prints, as `--json` and `--quiet` choose."""

import json
import math
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from typing import Any, TextIO

from jaxoff.cli import cluster
from jaxoff.cli.console import show_events
from jaxoff.core.events import Listener, ignore
from jaxoff.core.printable import printable


@dataclass(frozen=True)
class Output:
    """Only this writes to stdout.

    Warnings and errors do not pass through it, so `quiet` keeps them.
    """

    stdout: TextIO
    as_json: bool
    quiet: bool

    def show_events(self) -> AbstractContextManager[Listener]:
        return nullcontext(ignore) if self.quiet else show_events()

    def print_note(self, text: str) -> None:
        if not self.quiet and cluster.prints():
            print(printable(text), file=sys.stderr)

    def print_result(self, record: Any, text: str) -> None:
        """Once for each command: `record` for programs, or `text` for people."""
        if self.as_json:
            print(json.dumps(_null_non_finite(record)), file=self.stdout, flush=True)
        elif text:
            print(printable(text), file=self.stdout, flush=True)

    def print_piece(self, text: str) -> None:
        """In place of `print_result`, for a model's own text. A file or a pipe gets it exactly."""
        if self.stdout.isatty():
            text = printable(text)
        print(text, end="", file=self.stdout, flush=True)


@contextmanager
def open_output(as_json: bool, quiet: bool) -> Iterator[Output]:
    """Whatever a library prints meanwhile goes to stderr."""
    if quiet:  # the libraries read these when they are imported
        os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    output = Output(sys.stdout, as_json, quiet)
    with redirect_stdout(sys.stderr):
        yield output


def _null_non_finite(value: Any) -> Any:
    """JSON has no word for NaN, or for a perplexity that overflows."""
    if isinstance(value, dict):
        return {key: _null_non_finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_null_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
