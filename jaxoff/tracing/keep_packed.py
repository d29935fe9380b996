"""`keep_packed`: a function's products with `QArray`s, rewritten to go through the packed matmul.

`jax.numpy` unpacks a `QArray` before the product sees it, and XLA does not fuse the two. So this is
a transformation.
"""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.typing import DTypeLike

from jaxoff.core.compute import on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.quant.matmul import packed_product, reads_packed, tie_to_inputs
from jaxoff.quant.qarray import UNPACKED, QArray
from jaxoff.tracing.products import Interpreter, Matrix, Value, bind, find_product, shaped

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_WITH_BODIES = ("jit", "scan", "while", "cond", "checkpoint", "remat2")


def keep_packed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """The same function, whose products with `QArray`s read the packed words:
    `jax.jit(keep_packed(model.apply))`.

    For one or two tokens no dense matrix is written. For more, each is unpacked just for its
    product, and again in the backward pass. As for `jax.jit`, the function must be pure and return
    arrays.
    """
    if not callable(function):
        raise JaxoffError(
            "keep_packed takes a function, such as model.apply, and got a "
            f"{type(function).__name__}."
        )

    @wraps(function, updated=())
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        trace = jax.make_jaxpr(lambda: function(*arguments, **keywords), return_shape=True)
        jaxpr, shapes = trace()
        return jax.tree.unflatten(jax.tree.structure(shapes), _run_packed(jaxpr))

    return run


def _run_packed(jaxpr: Jaxpr | ClosedJaxpr, *arguments: jax.Array) -> list[jax.Array]:
    results = _Rewriter().run(jaxpr, [Value(argument) for argument in arguments])
    return [result.array for result in results]


class _Rewriter(Interpreter):
    """The unpacking stays in the program, and `jit` drops it if nothing is left to read it."""

    def __init__(self) -> None:
        # The operands of each call, by its first result. Those of `dequantize` are the parts.
        self._call_operands: dict[object, list[jax.Array]] = {}

    def run_equation(self, equation: JaxprEqn, operands: Sequence[Value]) -> list[Value]:
        name = equation.primitive.name
        params = equation.params
        if name == "name" and params["name"].startswith(UNPACKED):
            matrix = _packed_matrix(params["name"], self._call_operands.get(equation.invars[0], []))
            return [Value(operands[0].array, matrix)]
        if not _names_shardings(equation) and (product := find_product(equation, operands)):
            dtype = shaped(equation.outvars[0]).dtype
            weights = product.matrix.weights
            outputs = _multiply(product.inputs, weights, params["precision"], product.dtype, dtype)
            return [Value(product.arrange(outputs))]
        if name == "jit" and equation.outvars:
            self._call_operands[equation.outvars[0]] = [each.array for each in operands]
        if name in _WITH_BODIES and _unpacks(params):
            rewritten = {key: _rewrite_bodies(value) for key, value in params.items()}
            equation = equation.replace(params=rewritten)
        return bind(equation, operands)


def _names_shardings(equation: JaxprEqn) -> bool:
    """Whether an array is split along an explicit axis of a mesh.

    Each reshape of the packed product would then need a sharding, so the product stays as it is.
    """
    for variable in (*equation.invars, *equation.outvars):
        sharding = getattr(variable.aval, "sharding", None)
        if sharding is not None and any(sharding.spec):
            return True
    return False


def _packed_matrix(name: str, arrays: list[jax.Array]) -> Matrix | None:
    """The matrix that `dequantize` read, or None where `vmap` or `grad` has changed that call."""
    layout = json.loads(name.removeprefix(UNPACKED))
    part_names = layout.pop("parts")
    input_axes = tuple(layout.pop("input_axes"))
    if len(arrays) != len(part_names):
        return None
    parts = dict(zip(part_names, arrays, strict=True))
    weights = QArray.from_parts(parts, input_axes=input_axes, **layout)
    if not weights.is_well_formed():
        return None
    return Matrix.of(weights.as_matrix(), weights.ndim, input_axes)


def _unpacks(value: object) -> bool:
    """Whether an equation's parameters hold the unpacking of a `QArray`, at any depth."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return any(_unpacks(equation.params) for equation in value.eqns)
    if isinstance(value, dict):
        return any(map(_unpacks, value.values()))
    if isinstance(value, tuple):
        return any(map(_unpacks, value))
    return isinstance(value, str) and value.startswith(UNPACKED)


def _rewrite_bodies(value: Any) -> Any:
    """An equation's parameter, with the products rewritten in any jaxprs that it holds."""
    if not _unpacks(value):
        return value
    if isinstance(value, tuple):  # These are the branches of a `cond`.
        return tuple(map(_rewrite_bodies, value))
    rewritten = jax.make_jaxpr(partial(_run_packed, value))(*(each.aval for each in value.invars))
    if isinstance(value, ClosedJaxpr):
        return rewritten
    return rewritten.jaxpr


@partial(jax.jit, static_argnums=(2, 3, 4))
@partial(jax.checkpoint, static_argnums=(2, 3, 4), prevent_cse=False)
def _multiply(
    x: jax.Array,
    weights: QArray,
    precision: jax.lax.PrecisionLike,
    weights_dtype: DTypeLike,
    dtype: DTypeLike,
) -> jax.Array:
    """With many tokens it is the caller's own product, in their dtypes and at their precision."""
    if reads_packed(weights, math.prod(x.shape[:-1])):
        outputs = on_target_platform(
            lambda compute, *operands: packed_product(*operands, compute), x, weights
        )
        return outputs.reshape(*x.shape[:-1], -1).astype(dtype)
    x, weights = tie_to_inputs(x, weights)
    dimensions = ((x.ndim - 1,), (0,)), ((), ())
    dense = weights.dequantize().astype(weights_dtype)
    return jax.lax.dot_general(x, dense, dimensions, precision, dtype)
