"""Peak memory and time of the offload tiers, and how well `plan` predicts them. Linux only.

python benchmarks/memory.py depth      a random Llama through the command, and one ten times as deep
python benchmarks/memory.py samples    one of its blocks, on some samples, and on ten times as many
python benchmarks/memory.py plan       planned against measured peaks, on three shapes python
benchmarks/memory.py banks      a block of 256 experts, under a budget that is smaller than its
weights python benchmarks/memory.py tiers      all on disk against all in memory, on distilgpt2
python benchmarks/memory.py spills     resident memory over 200 spills
"""

import argparse
import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import psutil
from costs import costs_of
from random_models import QWEN3_235B, llama_config, write_random_model

import jaxoff
from jaxoff.fitting import bank, block_ap, held_out, solve, sorted_stream, stage, streams
from jaxoff.fitting.problems import one_stream, probes, routed_layer, sublayers
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime import budget, folders, scoring, spill

BUDGET = "1.5GB"


def random_tokens(folder: Path, samples: int, length: int) -> Path:
    path = folder / f"tokens-{samples}x{length}.npy"
    np.save(path, np.random.default_rng(0).integers(0, 8000, (samples, length)))
    return path


def run_command(model: Path, tokens: Path, *flags: str) -> dict[str, float]:
    """The peak resident megabytes and the seconds of one `jaxoff quantize`, which compiles all that
    it needs.
    """
    with tempfile.TemporaryDirectory(dir=model.parent) as work:
        command = [
            "quantize",
            model,
            f"{work}/out",
            "--bits",
            "4",
            "--data",
            tokens,
            "--offload-dir",
            work,
            *flags,
        ]
        costs = costs_of(
            [sys.executable, "-m", "jaxoff", *command],
            os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{work}/compiled"},
        )
        return {"resident_mb": round(costs["peak_mb"]), "seconds": round(costs["seconds"], 1)}


def run_llama(folder: Path, blocks: int, samples: int, length: int, *flags: str) -> dict[str, Any]:
    model = write_random_model(
        folder / f"llama-{blocks}", llama_config(512, 1408, blocks), ml_dtypes.bfloat16
    )
    figures = run_command(model, random_tokens(folder, samples, length), *flags)
    size = sum(path.stat().st_size for path in model.glob("*.safetensors"))
    return {
        "blocks": blocks,
        "model_mb": round(size / 1e6),
        "samples": samples,
        "length": length,
    } | figures


def depth(folder: Path) -> Iterator[dict[str, Any]]:
    return (run_llama(folder, blocks, 16, 128, "--host-memory", BUDGET) for blocks in (6, 60))


def samples(folder: Path) -> Iterator[dict[str, Any]]:
    return (run_llama(folder, 1, count, 256, "--host-memory", BUDGET) for count in (64, 640))


def live_device_bytes() -> int:
    arrays = (array for array in jax.live_arrays() if array.sharding.memory_kind == "device")
    return sum({array.unsafe_buffer_pointer(): array.nbytes for array in arrays}.values())


@contextmanager
def device_peak() -> Iterator[list[int]]:
    """The CPU backend keeps no statistics.

    So at each large step: live arrays, plus XLA's outputs and scratch.
    """
    peak = [0]
    extra = {}
    names = {
        stage: ("train_step", "first_state"),
        streams: ("run_stage",),
        solve: ("input_hessian", "sketched_hessian", "solve_layer", "solve_experts"),
        sublayers: ("inner_of", "finish_sublayer", "add_posed"),
        one_stream: ("inner_of", "finish_sublayer", "add_posed", "rescale_sharded"),
        probes: ("add_probes",),
        block_ap: ("pack_block",),
        scoring: ("_summarize",),
        routed_layer: ("add_tile",),
        sorted_stream: ("gated_outputs",),
        bank: ("train_step", "first_state", "_pack_trained", "map_kernels"),
        held_out: ("_select_experts",),
    }
    steps = [(module, name) for module in names for name in names[module]]

    def watched(step: Any) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(arguments)):
                return step(*arguments)  # it is part of a bank's step
            key = (step, str(jax.tree.map(lambda leaf: getattr(leaf, "shape", leaf), arguments)))
            if key not in extra:
                needs = step.lower(*arguments).compile().memory_analysis()
                extra[key] = (
                    needs.temp_size_in_bytes
                    + needs.output_size_in_bytes
                    - needs.alias_size_in_bytes
                )
            peak[0] = max(peak[0], live_device_bytes() + extra[key])
            return step(*arguments)

        return call

    originals = [(module, name, getattr(module, name)) for module, name in steps]
    for module, name, step in originals:
        setattr(module, name, watched(step))
    yield peak
    for module, name, step in originals:
        setattr(module, name, step)


