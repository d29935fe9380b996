"""The floats of 4 and 8 bits, E2M1 and E4M3, and powers of two. Values are float32."""

import jax
import jax.numpy as jnp

from jaxoff.quant.rounding import round_to_dtype

E2M1_MAX = 6.0
E4M3_MAX = 448.0


def round_e2m1(values: jax.Array) -> jax.Array:
    size = jnp.minimum(jnp.abs(values), E2M1_MAX)
    step = jnp.where(size < 2, 0.5, jnp.where(size < 4, 1.0, 2.0))
    return jnp.copysign(jnp.round(size / step) * step, values)


def encode_e2m1(points: jax.Array) -> jax.Array:
    size = jnp.abs(points)
    return jnp.where(size < 2, 2 * size, jnp.minimum(size + 2, 7)) + 8 * (points < 0)


def decode_e2m1(codes: jax.Array) -> jax.Array:
    low = (codes & 7).astype(jnp.float32)
    return jnp.where(low < 4, low / 2, jnp.where(low < 7, low - 2, E2M1_MAX)) * jnp.where(
        codes & 8, -1, 1
    )


def round_e4m3(values: jax.Array) -> jax.Array:
    return round_to_dtype(jnp.clip(values, -E4M3_MAX, E4M3_MAX), jnp.float8_e4m3fn)


def encode_e4m3(points: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(points.astype(jnp.float8_e4m3fn), jnp.uint8)


def decode_e4m3(codes: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(codes.astype(jnp.uint8), jnp.float8_e4m3fn).astype(
        jnp.float32
    )


def power_of_two_below(values: jax.Array) -> jax.Array:
    """Of positive values, exactly: the mantissa's bits are cleared."""
    bits = jax.lax.bitcast_convert_type(
        jnp.clip(jax.lax.stop_gradient(values), 2.0**-60, 2.0**60), jnp.uint32
    )
    return jax.lax.bitcast_convert_type(bits & jnp.uint32(0x7F800000), jnp.float32)
