"""What all the experts of a block share: a set of samples as it is behind their router."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.config import Loss
from jaxoff.fitting.loss import token_weights
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Tile
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.sorted_stream import Picks, SortedStream, in_tiles
from jaxoff.fitting.streams import Streams
from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.routing import by_token
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.experts import map_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.runtime.store import fold, tokens_in

Total = TypeVar("Total")


class RoutedLayer:
    """It reads the streams once. They move on in `finish`, when every expert has been passed.

    Attributes:
        leading: the stream whose routes and inputs the experts are fitted to. That is the quantized
            one, if there is one.
        input_sums: the moments of all the experts' inputs together, if they were asked for.
    """

    def __init__(
        self, blueprint: Blueprint, loss: Loss, streams: Streams, sums_inputs: bool = False
    ) -> None:
        assert blueprint.experts is not None
        self.blueprint = blueprint
        self.spec = blueprint.experts
        self.terms = ExpertTerms(self.spec, blueprint.compute, loss)
        self.submesh = streams.reference.submesh
        self.width = blueprint.shapes[blueprint.kernels[0]][1]
        self.has_second_stream = len(streams.quantized) > 0
        self.reference = SortedStream(blueprint, streams.reference)
        self.quantized = SortedStream(blueprint, streams.quantized)
        self.leading = self.quantized if self.has_second_stream else self.reference
        self.input_sums: Moments | None = None
        if sums_inputs:
            zeros = partial(np.zeros, (1, self.width, self.width), np.float32)
            cross = zeros() if self.has_second_stream else None
            self.input_sums = Moments(*self.submesh.whole((zeros(), cross)))
        self._streams = streams
        self._weights = np.zeros(tokens_in(streams.reference), np.float32)
        self._drift = streams.quantized.rows(
            tokens_in(streams.quantized), self.width, blueprint.compute.dtype
        )
        flows = iter(streams.quantized)
        for exact in streams.reference:
            self._read(next(flows, None), exact)

    def picks_of(self, experts: np.ndarray) -> list[Picks]:
        return [self.leading.by_expert[number] for number in experts]

    def tiles(self, experts: Sequence[Picks], with_drift: bool = True) -> Iterator[Tile]:
        """All the tokens of these experts, each on its own device."""
        return (self.tile(picks, with_drift) for picks in in_tiles(experts, self.leading.tile_size))

    def tile(self, picks: Picks, with_drift: bool = True) -> Tile:
        tokens, gates = picks
        rows: list[Any] = [self.leading.inputs[tokens], gates, self._weights[tokens]]
        if self.has_second_stream:
            rows += [self.reference.inputs[tokens], self._drift[tokens] if with_drift else None]
        return Tile(*self.submesh.by_expert(rows))

    def fold(
        self,
        add: Callable[..., Total],
        total: Total,
        tiles: Iterable[Tile],
        own: tuple[Any, ...] = (),
        shared: tuple[Any, ...] = (),
    ) -> Total:
        """For each expert and tile, `total = add(terms, *shared, total, *own, tile)`.

        `add` is a method of `ExpertTerms`. All but `shared` have a leading axis of experts.
        """
        return fold(partial(add_tile, add, self.terms, shared, own), total, tiles)

    def pass_experts(self, experts: np.ndarray, original: Leaves, packed: Leaves) -> None:
        self.reference.add_outputs(experts, original)
        self.quantized.add_outputs(experts, original | packed)

    def finish(self) -> None:
        self._streams.reference = self.reference.finished()
        self._streams.quantized = self.quantized.finished()

    def _read(self, flow: Flow | None, exact: Flow) -> None:
        tokens = self.reference.add(exact)
        weights, drift = fetch_whole(_weights_and_drift(self.terms, flow, exact))
        self._weights[tokens] = weights
        if flow is not None:
            self._drift[self.quantized.add(flow)] = drift
        if self.input_sums is not None:
            self.input_sums = _add_layer_inputs(self.terms, self.input_sums, flow or exact, exact)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=4)
def add_tile(
    add: Callable[..., Total],
    terms: ExpertTerms,
    shared: tuple[Any, ...],
    own: tuple[Any, ...],
    total: Total,
    tile: Tile,
) -> Total:
    def of_expert(shared: tuple[Any, ...], expert: tuple[Any, ...]) -> Total:
        return add(terms, *shared, *expert)

    return map_experts(of_expert, (total, *own, tile), shared)


@partial(jax.jit, static_argnums=0)
def _weights_and_drift(
    terms: ExpertTerms, flow: Flow | None, exact: Flow
) -> tuple[jax.Array, jax.Array | None]:
    """As `Tile` has them, for all of a batch's tokens."""
    weights = token_weights(exact | {"hidden": exact[terms.spec.stream]}, terms.loss).ravel()
    if flow is None:
        return weights, None
    squared_gates = (flow["gates"] ** 2).sum(axis=-1, keepdims=True)
    drift = (exact["hidden"] - flow["hidden"]) / (squared_gates + 1e-30)
    return weights, by_token(drift).astype(terms.compute.dtype)


@partial(jax.jit, static_argnums=0, donate_argnums=1)
def _add_layer_inputs(terms: ExpertTerms, sums: Moments, flow: Flow, exact: Flow) -> Moments:
    mask = flow["mask"].ravel()
    gates = mask * jnp.linalg.norm(by_token(flow["gates"]), axis=-1)
    inputs, exact_inputs = by_token(flow["normed"]), by_token(exact["normed"])
    return terms.add_inputs(sums, Tile(inputs, gates, mask, exact_inputs))
