"""For a user's own stages: which directions of each one's output matter to the model's, by one walk
there and back.
"""

from collections.abc import Iterable
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.problems.moments import random_signs
from jaxoff.fitting.problems.traced import MOST_CHANNELS
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.solver import exact_matmul
from jaxoff.runtime.run import Run
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.walk import bind_sharded

STORED_STREAMS = 3  # for which the fitting has room


def measure_sensitivities(run: Run, source: Params, flows: Store) -> dict[Stage, np.ndarray]:
    """By stage, [width, width]: the Gauss-Newton matrix of the last fitted stage's output, with a
    mean diagonal of 1.

    A stage has none if no gradient reaches it. Cotangents are flows that hold zeros in place of
    what is no float.
    """
    architecture = source.architecture
    found = {}
    stages = architecture.stages[: architecture.stages.index(architecture.blocks[-1]) + 1]
    chain = run.chain(source, stages)
    batches = max(STORED_STREAMS * len(flows) // (len(stages) + 3), 1)
    inputs = [flows.empty_like().fill(islice(flows, batches))]
    for visit in chain:
        inputs.append(inputs[-1].map(visit))

    def store(cotangents: Iterable[Flow]) -> Store:
        """One that depends on no input comes out on the default device."""
        return flows.empty_like().fill(map(flows.submesh.batch, cotangents))

    cotangents = store(
        _probe_output(flow, flows.submesh.whole(np.uint32(at)))
        for at, flow in enumerate(inputs.pop())
    )
    for visit in (visit for group in chain.groups(backwards=True) for visit in reversed(group)):
        if visit.blueprint.is_block and visit.stage is not stages[-1]:
            gram = fetch_whole(fold(_add_gram, None, cotangents))
            if gram is not None and np.isfinite(gram).all() and gram.any():
                found[visit.stage] = gram / np.diag(gram).mean()
        if visit.stage is architecture.blocks[0] or not is_differentiable(
            visit.blueprint, visit.weights, next(iter(inputs[-1]))
        ):
            break
        cotangents = store(
            map(partial(_pull_back, visit.blueprint, visit.weights), inputs.pop(), cotangents)
        )
    chain.close()
    return found


def is_differentiable(blueprint: Blueprint, weights: Leaves, flow: Flow) -> bool:
    """Not with a `while_loop` or a callback, for instance."""
    output = jax.eval_shape(
        lambda *operands: blueprint.bind(operands[0])(operands[1]), weights, flow
    )
    try:
        _pull_back.trace(blueprint, weights, flow, output)
    except (ValueError, NotImplementedError):
        return False
    return True


def _vjp_of_floats(function: Any, flow: Flow, cotangent: Any) -> Flow:
    def floats_of(tree: Any) -> list[jax.Array]:
        return [
            leaf
            for leaf in jax.tree.leaves(tree)
            if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        ]

    (gradient,) = jax.vjp(lambda flow: floats_of(function(flow)), flow)[1](floats_of(cotangent))
    return jax.tree.map(
        lambda own, x: jnp.zeros_like(x) if own.dtype == jax.dtypes.float0 else own, gradient, flow
    )


@jax.jit
def _probe_output(flow: Flow, number: jax.Array) -> Flow:
    hidden = as_tokens(flow)["hidden"]
    return _vjp_of_floats(
        as_tokens, flow, random_signs(hidden.shape, number * jnp.uint32(hidden.size))
    )


@partial(jax.jit, static_argnums=0)
def _pull_back(blueprint: Blueprint, weights: Leaves, flow: Flow, cotangent: Flow) -> Flow:
    return _vjp_of_floats(bind_sharded(blueprint, weights), flow, cotangent)


@jax.jit
def _add_gram(total: jax.Array | None, cotangent: Flow) -> jax.Array | None:
    rows = (hidden := as_tokens(cotangent)["hidden"]).reshape(-1, hidden.shape[-1])
    return (
        None
        if rows.shape[1] > MOST_CHANNELS
        else exact_matmul(rows.T, rows) + (0 if total is None else total)
    )
