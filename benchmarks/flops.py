"""The FLOPs that jaxoff's runs in the results of `compare.py` need, and their share of the matmul rate.

Run it on the cores that they ran on.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import jaxoff
from jaxoff.formats.loading import load_shapes
from jaxoff.jobs.calibration import workload_of
from jaxoff.jobs.layer_grids import grids_for
from jaxoff.jobs.plan import flops, matmul_rate
from jaxoff.runtime.precision import fitting_precision

LENGTH, RATE_SECONDS = 256, 2


def best_matmul_rate() -> float:
    deadline, rates = time.perf_counter() + RATE_SECONDS, [matmul_rate()]
    while time.perf_counter() < deadline:
        rates.append(matmul_rate())
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    for result in json.loads(parser.parse_args().results.read_text()):
        method = result["run"].removeprefix("jaxoff ")
        if method in ("solve", "block_ap"):
            params, tokens = load_shapes(result["model"]), np.ones((result["samples"], LENGTH), int)
            cfg = jaxoff.Config(bits=result["bits"], method=method, data=tokens, samples=len(tokens))
            with fitting_precision(grids_for(params, cfg).values(), params.architecture.width):
                rate = best_matmul_rate()
            needed = flops(params.architecture, cfg, workload_of(params, cfg))
            row = {name: result[name] for name in ("model", "samples", "bits", "run")}
            print(json.dumps(row | {"flops": needed, "rate": rate, "share": needed / rate / result["seconds"]}))


if __name__ == "__main__":
    main()
