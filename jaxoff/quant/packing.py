"""Codes of 2 to 8 bits as a dense little-endian bit stream down the first axis, in 32-bit words.

This is the layout of GPTQ's `qweight`, and the transpose of compressed-tensors' `weight_packed`.
Both directions go through digits of gcd(bits, 32) bits, which never straddle a word. So they need only
reshapes and shifts, and no indexing that would gather a sharded array.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

WORD_BITS = 32


def packed_rows(rows: int, bits: int) -> int:
    return math.ceil(rows * bits / WORD_BITS)


@partial(jax.jit, static_argnames="bits")
def pack(codes: ArrayLike, bits: int) -> jax.Array:
    """[rows, columns] integers below 2**bits -> uint32 [ceil(rows * bits / 32), columns]."""
    digits = _split(jnp.asarray(codes).astype(jnp.uint32), bits, math.gcd(bits, WORD_BITS))
    return _join(digits, math.gcd(bits, WORD_BITS), WORD_BITS)


@partial(jax.jit, static_argnames=("bits", "rows"))
def unpack(words: ArrayLike, bits: int, rows: int) -> jax.Array:
    """The inverse of `pack`: uint8 [rows, columns]."""
    digits = _split(jnp.asarray(words), WORD_BITS, math.gcd(bits, WORD_BITS))
    return _join(digits, math.gcd(bits, WORD_BITS), bits)[:rows].astype(jnp.uint8)


def run_length(bits: int) -> int:
    """The fewest codes that fill whole words."""
    return WORD_BITS // math.gcd(bits, WORD_BITS)


def codes_by_run(words: jax.Array, bits: int) -> list[jax.Array]:
    """Every run's first code, every run's second, and so on. Each is int32 [runs, columns]."""
    words = words.reshape(-1, run_length(bits) * bits // WORD_BITS, words.shape[1])
    codes = []
    for word, shift in (divmod(at * bits, WORD_BITS) for at in range(run_length(bits))):
        code = words[:, word] >> shift
        if shift + bits > WORD_BITS:
            code |= words[:, word + 1] << (WORD_BITS - shift)
        codes.append((code & (2**bits - 1)).astype(jnp.int32))
    return codes


def _split(values: jax.Array, value_bits: int, digit_bits: int) -> jax.Array:
    shifts = jnp.arange(0, value_bits, digit_bits, dtype=jnp.uint32)[:, None]
    digits = (values[:, None, :] >> shifts) & (2**digit_bits - 1)
    return digits.reshape(-1, values.shape[1])


def _join(digits: jax.Array, digit_bits: int, value_bits: int) -> jax.Array:
    count = value_bits // digit_bits
    digits = jnp.pad(digits, ((0, -len(digits) % count), (0, 0))).reshape(-1, count, digits.shape[1])
    shifts = jnp.arange(0, value_bits, digit_bits, dtype=jnp.uint32)[:, None]
    return (digits << shifts).sum(axis=1, dtype=jnp.uint32)
