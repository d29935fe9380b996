"""Taking a user's NNX module apart, and putting it together around quantized weights.

NNX's own linear layers have hooks for their product. With those set, a quantized module needs no
`keep_packed`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxoff.models.names import refill
from jaxoff.quant.qarray import is_quantized
from jaxoff.tracing.keep_packed import keep_packed

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class _PackedProduct:
    """It compares by value, so that equal models share their compiled code."""

    product: Callable[..., jax.Array]

    def __call__(self, *arguments: Any, **keywords: Any) -> jax.Array:
        # An einsum's formula comes first.
        inputs = next(each for each in arguments if not isinstance(each, str))

        def multiply() -> jax.Array:
            operands = (
                each.astype(inputs.dtype) if is_quantized(each) else each for each in arguments
            )
            return self.product(*operands, **keywords)

        return keep_packed(multiply)() if any(map(is_quantized, arguments)) else multiply()


def _promote_all_but_packed(operands: tuple[Any, ...], **keywords: Any) -> tuple[Any, ...]:
    stand_ins = tuple(
        jnp.zeros((), each.dtype) if is_quantized(each) else each for each in operands
    )
    promoted = promote_dtype(stand_ins, **keywords)
    return tuple(
        each if is_quantized(each) else other
        for each, other in zip(operands, promoted, strict=True)
    )


# By class: the hook's name, its default, and what that stands for. A subclass may use its kernel in
# any other way.
_HOOKS: dict[type, tuple[str, Any, Callable[..., jax.Array]]] = {
    nnx.Linear: ("dot_general", jax.lax.dot_general, jax.lax.dot_general),
    nnx.LinearGeneral: ("dot_general", None, jax.lax.dot_general),
    nnx.Einsum: ("einsum_op", jnp.einsum, jnp.einsum),
}


def state_of(tree: Any) -> Any:
    """A module's state, which has a shared variable once, where its pytree repeats it.

    Any other tree as it is.
    """
    return nnx.state(tree) if _is_module(tree) else tree


def rebuild(tree: Any, leaves: Mapping[str, Any]) -> Any:
    """A copy of `tree` that holds `leaves`, which go by their names in `state_of(tree)`."""
    state = refill(state_of(tree), leaves)
    return _set_packed_hooks(nnx.merge(nnx.graphdef(tree), state) if _is_module(tree) else state)


def _set_packed_hooks(tree: Tree) -> Tree:
    """In place, in each layer with a quantized kernel whose hooks the user has left alone."""
    modules = [each for each in jax.tree.leaves(tree, is_leaf=_is_module) if _is_module(each)]
    for layer in (
        layer
        for module in modules
        for _, layer in nnx.iter_modules(module)
        if type(layer) in _HOOKS
    ):
        hook, default, product = _HOOKS[type(layer)]
        settings = vars(layer)
        is_plain = settings[hook] is default and settings["promote_dtype"] is promote_dtype
        if (
            is_plain
            and not settings.get("dot_general_cls")
            and is_quantized(settings["kernel"].get_value())
        ):
            setattr(layer, hook, _PackedProduct(product))
            layer.promote_dtype = _promote_all_but_packed  # type: ignore[attr-defined]
    return tree


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)
