"""`jaxoff.quantize` on three blocks of Llama-2-7B's shape, with random weights and no downloads.

It prints JSON: each block's time, of which the first includes compiling, and the peak device memory beside the plan's.
"""

import argparse
import json
import os
import tempfile
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import ml_dtypes
import numpy as np
from random_models import llama_config, write_random_model

import jaxoff


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", default="block_ap")
    parser.add_argument("--device-memory", help="a budget, such as 16GB")
    parser.add_argument("--small", action="store_true", help="a size for CPUs, to see that it runs")
    args = parser.parse_args()
    sizes, tokens = ((128, 256), (32, 32)) if args.small else ((4096, 11008), (128, 2048))
    with tempfile.TemporaryDirectory() as folder:
        params = jaxoff.load(write_random_model(Path(folder, "model"), llama_config(*sizes, 3), ml_dtypes.bfloat16))
        data = np.random.default_rng(0).integers(0, params.config["vocab_size"], tokens)
        offload = jaxoff.Offload(dir=folder, device_memory=args.device_memory)
        cfg = jaxoff.Config(bits=4, method=args.method, data=data, offload=offload)
        planned, report = jaxoff.plan(params, cfg), jaxoff.quantize(params, cfg).report
    figures = {
        "device": jax.local_devices()[0].device_kind,
        "method": args.method,
        "placement": str(planned.placement),
        "block_seconds": [round(block.seconds, 2) for block in report.blocks],
        "loss_over_plain_rounding": [round(block.loss_after / block.loss_before, 3) for block in report.blocks],
        "planned_device_bytes": planned.device_bytes,
        "peak_device_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
