"""A tensor that stands for a weight, and has no values until an operator needs them.

So a model's own code may reach its weights in any way, and from anywhere.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch.utils._pytree import tree_map_only

from jaxoff.core.errors import JaxoffError
from jaxoff_torch.engine.checkpoint import Matrix


class Supplier(Protocol):
    device: torch.device

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An operator that reads `Streamed` tensors."""


class Streamed(torch.Tensor):
    """A view of a parameter, in float32.

    Attributes:
        whole: the parameter's shape.
        layout_only: a tensor on the meta device that lies in the parameter as this one does.
    """

    supplier: Supplier
    parameter: str
    whole: tuple[int, ...]
    layout_only: torch.Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(
        cls, supplier: Supplier, parameter: str, whole: tuple[int, ...], view: torch.Tensor
    ) -> "Streamed":
        self = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), device=supplier.device
        )
        self.supplier = supplier
        self.parameter = parameter
        self.whole = whole
        self.layout_only = view
        return self

    def __repr__(self) -> str:
        return f"Streamed({self.parameter}, {tuple(self.shape)})"

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if isinstance(first, Streamed) and operator._schema.is_mutable:
            raise JaxoffError(
                f"The model changes its weight {first.parameter} as it runs, so it would not "
                "keep a quantized one."
            )
        if isinstance(first, Streamed) and is_view(operator):
            views = operator(first.layout_only, *args[1:], **kwargs)
            return tree_map_only(torch.Tensor, first._viewed_as, views)
        found: list[Streamed] = []
        tree_map_only(Streamed, found.append, (args, kwargs))
        return found[0].supplier.run(operator, args, kwargs)

    def only_expert(self) -> int | None:
        """The one matrix of a stack that it lies in, if there is such a one."""
        if len(self.whole) != 3:
            return None
        size = math.prod(self.whole[1:])
        first = self.storage_offset()
        last = first + sum(
            (n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True)
        )
        return first // size if first // size == last // size else None

    def whole_matrices(self) -> tuple[Matrix, ...]:
        """Those that its last two axes show in full, perhaps transposed. There may be none."""
        if len(self.whole) > 3 or 1 in self.whole[-2:]:
            return ()
        rows, columns = self.whole[-2:]
        axes = sorted(zip(self.stride()[-2:], self.shape[-2:], strict=True))
        if axes != [(1, columns), (columns, rows)] or self.storage_offset() % (rows * columns):
            return ()
        if self.ndim == 2 or len(self) == 1 or self.stride(0) == 0:
            return (Matrix(self.parameter, self.only_expert()),)
        if (len(self), self.stride(0)) == (self.whole[0], rows * columns):
            return tuple(Matrix(self.parameter, expert) for expert in range(len(self)))
        return ()

    def _viewed_as(self, view: torch.Tensor) -> "Streamed":
        return Streamed(self.supplier, self.parameter, self.whole, view)


def is_view(operator: Any) -> bool:
    return operator.is_view or operator is torch.ops.aten._unsafe_view.default
