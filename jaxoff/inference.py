"""Logits."""

from typing import Any

import jax
import numpy as np

from jaxoff.config import Offload
from jaxoff.data.samples import check_token_ids
from jaxoff.errors import JaxoffError
from jaxoff.events import ignore
from jaxoff.models.architecture import Architecture
from jaxoff.models.layers import matmul, matmul_dtype
from jaxoff.offload.footprint import Footprint
from jaxoff.offload.tiers import to_device
from jaxoff.offload.walk import Chain, Head, run_stage
from jaxoff.offload.workspace import Workspace
from jaxoff.params import Params, checked_leaves


def apply(
    params: Params,
    input_ids: Any,
    attention_mask: Any = None,
    decoder_input_ids: Any = None,
    *,
    offload: Offload | None = None,
) -> jax.Array:
    """Float32 logits, [batch, length, vocabulary], or [length, vocabulary] for one row of ids.

    Called directly, it brings one block at a time to the device. Under `jit`, `vmap` or `grad` it is one
    ordinary JAX function, and the whole model has to fit.
    """
    leaves, architecture = checked_leaves(params), params.architecture
    if decoder_input_ids is not None and not architecture.encoder:
        raise JaxoffError(f"A {architecture.model_type} model has no encoder, so it takes no decoder_input_ids.")
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "decoder_input_ids": decoder_input_ids}
    batch = {
        name: value if _is_traced(value) else np.asarray(value) for name, value in given.items() if value is not None
    }
    _check_batch(architecture, batch)
    single = batch["input_ids"].ndim == 1
    flow = architecture.first_flow({name: value[None] if single else value for name, value in batch.items()})

    # Inside `jit`, even a move of constants is traced.
    if any(map(_is_traced, jax.tree.leaves((leaves, batch, to_device(0))))):
        for stage in architecture.stages:
            flow = run_stage(stage.blueprint, stage.weights(leaves), flow)
        logits = matmul(flow["hidden"], architecture.head_columns(leaves[architecture.head]))
    else:
        rows, length = len(flow["tokens"]), max(value.shape[-1] for value in batch.values())
        needs = Footprint(architecture, leaves, rows, length, matmul_dtype()).logits()
        placement = Workspace(needs, offload, ignore).placement
        hidden = Chain(architecture.stages, leaves, placement)(to_device(flow))["hidden"]
        logits = Head(architecture, leaves, placement)(hidden)
    return logits[0] if single else logits


def _is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def _check_batch(architecture: Architecture, batch: dict[str, Any]) -> None:
    shape = batch["input_ids"].shape
    for name, value in batch.items():
        if name == "attention_mask":
            if value.shape != shape:
                raise JaxoffError(f"attention_mask has shape {value.shape}; expected that of input_ids, {shape}.")
            continue
        if value.ndim not in (1, 2) or not value.size or value.dtype.kind not in "iu" or value.shape[:-1] != shape[:-1]:
            raise JaxoffError(f"{name} is {value.dtype}{list(value.shape)}; expected integers, [batch, length].")
        check_fits(architecture, value.shape[-1], name)
        if not _is_traced(value):
            check_token_ids(value, architecture, name)


def check_fits(architecture: Architecture, length: int, name: str) -> None:
    if architecture.position_limit and length > architecture.position_limit:
        raise JaxoffError(f"{name} has {length} tokens, but the model has {architecture.position_limit} positions.")
