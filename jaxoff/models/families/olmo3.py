"""Olmo 3: norms after each sublayer and none before, norms over all of q and of k, and mostly
windows.
"""

from functools import partial
from typing import Any, ClassVar

import jax
from flax import nnx

from jaxoff.core.compute import Compute
from jaxoff.core.model_classes import BARE, SEQUENCE_CLASSIFIER
from jaxoff.models.architecture import Architecture, ModelConfig
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import GGUFDescription
from jaxoff.models.gguf.metadata import Metadata
from jaxoff.models.gguf.rope import plain_rope
from jaxoff.models.mlx.description import FULL, SLIDING, MLXDescription, spec_of_kind
from jaxoff.models.mlx.rope import older_keys
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.layers import Cache, Flow
from jaxoff.models.parts.mlp import MLP
from jaxoff.models.parts.post_norm import PostNormResidual
from jaxoff.models.parts.rope import Rope, config_by_layer_type, rope_from_config
from jaxoff.models.parts.sublayer import Block, Sublayer

_THETA = 5e5


class AttentionNormedWhole(RotaryAttention):
    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        super().__init__(spec, rngs)
        self.q_norm = spec.norm(spec.heads * spec.head_dim)
        self.k_norm = spec.norm(spec.kv_heads * spec.head_dim)

    def _mix(self, compute: Compute, flow: Flow, cache: Cache | None, *qkv: jax.Array) -> jax.Array:
        return super()._mix(compute, flow, cache, self.q_norm(qkv[0]), self.k_norm(qkv[1]), qkv[2])


class Olmo3DecoderLayer(Block):
    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.self_attn = AttentionNormedWhole(spec, rngs)
        self.mlp = MLP(spec.mlp(), rngs)
        self.post_attention_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()

    def sublayers(self) -> tuple[Sublayer, ...]:
        return (
            self.self_attn.sublayer(
                self, None, partial(PostNormResidual, post_norm="post_attention_layernorm")
            ),
            self.spec.mlp().sublayer(
                self, None, partial(PostNormResidual, post_norm="post_feedforward_layernorm")
            ),
        )


class Olmo3(Llama):
    model_type = "olmo3"
    torch_class = "Olmo3ForCausalLM"
    other_classes = (BARE, SEQUENCE_CLASSIFIER)
    block_class = Olmo3DecoderLayer
    defaults: ClassVar = {"rms_norm_eps": 1e-5, "sliding_window": 4096}

    def _options(self) -> dict[str, Any]:
        return self._attention_biases()

    def _block_options(self, block: int) -> dict[str, Any]:
        head_dim = self.size("head_dim", self.width // self.heads)
        return {} if self._slides(block) else {"rope": self._rope(head_dim, "full_attention")}

    def _rope(self, head_dim: int, kind: str = "sliding_attention") -> Rope:
        # In transformers the config's own rope_theta reaches only the full layers.
        theta = self.config.get("rope_theta", _THETA) if kind == "full_attention" else _THETA
        return rope_from_config(
            config_by_layer_type(self.config, kind, theta), head_dim, self.max_positions
        )

    def _window(self, block: int) -> int | None:
        return self._window_if(self._slides(block))

    def _slides(self, block: int) -> bool:
        return not self._is_full_attention(block, block % 4 == 3)


class Olmo3InGGUF(GGUFDescription):
    name = "olmo2"
    model_types = ("olmo3",)
    own_head = True
    has_head_dim = False
    window_period = 4
    names: ClassVar = GGUFDescription.names | {
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def read_config(self, metadata: Metadata) -> ModelConfig:
        config = super().read_config(metadata)
        full = config["rope_parameters"]
        sliding = plain_rope(full["rope_theta"])
        return config | {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


class Olmo3InMLX(MLXDescription):
    model_types = ("olmo3",)
    ignored_keys = ("mlp_bias",)
    kinds = (SLIDING, FULL)

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | self.window_entries(architecture)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        return older_keys(spec_of_kind(self, architecture, FULL).rope)

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        """Unlike transformers, mlx-lm gives the blocks with a window the same base."""
        config = super().as_computed(architecture)
        return config | {"rope_parameters": {SLIDING: {"rope_theta": config["rope_theta"]}}}
