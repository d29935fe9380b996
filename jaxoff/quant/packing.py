"""Codes of 1 to 8 bits as a dense little-endian bit stream down the first axis, in 32-bit words.

This is the layout of GPTQ's `qweight`, and the transpose of compressed-tensors' `weight_packed`.
Packing goes through digits of gcd(bits, 32) bits, which never straddle a word, and unpacking
through runs of codes that fill whole words. So they need only reshapes and shifts, and no indexing
that would gather a sharded array.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

WORD_BITS = 32
_ROWS_PER_SUM = 256


class Stream(NamedTuple):
    """What a column of a packed part holds: so many values, of so many bits each."""

    length: int
    bits: int


def packed_rows(rows: int, bits: int) -> int:
    return math.ceil(rows * bits / WORD_BITS)


def packed_shape(rows: int, columns: int, bits: int) -> jax.ShapeDtypeStruct:
    """The shape and the dtype of what `pack` returns."""
    return jax.ShapeDtypeStruct((packed_rows(rows, bits), columns), jnp.uint32)


@partial(jax.jit, static_argnames="bits")
def pack(codes: ArrayLike, bits: int) -> jax.Array:
    """[rows, columns] integers below 2**bits -> uint32 [ceil(rows * bits / 32), columns]."""
    digits = _split(jnp.asarray(codes).astype(jnp.uint32), bits, math.gcd(bits, WORD_BITS))
    return _join(digits, math.gcd(bits, WORD_BITS), WORD_BITS)


@partial(jax.jit, static_argnames=("bits", "rows"))
def unpack(words: ArrayLike, bits: int, rows: int) -> jax.Array:
    """The inverse of `pack`: uint8 [rows, columns]."""
    runs = _split_runs(jnp.asarray(words), bits)
    codes = jnp.uint32(0)
    for word in range(runs.shape[1]):
        # Where each code of a run starts in this word. A shift by the whole word gives 0.
        starts = np.arange(run_length(bits))[:, None] * bits - word * WORD_BITS
        right, left = (shift.clip(0, WORD_BITS).astype(np.uint32) for shift in (starts, -starts))
        codes |= runs[:, word, None] >> right << left
    return (codes & (2**bits - 1)).reshape(-1, runs.shape[2])[:rows].astype(jnp.uint8)


def run_length(bits: int) -> int:
    """The fewest codes that fill whole words."""
    return WORD_BITS // math.gcd(bits, WORD_BITS)


def codes_by_run(words: jax.Array, bits: int) -> list[jax.Array]:
    """Every run's first code, every run's second, and so on. Each is int32 [runs, columns]."""
    words = _split_runs(words, bits)
    codes = []
    for word, shift in (divmod(at * bits, WORD_BITS) for at in range(run_length(bits))):
        code = words[:, word] >> shift
        if shift + bits > WORD_BITS:
            code |= words[:, word + 1] << (WORD_BITS - shift)
        codes.append((code & (2**bits - 1)).astype(jnp.int32))
    return codes


def codes_by_row(words: jax.Array, bits: int, rows: int) -> jax.Array:
    """`unpack` as int32, in a form that XLA's GPU backend fuses into a sum over the rows."""
    if WORD_BITS % bits == 0:
        return _split(words, WORD_BITS, bits).astype(jnp.int32)
    starts = jnp.arange(rows, dtype=jnp.uint32) * bits
    first, last = (
        words.at[bit // WORD_BITS].get(mode="promise_in_bounds")
        for bit in (starts, starts + bits - 1)
    )
    shifts = starts[:, None] % WORD_BITS
    return ((first >> shifts | last << (WORD_BITS - shifts)) & (2**bits - 1)).astype(jnp.int32)


def sum_rows(terms: jax.Array) -> jax.Array:
    """In two steps: one sum down whole columns has too few threads for XLA to fuse `codes_by_row`
    into it.
    """
    sums = terms.reshape(-1, math.gcd(len(terms), _ROWS_PER_SUM), terms.shape[1]).sum(axis=1)
    return jax.lax.optimization_barrier(sums).sum(axis=0)


def _split_runs(words: jax.Array, bits: int) -> jax.Array:
    """[runs, words of a run, columns]."""
    count = run_length(bits) * bits // WORD_BITS
    return jnp.pad(words, ((0, -len(words) % count), (0, 0))).reshape(-1, count, words.shape[1])


def _split(values: jax.Array, value_bits: int, digit_bits: int) -> jax.Array:
    shifts = jnp.arange(0, value_bits, digit_bits, dtype=jnp.uint32)[:, None]
    digits = (values[:, None, :] >> shifts) & (2**digit_bits - 1)
    return digits.reshape(-1, values.shape[1])


def _join(digits: jax.Array, digit_bits: int, value_bits: int) -> jax.Array:
    count = value_bits // digit_bits
    digits = jnp.pad(digits, ((0, -len(digits) % count), (0, 0))).reshape(
        -1, count, digits.shape[1]
    )
    shifts = jnp.arange(0, value_bits, digit_bits, dtype=jnp.uint32)[:, None]
    return (digits << shifts).sum(axis=1, dtype=jnp.uint32)
