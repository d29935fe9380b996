"""LoRA-GA (Wang et al., 2024): a start from which LoRA's first step follows the full gradient's."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.quant.matmul import exact_matmul


@partial(jax.jit, static_argnums=1)
def adapter_from(gradient: jax.Array, rank: int, gamma: float) -> tuple[jax.Array, jax.Array]:
    """A [in, rank] and B [rank, out], for a kernel's gradient [in, out].

    A spans the first `rank` singular directions of the input, and B the next `rank` of the output.
    LoRA's update is then the best approximation of the gradient at twice the rank.
    """
    inputs, _, outputs = jnp.linalg.svd(gradient, full_matrices=False)
    size = gradient.shape[1] ** 0.25 / gamma**0.5
    return size * inputs[:, :rank], size * outputs[rank : 2 * rank]


@jax.jit
def shift_base(kernel: jax.Array, a: jax.Array, scaled_b: jax.Array) -> jax.Array:
    """The base weights that give the original model again once the adapter is added."""
    return kernel.astype(jnp.float32) - exact_matmul(a, scaled_b)
