"""Linear attention by the gated delta rule (Yang, Kautz and Hatamizadeh, 2025), as a block's
`linear_attn`.

Each head keeps a matrix S, [key, value]. With a decay a and a rate b from each token,

    u = b (v - a S^T k),    S <- a S + k u^T,    output = S^T q
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.scipy.linalg import solve_triangular

from jaxoff.models.parts.attention import split_heads
from jaxoff.models.parts.decoder import DecoderSpec
from jaxoff.models.parts.layers import Cache, ExactLinear, Flow, Group, Linear, RMSNorm, activation
from jaxoff.models.parts.residual import Residual
from jaxoff.models.parts.sublayer import Axis, Block, Folding
from jaxoff.quant.matmul import exact_matmul

_CHUNK = 64


@dataclass(frozen=True)
class DeltaSpec:
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution along the tokens

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def state_size(self) -> int:
        return self.value_heads * self.key_dim * self.value_dim + self.taps * self.channels


class GatedDeltaNet(nnx.Module):
    """The convolution, and all that gives the decay and the rate, keep their precision."""

    def __init__(self, spec: DecoderSpec, delta: DeltaSpec, rngs: nnx.Rngs) -> None:
        self.delta = delta
        self.act_fn = activation(spec.activation)
        values = delta.value_heads * delta.value_dim
        linear = partial(Linear, use_bias=False, rngs=rngs)
        exact = partial(ExactLinear, use_bias=False, rngs=rngs)
        self.in_proj_qkv = linear(spec.width, delta.channels)
        self.in_proj_z = linear(spec.width, values)
        self.in_proj_a, self.in_proj_b = (exact(spec.width, delta.value_heads) for _ in range(2))
        self.A_log, self.dt_bias = (nnx.Param(jnp.zeros(delta.value_heads)) for _ in range(2))
        self.conv1d = Group(weight=nnx.Param(jnp.zeros((delta.channels, 1, delta.taps))))
        self.norm = RMSNorm(delta.value_dim, spec.epsilon)
        self.out_proj = linear(values, spec.width)

    def sublayer(self, block: Block, norm: str) -> Residual:
        qkv, z, out = (f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "out_proj"))
        heads = Axis("heads", self.delta.value_heads)
        mix = partial(self._mix, block.part(norm))
        inputs = {qkv: Axis("kv_heads", self.delta.key_heads), z: heads}
        return _Unfolded(block, norm, inputs, mix, out, heads, others=("linear_attn",))

    def _mix(
        self, norm: RMSNorm, flow: Flow, cache: Cache | None, qkv: jax.Array, z: jax.Array
    ) -> jax.Array:
        delta = self.delta
        kept = {} if cache is None else cache
        batch, length = qkv.shape[:2]
        is_real = jax.lax.dynamic_slice_in_dim(flow["mask"], flow.get("offset", 0), length, axis=1)[
            ..., None
        ]
        normed = is_real * norm(flow["hidden"])
        keys = delta.key_heads * delta.key_dim
        q, k, v = jnp.split(
            self.act_fn(self._convolve(is_real * qkv, kept)), [keys, 2 * keys], axis=-1
        )
        q, k = (
            _unit(split_heads(x, delta.key_dim)).repeat(delta.value_heads // delta.key_heads, 2)
            for x in (q, k)
        )
        log_decay = -jnp.exp(jnp.float32(self.A_log[...])) * jax.nn.softplus(
            self.in_proj_a(normed) + self.dt_bias[...]
        )
        rate = jax.nn.sigmoid(self.in_proj_b(normed))
        v = split_heads(v, delta.value_dim)
        state = kept.get(
            "state", jnp.zeros((batch, delta.value_heads, delta.key_dim, delta.value_dim))
        )
        kept["state"], outputs = delta_rule(
            state, q * delta.key_dim**-0.5, k, v, log_decay[..., None], rate[..., None]
        )
        return self.norm(outputs).reshape(z.shape) * jax.nn.silu(z)

    def _convolve(self, x: jax.Array, kept: Cache) -> jax.Array:
        """Each channel by itself, over its token and those before it.

        One more is kept, so that there always is one.
        """
        taps = self.delta.taps
        length = x.shape[1]
        joined = jnp.concat([kept.get("recent", jnp.zeros((len(x), taps, x.shape[2]))), x], axis=1)
        kept["recent"] = joined[:, -taps:]
        weight = self.conv1d.weight[...]  # type: ignore[attr-defined]
        return jnp.asarray(
            sum(joined[:, 1 + tap :][:, :length] * weight[:, 0, tap] for tap in range(taps))
        )


class _Unfolded(Residual):
    def foldings(self) -> tuple[Folding, ...]:
        """Layers that keep their precision read the norm too."""
        return ()


def _unit(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)


# Outside a caller's `jit`, the scan would be compiled again for each call.
@partial(jax.jit, inline=True)
def delta_rule(state: jax.Array, *tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The last state, and the outputs.

    `tokens` are q, k, v, log(a) and b, each [batch, length, heads, any].
    """
    batch, length, heads, _ = tokens[0].shape
    size = min(length, _CHUNK)

    def in_chunks(x: jax.Array) -> jax.Array:
        # Such a token leaves the state as it is.
        x = jnp.pad(x, ((0, 0), (0, -length % size), (0, 0), (0, 0)))
        return x.reshape(batch, -1, size, heads, x.shape[-1]).transpose(1, 0, 3, 2, 4)

    state, outputs = jax.lax.scan(
        jax.checkpoint(_through_chunk, prevent_cse=False), state, [*map(in_chunks, tokens)]
    )
    return state, outputs.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, outputs.shape[-1])[
        :, :length
    ]


def _through_chunk(state: jax.Array, chunk: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Each u depends on those before it in the chunk, which makes a triangular
    system of them all.
    """
    q, k, v, log_decay, rate = chunk  # [batch, heads, tokens, any]
    so_far = jnp.cumsum(log_decay, axis=2)
    size = q.shape[2]
    # The decay from j to i.
    between = jnp.exp(jnp.where(jnp.tri(size, dtype=bool), so_far - so_far.mT, -jnp.inf))
    updates = rate * (v - exact_matmul(k * jnp.exp(so_far), state))
    if size > 1:
        updates = solve_triangular(
            rate * between * exact_matmul(k, k.mT), updates, lower=True, unit_diagonal=True
        )
    outputs = exact_matmul(q * jnp.exp(so_far), state) + exact_matmul(
        between * exact_matmul(q, k.mT), updates
    )
    last = so_far[:, :, -1:]
    return jnp.exp(last) * state + exact_matmul((k * jnp.exp(last - so_far)).mT, updates), outputs
