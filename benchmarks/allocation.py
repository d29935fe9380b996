"""What `average_bits` gains over one grid of that width: as the harms estimate it,
and in real KL.
"""

import argparse
import json
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from scorer import KINDS, windows
from transformers import AutoTokenizer
from trial import trial

import jaxoff
from jaxoff.fitting import choices as choosing
from jaxoff.planning import sizing

SAMPLES = 64
SCORED = 16
GROUP = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as texts.py fills it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, default=3)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    params = jaxoff.load(args.model)
    data = windows(tokenizer, args.folder / "calibration.txt", SAMPLES)
    texts = {
        kind: windows(tokenizer, args.folder / "report" / f"{kind}.txt", SCORED) for kind in KINDS
    }
    cases: dict[str, dict[str, Any]] = {
        "one grid": {"bits": args.bits, "group_size": GROUP},
        "widths": {"average_bits": args.bits, "group_size": GROUP},
        "widths and groups": {"average_bits": args.bits},
    }
    for name, grid in cases.items():
        with (
            patch.object(choosing, "allocate", wraps=choosing.allocate) as allocate,
            patch.object(sizing, "Choices", wraps=sizing.Choices) as choices,
        ):
            figures = {"case": name, **trial(params, data, texts, **grid)}
        if allocate.called:
            harm = allocate.call_args.args[0]
            options = choices.call_args.kwargs["options"].values()
            columns = [
                {(grid.bits, grid.group_size) for grid in column}
                for column in zip(*options, strict=True)
            ]
            uniform = columns.index({(args.bits, GROUP)})
            chosen = harm[np.arange(len(harm)), choosing.allocate(*allocate.call_args.args)]
            figures["estimated harm over one grid's"] = chosen.sum() / harm[:, uniform].sum()
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
