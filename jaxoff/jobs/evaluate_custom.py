"""`evaluate` for a model that is none of our families: how far its outputs are from another's."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.core.config import Config
from jaxoff.core.errors import JaxoffError
from jaxoff.data.arrays import ArraySamples
from jaxoff.models.assets import Assets
from jaxoff.models.custom.nnx_layers import state_of
from jaxoff.models.custom.opaque import own_model
from jaxoff.models.custom.sequential import stages_of
from jaxoff.models.names import nest
from jaxoff.models.params import Params, assemble, check_not_torch
from jaxoff.models.parts.layers import Flow
from jaxoff.parallel import hosts
from jaxoff.parallel.moves import fetch_whole
from jaxoff.planning.own_models import place_own_forward
from jaxoff.planning.stage_tracing import trace_stages
from jaxoff.runtime.distance import Distance, check_same_shape, distance_of
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Walk
from jaxoff.runtime.store import Store


def evaluate_custom(tree: Any, reference: Any, cfg: Config, logits: bool) -> Distance:
    if given := cfg.first_given("column", "seq_len"):
        raise JaxoffError(f"{given} is given, and applies only to the built-in model families.")
    if reference is None:
        raise JaxoffError(
            "A model of your own is measured by its distance from another. Give the one that it "
            "was made from as reference=."
        )
    chosen = ArraySamples.from_data(cfg.data, cfg.samples, cfg.seed)
    # Sharded models are built within the caller's mesh, but the work chooses its own devices.
    with jax.set_mesh(None):
        ours = _as_chain(tree, cfg.model)
        theirs = _as_chain(reference, cfg.model)
        parallel = cfg.parallel and cfg.parallel.without_pipeline()
        machine = Machine.of(ours, cfg.offload, parallel, cfg.on_event)
        hosts.check_same(chosen.fingerprint, "data")
        run, rows = place_own_forward(machine.reserving(chosen.nbytes), [ours, theirs], chosen)
        first = next(chosen.batches(rows))
        check_same_shape(*(_output_shape(each, first, logits) for each in (ours, theirs)))

        def finish(walk: Walk, task: str, params: Params) -> Store:
            flows = walk.first_flows(params.chain, chosen.batches(rows))
            return walk.chain(params).forward(flows, task, walk.notify)

        def work(walk: Walk) -> Distance:
            targets = finish(walk, "Evaluating the reference", theirs)
            finals = finish(walk, "Evaluating", ours)
            return distance_of(zip(_outputs(finals), _outputs(targets), strict=True), logits)

        return run.walk(work)


def _as_chain(tree: Any, model: Any) -> Params:
    """No leaf is to be fitted, so each reaches the user's code as it is, also a `QArray`."""
    check_not_torch(tree)
    chain, leaves, _ = own_model(stages_of(model, tree), state_of(tree), input_axes={})
    return assemble(nest(leaves), chain, Assets())


def _measured(value: Any) -> list[Any]:
    """The float arrays of a model's output. As between stages, a tuple's first entry counts."""
    if type(value) is tuple:
        value = value[:1]
    return [leaf for leaf in jax.tree.leaves(value) if jnp.issubdtype(leaf.dtype, jnp.floating)]


def _output_shape(params: Params, batch: Flow, logits: bool) -> tuple[int, ...]:
    """That of one sample's. It raises unless the output can be measured."""
    *_, last = trace_stages(params, batch)
    value = last.traced.out_info["value"]
    arrays = _measured(value)
    described = jax.tree.map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", value)
    rows = len(batch["mask"])
    if not arrays or any(each.shape[:1] != (rows,) for each in arrays):
        raise JaxoffError(
            f"For {rows} samples the model returns {described}; expected floats with a leading "
            "axis of samples. Give as model= a function (params, x) that returns those."
        )
    shape = arrays[0].shape[1:]
    if logits and (len(arrays) > 1 or not shape or shape[-1] < 2):
        raise JaxoffError(
            f"logits is True, and the model returns {described}; expected one array with the "
            "classes on its last axis. Give as model= a function (params, x) that returns that."
        )
    if len(arrays) == 1:
        return shape
    return (sum(math.prod(each.shape[1:]) for each in arrays),)


def _outputs(finals: Store) -> Iterator[np.ndarray]:
    """A batch at a time, without the rows that fill up the last."""
    for flow in finals:
        is_real, arrays = fetch_whole((flow["mask"], _measured(flow["value"])))
        if len(arrays) == 1:
            yield arrays[0][is_real]
        else:
            yield np.hstack([each.reshape(len(each), -1) for each in arrays])[is_real]
