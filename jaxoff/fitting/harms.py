"""The walks that measure what each layer would lose on each of several grids."""

from collections.abc import Collection, Mapping
from functools import partial
from itertools import count, islice
from typing import Any

import jax
import numpy as np

from jaxoff.algorithms.allocation import estimate_harms
from jaxoff.core.events import Progress
from jaxoff.fitting.bank import remaining_share_of_experts
from jaxoff.fitting.method import Method
from jaxoff.fitting.problems.sublayers import remaining_shares, trace_sublayers
from jaxoff.fitting.problems.tables import TableMoments
from jaxoff.models.names import kernel_of, layer_of
from jaxoff.models.params import Params
from jaxoff.models.tasks import IGNORED, next_tokens
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import values_of
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.backward import backward
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import Chain

_TOKENS_AT_ONCE = 2**14


def batches_at_once(rows: int, length: int) -> int:
    """A walk keeps its batches' inputs to every block, so a large calibration set takes several."""
    return max(_TOKENS_AT_ONCE // (rows * length), 1)


def measure_harms(
    run: Run,
    *,
    params: Params,
    options: Mapping[str, tuple[Grid, ...]],
    tables: Collection[str],
    method: Method,
    most_samples: int,
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """By layer or table, the harm of each of its options; and the moments of `tables`.

    From the training samples.
    """
    architecture = params.architecture
    train, _ = run.split_samples(method.training.validation)
    rows = method.training.rows
    moments = TableMoments(architecture, tables)
    batches = list(islice(train.batches(rows), -(-most_samples // rows)))
    size = batches_at_once(rows, train.length)
    harms = {
        layer: np.zeros(len(grids))
        for layer, grids in options.items()
        if layer in architecture.layers
    }
    wanted = {kernel_of(layer) for layer in harms} | ({architecture.embedding} & set(tables))
    chain = run.chain(params, keeps_tables=bool(tables))
    head = run.head(params)
    starts = range(0, len(batches), size)
    done = count(1)

    def add(tokens: int, name: str, fisher: Any, weight: jax.Array) -> None:
        if name == architecture.embedding:
            return moments.add_gradients(name, fisher, tokens)
        layer = layer_of(name)
        own = fetch_whole(
            estimate_harms(fisher, values_of(weight), options[layer], method.solves)
        ).astype(np.float64)
        # The loss was a mean over these batches' tokens, and its gradients are squared.
        harms[layer] += tokens**2 * own
        run.notify(Progress("Weighing layers", next(done), len(starts) * len(harms)))

    def through_head(objective: Objective, finals: Store) -> Store:
        if tables:
            moments.add_final_states(finals)
        return objective(finals)

    run.notify(Progress("Weighing layers", 0, len(starts) * len(harms) or 1))
    for part in (batches[start : start + size] for start in starts):
        objective = Objective(head, part, keeps_logits=bool(harms))
        flows = run.first_flows(architecture, part)
        backward(
            chain,
            flows,
            partial(through_head, objective),
            wanted,
            partial(add, objective.tokens),
            squared=True,
        )
    if not harms:
        run.notify(Progress("Weighing layers", 1, 1))
    elif method.solves:
        _discount_by_solve(
            run, chain, run.first_flows(architecture, batches[:size]), harms, architecture.width
        )
    means = moments.means()
    labels = np.concatenate([next_tokens(batch).ravel() for batch in batches])
    for name, layer in ((name, layer_of(name)) for name in means):
        if layer in options:
            harms[layer] = moments.harms(
                params, name, options[layer], labels[labels != IGNORED], method.solves
            )
    return harms, means


def _discount_by_solve(
    run: Run, chain: Chain, flows: Store, harms: dict[str, np.ndarray], width: int
) -> None:
    """The solve helps some layers many times more than others, which changes where bits are best
    spent.
    """
    assert run.samples is not None
    scarcity = scarcity_of(run.samples.tokens, width)
    for index, visit in enumerate(chain):
        run.notify(Progress("Weighing the solve", index, len(chain.stages)))
        # The whole layer's inputs stand for each expert's, at all of its layers.
        if visit.blueprint.bank:
            if not visit.stage.first_expert:
                experts_share = remaining_share_of_experts(visit.blueprint, flows, scarcity)
            harms |= {
                layer: harms[layer] * experts_share
                for layer in visit.stage.expert_layers
                if layer in harms
            }
        if not visit.blueprint.layers:
            flows = flows.map(visit)
            continue
        trace = trace_sublayers(visit.blueprint, visit.weights, flows)
        for name, share in remaining_shares(visit.blueprint, visit.weights, trace, scarcity):
            if (layer := f"{visit.stage.prefix}.{name}") in harms:
                harms[layer] *= share
        flows = trace.flows[-1]
