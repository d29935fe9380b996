"""What lets a packed array stand as a parameter of a Linen module.

Linen compares the shape of a parameter's first array with its layer's, unless the parameter
unboxes itself. The first array of a `QArray` is its packed codes.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import jax
from flax import linen
from flax.core.meta import AxisMetadata

from jaxoff.quant.array_like import ArrayLike


class SelfUnboxing(ArrayLike, AxisMetadata):
    def unbox(self) -> Any:
        """The dense array, for a Linen module that is running.

        Elsewhere `nn.unbox` is meant for other boxes, and leaves the weights packed.
        """
        if linen.module._context.module_stack[-1] is None:
            return _Unboxed(self)
        return self.__jax_array__()

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: Any) -> Self:
        return self

    remove_axis = add_axis


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class _Unboxed:
    """Flax unboxes a result again, by a `tree.map`.

    That finds no box in this, and rebuilds it as the packed array.
    """

    leaf: SelfUnboxing

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.leaf)

    @classmethod
    def tree_unflatten(cls, structure: Any, parts: Iterable[Any]) -> SelfUnboxing:
        return jax.tree.unflatten(structure, parts)
