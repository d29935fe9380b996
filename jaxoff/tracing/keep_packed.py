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
from jax.extend.core import ClosedJaxpr, Jaxpr

from jaxoff.core.compute import on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.quant.matmul import packed_product, reads_packed, tie_to_inputs
from jaxoff.quant.qarray import UNPACKED, QArray
from jaxoff.tracing.products import Interpreter, Matrix, Value, bind, find_product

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
        jaxpr, shapes = jax.make_jaxpr(
            lambda: function(*arguments, **keywords), return_shape=True
        )()
        return jax.tree.unflatten(jax.tree.structure(shapes), _run_packed(jaxpr))

    return run


def _run_packed(jaxpr: Any, *arguments: Any) -> list[Any]:
    return [each.array for each in _Rewriter().run(jaxpr, list(map(Value, arguments)))]


class _Rewriter(Interpreter):
    """The unpacking stays in the program, and `jit` drops it if no product or anything else is left
    to read it.
    """

    def __init__(self) -> None:
        self._call_operands: dict[Any, list[Any]] = {}  # by a call's first result

    def run_equation(self, equation: Any, operands: Sequence[Value]) -> list[Value]:
        name = equation.primitive.name
        params = equation.params
        if name == "name" and params["name"].startswith(UNPACKED):
            matrix = _packed_matrix(params["name"], self._call_operands.get(equation.invars[0], []))
            return [Value(operands[0].array, matrix)]
        if not _names_shardings(equation) and (product := find_product(equation, operands)):
            dtypes = product.dtype, equation.outvars[0].aval.dtype
            return [
                Value(
                    product.arrange(
                        _multiply(
                            product.inputs, product.matrix.weights, params["precision"], *dtypes
                        )
                    )
                )
            ]
        if name == "jit" and equation.outvars:
            self._call_operands[equation.outvars[0]] = [each.array for each in operands]
        if name in _WITH_BODIES and _unpacks(params):
            equation = equation.replace(
                params={key: _rewrite_bodies(value) for key, value in params.items()}
            )
        return bind(equation, operands)


def _names_shardings(equation: Any) -> bool:
    """Along a mesh's explicit axes, each reshape of the packed product would have
    to be given one.
    """
    shardings = (
        getattr(each.aval, "sharding", None) for each in (*equation.invars, *equation.outvars)
    )
    return any(sharding is not None and any(sharding.spec) for sharding in shardings)


def _packed_matrix(name: str, arrays: list[Any]) -> Matrix | None:
    """From the operands of `dequantize`. None where `vmap` or `grad` has changed that call."""
    layout = json.loads(name.removeprefix(UNPACKED))
    part_names = layout.pop("parts")
    input_axes = tuple(layout.pop("input_axes"))
    if len(arrays) != len(part_names):
        return None
    weights = QArray.from_parts(
        dict(zip(part_names, arrays, strict=True)), input_axes=input_axes, **layout
    )
    return (
        Matrix.of(weights.as_matrix(), weights.ndim, input_axes)
        if weights.is_well_formed()
        else None
    )


def _unpacks(value: Any) -> bool:
    """Whether an equation's parameters hold the unpacking of a `QArray`, at any depth."""
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return any(_unpacks(equation.params) for equation in value.eqns)
    if isinstance(value, dict | tuple):
        return any(map(_unpacks, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and value.startswith(UNPACKED)


def _rewrite_bodies(value: Any) -> Any:
    if not _unpacks(value):
        return value
    if isinstance(value, tuple):  # the branches of a `cond`
        return tuple(map(_rewrite_bodies, value))
    rewritten = jax.make_jaxpr(partial(_run_packed, value))(*(each.aval for each in value.invars))
    return rewritten if isinstance(value, ClosedJaxpr) else rewritten.jaxpr


@partial(jax.jit, static_argnums=(2, 3, 4))
@partial(jax.checkpoint, static_argnums=(2, 3, 4), prevent_cse=False)
def _multiply(
    x: jax.Array, weights: QArray, precision: Any, weights_dtype: Any, dtype: Any
) -> jax.Array:
    """With many tokens it is the caller's own product, in their dtypes and at their precision."""
    if reads_packed(weights, math.prod(x.shape[:-1])):
        outputs = on_target_platform(
            lambda compute, *operands: packed_product(*operands, compute), x, weights
        )
        return outputs.reshape(*x.shape[:-1], -1).astype(dtype)
    x, weights = tie_to_inputs(x, weights)
    dimensions = ((x.ndim - 1,), (0,)), ((), ())
    return jax.lax.dot_general(
        x, weights.dequantize().astype(weights_dtype), dimensions, precision, dtype
    )
