import json
import subprocess
import sys
from pathlib import Path

import pytest


def test_a_measured_run_is_not_charged_for_its_callers_memory():
    from benchmarks.costs import costs_of

    costs = costs_of([sys.executable, "-c", "print(len(b'x' * 50_000_000))"])
    assert 50 < costs["peak_mb"] < 100  # this process has loaded torch and JAX


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_gpu_benchmark_runs_at_a_small_size():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    lines = subprocess.check_output([sys.executable, script, "--small"]).splitlines()
    checks, quantizing, decoding, peer = map(json.loads, lines)
    assert len(checks["errors"]) >= 8
    # From so few tokens, the second block can hardly repair what it inherits.
    first, second = quantizing["loss_over_plain_rounding"]
    assert first < 0.9 and second < 1
    assert (
        min(
            *decoding["tokens_per_second"].values(),
            quantizing["share_of_matmul_peak"],
            peer["seconds"],
        )
        > 0
    )
