"""What the sources of a built-in family's blocks share, and the steps that they compile."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import jax
from jax.typing import DTypeLike

from jaxoff.data.samples import Samples
from jaxoff.fitting.loss import without_outliers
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
from jaxoff.quant.matmul import matmul
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device
from jaxoff.runtime.walk import bind_sharded
from jaxoff.tracing.taps import as_rows

_LEAST_WIDENING = 2  # over the residual stream, of inputs that may be sketched
_LEAST_TOKENS_FOR_WHOLE = 6  # for each input of a wide layer. With fewer, a sketch does as well.

Layers = tuple[str, ...]  # those that read one input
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


def is_sketched(blueprint: Blueprint, layers: Layers, tokens: int) -> bool:
    """Only inputs that are much wider than the residual stream are, as an MLP's inner ones."""
    rows = blueprint.shapes[kernel_of(layers[0])][0]
    width = blueprint.shapes[kernel_of(blueprint.layers[0])][0]
    return is_worth_sketching(rows, width, tokens)


def is_worth_sketching(rows: int, width: int, tokens: int) -> bool:
    """For a layer with so many `rows`, in a stream of that `width`."""
    return rows >= _LEAST_WIDENING * width and tokens < _LEAST_TOKENS_FOR_WHOLE * rows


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
    posed = sublayer.problems[number]
    added: list[Sums] = []
    for layers, sums, terms in zip(posed.layers, all_sums, posed.pose(*batch), strict=True):
        if posed.writes:
            kernel = blueprint.adapted_kernel(weights, kernel_of(layers[0]))
            misses = terms.target - matmul(terms.inputs, kernel, blueprint.compute)
            terms = terms._replace(target=without_outliers(misses, terms.token_weights))
        terms = jax.tree.map(partial(split_tokens, parts=len(sums[0])), terms)
        if isinstance(sums, Sketch):
            added.append(add_to_sketch(sums, terms, blueprint.compute))
        else:
            added.append(add_moments(sums, terms, blueprint.compute))
    return added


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
