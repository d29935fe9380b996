"""A stream behind a router, with its tokens sorted by expert.

The stream is read once for all of a block's experts. After that an expert reads only its own
tokens, in tiles of one size. So the time follows the active weights, and not the number of banks.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.routing import by_token
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.experts import map_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.pipeline import dispatch_ahead
from jaxoff.parallel.table import constrain_batch
from jaxoff.runtime.store import Store, tokens_in
from jaxoff.runtime.walk import unpack_kernels

# A step costs about as much as so many tokens, and an expert's last tile is half empty.
_STEP_TOKENS = 32
_TILE_SIZES = 16, 1024  # the least and the most


class Picks(NamedTuple):
    """Some tokens of one expert, or with a leading axis those of several."""

    tokens: np.ndarray  # their numbers in the stream
    gates: np.ndarray  # 0 for those that only fill up a tile


class SortedStream:
    """`add` each batch of `flows` in turn, and then `add_outputs` of every expert.

    Attributes:
        inputs: the experts', for each token, in the dtype of their matmuls.
    """

    def __init__(self, blueprint: Blueprint, flows: Store) -> None:
        assert blueprint.experts is not None
        self._blueprint = blueprint
        self._spec = blueprint.experts
        self._flows = flows
        self._filled = 0
        count = tokens_in(flows)
        width = blueprint.shapes[blueprint.kernels[0]][1]
        self.tile_size = tile_size(count * self._spec.active_share)
        self.inputs = flows.rows(count, width, blueprint.compute.dtype)
        self._outputs = flows.rows(count, width, np.float32)
        self._chosen = np.zeros((count, self._spec.routing.per_token), np.int32)
        self._gates = np.zeros(self._chosen.shape, np.float32)

    @classmethod
    def of(cls, blueprint: Blueprint, flows: Store) -> "SortedStream":
        stream = cls(blueprint, flows)
        for flow in flows:
            stream.add(flow)
        return stream

    def add(self, flow: Flow) -> np.ndarray:
        """Returns the numbers of the batch's tokens."""
        inputs, chosen, gates = fetch_whole(_routed(self._blueprint, flow))
        tokens = self._filled + np.arange(len(inputs))
        self._filled += len(tokens)
        self.inputs[tokens] = inputs
        self._chosen[tokens] = chosen
        self._gates[tokens] = gates
        return tokens

    @cached_property
    def by_expert(self) -> list[Picks]:
        """Padding goes to no expert."""
        tokens, places = np.nonzero(self._gates)
        experts = self._chosen[tokens, places]
        order = np.argsort(experts, kind="stable")
        ends = np.cumsum(np.bincount(experts, minlength=self._spec.count))[:-1]
        columns = tokens[order], self._gates[tokens, places][order]
        return list(map(Picks, *(np.split(column, ends) for column in columns)))

    @cached_property
    def typical(self) -> Picks:
        """All the real tokens, each with the root mean square of its gates."""
        gates = np.sqrt((self._gates**2).mean(axis=1))
        return Picks(np.flatnonzero(gates), gates[gates != 0])

    def rerouted_share(self, exact: "SortedStream") -> float:
        """Of this stream's choices, those that the other's router does not make."""
        is_new = (self._chosen[:, :, None] != exact._chosen[:, None]).all(axis=2)
        return float(is_new[self._gates != 0].mean())

    def add_outputs(self, experts: np.ndarray, weights: Leaves) -> None:
        """`weights` are stacks of the experts with those numbers, one for each device."""
        tiles = list(in_tiles([self.by_expert[number] for number in experts], self.tile_size))
        if not tiles:
            return
        place = self._flows.submesh.by_expert
        run = partial(gated_outputs, self._blueprint, unpack_kernels(self._blueprint, weights))
        outputs = (run(*place((self.inputs[tile.tokens], tile.gates))) for tile in tiles)
        for tile, by_device in zip(tiles, dispatch_ahead(outputs, 2), strict=True):
            for tokens, gates, rows in zip(*tile, fetch_whole(by_device), strict=True):
                count = np.count_nonzero(gates)
                self._outputs[tokens[:count]] += rows[:count]

    def finished(self) -> Store:
        """The stream behind the experts. This lets go of the one before them."""
        before = self._flows
        self._flows = before.empty_like()

        def flows() -> Iterator[Flow]:
            for number, flow in enumerate(before):
                mask = flow["mask"]
                tokens = number * mask.size + np.arange(mask.size).reshape(mask.shape)
                yield _with_outputs(flow, before.submesh.batch(self._outputs[tokens]))

        return before.empty_like().fill(flows())


def tile_size(even_share: float) -> int:
    """The power of two that wastes least, for experts that get about so many tokens."""
    least, most = _TILE_SIZES
    best = max(math.sqrt(2 * _STEP_TOKENS * even_share), least)
    return min(1 << round(math.log2(best)), most)


def in_tiles(experts: Sequence[Picks], size: int) -> Iterator[Picks]:
    """Each is [experts, size]. They go on until every expert's tokens are through."""
    for start in range(0, max(len(own.tokens) for own in experts), size):
        yield tile_of([Picks(*(column[start:] for column in own)) for own in experts], size)


def tile_of(experts: Sequence[Picks], size: int) -> Picks:
    """[experts, size], with the first tokens of each."""

    def filled(column: np.ndarray) -> np.ndarray:
        return np.pad(column[:size], (0, max(size - len(column), 0)))

    return Picks(*(np.stack(list(map(filled, columns))) for columns in zip(*experts, strict=True)))


@partial(jax.jit, static_argnums=0)
def _routed(blueprint: Blueprint, flow: Flow) -> tuple[jax.Array, ...]:
    inputs = flow["normed"].astype(blueprint.compute.dtype)
    return tuple(map(by_token, (inputs, flow["chosen"], flow["gates"] * flow["mask"][..., None])))


@partial(jax.jit, static_argnums=0)
def gated_outputs(
    blueprint: Blueprint, weights: Leaves, inputs: jax.Array, gates: jax.Array
) -> jax.Array:
    """[experts, tokens, width]."""

    def of_expert(expert: tuple[Leaves, jax.Array, jax.Array]) -> jax.Array:
        assert blueprint.experts is not None
        return blueprint.experts.gated_output(blueprint.compute, *expert)

    return map_experts(of_expert, (weights, inputs, gates))


@jax.jit
def _with_outputs(flow: Flow, outputs: jax.Array) -> Flow:
    return constrain_batch(flow | {"hidden": flow["hidden"] + outputs})
