"""A checkpoint's checksums. Neither Orbax nor safetensors notices a flipped byte."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.errors import JaxoffError
from jaxoff.core.filemap import pieces
from jaxoff.models.names import Leaves
from jaxoff.parallel.moves import fetch_whole


def verify_checksums(folder: Path, arrays: Leaves, checksums: dict[str, int]) -> Leaves:
    for name, array in arrays.items():
        if checksum(array) != checksums.get(name):
            raise JaxoffError(
                f"{name} in {folder} has changed since it was saved. Copy the checkpoint again."
            )
    return arrays


def checksum(array: Any) -> int:
    """The sum of the bit patterns, which no sharding changes, modulo 2**32."""
    unsigned = f"uint{8 * min(array.dtype.itemsize, 4)}"
    if isinstance(array, jax.Array):
        return int(fetch_whole(_sum_of_bits(array, unsigned)))
    in_file_order = array.T if array.flags.f_contiguous else array
    return (
        sum(int(piece.view(unsigned).sum(dtype=np.uint32)) for piece in pieces(in_file_order))
        % 2**32
    )


@jax.jit(static_argnums=1)
def _sum_of_bits(array: jax.Array, unsigned: str) -> jax.Array:
    return jax.lax.bitcast_convert_type(array, unsigned).sum(dtype=jnp.uint32)
