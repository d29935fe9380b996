"""Quantizing the token embedding and the head, which need no data and no journal."""

from collections.abc import Mapping
from dataclasses import replace

import jax
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.clipping import clipped
from jaxoff.quant.grid import Scheme
from jaxoff.quant.qarray import QArray, pack_latent
from jaxoff.runtime.tiers import read_in, to_device
from jaxoff.runtime.walk import HEAD_PIECE


def quantized_tables(params: Params, schemes: Mapping[str, Scheme]) -> Leaves:
    """Those that `schemes` names, by leaf name, on the host."""
    leaves, tables = checked_leaves(params), Leaves()
    for name in params.architecture.tables:
        if scheme := schemes.get(name.removesuffix(".kernel")):
            table = fetch_whole(leaves[name])
            tables[name] = _by_pieces(table, scheme) if name.endswith(".kernel") else _by_pieces(table.T, scheme).T
    return tables


def _by_pieces(matrix: np.ndarray, scheme: Scheme) -> QArray:
    """`matrix` is [width, vocabulary], and need not fit the device."""
    pieces = (matrix[:, start : start + HEAD_PIECE] for start in range(0, matrix.shape[1], HEAD_PIECE))
    packed = (to_numpy(pack_latent(clipped(read_in(to_device, piece), scheme), scheme)) for piece in pieces)
    return jax.tree.map(lambda *parts: np.hstack(parts), *(replace(each, shape=matrix.shape) for each in packed))
