"""The layer problems of a bank of routed experts: first the layers that read, then the writer.

An expert may see few tokens, or none. So it also counts the whole layer's, as if they were a fixed
number of its own: the fewer it has, the nearer its moments are to the layer's.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxoff.core.config import Loss
from jaxoff.fitting.loss import Sensitivity
from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Versions
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.streams import Streams
from jaxoff.models.names import Leaves
from jaxoff.models.parts.experts import bank_size
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.experts import across_experts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.store import fold
from jaxoff.runtime.walk import unpack_kernels

# For each input channel, the whole layer's tokens count as so many of an expert's own.
_PRIOR_TOKENS = 0.5
_LENT_TOKENS = 2  # for each inner channel, so many of the layer's tokens pass every expert

State = TypeVar("State")


class Routing(NamedTuple):
    tokens: np.ndarray  # of each expert
    rerouted: np.ndarray  # the number of choices that the full-precision router does not make


class RoutedLayer:
    """What all the banks of a block share: the samples as they are behind its router."""

    def __init__(self, blueprint: Blueprint, loss: Loss, streams: Streams) -> None:
        assert blueprint.experts is not None
        self.blueprint = blueprint
        self.spec = blueprint.experts
        self.terms = ExpertTerms(self.spec, blueprint.compute, loss)
        self.streams = replace(streams)  # the walk's own move on with each bank
        self.submesh = streams.reference.submesh
        self.width = blueprint.shapes[blueprint.kernels[0]][1]

    @cached_property
    def routing(self) -> Routing:
        start = self.submesh.whole(
            Routing(np.zeros(self.spec.count, np.int32), np.zeros((), np.int32))
        )
        return fetch_whole(self.fold(_add_routing, start))

    @property
    def tokens(self) -> int:
        return int(self.routing.tokens.sum()) // self.spec.routing.per_token

    @cached_property
    def prior(self) -> Moments:
        share = np.float32(_PRIOR_TOKENS * self.width / self.routing.tokens.sum())
        return _scaled(self.input_sums(), self.submesh.whole(share))

    def input_sums(self) -> Moments:
        """Of all the experts together."""
        zeros = self.submesh.whole(np.zeros((1, self.width, self.width), np.float32))
        start = Moments(zeros, zeros)
        return self.fold(partial(_add_layer_inputs, self.terms), start)

    def fold(self, step: Callable[[State, Flow, Flow], State], state: State) -> State:
        """One pass, in which `step` gets each batch of the quantized stream and the exact one."""
        return fold(step, state, self.streams.quantized, self.streams.reference)


class BankSource(ProblemSource):
    """`packed` has the kernels that are solved so far, each a stack."""

    def __init__(
        self,
        layer: RoutedLayer,
        original: Leaves,
        first: jax.Array,
        grids: Mapping[str, Grid],
        sensitivity: Sensitivity,
    ) -> None:
        """`original` has the bank's stacks, and `first` is the number of its first expert."""
        self._layer = layer
        self._original = original
        self._first = first
        self._grids = grids
        self._sensitivity = sensitivity
        self.packed = Leaves()

    @property
    def dtype(self) -> DTypeLike:
        return self._layer.blueprint.compute.dtype

    def problems(self) -> Iterator[LayerProblem]:
        layer = self._layer
        start = int(fetch_whole(self._first))
        counts = layer.routing.tokens[start : start + bank_size(self._original)]
        by_expert = [scarcity_of(tokens, layer.width) for tokens in counts]
        scarcity = layer.submesh.whole(np.array(by_expert, np.float32))
        writer = layer.blueprint.kernels[-1]
        readers = {name: self._original[name] for name in self._grids if name != writer}
        if readers:
            yield LayerProblem(readers, self._measure_readers(), scarcity, prior=layer.prior)
        if writer in self._grids:
            weights = {writer: self._original[writer]}
            directions = {} if self._sensitivity is None else {writer: self._sensitivity}
            yield LayerProblem(weights, self._measure_writer(), scarcity, True, directions)

    def accept(self, name: str, kernel: QArray) -> None:
        self.packed[name] = kernel

    def _measure_readers(self) -> Moments:
        layer = self._layer
        start = self._zeros(layer.width, layer.width)
        return layer.fold(partial(add_inputs, layer.terms, self._first), start)

    def _measure_writer(self) -> Moments:
        layer = self._layer
        inner = layer.spec.mlp_width
        current = self._original | unpack_kernels(layer.blueprint, self.packed)
        add_batch = partial(
            add_outputs, layer.terms, Versions(current, self._original), self._first
        )
        # The stride is odd, so that the lent tokens come from all positions of the samples.
        stride = layer.tokens // (_LENT_TOKENS * inner) | 1
        lent_weight = _PRIOR_TOKENS * inner * stride / layer.tokens

        def add(state: tuple[Moments, int], flow: Flow, exact: Flow) -> tuple[Moments, int]:
            sums, seen = state
            is_lent = (seen + np.arange(flow["mask"].size)) % stride == stride // 2
            lent = layer.submesh.whole(np.where(is_lent, lent_weight, 0).astype(np.float32))
            return add_batch(sums, flow, exact, lent), seen + len(is_lent)

        sums, _ = layer.fold(add, (self._zeros(inner, layer.width), 0))
        return sums

    def _zeros(self, rows: int, targets: int) -> Moments:
        zeros = partial(self._layer.submesh.zeros_by_expert, bank_size(self._original), 1, rows)
        return Moments(zeros(rows), zeros(targets))


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def add_inputs(
    terms: ExpertTerms, first: jax.Array, sums: Moments, flow: Flow, exact: Flow
) -> Moments:
    return across_experts(terms.add_inputs, sums, first, flow, exact)


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def add_outputs(
    terms: ExpertTerms,
    versions: Versions,
    first: jax.Array,
    sums: Moments,
    flow: Flow,
    exact: Flow,
    lent: jax.Array,
) -> Moments:
    return across_experts(terms.add_outputs, (sums, versions), first, flow, exact, lent)


@partial(jax.jit, static_argnums=0)
def _add_layer_inputs(terms: ExpertTerms, sums: Moments, flow: Flow, exact: Flow) -> Moments:
    return terms.add_layer_inputs(sums, flow, exact)


@jax.jit
def _add_routing(sums: Routing, flow: Flow, exact: Flow) -> Routing:
    chosen = flow["chosen"][..., None]
    is_real = flow["mask"][..., None]
    is_rerouted = (chosen != exact["chosen"][..., None, :]).all(axis=-1) & is_real
    is_taken = (chosen == jnp.arange(len(sums.tokens))) & is_real[..., None]
    return Routing(sums.tokens + is_taken.sum(axis=(0, 1, 2)), sums.rerouted + is_rerouted.sum())


@jax.jit
def _scaled(sums: Moments, factor: jax.Array) -> Moments:
    return jax.tree.map(lambda each: each * factor, sums)
