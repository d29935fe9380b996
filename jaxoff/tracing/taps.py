"""Runs a user's stage, and taps the inputs and outputs of its linear layers and convolutions on the
way.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxoff.models.names import Leaves
from jaxoff.models.parts.layers import Flow
from jaxoff.models.stage import Blueprint
from jaxoff.quant.matmul import values_of
from jaxoff.tracing.products import Interpreter, Matrix, Product, Value, bind, find_product

# By kernel, in order of first use: an array [..., channels] for each use.
Uses = dict[str, list[jax.Array]]


@dataclass
class Taps(Interpreter):
    """A kernel is not tapped inside a loop or a branch, nor where something else than its product
    reads it.
    """

    followed_calls = ("jit", "checkpoint", "remat2")

    # That are added to some layers' outputs, to differentiate by them.
    offsets: Mapping[str, Sequence[jax.Array]]
    inputs: Uses = field(default_factory=lambda: defaultdict(list))
    # Equal where the inputs are.
    sources: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    _operands: list[Any] = field(default_factory=list)  # kept, so that their ids stay theirs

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
            self.sources[name].append((id(operands[0].array), summed, product.matrix.rows))
            self._operands.append(operands[0].array)
        return [result, *others][: len(equation.outvars)]


def run_tapped(
    blueprint: Blueprint,
    weights: Leaves,
    flow: Flow,
    offsets: Mapping[str, Sequence[jax.Array]] | None = None,
) -> tuple[Flow, Taps]:
    """The stage's output, and its taps."""

    def run(*kernels: jax.Array) -> Flow:
        return blueprint.bind(weights | dict(zip(blueprint.kernels, kernels, strict=True)))(flow)

    kernels = [
        Value(values_of(weights[name]), Matrix.of(name, 2, (0,))) for name in blueprint.kernels
    ]
    jaxpr, shapes = jax.make_jaxpr(run, return_shape=True)(*(each.array for each in kernels))
    outputs = (taps := Taps(offsets or {})).run(jaxpr, kernels)
    return jax.tree.unflatten(jax.tree.structure(shapes), [each.array for each in outputs]), taps


class LayerGroup(NamedTuple):
    kernels: tuple[str, ...]  # that read the same inputs, such as attention's query, key and value
    tokens: int  # in a batch


def find_groups(blueprint: Blueprint, weights: Leaves, flow: Flow) -> list[LayerGroup]:
    """In order of use. It needs only shapes."""
    groups = []

    def trace(weights: Leaves, flow: Flow) -> None:
        taps = run_tapped(blueprint, weights, flow)[1]
        for _, (first, *others) in groupby(taps.inputs, lambda name: taps.sources[name]):
            groups.append(LayerGroup((first, *others), len(as_rows(taps.inputs[first]))))

    jax.eval_shape(trace, weights, flow)
    return groups


def as_rows(uses: Sequence[jax.Array]) -> jax.Array:
    """[tokens, channels]."""
    return jnp.concatenate([each.reshape(-1, each.shape[-1]) for each in uses])


def _find_convolution(equation: Any, operands: Sequence[Value]) -> Product | None:
    """Its inputs are the patches, which the same convolution gives with the identity for its
    matrix.
    """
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
