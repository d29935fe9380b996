"""Run another quantizer on token ids, and save its result as a dense float32 model, or as its own
GGUF file.

`compare.py` starts this in the peers' own environment, so it imports nothing of jaxoff.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoXConfig

KEPT = ["lm_head", "embed_out", "re:.*router.*"]  # as in jaxoff, and by default in auto-round


def convertible_copy(source: str, folder: Path) -> str:
    """auto-round's GGUF export fails on the masks in old checkpoints, and on names that
    transformers 5 has changed.
    """
    AutoModelForCausalLM.from_pretrained(source).save_pretrained(folder, save_original_format=False)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    to_dict = GPTNeoXConfig.to_dict
    GPTNeoXConfig.to_dict = lambda self: (
        to_dict(self) | {"rotary_pct": self.rope_parameters["partial_rotary_factor"]}
    )
    return str(folder)


def auto_round(args: argparse.Namespace, tokens: torch.Tensor) -> Any:
    from auto_round import AutoRound

    # Its own choice joins more experts than a small block has, and then compiles none of them.
    os.environ.setdefault("AR_MOE_CHUNK", "8")
    if args.recipe is None:
        grid = {"bits": args.bits, "group_size": args.group_size, "sym": False}
    elif args.recipe.endswith("FP4A16"):
        # Without the type, NVFP4 resets act_bits to 4, and trains for rounded activations that the
        # score leaves out.
        grid = {"scheme": args.recipe.removesuffix("A16"), "act_bits": 16, "act_data_type": "float"}
    else:
        # It has no plain Q2_K.
        grid = {"scheme": f"GGUF:{args.recipe}" + "_S" * (args.recipe == "Q2_K")}
        args.model = convertible_copy(args.model, args.out.with_name("source"))
    quantizer = AutoRound(
        AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(args.model),
        **grid,
        iters=args.iterations,
        enable_alg_ext=args.extended,
        batch_size=args.batch_size,
        nsamples=len(tokens),
        seqlen=tokens.shape[1],
        dataset=list(tokens.split(1)),
        device_map="cpu",
        enable_torch_compile=args.compile,
        amp=not args.float32,
    )
    if grid.get("scheme", "").startswith("GGUF"):
        quantizer.quantize_and_save(str(args.out), format=grid["scheme"].lower())
        sys.exit()
    return quantizer.quantize()[0]


def gptq(args: argparse.Namespace, tokens: torch.Tensor) -> Any:
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    grid = {
        "num_bits": args.bits,
        "group_size": args.group_size,
        "symmetric": False,
        "strategy": "group",
    }
    groups = {"group_0": {"targets": ["Linear"], "weights": grid | {"type": "int"}}}
    scheme = (
        {"scheme": args.recipe, "targets": "Linear"} if args.recipe else {"config_groups": groups}
    )
    return oneshot(
        model=AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32),
        processor=AutoTokenizer.from_pretrained(args.model),
        dataset=Dataset.from_dict(
            {"input_ids": tokens.tolist(), "attention_mask": torch.ones_like(tokens).tolist()}
        ),
        recipe=GPTQModifier(**scheme, ignore=KEPT, dampening_frac=args.damping),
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
        [
            torch.cat([rounded[f"{experts}.{at}.{each}.weight"] for each in layers])
            for at in range(count)
        ]
    )


def main() -> None:
    tools = {"auto-round": auto_round, "gptq": gptq}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tool", choices=tools)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", required=True)
    parser.add_argument("--bits", type=int)
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--recipe", help="in place of those two")
    parser.add_argument(
        "--iterations", type=int, default=200, help="0: auto-round's search by importance alone"
    )
    parser.add_argument("--extended", action="store_true", help="auto-round's enable_alg_ext")
    parser.add_argument("--batch-size", type=int, default=1, help="auto-round's own is 8")
    parser.add_argument("--damping", type=float, default=0.01)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument(
        "--float32", action="store_true", help="as on a CPU without BF16; GPTQ always is"
    )
    args = parser.parse_args()
    # Both leave the rounded values in each layer's `weight`, beside scales and hooks of their own.
    rounded = tools[args.tool](args, torch.tensor(np.load(args.data))).state_dict()
    plain = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    plain.load_state_dict({name: as_in_transformers(name, rounded) for name in plain.state_dict()})
    plain.save_pretrained(args.out)


if __name__ == "__main__":
    main()
