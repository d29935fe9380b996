"""What a family says of its model in mlx-lm. The defaults are Llama's."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from jaxoff.models.architecture import Architecture, ModelConfig, specs_of
from jaxoff.models.mlx.rope import ALL_SCALINGS, as_computed, older_keys
from jaxoff.models.parts.layers import activation

Tensors = dict[str, Any]
# From a module's name and its number of inputs to its weights, which it takes out of the tensors.
TakeDense = Callable[[str, int], np.ndarray]
FULL = "full_attention"
SLIDING = "sliding_attention"


class Conversion(NamedTuple):
    """How a small dense tensor differs from PyTorch's."""

    to_file: Callable[[np.ndarray], np.ndarray]
    from_file: Callable[[np.ndarray], np.ndarray]


class MLXDescription:
    """A family as mlx-lm has it. A subclass that sets `model_types` is found by that alone.

    mlx-lm passes over many keys of a config without a word, and has defaults of its own. So
    `entries` spells out each key that it reads, and `as_computed` gives the model that it then
    runs. A model that differs from that one is refused.

    Attributes:
        ignored_keys: those of Llama's `entries` that it does not read.
        stray_keys: those that it would act on, though the family has no such option.
        fixed_keys: what it computes whatever the config says, where transformers' defaults differ.
        activation: the key that names the MLP's activation, and the one that mlx-lm always takes.
        scalings: those of RoPE that it applies.
        kinds: the types of layer of which it needs at least one block.
        prefixes: pairs of how a tensor's name starts in a checkpoint and in mlx-lm. The first
            that fits counts.
        experts_module: the module of a block that holds the stacks of routed experts.
        dense_layers: the endings of the layers that it cannot take quantized.
    """

    model_types: ClassVar[tuple[str, ...]]
    ignored_keys: ClassVar[tuple[str, ...]] = ()
    stray_keys: ClassVar[tuple[str, ...]] = ()
    fixed_keys: ClassVar[ModelConfig] = {}
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")
    scalings: ClassVar[tuple[str, ...]] = ALL_SCALINGS
    kinds: ClassVar[tuple[str, ...]] = ()
    prefixes: ClassVar[tuple[tuple[str, str], ...]] = ()
    experts_module: ClassVar[str] = "mlp.switch_mlp"
    dense_layers: ClassVar[tuple[str, ...]] = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        """They mean to transformers what the model's own config does."""
        spec = specs_of(architecture)[0]
        entries = {
            "vocab_size": architecture.vocab_size,
            "hidden_size": architecture.width,
            "num_hidden_layers": len(architecture.chain.blocks),
            "intermediate_size": spec.mlp_width,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "rms_norm_eps": spec.epsilon,
            "max_position_embeddings": architecture.positions.trained,
            "tie_word_embeddings": architecture.head.tied,
            "attention_bias": spec.qkv_bias,
            "mlp_bias": spec.mlp_bias,
            **self.rope_entries(architecture),
        }
        return {key: value for key, value in entries.items() if key not in self.ignored_keys}

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        return older_keys(specs_of(architecture)[0].rope)

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        """The config with which transformers computes what mlx-lm does."""
        config = self.entries(architecture)
        config["model_type"] = architecture.model_type
        if config.get("rope_scaling"):
            config["rope_scaling"] = as_computed(config["rope_scaling"], self.scalings)
        if "type" in config.get("rope_parameters", ()):
            config["rope_parameters"] = as_computed(config["rope_parameters"], self.scalings)
        key, name = self.activation
        own_name = specs_of(architecture)[0].activation
        config[key] = own_name if activation(own_name) is activation(name) else name
        return config | self.fixed_keys

    def obstacle(self, architecture: Architecture) -> str | None:
        """Why mlx-lm could not run the model at all, as a clause."""
        for kind in self.kinds:
            if kind not in self.layer_types(architecture):
                return f"mlx-lm needs a block with {kind}, and it has none"
        return None

    def layer_types(self, architecture: Architecture) -> list[str]:
        return [FULL if spec.window is None else SLIDING for spec in specs_of(architecture)]

    def window_entries(self, architecture: Architecture) -> ModelConfig:
        windows = (spec.window for spec in specs_of(architecture))
        window = next(filter(None, windows), architecture.text_config.get("sliding_window"))
        return {"layer_types": self.layer_types(architecture), "sliding_window": window}

    def stored_config(self, text_config: ModelConfig) -> ModelConfig:
        """The whole config.json around the language model's."""
        return text_config

    def change(self, name: str) -> Conversion | None:
        """`name` is a tensor's in PyTorch."""
        return None

    def rebuilt(self, architecture: Architecture, tensors: Tensors, take: TakeDense) -> Tensors:
        """The tensors of PyTorch that mlx-lm stores in pieces, from those pieces."""
        return {}


def spec_of_kind(description: MLXDescription, architecture: Architecture, kind: str) -> Any:
    """That of the first block of this type, or of the first block if there is none."""
    kinds = description.layer_types(architecture)
    return specs_of(architecture)[kinds.index(kind) if kind in kinds else 0]


def given_entries(architecture: Architecture, defaults: Mapping[str, Any]) -> ModelConfig:
    """These keys of the language model's config, with transformers' defaults for them."""
    return {key: architecture.text_config.get(key, value) for key, value in defaults.items()}


def expert_counts(architecture: Architecture, count_key: str) -> ModelConfig:
    experts = architecture.chain.experts
    if experts is None:
        return {count_key: 0, "num_experts_per_tok": 1}
    return {count_key: experts.count, "num_experts_per_tok": experts.routing.per_token}
