"""Quantizing the token embedding and the head.

They come before the blocks, which then make up for the embedding's error.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.core.events import Listener, Progress, Task
from jaxoff.core.filemap import check_unchanged, release
from jaxoff.core.row_order import copy_in_row_order
from jaxoff.fitting.problems.tables import ANNEALING_STEPS, Pieces, TableSource
from jaxoff.fitting.solve import solve
from jaxoff.models.chain import StageChain
from jaxoff.models.names import Leaves, is_kernel_name, kernel_of, layer_of
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import QArray, describe_grid, pack_latent
from jaxoff.runtime.journal import Journal
from jaxoff.runtime.shared import Shared
from jaxoff.runtime.walk import HEAD_PIECE

_TRIED_TOKENS = 512  # whose entries are fitted to each grid, to learn its harm
_AVERAGED_TOKENS = 4096  # from which the mean of a head's entries is taken
_LEAST_COMMON_SHARE = 0.25  # of the head's energy, from which on that mean is taken out


def tables_in(chain: StageChain, grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """The grids of the tables that have one, by leaf name."""
    return {name: grids[layer_of(name)] for name in chain.all_tables if layer_of(name) in grids}


def fit_tables(
    params: Params,
    grids: Mapping[str, Grid],
    moments: Mapping[str, np.ndarray],
    compute: Compute,
    journal: Journal,
    shared: Shared,
    notify: Listener,
) -> Leaves:
    """The tables that have a grid, by leaf name, on the host.

    One without `moments` is only clipped and rounded, which is too quick to be worth an entry in
    the journal.
    """
    tables = Leaves()
    wanted = tables_in(params.chain, grids)

    def show(tokens: int) -> None:
        vocabulary = params.architecture.vocab_size
        notify(Progress(Task.TABLES, len(tables) * vocabulary + tokens, len(wanted) * vocabulary))

    for name, grid in wanted.items():
        architecture = params.architecture  # a user's own stages have none, and no tables
        dtype = compute.for_fitting(grid.bits, architecture.width).dtype
        fit = partial(_fit_in_pieces, params, name, grid, moments.get(name), dtype, show)
        if name in moments:
            moment = hashlib.sha256(moments[name].tobytes()).hexdigest()
            entry = shared.at(name, describe_grid(grid), moment, dtype.name)
            parts = journal.once(f"table-{len(tables)}", partial(entry.once, fit))
        else:
            parts = fit()
        shape = params.chain.shapes[name]
        if not is_kernel_name(name):
            shape = shape[::-1]
        table = QArray.on_grid(parts, shape, grid)
        tables[name] = table if is_kernel_name(name) else table.T
    return tables


def table_harms(
    params: Params,
    name: str,
    grids: Sequence[Grid],
    moment: np.ndarray,
    tokens: np.ndarray,
    solves: bool,
    input_noise: Mapping[int, np.ndarray],
) -> np.ndarray:
    """What the table adds to the loss over `tokens` on each grid, from some of their entries.

    `input_noise` is what rounding the table's inputs adds to each channel's square, by the length
    of the blocks in which they are rounded.
    """
    tried = np.resize(tokens[:: math.ceil(len(tokens) / _TRIED_TOKENS)], _TRIED_TOKENS)
    entries = _read_columns(_matrix_of(params, name), tried)
    if solves:
        entries = entries - _common_part(params, name)
    distinct = {str(number): grid for number, grid in enumerate(dict.fromkeys(grids))}
    pieces = Pieces(dict.fromkeys(distinct, lambda: entries))
    packed = _fit_pieces(pieces, distinct, moment if solves else None, jnp.float32)
    harms = {}
    for piece, grid in distinct.items():
        errors = np.asarray(packed[piece].dequantize()) - entries
        harms[grid] = len(tokens) * (errors * (moment @ errors)).sum(axis=0).mean()
        if grid.block_rows in input_noise:
            harms[grid] += input_noise[grid.block_rows] @ entries.var(axis=1)
    return np.array([harms[grid] for grid in grids])


def clipped_latent(matrix: jax.Array, grid: Grid) -> Latent:
    """A table's rounding where there is no data: each group is clipped to its least error."""
    return Latent.of(matrix, grid.search(matrix, jnp.ones(len(matrix))))


def _fit_in_pieces(
    params: Params,
    name: str,
    grid: Grid,
    moment: np.ndarray | None,
    dtype: DTypeLike,
    show: Callable[[int], None],
) -> dict[str, np.ndarray]:
    """The parts of the table as a [width, vocabulary] matrix, which need not fit the device."""
    chain = params.chain
    matrix = _matrix_of(params, name)
    width, vocabulary = matrix.shape
    # A piece is no larger than a layer, for whose solve there is room.
    largest = max(math.prod(chain.shapes[kernel_of(x)]) for x in chain.layers)
    size = min(HEAD_PIECE, vocabulary, max(largest // width, 1))
    common = 0 if moment is None else _common_part(params, name)
    # The last piece overlaps the one before it, so that all have one shape.
    firsts = {start: min(start, vocabulary - size) for start in range(0, vocabulary, size)}

    def read(start: int) -> np.ndarray:
        show(start)
        return _read_columns(matrix, slice(firsts[start], firsts[start] + size)) - common

    pieces = Pieces({str(start): partial(read, start) for start in firsts})
    packed = _fit_pieces(pieces, dict.fromkeys(pieces, grid), moment, dtype)
    show(vocabulary)
    runs = [
        replace(packed[str(start)].columns(slice(start - first, None)), shape=matrix.shape)
        for start, first in firsts.items()
    ]
    whole = jax.tree.map(lambda *parts: np.hstack(parts), *runs)
    return {name: part for name, part in whole.parts.items() if part is not None}


def _fit_pieces(
    pieces: Pieces, grids: Mapping[str, Grid], moment: np.ndarray | None, dtype: DTypeLike
) -> dict[str, QArray]:
    if moment is None:
        return {name: to_numpy(_clip_and_round(pieces[name], grids[name])) for name in pieces}
    source = TableSource(pieces, moment, dtype)
    solve(source, grids, ANNEALING_STEPS)
    return source.packed


@jax.jit(static_argnums=1)
def _clip_and_round(matrix: jax.Array, grid: Grid) -> QArray:
    return pack_latent(clipped_latent(matrix, grid), grid)


def _matrix_of(params: Params, name: str) -> np.ndarray:
    """[width, vocabulary]."""
    table = fetch_whole(checked_leaves(params)[name])
    return table if is_kernel_name(name) else table.T


def _read_columns(matrix: np.ndarray, chosen: slice | np.ndarray) -> np.ndarray:
    check_unchanged(matrix)
    columns = copy_in_row_order(matrix[:, chosen], np.float32)
    release(matrix)
    return columns


def _common_part(params: Params, name: str) -> np.ndarray | float:
    """What all the tokens of a head share shifts every logit alike, and need not be stored.

    It is 90% of the energy of Pythia's head.
    """
    if not is_kernel_name(name) or params.architecture.head.logit_cap:
        return 0
    matrix = _matrix_of(params, name)
    some = _read_columns(matrix, slice(None, None, math.ceil(matrix.shape[1] / _AVERAGED_TOKENS)))
    mean = some.mean(axis=1, keepdims=True)
    if (mean**2).mean() > _LEAST_COMMON_SHARE * (some**2).mean():
        return mean
    return 0
