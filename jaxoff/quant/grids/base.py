"""A grid says which numbers a weight may take. The algorithms and the byte counts know grids only
by this interface.

Weights are float32 [in, out]. A group is a run of rows in one column, which share a scale and a
zero point.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxoff.quant.rounding import round_to_dtype, round_tokens, straight_through

# The arrays that are stored, each [any, out]: "codes", "scales", "zero_points" unless symmetric,
# and a grid's own.
Parts = dict[str, Any]
# The part, if a grid has one, that is set from the peak of the layer's inputs.
INPUT_SCALE = "input_scale"


class Groups(NamedTuple):
    """What a grid fits to each group, in float32. It may store them otherwise, such as in two
    levels.
    """

    scale: jax.Array  # [groups, out]
    zero: jax.Array | None  # [groups, out], in units of the scale; None on a symmetric grid
    # The upper level, if there are two: arrays [any, out], which training leaves as they are.
    shared: Any = None


class Latent(NamedTuple):
    """A layer before rounding: what the solver returns and Block-AP trains."""

    steps: jax.Array  # [in, out], weight / scale
    groups: Groups

    @classmethod
    def of(cls, weight: jax.Array, groups: Groups) -> "Latent":
        return cls(weight / expand_groups(groups.scale, len(weight)), groups)


@dataclass(frozen=True)
class Encoding(ABC):
    """What it takes to read stored weights."""

    kind: ClassVar[str]

    bits: int
    group_size: int | None  # None: one scale per output channel
    symmetric: bool
    scale_dtype: str = "float32"
    activation_bits: int | None = None  # to which `matmul` rounds the layer's inputs

    @abstractmethod
    def part_shapes(self, rows: int, columns: int) -> Parts:
        """The shapes and dtypes of the parts of a matrix."""

    @abstractmethod
    def decode(self, parts: Parts, rows: int) -> jax.Array: ...

    def round_inputs(self, x: jax.Array, parts: Parts) -> jax.Array:
        """Round to `activation_bits` as its runtimes do. `parts` has INPUT_SCALE, once known."""
        return round_tokens(x, self.activation_bits or 8)

    def multiplies_packed(self, rows: int) -> bool:
        """Whether `multiply` spares the dense matrix."""
        return False

    def multiply(self, x: jax.Array, parts: Parts, on_cpu: bool) -> jax.Array:
        """`x @ decode(parts)` for one token, [in], in float32."""
        raise NotImplementedError


class Grid(Encoding):
    """What it takes to fit weights, as well as to read them."""

    # A named grid's bits, group size, symmetry and scale dtype. A dtype of None is the model's.
    standard_fields: ClassVar[tuple[int, int | None, bool, str | None]]
    other_group_sizes: ClassVar[tuple[int, ...]] = ()
    has_any_width: ClassVar[bool] = False  # `bits` is a choice, and no part of the kind.
    spacing: ClassVar[float] = 1  # About how far apart its points are, in units of the scale.
    input_bits: ClassVar[int | None] = None  # Its runtimes can round a layer's inputs to these.
    # Whether the scales are too far apart to be fitted to a group's weights.
    has_coarse_scales: ClassVar[bool] = False

    @classmethod
    def standard(cls, model_dtype: str = "float32") -> Self:
        bits, group_size, symmetric, scale_dtype = cls.standard_fields
        return cls(bits, group_size, symmetric, scale_dtype or model_dtype)

    @abstractmethod
    def cover(self, weight: jax.Array) -> Groups:
        """Plain rounding's groups, each of which spans its weights."""

    @abstractmethod
    def search(self, weight: jax.Array, importance: jax.Array) -> Groups:
        """The groups with the least squared rounding error, with rows weighted by `importance`,
        [in].
        """

    def search_roughly(self, weight: jax.Array, importance: jax.Array) -> Groups:
        """The annealing's start, which it refits at every step."""
        return self.search(weight, importance)

    @abstractmethod
    def project(
        self, weight: jax.Array, groups: Groups, importance: jax.Array
    ) -> tuple[jax.Array, Groups]:
        """Choose the nearest codes, and refit the groups to them.

        Returns the weights that result, and the groups.
        """

    def latent_at(self, weight: jax.Array, groups: Groups, importance: jax.Array) -> Latent:
        """A latent near `weight` that rounds to the codes that `project` would choose."""
        return Latent.of(weight, groups)

    @abstractmethod
    def fake_quant(self, latent: Latent) -> jax.Array:
        """Exactly `decode(encode(latent))`, with straight-through gradients."""

    @abstractmethod
    def encode(self, latent: Latent) -> Parts: ...

    def log_scale_gradient(self, parts: Parts, gradient: jax.Array) -> jax.Array:
        """The gradient of the log of `multiply_scales`'s ratios, from that of the weights."""
        products = gradient * self.decode(parts, len(gradient))
        return products.reshape(len(parts["scales"]), -1, gradient.shape[1]).sum(axis=1)

    @property
    def proportional_parts(self) -> tuple[str, ...]:
        """Multiplying these, which have one shape, multiplies the weights."""
        return ("scales",)

    def multiply_scales(self, parts: Parts, ratios: jax.Array) -> Parts:
        """The proportional parts times `ratios`, as nearly as can be stored."""
        products = {
            name: parts[name].astype(jnp.float32) * ratios for name in self.proportional_parts
        }
        # A checkpoint of another tool may have scales of 0.
        stored = {
            name: jnp.where(each == 0, 0, self.storable_scale(each))
            for name, each in products.items()
        }
        return {name: each.astype(parts[name].dtype) for name, each in stored.items()}

    def fuse(self, layers: Sequence[Parts]) -> list[Parts]:
        """The NumPy parts of layers that runtimes join into one, with whatever they must then have
        in common.
        """
        return list(layers)

    def covering(self, scale: jax.Array) -> jax.Array:
        """Subnormal scales are far apart.

        Rounding one down would clip the group, so it is nudged to round up.
        """
        limits = jnp.finfo(self.scale_dtype)
        nudge = jnp.where(scale < 0, -0.5, 0.5) * float(limits.smallest_subnormal)
        return jnp.where(jnp.abs(scale) < float(limits.tiny), scale + nudge, scale)

    def round_scale(self, scale: jax.Array, shared: Any) -> jax.Array:
        """The nearest that a group can have under `Groups.shared`, with a gradient of 1."""
        return self.storable_scale(scale)

    def storable_scale(self, scale: jax.Array) -> jax.Array:
        """The nearest finite, non-zero value that can be stored, with a gradient of 1."""
        limits = jnp.finfo(self.scale_dtype)
        # XLA flushes float32's subnormals to zero. Those of float16 are ordinary float32 numbers.
        smallest = max(float(limits.smallest_subnormal), 2.0**-100)
        size = jnp.clip(jax.lax.stop_gradient(jnp.abs(scale)), smallest, float(limits.max))
        return straight_through(
            scale, round_to_dtype(jnp.where(scale < 0, -size, size), self.scale_dtype)
        )

    @property
    def fineness(self) -> float:
        """Training shrinks relative changes by this, since on a finer grid they are worth more
        steps.
        """
        return min(1.0, 8 / 2**self.bits)

    @property
    def block_rows(self) -> int:
        """A layer's inputs must be a multiple of this."""
        return self.group_size or 1

    def group_count(self, rows: int) -> int:
        return rows // (self.group_size or rows)

    def split_groups(self, weight: jax.Array) -> jax.Array:
        """[in, out] -> [groups, group size, out]."""
        return weight.reshape(self.group_count(len(weight)), -1, weight.shape[1])

    def __str__(self) -> str:
        words = self.description()
        if self.activation_bits:
            words.append(f"{self.activation_bits}-bit activations")
        return ", ".join(words)

    def description(self) -> list[str]:
        """The phrases that name the grid in messages."""
        symmetry = "symmetric" if self.symmetric else "asymmetric"
        grouping = f"groups of {self.group_size}" if self.group_size else "per channel"
        return [f"{self.bits} bits", symmetry, grouping]


def expand_groups(per_group: jax.Array, rows: int) -> jax.Array:
    """[groups, out] -> [rows, out]."""
    return jnp.repeat(per_group, rows // len(per_group), axis=0)
