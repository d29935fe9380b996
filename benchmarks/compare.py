"""jaxoff beside auto-round, llm-compressor and llama.cpp: the same model, tokens, grid and cores, and one scorer.

A target is a number of bits or a recipe. GGUF files are scored by llama.cpp, and all else by PyTorch.
Each result is added to --results as it ends, and is not run again.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from costs import costs_of
from llama_cpp import LlamaCpp
from plots import plot_sizes, plot_times
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH = 256
PEER_PACKAGES = ("llmcompressor", "auto-round==0.16.1", "gguf", "sentencepiece")
RUNS = {
    "jaxoff rtn": ("--method", "rtn"),
    "jaxoff solve": ("--method", "solve"),
    "jaxoff solve float32": ("--method", "solve"),
    "jaxoff block_ap": (),
    "jaxoff efficientqat": ("--recipe", "efficientqat"),
    "gptq": (),
    "gptq damped": ("--damping", "0.1"),
    "auto-round": (),
    "auto-round float32": ("--float32",),
    "auto-round compiled": ("--compile",),
    "auto-round untrained": ("--iterations", "0", "--float32"),
    "auto-round extended": ("--extended", "--float32"),
    "llama.cpp": (),
}


def windows(tokenizer: Any, path: Path, count: int) -> np.ndarray:
    """Spread evenly over the text."""
    ids = np.array(tokenizer(path.read_text(encoding="utf-8"), add_special_tokens=False, verbose=False)["input_ids"])
    return np.stack([ids[start : start + LENGTH] for start in np.linspace(0, len(ids) - LENGTH, count).astype(int)])


def peer_python(environment: Path) -> Path:
    """llm-compressor pins a transformers of its own."""
    python, ready = environment / "bin" / "python", environment / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        for packages in ([same_torch], [same_torch, *PEER_PACKAGES]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python


def is_gguf(target: int | str) -> bool:
    return str(target).startswith(("Q", "IQ"))


def applies(run: str, target: int | str) -> bool:
    if run == "jaxoff efficientqat":
        return isinstance(target, int)
    return not run.startswith("gptq") if is_gguf(target) else run != "llama.cpp"


def command_for(run: str, target: int | str, args: argparse.Namespace, scratch: Path, llama: LlamaCpp) -> list[Any]:
    tool, out = run.split()[0], scratch / "out"
    if tool == "llama.cpp":
        out.mkdir()
        return llama.quantize_command(target, out / "model.gguf")
    grid = ["--recipe", target] if isinstance(target, str) else ["--bits", target, "--group-size", 64]
    shared = [args.model, out, "--data", scratch / "tokens.npy", *grid, *RUNS[run]]
    if tool != "jaxoff":
        return [peer_python(args.peers), Path(__file__).with_name("peers.py"), tool, *shared]
    shared += ["--asymmetric"] * isinstance(target, int) + ["--format", "dense"] * (not is_gguf(target))
    return [sys.executable, "-m", "jaxoff", "quantize", *shared]


def timed(command: list[Any], scratch: Path, in_float32: bool) -> dict[str, float]:
    """With empty caches for compiled code and for journals."""
    from huggingface_hub.constants import HF_HOME

    caches = {name: str(scratch / "cache") for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")}
    precision = {"JAX_DEFAULT_MATMUL_PRECISION": "float32"} if in_float32 else {}
    return costs_of(command, os.environ | caches | precision | {"HF_HOME": HF_HOME})


def open_model(source: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def check_on_grid(model: Any, target: int | str) -> None:
    """A peer that skips a kind of layer would otherwise score as if it were lossless."""
    group, points = (64, 2**target) if isinstance(target, int) else (16, 15)  # a recipe here is one of FP4
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and any(part.isdigit() for part in name.split(".")) and "router" not in name:
            for matrix in weight.reshape(-1, *weight.shape[-2:]):  # of each expert
                if max(len(row[:group].unique()) for row in matrix[:8]) > points < len(matrix[:group, 0].unique()):
                    raise RuntimeError(f"{name} was not quantized")


def first_blocks(source: str, count: int, folder: Path) -> str:
    """The model cut off after so many blocks, for all tools alike."""
    folder = folder / f"{Path(source).name}-first-{count}"
    if not folder.exists():
        AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=count).save_pretrained(folder)
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def final_states(model: Any, tokens: np.ndarray) -> list[torch.Tensor]:
    return [model.base_model(row, use_cache=False)[0][0, :-1] for row in torch.tensor(tokens).split(1)]


@torch.no_grad()
def scored(model: Any, reference: Any, states: list[torch.Tensor], tokens: np.ndarray) -> dict[str, float]:
    """`states` are the reference's."""
    sums, divisor = torch.zeros(3, dtype=torch.float64), getattr(model.config, "logits_scaling", 1)
    for row, own, other in zip(torch.tensor(tokens), final_states(model, tokens), states, strict=True):
        ours, theirs = model.lm_head(own / divisor).log_softmax(-1), reference.lm_head(other / divisor).log_softmax(-1)
        losses = [torch.nn.functional.nll_loss(each, row[1:]) for each in (ours, theirs)]
        sums += torch.stack([*losses, (theirs.exp() * (theirs - ours)).sum(-1).mean()])
    loss, reference_loss, kl = (sums / len(tokens)).tolist()
    return {"perplexity": math.exp(loss), "damage": loss - reference_loss, "kl": kl}


