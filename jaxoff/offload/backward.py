"""The backward walk: forward keeping only each group's inputs, then back with one VJP a stage."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.names import Leaves
from jaxoff.offload.activations import Store
from jaxoff.offload.walk import Chain, Visit, through_group
from jaxoff.quant.qarray import dense

# Gets a weight's name, its float32 gradient over all batches while that is on the device, and the weight.
# A weight that several stages use comes once from each. A token table's comes as `Rows`.
Sink = Callable[[str, Any, Any], None]
Rows = list[tuple[np.ndarray, np.ndarray]]  # for each batch: token ids, and the gradients of their rows
_DIFFERENTIABLE = ("hidden", "memory")


def backward(
    chain: Chain,
    flows: Store,
    through_head: Callable[[Store], Store],
    wanted: Collection[str],
    sink: Sink,
    squared: bool = False,
) -> None:
    """
    Args:
        through_head: from the final flows to their cotangents.
        wanted: the weights' names. A quantized one gets the gradient of its dense matrix.
        squared: sum each batch's squared gradient instead, which is the diagonal of the Fisher matrix.
    """
    inputs = []
    for group in chain.groups():
        inputs.append(flows)
        flows = flows.map(partial(through_group, group))
    cotangents = through_head(flows)
    del flows

    first = next((stage for stage in chain.stages if not set(stage.sources.values()).isdisjoint(wanted)), None)
    if first is None:
        return
    for group in chain.groups(backwards=True):
        within = [inputs.pop()]
        for visit in group[:-1]:
            within.append(within[-1].map(visit))
        for visit in reversed(group):
            cotangents = _back_through(visit, within.pop(), cotangents, wanted, sink, squared)
            if visit.stage is first:
                return


def _back_through(
    visit: Visit, flows: Store, cotangents: Store, wanted: Collection[str], sink: Sink, squared: bool
) -> Store:
    stage = visit.stage
    names = tuple(name for name, source in stage.sources.items() if source in wanted)
    table = stage.token_table if visit.table is not None and stage.token_table in names else None
    earlier, rows, total = cotangents.empty_like(), Rows(), None
    for flow, cotangent in zip(flows, cotangents, strict=True):
        cotangent, total = _vjp(stage.blueprint, names, squared, *visit.looked_up(flow), cotangent, total)
        earlier.append(cotangent)
        if table is not None:
            rows.append(jax.device_get((flow["tokens"], total.pop(table))))
    earlier.flush()
    for name in names:
        sink(stage.sources[name], rows if name == table else total.pop(name), visit.weights.get(name))  # type: ignore[union-attr]
    return earlier


@partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=6)
def _vjp(
    blueprint: Blueprint,
    names: tuple[str, ...],
    squared: bool,
    weights: Leaves,
    flow: Flow,
    cotangent: Flow,
    total: Leaves | None,
) -> tuple[Flow, Leaves]:
    weights = dense(weights)

    def stage(chosen: Leaves, moving: Flow) -> Flow:
        return _differentiable(blueprint.bind(weights | chosen)(flow | moving))

    chosen = {name: weights[name].astype(jnp.float32) for name in names}
    outputs, pull_back = jax.vjp(stage, chosen, _differentiable(flow))
    gradients, cotangent = pull_back({name: cotangent.get(name, jnp.zeros_like(out)) for name, out in outputs.items()})
    gradients = jax.tree.map(jnp.square, gradients) if squared else gradients
    return cotangent, {name: gradient + (total or {}).get(name, 0) for name, gradient in gradients.items()}


def _differentiable(flow: Flow) -> Flow:
    return {name: flow[name] for name in _DIFFERENTIABLE if name in flow}
