"""Runs a user's code, and taps the inputs and outputs of its linear layers and convolutions."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.tracing.products import Interpreter, Matrix, Product, Value, bind, find_product

# By kernel, in order of first use: an array [..., channels] for each use.
Uses = dict[str, list[jax.Array]]


Output = TypeVar("Output")


class LayerGroup(NamedTuple):
    kernels: tuple[str, ...]  # that read the same inputs, such as attention's query, key and value
    tokens: int  # in a batch


@dataclass
class Taps(Interpreter):
    """A kernel is tapped only where its product alone reads it, outside of loops and branches.

    Attributes:
        offsets: they are added to some layers' outputs, so that one can differentiate by those.
        inputs: what each kernel has read.
    """

    followed_calls = ("jit", "checkpoint", "remat2")

    offsets: Uses
    inputs: Uses = field(default_factory=lambda: defaultdict(list))
    # For each use of a kernel, a value that is equal where the inputs are.
    _sources: dict[str, list[object]] = field(default_factory=lambda: defaultdict(list))
    # The arrays that were read are kept, so that their ids stay theirs.
    _operands: list[jax.Array] = field(default_factory=list)

    def groups(self) -> list[LayerGroup]:
        """The tapped kernels by their inputs, in order of use."""
        runs = [tuple(names) for _, names in groupby(self.inputs, self._sources.get)]
        return [LayerGroup(names, len(as_rows(self.inputs[names[0]]))) for names in runs]

    def run_equation(self, equation: Any, operands: Sequence[Value]) -> list[Value]:
        (result, *others) = bind(equation, operands) or [Value(None)]
        if product := find_product(equation, operands) or _find_convolution(equation, operands):
            name = product.matrix.weights
            if name in self.offsets:
                offset = product.arrange(self.offsets[name][len(self.inputs[name])])
                result = Value(result.array + offset.astype(result.array.dtype))
            self.inputs[name].append(product.inputs.astype(jnp.float32))
            # Two convolutions, or two sums over other axes, make other inputs of one array.
            is_product = equation.primitive.name == "dot_general" and operands[1].matrix is not None
            summed = equation.params["dimension_numbers"][0][0] if is_product else name
            self._sources[name].append((id(operands[0].array), summed, product.matrix.rows))
            self._operands.append(operands[0].array)
        return [result, *others][: len(equation.outvars)]


def run_tapped(
    function: Callable[[dict[str, jax.Array]], Output],
    kernels: Mapping[str, jax.Array],
    offsets: Uses,
) -> tuple[Output, Taps]:
    """`function(kernels)`, and its taps. Each kernel is a matrix, [in, out]."""

    def run(*matrices: jax.Array) -> Output:
        return function(dict(zip(kernels, matrices, strict=True)))

    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*kernels.values())
    taps = Taps(offsets)
    inputs = [Value(matrix, Matrix.of(name, 2, (0,))) for name, matrix in kernels.items()]
    outputs = [value.array for value in taps.run(jaxpr, inputs)]
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs), taps


def as_rows(uses: Sequence[jax.Array]) -> jax.Array:
    """[tokens, channels]."""
    return jnp.concatenate([each.reshape(-1, each.shape[-1]) for each in uses])


def _find_convolution(equation: Any, operands: Sequence[Value]) -> Product | None:
    """Its inputs are the patches, which it gives itself with the identity for its matrix."""
    if equation.primitive.name != "conv_general_dilated" or (matrix := operands[1].matrix) is None:
        return None
    params = equation.params
    kernel = operands[1].array
    out = params["dimension_numbers"].rhs_spec[0]
    channels = params["dimension_numbers"].out_spec[1]
    is_grouped = params["feature_group_count"] * params["batch_group_count"] > 1
    if is_grouped or [axis for axis in matrix.columns if kernel.shape[axis] > 1] != [out]:
        return None
    order = [*matrix.rows, *(axis for axis in matrix.columns if axis != out), out]
    sizes = [kernel.shape[axis] for axis in order[:-1]]
    identity = (
        jnp.eye(math.prod(sizes), dtype=kernel.dtype)
        .reshape(*sizes, -1)
        .transpose(np.argsort(order).tolist())
    )
    (patches,) = bind(equation, [operands[0], Value(identity)])
    inputs = jnp.moveaxis(patches.array, channels, -1)
    return Product(
        matrix, kernel.dtype, inputs, lambda outputs: jnp.moveaxis(outputs, -1, channels)
    )
