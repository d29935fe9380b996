"""jaxoff's real steps, compiled for GPUs that are not here: their memory and their dtypes. These
are not timings.

It fails if a step does not compile, or passes its bound.
"""

import argparse
import math
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import jax.numpy as jnp
import numpy as np
from absent_cards import CARDS, AbsentCard
from compiled_experts import TRAINING, expert_steps
from flax import nnx
from jax import ShapeDtypeStruct as Shape
from own_models import LinenModel, NNXModel
from random_models import DEEPSEEK_V3, LLAMA_2_7B, LLAMA_2_70B, QWEN3_235B

import jaxoff
from jaxoff.core.sizes import bytes_of
from jaxoff.fitting import block_ap, stage
from jaxoff.fitting.problems import family
from jaxoff.fitting.problems.moments import Moments, Sketch, finish_moments, sketch_rank
from jaxoff.formats.json_files import write_json
from jaxoff.jobs.plan import Plan
from jaxoff.models.families import architecture_for
from jaxoff.models.names import flatten, is_embedding_name, is_kernel_name
from jaxoff.models.parts.attention import Attention
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.hessians import Hessian
from jaxoff.quant.qarray import abstract_qarray, plain_latent
from jaxoff.quant.solver import input_hessian, sketched_hessian, solve_layer
from jaxoff.runtime.decoding import Resident, Sampling, State, decode_tokens
from jaxoff.runtime.walk import run_cached, run_stage

GRID = IntGrid(4, 128, False, "bfloat16")
MB = 10**6
MIXTURES = {"Qwen3-235B-A22B": QWEN3_235B, "DeepSeek-V3": DEEPSEEK_V3}
floats = partial(Shape, dtype=jnp.float32)


class Figure(NamedTuple):
    label: str
    value: float
    most: float


class Block:
    """The shapes of one block's weights and inputs."""

    def __init__(self, config: dict[str, Any], card: AbsentCard) -> None:
        self.blueprint = replace(
            architecture_for(config).chain.blocks[0].blueprint, compute=card.compute
        )
        self.width = config["hidden_size"]
        self.compute = card.compute
        self.weights = {
            name: Shape(shape, jnp.bfloat16) for name, shape in self.blueprint.shapes.items()
        }
        self.kernels = {name: leaf for name, leaf in self.weights.items() if is_kernel_name(name)}
        self.packed = self.weights | {
            name: abstract_qarray(leaf.shape, GRID) for name, leaf in self.kernels.items()
        }
        self.latents = {
            name: jax.eval_shape(partial(plain_latent, grid=GRID), x)
            for name, x in self.kernels.items()
        }

    def flow(self, length: int, ends_padded: bool = True) -> dict[str, Any]:
        flow = {"positions": Shape((1, length), jnp.int32), "mask": Shape((1, length), bool)}
        return (
            flow
            | {"hidden": floats((1, length, self.width))}
            | ({"lengths": Shape((1,), jnp.int32)} if ends_padded else {})
        )

    def training(self, length: int) -> tuple[Any, ...]:
        """The arguments of `train_step`."""
        start = self.latents
        vectors = tuple(name for name in self.weights if name not in start)
        recipe = block_ap.Recipe(
            tuple((name, GRID) for name in start), vectors, TRAINING, "relative", 100, self.compute
        )
        anchors = block_ap.anchors_of(self.weights, start)
        state = jax.eval_shape(partial(block_ap.first_state, recipe), anchors, start)
        return (
            self.blueprint,
            recipe,
            anchors,
            floats((self.width,) * 2),
            state,
            self.flow(length),
            self.flow(length),
        )


def scratch_of(lowered: Any) -> float:
    return lowered.compile().memory_analysis().temp_size_in_bytes / MB


def bytes_in_all(lowered: Any) -> int:
    needs = lowered.compile().memory_analysis()
    return (
        needs.argument_size_in_bytes
        + needs.output_size_in_bytes
        - needs.alias_size_in_bytes
        + needs.temp_size_in_bytes
    )


def lowered_loop(card: AbsentCard, packed: Block, token: dict[str, Any], cache: Any) -> Any:
    """Its scratch would show a copy of a cache, or a matrix that is unpacked ahead."""
    first, *_, last = (
        replace(stage.blueprint, compute=card.compute)
        for stage in architecture_for(LLAMA_2_7B).chain.stages
    )
    table, norm = (
        {name: Shape(shape, card.compute.dtype) for name, shape in each.shapes.items()}
        for each in (first, last)
    )
    blueprints = (first, packed.blueprint, packed.blueprint, last)
    head = Shape((8192, packed.width), card.compute.dtype)
    model = Resident((table, packed.packed, packed.packed, norm), [head], blueprints, None)
    count = token["offset"]
    flow = {name: token[name] for name in ("positions", "mask", "offset")} | {
        "tokens": token["positions"]
    }
    state = State(flow, Shape(flow["mask"].shape, jnp.int32), count, Shape((), bool))
    sampling = Sampling(jax.random.key(0), floats(()), np.zeros(1, np.int32))
    return card.lower(decode_tokens, model, {}, sampling, count, state, [{}, cache, cache, {}])


