"""The layer problems of routed experts: first the layers that read, then the writer.

An expert may see few tokens, or none. So it also counts some of the whole layer's: the fewer it has
of its own, the nearer its moments are to the layer's.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxoff.fitting.problems.base import LayerProblem, ProblemSource
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Versions
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.problems.routed_layer import RoutedLayer
from jaxoff.fitting.sorted_stream import Picks
from jaxoff.models.names import Leaves
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.walk import unpack_kernels

# For each input channel, the whole layer's tokens count as so many of an expert's own.
_PRIOR_TOKENS = 0.5
# Experts share no inner channels, so the layer's tokens are lent to an expert, and pass it. It gets
# one for every two that it lacks of so many for each inner channel, at half of their gates.
_ENOUGH_TOKENS = 4


class ExpertsSource(ProblemSource):
    """For one expert on each device. `packed` has the stacks that are solved so far."""

    def __init__(
        self, layer: RoutedLayer, experts: np.ndarray, original: Leaves, grids: Mapping[str, Grid]
    ) -> None:
        """`original` has the stacks of the experts with those numbers."""
        self._layer = layer
        self._picks = layer.picks_of(experts)
        self._original = original
        self._grids = grids
        self.packed = Leaves()

    @property
    def dtype(self) -> DTypeLike:
        return self._layer.blueprint.compute.dtype

    def problems(self) -> Iterator[LayerProblem]:
        layer = self._layer
        by_expert = [scarcity_of(len(own.tokens), layer.width) for own in self._picks]
        scarcity = layer.submesh.by_expert(np.array(by_expert, np.float32))
        writer = layer.blueprint.kernels[-1]
        readers = {name: self._original[name] for name in self._grids if name != writer}
        if readers:
            yield LayerProblem(readers, self._measure_readers(), scarcity)
        if writer in self._grids:
            weights = {writer: self._original[writer]}
            yield LayerProblem(weights, self._measure_writer(), scarcity, writes=True)

    def accept(self, name: str, kernel: QArray) -> None:
        self.packed[name] = kernel

    def _measure_readers(self) -> Moments:
        layer = self._layer
        choices = len(layer.leading.typical.tokens) * layer.spec.routing.per_token
        shares = np.full(len(self._picks), _PRIOR_TOKENS * layer.width / choices, np.float32)
        prior = _shares_of(layer.input_sums, layer.submesh.by_expert(shares))
        return layer.fold(ExpertTerms.add_inputs, prior, layer.tiles(self._picks, with_drift=False))

    def _measure_writer(self) -> Moments:
        layer = self._layer
        inner = layer.spec.mlp_width
        original = unpack_kernels(layer.blueprint, self._original)
        versions = Versions(original | unpack_kernels(layer.blueprint, self.packed), original)
        zeros = partial(layer.submesh.zeros_by_expert, len(self._picks), 1, inner)
        start = Moments(zeros(inner), zeros(layer.width))
        picks = [with_lent(own, layer.leading.typical, inner) for own in self._picks]
        return layer.fold(ExpertTerms.add_inner, start, layer.tiles(picks), own=(versions,))


def with_lent(own: Picks, typical: Picks, inner: int) -> Picks:
    """An expert's tokens, and after them those that it is lent of the `typical` ones."""
    count = (_ENOUGH_TOKENS * inner - len(own.tokens)) // 2
    if count <= 0:
        return own
    # The stride is odd, so that the lent tokens come from all positions of the samples.
    stride = len(typical.tokens) // count | 1
    tokens, gates = (column[stride // 2 :: stride] for column in typical)
    return Picks(np.concatenate([own.tokens, tokens]), np.concatenate([own.gates, gates / 2]))


@jax.jit
def _shares_of(sums: Moments, shares: jax.Array) -> Moments:
    """With a leading axis of experts."""
    return jax.tree.map(lambda each: shares[:, None, None, None] * each, sums)
