"""Decoding on this machine: one row beside transformers and llama.cpp, and many rows beside one
forward pass.
"""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import jaxoff

LONG = 120
PROMPT = [504, 3575, 282, 4649]
ROWS = 64
LENGTH = 256


def seconds(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def without_endings(params: jaxoff.Params) -> jaxoff.Params:
    """So that it writes as many tokens as it is asked for."""
    return jaxoff.Params(params, params.config | {"eos_token_id": None})


def one_row(model: str) -> dict[str, Any]:
    """Tokens a second, of a whole call after the first: the best of three, in turns."""
    grid = {"bits": 4, "embedding_bits": 8, "group_size": 32, "method": "rtn"}
    packed = jaxoff.quantize(jaxoff.load(model), jaxoff.Config(**grid, format="gguf"))
    endless = without_endings(packed)
    writers = {"jaxoff": lambda: jaxoff.generate(endless, PROMPT, max_new_tokens=LONG)}
    options = {
        "min_new_tokens": LONG,
        "max_new_tokens": LONG,
        "do_sample": False,
        "pad_token_id": 0,
    }
    for dtype in ("bfloat16", "float32"):
        dense = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        writers[f"transformers, {dtype}"] = partial(
            dense.generate, torch.tensor([PROMPT]), **options
        )
    figures = {"jaxoff's first call, seconds": seconds(writers["jaxoff"])}
    times = np.min([list(map(seconds, writers.values())) for _ in range(3)], axis=0)
    figures |= dict(zip(writers, LONG / times, strict=True))
    if shutil.which("llama-bench"):
        with tempfile.TemporaryDirectory() as folder:
            jaxoff.export(packed, Path(folder, "out"), format="gguf")
            flags = [
                "-p",
                "0",
                "-n",
                str(LONG),
                "-r",
                "3",
                "-t",
                str(torch.get_num_threads()),
                "-o",
                "json",
            ]
            command = ["llama-bench", "-m", f"{folder}/out/model.gguf", *flags]
            figures["llama.cpp"] = max(
                json.loads(subprocess.check_output(command))[0]["samples_ts"]
            )
    return figures


def many_rows(model: str) -> dict[str, Any]:
    """Seconds, with compiling."""
    params = without_endings(jaxoff.load(model))
    written = []
    starts = np.zeros((ROWS, 1), int)
    writing = seconds(
        lambda: written.append(
            jaxoff.generate(params, starts, max_new_tokens=LENGTH - 1, temperature=1)
        )
    )
    forward = seconds(lambda: jaxoff.evaluate(params, np.hstack([starts, *written])))
    return {"writing": writing, "forward pass": forward, "ratio": writing / forward}


def main() -> None:
    benchmarks = {"one-row": one_row, "many-rows": many_rows}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    args = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    print(
        json.dumps(
            {
                name: round(value, 2)
                for name, value in benchmarks[args.benchmark](args.model).items()
            }
        )
    )


if __name__ == "__main__":
    main()
