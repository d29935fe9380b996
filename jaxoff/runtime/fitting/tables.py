"""Quantizing the token embedding and the head, which need no data and no journal."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import QArray, pack_latent
from jaxoff.runtime.tiers import read_in, to_device
from jaxoff.runtime.walk import HEAD_PIECE


def quantize_tables(params: Params, grids: Mapping[str, Grid]) -> Leaves:
    """Those that `grids` names, by leaf name, on the host."""
    leaves, tables = checked_leaves(params), Leaves()
    for name in params.architecture.tables:
        if grid := grids.get(name.removesuffix(".kernel")):
            table = fetch_whole(leaves[name])
            is_head = name.endswith(".kernel")
            tables[name] = _round_in_pieces(table, grid) if is_head else _round_in_pieces(table.T, grid).T
    return tables


def _round_in_pieces(matrix: np.ndarray, grid: Grid) -> QArray:
    """`matrix` is [width, vocabulary], and need not fit the device."""
    pieces = (matrix[:, start : start + HEAD_PIECE] for start in range(0, matrix.shape[1], HEAD_PIECE))
    packed = (to_numpy(_round_clipped(read_in(to_device, piece), grid)) for piece in pieces)
    return jax.tree.map(lambda *parts: np.hstack(parts), *(replace(each, shape=matrix.shape) for each in packed))


@jax.jit(static_argnums=1)
def _round_clipped(weight: jax.Array, grid: Grid) -> QArray:
    weight = weight.astype(jnp.float32)
    return pack_latent(Latent.of(weight, grid.search(weight, jnp.ones(len(weight)))), grid)
