"""The streamed backward pass against `jax.grad`, and LoRA-GA against peft's default start.

python benchmarks/gradients.py speed
python benchmarks/gradients.py lora --data TEXT
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import jaxoff

MODEL = "distilbert/distilgpt2"


def speed() -> dict[str, float]:
    params = jaxoff.load(MODEL)
    resident = jax.device_put(params)
    ids = np.random.default_rng(0).integers(0, 50000, (4, 256))

    @jax.jit
    @jax.grad
    def whole(params: jaxoff.Params, ids: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            jaxoff.apply(params, ids)[:, :-1], ids[:, 1:]
        ).mean()

    runs: dict[str, Callable[[], Any]] = {
        "whole": lambda: jax.block_until_ready(whole(resident, ids)),
        "streamed": lambda: jaxoff.loss_and_grads(params, {"input_ids": ids}),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(4):  # in turns, so that noise hits both; the first compiles
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    best = {name: round(min(times[1:]), 2) for name, times in seconds.items()}
    return best | {"ratio": round(best["streamed"] / best["whole"], 2)}


def lora(data: Path, steps: int = 30) -> dict[str, float]:
    """Held-out loss after the same short fine-tune from each start."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    params = jaxoff.load(MODEL)
    ids = np.array(params.tokenizer(data.read_text(encoding="utf-8"), verbose=False).input_ids)
    windows = np.random.default_rng(0).permutation(ids[: len(ids) // 64 * 64].reshape(-1, 64))
    held_out = torch.tensor(windows[:32])
    train = windows[32 : 32 + 2 * steps]

    def fine_tuned(model: Any) -> float:
        optimizer = torch.optim.AdamW(
            [weight for weight in model.parameters() if weight.requires_grad], 1e-4
        )
        for batch in torch.tensor(train).split(2):
            model.eval()(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return round(model(held_out, labels=held_out).loss.item(), 4)

    with tempfile.TemporaryDirectory() as folder:
        jaxoff.lora_ga(params, jaxoff.Config(data=train[:16])).save(folder)
        from_gradients = fine_tuned(
            peft.AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True)
        )
        settings = peft.LoraConfig.from_pretrained(folder, inference_mode=False)
    torch.manual_seed(0)
    from_default = fine_tuned(
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), settings)
    )
    return {"lora_ga": from_gradients, "default": from_default}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="benchmark", required=True)
    commands.add_parser("speed")
    commands.add_parser("lora").add_argument("--data", type=Path, required=True)
    arguments = parser.parse_args()
    print(json.dumps(speed() if arguments.benchmark == "speed" else lora(arguments.data)))


if __name__ == "__main__":
    main()
