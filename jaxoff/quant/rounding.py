"""Rounding that gradients pass straight through."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def straight_through(value: jax.Array, result: jax.Array) -> jax.Array:
    """Exactly `result`, with the gradient of `value`."""
    return jax.lax.stop_gradient(result) + (value - jax.lax.stop_gradient(value))


def round_to_dtype(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Float32 `value` with the precision of `dtype`."""
    limits = jnp.finfo(dtype)
    # XLA may drop a pair of casts as "excess precision", but never this operation.
    rounded = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=limits.nmant)
    if limits.nexp < 8:
        spacing = float(limits.smallest_subnormal)
        rounded = jnp.where(
            jnp.abs(value) < float(limits.tiny), jnp.round(value / spacing) * spacing, rounded
        )
    return straight_through(value, rounded)


def round_tokens(inputs: jax.Array, bits: int) -> jax.Array:
    """Each token on a symmetric grid of its own, as compressed-tensors' dynamic scheme makes it."""
    middle = 2 ** (bits - 1)
    peak = jnp.maximum(jnp.abs(inputs).max(axis=-1, keepdims=True), 2.0**-100)
    levels = jnp.minimum(jnp.round(inputs / peak * (middle - 0.5)), middle - 1)
    return straight_through(inputs, levels * (peak / (middle - 0.5)))


def round_in_groups(
    inputs: jax.Array,
    size: int | None,
    scale_for: Callable[[jax.Array], jax.Array],
    nearest: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """Each run of so many channels, or each token, under a scale that follows from its peak."""
    groups = (
        jax.lax.stop_gradient(inputs)
        .astype(jnp.float32)
        .reshape(*inputs.shape[:-1], -1, size or inputs.shape[-1])
    )
    scale = jnp.maximum(scale_for(jnp.abs(groups).max(axis=-1, keepdims=True)), 2.0**-100)
    return straight_through(inputs, (nearest(groups / scale) * scale).reshape(inputs.shape))