def wanted_figures(card: AbsentCard) -> Iterator[Figure]:
    compute = card.compute
    block_7b = Block(LLAMA_2_7B, card)
    blueprint = block_7b.blueprint
    flow = block_7b.flow
    attention = Attention(card.compute, 128**-0.5, causal=True)

    gradient = jax.jit(jax.grad(lambda qkv, flow: attention(flow, None, *qkv).sum()))
    lowered = card.lower(gradient, [Shape((1, 2048, 32, 128), compute.dtype)] * 3, flow(2048))
    yield Figure(
        "attention's gradient, 2,048 tokens, MB",
        scratch_of(lowered),
        70 if compute.has_cudnn else 400,
    )

    short, long = (
        scratch_of(card.lower(run_stage, blueprint, block_7b.weights, flow(n)))
        for n in (8192, 16384)
    )
    yield Figure("a block, 8,192 tokens, MB", short, 2000)
    yield Figure("at twice the length, times as much", long / short, 2.1)
    lowered = card.lower(run_stage, blueprint, block_7b.packed, flow(8192, ends_padded=False))
    yield Figure("packed, 8,192 tokens, any mask, MB", scratch_of(lowered), 2000)

    token = flow(1, ends_padded=False) | {
        "mask": Shape((1, 2048), bool),
        "offset": Shape((), jnp.int32),
    }
    cache = jax.eval_shape(partial(run_cached, blueprint), block_7b.packed, token, {})[1]
    lowered = card.lower(run_cached, blueprint, block_7b.packed, token, cache)
    yield Figure("packed, one token after 2,047, MB", scratch_of(lowered), 10)

    yield Figure(
        "the decoding loop over two of those, MB",
        scratch_of(lowered_loop(card, block_7b, token, cache)),
        10,
    )

    lowered = card.lower(stage.train_step, *block_7b.training(2048))
    yield Figure("Block-AP's step, 2,048 tokens, MB", scratch_of(lowered), 3000)
    dtypes = re.findall(
        r"dot_general .*: \(\S+x(\w+)>, \S+x(\w+)>\) -> \S+x(\w+)>", lowered.as_text()
    )
    operand = "bf16" if compute.precision == "bfloat16" else "f32"
    others = sum(each != (operand, operand, "f32") for each in dtypes)
    yield Figure(
        "its dots that are not bf16 (T4: float32) with float32 sums, %",
        100 * others / len(dtypes),
        0,
    )


def own_model_figures(card: AbsentCard) -> Iterator[Figure]:
    """One token through models 2,048 wide, whose smallest matrix has 16.8 MB in float32. Half of
    that is the bound.
    """
    token = Shape((1, 1), jnp.int32)
    linen = LinenModel(2048, vocabulary=32000)
    models = {
        "Linen, 4 bits": (
            jaxoff.keep_packed(linen.apply),
            jax.eval_shape(linen.init, jax.random.key(0), token),
            4,
        ),
        "NNX, 3 bits": (NNXModel.__call__, nnx.eval_shape(lambda: NNXModel(2048, 32000)), 3),
    }
    for label, (apply, params, bits) in models.items():
        rules = {name: {"bits": bits} for name in flatten(params) if is_embedding_name(name)}
        packed = jax.eval_shape(
            partial(jaxoff.quantize, cfg=jaxoff.Config(bits=bits, method="rtn", rules=rules)),
            params,
        )
        yield Figure(f"{label}, MB", scratch_of(card.lower(jax.jit(apply), packed, token)), 8)


def plan_of(config: dict[str, Any], device_memory: str, **settings: Any) -> Plan:
    offload = jaxoff.Offload(device_memory=device_memory, host_memory="64GB")
    tokens = np.random.default_rng(0).integers(0, 32000, (128, 2048))
    cfg = jaxoff.Config(**{"bits": 4, "data": tokens, "offload": offload} | settings)
    with tempfile.TemporaryDirectory() as folder:
        write_json(Path(folder, "config.json"), config)
        return jaxoff.plan(folder, cfg, accelerator=True)


def sketch_figures(card: AbsentCard) -> Iterator[Figure]:
    """The steps of Llama-2-70B's widest layer on one stream, with the sums that
    wait beside them.
    """
    planned = plan_of(LLAMA_2_70B, "16GB", effort="fast", samples=64).device_bytes / MB
    yield Figure("the plan, MB", planned, 16_000)
    block = Block(LLAMA_2_70B, card)
    flow = block.flow(2048)
    down = block.weights["mlp.down_proj.kernel"]
    rows, width = down.shape
    rank = sketch_rank(rows)
    sketch = Sketch(floats((1, 1, rows)), floats((1, rank, rows)), floats((1, rank, rank)))
    batch = flow, flow, Shape((1, 2048, rows), card.compute.dtype), floats((1, 2048))
    parts = floats((rows,)), floats((rank, rows)), floats((rank, rank)), floats(())
    inputs = jax.eval_shape(lambda *x: sketched_hessian(*x).astype(card.compute.dtype), *parts)
    steps = {
        "the sketch": (family.add_posed, block.blueprint, 1, 1, block.weights, [sketch], *batch),
        "its inverse": (sketched_hessian, *parts),
        "the annealing": (solve_layer, down, None, inputs, None, floats(()), 6, GRID),
    }
    beside = 3 * 4 * width**2 + sum(map(bytes_of, block.weights.values()))
    for label, call in steps.items():
        yield Figure(f"{label}, MB", (beside + bytes_in_all(card.lower(*call))) / MB, planned)


