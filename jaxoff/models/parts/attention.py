"""Attention over split heads. A kernel for a platform or a card is one case in `Attention.__call__`."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.models.parts.layers import Cache, Flow, soft_cap

_LEAST_QUERIES, _MOST_RUNS = 128, 4


@dataclass(frozen=True)
class Attention:
    compute: Compute
    scale: float
    cap: float | None = None  # a soft one, on the scores
    window: int | None = None  # keys that a causal query sees, its own among them

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        """The heads come back merged. `mask` is [batch, queries or 1, keys]."""
        if self.compute.on_cpu or self.cap:
            return self._by_matmuls(q, k.astype(jnp.float32), v.astype(jnp.float32), mask, bias)
        q, k, v = (x.astype(self.compute.dtype) for x in (q, k, v))
        mixed = jax.nn.dot_product_attention(q, k, v, bias=bias, mask=mask[:, None], scale=self.scale)
        return mixed.reshape(*q.shape[:2], -1).astype(jnp.float32)

    def bidirectional(self, flow: Flow, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """A query sees `window` keys on each side, beside its own."""
        mask = flow["mask"][:, None]
        return self(q, k, v, mask if self.window is None else mask & (jnp.abs(key_distances(flow)) <= self.window))

    def causal(
        self, flow: Flow, cache: Cache | None, q: jax.Array, k: jax.Array, v: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        if cache is not None:
            for name, new in (("keys", k), ("values", v)):
                old = cache.get(name, jnp.zeros((*flow["mask"].shape, *new.shape[2:]), self.compute.dtype))
                cache[name] = jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), flow["offset"], 1)
            k, v = cache["keys"], cache["values"]
        distances = key_distances(flow)
        visible = distances <= 0 if self.window is None else (distances <= 0) & (distances > -self.window)
        mask, length = flow["mask"][:, None] & visible, q.shape[1]
        runs = min(length // _LEAST_QUERIES, _MOST_RUNS)
        if cache is not None or runs < 2 or not self.compute.on_cpu:
            return self(q, k, v, mask, bias)

        def run(start: int, stop: int) -> jax.Array:
            """These queries see no key after `stop`, so its scores need not be made."""
            own_bias = None if bias is None else bias[..., start:stop, :stop]
            return self(q[:, start:stop], k[:, :stop], v[:, :stop], mask[:, start:stop, :stop], own_bias)

        return jnp.concatenate([run(length * at // runs, length * (at + 1) // runs) for at in range(runs)], axis=1)

    def _by_matmuls(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, bias: jax.Array | None
    ) -> jax.Array:
        """On CPU this takes less than half the time of `jax.nn.dot_product_attention`, which also has no cap."""
        (batch, queries, heads, head_dim), (keys, kv_heads) = q.shape, k.shape[1:3]
        q, k, v = (x.swapaxes(1, 2) for x in (q * self.scale, k, v))
        scores = (q.reshape(batch, kv_heads, -1, head_dim) @ k.mT).reshape(batch, heads, queries, keys)
        scores = soft_cap(scores, self.cap)
        scores = jnp.where(mask[:, None], scores if bias is None else scores + bias, -1e30)
        odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
        mixed = (odds.reshape(batch, kv_heads, -1, keys) @ v).reshape(q.shape) / odds.sum(axis=-1, keepdims=True)
        return mixed.swapaxes(1, 2).reshape(batch, queries, -1)


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    """[batch, length, heads * head_dim] -> [batch, length, heads, head_dim]."""
    return x.reshape(*x.shape[:2], -1, head_dim)


def key_distances(flow: Flow) -> jax.Array:
    """[queries, keys]: the key's slot minus the query's."""
    queries = flow.get("offset", 0) + jnp.arange(flow["hidden"].shape[1])
    return jnp.arange(flow["mask"].shape[1]) - queries[:, None]
