"""The time and peak memory of a command, with its children. Linux only."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

# A child's peak memory starts at its parent's, so a small process stands between the caller and the
# command.
LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(code)
"""


def costs_of(
    command: Sequence[Any], environment: Mapping[str, str] | None = None
) -> dict[str, float]:
    launch = [sys.executable, "-c", LAUNCHER, *map(str, command)]
    started = time.perf_counter()
    outcome = subprocess.run(
        launch, capture_output=True, text=True, errors="replace", env=environment, check=False
    )
    if outcome.returncode:
        raise RuntimeError(outcome.stderr[-2000:])
    cpu_seconds, kibibytes = map(float, outcome.stdout.split())
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": cpu_seconds,
        "peak_mb": kibibytes * 1024 / 1e6,
    }
