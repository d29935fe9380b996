"""jaxoff's real steps, compiled for GPUs that are not here: their memory and their dtypes. These are not timings.

It fails if a step does not compile, or passes its bound.
"""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
import jax.numpy as jnp
import numpy as np
from absent_cards import CARDS, AbsentCard
from jax import ShapeDtypeStruct as Shape
from random_models import LLAMA_2_7B, LLAMA_2_70B

import jaxoff
from jaxoff.algorithms import block_ap
from jaxoff.algorithms.solve import Moments, finish_moments, residual_of
from jaxoff.core.sizes import bytes_of
from jaxoff.models.families import architecture_for
from jaxoff.models.parts.attention import Attention
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.qarray import abstract_qarray, plain_latent
from jaxoff.quant.solver import input_hessian, output_hessian, solve_layer
from jaxoff.runtime.fitting import block, solve
from jaxoff.runtime.walk import run_cached, run_stage

GRID = IntGrid(4, 128, False, "bfloat16")
MB = 10**6
floats = partial(Shape, dtype=jnp.float32)


class Figure(NamedTuple):
    label: str
    value: float
    most: float


class Block:
    """The shapes of one block's weights and inputs."""

    def __init__(self, config: dict[str, Any], card: AbsentCard) -> None:
        self.blueprint = replace(architecture_for(config).blocks[0].blueprint, compute=card.compute)
        self.width, self.compute = config["hidden_size"], card.compute
        self.weights = {name: Shape(shape, jnp.bfloat16) for name, shape in self.blueprint.shapes.items()}
        self.kernels = {name: leaf for name, leaf in self.weights.items() if name.endswith(".kernel")}
        self.packed = self.weights | {name: abstract_qarray(leaf.shape, GRID) for name, leaf in self.kernels.items()}

    def flow(self, length: int, ends_padded: bool = True) -> dict[str, Any]:
        flow = {"positions": Shape((1, length), jnp.int32), "mask": Shape((1, length), bool)}
        return flow | {"hidden": floats((1, length, self.width))} | ({"lengths": Shape((1,), jnp.int32)} if ends_padded else {})

    def training(self, length: int) -> tuple[Any, ...]:
        """The arguments of `train_step`."""
        start = {name: jax.eval_shape(partial(plain_latent, grid=GRID), leaf) for name, leaf in self.kernels.items()}
        vectors = tuple(name for name in self.weights if name not in start)
        recipe = block_ap.Recipe(tuple((name, GRID) for name in start), vectors, jaxoff.Training(), 100, self.compute)
        anchors = block_ap.anchors_of(self.weights, start)
        state = jax.eval_shape(partial(block_ap.first_state, recipe), anchors, start)
        return self.blueprint, recipe, anchors, floats((self.width,) * 2), state, self.flow(length), self.flow(length)


def scratch_of(lowered: Any) -> float:
    return lowered.compile().memory_analysis().temp_size_in_bytes / MB


def wanted_figures(card: AbsentCard) -> Iterator[Figure]:
    compute, block_7b = card.compute, Block(LLAMA_2_7B, card)
    blueprint, flow, attention = block_7b.blueprint, block_7b.flow, Attention(card.compute, 128**-0.5, causal=True)

    gradient = jax.jit(jax.grad(lambda qkv, flow: attention(flow, None, *qkv).sum()))
    lowered = card.lower(gradient, [Shape((1, 2048, 32, 128), compute.dtype)] * 3, flow(2048))
    yield Figure("attention's gradient, 2,048 tokens, MB", scratch_of(lowered), 70 if compute.has_cudnn else 400)

    short, long = (scratch_of(card.lower(run_stage, blueprint, block_7b.weights, flow(n))) for n in (8192, 16384))
    yield Figure("a block, 8,192 tokens, MB", short, 2000)
    yield Figure("at twice the length, times as much", long / short, 2.1)
    lowered = card.lower(run_stage, blueprint, block_7b.packed, flow(8192, ends_padded=False))
    yield Figure("packed, 8,192 tokens, any mask, MB", scratch_of(lowered), 2000)

    token = flow(1, ends_padded=False) | {"mask": Shape((1, 2048), bool), "offset": Shape((), jnp.int32)}
    cache = jax.eval_shape(partial(run_cached, blueprint), block_7b.packed, token, {})[1]
    lowered = card.lower(run_cached, blueprint, block_7b.packed, token, cache)
    yield Figure("packed, one token after 2,047, MB", scratch_of(lowered), 10)

    lowered = card.lower(block.train_step, *block_7b.training(2048))
    yield Figure("Block-AP's step, 2,048 tokens, MB", scratch_of(lowered), 3000)
    dtypes = re.findall(r"dot_general .*: \(\S+x(\w+)>, \S+x(\w+)>\) -> \S+x(\w+)>", lowered.as_text())
    operand = "bf16" if compute.precision == "bfloat16" else "f32"
    others = sum(each != (operand, operand, "f32") for each in dtypes)
    yield Figure("its dots that are not bf16 (T4: float32) with float32 sums, %", 100 * others / len(dtypes), 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", nargs="+", choices=CARDS, default=list(CARDS))
    cards = [CARDS[name] for name in parser.parse_args().cards]
    columns = [list(wanted_figures(card)) for card in cards]
    print("| Llama-2-7B |", " | ".join(card.name for card in cards), "|\n" + "|---" * (1 + len(cards)) + "|")
    for row in zip(*columns, strict=True):
        print("|", row[0].label, "|", " | ".join(f"{figure.value:.4g}" for figure in row), "|")


if __name__ == "__main__":
    main()
