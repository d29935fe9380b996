"""The largest steps of fitting a block with routed experts, on shapes alone, for `compiled.py`."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from absent_cards import AbsentCard
from jax import ShapeDtypeStruct as Shape

from jaxoff.core.sizes import bytes_of
from jaxoff.fitting import bank as banks, block_ap, stage
from jaxoff.fitting.method import BlockTraining
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Tile, Versions
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.problems.routed_layer import add_tile
from jaxoff.fitting.solve import solve_experts
from jaxoff.fitting.sorted_stream import gated_outputs, tile_size
from jaxoff.models.families import architecture_for
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import plain_latent, round_to_nearest
from jaxoff.runtime.tiers import Placement

GRID = IntGrid(4, 128, True, "bfloat16")
SAMPLES = 128
LENGTH = 2048
TRAINING = BlockTraining(epochs=1, weight_lr=4e-3, quant_lr=2e-3)
floats = partial(Shape, dtype=jnp.float32)


def size_of(tree: Any) -> int:
    return sum(map(bytes_of, jax.tree.leaves(tree)))


def expert_steps(
    card: AbsentCard, config: dict[str, Any], placement: Placement
) -> dict[str, tuple[Any, ...]]:
    """By label: the bytes that the device holds beside the step, the step, and its arguments."""
    width = config["hidden_size"]
    pieces = architecture_for(config).chain.blocks[-1].in_banks(placement.experts_per_group)
    attention, _, bank = (replace(piece.blueprint, compute=card.compute) for piece in pieces[:3])
    first, stacks, weights = (
        {name: Shape(shape, jnp.bfloat16) for name, shape in each.shapes.items()}
        for each in (attention, bank, replace(bank, bank=1))
    )
    before = {
        "hidden": floats((1, LENGTH, width)),
        "positions": Shape((1, LENGTH), jnp.int32),
        "mask": Shape((1, LENGTH), bool),
    }
    size = tile_size(SAMPLES * LENGTH * bank.experts.active_share)
    rows = Shape((1, size, width), card.compute.dtype)
    tile = Tile(rows, floats((1, size)), floats((1, size)), rows, rows)

    terms = ExpertTerms(bank.experts, card.compute, "relative")
    inner = bank.experts.mlp_width
    grids = tuple((name, GRID) for name in bank.kernels)
    packed, start = (
        jax.eval_shape(partial(banks.map_kernels, each, grids), weights)
        for each in (round_to_nearest, plain_latent)
    )
    reading = Moments(*[floats((1, 1, width, width))] * 2)
    writing = Moments(floats((1, 1, inner, inner)), floats((1, 1, inner, width)))
    sensitivity = floats((width, width))
    recipe = block_ap.Recipe(grids, (), TRAINING, "relative", 100, card.compute)
    anchors = block_ap.anchors_of({}, start)
    state = jax.eval_shape(partial(banks.first_state, recipe), anchors, start)

    # The bank and the next, the expert with its candidates, the layer's sums, and the next tile.
    held = size_of((stacks,) * (1 + placement.prefetch))
    held += size_of((weights, packed, packed, start, reading, sensitivity, tile))

    def summing(add: Any, sums: Moments, *own: Any) -> tuple[Any, ...]:
        return held, add_tile, add, terms, (), own, sums, tile

    def solving(grids: Any, sums: Moments, writes: bool) -> tuple[Any, ...]:
        expert = {name: weights[name] for name, _ in grids}, sums, floats((1,))
        return held, solve_experts, grids, 20, card.compute.dtype, writes, True, expert

    latents = {
        name: jax.eval_shape(partial(plain_latent, grid=GRID), first[name])
        for name in attention.kernels
    }
    trunk = block_ap.Recipe(
        tuple((name, GRID) for name in latents), (), TRAINING, "relative", 100, card.compute
    )
    trunk_anchors = block_ap.anchors_of(first, latents)
    trunk_state = jax.eval_shape(partial(block_ap.first_state, trunk), trunk_anchors, latents)
    return {
        "attention's Block-AP": (
            0,
            stage.train_step,
            attention,
            trunk,
            trunk_anchors,
            sensitivity,
            trunk_state,
            before,
            before,
        ),
        "an expert, forward": (held, gated_outputs, bank, weights, rows, tile.gates),
        "its inputs' moments": summing(ExpertTerms.add_inputs, reading),
        "solving gate and up": solving(grids[:-1], reading, writes=False),
        "its inner moments": summing(ExpertTerms.add_inner, writing, Versions(weights, weights)),
        "solving down": solving(grids[-1:], writing, writes=True),
        "Block-AP's step": (
            held,
            banks.train_step,
            terms,
            recipe,
            anchors,
            weights,
            sensitivity,
            state,
            tile,
        ),
    }
