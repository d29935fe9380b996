"""What each step of the solve is worth: the KL of a 3-bit model with that step left out.

The steps have no flags, so they are patched out. WikiText's windows lie between the calibration's.
"""

import argparse
import json
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import jax
from scorer import KINDS, windows
from transformers import AutoTokenizer
from trial import trial

import jaxoff
from jaxoff.fitting import solve
from jaxoff.fitting.problems import family, sublayers
from jaxoff.planning.method import ANNEALING_STEPS
from jaxoff.quant import solver

SAMPLES = 64
LEFT_OUT = {
    "nothing": nullcontext(),
    "annealing": patch.dict(ANNEALING_STEPS, solve=0),
    "rescaling": patch.object(sublayers, "rescale_block", lambda blueprint, weights, *_: weights),
    "least squares": patch.object(
        solve, "solve_layer", lambda weight, _, *rest: solver.solve_layer(weight, None, *rest)
    ),
    "heavy damping": patch.multiple(solver, OWN_DAMPING=0.01, MEDIAN_DAMPING=0.01),
    "attention's directions": patch.object(sublayers, "probe_directions", lambda *_: {}),
    "the head's directions": patch.object(family, "measure_head_sensitivity", lambda *_: None),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="as texts.py fills it")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--without", nargs="+", choices=LEFT_OUT, default=list(LEFT_OUT))
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    params = jaxoff.load(args.model)
    interleaved = windows(tokenizer, args.folder / "calibration.txt", 2 * SAMPLES - 1)
    texts = {
        kind: windows(tokenizer, args.folder / "choice" / f"{kind}.txt", SAMPLES // 2)
        for kind in KINDS
    }
    texts["wikitext"] = interleaved[1::4]
    for step in args.without:
        jax.clear_caches()  # compiled code holds the constants that the patches change
        with LEFT_OUT[step]:
            figures = trial(params, interleaved[::2], texts, bits=3, group_size=64)
        print(json.dumps({"without": step} | figures), flush=True)


if __name__ == "__main__":
    main()
