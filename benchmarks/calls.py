"""What users call beside `quantize`'s fitting, each timed next to its peer on the same cores.

A command's time is its whole process's, with compiled code cached by an untimed first call only
where that is said. A call from Python leaves out the imports. llama.cpp must be on the PATH.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import peft
import torch
from costs import costs_of
from huggingface_hub.constants import HF_HOME
from transformers import AutoModelForCausalLM

import jaxoff

LENGTH = 256
NEW_TOKENS = 64
PROMPT = "The best way to learn a language is"
RANK = 8


class Row(NamedTuple):
    call: str
    seconds: float
    peer: str
    peer_seconds: float


def cpu_seconds(work: Callable[[], Any]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def commands(model: str, text: Path, windows: int, folder: Path) -> Iterator[Row]:
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache"), "HF_HOME": HF_HOME}
    threads = len(os.sched_getaffinity(0))

    def ours(*words: Any) -> float:
        return costs_of([sys.executable, "-m", "jaxoff", *words], environment)["cpu_seconds"]

    def theirs(*words: Any) -> float:
        return costs_of(words)["cpu_seconds"]

    dense = folder / "dense.gguf"
    converter = theirs(sys.executable, Path(__file__).with_name("convert.py"), model, dense)
    exporting = ours("export", model, folder / "dense", "--format", "gguf")
    yield Row("`export`, 16 bits", exporting, "llama.cpp's converter", converter)

    packed = folder / "packed.gguf"
    rounding = ours("quantize", model, packed, "--recipe", "Q4_K_M", "--method", "rtn")
    quantizer = theirs("llama-quantize", dense, folder / "theirs.gguf", "Q4_K_M", threads)
    yield Row("`quantize --method rtn`", rounding, "`llama-quantize`", quantizer)

    evaluating = ours("evaluate", packed, "--data", text, "--samples", windows, "--seq-len", LENGTH)
    sizes = "-c", LENGTH, "-b", 2048, "-ub", 2048, "--chunks", windows, "-t", threads
    perplexity = theirs("llama-perplexity", "-m", packed, "-f", text, *sizes)
    yield Row("`evaluate`", evaluating, "`llama-perplexity`", perplexity)

    flags = "-n", NEW_TOKENS, "--temp", 0, "-no-cnv", "-c", LENGTH, "-t", threads
    completion = theirs("llama-completion", "-m", packed, "-p", PROMPT, *flags)
    for call in ("`generate`", "`generate`, compiled before"):
        writing = ours("generate", packed, PROMPT, "--max-new-tokens", NEW_TOKENS)
        yield Row(call, writing, "`llama-completion`", completion)


def first_line(model: str, folder: Path) -> float:
    """The seconds until `quantize` says anything."""
    command = [sys.executable, "-m", "jaxoff", "quantize", model, folder / "first", "--bits", "4"]
    command += ["--offload-dir", folder / "work"]
    environment = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    started = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment) as process:
        process.stderr.readline()
        process.kill()
    return time.perf_counter() - started


def functions(model: str, windows: int, folder: Path) -> Iterator[Row]:
    load_in_torch = partial(AutoModelForCausalLM.from_pretrained, model, dtype="auto")
    loading = cpu_seconds(partial(jaxoff.load, model))
    yield Row("`jaxoff.load`", loading, "`from_pretrained`", cpu_seconds(load_in_torch))

    params = jaxoff.load(model)
    dense = load_in_torch(dtype=torch.float32)
    tokens = np.random.default_rng(0).integers(100, 1000, (windows, LENGTH))
    batches = torch.tensor(tokens).split(2)

    @torch.no_grad()
    def evaluate_in_torch() -> None:
        for batch in batches:
            dense(batch, labels=batch)

    evaluating = cpu_seconds(partial(jaxoff.evaluate, params, tokens))
    yield Row("`jaxoff.evaluate`", evaluating, "transformers", cpu_seconds(evaluate_in_torch))

    def train_in_peft() -> None:
        adapted = peft.get_peft_model(dense, peft.LoraConfig(r=RANK, target_modules="all-linear"))
        optimizer = torch.optim.AdamW(adapted.parameters())
        for batch in batches:
            adapted(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    base = jaxoff.quantize(params, jaxoff.Config(bits=4, method="rtn"))
    settings = jaxoff.Finetuning(rank=RANK, steps=len(batches), batch_size=2, validation=0)
    cfg = jaxoff.Config(data=tokens, offload=jaxoff.Offload(dir=folder / "work"))
    training = cpu_seconds(partial(jaxoff.finetune, base, cfg, settings))
    yield Row("`jaxoff.finetune`, 4 bits", training, "PEFT, dense", cpu_seconds(train_in_peft))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--windows", type=int, default=16, help="to evaluate on, and to train on")
    args = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print(f"The first line of `quantize` comes after {first_line(args.model, folder):.1f} s.\n")
        print("| | CPU seconds | peer | CPU seconds | ratio |\n" + "|---" * 5 + "|")
        parts = commands(args.model, args.text, args.windows, folder)
        for rows in (parts, functions(args.model, args.windows, folder)):
            for call, seconds, peer, peer_seconds in rows:
                cells = call, f"{seconds:.1f}", peer, f"{peer_seconds:.1f}"
                print("|", " | ".join(cells), f"| {seconds / peer_seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
