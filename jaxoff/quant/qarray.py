"""The quantized leaf."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.quant.grid import Latent, Scheme, min_max, nearest_code, per_row, storable_scale
from jaxoff.quant.packing import pack, packed_rows, unpack


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class QArray:
    """An [in, out] matrix on an integer grid: `(code - zero_point) * scale`. A pytree of NumPy or JAX arrays.

    Attributes:
        codes: uint32 [ceil(in * bits / 32), out], a little-endian bit stream down each column.
        scales: [groups, out], in a float dtype. They may be negative.
        zero_points: uint8 [groups, out], or None on a symmetric grid, whose zero point is 2**(bits - 1).
        group_size: rows that share a scale, or None for one scale per output channel.
    """

    codes: Any
    scales: Any
    zero_points: Any
    shape: tuple[int, int] = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    group_size: int | None = field(metadata={"static": True})

    @property
    def symmetric(self) -> bool:
        return self.zero_points is None

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.symmetric, self.scales.dtype.name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def is_well_formed(self) -> bool:
        """A `tree.map` meant for weights, such as a cast, also reaches the codes."""
        actual, expected = jax.tree.leaves(self), jax.tree.leaves(abstract_qarray(self.shape, self.scheme))
        alike = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(actual, expected, strict=True))
        return alike and jnp.issubdtype(self.scales.dtype, jnp.floating)

    def unpacked(self) -> jax.Array:
        """The codes as uint8 [in, out]."""
        return unpack(self.codes, self.bits, self.shape[0])

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The matrix in float32. A narrower dtype would move it off its grid."""
        rows = self.shape[0]
        zero = 2 ** (self.bits - 1) if self.symmetric else per_row(self.zero_points, rows)
        return (self.unpacked().astype(jnp.float32) - zero) * per_row(self.scales.astype(jnp.float32), rows)

    def __repr__(self) -> str:
        grouping = f"group_size={self.group_size}, symmetric={self.symmetric}"
        return f"QArray(shape={self.shape}, bits={self.bits}, {grouping})"


def is_quantized(leaf: object) -> bool:
    return isinstance(leaf, QArray)


def dense(tree: Any) -> Any:
    """`tree` with every `QArray` dequantized."""
    return jax.tree.map(lambda leaf: leaf.dequantize() if is_quantized(leaf) else leaf, tree, is_leaf=is_quantized)


@partial(jax.jit, static_argnames="scheme")
def pack_latent(latent: Latent, scheme: Scheme) -> QArray:
    """The `QArray` whose weights are `fake_quant(latent, scheme)`."""
    rows, columns = latent.steps.shape
    zero = nearest_code(latent.zero, scheme)
    return QArray(
        codes=pack(nearest_code(latent.steps, scheme, per_row(zero, rows)), scheme.bits),
        scales=storable_scale(latent.scale, scheme).astype(scheme.scale_dtype),
        zero_points=None if scheme.symmetric else zero.astype(jnp.uint8),
        shape=(rows, columns),
        bits=scheme.bits,
        group_size=scheme.group_size,
    )


@partial(jax.jit, static_argnames="scheme")
def round_to_nearest(weight: jax.Array, scheme: Scheme) -> QArray:
    return pack_latent(min_max(weight, scheme), scheme)


def abstract_qarray(shape: tuple[int, ...], scheme: Scheme) -> QArray:
    """A `QArray` of shapes and dtypes only, for sizing."""
    rows, columns = shape
    per_group = partial(jax.ShapeDtypeStruct, (scheme.groups(rows), columns))
    return QArray(
        codes=jax.ShapeDtypeStruct((packed_rows(rows, scheme.bits), columns), jnp.uint32),
        scales=per_group(jnp.dtype(scheme.scale_dtype)),
        zero_points=None if scheme.symmetric else per_group(jnp.uint8),
        shape=(rows, columns),
        bits=scheme.bits,
        group_size=scheme.group_size,
    )
