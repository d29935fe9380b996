"""jaxoff beside auto-round and llm-compressor: the same model, tokens, grid and cores, and one scorer.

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
from pathlib import Path
from typing import Any

import numpy as np
import torch
from costs import costs_of
from transformers import AutoModelForCausalLM, AutoTokenizer

LENGTH, SCORED_WINDOWS = 256, 32
PEER_PACKAGES = ("llmcompressor", "auto-round==0.16.1")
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


def command_for(run: str, bits: int, args: argparse.Namespace, scratch: Path) -> list[Any]:
    tool = run.split()[0]
    shared = [args.model, scratch / "out", "--data", scratch / "tokens.npy", "--bits", bits, "--group-size", 64]
    if tool == "jaxoff":
        return [sys.executable, "-m", "jaxoff", "quantize", *shared, "--asymmetric", "--format", "dense", *RUNS[run]]
    return [peer_python(args.peers), Path(__file__).with_name("peers.py"), tool, *shared, *RUNS[run]]


def timed(command: list[Any], scratch: Path, in_float32: bool) -> dict[str, float]:
    """With empty caches for compiled code and for journals."""
    from huggingface_hub.constants import HF_HOME

    caches = {name: str(scratch / "cache") for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")}
    precision = {"JAX_DEFAULT_MATMUL_PRECISION": "float32"} if in_float32 else {}
    return costs_of(command, os.environ | caches | precision | {"HF_HOME": HF_HOME})


def open_model(source: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()


def check_on_grid(model: Any, bits: int) -> None:
    """A peer that skips a kind of layer would otherwise score as if it were lossless."""
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and any(part.isdigit() for part in name.split(".")) and "router" not in name:
            for matrix in weight.reshape(-1, *weight.shape[-2:]):  # of each expert
                if min(len(group.unique()) for group in (matrix[0, :64], matrix[:64, 0])) > 2**bits:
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
    run: str, bits: int, args: argparse.Namespace, tokens: dict[str, np.ndarray], states: dict[str, Any]
) -> dict[str, Any]:
    """`states` keeps the reference's final states from one run to the next."""
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.save(scratch / "tokens.npy", tokens["calibration"])
        costs = timed(command_for(run, bits, args, scratch), scratch, run.endswith("float32"))
        model, reference = open_model(scratch / "out"), open_model(args.model)
        check_on_grid(model, bits)
        states |= {
            text: final_states(reference, tokens[text]) for text in ("evaluation", "other") if text not in states
        }
        return costs | {text: scored(model, reference, states[text], tokens[text]) for text in states}


def plot(results: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    widths = sorted({result["bits"] for result in results}, reverse=True)
    figure = Figure(figsize=(2 + 4 * len(widths), 3.8), layout="constrained")
    colours = {"jaxoff": "C0", "gptq": "C1", "auto-round": "C3"}
    handles = {}
    for axes, bits in zip(figure.subplots(1, len(widths), squeeze=False)[0], widths, strict=True):
        for result in (result for result in results if result["bits"] == bits):
            tool = result["run"].split()[0]
            marker = "os^Dv"[[run for run in RUNS if run.startswith(tool)].index(result["run"])]
            point = result["cpu_seconds"], result["evaluation"]["damage"]
            handles[result["run"]] = axes.scatter(*point, color=colours[tool], marker=marker)
        axes.set(title=f"{bits} bits", xlabel="CPU seconds", ylabel="damage", xlim=(0, None), ylim=(0, None))
        axes.grid(alpha=0.3)
    labels = [run for run in RUNS if run in handles]
    figure.legend([handles[run] for run in labels], labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("evaluation", type=Path, help="held-out text of the same kind")
    parser.add_argument("other", type=Path, help="text of another kind")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--blocks", type=int, help="keep only the first ones; the cut model goes beside the results")
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4, 2])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--cores", type=int, nargs="+", help="by default, all")
    parser.add_argument("--results", type=Path, default=Path("compare.json"), help="the plot goes beside it")
    parser.add_argument("--peers", type=Path, default=Path(".peers"), help="their environment, made if absent")
    args = parser.parse_args()
    if args.cores:
        os.sched_setaffinity(0, args.cores)
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    if args.blocks:
        args.model = first_blocks(args.model, args.blocks, args.results.parent)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    counts = {"calibration": args.samples, "evaluation": SCORED_WINDOWS, "other": SCORED_WINDOWS}
    tokens = {text: windows(tokenizer, getattr(args, text), count) for text, count in counts.items()}
    digest = hashlib.sha256(b"".join(each.tobytes() for each in tokens.values())).hexdigest()[:12]
    workload = {"model": args.model, "samples": args.samples, "tokens": digest, "cores": cores}

    def kept(**wanted: Any) -> list[dict[str, Any]]:
        results = json.loads(args.results.read_text()) if args.results.exists() else []
        return [result for result in results if wanted.items() <= result.items()]

    states: dict[str, Any] = {}
    for bits in args.bits:
        for run in (run for run in args.runs if not kept(**workload, bits=bits, run=run)):
            try:
                result = workload | {"bits": bits, "run": run} | measure(run, bits, args, tokens, states)
            except RuntimeError as error:
                print(f"{run} at {bits} bits failed: {error}", file=sys.stderr)
            else:
                args.results.write_text(json.dumps([*kept(), result], indent=1) + "\n")

    print(
        "| bits | tool | perplexity | damage | KL | damage, other | KL, other | CPU s | peak MB |\n" + "|---" * 9 + "|"
    )
    for result in sorted(kept(**workload), key=lambda each: (-each["bits"], -each["evaluation"]["damage"])):
        scores = (f"{result[text][name]:.3f}" for text in ("evaluation", "other") for name in ("damage", "kl"))
        costs = (f"{result[name]:.0f}" for name in ("cpu_seconds", "peak_mb"))
        cells = (result["bits"], result["run"], f"{result['evaluation']['perplexity']:.2f}", *scores, *costs)
        print("|", " | ".join(map(str, cells)), "|")
    if kept(**workload):
        plot(kept(**workload), args.results.with_suffix(".png"))


if __name__ == "__main__":
    main()
