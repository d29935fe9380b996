"""The layer problems of a built-in family's block, from both streams.

The layers are solved in their order of use, each on inputs that carry the error of all before it.
Each batch of problems that a sublayer poses takes one pass over the stored streams.
"""

from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.fitting.loss import Sensitivity, token_weights
from jaxoff.fitting.problems.base import LayerProblem
from jaxoff.fitting.problems.family import (
    FamilySource,
    add_posed,
    finish_sublayer,
    inner_of,
    is_sketched,
)
from jaxoff.fitting.problems.moments import Sums, zero_moments, zero_sketch
from jaxoff.fitting.problems.probes import probe_directions, probe_heads
from jaxoff.fitting.rescaling import rescale_block
from jaxoff.fitting.streams import Streams
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.store import Store, fold, tokens_in
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import Visit, unpack_kernels


class Trace(NamedTuple):
    """The full-precision stream through one block."""

    flows: list[Store]  # before each sublayer, and after the last
    importance: Store  # of each token's error. It is one number a token, so it never goes to disk.


class SublayerSource(FamilySource):
    is_thin = False  # see `ThinSource`

    def __init__(
        self,
        visit: Visit,
        grids: Mapping[str, Grid],
        streams: Streams,
        scarcity: jax.Array,
        sensitivity: Sensitivity,
    ) -> None:
        self._trace = trace_sublayers(visit.blueprint, visit.weights, streams.reference)
        self._pass: SublayerPass | None = None  # of the quantized stream, at the sublayer in work
        super().__init__(visit, grids, streams, scarcity, sensitivity)

    def run_reference(self, weights: Leaves) -> Store:
        return self._trace.flows[-1]

    def rescaled(self, weights: Leaves) -> Leaves:
        return rescale_block(self.blueprint, weights, self.grids, self.reference)

    def problems(self) -> Iterator[LayerProblem]:
        # A layer would round its inputs to the matmul's dtype anyway, unless it rounds them itself.
        rounds_inputs = any(grid.activation_bits for grid in self.grids.values())
        inner_dtype = jnp.float32 if rounds_inputs else self.dtype
        keeps = keeps_inner(self.blueprint.compute)
        for index in range(len(self.blueprint.sublayers)):
            flows = self.quantized if self._pass is None else self._pass.finish()
            self._pass = SublayerPass(
                self.blueprint, index, self._current, flows, inner_dtype, keeps
            )
            yield from self._problems_of(index, self._pass)

    def accept(self, name: str, kernel: QArray) -> None:
        super().accept(name, kernel)
        self._current.update(unpack_kernels(self.blueprint, {name: kernel}))

    def outputs(self) -> Store | None:
        return None if self._pass is None else self._pass.finish()

    @cached_property
    def _current(self) -> Leaves:
        """The block for the matmuls, with the layers that are solved so far."""
        return unpack_kernels(self.blueprint, to_device(self.weights))

    def _problems_of(self, index: int, passes: "SublayerPass") -> Iterator[LayerProblem]:
        before, after = self._trace.flows[index : index + 2]
        probe = probe_heads if self.is_thin else probe_directions
        directions = probe(self.blueprint, index, self._current, before)
        for number, posed in enumerate(self.blueprint.sublayers[index].problems):
            groups = [self.quantized_among(layers) for layers in posed.layers]
            if not any(groups):
                continue
            if not posed.writes:
                all_sums = passes.measure_readers(number, before)
            else:
                all_sums = passes.measure_writers(
                    number, after, self._trace.importance, self.is_thin
                )
                if self.sensitivity is not None and not self.is_thin:
                    g = _output_directions(self.blueprint, index, self._current, self.sensitivity)
                    directions = dict.fromkeys(chain.from_iterable(groups), g)
                    del g  # the solve lets go of it once it is inverted
            for names in groups:
                if names:
                    yield self.problem(names, all_sums.pop(0), posed.writes, directions)
                else:
                    del all_sums[0]  # rules skip all the layers that read this input


