"""How far a block's output is from its target."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.models.layers import Flow
from jaxoff.models.opaque import as_tokens
from jaxoff.models.stage import Blueprint
from jaxoff.names import Leaves
from jaxoff.offload.activations import Store, fold
from jaxoff.offload.walk import run_stage
from jaxoff.parallel.moves import fetched

MOST_DISCOUNT = 4


@partial(jax.jit, static_argnames="kind")
def token_weights(target: Flow, kind: str = "relative") -> jax.Array:
    """[batch, length]: 1 / the token's mean square, but not far below that of the sample's typical token.

    A few tokens, mostly the first, have activations hundreds of times the others', and would own a plain MSE.
    Yet the last blocks cancel those activations, and leave whatever error was tolerated beside them.
    """
    if kind == "mse":
        return target["mask"].astype(jnp.float32)
    energy = jnp.mean(target["hidden"] ** 2, axis=-1)
    typical = jnp.nanmedian(jnp.where(target["mask"], energy, jnp.nan), axis=-1, keepdims=True)
    energy = jnp.minimum(energy, MOST_DISCOUNT * typical)
    return jnp.where(target["mask"] & (energy > 0), 1 / energy, 0)


def error_sums(output: Flow, target: Flow, kind: str) -> tuple[jax.Array, jax.Array]:
    """The weighted squared error over the real tokens, and their count."""
    output, target = as_tokens(output), as_tokens(target)
    errors = jnp.mean((output["hidden"] - target["hidden"]) ** 2, axis=-1)
    return (token_weights(target, kind) * errors).sum(), target["mask"].sum(dtype=jnp.float32)


def mean_loss(blueprint: Blueprint, weights: Leaves, inputs: Store, targets: Store, kind: str) -> float:
    def add(sums: tuple[jax.Array, ...] | None, flow: Flow, target: Flow) -> tuple[jax.Array, ...]:
        new = _error_sums(run_stage(blueprint, weights, flow), target, kind)
        return new if sums is None else jax.tree.map(jnp.add, sums, new)

    error, count = fetched(fold(add, None, inputs, targets))
    return float(error / count)


_error_sums = jax.jit(error_sums, static_argnames="kind")
