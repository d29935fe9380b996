"""The quantized leaf."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import serialization

from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid, Latent, Parts
from jaxoff.quant.grids.published import PublishedEncoding
from jaxoff.quant.packing import unpack

_COMMON_PARTS = ("codes", "scales", "zero_points")
_FIRST_KIND = "int"  # stored descriptions name any other
_STATE_VERSION = 1  # of what `flax.serialization` stores


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False, eq=False)
class QArray:
    """Weights on a grid. On the integer grid they are `(code - zero_point) * scale`. A pytree of NumPy or JAX arrays.

    They are stored as an [in, out] matrix, whatever their `shape`.

    Attributes:
        codes: uint32 [ceil(in * bits / 32), out], a little-endian bit stream down each column.
        scales: [groups, out], in a float dtype. They may be negative.
        zero_points: uint8 [groups, out], or None on a symmetric grid, whose zero point is 2**(bits - 1).
        group_size: rows that share a scale, or None for one scale per output channel.
        activation_bits: 8 or 4 if the layer's inputs are quantized too.
        input_axes: those of `shape` that make up the matrix's rows.
        kind, extras: the grid's name, and any further parts that it stores. `dequantize` reads every kind.
    """

    codes: Any
    scales: Any
    zero_points: Any
    shape: tuple[int, ...] = field(metadata={"static": True})
    bits: int = field(metadata={"static": True})
    group_size: int | None = field(metadata={"static": True})
    activation_bits: int | None = field(default=None, metadata={"static": True})
    input_axes: tuple[int, ...] = field(default=(0,), metadata={"static": True})
    kind: str = field(default=_FIRST_KIND, metadata={"static": True})
    extras: Parts = field(default_factory=dict)

    @classmethod
    def from_parts(cls, parts: Parts, shape: Any, **layout: Any) -> "QArray":
        """The inverse of `parts` and `layout`."""
        extras = {name: part for name, part in parts.items() if name not in _COMMON_PARTS}
        return cls(parts["codes"], parts["scales"], parts.get("zero_points"), tuple(shape), extras=extras, **layout)

    @classmethod
    def on_grid(cls, parts: Parts, shape: tuple[int, ...], grid: Grid) -> "QArray":
        layout = {"bits": grid.bits, "group_size": grid.group_size, "activation_bits": grid.activation_bits}
        return cls.from_parts(parts, shape, kind=grid.kind, **layout)

    @property
    def parts(self) -> Parts:
        """Its arrays, by the names under which every format of ours stores them."""
        return {name: getattr(self, name) for name in _COMMON_PARTS} | self.extras

    @property
    def layout(self) -> dict[str, Any]:
        """What the parts of a matrix do not say of themselves, as JSON values."""
        names = ("shape", "bits", "group_size", "activation_bits")
        return {name: getattr(self, name) for name in names} | _kind_entry(self)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.input_axes)

    @property
    def T(self) -> "QArray":
        """The same codes, standing for the transpose of a matrix."""
        return replace(self, shape=self.shape[::-1], input_axes=(1 - self.input_axes[0],))

    def with_parts(self, parts: Parts) -> "QArray":
        """With these in place of some of its own."""
        return self.from_parts(self.parts | parts, input_axes=self.input_axes, **self.layout)

    def columns(self, chosen: Any) -> "QArray":
        """[in, chosen], of a matrix. `chosen` is a slice or indices."""
        part = jax.tree.map(lambda array: array[:, chosen], self)
        return replace(part, shape=(self.rows, part.codes.shape[1]), input_axes=(0,))

    @property
    def symmetric(self) -> bool:
        return self.zero_points is None and "offsets" not in self.extras

    @property
    def grid(self) -> Grid:
        scale_dtype = self.scales.dtype.name
        return GRIDS[self.kind](self.bits, self.group_size, self.symmetric, scale_dtype, self.activation_bits)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def is_well_formed(self) -> bool:
        """A `tree.map` meant for weights, such as a cast, also reaches the codes."""
        abstract = abstract_qarray((self.rows, self.size // self.rows), self.grid)
        actual, expected = jax.tree.leaves(self), jax.tree.leaves(abstract)
        alike = len(actual) == len(expected) and all(
            (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in zip(actual, expected, strict=True)
        )
        return alike and jnp.issubdtype(self.scales.dtype, jnp.floating)

    def unpacked(self) -> jax.Array:
        """The codes as uint8 [in, out]."""
        return unpack(self.codes, self.bits, self.rows)

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The weights in float32. A narrower dtype would move them off their grid."""
        if self.codes.ndim > 2:  # a stack of experts, inside a walk
            return jax.vmap(QArray.dequantize)(self)
        return from_matrix(self.grid.decode(self.parts, self.rows), self.shape, self.input_axes)

    def __repr__(self) -> str:
        if self.kind != _FIRST_KIND:
            return f"QArray(shape={self.shape}, grid={str(self.grid)!r})"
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


def is_published(leaf: object) -> bool:
    """Whether it is in an encoding such as FP8, and so counts as full precision."""
    return isinstance(leaf, QArray) and issubclass(GRIDS[leaf.kind], PublishedEncoding)


@partial(jax.jit, static_argnames="grid")
def pack_latent(latent: Latent, grid: Grid) -> QArray:
    return QArray.on_grid(grid.encode(latent), latent.steps.shape, grid)


@partial(jax.jit, static_argnames="grid")
def plain_latent(weight: jax.Array, grid: Grid) -> Latent:
    """Round-to-nearest's start."""
    weight = weight.astype(jnp.float32)
    return Latent.of(weight, grid.cover(weight))


@partial(jax.jit, static_argnames="grid")
def round_to_nearest(weight: jax.Array, grid: Grid) -> QArray:
    return pack_latent(plain_latent(weight, grid), grid)


@cache
def abstract_qarray(shape: tuple[int, ...], grid: Grid) -> QArray:
    """A `QArray` of shapes and dtypes only, for sizing."""
    return QArray.on_grid(grid.part_shapes(*shape), shape, grid)


def split_parts(leaves: Mapping[str, Any], separator: str) -> dict[str, Any]:
    """Arrays alone: each `QArray` gives way to its parts, named after it."""
    arrays: dict[str, Any] = {}
    for name, leaf in leaves.items():
        own = {name + separator + key: part for key, part in leaf.parts.items()} if is_quantized(leaf) else {name: leaf}
        arrays |= {key: array for key, array in own.items() if array is not None}
    return arrays


def describe_grid(grid: Grid) -> dict[str, Any]:
    """As JSON values, which name journals and stand in checkpoints."""
    return asdict(grid) | _kind_entry(grid)


def grid_from_description(kind: str = _FIRST_KIND, **fields: Any) -> Grid:
    return GRIDS[kind](**fields)


def _kind_entry(holder: Grid | QArray) -> dict[str, str]:
    return {} if holder.kind == _FIRST_KIND else {"kind": holder.kind}


def _state_header(leaf: QArray) -> str:
    shape, *rest = leaf.layout.values()
    return json.dumps([_STATE_VERSION, shape, leaf.input_axes, *rest])


def _from_state(template: QArray, state: Any) -> QArray:
    if not isinstance(state, dict) or state.get("grid") != _state_header(template):
        raise ValueError(f"The stored leaf is not a {template!r}. Make the template with the same Config.")
    parts = {name: state[name] for name in template.parts}
    return QArray.from_parts(parts, input_axes=template.input_axes, **template.layout)


serialization.register_serialization_state(QArray, lambda leaf: leaf.parts | {"grid": _state_header(leaf)}, _from_state)
