"""The time and peak memory of a command, with its children. Linux only."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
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
    command: Sequence[Any], environment: Mapping[str, str] | None = None, log: Path | None = None
) -> dict[str, float]:
    """What the command prints goes to `log` as it comes."""
    launch = [sys.executable, "-c", LAUNCHER, *map(str, command)]
    started = time.perf_counter()
    with log.open("w+b") if log else tempfile.TemporaryFile() as output:
        outcome = subprocess.run(
            launch, stdout=subprocess.PIPE, stderr=output, env=environment, check=False
        )
        if outcome.returncode:
            output.seek(0)
            raise RuntimeError(output.read()[-2000:].decode(errors="replace"))
    cpu_seconds, kibibytes = map(float, outcome.stdout.split())
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": cpu_seconds,
        "peak_mb": kibibytes * 1024 / 1e6,
    }
