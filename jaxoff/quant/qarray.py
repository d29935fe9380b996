"""The quantized leaf."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import serialization
from jax.ad_checkpoint import checkpoint_name

from jaxoff.core.errors import JaxoffError
from jaxoff.quant.flax_state import from_state, to_state
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid, Latent, Parts
from jaxoff.quant.grids.published import PublishedEncoding
from jaxoff.quant.packing import unpack
from jaxoff.quant.unboxing import SelfUnboxing

_COMMON_PARTS = ("codes", "scales", "zero_points")
_DEFAULT_KIND = "int"  # Stored descriptions leave this kind out.
_CHILDREN = (*_COMMON_PARTS, "extras")
# In a jaxpr, the dense weights are named so, and then by their layout.
UNPACKED = "jaxoff.unpacked:"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, repr=False, eq=False)
class QArray(SelfUnboxing):
    """Weights on a grid. On the integer grid they are `(code - zero_point) * scale`. A pytree of
    NumPy or JAX arrays.

    They are stored as an [in, out] matrix, whatever their `shape`. In a stack of layers, the parts
    have the stack's axes before those two, so `scan` and `vmap` take it apart. To `jax.numpy` and
    Flax it is a float32 array.

    Attributes:
        codes: uint32 [ceil(in * bits / 32), out], a little-endian bit stream down each column.
        scales: [groups, out], in a float dtype. They may be negative.
        zero_points: uint8 [groups, out], or None on a symmetric grid, whose zero point is 2**(bits
            - 1).
        group_size: rows that share a scale, or None for one scale per output channel.
        activation_bits: 8 or 4 if the layer's inputs are quantized too.
        input_axes: those of `shape` that make up the matrix's rows.
        kind, extras: the grid's name, and any further parts that it stores. `dequantize` reads
            every kind.
    """

    codes: Any
    scales: Any
    zero_points: Any
    shape: tuple[int, ...] = field()
    bits: int
    group_size: int | None
    activation_bits: int | None = None
    input_axes: tuple[int, ...] = (0,)
    kind: str = _DEFAULT_KIND
    extras: Parts = field(default_factory=dict)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """The static part is one layer's, so a stack and its slices have the same structure."""
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _CHILDREN]
        depth = len(self.stack)
        axes = tuple(axis - depth for axis in self.input_axes)
        shape = tuple(self.shape[depth:])
        return children, (shape, self.bits, self.group_size, self.activation_bits, axes, self.kind)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Iterable[Any]) -> "QArray":
        codes, scales, zero_points, extras = children
        shape, bits, group_size, activation_bits, axes, kind = static
        stack = _stack_of(codes)
        axes = tuple(axis + len(stack) for axis in axes)
        return cls(
            codes,
            scales,
            zero_points,
            stack + shape,
            bits,
            group_size,
            activation_bits,
            axes,
            kind,
            extras,
        )

    @classmethod
    def from_parts(cls, parts: Parts, shape: Any, **layout: Any) -> "QArray":
        """The inverse of `parts` and `layout`."""
        extras = {name: part for name, part in parts.items() if name not in _COMMON_PARTS}
        return cls(
            parts["codes"],
            parts["scales"],
            parts.get("zero_points"),
            tuple(shape),
            extras=extras,
            **layout,
        )

    @classmethod
    def on_grid(cls, parts: Parts, shape: tuple[int, ...], grid: Grid) -> "QArray":
        layout = {
            "bits": grid.bits,
            "group_size": grid.group_size,
            "activation_bits": grid.activation_bits,
        }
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
    def stack(self) -> tuple[int, ...]:
        """The leading axes of `shape` that the parts have too."""
        return _stack_of(self.codes)

    @property
    def rows(self) -> int:
        return math.prod(self.shape[axis] for axis in self.input_axes)

    @property
    def T(self) -> Any:
        """Of a matrix, a `QArray` with the same codes."""
        if self.ndim != 2 or len(self.input_axes) != 1:
            return self.transpose()
        return replace(self, shape=self.shape[::-1], input_axes=(1 - self.input_axes[0],))

    def with_parts(self, parts: Parts) -> "QArray":
        """A copy with `parts` in place of its own parts of those names."""
        return self.from_parts(self.parts | parts, input_axes=self.input_axes, **self.layout)

    def columns(self, chosen: Any) -> "QArray":
        """Some columns of a matrix, as [in, chosen]. `chosen` is a slice or indices."""
        part = jax.tree.map(lambda array: array[:, chosen], self)
        return replace(part, shape=(self.rows, part.codes.shape[1]), input_axes=(0,))

    def as_matrix(self) -> "QArray":
        """The same codes as [in, out]. A stack's layers come side by side."""
        depth = len(self.stack)

        def side_by_side(part: Any) -> Any:
            return part.transpose(depth, *range(depth), depth + 1).reshape(part.shape[depth], -1)

        parts = jax.tree.map(side_by_side, self) if depth else self
        return replace(parts, shape=(self.rows, self.size // self.rows), input_axes=(0,))

    def reshape_parts(
        self, shape: tuple[int, ...], input_axes: tuple[int, ...], depth: int = 0
    ) -> "QArray":
        """The inverse of `as_matrix`. The first `depth` axes become a stack."""

        def stacked(part: Any) -> Any:
            by_layer = part.reshape(len(part), *shape[:depth], -1)
            return by_layer.transpose(*range(1, depth + 1), 0, depth + 1)

        return replace(jax.tree.map(stacked, self), shape=tuple(shape), input_axes=input_axes)

    @property
    def symmetric(self) -> bool:
        return self.zero_points is None and "offsets" not in self.extras

    @property
    def grid(self) -> Grid:
        scale_dtype = self.scales.dtype.name
        return GRIDS[self.kind](
            self.bits, self.group_size, self.symmetric, scale_dtype, self.activation_bits
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(self))

    def is_well_formed(self) -> bool:
        """A `tree.map` meant for weights, such as a cast, also reaches the codes."""
        stack = self.stack
        if self.kind not in GRIDS or self.shape[: len(stack)] != stack:
            return False
        if not set(self.input_axes) <= set(range(len(stack), self.ndim)):
            return False
        arrays = (self.codes, self.scales, *jax.tree.leaves(self))
        if not all(hasattr(array, "dtype") for array in arrays):
            return False
        if not jnp.issubdtype(self.scales.dtype, jnp.floating):
            return False
        if self.rows % (self.group_size or 1) and not is_published(self):
            return False
        columns = self.size // self.rows // math.prod(stack)
        expected = _present(abstract_qarray((self.rows, columns), self.grid).parts)
        found = {name: (part.shape, part.dtype) for name, part in _present(self.parts).items()}
        return found == {name: (stack + part.shape, part.dtype) for name, part in expected.items()}

    def check(self, name: str = "a QArray") -> None:
        if not self.is_well_formed():
            parts = ", ".join(
                f"{key} {getattr(part, 'dtype', type(part).__name__)}{list(np.shape(part))}"
                for key, part in _present(self.parts).items()
            )
            raise JaxoffError(
                f"The parts of {name} ({parts}) do not fit its grid: {self.kind}, {self.bits} "
                f"bits, group_size {self.group_size}, for the shape {self.shape}. Did a tree.map "
                "cast them, or a scan slice what is no stack of layers? To cast a model, "
                "dequantize it first."
            )

    def unpacked(self) -> jax.Array:
        """The codes as uint8 [in, out]."""
        return unpack(self.as_matrix().codes, self.bits, self.rows)

    @jax.jit
    def dequantize(self) -> jax.Array:
        """The weights in float32. A narrower dtype would move them off their grid."""
        self.check()
        if self.stack:
            return jax.vmap(QArray.dequantize)(self)
        return from_matrix(self.grid.decode(self.parts, self.rows), self.shape, self.input_axes)

    def __jax_array__(self) -> jax.Array:
        """The name lets `keep_packed` find the parts again."""
        present = [
            name for name in (*_COMMON_PARTS, *sorted(self.extras)) if self.parts[name] is not None
        ]
        layout = self.layout | {"input_axes": self.input_axes, "parts": present}
        return checkpoint_name(self.dequantize(), UNPACKED + json.dumps(layout, default=int))

    def __getitem__(self, index: Any) -> Any:
        """All of it, which is how NNX reads a variable, and one layer of a stack stay packed."""
        if index is ...:
            return self
        if not self.stack or not _is_one_integer(index):
            return self.__jax_array__()[index]
        if isinstance(index, int):
            return jax.tree.map(lambda part: part[index], self)
        # A NumPy array cannot be indexed by a traced one.
        return jax.tree.map(lambda part: jnp.asarray(part)[index], self)

    def __iter__(self) -> Iterator[Any]:
        if self.stack:
            return (self[index] for index in range(len(self)))
        return iter(self.__jax_array__())

    def __repr__(self) -> str:
        if self.kind != _DEFAULT_KIND:
            return f"QArray(shape={self.shape}, grid={str(self.grid)!r})"
        grouping = f"group_size={self.group_size}, symmetric={self.symmetric}"
        return f"QArray(shape={self.shape}, bits={self.bits}, {grouping})"


serialization.register_serialization_state(QArray, to_state, from_state)


def _stack_of(codes: Any) -> tuple[int, ...]:
    """The axes before a matrix's two. What is no array, such as a sharding, has none."""
    return tuple(getattr(codes, "shape", ())[:-2])


def _present(parts: Parts) -> Parts:
    return {name: part for name, part in parts.items() if part is not None}


def _is_one_integer(index: Any) -> bool:
    return jnp.issubdtype(getattr(index, "dtype", type(index)), jnp.integer) and not np.ndim(index)


def to_matrix(weights: Any, input_axes: tuple[int, ...]) -> Any:
    inputs_first = weights.transpose(_inputs_first(weights.ndim, input_axes))
    return inputs_first.reshape(math.prod(inputs_first.shape[: len(input_axes)]), -1)


def from_matrix(matrix: Any, shape: tuple[int, ...], input_axes: tuple[int, ...]) -> Any:
    order = _inputs_first(len(shape), input_axes)
    inputs_first = matrix.reshape([shape[axis] for axis in order])
    return inputs_first.transpose([order.index(axis) for axis in range(len(shape))])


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
        if is_quantized(leaf):
            arrays |= {name + separator + key: part for key, part in _present(leaf.parts).items()}
        elif leaf is not None:
            arrays[name] = leaf
    return arrays


def describe_grid(grid: Grid) -> dict[str, Any]:
    """The grid as JSON values, which name journals and stand in checkpoints."""
    return asdict(grid) | _kind_entry(grid)


def grid_from_description(kind: str = _DEFAULT_KIND, **fields: Any) -> Grid:
    return GRIDS[kind](**fields)


def _kind_entry(holder: Grid | QArray) -> dict[str, str]:
    if holder.kind == _DEFAULT_KIND:
        return {}
    return {"kind": holder.kind}
