"""A random Olmo 2 of 3 GB, which is no built-in family, under `--host-memory 2GB`.

One job runs to its end. Another is killed halfway and started again. Prints their peak resident
memory, and whether their exports have the same bytes, as a line of JSON.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from jaxoff.formats.json_files import write_json
from jaxoff.formats.tensor_files import SHARD_BYTES, LazyTensor, write_shards

WIDTH = 1024
MLP_WIDTH = 2816
VOCABULARY = 16384
_KERNELS = {
    **{f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (MLP_WIDTH, WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}
_NORMS = (
    "self_attn.q_norm",
    "self_attn.k_norm",
    "post_attention_layernorm",
    "post_feedforward_layernorm",
)


def write_model(folder: Path, blocks: int) -> None:
    generator = np.random.default_rng(0)

    def values(shape: tuple[int, ...]) -> np.ndarray:
        return 0.07 * (generator.random(shape, np.float32) - 0.5) + np.float32(len(shape) == 1)

    in_block = _KERNELS | dict.fromkeys(_NORMS, (WIDTH,))
    shapes = {
        f"model.layers.{at}.{name}": x for at in range(blocks) for name, x in in_block.items()
    }
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (VOCABULARY, WIDTH))
    shapes["model.norm"] = (WIDTH,)
    folder.mkdir()
    tensors = {
        f"{name}.weight": LazyTensor(x, np.float32, partial(values, x))
        for name, x in shapes.items()
    }
    write_shards(folder, [tensors], SHARD_BYTES)
    config = {"model_type": "olmo2", "hidden_size": WIDTH, "intermediate_size": MLP_WIDTH}
    config |= {"vocab_size": VOCABULARY, "num_hidden_layers": blocks, "num_attention_heads": 8}
    write_json(folder / "config.json", config | {"eos_token_id": 0})


def quantize(folder: Path, out: str, flags: list[str], killed_at: int | None = None) -> int:
    """Returns its peak resident memory."""
    command = [sys.executable, "-m", "jaxoff", "quantize", folder / "model", folder / out, *flags]
    command += ["--bits", "4", "--data", folder / "ids.npy", "--host-memory", "2GB"]
    process = subprocess.Popen([*command, "--offload-dir", folder / "work"], stdout=sys.stderr)
    if killed_at is not None:
        while not list(folder.glob(f"work/*/block-{killed_at:05}.json")) and process.poll() is None:
            time.sleep(0.5)
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    if status and killed_at is None:
        sys.exit("The job failed.")
    return 1024 * usage.ru_maxrss


def digest_of(export: Path) -> str:
    with (export / "model.safetensors").open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=56)
    parser.add_argument("--effort", default="fast")
    args = parser.parse_args()
    flags = ["--effort", args.effort]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_model(folder / "model", args.blocks)
        np.save(folder / "ids.npy", np.random.default_rng(0).integers(0, VOCABULARY, (32, 256)))
        peaks = {
            "whole": quantize(folder, "whole", flags),
            "killed": quantize(folder, "resumed", flags, killed_at=args.blocks // 2),
            "resumed": quantize(folder, "resumed", flags),
        }
        size = (folder / "model" / "model.safetensors").stat().st_size
        is_same = digest_of(folder / "whole") == digest_of(folder / "resumed")
        print(json.dumps({"model_bytes": size, "peak_bytes": peaks, "same_bytes": is_same}))


if __name__ == "__main__":
    main()
