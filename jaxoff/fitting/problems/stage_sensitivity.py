"""Which directions of the output of each of a user's own stages matter to the model's output.

One walk there and back measures them. Cotangents are flows with zeros in place of what is no float.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.fitting.problems.moments import random_signs
from jaxoff.models.custom.opaque import as_tokens
from jaxoff.models.names import Leaves
from jaxoff.models.params import Params
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint, Stage
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.matmul import exact_matmul
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import Store, fold
from jaxoff.runtime.walk import bind_sharded

STORED_STREAMS = 3  # for which the fitting has room
MOST_CHANNELS = 16384  # of which a square matrix is made


def measure_sensitivities(walk: Walk, params: Params, flows: Store) -> dict[Stage, np.ndarray]:
    """By stage, the Gauss-Newton matrix of the last fitted stage's output.

    Each is [width, width], with a mean diagonal of 1. A stage has none if no gradient reaches it.
    """
    blocks = params.chain.blocks
    stages = params.chain.stages[: params.chain.stages.index(blocks[-1]) + 1]
    chain = walk.chain(params, stages)
    # The inputs to all the stages are kept, so only some of the batches have room.
    batches = max(STORED_STREAMS * len(flows) // (len(stages) + 3), 1)
    inputs = [flows.empty_like().fill(islice(flows, batches))]
    for visit in chain:
        inputs.append(inputs[-1].map(visit))

    def store(cotangents: Iterable[Flow]) -> Store:
        # A cotangent that depends on no input comes out on the default device.
        return flows.empty_like().fill(map(flows.submesh.batch, cotangents))

    cotangents = store(
        _probe_output(flow, flows.submesh.whole(np.uint32(number)))
        for number, flow in enumerate(inputs.pop())
    )
    found = {}
    for visit in (visit for group in chain.groups(backwards=True) for visit in reversed(group)):
        if visit.blueprint.is_block and visit.stage is not stages[-1]:
            gram = fetch_whole(fold(_add_gram, None, cotangents))
            if gram is not None and np.isfinite(gram).all() and gram.any():
                found[visit.stage] = gram / np.diag(gram).mean()
        if visit.stage is blocks[0]:
            break
        if not is_differentiable(visit.blueprint, visit.weights, next(iter(inputs[-1]))):
            break
        pull_back = partial(_pull_back, visit.blueprint, visit.weights)
        cotangents = store(map(pull_back, inputs.pop(), cotangents))
    chain.close()
    return found


def is_differentiable(blueprint: Blueprint, weights: Leaves, flow: Flow) -> bool:
    """A stage is not if it has a `while_loop` or a callback, for instance."""

    def run(weights: Leaves, flow: Flow) -> Flow:
        return blueprint.bind(weights)(flow)

    output = jax.eval_shape(run, weights, flow)
    try:
        _pull_back.trace(blueprint, weights, flow, output)
    except (ValueError, NotImplementedError):
        return False
    return True


def _floats_of(tree: Flow | jax.Array) -> list[jax.Array]:
    leaves = jax.tree.leaves(tree)
    return [leaf for leaf in leaves if jnp.issubdtype(jnp.result_type(leaf), jnp.floating)]


def _vjp_of_floats(
    function: Callable[[Flow], Flow], flow: Flow, cotangent: Flow | jax.Array
) -> Flow:
    def as_cotangent(gradient: jax.Array, value: jax.Array) -> jax.Array:
        return jnp.zeros_like(value) if gradient.dtype == jax.dtypes.float0 else gradient

    _, pull_back = jax.vjp(lambda flow: _floats_of(function(flow)), flow)
    (gradient,) = pull_back(_floats_of(cotangent))
    return jax.tree.map(as_cotangent, gradient, flow)


@jax.jit
def _probe_output(flow: Flow, number: jax.Array) -> Flow:
    hidden = as_tokens(flow)["hidden"]
    signs = random_signs(hidden.shape, number * jnp.uint32(hidden.size))
    return _vjp_of_floats(as_tokens, flow, signs)


@partial(jax.jit, static_argnums=0)
def _pull_back(blueprint: Blueprint, weights: Leaves, flow: Flow, cotangent: Flow) -> Flow:
    return _vjp_of_floats(bind_sharded(blueprint, weights), flow, cotangent)


@jax.jit
def _add_gram(total: jax.Array | None, cotangent: Flow) -> jax.Array | None:
    hidden = as_tokens(cotangent)["hidden"]
    if hidden.shape[-1] > MOST_CHANNELS:
        return None
    rows = hidden.reshape(-1, hidden.shape[-1])
    gram = exact_matmul(rows.T, rows)
    return gram if total is None else gram + total
