"""Finding the products with weight matrices in code that we did not write, by running its jaxpr
step by step.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

_CASTS = ("float32", "bfloat16", "float16")
_KEEPING_VALUES = ("convert_element_type", "copy", "name", "sharding_constraint")


@dataclass(frozen=True)
class Matrix:
    """Says that an array is an [in, out] matrix of weights, with its axes split or in another
    order.
    """

    weights: Any
    rows: tuple[int, ...]  # the array's axes that make up each, from the slowest to the fastest
    columns: tuple[int, ...]

    @classmethod
    def of(cls, weights: Any, rank: int, input_axes: tuple[int, ...]) -> "Matrix":
        return cls(
            weights, input_axes, tuple(axis for axis in range(rank) if axis not in input_axes)
        )


class Value(NamedTuple):
    array: Any
    matrix: Matrix | None = None


class Product(NamedTuple):
    """A `dot_general` as `arrange(inputs @ matrix)`."""

    matrix: Matrix
    dtype: Any  # that the weights are cast to
    inputs: jax.Array  # [..., in]
    arrange: Callable[[jax.Array], jax.Array]  # from [..., out]


class Interpreter(ABC):
    """Follows matrices through casts, transposes, reshapes and calls, to the equations that use
    them.
    """

    followed_calls: tuple[str, ...] = ("jit",)

    @abstractmethod
    def run_equation(self, equation: Any, operands: Sequence[Value]) -> list[Value]: ...

    def run(self, jaxpr: Any, arguments: Sequence[Value]) -> list[Value]:
        """`jaxpr` may be closed."""
        constants = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(
            zip(
                (*jaxpr.constvars, *jaxpr.invars), (*map(Value, constants), *arguments), strict=True
            )
        )

        def read(variables: Sequence[Any]) -> list[Value]:
            return [
                Value(each.val) if isinstance(each, Literal) else values[each] for each in variables
            ]

        for equation in jaxpr.eqns:
            operands = read(equation.invars)
            if equation.primitive.name in self.followed_calls and any(
                each.matrix for each in operands
            ):
                results = self.run(equation.params["jaxpr"], operands)
            else:
                results = self.run_equation(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)


def bind(equation: Any, operands: Sequence[Value]) -> list[Value]:
    """The equation as it is."""
    primitive = equation.primitive
    with equation.ctx.manager, jax.named_scope(str(equation.source_info.name_stack)):
        result = primitive.bind(
            *(each.array for each in operands), **primitive.get_bind_params(equation.params)
        )
    if primitive.multiple_results:
        return list(map(Value, result))
    return [
        Value(result, _follow_matrix(equation, operands[0].matrix) if len(operands) == 1 else None)
    ]


def _follow_matrix(equation: Any, matrix: Matrix | None) -> Matrix | None:
    if matrix is None:
        return None
    name = equation.primitive.name
    before = equation.invars[0].aval
    after = equation.outvars[0].aval
    if name in _KEEPING_VALUES and after.dtype.name in _CASTS:
        return matrix
    if name == "transpose":
        moved = list(equation.params["permutation"]).index
        return replace(
            matrix, rows=tuple(map(moved, matrix.rows)), columns=tuple(map(moved, matrix.columns))
        )
    if name == "reshape" and equation.params["dimensions"] is None:
        return _reshape_matrix(matrix, before.shape, after.shape)
    return None


def _reshape_matrix(
    matrix: Matrix, before: tuple[int, ...], after: tuple[int, ...]
) -> Matrix | None:
    """None if an axis comes to hold both rows and columns."""
    first, second = sorted((matrix.rows, matrix.columns))
    axes = tuple(range(len(after)))
    size = math.prod(before[axis] for axis in first)
    count = next((count for count in axes[1:] if math.prod(after[:count]) == size), None)
    if count is None or first + second != tuple(range(len(before))):
        return None
    rows, columns = (
        (axes[:count], axes[count:]) if first == matrix.rows else (axes[count:], axes[:count])
    )
    return replace(matrix, rows=rows, columns=columns)


def find_product(equation: Any, operands: Sequence[Value]) -> Product | None:
    """If the equation sums floats over the rows of one matrix, and over nothing else."""
    if (
        equation.primitive.name != "dot_general"
        or equation.outvars[0].aval.dtype.name not in _CASTS
    ):
        return None
    contracted, (batch, _) = equation.params["dimension_numbers"]
    side = int(operands[1].matrix is not None)
    weights, matrix = operands[side]
    x = jnp.asarray(operands[1 - side].array)
    if matrix is None or batch or set(contracted[side]) != set(matrix.rows) or not x.size:
        return None
    summed = [contracted[1 - side][list(contracted[side]).index(axis)] for axis in matrix.rows]
    free = [axis for axis in range(x.ndim) if axis not in summed]
    tokens = [x.shape[axis] for axis in free]

    def arrange(outputs: jax.Array) -> jax.Array:
        outputs = outputs.reshape((*tokens, *(weights.shape[axis] for axis in matrix.columns)))
        token_axes = range(len(free))
        column_axes = (len(free) + np.argsort(matrix.columns)).tolist()
        return outputs.transpose(
            (*token_axes, *column_axes) if side else (*column_axes, *token_axes)
        )

    return Product(matrix, weights.dtype, x.transpose(free + summed).reshape(*tokens, -1), arrange)
