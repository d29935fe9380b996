"""A built-in family's solve, beside that of the same model when its own PyTorch code runs it.

Each is one `jaxoff quantize` with nothing cached, and is timed from its start to its export. Both
exports are scored by the built-in family, on other text. Prints a line of JSON.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from compare import first_blocks

import jaxoff


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("calibration")
    parser.add_argument("evaluation", nargs="+", type=Path)
    parser.add_argument("--blocks", type=int, help="keep only the first ones")
    parser.add_argument("--bits", default="3")
    parser.add_argument("--engines", nargs="+", default=["auto", "torch"])
    args = parser.parse_args()
    figures = {"model": args.model}
    with tempfile.TemporaryDirectory() as folder:
        model = first_blocks(args.model, args.blocks, Path(folder)) if args.blocks else args.model
        reference = jaxoff.load(model)
        for engine in args.engines:
            out = Path(folder, engine)
            command = [sys.executable, "-m", "jaxoff", "quantize", model, out, "--engine", engine]
            command += ["--bits", args.bits, "--method", "solve", "--data", args.calibration]
            command += ["--own-share", "0", "--offload-dir", folder]
            uncached = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{out}-compiled"}
            started = time.perf_counter()
            subprocess.run(command, check=True, env=uncached, stdout=sys.stderr)
            seconds = round(time.perf_counter() - started)
            options = {"reference": reference, "samples": 16, "seq_len": 256}
            quantized = jaxoff.load(out)
            kls = {x.stem: jaxoff.evaluate(quantized, x, **options).kl for x in args.evaluation}
            figures[engine] = {"seconds": seconds} | kls
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
