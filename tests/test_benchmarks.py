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
def test_the_gpu_benchmark_runs_at_a_small_size():
    script = Path(__file__).parents[1] / "benchmarks" / "gpu.py"
    figures = json.loads(subprocess.check_output([sys.executable, script, "--small"]))
    assert 0 < figures["bf16_error"] < 0.03
    assert {"share_of_matmul_peak", "transfer_overlap", "pytorch_step_seconds"} <= figures.keys()
