"""The FLOPs and bytes of each step of a block's solve on a card, counted from its traced program.

The milliseconds are estimates: what an A100's data sheet allows for the products, or for reading
the arguments and writing the results, whichever is more. Nothing is compiled or run.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape
from jax.extend.core import Jaxpr, Var, jaxprs_in_params
from random_models import LLAMA_2_70B, LLAMA_3_8B

from jaxoff.core.compute import Compute
from jaxoff.core.effort import WIDE_EFFORTS
from jaxoff.fitting.problems.family import add_posed, finish_sublayer, inner_of
from jaxoff.fitting.problems.moments import Moments, Sketch, sketch_rank
from jaxoff.models.families import architecture_for
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.solver import input_hessian, output_hessian, sketched_hessian, solve_layer

RATES = {"bf16": 312e12, "TF32": 156e12, "float32": 19.5e12}  # FLOP/s
BYTES_PER_SECOND = 1.5e12
TOKENS = 2048  # of a batch
STEPS = WIDE_EFFORTS["normal"].annealing_steps
GRID = IntGrid(4, 128, True, "bfloat16")
COMPUTE = Compute("gpu", "bfloat16")


class Step(NamedTuple):
    label: str
    function: Any
    arguments: tuple[Any, ...]


def floats(*shape: int) -> Shape:
    return Shape(shape, jnp.float32)


def flops_in(jaxpr: Jaxpr) -> Counter[str]:
    """By the arithmetic of the products. The only loop without a fixed length is the annealing."""
    total = Counter[str]()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == "dot_general":
            left = equation.invars[0].aval
            (summed, _), _ = equation.params["dimension_numbers"]
            kind = "float32" if equation.params["precision"] else "TF32"
            if left.dtype == jnp.bfloat16:
                kind = "bf16"
            terms = math.prod(left.shape[axis] for axis in summed)
            total[kind] += 2 * terms * equation.outvars[0].aval.size
        times = STEPS if name == "while" else equation.params.get("length", 1)
        for inner in jaxprs_in_params(equation.params):
            total.update({kind: times * count for kind, count in flops_in(inner).items()})
    return total


def steps_of(config: dict[str, Any]) -> Iterator[Step]:
    blueprint = replace(architecture_for(config).chain.blocks[0].blueprint, compute=COMPUTE)
    weights = {name: Shape(shape, jnp.bfloat16) for name, shape in blueprint.shapes.items()}
    down = weights["mlp.down_proj.kernel"]
    up = weights["mlp.up_proj.kernel"]
    rows, width = down.shape
    rank = sketch_rank(rows)
    flow = {
        "hidden": floats(1, TOKENS, width),
        "positions": Shape((1, TOKENS), jnp.int32),
        "mask": Shape((1, TOKENS), bool),
    }
    inner = Shape((1, TOKENS, rows), jnp.bfloat16)
    dtype = COMPUTE.dtype
    yield Step("attention, a batch", inner_of, (blueprint, 0, dtype, weights, flow))
    yield Step("gate and up, a batch", inner_of, (blueprint, 1, dtype, weights, flow))
    yield Step("down, a batch", finish_sublayer, (blueprint, 1, weights, flow, inner))

    def adding(number: int, sums: Any, *batch: Any) -> tuple[Any, ...]:
        return blueprint, 1, number, weights, [sums], flow, flow, *batch

    for_down = inner, floats(1, TOKENS)
    sketch = Sketch(floats(1, 1, rows), floats(1, rank, rows), floats(1, rank, rank))
    both_streams = Moments(floats(1, rows, rows), floats(1, rows, width))
    yield Step("up's moments, a batch", add_posed, adding(0, Moments(floats(1, width, width))))
    yield Step("down's sketch, a batch", add_posed, adding(1, sketch, *for_down))
    yield Step("or its moments, a batch", add_posed, adding(1, both_streams, *for_down))

    scarcity = floats()
    narrow = Step("up's inverse", input_hessian, (floats(width, width), scarcity))
    parts = floats(rows), floats(rank, rows), floats(rank, rank), scarcity
    thin = Step("down's inverse, from the sketch", sketched_hessian, parts)
    whole = Step("or from the moments", input_hessian, (floats(rows, rows), scarcity))
    yield from (narrow, thin, whole)
    residual = floats(rows, width)

    def inverse(step: Step) -> Any:
        return jax.eval_shape(lambda *given: step.function(*given).astype(dtype), *step.arguments)

    directions = inverse(Step("", output_hessian, (floats(width, width),)))
    rest = scarcity, STEPS, GRID
    yield Step("annealing up", solve_layer, (up, None, inverse(narrow), None, *rest))
    yield Step("annealing down, sketched", solve_layer, (down, None, inverse(thin), None, *rest))
    yield Step("or two-sided", solve_layer, (down, residual, inverse(whole), directions, *rest))


def cells_of(step: Step) -> list[str]:
    program = step.function.trace(*step.arguments).jaxpr.jaxpr
    read = {atom for equation in program.eqns for atom in equation.invars if isinstance(atom, Var)}
    arrays = [*(each for each in program.invars if each in read), *program.outvars]
    moved = sum(array.aval.size * array.aval.dtype.itemsize for array in arrays)
    flops = flops_in(program)
    seconds = max(sum(flops[kind] / rate for kind, rate in RATES.items()), moved / BYTES_PER_SECOND)
    by_kind = ", ".join(f"{count / 1e12:.2f} {kind}" for kind, count in flops.items())
    return [by_kind, f"{moved / 1e9:.2f}", f"{1000 * seconds:.1f}"]


def main() -> None:
    print("| step | 8B: TFLOP | GB | ms | 70B: TFLOP | GB | ms |\n" + "|---" * 7 + "|")
    for small, large in zip(steps_of(LLAMA_3_8B), steps_of(LLAMA_2_70B), strict=True):
        print("|", " | ".join([small.label, *cells_of(small), *cells_of(large)]), "|")


if __name__ == "__main__":
    main()
