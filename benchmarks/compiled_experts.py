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
from jaxoff.fitting.problems import experts
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Versions
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.solve import solve_experts
from jaxoff.models.families import architecture_for
from jaxoff.models.stage import FIRST_EXPERT
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.hessians import Hessian
from jaxoff.quant.qarray import plain_latent, round_to_nearest
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import run_stage

GRID = IntGrid(4, 128, True, "bfloat16")
LENGTH = 2048
TRAINING = BlockTraining(epochs=1, weight_lr=4e-3, quant_lr=2e-3)
floats = partial(Shape, dtype=jnp.float32)


def size_of(tree: Any) -> int:
    return sum(map(bytes_of, jax.tree.leaves(tree)))


def expert_steps(
    card: AbsentCard, config: dict[str, Any], placement: Placement
) -> dict[str, tuple[Any, ...]]:
    """By label: the bytes that the device holds beside the step, the step, and its arguments."""
    count = placement.experts_per_group
    width = config["hidden_size"]
    number = Shape((), jnp.int32)
    pieces = architecture_for(config).chain.blocks[-1].in_banks(count)
    attention, router, bank = (
        replace(piece.blueprint, compute=card.compute) for piece in pieces[:3]
    )
    first, routing, weights = (
        {name: Shape(shape, jnp.bfloat16) for name, shape in each.shapes.items()}
        for each in (attention, router, bank)
    )
    before = {
        "hidden": floats((1, LENGTH, width)),
        "positions": Shape((1, LENGTH), jnp.int32),
        "mask": Shape((1, LENGTH), bool),
    }
    flows = [jax.eval_shape(partial(run_stage, router), routing, before)] * 2

    terms = ExpertTerms(bank.experts, card.compute, "relative")
    inner = bank.experts.mlp_width
    grids = tuple((name, GRID) for name in bank.kernels)
    packed, start = (
        jax.eval_shape(partial(banks.map_kernels, each, grids), weights)
        for each in (round_to_nearest, plain_latent)
    )
    reading = Moments(*[floats((count, 1, width, width))] * 2)
    writing = Moments(floats((count, 1, inner, inner)), floats((count, 1, inner, width)))
    prior = Moments(*[floats((1, width, width))] * 2)
    sensitivity = floats((width, width))
    directions = Hessian(floats((width,)), Shape((width, width), card.compute.dtype))
    recipe = block_ap.Recipe(grids, (), TRAINING, "relative", 100, card.compute)
    anchors = block_ap.anchors_of({}, start)
    state = jax.eval_shape(partial(banks.first_state, recipe), anchors, start)

    # The next bank, the best candidate and plain rounding's, and what all banks share.
    held = size_of((weights,) * placement.prefetch) + size_of((packed, packed, prior, directions))
    solved = size_of([(start[name], packed[name]) for name in bank.kernels[:-1]])
    own = size_of(weights)
    scarcity = floats((count,))

    def solving(grids: Any, sums: Moments, writes: bool) -> tuple[Any, ...]:
        stacks = {name: weights[name] for name, _ in grids}
        return solve_experts, grids, 20, card.compute.dtype, writes, True, (stacks, sums, scarcity)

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
        "a bank, forward": (
            held + own,
            run_stage,
            bank,
            weights | {FIRST_EXPERT: number},
            flows[0],
        ),
        "its inputs' moments": (held + own, experts.add_inputs, terms, number, reading, *flows),
        "solving gate and up": (
            held + own,
            *solving(grids[:-1], reading, writes=False),
            prior,
            {},
        ),
        "its inner moments": (
            held + solved,
            experts.add_outputs,
            terms,
            Versions(weights, weights),
            number,
            writing,
            *flows,
            floats((LENGTH,)),
        ),
        "solving down": (
            held + own + solved,
            *solving(grids[-1:], writing, writes=True),
            None,
            {bank.kernels[-1]: directions},
        ),
        "Block-AP's start": (held + own, banks.first_state, recipe, anchors, start),
        "Block-AP's step": (
            held,
            banks.train_step,
            terms,
            recipe,
            anchors,
            weights,
            number,
            sensitivity,
            state,
            *flows,
        ),
    }
