"""The part of an array's interface that unpacks the weights, and then is the dense array's."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def _on_dense(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **keywords: function(
        self.__jax_array__(), *arguments, **keywords
    )


def _method(name: str) -> Callable[..., Any]:
    return _on_dense(
        lambda dense, *arguments, **keywords: getattr(dense, name)(*arguments, **keywords)
    )


def _operators(
    function: Callable[[Any, Any], Any],
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """With the array on the left, and on the right."""
    return _on_dense(function), _on_dense(lambda dense, other: function(other, dense))


class ArrayLike:
    shape: tuple[int, ...]
    dtype = np.dtype(np.float32)  # a narrower one would move the weights off their grid
    __array_priority__ = 100  # as JAX's arrays, so that NumPy's operators give way

    def __jax_array__(self) -> jax.Array:
        """What the functions of `jax.numpy` call."""
        raise NotImplementedError

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.__jax_array__(), dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __matmul__, __rmatmul__ = _operators(operator.matmul)
    __pow__ = _on_dense(operator.pow)
    __neg__ = _on_dense(operator.neg)
    __abs__ = _on_dense(abs)
    __lt__, __le__, __gt__, __ge__ = (_method(f"__{name}__") for name in ("lt", "le", "gt", "ge"))
    __eq__ = _method("__eq__")
    __ne__ = _method("__ne__")
    __hash__ = object.__hash__
    astype, reshape, ravel, squeeze = map(_method, ("astype", "reshape", "ravel", "squeeze"))
    transpose, swapaxes, take, flatten, dot = map(
        _method, ("transpose", "swapaxes", "take", "flatten", "dot")
    )
    sum, mean, std, var, min, max = map(_method, ("sum", "mean", "std", "var", "min", "max"))
