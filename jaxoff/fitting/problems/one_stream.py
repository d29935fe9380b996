"""The layer problems of a built-in family's block, from one pass of the full-precision stream.

No layer makes up for the error of those before it. That gives up some quality, and in return a
block costs only one forward pass, and the moments of its layers' inputs.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.fitting.loss import Sensitivity, token_weights
from jaxoff.fitting.problems.base import LayerProblem
from jaxoff.fitting.problems.family import (
    FamilySource,
    Layers,
    add_posed,
    finish_sublayer,
    inner_of,
    is_sketched,
)
from jaxoff.fitting.problems.moments import Moments, Sketch, Sums, sketch_rank, zero_sketch
from jaxoff.fitting.problems.probes import HEAD_PROBING_TOKENS, probe_heads
from jaxoff.fitting.rescaling import rescale_sharded
from jaxoff.fitting.streams import Streams
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.quant.grids.base import Grid
from jaxoff.runtime.store import Store, first_tokens, tokens_in
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import Visit, unpack_kernels


class OneStreamSource(FamilySource):
    """It never reads the quantized stream, which may be empty."""

    def __init__(
        self,
        visit: Visit,
        grids: Mapping[str, Grid],
        streams: Streams,
        scarcity: jax.Array,
        sensitivity: Sensitivity,
    ) -> None:
        self.sums: dict[Layers, Sums] = {}
        # Before each sublayer, the first batches, if it is probed on them.
        self._probed = [streams.reference.empty_like() for _ in visit.blueprint.sublayers]
        super().__init__(visit, grids, streams, scarcity, sensitivity)

    def zero_sums(self, tokens: int) -> dict[Layers, Sums]:
        sums: dict[Layers, Sums] = {}
        for sublayer in self.blueprint.sublayers:
            for layers in sublayer.layers_by_input:
                rows = self.blueprint.shapes[kernel_of(layers[0])][0]
                if is_sketched(self.blueprint, layers, tokens):
                    sums[layers] = zero_sketch(self.submesh, rows)
                else:
                    sums[layers] = Moments(self.submesh.partial_sums((rows, rows)))
        return sums

    def run_reference(self, weights: Leaves) -> Store:
        self.sums = self.zero_sums(tokens_in(self.reference))
        weights = unpack_kernels(self.blueprint, weights)
        probed = sum(1 for _ in first_tokens(self.reference, HEAD_PROBING_TOKENS))
        outputs = self.reference.empty_like()
        for number, flow in enumerate(self.reference):
            outputs.append(self._measure(weights, flow, is_probed=number < probed))
        for store in (outputs, *self._probed):
            store.flush()
        return outputs

    def rescaled(self, weights: Leaves) -> Leaves:
        """The sums have the energy of each channel, and are then rescaled with it."""
        if self.blueprint.adapted:
            return weights  # an adapter is made for the channels as they are
        by_kernel = {kernel_of(layer): layers for layers in self.sums for layer in layers}
        foldings = (each for sublayer in self.blueprint.sublayers for each in sublayer.foldings())
        sizes = [_energies(self.sums[by_kernel[each.readers[0]]]) for each in foldings]
        grids = tuple(self.grids.items())
        weights, factors = rescale_sharded(self.blueprint, False, grids, weights, sizes)
        for layers, sums in self.sums.items():
            if (name := kernel_of(layers[0])) in factors:
                self.sums[layers] = _of_divided_inputs(sums, factors[name])
        return weights

    def problems(self) -> Iterator[LayerProblem]:
        for index, sublayer in enumerate(self.blueprint.sublayers):
            directions = self.directions(index)
            for layers in sublayer.layers_by_input:
                if names := self.unsolved_among(layers):
                    yield self.problem(names, self.sums.pop(layers), False, directions)

    def directions(self, index: int) -> Leaves:
        """By kernel, G, for the layers that the sublayer of that index wants probed."""
        if not self.blueprint.sublayers[index].probed:
            return {}
        weights = unpack_kernels(self.blueprint, to_device(self.weights))
        return probe_heads(self.blueprint, index, weights, self._probed[index])

    def unsolved_among(self, layers: Iterable[str]) -> list[str]:
        """The kernels for which a problem is posed."""
        return self.quantized_among(layers)

    def _measure(self, weights: Leaves, flow: Flow, is_probed: bool) -> Flow:
        """Add a batch to all the sums. Returns it as it leaves the block."""
        blueprint = self.blueprint
        passed = []
        for index, sublayer in enumerate(blueprint.sublayers):
            if is_probed and sublayer.probed:
                self._probed[index].append(flow)
            inner = inner_of(blueprint, index, self.dtype, weights, flow)
            passed.append((flow, inner))
            flow = finish_sublayer(blueprint, index, weights, flow, inner)
        importance = token_weights(flow)
        for index, (before, inner) in enumerate(passed):
            for number, posed in enumerate(blueprint.sublayers[index].problems):
                # The sums have no targets, so any flow can stand for those.
                batch = (before, before, inner, importance) if posed.writes else (before, before)
                all_sums = [self.sums[layers] for layers in posed.layers]
                all_sums = add_posed(blueprint, index, number, weights, all_sums, *batch)
                self.sums.update(zip(posed.layers, all_sums, strict=True))
        # Otherwise the batches' inner values would queue up on the device.
        jax.block_until_ready(self.sums)
        return flow


def sums_sizes(blueprint: Blueprint, tokens: int) -> list[int]:
    """How many numbers the sums of each input have."""
    sizes = []
    for sublayer in blueprint.sublayers:
        for layers in sublayer.layers_by_input:
            rows = blueprint.shapes[kernel_of(layers[0])][0]
            rank = sketch_rank(rows)
            sizes.append(
                (rows + rank) * rank if is_sketched(blueprint, layers, tokens) else rows**2
            )
    return sizes


@jax.jit
def _energies(sums: Sums) -> jax.Array:
    if isinstance(sums, Sketch):
        return sums.energies.sum(axis=(0, 1))
    return jnp.diagonal(sums.gram, axis1=1, axis2=2).sum(axis=0)


@partial(jax.jit, donate_argnums=0)
def _of_divided_inputs(sums: Sums, factors: jax.Array) -> Sums:
    if isinstance(sums, Sketch):
        return Sketch(sums.energies / factors**2, sums.products / factors, sums.core)
    return Moments(sums.gram / factors / factors[:, None])
