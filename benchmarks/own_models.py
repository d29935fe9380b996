"""Small Linen and NNX language models, written as anyone would, with no thought of jaxoff.

`nudge` is for gradients.
"""

from typing import Any

import jax
from flax import linen as nn, nnx

VOCABULARY = 96


class LinenBlock(nn.Module):
    use_bias: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, _: None = None) -> tuple[jax.Array, None]:
        width = x.shape[-1]
        x += nn.MultiHeadDotProductAttention(4, use_bias=self.use_bias, name="attention")(
            nn.RMSNorm()(x)
        )
        hidden = nn.gelu(nn.Dense(2 * width, use_bias=self.use_bias, name="up")(nn.RMSNorm()(x)))
        return x + hidden @ self.param(
            "w", nn.initializers.lecun_normal(), (2 * width, width)
        ), None


class LinenModel(nn.Module):
    width: int = 32
    use_bias: bool = False
    vocabulary: int = VOCABULARY

    @nn.compact
    def __call__(self, tokens: jax.Array, nudge: Any = 0.0) -> jax.Array:
        embed = nn.Embed(self.vocabulary, self.width, name="embed")
        x, _ = LinenBlock(self.use_bias, name="first")(embed(tokens) + nudge)
        blocks = nn.scan(
            nn.remat(LinenBlock), variable_axes={"params": 0}, split_rngs={"params": True}, length=3
        )
        return embed.attend(blocks(self.use_bias, name="blocks")(x, None)[0])


class NNXBlock(nnx.Module):
    def __init__(self, width: int, rngs: nnx.Rngs) -> None:
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(4, width, decode=False, keep_rngs=False, rngs=rngs)
        self.up = nnx.Einsum("btd,df->btf", (width, 2 * width), rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm(x))
        return x + self.down(jax.nn.gelu(self.up(x)))


class NNXModel(nnx.Module):
    def __init__(self, width: int = 32, vocabulary: int = VOCABULARY) -> None:
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(vocabulary, width, rngs=rngs)
        self.first = NNXBlock(width, rngs)
        self.blocks = nnx.vmap(lambda key: NNXBlock(width, nnx.Rngs(key)))(
            jax.random.split(rngs(), 3)
        )
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)

    def __call__(self, tokens: jax.Array, nudge: Any = 0.0) -> jax.Array:
        through = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(through(self.first(self.embed(tokens) + nudge), self.blocks))