class ThinSource(SublayerSource):
    """For wide blocks: it sketches the widest inputs, and weighs only the outputs of heads."""

    is_thin = True


class SublayerPass:
    """The passes of one stream through one sublayer. `weights` may change between them."""

    def __init__(
        self,
        blueprint: Blueprint,
        index: int,
        weights: Leaves,
        flows: Store,
        inner_dtype: DTypeLike,
        keeps_inner: bool = False,
    ) -> None:
        self._blueprint = blueprint
        self._index = index
        self._weights = weights
        self._flows = flows
        self._make_inner = partial(inner_of, blueprint, index, inner_dtype, weights)
        self._keeps_inner = keeps_inner
        self._kept_inner = flows.empty_like()

    def measure_readers(self, number: int, before: Store) -> list[Sums]:
        """For the sublayer's batch of problems of that number. `before` is at full precision."""
        add = partial(add_posed, self._blueprint, self._index, number, self._weights)
        return fold(add, self._zeros(number), self._flows, before)

    def measure_writers(
        self, number: int, after: Store, importance: Store, may_sketch: bool
    ) -> list[Sums]:
        """For the layers that write the output. They aim at `after`, which is at full precision."""

        def add(sums: list[Sums], flow: Flow, target: Flow, counts: jax.Array) -> list[Sums]:
            inner = self._make_inner(flow)
            if self._keeps_inner:
                self._kept_inner.append(inner)
            batch = flow, target, inner, counts
            return add_posed(self._blueprint, self._index, number, self._weights, sums, *batch)

        sums = fold(add, self._zeros(number, may_sketch), self._flows, after, importance)
        self._kept_inner.flush()
        return sums

    def finish(self) -> Store:
        """The stream after the sublayer."""
        finish = partial(finish_sublayer, self._blueprint, self._index, self._weights)
        if not len(self._kept_inner):
            return self._flows.map(lambda flow: finish(flow, self._make_inner(flow)))
        return self._flows.empty_like().fill(map(finish, self._flows, self._kept_inner))

    def _zeros(self, number: int, may_sketch: bool = False) -> list[Sums]:
        posed = self._blueprint.sublayers[self._index].problems[number]
        submesh = self._flows.submesh
        zeros: list[Sums] = []
        for layers in posed.layers:
            shape = self._blueprint.shapes[kernel_of(layers[0])]
            if may_sketch and is_sketched(self._blueprint, layers, tokens_in(self._flows)):
                zeros.append(zero_sketch(submesh, *shape))
            else:
                zeros.append(zero_moments(submesh, shape, posed.writes))
        return zeros


def keeps_inner(compute: Compute) -> bool:
    """What a sublayer's last layers read is needed twice, and a CPU stores it in between.

    An accelerator is quicker to make it again than to fetch it.
    """
    return compute.on_cpu


def trace_sublayers(blueprint: Blueprint, weights: Leaves, flows: Store) -> Trace:
    weights = unpack_kernels(blueprint, weights)
    outputs = [flows.empty_like() for _ in blueprint.sublayers]
    importance = Store(flows.submesh)
    for flow in flows:
        for index, store in enumerate(outputs):
            # It runs in two steps, which the solve compiles anyway.
            inner = inner_of(blueprint, index, blueprint.compute.dtype, weights, flow)
            flow = finish_sublayer(blueprint, index, weights, flow, inner)
            del inner
            store.append(flow)
        importance.append(token_weights(flow))
    for store in outputs:
        store.flush()
    return Trace([flows, *outputs], importance)


@partial(jax.jit, static_argnums=(0, 1))
def _output_directions(
    blueprint: Blueprint, index: int, weights: Leaves, sensitivity: jax.Array
) -> jax.Array:
    return blueprint.bind(weights).sublayers()[index].output_directions(sensitivity)
