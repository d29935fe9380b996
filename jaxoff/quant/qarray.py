"""The quantized leaf."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, serialization
from flax.core.meta import AxisMetadata
from jax.ad_checkpoint import checkpoint_name

from jaxoff.core.errors import JaxoffError
from jaxoff.quant.array_like import ArrayLike
from jaxoff.quant.grids import GRIDS
from jaxoff.quant.grids.base import Grid, Latent, Parts
from jaxoff.quant.grids.published import PublishedEncoding
from jaxoff.quant.packing import unpack

_COMMON_PARTS = ("codes", "scales", "zero_points")
_FIRST_KIND = "int"  # stored descriptions name any other
_STATE_VERSION = 1  # of what `flax.serialization` stores
_CHILDREN = (*_COMMON_PARTS, "extras")
# In a jaxpr, the dense weights are named so, and then by their layout.
UNPACKED = "jaxoff.unpacked:"


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, repr=False, eq=False)
class QArray(ArrayLike, AxisMetadata):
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
    kind: str = _FIRST_KIND
    extras: Parts = field(default_factory=dict)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        """The static part is one layer's, so that a stack and its slices have the
        same structure.
        """
        children = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _CHILDREN]
        depth = len(self.stack)
        axes = tuple(axis - depth for axis in self.input_axes)
        return children, (
            tuple(self.shape[depth:]),
            self.bits,
            self.group_size,
            self.activation_bits,
            axes,
            self.kind,
        )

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
        """With these in place of some of its own."""
        return self.from_parts(self.parts | parts, input_axes=self.input_axes, **self.layout)

    def columns(self, chosen: Any) -> "QArray":
        """[in, chosen], of a matrix. `chosen` is a slice or indices."""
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
            return part.reshape(len(part), *shape[:depth], -1).transpose(
                *range(1, depth + 1), 0, depth + 1
            )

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
        axes = set(self.input_axes)
        if (
            self.kind not in GRIDS
            or self.shape[: len(stack)] != stack
            or not axes <= set(range(len(stack), self.ndim))
            or not all(
                hasattr(part, "dtype") for part in (self.codes, self.scales, *jax.tree.leaves(self))
            )
            or not jnp.issubdtype(self.scales.dtype, jnp.floating)
            or (self.rows % (self.group_size or 1) and not is_published(self))
        ):
            return False
        abstract = abstract_qarray(
            (self.rows, self.size // self.rows // math.prod(stack)), self.grid
        )
        actual = {
            name: (part.shape, part.dtype) for name, part in self.parts.items() if part is not None
        }
        return actual == {
            name: (stack + x.shape, x.dtype) for name, x in abstract.parts.items() if x is not None
        }

    def check(self, name: str = "a QArray") -> None:
        if not self.is_well_formed():
            parts = ", ".join(
                f"{key} {getattr(part, 'dtype', type(part).__name__)}{list(np.shape(part))}"
                for key, part in self.parts.items()
                if part is not None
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
        if (
            self.stack
            and jnp.issubdtype(getattr(index, "dtype", type(index)), jnp.integer)
            and not np.ndim(index)
        ):
            return jax.tree.map(
                itemgetter(index) if isinstance(index, int) else lambda x: jnp.asarray(x)[index],
                self,
            )
        return self.__jax_array__()[index]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self))) if self.stack else iter(self.__jax_array__())

    # Linen compares the shape of a parameter's first array with its layer's, unless the parameter
    # unboxes itself.
    def unbox(self) -> Any:
        """Dense for a Linen module that is running.

        Elsewhere `nn.unbox` is meant for other boxes, and leaves it.
        """
        return (
            _Unboxed(self)
            if linen.module._context.module_stack[-1] is None
            else self.__jax_array__()
        )

    def replace_boxed(self, val: Any) -> Any:
        return val

    def add_axis(self, index: int, params: Any) -> "QArray":
        return self

    remove_axis = add_axis

    def __repr__(self) -> str:
        if self.kind != _FIRST_KIND:
            return f"QArray(shape={self.shape}, grid={str(self.grid)!r})"
        grouping = f"group_size={self.group_size}, symmetric={self.symmetric}"
        return f"QArray(shape={self.shape}, bits={self.bits}, {grouping})"


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True)
class _Unboxed:
    """Flax unboxes a result again, by a `tree.map`.

    That finds no box in this, and rebuilds it as the `QArray`.
    """

    leaf: QArray

    def tree_flatten(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self.leaf)

    @classmethod
    def tree_unflatten(cls, structure: Any, parts: Iterable[Any]) -> QArray:
        return jax.tree.unflatten(structure, parts)


def _stack_of(codes: Any) -> tuple[int, ...]:
    """Empty too for what is no array, such as a sharding."""
    return tuple(getattr(codes, "shape", ())[:-2])


def to_matrix(weights: Any, input_axes: tuple[int, ...]) -> Any:
    inputs_first = weights.transpose(_inputs_first(weights.ndim, input_axes))
    return inputs_first.reshape(math.prod(inputs_first.shape[: len(input_axes)]), -1)


def from_matrix(matrix: Any, shape: tuple[int, ...], input_axes: tuple[int, ...]) -> Any:
    order = _inputs_first(len(shape), input_axes)
    return matrix.reshape([shape[axis] for axis in order]).transpose(
        [order.index(axis) for axis in range(len(shape))]
    )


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
        own = (
            {name + separator + key: part for key, part in leaf.parts.items()}
            if is_quantized(leaf)
            else {name: leaf}
        )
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


def _to_state(leaf: QArray) -> dict[str, Any]:
    leaf.check()
    return leaf.as_matrix().parts | {"grid": _state_header(leaf)}


def _from_state(template: QArray, state: Any) -> QArray:
    header = json.loads(state.get("grid", "[]")) if isinstance(state, dict) else []
    depth = len(template.stack)
    # The first release guessed some axes otherwise.
    if len(header) > 4 and tuple(header[2]) != template.input_axes:
        template = replace(template, input_axes=tuple(header[2]), group_size=header[4])
        depth = 0
    if json.dumps(header) != _state_header(template):
        raise ValueError(
            f"The stored leaf is not a {template!r}. Make the template with the same Config."
        )
    matrix = QArray.from_parts({name: state[name] for name in template.parts}, **template.layout)
    leaf = matrix.reshape_parts(template.shape, template.input_axes, depth)
    leaf.check("the stored leaf")
    return leaf


serialization.register_serialization_state(QArray, _to_state, _from_state)
