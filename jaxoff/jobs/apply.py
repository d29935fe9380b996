"""Logits."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.config import Offload
from jaxoff.core.parallel import Parallel
from jaxoff.data.inputs import as_array, check_inputs, is_traced
from jaxoff.jobs.arguments import is_under_transformation
from jaxoff.models.forward import pool, run_model
from jaxoff.models.params import Params, checked_leaves
from jaxoff.parallel import hosts
from jaxoff.parallel.pipeline import micro_batches
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.run import Run


def apply(
    params: Params,
    input_ids: Any,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    *,
    offload: Offload | None = None,
    parallel: Parallel | None = None,
) -> jax.Array:
    """Float32 logits, [batch, length, vocabulary], or [length, vocabulary] for one row of ids.

    A classifier gives its labels' logits, and a model with no head at all its last hidden state.

    Called directly, it brings one block at a time to the device. Under `jit`, `vmap` or `grad` it
    is one ordinary JAX function, and the whole model has to fit.
    """
    leaves = checked_leaves(params)
    architecture = params.architecture
    given = {
        "input_ids": input_ids,
        "attention_mask": attention_mask,
        "decoder_input_ids": decoder_input_ids,
    }
    batch = {
        name: x if is_traced(x) else as_array(x, name) for name, x in given.items() if x is not None
    }
    check_inputs(architecture, batch)
    single = batch["input_ids"].ndim == 1
    batch = {name: value[None] if single else value for name, value in batch.items()}
    flow = architecture.chain.task.first_flow(batch)

    if is_under_transformation((leaves, batch)):
        logits = run_model(architecture, leaves, batch)
    else:
        rows = len(flow["tokens"])
        length = max(value.shape[-1] for value in batch.values())
        machine = Machine.of(params, offload, parallel)
        run = Run.place(machine, Footprint.of(machine, params, rows, length).logits())
        hosts.check_same_arrays(batch, "batch")
        finals = run.chain(params)(*micro_batches(flow, machine.parallel))
        hidden = jnp.concatenate([final["hidden"] for final in finals])
        predicts = architecture.head.predicts_tokens
        logits = (
            run.head(params)(hidden) if predicts else pool(architecture, hidden, batch["input_ids"])
        )
    return logits[0] if single else logits
