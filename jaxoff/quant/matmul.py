"""The one product of activations and weights. A kernel for a grid or a card is one case here."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.quant.grids.base import INPUT_SCALE, Grid, Parts
from jaxoff.quant.qarray import QArray

FEW_TOKENS = 2  # up to so many, a packed matrix is multiplied as it is

# GPUs default to TF32, which is too coarse for differences of moments.
exact_matmul = partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unpacked:
    """The dense values of a layer whose inputs are rounded: while it is trained, or unpacked for
    many batches.
    """

    values: jax.Array
    parts: Parts  # what the rounding needs of a packed layer's
    grid: Grid = field(metadata={"static": True})


Weight = jax.Array | QArray | Unpacked


def values_of(weight: Weight) -> jax.Array:
    if isinstance(weight, Unpacked):
        return weight.values
    return weight.dequantize() if isinstance(weight, QArray) else weight


def with_values(like: Any, values: jax.Array) -> Weight:
    """`values` as a weight whose inputs are rounded as those of `like`, a weight or a grid."""
    grid, parts = (
        (like, {})
        if isinstance(like, Grid)
        else (getattr(like, "grid", None), getattr(like, "parts", {}))
    )
    if grid is None or not grid.activation_bits:
        return values
    return Unpacked(
        values, {name: part for name, part in parts.items() if name == INPUT_SCALE}, grid
    )


def rounded_inputs(x: jax.Array, weight: Weight) -> jax.Array:
    if isinstance(weight, QArray | Unpacked) and weight.grid.activation_bits:
        return weight.grid.round_inputs(x, weight.parts)
    return x


def matmul(x: jax.Array, weight: Weight, compute: Compute) -> jax.Array:
    """`x @ weight`, summed in float32."""
    x = rounded_inputs(x, weight)
    # With two axes of tokens, XLA's CPU backend takes twice as long over the gradient of the
    # matrix.
    rows = x.reshape(-1, x.shape[-1]) if compute.on_cpu else x
    if isinstance(weight, QArray):
        return packed_product(rows, weight, compute).reshape(*x.shape[:-1], -1)
    return product(rows, values_of(weight), compute).reshape(*x.shape[:-1], -1)


@partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def packed_product(x: jax.Array, weight: QArray, compute: Compute) -> jax.Array:
    """The backward pass unpacks again, and so keeps no dense matrix."""
    weight.check()
    if not reads_packed(weight, math.prod(x.shape[:-1])):
        x, weight = tie_to_inputs(x, weight)
        return product(x, weight.dequantize(), compute)
    tokens = (
        tie_to_inputs(token, weight) for token in x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    )
    return jnp.stack(
        [weight.grid.multiply(token, own.parts, compute.on_cpu) for token, own in tokens]
    )


def tie_to_inputs(x: jax.Array, weight: QArray) -> tuple[jax.Array, QArray]:
    """The unpacking waits for `x`.

    XLA might otherwise share it among products, or move it out of a loop.
    """
    return jax.lax.optimization_barrier((x, weight))


def reads_packed(weight: QArray, tokens: int) -> bool:
    """Whether a product with so many tokens never writes out the dense matrix."""
    return (
        tokens <= FEW_TOKENS
        and weight.input_axes == (0,)
        and weight.grid.multiplies_packed(weight.rows)
    )


def gains_by_unpacking(weight: Any, tokens: int, compute: Compute) -> bool:
    """Whether each product with so many tokens would first make a dense copy of the weight."""
    return (
        not reads_packed(weight, tokens)
        if isinstance(weight, QArray)
        else weight.dtype != compute.dtype
    )


def product(left: jax.Array, right: jax.Array, compute: Compute) -> jax.Array:
    """Of two arrays. `right` is a matrix, or a stack of them with the leading axes of `left`."""
    if compute.dtype == jnp.float32:
        return product_in(left, right, jnp.float32)
    return _bf16_product(left, right, compute)


def transposed_product(x: jax.Array, y: jax.Array, compute: Compute) -> jax.Array:
    """`x^T y` for each part of [parts, tokens, channels]."""
    if len(x) == 1 and compute.on_cpu:
        return product(_transposed(x[0], compute), y[0], compute)[None]
    return product(_transposed(x, compute), y, compute)


def product_in(left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    """With operands of that dtype, and sums in float32."""
    return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def transposed_copy(matrices: jax.Array) -> jax.Array:
    """The last two axes swapped in memory too, so that XLA cannot fold that into a product."""
    return jax.lax.optimization_barrier(matrices.mT.ravel()).reshape(matrices.mT.shape)


def _transposed(matrices: jax.Array, compute: Compute) -> jax.Array:
    """XLA's CPU backend has its quick kernels only for what is not transposed. Without them a
    product takes more than twice as long, and is never in bf16.
    """
    return transposed_copy(matrices.astype(compute.dtype)) if compute.on_cpu else matrices.mT


@partial(jax.custom_vjp, nondiff_argnums=(2,))
def _bf16_product(left: jax.Array, right: jax.Array, compute: Compute) -> jax.Array:
    """JAX's own rule would multiply the float32 cotangent in float32."""
    return product_in(left, right, jnp.bfloat16)


def _bf16_product_back(
    compute: Compute, operands: tuple[jax.Array, ...], cotangent: jax.Array
) -> tuple[jax.Array, ...]:
    left, right = operands
    to_left = _bf16_product(cotangent, _transposed(right, compute), compute)
    if left.ndim > right.ndim:
        narrow = left.astype(jnp.bfloat16), cotangent.astype(jnp.bfloat16)
        to_right = jnp.einsum("...i,...o->io", *narrow, preferred_element_type=jnp.float32)
    else:
        to_right = _bf16_product(_transposed(left, compute), cotangent, compute)
    return to_left.astype(left.dtype), to_right.astype(right.dtype)


_bf16_product.defvjp(
    lambda *arguments: (_bf16_product(*arguments), arguments[:2]), _bf16_product_back
)
