"""One Block-AP step on a block of Llama-2-7B's shape, with random weights and no downloads.

It prints JSON: bf16's distance from float32, the step's time and share of the matmul peak, how much of a block's
transfer hides behind a step, the peak device memory, and the time of the same step in PyTorch.
"""

import argparse
import json
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs room after it

import jax
import jax.numpy as jnp
import numpy as np

import jaxoff
from jaxoff.algorithms import block_ap
from jaxoff.core.compute import Compute
from jaxoff.models.names import flatten
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.matmul import matmul
from jaxoff.quant.qarray import plain_latent
from jaxoff.runtime.fitting.block import train_step
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.runtime.walk import run_stage

GRID = IntGrid(4, 128, False, "bfloat16")
LLAMA_2_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}


def seconds(work: Callable[[], Any], repeats: int) -> float:
    """The median, after a run that compiles."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        jax.block_until_ready(work())
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:]))


def in_jax(config: dict[str, Any], length: int, repeats: int) -> dict[str, Any]:
    params = jaxoff.init(config)
    stage, width = params.architecture.blocks[0], config["hidden_size"]
    weights, hidden = stage.weights(flatten(params)), jax.random.normal(jax.random.key(0), (1, length, width))
    flow = to_device({"hidden": hidden, "positions": np.arange(length)[None], "mask": np.ones((1, length), bool)})
    compute = Compute.for_device(jax.local_devices()[0])
    blueprint, exact, bf16 = (
        replace(stage.blueprint, compute=replace(compute, precision=precision))
        for precision in (compute.precision, "float32", "bfloat16")
    )
    with jax.default_matmul_precision("highest"):
        target = run_stage(exact, weights, flow)
    coarse = run_stage(bf16, weights, flow)["hidden"]
    error = float(jnp.linalg.norm(coarse - target["hidden"]) / jnp.linalg.norm(target["hidden"] - hidden))
    if not error < 0.03:
        raise SystemExit(f"bf16 is {error:.3f} away from float32, relative to what the block adds.")

    start = {name: plain_latent(leaf, GRID) for name, leaf in weights.items() if name.endswith(".kernel")}
    vectors = tuple(name for name in weights if name not in start)
    recipe = block_ap.Recipe(tuple((name, GRID) for name in start), vectors, jaxoff.Training(), 100, compute)
    anchors = block_ap.anchors_of(weights, start)
    flops = 6 * length * (sum(weights[name].size for name in start) + 2 * length * width)
    state, sensitivity, pinned = (
        jax.jit(block_ap.first_state, static_argnums=0)(recipe, anchors, start),
        jnp.eye(width),
        to_host(weights),
    )
    del start, weights, params

    def step() -> Any:
        nonlocal state
        state = train_step(blueprint, recipe, anchors, sensitivity, state, flow, target)
        return state

    step_time, moving = seconds(step, repeats), seconds(lambda: to_device(pinned), repeats)
    both = seconds(lambda: (step(), to_device(pinned)), repeats)
    peak_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    square = jnp.ones((2 * width, 2 * width), compute.dtype)
    multiply = jax.jit(partial(matmul, compute=compute))
    peak_rate = 2 * math.prod(square.shape) * len(square) / seconds(lambda: multiply(square, square), repeats)
    return {
        "device": jax.local_devices()[0].device_kind,
        "bf16_error": error,
        "step_seconds": step_time,
        "share_of_matmul_peak": flops / step_time / peak_rate,
        "transfer_seconds": moving,
        "transfer_overlap": (step_time + moving - both) / min(step_time, moving),
        "peak_device_bytes": peak_bytes,
    }


def in_pytorch(config: dict[str, Any], length: int, repeats: int) -> dict[str, Any]:
    """transformers' block under autocast, with straight-through fake-quant and Adam, not compiled."""
    import torch
    import transformers
    from torch.nn.utils import parametrize

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return values + (values.round() - values).detach()

    class FakeQuant(torch.nn.Module):
        def __init__(self, weight: torch.Tensor) -> None:
            super().__init__()
            low, high = weight.detach().reshape(-1, GRID.group_size).aminmax(dim=1, keepdim=True)
            self.scale = torch.nn.Parameter((high - low) / GRID.top_code)
            self.zero = torch.nn.Parameter(-low / self.scale.detach())

        def forward(self, weight: torch.Tensor) -> torch.Tensor:
            zero = rounded(self.zero)
            codes = (rounded(weight.reshape(-1, GRID.group_size) / self.scale) + zero).clamp(0, GRID.top_code)
            return ((codes - zero) * self.scale).reshape(weight.shape)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.LlamaModel(transformers.LlamaConfig.from_dict(config)).float().to(device)
    block, hidden = model.layers[0], torch.randn(1, length, config["hidden_size"], device=device)
    rotation = model.rotary_emb(hidden, torch.arange(length, device=device)[None])
    for layer in [module for module in block.modules() if isinstance(module, torch.nn.Linear)]:
        parametrize.register_parametrization(layer, "weight", FakeQuant(layer.weight))
    optimizer = torch.optim.Adam(block.parameters(), 1e-5)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = (block(hidden, position_embeddings=rotation) - hidden).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()  # which waits for the device

    figures = {"pytorch_device": device, "pytorch_step_seconds": seconds(step, repeats)}
    return figures | {"pytorch_peak_device_bytes": torch.cuda.max_memory_allocated() if device == "cuda" else None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a size for CPUs, to see that it runs")
    small = parser.parse_args().small
    config = {"model_type": "llama", "vocab_size": 128, "num_hidden_layers": 1, "dtype": "bfloat16"}
    job = (config | SMALL, 32, 3) if small else (config | LLAMA_2_7B, 2048, 10)
    print(json.dumps(in_jax(*job) | (in_pytorch(*job) if find_spec("torch") else {}), indent=1))


if __name__ == "__main__":
    main()