def measure(
    run: str, target: int | str, args: argparse.Namespace, llama: LlamaCpp, states: dict[str, Any]
) -> dict[str, Any]:
    """`states` keeps the reference's final states from one run to the next."""
    tokens, texts = llama.tokens, ("evaluation", "other")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.save(scratch / "tokens.npy", tokens["calibration"])
        costs = timed(command_for(run, target, args, scratch, llama), scratch, run.endswith("float32"))
        if is_gguf(target):
            (path,) = (scratch / "out").rglob("*.gguf")
            return costs | {"bytes": path.stat().st_size} | {text: llama.score(path, text) for text in texts}
        model, reference = open_model(scratch / "out"), open_model(args.model)
        check_on_grid(model, target)
        states |= {text: final_states(reference, tokens[text]) for text in texts if text not in states}
        return costs | {text: scored(model, reference, states[text], tokens[text]) for text in texts}


def print_table(results: list[dict[str, Any]]) -> None:
    heads = (
        "target",
        "tool",
        "file MB",
        "perplexity",
        "damage",
        "KL",
        "damage, other",
        "KL, other",
        "CPU s",
        "peak MB",
    )
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for result in sorted(results, key=lambda each: (str(each["target"]), each["evaluation"]["kl"]), reverse=True):
        size = f"{result['bytes'] / 1e6:.2f}" if "bytes" in result else ""
        scores = (f"{result[text][name]:.4f}" for text in ("evaluation", "other") for name in ("damage", "kl"))
        costs = (f"{result[name]:.0f}" for name in ("cpu_seconds", "peak_mb"))
        cells = (result["target"], result["run"], size, f"{result['evaluation']['perplexity']:.2f}", *scores, *costs)
        print("|", " | ".join(map(str, cells)), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path, help="held-out text of the same kind")
    parser.add_argument("other", type=Path, help="text of another kind")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--blocks", type=int, help="keep only the first ones; the cut model goes beside the results")
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4, 2])
    parser.add_argument("--recipes", type=str.upper, nargs="+", help="in place of --bits: GGUF's, NVFP4A16, MXFP4A16")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--scored", type=int, default=32, help="windows of each text")
    parser.add_argument("--cores", type=int, nargs="+", help="by default, all")
    parser.add_argument("--results", type=Path, default=Path("compare.json"), help="plots and GGUF files go beside it")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="their environment, made if absent")
    args = parser.parse_args()
    if args.cores:
        os.sched_setaffinity(0, args.cores)
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    if args.blocks:
        args.model = first_blocks(args.model, args.blocks, args.results.parent)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    counts = {"calibration": args.samples, "evaluation": args.scored, "other": args.scored}
    tokens = {text: windows(tokenizer, getattr(args, text), count) for text, count in counts.items()}
    digest = hashlib.sha256(b"".join(each.tobytes() for each in tokens.values())).hexdigest()[:12]
    workload = {"model": args.model, "samples": args.samples, "tokens": digest, "cores": cores}
    convert = [sys.executable, Path(__file__).with_name("convert.py"), args.model]
    llama = LlamaCpp(args.results.parent / f"{Path(args.model).name}-{digest}", convert, tokenizer, tokens)

    def kept(**wanted: Any) -> list[dict[str, Any]]:
        results = json.loads(args.results.read_text()) if args.results.exists() else []
        return [result for result in results if wanted.items() <= result.items()]

    states: dict[str, Any] = {}
    for target, run in product(args.recipes or args.bits, args.runs):
        if applies(run, target) and not kept(**workload, target=target, run=run):
            try:
                result = workload | {"target": target, "run": run} | measure(run, target, args, llama, states)
            except RuntimeError as error:
                print(f"{run} at {target} failed: {error}", file=sys.stderr)
            else:
                args.results.write_text(json.dumps([*kept(), result], indent=1) + "\n")

    print_table(kept(**workload))
    if by_bits := [result for result in kept(**workload) if isinstance(result["target"], int)]:
        plot_times(by_bits, list(RUNS), args.results.with_suffix(".png"))
    if files := [result for result in kept() if "bytes" in result]:
        plot_sizes(files, list(RUNS), args.results.with_name(f"{args.results.stem}-gguf.png"))


if __name__ == "__main__":
    main()
