"""The backward walk before the fitting.

It measures what each layer would lose on each grid that a size lets it choose, and the moments to
which the token tables are fitted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.events import Progress, Task
from jaxoff.data.samples import Split
from jaxoff.fitting.choices import Choices
from jaxoff.fitting.problems.tables import UNSURENESS, TableMoments
from jaxoff.fitting.tables import table_harms
from jaxoff.models.chain import StageChain
from jaxoff.models.names import kernel_of, layer_of
from jaxoff.models.params import Params
from jaxoff.models.tasks import IGNORED, Batch, next_tokens
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import Weight, values_of
from jaxoff.quant.qarray import describe_grid, plain_latent
from jaxoff.runtime.backward import Rows, backward
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Walk
from jaxoff.runtime.shared import Arrays, Shared
from jaxoff.runtime.store import Store

COLUMNS = "columns"  # among what `weigh` returns
_TOKENS_AT_ONCE = 2**14
_IGNORED_SHARE = 1 / 8  # of a sample's labels
# By whether a layer's sublayer attends, and whether the layer writes its output. Measuring these
# for each layer would take a second set of moments, and as long as the solve.
_LEFT_BY_SOLVE = {(True, False): 0.4, (True, True): 0.7, (False, False): 0.8, (False, True): 0.9}
_LEFT_OF_OTHERS = 0.85  # routed experts
# Those shares put the layers in order. A model's KL is about so much of what they add up to, while
# a table's harm is measured after its solve, and comes true as it is.
_COMES_TRUE = 0.4

Harms = dict[str, np.ndarray]  # by layer or table: the harm of each of its options


@dataclass(frozen=True)
class Weighing:
    """What the backward walk measures.

    Attributes:
        choices: the grids among which the layers choose, if they do.
        solved_tables: the leaf names of the tables that are fitted with data.
        samples: the most training samples that it reads.
        rows: the samples of a batch.
        solves: the layers will be solved, which leaves less of their harm.
    """

    choices: Choices | None
    solved_tables: tuple[str, ...]
    samples: int
    rows: int
    solves: bool

    def batches_at_once(self, length: int) -> int:
        """A walk keeps its batches' inputs to every block, so many samples take several."""
        return max(_TOKENS_AT_ONCE // (self.rows * length), 1)


def weigh(params: Params, weighing: Weighing, samples: Split, shared: Shared, walk: Walk) -> Arrays:
    """The moment of each solved table under its name, and the chosen `COLUMNS` of the choices."""
    harms, moments = measure_harms(params, weighing, samples, shared, walk)
    found = {x: moments[x] for x in weighing.solved_tables if np.isfinite(moments[x]).all()}
    if weighing.choices is not None:
        found[COLUMNS] = weighing.choices.least_harmful(harms, weighing.solves)
    return found


def measure_harms(
    params: Params, weighing: Weighing, samples: Split, shared: Shared, walk: Walk
) -> tuple[Harms, Arrays]:
    """The harms, and the tables' moments."""
    count = math.ceil(weighing.samples / weighing.rows)
    batches = list(islice(samples.training.batches(weighing.rows), count))
    if weighing.solves:
        batches = list(map(_without_first_labels, batches))
    size = weighing.batches_at_once(samples.training.length)
    parts = [batches[start : start + size] for start in range(0, len(batches), size)]
    wanted = _Wanted.of(params, weighing)
    entry = shared.at("weighing", weighing.samples, weighing.rows, wanted.identity)
    measured = entry.once(lambda: _Meter(params, wanted, walk).walk_back(parts))
    harms = {layer: measured[layer] for layer in wanted.grids}
    if weighing.solves:
        shares = _left_by_solve(params.chain)
        harms = {layer: harm * shares[layer] * _COMES_TRUE for layer, harm in harms.items()}
    moments = {name: measured[name] for name in wanted.tables}
    input_noise = {size: measured[str(size)] for size in wanted.rounded_blocks}
    choices = weighing.choices
    if choices is None:
        return harms, moments
    if choices.proxy is not None:
        harms |= {layer: harms[layer] * ratios for layer, ratios in choices.proxy.ratios.items()}
    labels = np.concatenate([next_tokens(batch).ravel() for batch in batches])
    labels = labels[labels != IGNORED]
    for name, moment in moments.items():
        if grids := choices.options.get(layer_of(name)):
            noise = input_noise if name == params.architecture.head.name else {}
            harms[layer_of(name)] = table_harms(
                params, name, grids, moment, labels, weighing.solves, noise
            )
    return harms, moments


class _Wanted(NamedTuple):
    """All that decides what the walk finds, beside the model and the batches.

    Attributes:
        grids: by layer, those on which its harm is measured.
        tables: the leaf names of those whose moments are summed.
        rounded_blocks: the lengths of the blocks in which a runtime may round the head's inputs.
            Where the last hidden state has a few huge channels, as GPT-2's has, long blocks lose
            far more by that than any grid does by its weights.
    """

    grids: dict[str, tuple[Grid, ...]]
    tables: list[str]
    rounded_blocks: list[int]
    solves: bool

    @classmethod
    def of(cls, params: Params, weighing: Weighing) -> "_Wanted":
        chain = params.chain
        choices = weighing.choices
        options = choices.options if choices else {}
        grids = {layer: options[layer] for layer in options if layer in chain.layers}
        if choices and choices.proxy:
            grids = dict.fromkeys(grids, (choices.proxy.grid,))
        tables = [x for x in chain.tables if x in weighing.solved_tables or layer_of(x) in options]
        blocks = set[int]()
        if choices and choices.rounds_head_inputs:
            head = layer_of(params.architecture.head.name)
            blocks = {grid.block_rows for grid in options.get(head, ())}
        return cls(grids, tables, sorted(blocks), weighing.solves)

    @property
    def identity(self) -> list[object]:
        grids = {layer: list(map(describe_grid, own)) for layer, own in self.grids.items()}
        return [grids, self.tables, self.rounded_blocks, self.solves]


class _Meter:
    """Sums what the backward walks hand over."""

    def __init__(self, params: Params, wanted: _Wanted, walk: Walk) -> None:
        architecture = params.architecture
        self._architecture = architecture
        self._walk = walk
        self._grids, self._tables, rounded_blocks, self._solves = wanted
        self._chain = walk.chain(params, keeps_tables=bool(self._tables))
        self._head = walk.head(params)
        self._harms = {layer: np.zeros(len(grids)) for layer, grids in self._grids.items()}
        self._table_moments = TableMoments(architecture, self._tables)
        self._input_noise = {size: np.zeros(architecture.width) for size in rounded_blocks}

    def walk_back(self, parts: Sequence[Sequence[Batch]]) -> Arrays:
        """Each part takes one walk.

        Returns the harms by layer, the moments by table, and the noise by the length of a block.
        """
        wanted = set(map(kernel_of, self._harms))
        if self._architecture.embedding in self._tables:
            wanted.add(self._architecture.embedding)
        self._show(0, len(parts), 0, 1)
        for number, batches in enumerate(parts):
            objective = Objective(self._head, batches, keeps_logits=bool(self._harms))
            flows = self._walk.first_flows(self._architecture.chain, batches)
            through_head = partial(self._through_head, objective)
            sink = partial(self._add_gradient, objective.tokens)
            show = partial(self._show, number, len(parts))
            backward(self._chain, flows, through_head, wanted, sink, squared=True, on_progress=show)
        noise = {str(size): each for size, each in self._input_noise.items()}
        return self._harms | self._table_moments.means() | noise

    def _show(self, part: int, parts: int, done: int, total: int) -> None:
        percent = 100 * (part * total + done) // (parts * total)
        self._walk.notify(Progress(Task.WEIGHING, percent, 100))

    def _through_head(self, objective: Objective, finals: Store) -> Store:
        if self._tables:
            for flow in map(fetch_whole, finals):
                self._table_moments.add_final_states(flow["hidden"], flow["mask"])
                states = flow["hidden"][flow["mask"]]
                for size, noise in self._input_noise.items():
                    noise += UNSURENESS * _rounding_noise(states, size)
        return objective(finals)

    def _add_gradient(
        self, tokens: int, name: str, fisher: jax.Array | Rows, weight: Weight
    ) -> None:
        if isinstance(fisher, list):
            self._table_moments.add_gradients(fisher, tokens)
            return
        layer = layer_of(name)
        harms = estimate_harms(fisher, values_of(weight), self._grids[layer], self._solves)
        # The loss was a mean over these batches' tokens, and its gradients are squared.
        self._harms[layer] += tokens**2 * fetch_whole(harms).astype(np.float64)


@partial(jax.jit, static_argnums=(2, 3))
def estimate_harms(
    fisher: jax.Array, weight: jax.Array, grids: tuple[Grid, ...], solves: bool
) -> jax.Array:
    """To second order, what rounding to each grid adds to the loss, up to a common factor."""

    @cache
    def harm(grid: Grid) -> jax.Array:
        return (fisher * (grid.fake_quant(plain_latent(weight, grid)) - weight) ** 2).sum()

    def harm_by_parts(grid: Grid) -> jax.Array:
        first = grids[0]
        if grid.group_size == first.group_size or not grid.has_any_width:
            return harm(grid)
        # A group size has much the same effect at each width. The solve clips outliers, which
        # halves that effect.
        ratio = harm(replace(grid, bits=4)) / (harm(replace(first, bits=4)) + 1e-37)
        return harm(replace(grid, group_size=first.group_size)) * ratio ** (0.5 if solves else 1)

    return jnp.stack([harm_by_parts(grid) for grid in grids])


def _rounding_noise(states: np.ndarray, size: int) -> np.ndarray:
    """By channel, the squared error of rounding [tokens, width] to 8 bits in blocks of `size`."""
    blocks = states.reshape(len(states), -1, size)
    step = np.abs(blocks).max(axis=-1, keepdims=True) / 127 + 1e-30
    return ((np.round(blocks / step) * step - blocks) ** 2).sum(axis=0).ravel()


def _left_by_solve(chain: StageChain) -> dict[str, float]:
    """By layer, about the share of its harm that the solve leaves, which changes where bits pay."""
    shares = dict.fromkeys(chain.layers, _LEFT_OF_OTHERS)
    for stage in chain.blocks:
        for sublayer in stage.blueprint.sublayers:
            for posed in sublayer.problems:
                share = _LEFT_BY_SOLVE[sublayer.attends, posed.writes]
                shares |= {f"{stage.prefix}.{x}": share for layers in posed.layers for x in layers}
    return shares


def _without_first_labels(batch: Batch) -> Batch:
    """A sample's first tokens have huge activations, whose harm would outweigh all the rest.

    Nearly all of that harm is to those tokens' own predictions, which is not worth a model's bits.
    """
    is_label = batch["labels"] != IGNORED
    first = _IGNORED_SHARE * is_label.sum(axis=1, keepdims=True)
    return batch | {"labels": np.where(is_label.cumsum(axis=1) > first, batch["labels"], IGNORED)}
