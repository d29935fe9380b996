"""Naming a job by its content, so that a rerun finds its own work and no other job ever does."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces
from jaxoff.formats.json_files import json_digest
from jaxoff.models.names import is_kernel_name
from jaxoff.models.params import Params, checked_leaves, has_architecture
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime.folders import JOB
from jaxoff.runtime.journal import JOURNAL_VERSION

# Raise it when blocks that were fitted before can no longer stand beside new ones.
RECIPE_VERSION = 3


def job_folder(root: Path, identity: Sequence[object], kind: str = JOB) -> Path:
    """`identity` is all that decides the result, and nothing else: no paths, times or placement."""
    digest = json_digest([JOURNAL_VERSION, RECIPE_VERSION, *identity])[:16]
    hosts.check_same(digest, "model, data or setting")
    if hosts.is_first():
        return root / f"{kind}-{digest}"
    return root / f"{kind}-{digest}-{jax.process_index()}"


def model_digest(params: Params, shown_names: Mapping[str, str] | None = None) -> str:
    """One read of the weights serves both to name the job and to refuse a broken model before the
    work.
    """
    config = {}
    is_transposed: Callable[[str], bool] = is_kernel_name
    if has_architecture(params):
        for key, value in params.config.items():
            if not key.startswith(("_", "transformers_")):
                config[key] = value
        is_transposed = params.architecture.names.is_transposed
    digest = hashlib.sha256(json_digest(config).encode())
    constants = {
        f"{stage.prefix}:{at}": dict(stage.constants)
        for at, stage in enumerate(params.chain.stages)
    }
    for name, leaf in (checked_leaves(params) | constants).items():
        for array in map(_as_numpy, jax.tree.leaves(leaf)):
            digest.update(f"{name} {array.dtype} {array.shape}".encode())
            # In the order of PyTorch's files, wherever the leaf is now: it reads fastest, and any
            # mesh agrees.
            for piece in pieces(array.T if is_transposed(name) else array):
                if name not in constants:
                    check_piece((shown_names or {}).get(name, name), _as_numbers(leaf, piece))
                digest.update(piece.view(np.uint8).data)
    return digest.hexdigest()


def check_finite(*models: Params | None) -> None:
    """For the jobs that need no digest."""
    for name, leaf in (
        item for params in models if params is not None for item in checked_leaves(params).items()
    ):
        for array in (
            each
            for each in jax.tree.leaves(leaf)
            if jnp.issubdtype(each.dtype, jnp.floating) or _is_fp8(leaf)
        ):
            if isinstance(array, jax.Array):
                array = fetch_whole(_infinity_if_broken(array))
            for piece in pieces(array.T if np.isfortran(array) else array):
                check_piece(name, _as_numbers(leaf, piece))


def _is_fp8(leaf: Any) -> bool:
    return is_quantized(leaf) and leaf.kind.endswith("fp8")


def _as_numbers(leaf: Any, piece: np.ndarray) -> np.ndarray:
    """The codes of FP8 can be NaN."""
    return piece.view(jnp.float8_e4m3fn) if _is_fp8(leaf) and piece.dtype == np.uint32 else piece


@jax.jit
def _infinity_if_broken(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(array), 0, jnp.inf).max()


def check_piece(name: str, piece: np.ndarray) -> None:
    if jnp.issubdtype(piece.dtype, jnp.floating) and not _all_finite(piece):
        raise JaxoffError(f"{name} holds NaN or infinity, so the model is broken.")


def _as_numpy(array: Any) -> np.ndarray:
    is_key = jnp.issubdtype(array.dtype, jax.dtypes.prng_key)  # an NNX state may hold some
    return np.asarray(fetch_whole(jax.random.key_data(array) if is_key else array))


def _all_finite(values: np.ndarray) -> bool:
    """By the exponent's bits, since NumPy's isfinite is slow on narrow floats.

    FP8 has NaN for infinity.
    """
    unsigned = f"u{values.dtype.itemsize}"
    exponent = np.array(np.inf, values.dtype).view(unsigned)
    return bool((values.view(unsigned) & exponent).max() != exponent)
