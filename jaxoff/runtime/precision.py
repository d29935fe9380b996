"""The precision in which blocks are fitted."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import jax

from jaxoff.quant.grids.base import Grid

_MOST_BITS = 5  # on a finer grid, bf16's own error would count
_LEAST_WIDTH = 256  # smaller matmuls gain nothing


def fitting_precision(grids: Iterable[Grid], width: int) -> AbstractContextManager[Any]:
    """bf16 matmuls on a CPU that has instructions for them, where they take half the time."""
    coarse = max(grid.bits for grid in grids) <= _MOST_BITS
    if coarse and width >= _LEAST_WIDTH and jax.default_matmul_precision.value is None and _cpu_has_bf16():
        return jax.default_matmul_precision("bfloat16")
    return nullcontext()


def _cpu_has_bf16() -> bool:
    with suppress(OSError):
        return jax.default_backend() == "cpu" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    return False
