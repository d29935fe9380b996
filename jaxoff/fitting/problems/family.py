"""What the sources of a built-in family's blocks share, and the steps that they compile."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax
from jax.typing import DTypeLike

from jaxoff.core.compute import Compute
from jaxoff.data.samples import Samples
from jaxoff.fitting.problems.base import LayerProblem
from jaxoff.fitting.problems.head_sensitivity import measure_head_sensitivity
from jaxoff.fitting.problems.moments import Sketch, Sums, add_moments, add_to_sketch
from jaxoff.fitting.problems.staged import StageSource, Survey
from jaxoff.models.names import Leaves, kernel_of
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.parts.sublayer import Sublayer, Terms
from jaxoff.models.stage import Blueprint
from jaxoff.parallel.table import constrain_batch, split_tokens
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import bind_sharded
from jaxoff.tracing.taps import as_rows

Inner = jax.Array | tuple[jax.Array, ...] | None  # what a sublayer's last layers read


class FamilySource(StageSource):
    """Its layers are those that the block's sublayers pose."""

    @classmethod
    def survey(
        cls, walk: Walk, params: Params, samples: Samples, flows: Store, solves: bool
    ) -> Survey:
        architecture = params.architecture
        scarcity = scarcity_of(samples.tokens, architecture.width)
        sensitivity = measure_head_sensitivity(params, samples, flows.submesh)
        if sensitivity is None:
            return Survey(scarcity, {})
        # An encoder's residual stream does not reach the head.
        return Survey(scarcity, dict.fromkeys(architecture.chain.token_stages, sensitivity))

    @classmethod
    def layer_inputs(cls, blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
        return _layer_inputs(blueprint, weights, flow)

    @property
    def dtype(self) -> DTypeLike:
        return self.blueprint.compute.dtype

    def quantized_among(self, layers: Iterable[str]) -> list[str]:
        """The names of their kernels, without those that rules skip."""
        return [name for name in map(kernel_of, layers) if name in self.grids]

    def problem(
        self, names: Sequence[str], sums: Sums, writes: bool, directions: Leaves
    ) -> LayerProblem:
        """It takes its own out of `directions`, so that each leaves the device once inverted."""
        weights = {name: to_device(self.weights[name]) for name in names}
        adapted = {}
        if self.blueprint.adapted:
            with_factors = self.weights | weights
            adapted = {name: self.blueprint.adapted_kernel(with_factors, name) for name in names}
        own_directions = {name: directions.pop(name) for name in names if name in directions}
        return LayerProblem(weights, sums, self.scarcity, writes, own_directions, adapted)


def read_inputs(sublayer: Sublayer, flow: Flow, inner: Inner) -> Iterator[tuple[str, Terms]]:
    """Under `jit`: each layer, with terms of which only the inputs and token weights count."""
    for posed in sublayer.problems:
        if posed.writes:
            all_terms = posed.pose(flow, flow, inner, flow["mask"])
        else:
            all_terms = posed.pose(flow, flow)
        for layers, terms in zip(posed.layers, all_terms, strict=True):
            for layer in layers:
                yield layer, terms


@partial(jax.jit, static_argnums=0)
def _layer_inputs(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Leaves:
    found = Leaves()
    for sublayer in bind_sharded(blueprint, weights).sublayers():
        inner = sublayer.inner(flow)
        for layer, terms in read_inputs(sublayer, flow, inner):
            is_real = terms.token_weights != 0
            found[kernel_of(layer)] = as_rows([terms.inputs * is_real[..., None]])
        flow = sublayer.finish(flow, inner)
    return found


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=4)
def add_posed(
    blueprint: Blueprint,
    index: int,
    number: int,
    weights: Leaves,
    all_sums: list[Sums],
    *batch: Flow | Inner,
) -> list[Sums]:
    """Add a batch to the problems of that number in that sublayer. It is what they `pose` from."""
    sublayer = bind_sharded(blueprint, weights).sublayers()[index]
    all_terms = sublayer.problems[number].pose(*batch)
    all_terms = jax.tree.map(partial(split_tokens, parts=len(all_sums[0][0])), all_terms)
    return [_add(*pair, blueprint.compute) for pair in zip(all_sums, all_terms, strict=True)]


def _add(sums: Sums, terms: Terms, compute: Compute) -> Sums:
    if isinstance(sums, Sketch):
        return add_to_sketch(sums, terms, compute)
    return add_moments(sums, terms, compute)


@partial(jax.jit, static_argnums=(0, 1, 2))
def inner_of(
    blueprint: Blueprint, index: int, dtype: DTypeLike, weights: Leaves, flow: Flow
) -> Inner:
    inner = bind_sharded(blueprint, weights).sublayers()[index].inner(flow)
    return jax.tree.map(lambda part: part.astype(dtype), inner)


@partial(jax.jit, static_argnums=(0, 1))
def finish_sublayer(
    blueprint: Blueprint, index: int, weights: Leaves, flow: Flow, inner: Inner
) -> Flow:
    sublayer = bind_sharded(blueprint, weights).sublayers()[index]
    return constrain_batch(sublayer.finish(flow, inner))
