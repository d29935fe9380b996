"""The matrix products among PyTorch's operators, as they reach a weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxoff_torch.engine.checkpoint import Matrix
from jaxoff_torch.engine.streamed import Streamed

aten = torch.ops.aten


class Product(NamedTuple):
    """Activations times one matrix, or times each expert of a stack.

    Attributes:
        operand: the activations as the operator got them.
        sums_last_axis: of the matrix as it lies in its parameter. A `Linear` does so going
            forward, and sums the other axis going backward.
        is_flipped: the matrix stands on the left.
    """

    matrices: tuple[Matrix, ...]
    operand: torch.Tensor
    sums_last_axis: bool
    is_flipped: bool
    bias: torch.Tensor | None

    def rows(self, matrix: Matrix) -> torch.Tensor:
        """[tokens, summed]: what that one of the `matrices` is multiplied by."""
        operand = self.operand.mT if self.is_flipped else self.operand
        if len(self.matrices) > 1:
            return operand[matrix.expert]
        return operand.flatten(0, -2)

    def result(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """The operator's, from each matrix's product with its `rows`."""
        operand = self.operand.mT if self.is_flipped else self.operand
        # This copy has memory of PyTorch's own, which the model may write to.
        result = torch.cat(list(parts)).reshape(*operand.shape[:-1], parts[0].shape[-1])
        if self.is_flipped:
            result = result.mT.contiguous()
        return result if self.bias is None else result.add_(self.bias)


def product_in(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Product | None:
    """None for any other operator, and for one that reads only a part of a matrix."""
    bias = None
    if operator is aten.addmm.default and not kwargs:
        bias, *args = args
    elif operator not in (aten.mm.default, aten.bmm.default):
        return None
    left, right = args
    is_flipped = isinstance(left, Streamed)
    if is_flipped == isinstance(right, Streamed):
        return None
    weight, operand = (left, right) if is_flipped else (right, left)
    matrices = weight.whole_matrices()
    if not matrices or operand.dtype != torch.float32:
        return None
    summed_stride = weight.stride(-1 if is_flipped else -2)
    return Product(matrices, operand, summed_stride == 1, is_flipped, bias)
