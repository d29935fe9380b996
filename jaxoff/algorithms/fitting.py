"""One block from start to end: the candidates that a method makes, and the held-out choice among them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxoff.algorithms.block_ap import Recipe, train_block
from jaxoff.algorithms.loss import mean_loss
from jaxoff.algorithms.rescaling import rescaled
from jaxoff.algorithms.solve import ANNEALING_STEPS, Surroundings, solve_block, trace_sublayers
from jaxoff.core.config import Config
from jaxoff.models.names import Leaves
from jaxoff.models.stage import Blueprint, Stage, grids_in
from jaxoff.parallel.moves import fetch_whole
from jaxoff.quant.grids.base import Grid
from jaxoff.quant.qarray import QArray, plain_latent, round_to_nearest
from jaxoff.runtime.store import Store
from jaxoff.runtime.tiers import to_device, to_host
from jaxoff.runtime.walk import run_stage, unpack_kernels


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


class _Candidate(NamedTuple):
    weights: Leaves  # packed
    errors: dict[str, float]
    trained: bool = False
    outputs: Store | None = None  # for the training samples, where they came by the way


def fit_block(
    stage: Stage,
    weights: Leaves,
    grids: Mapping[str, Grid],
    cfg: Config,
    around: Surroundings,
    train: Streams,
    held_out: Streams,
) -> Fitted:
    """Quantize the kernels that `grids` names, and advance all the streams past the block."""
    blueprint, training = stage.blueprint, cfg.training
    rounded = weights | {name: round_to_nearest(weights[name], grid) for name, grid in grids.items()}
    if not len(held_out.reference):
        return Fitted(rounded, _errors(rounded, weights))
    held_out.reference = advance(blueprint, weights, held_out.reference)

    def tried(candidate: _Candidate) -> tuple[float, _Candidate, Store]:
        outputs = advance(blueprint, candidate.weights, held_out.quantized)
        loss = mean_loss(outputs, held_out.reference, training.loss, around.sensitivity)
        return loss, candidate._replace(weights=to_host(candidate.weights)), outputs  # the training needs the room

    before, best, held_outputs = tried(_Candidate(rounded, _errors(rounded, weights)))
    least, stale_epochs = before, 0
    del rounded
    for loss, candidate, outputs in map(tried, _candidates(stage, weights, grids, cfg, around, train)):
        stale_epochs = 0 if loss < least else stale_epochs + candidate.trained
        if loss < least:
            least, best, held_outputs = loss, candidate, outputs
        if (not math.isfinite(loss) and candidate.trained) or 0 < training.early_stop <= stale_epochs:
            break

    chosen = to_device(best.weights)
    train.quantized, held_out.quantized = best.outputs or advance(blueprint, chosen, train.quantized), held_outputs
    return Fitted(chosen, best.errors, before, least)


def _errors(packed: Leaves, weights: Leaves) -> dict[str, float]:
    return {name: float(fetch_whole(_distance(packed[name], to_device(weights[name])))) for name in grids_in(packed)}


@jax.jit
def _distance(packed: QArray, weight: jax.Array) -> jax.Array:
    weight = weight.astype(jnp.float32)
    return jnp.sqrt(((packed.dequantize() - weight) ** 2).sum() / ((weight**2).sum() + 1e-30))


def _candidates(
    stage: Stage, weights: Leaves, grids: Mapping[str, Grid], cfg: Config, around: Surroundings, train: Streams
) -> Iterator[_Candidate]:
    """Advances the full-precision stream on the way."""
    blueprint, inputs, solves = stage.blueprint, train.reference, cfg.solves and grids
    trace = trace_sublayers(blueprint, weights, inputs) if solves else [advance(blueprint, weights, inputs)]
    train.reference = trace[-1]
    if cfg.method == "rtn" or not grids:
        return
    if solves or cfg.activation_bits:
        weights = rescaled(blueprint, weights, grids, inputs)
    weights = weights | to_host({name: weights[name] for name in grids})  # each is needed only for a moment
    if solves:
        start, packed, outputs = solve_block(
            blueprint,
            weights,
            grids,
            train.quantized,
            trace,
            around,
            ANNEALING_STEPS[cfg.method],
            cfg.method == "solve",
        )
        yield _Candidate(packed, _errors(packed, weights), outputs=outputs)
        del packed
    else:
        start = {name: plain_latent(to_device(weights[name]), grid) for name, grid in grids.items()}
    del trace, inputs
    if cfg.method == "block_ap":
        vectors = tuple(name for name in stage.own if name.endswith((".scale", ".bias")))
        recipe = Recipe(blueprint, tuple(grids.items()), vectors, cfg.training, len(train.quantized))
        others = {name: leaf for name, leaf in weights.items() if name not in grids}
        for packed in train_block(recipe, others, start, train.quantized, train.reference, around.sensitivity):
            yield _Candidate(packed, _errors(packed, weights), trained=True)


def advance(blueprint: Blueprint, weights: Leaves, flows: Store) -> Store:
    return flows.map(partial(run_stage, blueprint, unpack_kernels(weights))) if len(flows) else flows
