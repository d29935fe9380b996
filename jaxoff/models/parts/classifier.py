"""A classifier's last stage."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.models.parts.layers import Cache, Flow


class Classifier(nnx.Linear):
    """A stage that turns each token's hidden state into its labels' logits."""

    def __init__(self, spec: tuple[int, int, bool], rngs: nnx.Rngs) -> None:
        width, labels, biased = spec
        super().__init__(width, labels, use_bias=biased, precision="highest", rngs=rngs)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:  # type: ignore[override]
        return flow | {"hidden": super().__call__(flow["hidden"])}


def at_last_token(per_token: jax.Array, input_ids: Any, pad_token_id: int | None) -> jax.Array:
    """[batch, length, labels] -> [batch, labels].

    As in transformers, padding is known by its id, not by the mask.
    """
    is_real = True if pad_token_id is None else jnp.asarray(input_ids) != pad_token_id
    last = jnp.where(is_real, jnp.arange(input_ids.shape[1]), jnp.zeros(input_ids.shape, int)).max(
        axis=1
    )
    return jnp.take_along_axis(per_token, last[:, None, None], axis=1)[:, 0]
