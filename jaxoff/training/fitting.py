"""One block from start to end: the candidates that a method makes, and the held-out choice among them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.config import Training
from jaxoff.models.stage import Blueprint, Stage, schemes_in
from jaxoff.names import Leaves
from jaxoff.offload.activations import Store
from jaxoff.offload.tiers import to_device, to_host
from jaxoff.offload.walk import ready, run_stage
from jaxoff.parallel.moves import fetched
from jaxoff.quant.grid import Scheme, min_max
from jaxoff.quant.qarray import QArray, pack_latent, round_to_nearest
from jaxoff.training.block_ap import Recipe, train_block
from jaxoff.training.loss import mean_loss
from jaxoff.training.smoothing import smoothed
from jaxoff.training.solve import solve_block, trace_sublayers

_min_max = jax.jit(min_max, static_argnames="scheme")


@dataclass
class Streams:
    """The same samples through the full-precision model and through the quantized one, up to one stage."""

    reference: Store
    quantized: Store


@dataclass(frozen=True)
class Fitted:
    weights: Leaves  # on the device
    errors: dict[str, float]  # by kernel: its distance from the one that it stands for, over that one's norm
    loss_before: float | None = None
    loss_after: float | None = None


def fit_block(
    stage: Stage,
    weights: Leaves,
    schemes: Mapping[str, Scheme],
    method: str,
    training: Training,
    train: Streams,
    held_out: Streams,
) -> Fitted:
    """Quantize the kernels that `schemes` names, and advance the full-precision streams past the block."""
    blueprint = stage.blueprint
    if method != "rtn" and any(scheme.activation_bits for scheme in schemes.values()):
        weights = smoothed(blueprint, weights, schemes, train.reference)
    best = weights | {name: round_to_nearest(weights[name], scheme) for name, scheme in schemes.items()}
    if not len(held_out.reference):
        return Fitted(best, _errors(best, weights))

    held_out.reference = advance(blueprint, weights, held_out.reference)

    def held_out_loss(candidate: Leaves) -> float:
        return mean_loss(blueprint, ready(candidate), held_out.quantized, held_out.reference, training.loss)

    before = least = held_out_loss(best)
    best = to_host(best)  # the training needs the room
    stale_epochs = 0
    for trained, candidate in _candidates(stage, weights, schemes, method, training, train):
        loss = held_out_loss(candidate)
        stale_epochs = 0 if loss < least else stale_epochs + trained
        if loss < least:
            best, least = to_host(candidate), loss
        if (not math.isfinite(loss) and trained) or 0 < training.early_stop <= stale_epochs:
            break

    best = to_device(best)
    return Fitted(best, _errors(best, weights), before, least)


def _errors(packed: Leaves, weights: Leaves) -> dict[str, float]:
    return {name: float(fetched(_distance(packed[name], weights[name]))) for name in schemes_in(packed)}


@jax.jit
def _distance(packed: QArray, weight: jax.Array) -> jax.Array:
    weight = weight.astype(jnp.float32)
    return jnp.sqrt(((packed.dequantize() - weight) ** 2).sum() / ((weight**2).sum() + 1e-30))


def _candidates(
    stage: Stage, weights: Leaves, schemes: Mapping[str, Scheme], method: str, training: Training, train: Streams
) -> Iterator[tuple[bool, Leaves]]:
    """Packed blocks, each with whether an epoch made it. Advances the full-precision stream on the way."""
    blueprint = stage.blueprint
    if method == "rtn" or not schemes:
        train.reference = advance(blueprint, weights, train.reference)
        return
    if method == "solve" or training.init == "solve":
        trace = trace_sublayers(blueprint, weights, train.reference)
        train.reference = trace[-1]
        start = solve_block(blueprint, weights, schemes, train.quantized, trace)
        del trace
        yield False, weights | {name: pack_latent(start[name], scheme) for name, scheme in schemes.items()}
    else:
        train.reference = advance(blueprint, weights, train.reference)
        start = {name: _min_max(weights[name], scheme) for name, scheme in schemes.items()}
    if method == "block_ap":
        vectors = tuple(name for name in stage.own if name.endswith((".scale", ".bias")))
        recipe = Recipe(blueprint, tuple(schemes.items()), vectors, training, len(train.quantized))
        for candidate in train_block(recipe, weights, start, train.quantized, train.reference):
            yield True, candidate


def advance(blueprint: Blueprint, weights: Leaves, flows: Store) -> Store:
    return flows.map(partial(run_stage, blueprint, ready(weights))) if len(flows) else flows
