"""jaxoff beside auto-round, llm-compressor and llama.cpp: the same model, tokens, grid and cores,
and one scorer.

A target is a number of bits or a recipe. GGUF files are scored by llama.cpp, and all else by
PyTorch. Each result is added to --results as it ends, and is not run again. A run of jaxoff that
was stopped goes on. With --ladder, each run of jaxoff makes all the recipes in one command.
"""

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from costs import costs_of
from ladders import print_ladders
from llama_cpp import LlamaCpp
from plots import plot_ladders, plot_sizes, plot_times
from scorer import KINDS, Scorer, mean_of, open_model, windows
from tasks import print_tasks, tasks_of
from transformers import AutoModelForCausalLM, AutoTokenizer

from jaxoff.core.recipes import GGUF_RECIPES

PEER_PACKAGES = ("llmcompressor", "auto-round==0.16.1", "gguf", "sentencepiece")
MIXED_SHARES = {"wikitext": 36 / 64, "python": 14 / 64, "licence": 4 / 64, "tutorial": 10 / 64}
RUNS = {
    "jaxoff": (),
    "jaxoff rtn": ("--method", "rtn"),
    "jaxoff solve": ("--method", "solve"),
    "jaxoff solve float32": ("--method", "solve"),
    "jaxoff fast": ("--effort", "fast"),
    "jaxoff block_ap": ("--method", "block_ap"),
    "jaxoff blended": ("--own-share", 1 / 3),  # the default beside text
    "jaxoff distilled": ("--e2e-epochs", 2, "--own-share", 0),
    "jaxoff no data": (),
    "jaxoff no data fast": ("--effort", "fast"),
    "jaxoff no data best": ("--effort", "best"),
    "jaxoff efficientqat": ("--recipe", "efficientqat"),
    "gptq": (),
    "gptq damped": ("--damping", "0.1"),
    "auto-round": (),
    "auto-round float32": ("--float32",),
    "auto-round compiled": ("--compile",),
    "auto-round untrained": ("--iterations", "0", "--float32"),
    "auto-round extended": ("--extended", "--float32"),
    "auto-round best": ("--extended", "--batch-size", "8"),
    "auto-round best compiled": ("--extended", "--batch-size", "8", "--compile"),
    "llama.cpp": (),
}


