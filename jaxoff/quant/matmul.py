"""The one product of activations and weights. A kernel for a grid or a card is one case here."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.quant.qarray import QArray
from jaxoff.quant.rounding import round_tokens


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Unpacked:
    """The dense values of a layer whose inputs are rounded: while it is trained, or unpacked for many batches."""

    values: jax.Array
    activation_bits: int = field(metadata={"static": True})


Weight = jax.Array | QArray | Unpacked


def values_of(weight: Weight) -> jax.Array:
    if isinstance(weight, Unpacked):
        return weight.values
    return weight.dequantize() if isinstance(weight, QArray) else weight


def with_values(like: Any, values: jax.Array) -> Weight:
    """`values` as a weight whose inputs are rounded as those of `like`, a weight or a grid."""
    bits = getattr(like, "activation_bits", None)
    return Unpacked(values, bits) if bits else values


def matmul(x: jax.Array, weight: Weight, compute: Compute) -> jax.Array:
    """`x @ weight`, summed in float32."""
    if bits := getattr(weight, "activation_bits", None):
        x = round_tokens(x, bits)
    matrix = values_of(weight)
    if not compute.on_cpu or matrix.ndim != 2:
        return _product(x, matrix, compute.dtype)
    # With two axes of tokens, XLA's CPU backend takes twice as long over the gradient of the matrix.
    rows = x.reshape(-1, x.shape[-1])
    product = _bf16_on_cpu(rows, matrix) if compute.dtype == jnp.bfloat16 else _product(rows, matrix, compute.dtype)
    return product.reshape(*x.shape[:-1], matrix.shape[1])


def transposed_product(x: jax.Array, y: jax.Array, compute: Compute) -> jax.Array:
    """`x^T y` for each part of [parts, tokens, channels]."""
    if len(x) == 1 and compute.on_cpu:
        return matmul(_transposed_copy(x[0]) if compute.dtype == jnp.bfloat16 else x[0].T, y[0], compute)[None]
    return matmul(x.mT, y, compute)


def _product(left: jax.Array, right: jax.Array, dtype: Any) -> jax.Array:
    return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def _transposed_copy(matrix: jax.Array) -> jax.Array:
    """XLA's CPU backend multiplies in bf16 only what is not transposed."""
    return jax.lax.optimization_barrier(matrix.T.astype(jnp.bfloat16).ravel()).reshape(matrix.shape[::-1])


@jax.custom_vjp
def _bf16_on_cpu(left: jax.Array, right: jax.Array) -> jax.Array:
    return _product(left, right, jnp.bfloat16)


def _bf16_on_cpu_back(operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, right = operands
    to_left = _bf16_on_cpu(cotangent, _transposed_copy(right))
    to_right = _bf16_on_cpu(_transposed_copy(left), cotangent)
    return to_left.astype(left.dtype), to_right.astype(right.dtype)


_bf16_on_cpu.defvjp(lambda *operands: (_bf16_on_cpu(*operands), operands), _bf16_on_cpu_back)
