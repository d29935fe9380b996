"""Quantize a tiny model of every kind of causal language model that transformers has.

Each goes from a folder to an export at 4 bits, through the model's own PyTorch code, also where its
family is built in. Stock transformers then loads the export, and must give the logits of jaxoff's
own quantized pass. Prints a line of JSON for each kind, and then the counts. The exit code is 1 if
any export is wrong, or any job fails without a message of jaxoff's.
"""

import argparse
import json
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tiny_kinds import KINDS, save_tiny

import jaxoff
import jaxoff_torch

_MOST_ERROR = 1e-3  # of the logits' norm
_TOKENS = np.random.default_rng(0).integers(20, 300, (34, 32))
_FAULTS = ("wrong", "crashed")


def try_kind(kind: str, folder: Path, writes_text: bool) -> dict[str, Any]:
    try:
        source = save_tiny(kind, folder / "source")
    except Exception as error:  # noqa: BLE001 - it is transformers' own, and goes in the table
        return {"outcome": "not built", "cause": f"{type(error).__name__}: {error}"[:300]}
    data = {"samples": 32, "seq_len": 32} if writes_text else {"data": _TOKENS[2:]}
    cfg = jaxoff.Config(bits=4, effort="fast", offload=jaxoff.Offload(dir=folder), **data)
    try:
        result = jaxoff_torch.quantize(folder / "source", cfg)
        result.export(folder / "export")
    except jaxoff.JaxoffError as error:
        return {"outcome": "refused", "cause": str(error)}
    loaded = type(source).from_pretrained(folder / "export")
    original = type(source).from_pretrained(folder / "source")
    with torch.no_grad():
        stock, ours, exact = (
            each(torch.tensor(_TOKENS[:2]), use_cache=False).logits.nan_to_num(0, 0, 0).clamp(-1e9)
            for each in (loaded, result.to_module(), original)
        )
    error = float((stock - ours).norm() / ours.norm())
    config = json.loads((folder / "export" / "config.json").read_text())
    outcome = "packed" if "quantization_config" in config else "dense"
    losses = [(x.loss_before, x.loss_after) for x in result.report.blocks if x.loss_before]
    before, after = np.sum(losses or [(1, 1)], axis=0)
    return {
        "outcome": outcome if error < _MOST_ERROR else "wrong",
        "error": error,
        "change": float((exact - ours).norm() / ours.norm()),
        "loss_over_plain_rounding": after / before,
        "dense": result.report.spec["dense"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, help="by default, all")
    parser.add_argument("--own-text", action="store_true", help="calibrate without data")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    for kind in args.kinds:
        with tempfile.TemporaryDirectory() as folder:
            try:
                figures = try_kind(kind, Path(folder), args.own_text)
            except Exception:  # noqa: BLE001 - it goes in the table
                figures = {"outcome": "crashed", "cause": traceback.format_exc()[-1500:]}
        counts[figures["outcome"]] += 1
        print(json.dumps({"kind": kind} | figures), flush=True)
    print(json.dumps({"transformers": transformers.__version__} | counts))
    sys.exit(any(counts[name] for name in _FAULTS))


if __name__ == "__main__":
    main()
