"""What supplies a model's `Streamed` weights: from the checkpoint, or from quantized kernels.

JAX makes the products with them, in the arithmetic that the built-in families have.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import jax
import numpy as np
import torch
from jax.typing import DTypeLike
from torch.utils._pytree import tree_map_only

from jaxoff.core.compute import Compute
from jaxoff.quant.matmul import product, transposed_copy
from jaxoff.quant.qarray import QArray
from jaxoff.runtime.tiers import read_in, to_device
from jaxoff_torch.engine.arrays import to_jax, to_torch, torch_device, usual_count
from jaxoff_torch.engine.checkpoint import Checkpoint, Matrix
from jaxoff_torch.engine.products import Product, product_in
from jaxoff_torch.engine.streamed import Streamed
from jaxoff_torch.tensors import as_torch


class Quantized(Protocol):
    def __contains__(self, matrix: Matrix) -> bool: ...

    def as_stored(self, matrix: Matrix) -> QArray:
        """Its kernel, with the axes of the matrix."""


@dataclass
class Supply:
    """How the weights are supplied for a while.

    Attributes:
        compute: of the products. With None, PyTorch makes them itself.
        room: the bytes that the weights which were read last may keep on the device.
        quantized: the matrices that are not the checkpoint's.
        watch: sees each product.
    """

    compute: Compute | None
    room: float
    quantized: Quantized | None = None
    watch: Callable[[Product], None] | None = None


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.device = torch_device()
        self.supply = Supply(None, room=0)
        self._checkpoint = checkpoint
        self._kept: OrderedDict[Hashable, Any] = OrderedDict()
        self._kept_bytes = 0

    def streamed(self, parameter: str) -> Streamed:
        shape = self._checkpoint.shapes[parameter]
        return Streamed(self, parameter, shape, torch.empty(shape, device="meta"))

    @contextmanager
    def supplied(self, supply: Supply) -> Iterator[Supply]:
        self.supply = supply
        try:
            yield supply
        finally:
            self.supply = Supply(None, room=0)
            self.forget()

    def forget(self) -> None:
        self._kept.clear()
        self._kept_bytes = 0

    def run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        found = product_in(operator, args, kwargs)
        if found is not None and self.supply.watch is not None:
            self.supply.watch(found)
        if found is not None and self.supply.compute is not None:
            found = found._replace(bias=tree_map_only(Streamed, self._values, found.bias))
            return found.result([self._multiply(found, matrix) for matrix in found.matrices])
        if operator is torch.ops.aten.embedding.default and self._can_look_up(*args[:2]):
            return self._look_up(*args[:2])
        args, kwargs = tree_map_only(Streamed, self._values, (args, kwargs))
        return operator(*args, **kwargs)

    def exact(self, matrix: Matrix, transposed: bool, dtype: DTypeLike) -> jax.Array:
        """The checkpoint's values, on JAX's device."""
        return _laid_out(to_device(self._checkpoint.read(matrix)), transposed, dtype)

    def _multiply(self, found: Product, matrix: Matrix) -> torch.Tensor:
        compute = self.supply.compute
        assert compute is not None
        rows = found.rows(matrix)
        form = matrix, found.sums_last_axis, compute.dtype
        weight = self._keep(matrix, form, partial(self._array, *form))
        result = _product(to_jax(rows, usual_count(len(rows))), weight, compute)
        return to_torch(result, self.device)[: len(rows)]

    def _array(self, matrix: Matrix, transposed: bool, dtype: DTypeLike) -> jax.Array:
        quantized = self.supply.quantized
        if quantized is None or matrix not in quantized:
            return self.exact(matrix, transposed, dtype)
        return _laid_out(read_in(to_device, quantized.as_stored(matrix)), transposed, dtype)

    def _values(self, streamed: Streamed) -> torch.Tensor:
        expert = streamed.only_expert()
        offset = streamed.storage_offset() - (expert or 0) * math.prod(streamed.whole[1:])
        matrix = Matrix(streamed.parameter, expert)
        if expert is None and self._is_quantized(Matrix(streamed.parameter, 0)):
            experts = range(streamed.whole[0])
            whole = torch.stack([self._tensor(matrix._replace(expert=each)) for each in experts])
        else:
            whole = self._keep(matrix, "tensor", partial(self._tensor, matrix))
        return whole.as_strided(streamed.shape, streamed.stride(), offset)

    def _tensor(self, matrix: Matrix) -> torch.Tensor:
        if self._is_quantized(matrix):
            return to_torch(self._array(matrix, False, np.float32), self.device).contiguous()
        return as_torch(self._checkpoint.read(matrix)).to(self.device, torch.float32)

    def _can_look_up(self, table: Any, tokens: torch.Tensor) -> bool:
        """A table that there is no room to keep is read by rows."""
        return (
            isinstance(table, Streamed)
            and tuple(table.shape) == table.whole
            and table.is_contiguous()
            and table.nbytes > self.supply.room / 2
            and tokens.numel() > 0
            and self._checkpoint.is_as_stored(table.parameter)
            and not self._is_quantized(Matrix(table.parameter))
        )

    def _look_up(self, table: Streamed, tokens: torch.Tensor) -> torch.Tensor:
        rows, places = tokens.unique(return_inverse=True)
        if rows[0] < 0 or rows[-1] >= len(table):
            raise IndexError(f"{table.parameter} has no row for {rows[0]} or {rows[-1]}")
        values = self._checkpoint.read_rows(table.parameter, rows.cpu().numpy())
        return as_torch(values).to(self.device, torch.float32)[places]

    def _is_quantized(self, matrix: Matrix) -> bool:
        return self.supply.quantized is not None and matrix in self.supply.quantized

    def _keep(self, matrix: Matrix, form: Hashable, make: Callable[[], Any]) -> Any:
        """What was used longest ago leaves first. The newest stays, however large it is."""
        key = matrix, self._is_quantized(matrix), form
        if key not in self._kept:
            self._kept[key] = make()
            self._kept_bytes += self._kept[key].nbytes
        self._kept.move_to_end(key)
        while self._kept_bytes > self.supply.room and len(self._kept) > 1:
            self._kept_bytes -= self._kept.popitem(last=False)[1].nbytes
        return self._kept[key]


_product = jax.jit(product, static_argnums=2)


@partial(jax.jit, static_argnums=(1, 2))
def _laid_out(weight: jax.Array | QArray, transposed: bool, dtype: DTypeLike) -> jax.Array:
    values = (weight.dequantize() if isinstance(weight, QArray) else weight).astype(dtype)
    return transposed_copy(values) if transposed else values
