"""Quantize real models of no built-in family, beside plain rounding and llm-compressor's GPTQ.

All get the same samples, layers, width and groups, and zero points. Stock transformers then runs
each result on held-out inputs. The error is the KL from the full-precision model, or for an
embedding model 1 less the cosine. Prints a line of JSON for each model and width.

DATA is a folder with calibration.txt and evaluation.txt, and with the folders calibration-images,
evaluation-images, calibration-audio and evaluation-audio.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

import jaxoff
from jaxoff.core.events import ignore
from jaxoff.models.tasks import IGNORED
from jaxoff_torch import engine
from jaxoff_torch.engine.batches import Batch, joined, text_samples
from jaxoff_torch.engine.calibration import Calibration
from jaxoff_torch.engine.samples import answered
from jaxoff_torch.engine.weights import Supply

# Each with its data, and the numbers of samples to calibrate on and to score.
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (".txt", 64, 64),
    "openai/whisper-tiny": ("-audio", 64, 32),
    "google/vit-base-patch16-224": ("-images", 128, 80),
    "facebook/bart-large-cnn": (".txt", 64, 32),
    "HuggingFaceTB/SmolVLM-256M-Instruct": ("-images", 24, 16),
}
GROUP_SIZE = 64


def samples_of(model: Any, cfg: jaxoff.Config) -> tuple[Calibration, list[Batch]]:
    """With the full-precision model's answers, so that every tool reads the same."""
    job = engine.resolve(model, cfg)
    with model.weights.supplied(Supply(job.compute, float("inf"))):
        others = answered(model, job.calibration.others, ignore)
    text = job.calibration.text.given
    return replace(job.calibration, others=others), others + (text_samples(text) if text else [])


def outputs_of(module: Any, batches: list[Batch]) -> torch.Tensor:
    """Log-probabilities of each prediction, or an embedding of each sample."""
    rows = []
    for batch in batches:
        with torch.no_grad():
            output = module(**batch.kwargs)
        if "logits" not in output:
            rows.append(output.last_hidden_state.mean(dim=1))
            continue
        logits = output.logits if batch.labels is None else output.logits[batch.labels != IGNORED]
        rows.append(logits.log_softmax(-1))
    return torch.cat(rows)


def error_of(outputs: torch.Tensor, reference: torch.Tensor, are_logits: bool) -> float:
    if are_logits:
        return float((reference.exp() * (reference - outputs)).sum(-1).mean())
    return float(1 - torch.cosine_similarity(outputs.double(), reference.double()).mean())


def compare(name: str, args: argparse.Namespace, folder: Path) -> None:
    ending, calibrated, scored = MODELS[name]
    cfg = jaxoff.Config(
        bits=4,
        group_size=GROUP_SIZE,
        symmetric=False,
        data=args.data / f"calibration{ending}",
        samples=calibrated,
        own_share=0,
        offload=jaxoff.Offload(dir=folder),
    )
    model = engine.open_model(name, cfg)
    if ending == "-images" and model.generates:
        # Cut into 17 tiles, each of these small pictures would take 17 times as long.
        model.processor.image_processor.do_image_splitting = False
        # Only a rule quantizes the tower of a built-in family.
        cfg = replace(cfg, rules=[("*vision*", {"group_size": GROUP_SIZE})])
    calibration, samples = samples_of(model, cfg)
    _, held_out = samples_of(
        model, replace(cfg, data=args.data / f"evaluation{ending}", samples=scored)
    )
    batches = joined(held_out, 2048)
    torch.save([dict(each.kwargs) for each in samples], folder / "samples.pt")

    def stock(source: str | Path) -> Any:
        return type(model.module).from_pretrained(source, dtype=torch.float32)

    reference = outputs_of(stock(name), batches)

    def error(module: Any) -> float:
        return error_of(outputs_of(module, batches), reference, model.gives_logits)

    for bits in args.bits:
        figures: dict[str, Any] = {}
        for method in args.methods:
            started = time.perf_counter()
            own = replace(cfg, bits=bits, method="rtn" if method == "rtn" else "auto")
            job = engine.resolve(model, own, calibration)
            if method == "gptq":
                layers = [layer.name for layer in job.layers]
                figures[method] = min(
                    error(peer(name, stock(name), layers, bits, damping, args, folder))
                    for damping in args.dampings
                )
                continue
            # Plain rounding needs the samples only to have the same layers.
            result = engine.fit(replace(job, calibration=Calibration()) if method == "rtn" else job)
            result.export(folder / "export", overwrite=True)
            figures[f"{method} seconds"] = round(time.perf_counter() - started)
            figures[method] = error(stock(folder / "export"))
        print(json.dumps({"model": name, "bits": bits} | figures), flush=True)


def peer(
    name: str,
    module: Any,
    layers: list[str],
    bits: int,
    damping: float,
    args: argparse.Namespace,
    folder: Path,
) -> Any:
    """The module, with GPTQ's weights."""
    settings = {"model": name, "class": type(module).__name__, "layers": layers}
    settings |= {"bits": bits, "group_size": GROUP_SIZE, "damping": damping}
    (folder / "peer.json").write_text(json.dumps(settings))
    script = Path(__file__).with_name("other_peer.py")
    subprocess.run([args.peers, script, folder], check=True, stdout=sys.stderr)
    for layer, weight in torch.load(folder / "rounded.pt").items():
        module.get_submodule(layer).weight.data = weight
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--bits", nargs="+", type=int, default=[4, 3])
    parser.add_argument("--methods", nargs="+", default=["rtn", "jaxoff", "gptq"])
    parser.add_argument("--dampings", nargs="+", type=float, default=[0.01, 0.1], help="GPTQ's")
    parser.add_argument("--peers", default=sys.executable, help="a Python with llm-compressor")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, args, Path(folder))


if __name__ == "__main__":
    main()
