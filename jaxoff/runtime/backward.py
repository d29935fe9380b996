"""The backward walk: forward keeping only each stage's inputs, then back with one VJP a stage."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import accumulate, repeat
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.parallel.moves import fetch_whole
from jaxoff.parallel.pipeline import dispatch_ahead
from jaxoff.parallel.table import constrain_batch
from jaxoff.quant.matmul import values_of, with_values
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Chain, Visit, bind_sharded

# Gets a weight's name, its float32 gradient over all batches while that is on the device, and the
# weight. A weight that several stages use comes once from each. A token table's comes as `Rows`.
Sink = Callable[[str, Any, Any], None]
# For each batch: token ids, and the gradients of their rows.
Rows = list[tuple[np.ndarray, np.ndarray]]
_BACKWARD_COST = 3  # of a stage, in forward passes


def backward(
    chain: Chain,
    flows: Store,
    through_head: Callable[[Store], Store],
    wanted: Collection[str],
    sink: Sink,
    squared: bool = False,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> None:
    """
    Args:
        through_head: from the final flows to their cotangents.
        wanted: the names of weights, or of adapters' factors. A quantized one gets the gradient of
            its dense matrix.
        squared: sum each batch's squared gradient instead, which is the diagonal of the Fisher
            matrix. Not `Rows`.
        on_progress: gets the work that is done and all of it, in forward passes of a stage.
    """
    done = 0
    total = (1 + _BACKWARD_COST) * len(chain.stages)
    inputs: list[tuple[Store, Store | None]] = []
    for group in chain.groups():
        for run in _runs(chain, group):
            within, outputs = _forward(run, flows, chain.overlap)
            inputs.append((flows, within))
            flows = outputs
            done += len(run)
            on_progress(done, total)
    cotangents = through_head(flows)
    del flows, outputs, within

    first = next((stage for stage in chain.stages if _wanted_names(stage, wanted)), None)
    if first is None:
        return
    for group in chain.groups(backwards=True):
        for run in reversed(_runs(chain, group)):
            needed = [
                visit
                for visit in run
                if chain.stages.index(visit.stage) >= chain.stages.index(first)
            ]
            walkers = [_Back(visit, wanted, squared) for visit in needed]
            cotangents = _back_through(walkers, *inputs.pop(), cotangents, chain.overlap)
            for walker in reversed(walkers):
                walker.deliver(sink)
            done += _BACKWARD_COST * len(run)
            on_progress(done, total)
            if needed[0].stage is first:
                return


def _wanted_names(stage: Stage, wanted: Collection[str]) -> tuple[str, ...]:
    """Within the stage's module."""
    leaves = (name for source, name in stage.leaves.items() if source in wanted)
    return (
        *dict.fromkeys(leaves),
        *(name for name, source in stage.factors.items() if source in wanted),
    )


def _runs(chain: Chain, group: list[Visit]) -> list[list[Visit]]:
    """Stages that a batch passes before the next batch starts.

    A run's gradients are on the devices together.
    """
    return [group] if chain.overlap > 1 else [[visit] for visit in group]


def _forward(run: Sequence[Visit], flows: Store, overlap: int) -> tuple[Store | None, Store]:
    """Each batch's inputs to the later stages of the run, if it has any, and the run's outputs."""
    if len(run) == 1:
        return None, flows.map(run[0])
    within = flows.empty_like()
    outputs = flows.empty_like()
    traces = (
        list(accumulate(run, lambda flow, visit: visit(flow), initial=flow)) for flow in flows
    )
    for _, *inner, output in dispatch_ahead(traces, overlap):
        within.append(inner)
        outputs.append(output)
    within.flush()
    outputs.flush()
    return within, outputs


class _Back:
    """One stage's VJP, and the sum of its weights' gradients."""

    def __init__(self, visit: Visit, wanted: Collection[str], squared: bool) -> None:
        self._visit = visit
        stage = visit.stage
        self._names = _wanted_names(stage, wanted)
        self._wanted = wanted
        self._table = (
            stage.token_table
            if visit.table is not None and stage.token_table in self._names
            else None
        )
        self._squared = tuple(name for name in self._names if squared and name != self._table)
        self._rows = Rows()
        self._total = Leaves()

    def __call__(self, flow: Flow, cotangent: Flow) -> Flow:
        visit = self._visit
        inputs = (*visit.prepare_inputs(flow), visit.submesh.batch(cotangent))
        cotangent, self._total = _vjp(
            visit.blueprint, self._names, self._squared, *inputs, self._total
        )
        if self._table is not None:
            self._rows.append(fetch_whole((flow["tokens"], self._total.pop(self._table))))
        return cotangent

    def deliver(self, sink: Sink) -> None:
        stage = self._visit.stage
        weights = self._visit.weights
        sources = stage.sources | stage.factors
        for name in self._names:
            pair = self._rows if name == self._table else self._total.pop(name), weights.get(name)
            if name not in stage.stacks:
                sink(
                    sources[name], *self._visit.submesh.in_model_order(stage.blueprint, name, pair)
                )
            for source, own in stage.unstack(name, pair) if name in stage.stacks else ():
                if source in self._wanted:
                    sink(source, *own)


def _back_through(
    walkers: Sequence[_Back], flows: Store, within: Store | None, cotangents: Store, overlap: int
) -> Store:
    """`walkers` are the last stages of a run, or all of them."""

    def back(flow: Flow, inner: list[Flow], cotangent: Flow) -> Flow:
        for walker, own_input in zip(reversed(walkers), reversed([flow, *inner]), strict=False):
            cotangent = walker(own_input, cotangent)
        return cotangent

    return cotangents.empty_like().fill(
        dispatch_ahead(map(back, flows, within or repeat([]), cotangents), overlap)
    )


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=6)
def _vjp(
    blueprint: Blueprint,
    names: tuple[str, ...],
    squared: tuple[str, ...],
    weights: Leaves,
    flow: Flow,
    cotangent: Flow,
    total: Leaves,
) -> tuple[Flow, Leaves]:
    def stage(chosen: Leaves, moving: Flow) -> Flow:
        chosen = {name: with_values(weights[name], values) for name, values in chosen.items()}
        return _differentiable(bind_sharded(blueprint, weights | chosen)(flow | moving))

    chosen = {name: values_of(weights[name]).astype(jnp.float32) for name in names}
    outputs, pull_back = jax.vjp(stage, chosen, _differentiable(flow))
    gradients, cotangent = pull_back(
        {name: cotangent.get(name, jnp.zeros_like(out)) for name, out in outputs.items()}
    )
    gradients = {name: each**2 if name in squared else each for name, each in gradients.items()}
    return constrain_batch(cotangent), {
        name: gradient + total.get(name, 0) for name, gradient in gradients.items()
    }


def _differentiable(flow: Flow) -> Flow:
    return {
        name: value for name, value in flow.items() if jnp.issubdtype(value.dtype, jnp.floating)
    }
