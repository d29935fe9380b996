"""The FLOPs that jaxoff's runs in the results of `compare.py` need, and their share of the matmul
rate.

Run it on the cores that they ran on.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.formats.loading import load_shapes
from jaxoff.planning.durations import flops, matmul_rate
from jaxoff.planning.resolve import resolve
from jaxoff.runtime.machine import Machine

LENGTH = 256
RATE_SECONDS = 2


def best_matmul_rate(compute: Compute) -> float:
    deadline = time.perf_counter() + RATE_SECONDS
    rates = [matmul_rate(compute)]
    while time.perf_counter() < deadline:
        rates.append(matmul_rate(compute))
    return max(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    for result in json.loads(parser.parse_args().results.read_text()):
        method = result["run"].removeprefix("jaxoff ")
        if method in ("solve", "block_ap"):
            params = load_shapes(result["model"])
            tokens = np.ones((result["samples"], LENGTH), int)
            cfg = jaxoff.Config(
                bits=result["bits"], method=method, data=tokens, samples=len(tokens)
            )
            machine = Machine.of(params)
            rate = best_matmul_rate(
                machine.compute.for_fitting(cfg.chosen_bits, params.architecture.width)
            )
            needed = flops(params.architecture, resolve(machine, params, cfg))
            row = {name: result[name] for name in ("model", "samples", "bits", "run")}
            print(
                json.dumps(
                    row
                    | {"flops": needed, "rate": rate, "share": needed / rate / result["seconds"]}
                )
            )


if __name__ == "__main__":
    main()
