"""One solve in this process, where its parts can be patched, and its KL on each text."""

import tempfile
from collections.abc import Mapping
from typing import Any

import numpy as np

import jaxoff


def trial(
    params: jaxoff.Params, data: np.ndarray, texts: Mapping[str, np.ndarray], **grid: Any
) -> dict[str, float]:
    # In a shared one, a patched run would replay another's journal.
    with tempfile.TemporaryDirectory() as folder:
        offload = jaxoff.Offload(dir=folder)
        cfg = jaxoff.Config(
            **grid, symmetric=False, method="solve", data=data, samples=len(data), offload=offload
        )
        quantized = jaxoff.quantize(params, cfg)
        kls = {
            kind: jaxoff.evaluate(
                quantized, tokens, reference=params, samples=len(tokens), seq_len=tokens.shape[1]
            ).kl
            for kind, tokens in texts.items()
        }
    return {"bytes": quantized.nbytes, **kls, "mean": sum(kls.values()) / len(kls)}
