"""Quantizing the token embedding and the head. They come before the blocks, which then make up for
the embedding.

An error e in a token's entry adds about e^T M e / 2 to the loss each time that the token occurs.
For the embedding, M is the mean of g g^T over the gradients of its rows. For the head it is that of
h h^T over the last hidden states, times how unsure the model is. A tied table has their sum. The
layer solver fits each, with M as the inputs' Hessian.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.events import Progress
from jaxoff.core.filemap import check_unchanged, release
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves, is_kernel_name, kernel_of, layer_of
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel.moves import fetch_whole, to_numpy
from jaxoff.quant.admm import Hessian
from jaxoff.quant.grids.base import Grid, Latent
from jaxoff.quant.qarray import QArray, pack_latent
from jaxoff.quant.solver import input_hessian, solve_layer
from jaxoff.runtime.backward import Rows
from jaxoff.runtime.run import Run
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import HEAD_PIECE

_UNSURENESS = 0.7  # the mean of 1 - p over the tokens that follow, in ordinary text
_MOST_GRADIENT = 16  # a token's squared gradient counts up to so many times its sample's median
_SCARCITY = np.float32(0.3)
_ANNEALING_STEPS = 3  # a table's channels are much correlated, which multiplies this
_TRIED_TOKENS = 512
_AVERAGED_TOKENS = 4096
_LEAST_COMMON_SHARE = 0.25  # of the head's energy, from which on its mean is taken out
_INPUT_BLOCKS = (32, 256)  # of channels, which llama.cpp rounds to 8 bits under one scale


class TableMoments:
    """Sums M over a backward walk, for the tables with these leaf names."""

    def __init__(self, architecture: Architecture, names: Iterable[str]) -> None:
        self._head = architecture.head
        width = architecture.width
        self._sums = {name: np.zeros((width, width), np.float32) for name in names}
        self._tokens = 0
        self._input_noise = {size: np.zeros(width) for size in _INPUT_BLOCKS if width % size == 0}

    def add_final_states(self, finals: Store) -> None:
        for flow in map(fetch_whole, finals):
            states = flow["hidden"][flow["mask"]].astype(np.float32)
            self._tokens += len(states)
            if self._head in self._sums:
                self._sums[self._head] += _UNSURENESS * (states.T @ states)
            for size, noise in self._input_noise.items():
                blocks = states.reshape(len(states), -1, size)
                step = np.abs(blocks).max(axis=-1, keepdims=True) / 127 + 1e-30
                noise += (
                    _UNSURENESS
                    * ((np.round(blocks / step) * step - blocks) ** 2).sum(axis=0).ravel()
                )

    def add_gradients(self, table: str, rows: Rows, tokens: int) -> None:
        """They are of a mean over so many tokens."""
        for _, gradients in rows:
            gradients = gradients.reshape(-1, gradients.shape[-1]) * np.float32(tokens)
            if (energy := (gradients**2).sum(axis=1, keepdims=True)).any():
                gradients *= np.sqrt(
                    np.minimum(_MOST_GRADIENT * np.median(energy[energy > 0]) / (energy + 1e-30), 1)
                )
                self._sums[table] += gradients.T @ gradients

    def means(self) -> dict[str, np.ndarray]:
        return {name: total / max(self._tokens, 1) for name, total in self._sums.items()}

    def harms(
        self, params: Params, name: str, grids: Sequence[Grid], tokens: np.ndarray, solves: bool
    ) -> np.ndarray:
        """Of each of GGUF's grids, as `measure_harms` has them for a layer, by fitting some of the
        tokens' entries.

        llama.cpp rounds the head's inputs in blocks as long as the grid's. Where the last hidden
        state has a few huge channels, as GPT-2's has, long blocks lose far more by that than any
        grid does by its weights.
        """
        matrix = _matrix_of(params, name)
        moment = self.means()[name]
        drawn = _read_columns(
            matrix, np.resize(tokens[:: -(-len(tokens) // _TRIED_TOKENS)], _TRIED_TOKENS)
        )
        drawn = drawn - _common_part(params, name) if solves else drawn
        inputs = _hessian_of(moment) if solves else None
        harms = dict[Grid, float]()
        for grid in dict.fromkeys(grids):
            errors = np.asarray(_fit_piece(to_device(drawn), inputs, grid).dequantize()) - drawn
            harms[grid] = len(tokens) * (errors * (moment @ errors)).sum(axis=0).mean()
            harms[grid] += (
                self._input_noise[grid.block_rows] @ drawn.var(axis=1) if name == self._head else 0
            )
        return np.array([harms[grid] for grid in grids])


def tables_in(architecture: Architecture, grids: Mapping[str, Grid]) -> dict[str, Grid]:
    """By leaf name."""
    return {name: grid for name in architecture.tables if (grid := grids.get(layer_of(name)))}


def fit_tables(
    run: Run, params: Params, grids: Mapping[str, Grid], moments: Mapping[str, np.ndarray]
) -> Leaves:
    """Those that `grids` names, by leaf name, on the host.

    One without `moments` is only clipped and rounded.
    """
    tables = Leaves()
    for name, grid in tables_in(params.architecture, grids).items():
        fit = partial(_fit_in_pieces, run, params, name, grid, moments.get(name))
        parts = run.journal.once(f"table-{len(tables)}", fit) if name in moments else fit()
        table = QArray.on_grid(
            parts, (params.architecture.width, params.architecture.vocab_size), grid
        )
        tables[name] = table if is_kernel_name(name) else table.T
    return tables


def _matrix_of(params: Params, name: str) -> np.ndarray:
    """[width, vocabulary], which need not fit the device."""
    table = fetch_whole(checked_leaves(params)[name])
    return table if is_kernel_name(name) else table.T


def _read_columns(matrix: np.ndarray, chosen: Any) -> np.ndarray:
    check_unchanged(matrix)
    columns = np.array(matrix[:, chosen], np.float32, order="C")
    release(matrix)
    return columns


def _common_part(params: Params, name: str) -> np.ndarray | float:
    """What all the tokens of a head share shifts every logit alike, and need not be stored.

    Pythia's is 90% that.
    """
    if not is_kernel_name(name) or params.architecture.logit_cap:
        return 0
    matrix = _matrix_of(params, name)
    some = _read_columns(matrix, slice(None, None, -(-matrix.shape[1] // _AVERAGED_TOKENS)))
    mean = some.mean(axis=1, keepdims=True)
    return mean if (mean**2).mean() > _LEAST_COMMON_SHARE * (some**2).mean() else 0


def _hessian_of(moment: np.ndarray) -> Hessian:
    # Which uses its argument up.
    return input_hessian(to_device(moment.copy()), to_device(_SCARCITY))


def _fit_in_pieces(
    run: Run, params: Params, name: str, grid: Grid, moment: np.ndarray | None
) -> dict[str, np.ndarray]:
    matrix = _matrix_of(params, name)
    architecture = params.architecture
    width, vocabulary = matrix.shape
    packed = list[QArray]()
    # No larger than a layer, for whose solve there is room.
    size = min(
        HEAD_PIECE,
        vocabulary,
        max(np.prod(architecture.shapes[kernel_of(x)]) for x in architecture.layers) // width,
    )
    dtype = run.compute.for_fitting(grid.bits, width).dtype
    inputs = None if moment is None else _hessian_of(moment).astype(dtype)
    common = 0 if moment is None else _common_part(params, name)
    for start in range(0, vocabulary, size):
        run.notify(Progress("Fitting the token table", start, vocabulary))
        first = min(start, vocabulary - size)  # the last piece overlaps, so that all have one shape
        piece = to_numpy(
            _fit_piece(
                to_device(_read_columns(matrix, slice(first, first + size)) - common), inputs, grid
            )
        )
        packed.append(replace(piece.columns(slice(start - first, None)), shape=matrix.shape))
    run.notify(Progress("Fitting the token table", vocabulary, vocabulary))
    whole = jax.tree.map(lambda *parts: np.hstack(parts), *packed)
    return {name: part for name, part in whole.parts.items() if part is not None}


@jax.jit(static_argnums=2)
def _fit_piece(weight: jax.Array, inputs: Hessian | None, grid: Grid) -> QArray:
    if inputs is None:
        return pack_latent(Latent.of(weight, grid.search(weight, jnp.ones(len(weight)))), grid)
    latent = solve_layer(
        weight, jnp.zeros_like(weight), inputs, None, _SCARCITY, _ANNEALING_STEPS, grid
    )
    return pack_latent(latent, grid)