def peer_python(environment: Path) -> Path:
    """llm-compressor pins a transformers of its own."""
    python = environment / "bin" / "python"
    ready = environment / "ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", environment], check=True)
        same_torch = f"torch=={torch.__version__.partition('+')[0]}"
        for packages in ([same_torch], [same_torch, *PEER_PACKAGES]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        ready.touch()
    return python


def is_gguf(target: int | str) -> bool:
    return target in GGUF_RECIPES


def is_ladder(run: str, args: argparse.Namespace) -> bool:
    return args.ladder and run.startswith("jaxoff")


def applies(run: str, target: int | str) -> bool:
    if run == "jaxoff efficientqat":
        return isinstance(target, int)
    return not run.startswith("gptq") if is_gguf(target) else run != "llama.cpp"


def command_for(
    run: str, target: int | str, args: argparse.Namespace, scratch: Path, llama: LlamaCpp
) -> list[Any]:
    tool = run.split()[0]
    out = scratch / "out"
    if tool == "llama.cpp":
        out.mkdir()
        return llama.quantize_command(target, out / "model.gguf")
    grid = ["--bits", target, "--group-size", 64]
    if isinstance(target, str):
        recipes = args.recipes if is_ladder(run, args) else [target]
        grid = [word for recipe in recipes for word in ("--recipe", recipe)]
    shared = [
        args.model,
        out,
        *["--data", scratch / "tokens.npy"] * ("no data" not in run),
        *grid,
        *RUNS[run],
    ]
    if tool != "jaxoff":
        return [peer_python(args.peers), Path(__file__).with_name("peers.py"), tool, *shared]
    shared += ["--asymmetric"] * isinstance(target, int) + ["--format", "dense"] * (
        not is_gguf(target)
    )
    return [sys.executable, "-P", "-m", "jaxoff", "quantize", *shared]


def timed(
    command: list[Any], scratch: Path, in_float32: bool, checkout: Path | None
) -> dict[str, float]:
    """With empty caches for compiled code and for journals."""
    from huggingface_hub.constants import HF_HOME

    caches = {
        name: str(scratch / "cache") for name in ("XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR")
    }
    precision = {"JAX_DEFAULT_MATMUL_PRECISION": "float32"} if in_float32 else {}
    source = {"PYTHONPATH": str(checkout)} if checkout else {}
    environment = os.environ | caches | precision | source | {"HF_HOME": HF_HOME}
    return costs_of(command, environment, log=scratch.parent / f"{scratch.name}.log")


def check_on_grid(model: Any, target: int | str) -> None:
    """A peer that skips a kind of layer would otherwise score as if it were lossless."""
    # A recipe here is one of FP4.
    group, points = (64, 2**target) if isinstance(target, int) else (16, 15)
    for name, weight in model.named_parameters():
        if (
            weight.ndim >= 2
            and any(part.isdigit() for part in name.split("."))
            and "router" not in name
        ):
            for matrix in weight.reshape(-1, *weight.shape[-2:]):  # of each expert
                if (
                    max(len(row[:group].unique()) for row in matrix[:8])
                    > points
                    < len(matrix[:group, 0].unique())
                ):
                    raise RuntimeError(f"{name} was not quantized")


def calibration_windows(tokenizer: Any, folder: Path, count: int, is_mixed: bool) -> np.ndarray:
    if not is_mixed:
        return windows(tokenizer, folder / "calibration.txt", count)
    parts = [
        windows(tokenizer, folder / "mixed" / f"{kind}.txt", round(share * count))
        for kind, share in MIXED_SHARES.items()
    ]
    return np.random.default_rng(0).permutation(np.vstack(parts))


def first_blocks(source: str, count: int, folder: Path) -> str:
    """The model cut off after so many blocks, for all tools alike."""
    folder = folder / f"{Path(source).name}-first-{count}"
    if not folder.exists():
        AutoModelForCausalLM.from_pretrained(source, num_hidden_layers=count).save_pretrained(
            folder
        )
        AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return str(folder)


def measure(
    run: str,
    target: int | str,
    args: argparse.Namespace,
    llama: LlamaCpp,
    scorer: Callable[[], Scorer],
) -> dict[str, Any]:
    made = " ".join(args.recipes) if is_ladder(run, args) else target
    scratch = llama.folder / f"{_label(run, args)} {made}".replace(" ", "-")
    if not (timing := scratch / "costs.json").exists():
        is_resumed = (scratch / "cache").exists()  # then its time is not the whole job's
        shutil.rmtree(scratch / "out", ignore_errors=True)
        scratch.mkdir(parents=True, exist_ok=True)
        np.save(scratch / "tokens.npy", llama.tokens["calibration"])
        costs = timed(
            command_for(run, target, args, scratch, llama),
            scratch,
            run.endswith("float32"),
            args.checkout,
        )
        if run == "llama.cpp":
            costs = llama.with_matrix(costs)
        timing.write_text(json.dumps({} if is_resumed else costs))
    if is_gguf(target):
        (path,) = (scratch / "out").rglob(f"*-{target}.gguf" if is_ladder(run, args) else "*.gguf")
        scores = {"bytes": path.stat().st_size} | {kind: llama.score(path, kind) for kind in KINDS}
    else:
        check_on_grid(model := open_model(scratch / "out"), target)
        scores = scorer()(model)
    costs = json.loads(timing.read_text())
    if is_ladder(run, args):
        costs = {"ladder": costs}
    elif run == "llama.cpp":
        costs["matrix_cpu_seconds"] = llama.matrix_costs()["cpu_seconds"]
    elif run.startswith("jaxoff") and not args.checkout:
        costs["tasks"] = tasks_of(command_for(run, target, args, scratch, llama), scratch / "out")
    if not is_ladder(run, args) or target == args.recipes[-1]:
        shutil.rmtree(scratch)
    return costs | scores | {"mean": mean_of(scores)}


def _label(run: str, args: argparse.Namespace) -> str:
    if is_ladder(run, args):
        run += " ladder"
    return f"{run}, {args.checkout.name}" if args.checkout and run.startswith("jaxoff") else run


def cells_of(result: dict[str, Any]) -> dict[str, Any]:
    """KL is given with its standard error over the windows."""
    scores = {name: result[name] for name in (*KINDS, "mean", "chats") if name in result}
    scores["worst"] = max((result[kind] for kind in KINDS), key=lambda score: score["kl"])
    cells = {
        "target": result["target"],
        "tool": result["run"],
        "perplexity": f"{result['wikitext']['perplexity']:.2f}",
    }
    cells |= {
        name: f"{score['kl']:.4f} ± {score['kl_error']:.4f}" for name, score in scores.items()
    }
    if words := result.get("last_word"):
        cells[f"last word of {words['words']} ({words['reference']:.1%})"] = (
            f"{words['accuracy']:.1%}"
        )
    cells |= {"file MB": f"{result['bytes'] / 1e6:.2f}"} if "bytes" in result else {}
    return cells | {
        name.replace("_", " "): round(result[name])
        for name in ("cpu_seconds", "peak_mb")
        if name in result
    }


def over_peer(result: dict[str, Any], peer: dict[str, Any] | None) -> dict[str, str]:
    if peer is None or peer is result:
        return {}
    kls = [result[name]["kl"] / peer[name]["kl"] for name in (*KINDS, "mean")]
    cells = {"KL over llama.cpp's": ", ".join(f"{ratio:.2f}" for ratio in kls)}
    if "cpu_seconds" in result:
        cells["time over llama.cpp's"] = f"{result['cpu_seconds'] / peer['cpu_seconds']:.2f}"
    return cells


def print_table(results: list[dict[str, Any]]) -> None:
    peers = {each["target"]: each for each in results if each["run"] == "llama.cpp"}
    rows = [
        cells_of(each) | over_peer(each, peers.get(each["target"]))
        for each in sorted(results, key=lambda each: (str(each["target"]), each["mean"]["kl"]))
    ]
    heads = list(dict.fromkeys(head for row in rows for head in row))
    print("|", " | ".join(heads), "|\n" + "|---" * len(heads) + "|")
    for row in reversed(rows):
        print("|", " | ".join(str(row.get(head, "")) for head in heads), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as texts.py fills it")
    parser.add_argument(
        "--texts", choices=("report", "choice"), default="report", help="choice, to choose settings"
    )
    parser.add_argument(
        "--checkout", type=Path, help="of another jaxoff, to run in place of the installed one"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument(
        "--blocks", type=int, help="keep only the first ones; the cut model goes beside the results"
    )
    parser.add_argument("--bits", type=int, nargs="+", default=[3, 4, 2])
    parser.add_argument(
        "--recipes",
        type=str.upper,
        nargs="+",
        help="in place of --bits: GGUF's, NVFP4A16, MXFP4A16",
    )
    parser.add_argument("--ladder", action="store_true", help="of all the --recipes")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--mixed", action="store_true", help="calibrate on more than WikiText")
    parser.add_argument("--scored", type=int, default=32, help="windows of each text")
    parser.add_argument("--cores", type=int, nargs="+", help="by default, all")
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("compare.json"),
        help="plots and GGUF files go beside it",
    )
    parser.add_argument(
        "--peers", type=Path, default=Path(".peers"), help="their environment, made if absent"
    )
    args = parser.parse_args()
    if args.cores:
        os.sched_setaffinity(0, args.cores)
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores)
    if args.blocks:
        args.model = first_blocks(args.model, args.blocks, args.results.parent)

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = {
        kind: windows(tokenizer, args.folder / args.texts / f"{kind}.txt", args.scored)
        for kind in KINDS
    }
    tokens["calibration"] = calibration_windows(tokenizer, args.folder, args.samples, args.mixed)
    digest = hashlib.sha256(b"".join(each.tobytes() for each in tokens.values())).hexdigest()[:12]
    workload = {"model": args.model, "samples": args.samples, "tokens": digest, "cores": cores}
    convert = [sys.executable, Path(__file__).with_name("convert.py"), args.model]
    llama = LlamaCpp(
        args.results.parent / f"{Path(args.model).name}-{digest}", convert, tokenizer, tokens
    )

    def kept(**wanted: Any) -> list[dict[str, Any]]:
        results = json.loads(args.results.read_text()) if args.results.exists() else []
        return [result for result in results if wanted.items() <= result.items()]

    scorer = cache(lambda: Scorer(args.model, tokenizer, tokens, llama.folder))
    for target, run in product(args.recipes or args.bits, args.runs):
        case = workload | {"target": target, "run": _label(run, args)}
        if applies(run, target) and not kept(**case):
            try:
                result = case | measure(run, target, args, llama, scorer)
            except RuntimeError as error:
                print(f"{run} at {target} failed: {error}", file=sys.stderr)
            else:
                args.results.write_text(json.dumps([*kept(), result], indent=1) + "\n")

    print_table(kept(**workload))
    print_tasks(kept(**workload))
    print_ladders(kept(**workload))
    if any("ladder" in result for result in kept(**workload)):
        plot_ladders(kept(**workload), args.results.with_name(f"{args.results.stem}-ladder.png"))
    if by_bits := [
        result
        for result in kept(**workload)
        if isinstance(result["target"], int) and "seconds" in result
    ]:
        plot_times(by_bits, args.results.with_suffix(".png"))
    if files := [result for result in kept() if "bytes" in result]:
        plot_sizes(files, args.results.with_name(f"{args.results.stem}-gguf.png"))


if __name__ == "__main__":
    main()
