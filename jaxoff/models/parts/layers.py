"""Layers that the families share. Activations are float32, whatever dtype the weights are stored in."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.errors import JaxoffError
from jaxoff.quant.rounding import round_tokens

# What passes from stage to stage:
#   tokens     [batch, length]         until they are embedded
#   hidden     [batch, length, width]
#   positions  [batch, length]
#   mask       [batch, keys]           false on padding; keys == length unless there is a cache
#   offset     []                      with a cache: the slot of the first new token
#   memory, memory_mask                the encoder's output, in a decoder that has one
#   decoder_tokens, decoder_mask       carried through an encoder
Flow = dict[str, Any]

# One block's keys and values. A block fills an empty one, and updates it in place within one trace.
Cache = dict[str, jax.Array]

_LEAST_QUERIES, _MOST_RUNS = 128, 4
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activation(name: str) -> Callable[[jax.Array], jax.Array]:
    if name not in _ACTIVATIONS:
        raise JaxoffError(f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[name]


def matmul_dtype() -> Any:
    """bf16 on accelerators and float32 on CPU, unless `jax.default_matmul_precision` asks for the other."""
    precision = jax.default_matmul_precision.value
    if precision in (None, "default"):
        return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    return jnp.bfloat16 if precision == "bfloat16" else jnp.float32


def matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    if right.ndim == 2 and left.ndim != 2 and jax.default_backend() == "cpu":
        # With two axes of tokens, XLA's CPU backend takes twice as long over the gradient of `right`.
        return matmul(left.reshape(-1, left.shape[-1]), right).reshape(*left.shape[:-1], right.shape[1])
    if right.ndim == 2 and _bf16_on_cpu():
        return _plain_matmul(left, right)
    dtype = matmul_dtype()
    return jnp.matmul(left.astype(dtype), right.astype(dtype), preferred_element_type=jnp.float32)


def transpose_for_matmul(matrix: jax.Array) -> jax.Array:
    """For `matmul`. XLA's CPU backend multiplies in bf16 only what is not transposed, so there it is a copy."""
    if not _bf16_on_cpu():
        return matrix.T
    return jax.lax.optimization_barrier(matrix.T.astype(jnp.bfloat16).ravel()).reshape(matrix.shape[::-1])


def _bf16_on_cpu() -> bool:
    return jax.default_backend() == "cpu" and matmul_dtype() == jnp.bfloat16


@jax.custom_vjp
def _plain_matmul(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left.astype(jnp.bfloat16), right.astype(jnp.bfloat16), preferred_element_type=jnp.float32)


def _plain_matmul_back(operands: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    left, right = operands
    to_left, to_right = (
        _plain_matmul(cotangent, transpose_for_matmul(right)),
        _plain_matmul(transpose_for_matmul(left), cotangent),
    )
    return to_left.astype(left.dtype), to_right.astype(right.dtype)


_plain_matmul.defvjp(lambda *operands: (_plain_matmul(*operands), operands), _plain_matmul_back)


class Linear(nnx.Linear):
    activation_bits: int | None = None

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        if self.activation_bits:
            inputs = round_tokens(inputs, self.activation_bits)
        outputs = matmul(inputs, self.kernel[...])
        return outputs if self.bias is None else outputs + self.bias[...]


class Embed(nnx.Embed):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        # Under `jit` nobody can check the ids: a bad one gives NaN, and not some other token's row.
        rows = self.embedding[...].at[inputs].get(mode="fill", wrap_negative_indices=False)
        return rows.astype(jnp.float32)


class Constant(nnx.Variable):
    """A value that differs from block to block but is no weight. It is traced, so blocks compile once."""


def split_heads(x: jax.Array, head_dim: int) -> jax.Array:
    """[batch, length, heads * head_dim] -> [batch, length, heads, head_dim]."""
    return x.reshape(*x.shape[:2], -1, head_dim)


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, scale: float, bias: jax.Array | None = None
) -> jax.Array:
    """Attention over split heads, merged again. `mask` is [batch, queries or 1, keys]."""
    if jax.default_backend() == "cpu":
        return _attend_by_matmuls(q, k.astype(jnp.float32), v.astype(jnp.float32), mask, scale, bias)
    q, k, v = (x.astype(matmul_dtype()) for x in (q, k, v))
    mixed = jax.nn.dot_product_attention(q, k, v, bias=bias, mask=mask[:, None], scale=scale)
    return mixed.reshape(*q.shape[:2], -1).astype(jnp.float32)


def _attend_by_matmuls(
    q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array, scale: float, bias: jax.Array | None
) -> jax.Array:
    """On CPU this takes less than half the time of `jax.nn.dot_product_attention`."""
    (batch, queries, heads, head_dim), (keys, kv_heads) = q.shape, k.shape[1:3]
    q, k, v = (x.swapaxes(1, 2) for x in (q * scale, k, v))
    scores = (q.reshape(batch, kv_heads, -1, head_dim) @ k.mT).reshape(batch, heads, queries, keys)
    scores = jnp.where(mask[:, None], scores if bias is None else scores + bias, -1e30)
    odds = jnp.exp(scores - jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True)))
    mixed = (odds.reshape(batch, kv_heads, -1, keys) @ v).reshape(q.shape) / odds.sum(axis=-1, keepdims=True)
    return mixed.swapaxes(1, 2).reshape(batch, queries, -1)


def attend_causally(
    flow: Flow,
    cache: Cache | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    scale: float,
    bias: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    if cache is not None:
        for name, new in (("keys", k), ("values", v)):
            empty = jnp.zeros((*flow["mask"].shape, *new.shape[2:]), matmul_dtype())
            old = cache.get(name, empty)
            cache[name] = jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), flow["offset"], 1)
        k, v = cache["keys"], cache["values"]
    distances = key_distances(flow)
    visible = distances <= 0 if window is None else (distances <= 0) & (distances > -window)
    mask, length = flow["mask"][:, None] & visible, q.shape[1]
    runs = min(length // _LEAST_QUERIES, _MOST_RUNS)
    if cache is not None or runs < 2 or jax.default_backend() != "cpu":
        return attend(q, k, v, mask, scale, bias)

    def run(start: int, stop: int) -> jax.Array:
        """These queries see no key after `stop`, so its scores need not be made."""
        own_bias = None if bias is None else bias[..., start:stop, :stop]
        return attend(q[:, start:stop], k[:, :stop], v[:, :stop], mask[:, start:stop, :stop], scale, own_bias)

    return jnp.concatenate([run(length * at // runs, length * (at + 1) // runs) for at in range(runs)], axis=1)


def key_distances(flow: Flow) -> jax.Array:
    """[queries, keys]: the key's slot minus the query's."""
    queries = flow.get("offset", 0) + jnp.arange(flow["hidden"].shape[1])
    return jnp.arange(flow["mask"].shape[1]) - queries[:, None]


def replace_tokens(flow: Flow, hidden: jax.Array) -> Flow:
    """`flow` with `hidden` in place of its tokens."""
    return {name: value for name, value in flow.items() if name != "tokens"} | {"hidden": hidden}
