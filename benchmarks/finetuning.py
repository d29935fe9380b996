"""LoRA through the offloaded walk: against PEFT, within a host budget, and merged back onto the
grid. Linux only.

python benchmarks/finetuning.py curve BASE TRAIN.txt            each step's loss beside PEFT's, from
the same start python benchmarks/finetuning.py memory                          a random 4-bit base
of three times the host budget python benchmarks/finetuning.py merge BASE TRAIN.txt TEST.txt   how
much of the adapter's gain the merged model keeps

BASE is a quantized export.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from costs import costs_of
from random_models import llama_config, write_random_model

import jaxoff
from jaxoff.core.sizes import parse_bytes
from jaxoff.planning.finetuning import draw_steps
from jaxoff.runtime.machine import Machine

BUDGET = "1.5GB"
SETTINGS = jaxoff.Finetuning(batch_size=4, lr=5e-4, validation=32 / 432)  # 100 steps


def task(text: Path, work: Path) -> jaxoff.Config:
    return jaxoff.Config(
        data=text, samples=432, seq_len=128, seed=1, offload=jaxoff.Offload(dir=work)
    )


def curve(work: Path, base: Path, text: Path) -> Iterator[dict[str, Any]]:
    import peft
    import torch
    import transformers

    import jaxoff_torch

    params = jaxoff.load(base)
    cfg = task(text, work)
    ours = jaxoff.finetune(params, cfg, SETTINGS)
    steps = draw_steps(Machine.of(params), params, cfg, SETTINGS)
    untrained = jaxoff.finetune(params, cfg, replace(SETTINGS, lr=0, steps=1, validation=0))
    start = untrained.save(work / "start", overwrite=True)
    model = peft.PeftModel.from_pretrained(
        jaxoff_torch.to_torch(params, dtype=torch.float32), start, is_trainable=True
    )
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, SETTINGS.peak_rate, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, int(SETTINGS.warmup * steps.count), steps.count
    )

    def loss_of(batches: list[dict[str, np.ndarray]]) -> torch.Tensor:
        return model(
            **{
                name: torch.tensor(np.vstack([x[name] for x in batches])).long()
                for name in batches[0]
            }
        ).loss

    theirs = []
    for step in range(steps.count):
        (loss := loss_of(steps.batches_at(step))).backward()
        torch.nn.utils.clip_grad_norm_(trained, SETTINGS.clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    with torch.no_grad():
        held_out = loss_of(steps.batches(steps.held_out)).item()
    for step in (0, *range(24, steps.count, 25)):
        yield {
            "step": step + 1,
            "jaxoff": round(ours.losses[step], 5),
            "peft": round(theirs[step], 5),
        }
    yield {"largest_gap": float(np.abs(np.subtract(ours.losses, theirs)).max())}
    yield {
        "held_out": {
            "base": ours.held_out_losses[0],
            "jaxoff": ours.held_out_losses[steps.count],
            "peft": held_out,
        }
    }


def memory(work: Path) -> Iterator[dict[str, Any]]:
    """All the blocks have the same random weights, and each is stored and read by itself."""
    first = jaxoff.load(
        write_random_model(work / "block", llama_config(1536, 4096, 1), ml_dtypes.bfloat16)
    )
    first = jaxoff.quantize(
        first, jaxoff.Config(bits=4, method="rtn", offload=jaxoff.Offload(dir=work))
    )
    blocks = math.ceil(
        3 * parse_bytes(BUDGET) / (first.report.bits_per_weight / 8 * 1536 * (4 * 1536 + 3 * 4096))
    )
    layers = dict.fromkeys(map(str, range(blocks)), first["model"]["layers"]["0"])
    tree = dict(first) | {"model": first["model"] | {"layers": layers}}
    base = jaxoff.export(
        jaxoff.Params(tree, first.config | {"num_hidden_layers": blocks}), work / "base"
    )
    np.save(work / "tokens.npy", np.random.default_rng(0).integers(0, 8000, (3, 32)))
    flags = [
        "--rank",
        "4",
        "--target",
        "q_proj",
        "--target",
        "v_proj",
        "--batch-size",
        "1",
        "--host-memory",
        BUDGET,
    ]
    command = [
        "finetune",
        base,
        work / "out",
        "--data",
        work / "tokens.npy",
        "--offload-dir",
        work,
        *flags,
    ]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(work / "compiled")}
    costs = costs_of([sys.executable, "-m", "jaxoff", *command], environment)
    size = sum(path.stat().st_size for path in base.glob("*.safetensors"))
    figures = {"resident_mb": round(costs["peak_mb"]), "cpu_seconds": round(costs["cpu_seconds"])}
    yield {"blocks": blocks, "base_mb": round(size / 1e6), "budget": BUDGET} | figures


def merge(work: Path, base: Path, text: Path, test: Path) -> Iterator[dict[str, Any]]:
    params = jaxoff.load(base)
    result = jaxoff.finetune(
        params, task(text, work), SETTINGS, on_event=partial(print, file=sys.stderr)
    )
    adapted = jaxoff.load(result.save(work / "adapter", overwrite=True))
    started = time.process_time()
    merged = jaxoff.load(jaxoff.export(result.merge(), work / "merged", overwrite=True))
    yield {"merging_cpu_seconds": round(time.process_time() - started)}
    rounded = jaxoff.quantize(
        adapted, jaxoff.Config(bits=4, method="rtn", offload=jaxoff.Offload(dir=work))
    )
    models = {
        "base": params,
        "adapter": adapted,
        "merged and rounded": rounded,
        "merged and fitted back": merged,
    }
    losses = {
        name: math.log(jaxoff.evaluate(model, test, samples=64, seq_len=128).perplexity)
        for name, model in models.items()
    }
    for name, loss in losses.items():
        kept = (losses["base"] - loss) / (losses["base"] - losses["adapter"])
        yield {"model": name, "loss": round(loss, 4), "share_of_gain": round(kept, 3)}


def main() -> None:
    benchmarks = {benchmark.__name__: benchmark for benchmark in (curve, memory, merge)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument(
        "--work", type=Path, help="a folder that stays, from whose journals a second run goes on"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for row in benchmarks[args.benchmark](args.work or Path(folder), *args.paths):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
