"""llama.cpp's programs, as a peer and as the scorer of GGUF files. They must be on the PATH.

For a mixture of experts, build them for the CPU: conda-forge's are very slow there.
"""

import json
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from costs import costs_of

_BATCH = 2048  # tokens. Each batch converts all the weights, so a large one is llama.cpp's best.


@dataclass(frozen=True)
class LlamaCpp:
    """What one model's runs share is made once, in `folder`."""

    folder: Path
    convert: list[Any]  # the command that writes the full-precision file, without that file's name
    tokenizer: Any
    tokens: Mapping[str, np.ndarray]  # by text, [windows, length]

    def source(self) -> Path:
        path = self.folder / "source.gguf"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            subprocess.run([*map(str, self.convert), path], check=True, capture_output=True)
        return path

    def importance_matrix(self) -> Path:
        """It covers the head too, which is not the default."""
        path = self.folder / "imatrix.gguf"
        if not (costs := path.with_suffix(".json")).exists():
            flags = "-o", path, "--process-output", "--no-ppl"
            command = self._command("llama-imatrix", self.source(), "calibration", *flags)
            costs.write_text(json.dumps(costs_of(command)))
        return path

    def matrix_costs(self) -> dict[str, float]:
        return json.loads(self.importance_matrix().with_suffix(".json").read_text())

    def with_matrix(self, costs: Mapping[str, float]) -> dict[str, float]:
        """The costs of a whole job, from those of `quantize_command`."""
        matrix = self.matrix_costs()
        return {
            "seconds": costs["seconds"] + matrix["seconds"],
            "cpu_seconds": costs["cpu_seconds"] + matrix["cpu_seconds"],
            "peak_mb": max(costs["peak_mb"], matrix["peak_mb"]),
        }

    def quantize_command(self, recipe: str, out: Path) -> list[Any]:
        return [
            "llama-quantize",
            "--imatrix",
            self.importance_matrix(),
            self.source(),
            out,
            recipe,
            _threads(),
        ]

    def score(self, model: Path, text: str) -> dict[str, float]:
        """`llama-perplexity` scores the second half of each window."""
        base = ["--kl-divergence-base", self.folder / f"{text}.logits"]
        if not base[1].exists():
            self._read("llama-perplexity", self.source(), text, *base)
        output = self._read("llama-perplexity", model, text, *base, "--kl-divergence")

        def figures(label: str) -> list[float]:
            return list(
                map(
                    float,
                    re.search(rf"Mean +{re.escape(label)} *: +(\S+) ± +(\S+)", output).groups(),
                )
            )

        (kl, error), (perplexity, _), (damage, _) = map(
            figures, ("KLD", "PPL(Q)", "ln(PPL(Q)/PPL(base))")
        )
        return {"perplexity": perplexity, "damage": damage, "kl": kl, "kl_error": error}

    def _command(self, program: str, model: Path, text: str, *flags: Any) -> list[str]:
        windows = self.tokens[text]
        path = self.folder / f"{text}.txt"
        path.write_text(self.tokenizer.decode(windows.ravel()), encoding="utf-8")
        sizes = "-c", windows.shape[1], "-b", _BATCH, "-ub", _BATCH, "-t", _threads()
        return list(map(str, [program, "-m", model, "-f", path, *sizes, *flags]))

    def _read(self, program: str, model: Path, text: str, *flags: Any) -> str:
        command = self._command(program, model, text, *flags)
        outcome = subprocess.run(
            command, capture_output=True, text=True, errors="replace", check=False
        )
        if outcome.returncode:
            raise RuntimeError(outcome.stderr[-2000:])
        return outcome.stdout + outcome.stderr


def _threads() -> int:
    return len(os.sched_getaffinity(0))
