"""Where the KL of a quantized mixture of experts comes from, in PyTorch.

Each part of a dense export is put into the full-precision model by itself. With two streams a layer
also makes up for those before it, so the parts do not add up. The figures are those of the median
window, since a part by itself can break one.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scorer import KINDS, open_model, windows
from transformers import AutoModelForCausalLM, AutoTokenizer

from jaxoff.formats.record import read_record

Weights = dict[str, torch.Tensor]


@torch.no_grad()
def predictions(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    return model(tokens, use_cache=False).logits.log_softmax(-1)


@contextmanager
def at_routers(model: Any, hook: Callable[[Any, tuple[Any, ...]], Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            if type(module).__name__.endswith("Router"):
                stack.enter_context(module.register_forward_pre_hook(hook))
        yield


def parts_of(exact: Weights, quantized: Weights, counts: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Each part's name, and the model's weights with only that part quantized.

    `counts` are the tokens of each block's experts.
    """
    stacks = [name for name in exact if ".experts." in name]
    yield "all but the routed experts", quantized | {name: exact[name] for name in stacks}
    is_busy = torch.tensor(counts > np.median(counts, axis=1, keepdims=True))
    for label, chosen in (("busier", is_busy), ("quieter", ~is_busy)):
        weights = dict(exact)
        for name in stacks:
            own = chosen[int(re.search(r"\d+", name)[0]), :, None, None]
            weights[name] = torch.where(own, quantized[name], exact[name])
        yield f"the {label} half of the experts", weights
    yield "all", quantized


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as texts.py fills it")
    parser.add_argument("model")
    parser.add_argument("export", type=Path)
    parser.add_argument("--scored", type=int, default=3, help="windows of each text")
    args = parser.parse_args()
    # The operands of products are rounded, which is far finer than the grids in question.
    torch.backends.mkldnn.matmul.fp32_precision = "bf16"
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    paths = (args.folder / "report" / f"{kind}.txt" for kind in KINDS)
    tokens = torch.tensor(np.vstack([windows(tokenizer, path, args.scored) for path in paths]))
    exact, quantized = (
        AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).state_dict()
        for source in (args.model, args.export)
    )
    model = open_model(args.model)
    router_inputs = {}
    with at_routers(model, router_inputs.__setitem__):
        reference = predictions(model, tokens)

    def print_kl(label: str) -> None:
        by_token = (reference.exp() * (reference - predictions(model, tokens))).sum(-1)
        kls = np.median(by_token.mean(1).reshape(len(KINDS), -1), axis=1)
        print("|", label, "|", " | ".join(f"{kl:.3f}" for kl in kls), "|", flush=True)

    _, report = read_record(args.export)
    counts = np.array([block.routing["tokens"] for block in report.blocks])
    print("| quantized |", " | ".join(KINDS), "|\n" + "|---" * (1 + len(KINDS)) + "|")
    for label, weights in parts_of(exact, quantized, counts):
        model.load_state_dict(weights)
        del weights
        print_kl(label)
    with at_routers(model, lambda router, _: router_inputs[router]):
        print_kl("all, with the full-precision routes and gates")


if __name__ == "__main__":
    main()
