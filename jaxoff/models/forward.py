"""A whole model as one traceable function."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax

from jaxoff.core.compute import Compute, on_target_platform
from jaxoff.core.model_classes import SEQUENCE_CLASSIFIER
from jaxoff.models.architecture import Architecture
from jaxoff.models.names import Leaves
from jaxoff.models.parts.classifier import at_last_token
from jaxoff.models.parts.layers import Flow, soft_cap
from jaxoff.models.stage import Blueprint
from jaxoff.quant.matmul import matmul


def run_model(architecture: Architecture, leaves: Leaves, batch: Mapping[str, Any]) -> jax.Array:
    """The logits, or the output of a class that predicts no tokens."""
    flow = architecture.chain.task.first_flow(batch)
    for stage in architecture.chain.stages:
        flow = _run_stage(stage.blueprint, stage.weights(leaves), flow)
    head = architecture.head
    if not head.predicts_tokens:
        return pool(architecture, flow["hidden"], batch["input_ids"])
    logits = _run_head(flow["hidden"], head.columns(leaves[head.name]))
    return soft_cap(logits, head.logit_cap)


def pool(architecture: Architecture, per_token: jax.Array, input_ids: Any) -> jax.Array:
    """The output of a class that predicts no tokens, from that of its last stage."""
    if architecture.torch_class.kind is not SEQUENCE_CLASSIFIER:
        return per_token
    return at_last_token(per_token, input_ids, architecture.config.get("pad_token_id"))


@jax.jit(static_argnums=0)
def _run_stage(blueprint: Blueprint, weights: Leaves, flow: Flow) -> Flow:
    """Jitted so that equal blocks are traced once."""

    def run(compute: Compute, weights: Leaves, flow: Flow) -> Flow:
        return replace(blueprint, compute=compute).bind(weights)(flow)

    return on_target_platform(run, weights, flow)


@jax.jit
def _run_head(hidden: jax.Array, columns: Any) -> jax.Array:
    return on_target_platform(
        lambda compute, x, weight: matmul(x, weight, compute), hidden, columns
    )