def planned_figures(card: AbsentCard) -> Iterator[Figure]:
    """Of Llama-2-70B at the default tokens.

    A step's figure counts its arguments, results and scratch.
    """
    planned = plan_of(LLAMA_2_70B, "16GB", method="block_ap").device_bytes / MB
    yield Figure("the plan, MB", planned, 16_000)

    block_70b = Block(LLAMA_2_70B, card)
    dtype = card.compute.dtype
    blueprint = block_70b.blueprint
    weights = block_70b.weights
    flow = block_70b.flow(2048)
    rows, columns = down = blueprint.shapes["mlp.down_proj.kernel"]
    inner = Shape((1, 2048, rows), dtype)
    moments = Moments(floats((1, rows, rows)), floats((1, *down)))
    batch = (flow, flow, inner, floats((1, 2048)))
    hessians = [Hessian(floats((n,)), Shape((n, n), dtype)) for n in down]
    _, recipe, anchors, *_ = training = block_70b.training(2048)
    # Beside the solve's steps, the device holds the block for the matmuls, and the packed one.
    packed = sum(map(bytes_of, block_70b.packed.values()))
    both = packed + sum(map(bytes_of, weights.values()))
    steps = {
        "attention": (packed, family.inner_of, blueprint, 0, dtype, weights, flow),
        "the widest moments": (
            packed,
            family.add_posed,
            blueprint,
            1,
            1,
            weights,
            [moments],
            *batch,
        ),
        "finishing them": (both, finish_moments, moments),
        "their inverse": (
            both + 2 * 4 * rows * columns,
            input_hessian,
            floats((rows, rows)),
            floats(()),
        ),
        "the annealing": (
            both,
            solve_layer,
            floats(down),
            floats(down),
            *hessians,
            floats(()),
            7,
            GRID,
        ),
        "Block-AP's start": (0, stage.first_state, blueprint, recipe, anchors, block_70b.latents),
        "Block-AP's step": (0, stage.train_step, *training),
    }
    for label, (beside, *call) in steps.items():
        yield Figure(f"{label}, MB", (beside + bytes_in_all(card.lower(*call))) / MB, planned)


def expert_figures(card: AbsentCard, config: dict[str, Any]) -> Iterator[Figure]:
    """The same for a mixture of experts, on a card of 24 GB."""
    plan = plan_of(config, "24GB", method="block_ap")
    yield Figure("the plan, MB", plan.device_bytes / MB, 24_000)
    yield Figure("on the host, MB", plan.host_bytes / MB, 64_000)
    yield Figure("experts in a bank", plan.placement.experts_per_group, math.inf)
    for label, (beside, *call) in expert_steps(card, config, plan.placement).items():
        yield Figure(
            f"{label}, MB", (beside + bytes_in_all(card.lower(*call))) / MB, plan.device_bytes / MB
        )


def show(title: str, columns: dict[str, list[Figure]]) -> list[str]:
    """Returns the figures that pass their bounds."""
    print(f"| {title} | {' | '.join(columns)} |\n" + "|---" * (1 + len(columns)) + "|")
    for row in zip(*columns.values(), strict=True):
        print(
            "|",
            row[0].label,
            "|",
            " | ".join(f"{each.value:,.{2 if each.value < 10 else 0}f}" for each in row),
            "|",
        )
    print(flush=True)
    every = ((card, figure) for card, figures in columns.items() for figure in figures)
    return [
        f"{title}, {card}: {figure}" for card, figure in every if not figure.value <= figure.most
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    parser.add_argument("--mixtures", nargs="+", choices=MIXTURES, default=list(MIXTURES))
    args = parser.parse_args()
    cards = [CARDS[name] for name in args.cards]
    failures = show(
        "Llama-2-7B, scratch", {card.name: list(wanted_figures(card)) for card in cards}
    )
    failures += show(
        "Own models, one token, scratch",
        {card.name: list(own_model_figures(card)) for card in cards},
    )
    # The plan for a card that is not at hand assumes bf16.
    with_bf16 = [card for card in cards if card.compute.precision == "bfloat16"][:1]
    failures += show(
        "Llama-2-70B, in all", {card.name: list(planned_figures(card)) for card in with_bf16}
    )
    failures += show(
        "Llama-2-70B, one stream", {card.name: list(sketch_figures(card)) for card in with_bf16}
    )
    for name in args.mixtures:
        config = MIXTURES[name]
        failures += show(
            f"{name}, in all", {card.name: list(expert_figures(card, config)) for card in with_bf16}
        )
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
