"""jaxoff beside mlx-lm's quantizers, in groups of 64, on a model whose names are a Llama's.

MLX decodes each folder, and PyTorch scores those weights. Each result is added to --results as it
ends, and is not run again. A folder that is there already is only scored.
"""

import argparse
import json
import os
import sys
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
import torch
from compare import calibration_windows
from costs import costs_of
from huggingface_hub import snapshot_download
from scorer import KINDS, Scorer, mean_of, open_model, windows
from transformers import AutoTokenizer

RUNS = {
    "convert": (),
    "gptq": (),
    "awq": (),
    **{f"dwq {rate}": ("--rate", rate) for rate in ("1e-6", "3e-5", "1e-4", "3e-4", "1e-3")},
    "jaxoff": (),
    "jaxoff no data": (),
    "jaxoff mixed": (),  # in the bytes of `convert`, which must come first
}


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def command_for(run: str, bits: int, source: str, out: Path) -> list[Any]:
    tool = run.split()[0]
    arguments = [source, out, *RUNS[run]]
    if "no data" not in run:
        arguments += ["--data", out.with_name("tokens.npy")]
    if run == "jaxoff mixed":
        most = weight_bytes(out.with_name(f"convert-{bits}"))
        arguments += ["--max-size", most, "--group-size", 64]
    else:
        arguments += ["--bits", bits]
    if tool == "jaxoff":
        return [sys.executable, "-P", "-m", "jaxoff", "quantize", *arguments, "--format", "mlx"]
    return [sys.executable, Path(__file__).with_name("mlx_peers.py"), tool, *arguments]


def load_decoded(model: Any, folder: Path) -> None:
    """Give a PyTorch model the weights that the folder stands for."""
    tensors: dict[str, mx.array] = {}
    for path in folder.glob("*.safetensors"):
        tensors |= mx.load(str(path))
    for name, parameter in model.named_parameters():
        weight = tensors.pop(name)
        if parameter.ndim == 2:
            module = name.removesuffix(".weight")
            scales, biases = (tensors.pop(f"{module}.{x}") for x in ("scales", "biases"))
            inputs = parameter.shape[1]
            sizes = inputs // scales.shape[1], 32 * weight.shape[1] // inputs
            weight = mx.dequantize(
                weight, *(x.astype(mx.float32) for x in (scales, biases)), *sizes
            )
        parameter.data.copy_(torch.from_numpy(np.array(weight.astype(mx.float32))))
    if tensors:
        raise RuntimeError(f"{folder} has {min(tensors)}, which the model lacks")


def print_table(results: list[dict[str, Any]]) -> None:
    plain = {each["bits"]: each for each in results if each["run"] == "convert"}
    scores = (*KINDS, "mean")
    print("| bits | tool | bytes |", " | ".join(scores), "| CPU seconds |\n" + "|---" * 9 + "|")
    for each in sorted(results, key=lambda each: (-each["bits"], -each["mean"]["kl"])):
        cells = [each["bits"], each["run"], f"{each['bytes']:,}"]
        for name in scores:
            kl = each[name]["kl"]
            cells.append(f"{kl:.4f} ({kl / plain.get(each['bits'], each)[name]['kl']:.2f})")
        print("|", " | ".join(map(str, cells)), "|", round(each.get("cpu_seconds", 0)) or "", "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as texts.py fills it")
    parser.add_argument("--texts", choices=("report", "choice"), default="report")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--samples", type=int, default=64)
    parser.add_argument("--scored", type=int, default=8, help="windows of each text")
    parser.add_argument("--results", type=Path, default=Path("compare-mlx.json"))
    args = parser.parse_args()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    source = snapshot_download(args.model, allow_patterns=["*.json", "model*.safetensors"])
    work = args.results.with_name(f"{Path(args.model).name}-{args.samples}")
    work.mkdir(exist_ok=True)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = None  # The scorer then writes no chats.
    np.save(work / "tokens.npy", calibration_windows(tokenizer, args.folder, args.samples, True))
    texts = args.folder / args.texts
    tokens = {kind: windows(tokenizer, texts / f"{kind}.txt", args.scored) for kind in KINDS}
    scorer = cache(lambda: Scorer(source, tokenizer, tokens, work / f"{args.texts}-{args.scored}"))
    scored_model = cache(lambda: open_model(source))
    workload = {key: getattr(args, key) for key in ("model", "samples", "texts", "scored")}

    def kept(**wanted: Any) -> list[dict[str, Any]]:
        results = json.loads(args.results.read_text()) if args.results.exists() else []
        return [result for result in results if wanted.items() <= result.items()]

    for bits, run in product(args.bits, args.runs):
        case = workload | {"bits": bits, "run": run}
        # mlx-lm's GPTQ packs only widths that divide a word.
        if kept(**case) or (run == "gptq" and 32 % bits):
            continue
        out = work / f"{run}-{bits}".replace(" ", "-")
        costs = {}
        if not out.exists():
            costs = costs_of(command_for(run, bits, source, out), log=Path(f"{out}.log"))
        load_decoded(scored_model(), out)
        scores = scorer()(scored_model())
        result = case | costs | scores | {"mean": mean_of(scores), "bytes": weight_bytes(out)}
        args.results.write_text(json.dumps([*kept(), result], indent=1) + "\n")
    print_table(kept(**workload))


if __name__ == "__main__":
    main()
