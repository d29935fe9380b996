"""Integer grids, `weight = (code - zero) * scale`, and rounding onto them.

Weights are [in, out]. A group is a run of rows in one column, so scales and zero points are [groups, out].
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantized."""

    bits: int
    group_size: int | None  # None: one scale per output channel
    symmetric: bool
    scale_dtype: str = "float32"
    activation_bits: int | None = None

    @property
    def top_code(self) -> int:
        return 2**self.bits - 1

    @property
    def middle_code(self) -> int:
        """The zero point of a symmetric grid."""
        return 2 ** (self.bits - 1)

    def groups(self, rows: int) -> int:
        return rows // (self.group_size or rows)

    def __str__(self) -> str:
        grouping = f"groups of {self.group_size}" if self.group_size else "per channel"
        activations = f", {self.activation_bits}-bit activations" if self.activation_bits else ""
        return f"{self.bits} bits, {'symmetric' if self.symmetric else 'asymmetric'}, {grouping}{activations}"


class Latent(NamedTuple):
    """A quantized layer before rounding, in float32: what the solver returns and Block-AP trains."""

    steps: jax.Array  # [in, out], weight / scale
    scale: jax.Array  # [groups, out]
    zero: jax.Array  # [groups, out], constant on a symmetric grid


def expand_groups(per_group: jax.Array, rows: int) -> jax.Array:
    """[groups, out] -> [rows, out]."""
    return jnp.repeat(per_group, rows // len(per_group), axis=0)


def split_groups(weight: jax.Array, scheme: Scheme) -> jax.Array:
    """[in, out] -> [groups, group size, out]."""
    return weight.reshape(scheme.groups(len(weight)), -1, weight.shape[1])


def fit_grid(low: jax.Array, high: jax.Array, scheme: Scheme) -> tuple[jax.Array, jax.Array]:
    """The scale and unrounded zero point of the finest grid that covers [low, high] and holds 0."""
    low, high = jnp.minimum(low, 0), jnp.maximum(high, 0)
    if not scheme.symmetric:
        scale = storable_scale(_covering_step((high - low) / scheme.top_code, scheme), scheme)
        return scale, -low / scale
    # There is one more code below the zero point than above it. The scale's sign turns that longer
    # side towards the larger extreme, so that no code goes unused.
    larger, smaller = jnp.maximum(high, -low), jnp.minimum(high, -low)
    step = _covering_step(jnp.maximum(larger / scheme.middle_code, smaller / (scheme.middle_code - 0.5)), scheme)
    scale = storable_scale(jnp.where(high > -low, -step, step), scheme)
    return scale, jnp.full_like(scale, scheme.middle_code)


def _covering_step(step: jax.Array, scheme: Scheme) -> jax.Array:
    """Subnormal scales are far apart. Rounding one down would clip the group, so it is nudged to round up."""
    limits = jnp.finfo(scheme.scale_dtype)
    return jnp.where(step < float(limits.tiny), step + float(limits.smallest_subnormal) / 2, step)


def storable_scale(scale: jax.Array, scheme: Scheme) -> jax.Array:
    """The nearest finite, non-zero value of the scales' dtype, as float32."""
    limits = jnp.finfo(scheme.scale_dtype)
    # XLA flushes float32's subnormals to zero. Those of float16 are ordinary float32 numbers.
    smallest = max(float(limits.smallest_subnormal), 2.0**-100)
    size = jnp.clip(jax.lax.stop_gradient(jnp.abs(scale)), smallest, float(limits.max))
    return _straight_through(scale, round_to_dtype(jnp.where(scale < 0, -size, size), scheme.scale_dtype))


def round_to_dtype(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Float32 `value` with the precision of `dtype`, and a gradient of 1."""
    limits = jnp.finfo(dtype)
    # XLA may drop a pair of casts as "excess precision", but never this operation.
    rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=limits.nmant)
    if limits.nexp < 8:
        spacing = float(limits.smallest_subnormal)
        rounded = jnp.where(jnp.abs(value) < float(limits.tiny), jnp.round(value / spacing) * spacing, rounded)
    return _straight_through(value, rounded)


def min_max(weight: jax.Array, scheme: Scheme) -> Latent:
    """Round-to-nearest's start: each group's grid spans its weights."""
    weight = weight.astype(jnp.float32)
    groups = split_groups(weight, scheme)
    scale, zero = fit_grid(groups.min(axis=1), groups.max(axis=1), scheme)
    return Latent(weight / expand_groups(scale, len(weight)), scale, zero)


def nearest_code(value: jax.Array, scheme: Scheme, offset: jax.Array | int = 0) -> jax.Array:
    """round(value) + offset within the codes. The gradient is 1 wherever nothing is clipped."""
    code = _straight_through(value, jnp.round(value)) + offset
    # Not jnp.clip: its gradient is 0.5 on the bounds, which is exactly where rounded codes land.
    return jnp.where(code < 0, 0, jnp.where(code > scheme.top_code, scheme.top_code, code))


def fake_quant(latent: Latent, scheme: Scheme) -> jax.Array:
    """The weights that `latent` will have once packed, with straight-through gradients."""
    # Without the barriers, XLA would round a group's scale and zero point again for each of its weights. A constant
    # must not pass one: jaxlib 0.10 on CPU then gets arithmetic on it wrong, in a large sum.
    scale, zero = jax.lax.optimization_barrier(storable_scale(latent.scale, scheme)), nearest_code(latent.zero, scheme)
    zero = zero if scheme.symmetric else jax.lax.optimization_barrier(zero)
    return _on_grid(split_groups(latent.steps, scheme), scale[:, None], zero[:, None], scheme).reshape(
        latent.steps.shape
    )


def nearest_level(steps: jax.Array, zero: jax.Array, scheme: Scheme) -> jax.Array:
    """The nearest code, less the zero point."""
    return jnp.clip(jnp.round(steps), -zero, scheme.top_code - zero)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _on_grid(steps: jax.Array, scale: jax.Array, zero: jax.Array, scheme: Scheme) -> jax.Array:
    return nearest_level(steps, zero, scheme) * scale


def _on_grid_back(scheme: Scheme, operands: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array, ...]:
    """It rounds again, which is quicker than to keep the levels and the mask from the forward pass."""
    steps, scale, zero = operands
    steps, cotangent = jax.lax.optimization_barrier((steps, cotangent))
    levels = nearest_level(steps, zero, scheme)
    clipped, by_group = levels != jnp.round(steps), partial(jnp.sum, axis=1, keepdims=True)
    to_zero = -scale * by_group(jnp.where(clipped, cotangent, 0))
    return jnp.where(clipped, 0, cotangent) * scale, by_group(cotangent * levels), to_zero


_on_grid.defvjp(lambda *arguments: (_on_grid(*arguments), arguments[:3]), _on_grid_back)


def fake_quant_tokens(inputs: jax.Array, bits: int) -> jax.Array:
    """Each token on a symmetric grid of its own, as compressed-tensors' dynamic scheme makes it."""
    middle = 2 ** (bits - 1)
    peak = jnp.maximum(jnp.abs(inputs).max(axis=-1, keepdims=True), 2.0**-100)
    levels = jnp.minimum(jnp.round(inputs / peak * (middle - 0.5)), middle - 1)
    return _straight_through(inputs, levels * (peak / (middle - 0.5)))


def _straight_through(value: jax.Array, result: jax.Array) -> jax.Array:
    """Exactly `result`, with the gradient of `value`."""
    return jax.lax.stop_gradient(result) + (value - jax.lax.stop_gradient(value))
