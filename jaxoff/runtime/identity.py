"""Naming a job by its content, so that a rerun finds its own work and no other job ever does."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces
from jaxoff.formats.json_files import json_digest
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.journal import JOURNAL_VERSION

RECIPE_VERSION = 3  # raise it when the same settings come to give other codes, so that no run mixes the two


def job_folder(root: Path, identity: list[Any]) -> Path:
    """`identity` is all that decides the result, and nothing else: no paths, times or placement."""
    digest = json_digest([JOURNAL_VERSION, RECIPE_VERSION, *identity])[:16]
    hosts.check_same(digest, "model, data or setting")
    return root / (f"jaxoff-job-{digest}" if hosts.is_first() else f"jaxoff-job-{digest}-{jax.process_index()}")


def model_digest(params: Params, shown_names: Mapping[str, str] | None = None) -> str:
    """One read of the weights serves both to name the job and to refuse a broken model before the work."""
    config = {key: value for key, value in params.config.items() if not key.startswith(("_", "transformers_"))}
    digest = hashlib.sha256(json_digest(config).encode())
    constants = {f"{stage.prefix}:{at}": dict(stage.constants) for at, stage in enumerate(params.architecture.stages)}
    for name, leaf in (checked_leaves(params) | constants).items():
        for array in map(_as_numpy, jax.tree.leaves(leaf)):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            # In the order of PyTorch's files, wherever the leaf is now: it reads fastest, and any mesh agrees.
            for piece in pieces(array.T if params.architecture.is_transposed(name) else array):
                if name not in constants and jnp.issubdtype(piece.dtype, jnp.floating) and not _all_finite(piece):
                    shown = (shown_names or {}).get(name, name)
                    raise JaxoffError(f"{shown} holds NaN or infinity, so the model is broken.")
                digest.update(piece.view(np.uint8).data)
    return digest.hexdigest()


def _as_numpy(array: Any) -> np.ndarray:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)  # an NNX state may hold some
    return np.asarray(fetch_whole(jax.random.key_data(array) if is_key else array))


def _all_finite(values: np.ndarray) -> bool:
    """By the exponent's bits, since NumPy's isfinite is slow on 16-bit floats."""
    unsigned = f"u{values.dtype.itemsize}"
    exponent = np.array(np.inf, values.dtype).view(unsigned)
    return bool((values.view(unsigned) & exponent).max() != exponent)
