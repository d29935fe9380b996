"""The walks that measure what each layer would lose on each of several grids."""

from collections.abc import Mapping
from functools import partial
from itertools import count

import jax
import numpy as np

from jaxoff.algorithms.allocation import estimate_harms
from jaxoff.algorithms.method import Method
from jaxoff.core.events import Progress
from jaxoff.models.params import Params
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.matmul import values_of
from jaxoff.quant.solver import scarcity_of
from jaxoff.runtime.backward import backward
from jaxoff.runtime.fitting.experts import remaining_share_of_experts
from jaxoff.runtime.fitting.solve import remaining_shares, trace_sublayers
from jaxoff.runtime.objectives import Objective
from jaxoff.runtime.run import Run

_TOKENS_AT_ONCE = 2**14


def batches_at_once(rows: int, length: int) -> int:
    """A walk keeps its batches' inputs to every block, so a large calibration set takes several."""
    return max(_TOKENS_AT_ONCE // (rows * length), 1)


def measure_harms(
    run: Run, *, params: Params, options: Mapping[str, tuple[Grid, ...]], method: Method
) -> dict[str, np.ndarray]:
    """By layer, the harm of each of its options, from the training samples."""
    architecture, (train, _) = params.architecture, run.split_samples(method.training.validation)
    batches, size = list(train.batches(method.training.rows)), batches_at_once(method.training.rows, train.length)
    harms = {layer: np.zeros(len(grids)) for layer, grids in options.items()}
    chain, head = run.chain(params), run.head(params)
    starts, done = range(0, len(batches), size), count(1)

    def add(tokens: int, name: str, fisher: jax.Array, weight: jax.Array) -> None:
        layer = name.removesuffix(".kernel")
        # The loss was a mean over these batches' tokens, and its gradients are squared.
        harms[layer] += tokens**2 * fetch_whole(estimate_harms(fisher, values_of(weight), options[layer])).astype(
            np.float64
        )
        run.notify(Progress("Weighing layers", next(done), len(starts) * len(options)))

    run.notify(Progress("Weighing layers", 0, len(starts) * len(options)))
    for part in (batches[start : start + size] for start in starts):
        objective, kernels = Objective(head, part), {f"{layer}.kernel" for layer in options}
        flows = run.first_flows(architecture, part)
        backward(chain, flows, objective, kernels, partial(add, objective.tokens), squared=True)
    if not method.solves:
        return harms

    # The solve helps some layers many times more than others, which changes where bits are best spent.
    assert run.samples is not None
    flows, scarcity = run.first_flows(architecture, batches[:size]), scarcity_of(run.samples.tokens, architecture.width)
    for index, visit in enumerate(chain):
        run.notify(Progress("Weighing the solve", index, len(chain.stages)))
        if visit.blueprint.bank:  # the whole layer's inputs stand for each expert's, at all of its layers
            if not visit.stage.first_expert:
                experts_share = remaining_share_of_experts(visit.blueprint, flows, scarcity)
            harms |= {layer: harms[layer] * experts_share for layer in visit.stage.expert_layers if layer in harms}
        if not visit.blueprint.layers:
            flows = flows.map(visit)
            continue
        trace = trace_sublayers(visit.blueprint, visit.weights, flows)
        for name, share in remaining_shares(visit.blueprint, visit.weights, trace, scarcity):
            if (layer := f"{visit.stage.prefix}.{name}") in harms:
                harms[layer] *= share
        flows = trace.flows[-1]
    return harms
