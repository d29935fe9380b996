"""The quantized leaf."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from jaxoff.quant.grid import Latent, Scheme, expand_groups, min_max, nearest_code, storable_scale
from jaxoff.quant.packing import pack, packed_rows, unpack

_STATE_VERSION = 1  # of what `flax.serialization` stores


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class QArray:
    """Weights on an integer grid: `(code - zero_point) * scale`. A pytree of NumPy or JAX arrays.

    They are stored as an [in, out] matrix, whatever their `shape`.

    Attributes:
        codes: uint32 [ceil(in * bits / 32), out], a little-endian bit stream down each column.
        scales: [groups, out], in a float dtype. They may be negative.
        zero_points: uint8 [groups, out], or None on a symmetric grid, whose zero point is 2**(bits - 1).
        group_size: rows that share a scale, or None for one scale per output channel.
        activation_bits: 8 if the layer's inputs are quantized too, token by token.
        input_axes: those of `shape` that make up the matrix's rows.
    """

    codes: Any
    scales: Any
    zero_points: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    group_size: int | None = field(metadata={"static": True})
    activation_bits: int | None = field(default=None, metadata={"static": True})
    input_axes: tuple[int, ...] = field(default=(0,), metadata={"static": True})

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.input_axes)

    @property
    def T(self) -> "QArray":
        """The same codes, standing for the transpose of a matrix."""
        return replace(self, shape=self.shape[::-1], input_axes=(1 - self.input_axes[0],))

    def columns(self, chosen: Any) -> "QArray":
        """[in, chosen], of a matrix. `chosen` is a slice or indices."""
        part = jax.tree.map(lambda array: array[:, chosen], self)
        return replace(part, shape=(self.rows, part.codes.shape[1]), input_axes=(0,))

    @property
    def symmetric(self) -> bool:
        return self.zero_points is None

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.group_size, self.symmetric, self.scales.dtype.name, self.activation_bits)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def is_well_formed(self) -> bool:
        """A `tree.map` meant for weights, such as a cast, also reaches the codes."""
        actual, expected = (
            jax.tree.leaves(self),
            jax.tree.leaves(abstract_qarray((self.rows, self.size // self.rows), self.scheme)),
        )
        alike = all((a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(actual, expected, strict=True))
        return alike and jnp.issubdtype(self.scales.dtype, jnp.floating)

    def unpacked(self) -> jax.Array:
        """The codes as uint8 [in, out]."""
        return unpack(self.codes, self.bits, self.rows)

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The weights in float32. A narrower dtype would move them off their grid."""
        zero = 2 ** (self.bits - 1) if self.symmetric else expand_groups(self.zero_points, self.rows)
        matrix = (self.unpacked().astype(jnp.float32) - zero) * expand_groups(
            self.scales.astype(jnp.float32), self.rows
        )
        return from_matrix(matrix, self.shape, self.input_axes)

    def __repr__(self) -> str:
        grouping = f"group_size={self.group_size}, symmetric={self.symmetric}"
        return f"QArray(shape={self.shape}, bits={self.bits}, {grouping})"


def to_matrix(weights: Any, input_axes: tuple[int, ...]) -> Any:
    inputs_first = weights.transpose(_inputs_first(weights.ndim, input_axes))
    return inputs_first.reshape(math.prod(inputs_first.shape[: len(input_axes)]), -1)


def from_matrix(matrix: Any, shape: tuple[int, ...], input_axes: tuple[int, ...]) -> Any:
    order = _inputs_first(len(shape), input_axes)
    return matrix.reshape([shape[axis] for axis in order]).transpose([order.index(axis) for axis in range(len(shape))])


def _inputs_first(rank: int, input_axes: tuple[int, ...]) -> list[int]:
    return [*input_axes, *(axis for axis in range(rank) if axis not in input_axes)]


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
        codes=pack(nearest_code(latent.steps, scheme, expand_groups(zero, rows)), scheme.bits),
        scales=storable_scale(latent.scale, scheme).astype(scheme.scale_dtype),
        zero_points=None if scheme.symmetric else zero.astype(jnp.uint8),
        shape=(rows, columns),
        bits=scheme.bits,
        group_size=scheme.group_size,
        activation_bits=scheme.activation_bits,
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
        activation_bits=scheme.activation_bits,
    )


def _to_state(leaf: QArray) -> dict[str, Any]:
    return {"codes": leaf.codes, "scales": leaf.scales, "zero_points": leaf.zero_points, "grid": _grid_of(leaf)}


def _from_state(template: QArray, state: Any) -> QArray:
    if not isinstance(state, dict) or state.get("grid") != _grid_of(template):
        raise ValueError(f"The stored leaf is not a {template!r}. Make the template with the same Config.")
    return replace(template, codes=state["codes"], scales=state["scales"], zero_points=state["zero_points"])


def _grid_of(leaf: QArray) -> str:
    return json.dumps([_STATE_VERSION, leaf.shape, leaf.input_axes, leaf.bits, leaf.group_size, leaf.activation_bits])


serialization.register_serialization_state(QArray, _to_state, _from_state)