@contextmanager
def disk_peak(folder: Path) -> Iterator[list[int]]:
    peak = [0]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.03):
            peak[0] = max(peak[0], folders.bytes_in(folder))

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    stop.set()


def plan(folder: Path) -> Iterator[dict[str, Any]]:
    """Each figure is [planned, measured].

    Resident memory is that of the command, with the default placement.
    """
    gpt2 = {"model_type": "gpt2", "vocab_size": 8192, "n_embd": 256, "n_head": 8, "n_layer": 3}
    t5 = {
        "model_type": "t5",
        "vocab_size": 8192,
        "d_model": 512,
        "d_kv": 64,
        "num_heads": 8,
        "d_ff": 2048,
    }
    shapes = {
        "wide llama": (llama_config(1024, 2816, 3), ml_dtypes.bfloat16, 8, 64),
        "long gpt2": (gpt2, np.float32, 4, 1024),
        "t5": (t5 | {"num_layers": 2}, np.float32, 8, 256),
    }
    for name, (config, dtype, samples, length) in shapes.items():
        model = write_random_model(folder / name, config, dtype)
        tokens = random_tokens(folder, samples, length)
        work = folder / f"{name} work"
        cfg = jaxoff.Config(
            bits=4, data=tokens, offload=jaxoff.Offload(activations="disk", dir=work)
        )
        planned = jaxoff.plan(model, cfg)
        with device_peak() as device, disk_peak(work) as disk:
            jaxoff.quantize(jaxoff.load(model), cfg)
        by_default = jaxoff.plan(model, jaxoff.Config(bits=4, data=tokens))
        yield {
            "shape": name,
            "device_mb": [round(planned.device_bytes / 1e6), round(device[0] / 1e6)],
            "disk_mb": [round(planned.disk_bytes / 1e6), round(disk[0] / 1e6)],
            "resident_mb": [
                round(by_default.host_bytes / 1e6),
                run_command(model, tokens)["resident_mb"],
            ],
        }


def banks(folder: Path) -> Iterator[dict[str, Any]]:
    """Each figure is [budget, planned, measured]."""
    sizes = {
        "hidden_size": 256,
        "num_attention_heads": 4,
        "num_hidden_layers": 1,
        "moe_intermediate_size": 128,
    }
    config = QWEN3_235B | sizes | {"vocab_size": 8000, "head_dim": 64, "num_experts": 256}
    model = write_random_model(folder / "experts", config, ml_dtypes.bfloat16)
    tokens = random_tokens(folder, 16, 64)
    offload = jaxoff.Offload(device_memory="40MB", host_memory=BUDGET, dir=folder / "work")
    planned = jaxoff.plan(model, cfg := jaxoff.Config(bits=4, data=tokens, offload=offload))
    params = jaxoff.load(model)
    with device_peak() as device:
        jaxoff.quantize(params, cfg)
    resident = run_command(model, tokens, "--device-memory", "40MB", "--host-memory", BUDGET)[
        "resident_mb"
    ]
    yield {
        "block_mb": round(
            sum(leaf.nbytes for leaf in jax.tree.leaves(params["model"]["layers"])) / 1e6
        ),
        "placement": str(planned.placement),
        "device_mb": [40, round(planned.device_bytes / 1e6), round(device[0] / 1e6)],
        "resident_mb": [1500, round(planned.host_bytes / 1e6), resident],
    }


def tiers(folder: Path) -> Iterator[dict[str, Any]]:
    from huggingface_hub import snapshot_download

    model = folder / "distilgpt2"
    model.symlink_to(
        snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"]
        )
    )
    for tier in ("device", "disk"):
        flags = ("--offload-weights", tier, "--offload-activations", tier)
        yield {"tier": tier} | run_command(model, random_tokens(folder, 64, 256), *flags)


def spills(folder: Path) -> Iterator[dict[str, Any]]:
    budget.return_freed_memory()
    with closing(spill.Spill(folder / "spill", prefetch=True)) as scratch:
        store = spill.DiskStore(submeshes_of(jaxoff.Parallel())[0], scratch).fill(
            [np.ones(2**22, np.float32)]
        )
        for count in range(1, 201):
            store = store.map(lambda batch: batch + 1)
            if count in (10, 200):
                yield {
                    "spills of 16 MiB": count,
                    "resident_mb": round(psutil.Process().memory_info().rss / 1e6),
                }


def main() -> None:
    benchmarks = {
        benchmark.__name__: benchmark for benchmark in (depth, samples, plan, banks, tiers, spills)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    with tempfile.TemporaryDirectory() as folder:
        for row in benchmarks[parser.parse_args().benchmark](Path(folder)):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
