"""Layers that the families share.

Activations are float32, whatever dtype the weights are stored in.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxoff.core.compute import Compute, on_target_platform
from jaxoff.core.errors import JaxoffError
from jaxoff.models.parts.layout import check_layout
from jaxoff.quant.matmul import Weight, matmul, values_of, with_values
from jaxoff.quant.qarray import QArray

# What passes from stage to stage. A family may add its own entries, such as a router's choices,
# and should drop them after their last use.
#
#   tokens     [batch, length]          until they are embedded
#   hidden     [batch, length, width]
#   positions  [batch, length]
#   mask       [batch, keys]            false on padding; keys == length unless there is a cache
#   lengths    [batch]                  only where the padding is known to be at the rows' ends
#   offset     []                       with a cache: the slot of the first new token
#   token_ids  [batch, length]          the first ids, where `tokens` index a part of the table
#   memory, memory_mask                 the encoder's output, in a decoder that has one
#   decoder_tokens, decoder_mask        carried through an encoder
Flow = dict[str, Any]

# One block's keys and values, or its recurrent state. It fills an empty one, and updates it in
# place in one trace.
Cache = dict[str, jax.Array]

# Outside the walks, each product asks for the platform by itself. Asking once for a whole block
# would put the block inside a `jax.lax.switch`, where a user's module could not update its state.
DEFERRED = Compute("deferred")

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
        raise JaxoffError(
            f"The activation {name!r} is not supported. Supported: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def soft_cap(values: jax.Array, cap: float | None) -> jax.Array:
    return cap * jnp.tanh(values / cap) if cap else values


@partial(jax.jit, static_argnums=0)
def run_deferred(function: Callable[..., Any], *arrays: Any) -> Any:
    """`function(compute, *arrays)`, for the platform that is compiled for.

    Equal layers share one trace.
    """
    return on_target_platform(function, *arrays)


def _multiply(compute: Compute, inputs: jax.Array, weight: Weight) -> jax.Array:
    return (
        run_deferred(_multiply, inputs, weight)
        if compute == DEFERRED
        else matmul(inputs, weight, compute)
    )


def call_linear(layer: Any, inputs: jax.Array, compute: Compute) -> jax.Array:
    """Outside the walks the layer may be a user's module, which knows no `Compute`."""
    return layer(inputs) if compute == DEFERRED else layer(inputs, compute)


def add_adapter(kernel: Weight, a: jax.Array, b: jax.Array) -> Weight:
    return with_values(kernel, values_of(kernel) + jnp.matmul(a, b, precision="highest"))


class Linear(nnx.Linear):
    """Its kernel is an array or a `QArray`."""

    lora_a: nnx.Variable  # of an adapter, if its blueprint gives it one
    lora_b: nnx.Variable

    @property
    def weight(self) -> Weight:
        kernel = self.kernel.get_value()
        return (
            add_adapter(kernel, self.lora_a[...], self.lora_b[...])
            if hasattr(self, "lora_a")
            else kernel
        )

    def __call__(self, inputs: jax.Array, compute: Compute = DEFERRED) -> jax.Array:
        check_layout(self)
        outputs = _multiply(compute, inputs, self.kernel.get_value())
        if hasattr(self, "lora_a"):
            outputs += _multiply(
                compute, _multiply(compute, inputs, self.lora_a[...]), self.lora_b[...]
            )
        return outputs if self.bias is None else outputs + self.bias[...]


class ExactLinear(nnx.Linear):
    """A small layer on which much depends, such as a router.

    It is never quantized, and computes in float32.
    """

    def __init__(self, rows: int, columns: int, *, use_bias: bool, rngs: nnx.Rngs) -> None:
        super().__init__(
            rows, columns, use_bias=use_bias, dtype=jnp.float32, precision="highest", rngs=rngs
        )


def layer_norm(width: int, epsilon: float, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x^2] - E[x]^2, loses digits to large activations.
    return nnx.LayerNorm(width, epsilon=epsilon, use_fast_variance=False, rngs=rngs)


def inverse_size(x: jax.Array, epsilon: float) -> jax.Array:
    return jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + epsilon)


class RMSNorm(nnx.Module):
    """Its gains are stored less `offset`."""

    def __init__(self, width: int, epsilon: float, offset: float = 0) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.epsilon = epsilon
        self.offset = offset

    @property
    def gains(self) -> jax.Array:
        return self.scale[...].astype(jnp.float32) + self.offset

    def inverse_size(self, x: jax.Array) -> jax.Array:
        return inverse_size(x, self.epsilon)

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * (self.inverse_size(x) * self.gains)


class Group(nnx.Module):
    """A named level of the Hugging Face module tree that computes nothing itself."""

    def __init__(self, **children: nnx.Module | nnx.Param) -> None:
        for name, child in children.items():
            setattr(self, name, child)


class Embed(nnx.Embed):
    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        # Under `jit` nobody can check the ids: a bad one gives NaN, and not some other token's row.
        table = self.embedding.get_value()
        # Only the rows in use are unpacked.
        if isinstance(table, QArray) and table.input_axes == (1,):
            rows = (
                jax.tree.map(jnp.asarray, table)
                .columns(inputs.ravel())
                .dequantize()
                .T.reshape(*inputs.shape, -1)
            )
            return jnp.where(((inputs >= 0) & (inputs < table.shape[0]))[..., None], rows, jnp.nan)
        return (
            values_of(table)
            .at[inputs]
            .get(mode="fill", wrap_negative_indices=False)
            .astype(jnp.float32)
        )


class Constant(nnx.Variable):
    """A value that differs from block to block but is no weight.

    It is traced, so blocks compile once.
    """


def replace_tokens(flow: Flow, hidden: jax.Array) -> Flow:
    """`flow` with `hidden` in place of its tokens."""
    return without(flow, ("tokens", "token_ids")) | {"hidden": hidden}


def without(flow: Flow, names: Collection[str]) -> Flow:
    return {name: value for name, value in flow.items() if name not in names}
