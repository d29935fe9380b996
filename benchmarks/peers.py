"""Run another quantizer on token ids, and save its result as a dense float32 model.

`compare.py` starts this in the peers' own environment, so it imports nothing of jaxoff.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

KEPT = ["lm_head", "embed_out", "re:.*router.*"]  # as in jaxoff, and by default in auto-round


def auto_round(args: argparse.Namespace, tokens: torch.Tensor) -> Any:
    from auto_round import AutoRound

    quantizer = AutoRound(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(args.model),
        bits=args.bits,
        group_size=args.group_size,
        sym=False,
        iters=200,
        batch_size=1,
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        dataset=list(tokens.split(1)),
        device_map="cpu",
        enable_torch_compile=args.compile,
        amp=not args.float32,
    )
    return quantizer.quantize()[0]


def gptq(args: argparse.Namespace, tokens: torch.Tensor) -> Any:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    grid = {"num_bits": args.bits, "group_size": args.group_size, "symmetric": False, "strategy": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": grid | {"type": "int"}}}
    return oneshot(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        processor=AutoTokenizer.from_pretrained(args.model),
        dataset=Dataset.from_dict({"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()}),
        recipe=GPTQModifier(config_groups=groups, ignore=KEPT, dampening_frac=args.damping),
        num_calibration_samples=len(tokens),
        max_seq_length=tokens.shape[1],
    )


def as_in_transformers(name: str, rounded: dict[str, torch.Tensor]) -> torch.Tensor:
    """Both tools give each expert layers of its own, where transformers stacks them."""
    if name in rounded:
        return rounded[name]
    experts, _, stacked = name.rpartition(".")
    layers = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else (stacked,)
    count = sum(key.startswith(experts) and key.endswith("down_proj.weight") for key in rounded)
    return torch.stack(
        [torch.cat([rounded[f"{experts}.{at}.{each}.weight"] for each in layers]) for at in range(count)]
    )


def main() -> None:
    tools = {"auto-round": auto_round, "gptq": gptq}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--bits", type=int, required=True)
    parser.add_argument("--group-size", type=int, required=True)
    parser.add_argument("--damping", type=float, default=0.01)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--float32", action="store_true", help="as on a CPU without BF16; GPTQ always is")
    args = parser.parse_args()
    # Both leave the rounded values in each layer's `weight`, beside scales and hooks of their own.
    rounded = tools[args.tool](args, torch.tensor(np.load(args.data))).state_dict()
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    plain.load_state_dict({name: as_in_transformers(name, rounded) for name in plain.state_dict()})
    plain.save_pretrained(args.out)


if __name__ == "__main__":
    main()
