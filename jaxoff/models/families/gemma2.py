"""Gemma 2: norms before and after each sublayer, soft caps on scores and logits, and a window in
every other block.
"""

from functools import partial
from typing import Any, ClassVar

from flax import nnx

from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.families.llama import Llama
from jaxoff.models.gguf.description import WINDOW, GGUFDescription, check_one_rope, spec_of
from jaxoff.models.gguf.metadata import Entries, Metadata
from jaxoff.models.mlx.description import MLXDescription
from jaxoff.models.parts.decoder import DecoderSpec, RotaryAttention
from jaxoff.models.parts.mlp import MLP
from jaxoff.models.parts.post_norm import PostNormResidual
from jaxoff.models.parts.sublayer import Block, Sublayer

# A config and a GGUF header have the same names for these.
LOGIT_CAP = "final_logit_softcapping"
_SCORE_CAP = "attn_logit_softcapping"


class Gemma2DecoderLayer(Block):
    aliases = ("Gemma3DecoderLayer",)

    def __init__(self, spec: DecoderSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.self_attn = RotaryAttention(spec, rngs)
        self.mlp = MLP(spec.mlp(), rngs)
        self.input_layernorm = spec.norm()
        self.post_attention_layernorm = spec.norm()
        self.pre_feedforward_layernorm = spec.norm()
        self.post_feedforward_layernorm = spec.norm()

    def sublayers(self) -> tuple[Sublayer, ...]:
        attention = partial(PostNormResidual, post_norm="post_attention_layernorm")
        mlp = partial(PostNormResidual, post_norm="post_feedforward_layernorm")
        return (
            self.self_attn.sublayer(self, "input_layernorm", attention),
            self.spec.mlp().sublayer(self, "pre_feedforward_layernorm", mlp),
        )


class Gemma2(Llama):
    model_type = "gemma2"
    torch_class = "Gemma2ForCausalLM"
    block_class = Gemma2DecoderLayer
    tied_by_default = True
    norm_offset = 1
    unsupported_keys = (*Llama.unsupported_keys, "use_bidirectional_attention")
    defaults: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",  # transformers ignores the hidden_act beside it
        "max_position_embeddings": 8192,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "final_logit_softcapping": 30.0,
        "attn_logit_softcapping": 50.0,
    }

    def _describe(self) -> None:
        super()._describe()
        self.logit_cap = self._cap("final_logit_softcapping")

    def _options(self) -> dict[str, Any]:
        return self._attention_biases() | {
            "activation": self.config["hidden_activation"],
            "score_scale": float(self.config["query_pre_attn_scalar"]) ** -0.5,
            "score_cap": self._cap("attn_logit_softcapping"),
            "embedding_scale": self.width**0.5,
        }

    def _cap(self, key: str) -> float | None:
        return None if self.config.get(key) is None else float(self.config[key])

    def _window(self, block: int) -> int | None:
        return self._window_if(not self._is_full_attention(block, block % 2 == 1))


class GemmaInGGUF(GGUFDescription):
    """What the files of all generations share."""

    names: ClassVar = GGUFDescription.names | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        if architecture.head.logit_cap:
            entries[LOGIT_CAP] = architecture.head.logit_cap
        return entries

    @staticmethod
    def read_score_scale(config: ModelConfig, depth_of_27b: int) -> ModelConfig:
        """No key has the scale. llama.cpp knows the one model that differs by its depth."""
        scalar = config["head_dim"]
        if config["num_hidden_layers"] == depth_of_27b:
            scalar = config["hidden_size"] // config["num_attention_heads"]
        return {"query_pre_attn_scalar": scalar}


class Gemma2InGGUF(GemmaInGGUF):
    name = "gemma2"
    model_types = ("gemma2",)
    own_head = False
    window_period = 2

    def describe(self, architecture: Architecture) -> Entries:
        entries = super().describe(architecture)
        if cap := spec_of(architecture).score_cap:
            entries[_SCORE_CAP] = cap
        return entries

    def read_config(self, metadata: Metadata) -> ModelConfig:
        check_one_rope(metadata)
        # This raises if the key is missing, where llama.cpp would take a window of its own.
        metadata.size(WINDOW, most=2**31)
        config = super().read_config(metadata) | {
            _SCORE_CAP: metadata.number(_SCORE_CAP, 50.0),
            LOGIT_CAP: metadata.number(LOGIT_CAP, 30.0),
        }
        return config | self.read_score_scale(config, depth_of_27b=46)


class Gemma2InMLX(MLXDescription):
    model_types = ("gemma2",)
    ignored_keys = ("attention_bias", "mlp_bias")
    fixed_keys: ClassVar = {"sliding_window": None, "tie_word_embeddings": True}
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    scalings = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | {
            "query_pre_attn_scalar": architecture.text_config["query_pre_attn_scalar"],
            "attn_logit_softcapping": specs_of(architecture)[0].score_cap,
            "final_logit_softcapping": architecture.head.logit_cap,
        }

    def obstacle(self, architecture: Architecture) -> str | None:
        if specs_of(architecture)[0].score_cap and architecture.head.logit_cap:
            return None
        return "mlx-lm always caps its scores and its logits"
