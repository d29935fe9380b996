"""All that a card can show, in at most 8 minutes and with no downloads, on random blocks of
Llama-2-7B's shape.

It checks the fused paths against plain ones, quantizes beside auto-round if that is installed, and
decodes. Each part has a process and a time limit of its own, and prints one line of JSON. A failed
check makes the exit code 1.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
from gpu_checks import MOST_ERROR, attention_errors, decoding_error, inverse_error, matmul_errors
from random_models import llama_config, write_random_model

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.core.events import Progress
from jaxoff.planning.durations import flops_by_task, matmul_rate
from jaxoff.planning.resolve import resolve
from jaxoff.runtime.machine import Machine


class Size(NamedTuple):
    width: int
    mlp_width: int
    blocks: int
    samples: int
    length: int
    peer_steps: int


FULL = Size(4096, 11008, 3, 128, 2048, 200)
SMALL = Size(128, 256, 2, 8, 32, 2)
GRID = {"bits": 4, "group_size": 128}
Figures = dict[str, Any]


def tokens_of(size: Size) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 8192, (size.samples, size.length))


def checks(model: Path, size: Size) -> Figures:
    compute = Compute.for_device(jax.local_devices()[0])
    errors = dict([*attention_errors(compute, size.length), *matmul_errors(compute, size.width)])
    errors["inverse"] = inverse_error(size.width // 2)
    return {
        "device": jax.local_devices()[0].device_kind,
        "precision": compute.precision,
        "errors": errors,
    }


def quantizing(model: Path, size: Size) -> Figures:
    """The default method. The first block's time includes compiling."""
    params = jaxoff.load(model)
    cfg = jaxoff.Config(**GRID, data=tokens_of(size), offload=jaxoff.Offload(dir=model.parent))
    machine = Machine.of(params)
    planned = jaxoff.plan(params, cfg)
    report = jaxoff.quantize(params, cfg).report
    rate = (
        sum(flops_by_task(params.architecture, resolve(machine, params, cfg)).values())
        / size.blocks
        / report.blocks[-1].seconds
    )
    return {
        "placement": str(planned.placement),
        "seconds": report.seconds,
        "block_seconds": [block.seconds for block in report.blocks],
        "share_of_matmul_peak": rate / matmul_rate(machine.compute),
        "loss_over_plain_rounding": [
            block.loss_after / block.loss_before for block in report.blocks
        ],
        "planned_device_bytes": planned.device_bytes,
        "peak_device_bytes": (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
    }


def decoding(model: Path, size: Size) -> Figures:
    """One row, once the loop is compiled.

    The model has only a few blocks, so compare the two rates.
    """
    dense = jaxoff.load(model)
    packed = jaxoff.quantize(
        dense, jaxoff.Config(**GRID, method="rtn", offload=jaxoff.Offload(dir=model.parent))
    )
    prompt = tokens_of(size)[0, :8]
    marks = []
    rates = {}

    def mark(event: Any) -> None:
        if isinstance(event, Progress):
            marks.append((event.done, time.perf_counter()))

    for name, params in {"dense": dense, "packed": packed}.items():
        marks.clear()
        endless = jaxoff.Params(params, params.config | {"eos_token_id": None})
        written = jaxoff.generate(
            endless, prompt, max_new_tokens=max(size.length // 4, 64), on_event=mark
        )
        tokens, seconds = np.subtract(marks[-1], marks[1])
        rates[name] = tokens / seconds
    return {
        "tokens_per_second": rates,
        "errors": {"decoding": decoding_error(packed, prompt, written)},
    }


def peer(model: Path, size: Size) -> Figures:
    """auto-round with its default steps and batch.

    Its time is comparable with `quantizing`'s "seconds".
    """
    if not find_spec("auto_round"):
        return {"skipped": "auto-round is not installed"}
    import torch
    from auto_round import AutoRound
    from transformers import AutoModelForCausalLM, ByT5Tokenizer

    on_card = torch.cuda.is_available()
    dense = AutoModelForCausalLM.from_pretrained(model)
    if not on_card and size is FULL:
        return {"skipped": "this PyTorch cannot use the card"}
    data = {
        "dataset": list(torch.tensor(tokens_of(size)).split(1)),
        "nsamples": size.samples,
        "seqlen": size.length,
    }
    started = time.perf_counter()
    # It wants a tokenizer, though it is given token ids. This one needs no files.
    AutoRound(
        dense,
        ByT5Tokenizer(),
        **GRID,
        **data,
        iters=size.peer_steps,
        device_map=0 if on_card else "cpu",
    ).quantize()
    seconds = time.perf_counter() - started
    peak = torch.cuda.max_memory_allocated() if on_card else None
    return {
        "seconds": seconds,
        "seconds_per_block": seconds / size.blocks,
        "peak_device_bytes": peak,
    }


PARTS = {
    "checks": (checks, 70),
    "quantize": (quantizing, 170),
    "decode": (decoding, 80),
    "auto-round": (peer, 130),
}


def in_own_process(part: str, model: Path, flags: list[str]) -> Figures:
    """So that each has the whole card, and its own peak."""
    command = [sys.executable, __file__, "--part", part, "--model", str(model), *flags]
    limit = PARTS[part][1]
    try:
        outcome = subprocess.run(command, stdout=subprocess.PIPE, timeout=limit, check=False)
    except subprocess.TimeoutExpired:
        return {"unfinished": f"it was stopped after {limit} seconds"}
    return (
        {"failed": "see the error above"}
        if outcome.returncode
        else json.loads(outcome.stdout.splitlines()[-1])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for CPUs, to see that it runs")
    parser.add_argument("--part", choices=PARTS, help="only this one, with no time limit")
    parser.add_argument("--model", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    size = SMALL if args.small else FULL
    failed = False
    with tempfile.TemporaryDirectory() as folder:
        config = llama_config(size.width, size.mlp_width, size.blocks) | {
            "max_position_embeddings": 4096
        }
        model = args.model or write_random_model(Path(folder, "model"), config, ml_dtypes.bfloat16)
        for part in [args.part] if args.part else PARTS:
            figures = (
                PARTS[part][0](model, size)
                if args.part
                else in_own_process(part, model, sys.argv[1:])
            )
            wrong = [
                name for name, error in figures.get("errors", {}).items() if not error < MOST_ERROR
            ]
            failed |= (
                bool(wrong) or "failed" in figures or (part == "checks" and "unfinished" in figures)
            )
            print(
                json.dumps({"part": part} | figures | ({"wrong": wrong} if wrong else {})),
                flush=True,
            )
    sys.exit(failed and not args.model)  # a part's own process leaves the verdict to the first one


if __name__ == "__main__":
    main()
