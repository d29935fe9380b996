"""Attention over split heads, in memory that is linear in the length.

A kernel is one case in `Attention.__call__`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp

from jaxoff.core.compute import Compute
from jaxoff.models.parts.layers import DEFERRED, Cache, Flow, run_deferred, soft_cap
from jaxoff.quant.matmul import product

_LEAST_RUN = 128
_MOST_RUNS = 4
_SCORES_AT_ONCE = 2**23
_LEAST_CHUNK = 16
_WIDEST_CUDNN_HEAD = 128  # before Hopper


def chunk_length(scores_per_query: int) -> int:
    """The queries whose scores are made together: a power of two.

    The argument counts all samples and heads.
    """
    return max(2 ** (_SCORES_AT_ONCE // max(scores_per_query, 1)).bit_length() // 2, _LEAST_CHUNK)


@partial(
    jax.tree_util.register_dataclass,
    data_fields=("bias", "sinks"),
    meta_fields=("compute", "scale", "causal", "cap", "window"),
)
@dataclass(frozen=True)
class Attention:
    compute: Compute
    scale: float
    causal: bool
    cap: float | None = None  # a soft one, on the scores
    # Keys that a causal query sees, its own among them; or else those on each side of it.
    window: int | None = None
    bias: Callable[[jax.Array], jax.Array] | None = (
        None  # [queries, keys, heads], from each key's slot less the query's
    )
    sinks: jax.Array | None = None  # [heads]: the score of one more key, whose value is 0

    def __call__(
        self, flow: Flow, cache: Cache | None, q: jax.Array, k: jax.Array, v: jax.Array
    ) -> jax.Array:
        """Each is [batch, length, heads, channels], and the heads come back merged.

        `flow` has the keys' mask.
        """
        if self.compute == DEFERRED:
            return run_deferred(
                _attend,
                self,
                {key: flow[key] for key in ("mask", "lengths") if key in flow},
                q,
                k,
                v,
            )
        if cache is None and q.shape[-1] == v.shape[-1] and self._suits_cudnn(flow, q):
            return self._by_cudnn(flow, q, k, v)
        # Heads first, as the products take them, so that a cache is never transposed.
        k = k.transpose(0, 2, 3, 1)
        v = v.swapaxes(1, 2)
        if cache is None:
            return self._in_runs(q, k, v, flow["mask"])
        for name, new, axis in (("keys", k, 3), ("values", v, 2)):
            shape = (*new.shape[:axis], flow["mask"].shape[1], *new.shape[axis + 1 :])
            old = cache.get(name, jnp.zeros(shape, self.compute.cache_dtype))
            cache[name] = jax.lax.dynamic_update_slice_in_dim(
                old, new.astype(old.dtype), flow["offset"], axis
            )
        return self._in_chunks(q, cache["keys"], cache["values"], flow["mask"], flow["offset"])

    def _suits_cudnn(self, flow: Flow, q: jax.Array) -> bool:
        """It knows padding only at the end of a row, and cannot share a row's
        tokens among devices.
        """
        plain = (
            self.cap is None
            and self.bias is None
            and self.sinks is None
            and (self.causal or self.window is None)
        )
        fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= _WIDEST_CUDNN_HEAD and q.shape[1] > 1
        return (
            self.compute.has_cudnn
            and plain
            and fits
            and "lengths" in flow
            and jax.typeof(q).sharding.mesh.size <= 1
        )

    def _by_cudnn(self, flow: Flow, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
        """A causal query that is no padding sees none, and so needs no lengths."""
        if not self.causal:  # so that the padding's gradient is 0, whatever the kernel leaves there
            k, v = (jnp.where(flow["mask"][..., None, None], x, 0) for x in (k, v))
        mixed = jax.nn.dot_product_attention(
            *(x.astype(self.compute.dtype) for x in (q, k, v)),
            scale=self.scale,
            is_causal=self.causal,
            key_value_seq_lengths=None if self.causal else jnp.maximum(flow["lengths"], 1),
            local_window_size=(self.window - 1, 0)
            if self.window and self.window < q.shape[1]
            else None,
            implementation="cudnn",
        )
        return mixed.reshape(*q.shape[:2], -1).astype(jnp.float32)

    def _in_runs(self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
        """A causal run of queries is given only the keys that it can see.

        Each run is compiled by itself.
        """
        length = q.shape[1]
        runs = min(length // _LEAST_RUN, _MOST_RUNS)
        if runs < 2 or not self.causal:
            return self._in_chunks(q, k, v, mask, 0)

        def run(start: int, stop: int) -> jax.Array:
            keys = slice(max(start - self.window, 0) if self.window else 0, stop)
            return self._in_chunks(
                q[:, start:stop], k[..., keys], v[:, :, keys], mask[:, keys], start - keys.start
            )

        return jnp.concatenate(
            [run(length * at // runs, length * (at + 1) // runs) for at in range(runs)], axis=1
        )

    def _in_chunks(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, first: jax.Array | int
    ) -> jax.Array:
        """`first` is the first query's slot among the keys.

        The backward pass makes a chunk's scores again.
        """
        batch, queries, heads, _ = q.shape
        size = chunk_length(batch * heads * mask.shape[1])
        if queries <= size:
            return self._by_matmuls(q, k, v, mask, first)
        padded = jnp.pad(q, ((0, 0), (0, -queries % size), (0, 0), (0, 0)))
        chunks = padded.reshape(batch, -1, size, *q.shape[2:]).swapaxes(0, 1)
        attend = jax.checkpoint(
            lambda chunk: self._by_matmuls(chunk[0], k, v, mask, chunk[1]), prevent_cse=False
        )
        mixed = jax.lax.map(attend, (chunks, first + size * jnp.arange(len(chunks))))
        return mixed.swapaxes(0, 1).reshape(batch, padded.shape[1], -1)[:, :queries]

    def _by_matmuls(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, first: jax.Array | int
    ) -> jax.Array:
        """`k` is [batch, kv_heads, head_dim, keys], and `v` [batch, kv_heads, keys, head_dim]."""
        batch, queries, heads, head_dim = q.shape
        kv_heads, keys = v.shape[1:3]
        # A CPU gains nothing from bf16 in products this thin.
        compute = Compute() if self.compute.on_cpu else self.compute
        q = (q * self.scale).swapaxes(1, 2)
        scores = product(q.reshape(batch, kv_heads, -1, head_dim), k, compute)
        scores = soft_cap(scores.reshape(batch, heads, queries, keys), self.cap)
        distances = jnp.arange(keys) - (first + jnp.arange(queries))[:, None]
        if self.bias is not None:
            scores += self.bias(distances).transpose(2, 0, 1)
        scores = jnp.where(mask[:, None, None] & self._is_visible(distances), scores, -1e30)
        top = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True))
        if self.sinks is not None:
            top = jnp.maximum(top, jax.lax.stop_gradient(self.sinks[:, None, None]))
        odds = jnp.exp(scores - top)
        mixed = product(odds.reshape(batch, kv_heads, -1, keys), v, compute).reshape(
            batch, heads, queries, -1
        )
        total = odds.sum(axis=-1, keepdims=True)
        if self.sinks is not None:
            total += jnp.exp(self.sinks[:, None, None] - top)
        return (mixed / total).swapaxes(1, 2).reshape(batch, queries, -1)

    def _is_visible(self, distances: jax.Array) -> jax.Array | bool:
        if self.causal:
            return (
                distances <= 0
                if self.window is None
                else (distances <= 0) & (distances > -self.window)
            )
        return True if self.window is None else jnp.abs(distances) <= self.window


def _attend(compute: Compute, attention: Attention, flow: Flow, *qkv: jax.Array) -> jax.Array:
    return replace(attention, compute=compute)(flow, None, *qkv)


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    """[batch, length, heads * head_dim] -> [batch, length, heads, head_dim]."""
    return x.reshape(*x.shape[:2], -1, head_dim)
