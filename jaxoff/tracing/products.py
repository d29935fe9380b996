"""Finding the products with weight matrices in others' code, by running its jaxpr step by step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

_CASTS = ("float32", "bfloat16", "float16")
_KEEPING_VALUES = ("convert_element_type", "copy", "name", "sharding_constraint")


@dataclass(frozen=True)
class Matrix:
    """It marks an array as an [in, out] matrix of weights, whose axes may be split or moved."""

    weights: Any  # What the interpreter knows the matrix by, such as a `QArray` or a name.
    # The array's axes that make up the rows and the columns, from the slowest to the fastest.
    rows: tuple[int, ...]
    columns: tuple[int, ...]

    @classmethod
    def of(cls, weights: Any, rank: int, input_axes: tuple[int, ...]) -> "Matrix":
        columns = tuple(axis for axis in range(rank) if axis not in input_axes)
        return cls(weights, input_axes, columns)


class Value(NamedTuple):
    array: Any
    matrix: Matrix | None = None


class Product(NamedTuple):
    """A `dot_general` as `arrange(inputs @ matrix)`."""

    matrix: Matrix
    dtype: np.dtype  # The weights are cast to it.
    inputs: jax.Array  # [..., in]
    arrange: Callable[[jax.Array], jax.Array]  # It gives [..., out] the result's own axes.


class Interpreter(ABC):
    """It follows matrices through casts, transposes, reshapes and calls, to where they are used."""

    followed_calls: tuple[str, ...] = ("jit",)

    @abstractmethod
    def run_equation(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]: ...

    def run(self, jaxpr: Jaxpr | ClosedJaxpr, arguments: Sequence[Value]) -> list[Value]:
        constants = []
        if isinstance(jaxpr, ClosedJaxpr):
            constants = [Value(constant) for constant in jaxpr.consts]
            jaxpr = jaxpr.jaxpr
        values = dict(zip(jaxpr.constvars, constants, strict=True))
        values.update(zip(jaxpr.invars, arguments, strict=True))

        def read(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return Value(variable.val)
            return values[variable]

        for equation in jaxpr.eqns:
            operands = [read(variable) for variable in equation.invars]
            passes_matrix = any(operand.matrix for operand in operands)
            if passes_matrix and equation.primitive.name in self.followed_calls:
                results = self.run(equation.params["jaxpr"], operands)
            else:
                results = self.run_equation(equation, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return [read(variable) for variable in jaxpr.outvars]


def bind(equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
    """Run the equation as it is."""
    primitive = equation.primitive
    arrays = [operand.array for operand in operands]
    with equation.ctx.manager, jax.named_scope(str(equation.source_info.name_stack)):
        result = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    if primitive.multiple_results:
        return [Value(array) for array in result]
    if len(operands) == 1 and operands[0].matrix is not None:
        return [Value(result, _follow_matrix(equation, operands[0].matrix))]
    return [Value(result)]


def shaped(variable: Any) -> jax.core.ShapedArray:
    """The shape and the dtype of an equation's operand or result."""
    return variable.aval


def _follow_matrix(equation: JaxprEqn, matrix: Matrix) -> Matrix | None:
    """What the result is of its operand's matrix. It is None once the values have changed."""
    name = equation.primitive.name
    before = shaped(equation.invars[0])
    after = shaped(equation.outvars[0])
    if name in _KEEPING_VALUES and after.dtype.name in _CASTS:
        return matrix
    if name == "transpose":
        order = list(equation.params["permutation"])
        rows = tuple(order.index(axis) for axis in matrix.rows)
        columns = tuple(order.index(axis) for axis in matrix.columns)
        return replace(matrix, rows=rows, columns=columns)
    if name == "reshape" and equation.params["dimensions"] is None:
        return _reshape_matrix(matrix, before.shape, after.shape)
    return None


def _reshape_matrix(
    matrix: Matrix, before: tuple[int, ...], after: tuple[int, ...]
) -> Matrix | None:
    """It returns None if an axis comes to hold both rows and columns."""
    first, second = sorted((matrix.rows, matrix.columns))
    axes = tuple(range(len(after)))
    size = math.prod(before[axis] for axis in first)
    count = next((count for count in axes[1:] if math.prod(after[:count]) == size), None)
    if count is None or first + second != tuple(range(len(before))):
        return None
    if first == matrix.rows:
        return replace(matrix, rows=axes[:count], columns=axes[count:])
    return replace(matrix, rows=axes[count:], columns=axes[:count])


def find_product(equation: JaxprEqn, operands: Sequence[Value]) -> Product | None:
    """The equation as a `Product`, if it sums floats over the rows of a matrix and nothing else."""
    if equation.primitive.name != "dot_general":
        return None
    if shaped(equation.outvars[0]).dtype.name not in _CASTS:
        return None
    contracted, (batch, _) = equation.params["dimension_numbers"]
    weights_are_right = operands[1].matrix is not None
    if weights_are_right:
        inputs, (weights, matrix) = operands
        input_sums, weight_sums = contracted
    else:
        (weights, matrix), inputs = operands
        weight_sums, input_sums = contracted
    x = jnp.asarray(inputs.array)
    if matrix is None or batch or set(weight_sums) != set(matrix.rows) or not x.size:
        return None
    paired = dict(zip(weight_sums, input_sums, strict=True))
    summed = [paired[axis] for axis in matrix.rows]
    free = [axis for axis in range(x.ndim) if axis not in summed]
    token_shape = [x.shape[axis] for axis in free]
    column_shape = [weights.shape[axis] for axis in matrix.columns]

    def arrange(outputs: jax.Array) -> jax.Array:
        """`dot_general` puts the left operand's free axes first, each side's in their own order."""
        outputs = outputs.reshape((*token_shape, *column_shape))
        token_axes = list(range(len(free)))
        column_axes = (len(free) + np.argsort(matrix.columns)).tolist()
        if weights_are_right:
            return outputs.transpose(token_axes + column_axes)
        return outputs.transpose(column_axes + token_axes)

    by_token = x.transpose(free + summed).reshape(*token_shape, -1)
    return Product(matrix, weights.dtype, by_token, arrange)
