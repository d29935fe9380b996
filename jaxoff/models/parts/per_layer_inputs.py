"""Per-layer embeddings: a second token table, of which each block reads a slice.

They travel as "per_layer".
"""

from dataclasses import dataclass

from flax import nnx

from jaxoff.models.parts.decoder import DecoderSpec, TokenEmbedding
from jaxoff.models.parts.layers import Cache, Embed, ExactLinear, Flow, replace_tokens


@dataclass(frozen=True, kw_only=True)
class PerLayerSpec(DecoderSpec):
    depth: int
    per_layer_width: int  # 0: there are none
    per_layer_vocab_size: int


class EmbeddingKeepingTokens(TokenEmbedding):
    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        return super().__call__(flow) | {"tokens": flow.get("token_ids", flow["tokens"])}


class PerLayerEmbedding(nnx.Module):
    token_table = "embed_tokens_per_layer.embedding"

    def __init__(self, spec: PerLayerSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        columns = spec.depth * spec.per_layer_width
        self.embed_tokens_per_layer = Embed(spec.per_layer_vocab_size, columns, rngs=rngs)
        self.per_layer_model_projection = ExactLinear(
            spec.width, columns, use_bias=False, rngs=rngs
        )
        self.per_layer_projection_norm = spec.norm(spec.per_layer_width)

    def __call__(self, flow: Flow, cache: Cache | None = None) -> Flow:
        spec = self.spec
        hidden = flow["hidden"]
        shape = (*hidden.shape[:2], spec.depth, spec.per_layer_width)
        looked_up = (
            self.embed_tokens_per_layer(flow["tokens"]).reshape(shape) * spec.per_layer_width**0.5
        )
        projected = self.per_layer_model_projection(hidden).reshape(shape) * spec.width**-0.5
        per_layer = (self.per_layer_projection_norm(projected) + looked_up) * 0.5**0.5
        return replace_tokens(flow, hidden) | {"per_layer": per_layer}
