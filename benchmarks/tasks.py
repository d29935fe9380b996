"""Where a run of jaxoff spent its time, and how near each task came to the CPU's matmul peak."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxoff.core.compute import Compute
from jaxoff.planning.durations import matmul_rate

_TRIES = 20  # at the peak, of which the best counts


def tasks_of(command: Sequence[Any], out: Path) -> dict[str, Any]:
    """`command` is the `jaxoff quantize` that wrote `out`. Call this on the cores that it had."""
    words = list(map(str, command))
    at = words.index("quantize")
    model, _, *flags = words[at + 1 :]
    plan = json.loads(subprocess.check_output([*words[:at], "plan", model, *flags, "--json"]))
    report = json.loads((out / "jaxoff.json").read_text())["report"]
    compute = Compute(precision=report["versions"]["arithmetic"].split()[0])
    return {
        "blocks": len(report["blocks"]),
        "seconds": report["task_seconds"],
        "flops": plan["flops"],
        "peak": max(matmul_rate(compute) for _ in range(_TRIES)),
        "planned_seconds": plan["seconds"],
    }


def print_tasks(results: Sequence[dict[str, Any]]) -> None:
    for result in results:
        if (tasks := result.get("tasks")) is None:
            continue
        print(
            f"\n{result['run']} at {result['target']}: planned {tasks['planned_seconds']:.0f} s, "
            f"with a matmul peak of {tasks['peak'] / 1e9:.0f} GFLOP/s\n\n"
            "| task | seconds a block | share of the peak |\n|---|---|---|"
        )
        for task, seconds in tasks["seconds"].items():
            share = tasks["flops"][task] / tasks["peak"] / seconds
            print(f"| {task} | {seconds / tasks['blocks']:.1f} | {share:.0%} |")
