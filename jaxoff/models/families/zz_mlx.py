from typing import ClassVar

import numpy as np

from jaxoff.models.architecture import Architecture
from jaxoff.models.families.qwen3_5 import _delta_of
from jaxoff.models.mlx.description import (
    FULL,
    SLIDING,
    Change,
    MLXDescription,
    ModelConfig,
    TakeDense,
    Tensors,
    expert_counts,
    given,
    spec_of_kind,
    specs_of,
)
from jaxoff.models.mlx.rope import ORIGINAL, as_computed, older_keys, rope_parameters


class LlamaInMLX(MLXDescription):
    model_types = ("llama",)


class MistralInMLX(MLXDescription):
    model_types = ("mistral",)
    fixed_keys: ClassVar = {"sliding_window": None}


class Qwen2InMLX(MLXDescription):
    model_types = ("qwen2",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")


class Qwen3InMLX(MLXDescription):
    model_types = ("qwen3",)
    ignored_keys = ("attention_bias", "mlp_bias")


class Ministral3InMLX(MLXDescription):
    model_types = ("ministral3",)
    ignored_keys = ("attention_bias", "mlp_bias")

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return {"rope_parameters": rope_parameters(spec.rope) | {ORIGINAL: spec.period}}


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


class Gemma3InMLX(MLXDescription):
    model_types = ("gemma3_text",)
    ignored_keys = ("attention_bias", "mlp_bias")
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    kinds = (FULL,)

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | {
            "query_pre_attn_scalar": architecture.text_config["query_pre_attn_scalar"],
            "sliding_window": architecture.text_config["sliding_window"],
            "sliding_window_pattern": self.layer_types(architecture).index(FULL) + 1,
        }

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        local = spec_of_kind(self, architecture, SLIDING).rope.settings["rope_theta"]
        full = spec_of_kind(self, architecture, FULL)
        return older_keys(full.rope) | {"rope_local_base_freq": local}


class Gemma4InMLX(MLXDescription):
    model_types = ("gemma4_text",)
    ignored_keys = ("attention_bias", "mlp_bias")
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    experts_module = "experts.switch_glu"

    def entries(self, architecture: Architecture) -> ModelConfig:
        sliding = spec_of_kind(self, architecture, SLIDING)
        full = spec_of_kind(self, architecture, FULL)
        entries = super().entries(architecture) | self.window_entries(architecture)
        entries |= {
            "head_dim": sliding.head_dim,
            "num_key_value_heads": sliding.kv_heads,
            "global_head_dim": full.head_dim,
            "num_global_key_value_heads": full.kv_heads,
            "attention_k_eq_v": full.keys_are_values,
            "num_kv_shared_layers": sum(bool(spec.reuses) for spec in specs_of(architecture)),
            "hidden_size_per_layer_input": full.per_layer_width,
            "vocab_size_per_layer_input": full.per_layer_vocab_size,
            "final_logit_softcapping": architecture.head.logit_cap,
        }
        switches = dict.fromkeys(("use_double_wide_mlp", "enable_moe_block"), False)
        experts = dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size"))
        return entries | given(architecture, switches | experts)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        ropes = {kind: spec_of_kind(self, architecture, kind).rope for kind in (SLIDING, FULL)}
        return {"rope_parameters": {kind: rope_parameters(rope) for kind, rope in ropes.items()}}

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        config = super().as_computed(architecture)
        ropes = config["rope_parameters"].items()
        computed = {kind: as_computed(rope, self.scalings) for kind, rope in ropes}
        return config | {"rope_parameters": computed}


class Phi3InMLX(MLXDescription):
    model_types = ("phi3",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")
    scalings = ("longrope",)

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        settings = specs_of(architecture)[0].rope.settings
        return super().rope_entries(architecture) | {
            "partial_rotary_factor": settings["partial_rotary_factor"],
            ORIGINAL: settings["original"],
        }


class GraniteInMLX(MLXDescription):
    model_types = ("granite",)
    ignored_keys: ClassVar[tuple[str, ...]] = ("head_dim",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        multipliers = (f"{part}_multiplier" for part in ("embedding", "attention", "residual"))
        factors = dict.fromkeys((*multipliers, "logits_scaling"), 1.0)
        return super().entries(architecture) | given(architecture, factors)


class GraniteMoeInMLX(GraniteInMLX):
    model_types = ("granitemoe",)
    experts_module = "block_sparse_moe.switch_mlp"

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | expert_counts(architecture, "num_local_experts")


class MixtralInMLX(MLXDescription):
    model_types = ("mixtral",)
    ignored_keys = ("head_dim", "attention_bias", "mlp_bias")
    scalings = ()
    experts_module = "block_sparse_moe.switch_mlp"

    def entries(self, architecture: Architecture) -> ModelConfig:
        return super().entries(architecture) | expert_counts(architecture, "num_local_experts")


class Qwen3MoeInMLX(MLXDescription):
    model_types = ("qwen3_moe",)
    ignored_keys = ("attention_bias", "mlp_bias")
    scalings = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        config = architecture.text_config
        options = {"decoder_sparse_step": 1, "moe_intermediate_size": 768, "norm_topk_prob": False}
        return {
            **super().entries(architecture),
            **given(architecture, options),
            **expert_counts(architecture, "num_experts"),
            "mlp_only_layers": config.get("mlp_only_layers") or [],
        }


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


class SmolLM3InMLX(MLXDescription):
    model_types = ("smollm3",)
    kinds = (FULL,)

    def entries(self, architecture: Architecture) -> ModelConfig:
        has_rope = [int(bool(spec.rope.frequencies)) for spec in specs_of(architecture)]
        entries = super().entries(architecture) | self.window_entries(architecture)
        return entries | {"no_rope_layers": has_rope}

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        # The last stage has the model's RoPE, which any block may be without.
        return older_keys(architecture.chain.stages[-1].blueprint.spec.rope)


class _GroupedExpertsInMLX(MLXDescription):
    def entries(self, architecture: Architecture) -> ModelConfig:
        config = architecture.text_config
        sizes = ("moe_intermediate_size", "n_group", "topk_group", "routed_scaling_factor")
        return {
            **super().entries(architecture),
            **expert_counts(architecture, "n_routed_experts"),
            **{key: config[key] for key in sizes},
            "first_k_dense_replace": config["first_k_dense_replace"] or 0,
            "n_shared_experts": config.get("n_shared_experts") or 1,
            "norm_topk_prob": bool(config.get("norm_topk_prob", True)),
            "topk_method": "noaux_tc",
            "moe_layer_freq": 1,
        }

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        config = super().as_computed(architecture)
        if config["num_experts_per_tok"] == 1:
            config["norm_topk_prob"] = False
        return config | {"tie_word_embeddings": False}


class DeepseekV3InMLX(_GroupedExpertsInMLX):
    """mlx-lm splits `kv_b_proj` by head and transposes one half, which it would round again."""

    model_types = ("deepseek_v3",)
    ignored_keys = ("head_dim", "mlp_bias")
    dense_layers = (".kv_b_proj",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return super().entries(architecture) | {
            "q_lora_rank": spec.q_rank,
            "kv_lora_rank": spec.kv_rank,
            "qk_rope_head_dim": spec.head_dim,
            "qk_nope_head_dim": spec.plain_dim,
            "v_head_dim": spec.value_dim,
        }

    def rebuilt(self, architecture: Architecture, tensors: Tensors, take: TakeDense) -> Tensors:
        spec = specs_of(architecture)[0]
        rebuilt = {}
        for block in architecture.chain.blocks:
            attention = f"{block.prefix}.self_attn"
            if f"{attention}.embed_q.weight" in tensors:
                keys = take(f"{attention}.embed_q", spec.plain_dim).swapaxes(1, 2)
                values = take(f"{attention}.unembed_out", spec.kv_rank)
                by_head = np.concatenate([keys, values], axis=1)
                rebuilt[f"{attention}.kv_b_proj.weight"] = by_head.reshape(-1, spec.kv_rank)
        return rebuilt


class Glm4MoeInMLX(_GroupedExpertsInMLX):
    model_types = ("glm4_moe",)
    ignored_keys = ("mlp_bias",)
    scalings = ()

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return super().entries(architecture) | {
            "use_qk_norm": spec.qk_norm,
            "partial_rotary_factor": spec.rope.settings["partial_rotary_factor"],
        }


class Qwen3_5InMLX(MLXDescription):
    """mlx-lm has only the multimodal class, of which it runs the language model."""

    model_types = ("qwen3_5_text",)
    ignored_keys = ("mlp_bias",)
    kinds = (FULL,)
    prefixes = (("", "language_model."),)

    def entries(self, architecture: Architecture) -> ModelConfig:
        entries = super().entries(architecture)
        entries["full_attention_interval"] = self.layer_types(architecture).index(FULL) + 1
        if delta := _delta_of(architecture):
            entries |= {
                "linear_num_key_heads": delta.key_heads,
                "linear_num_value_heads": delta.value_heads,
                "linear_key_head_dim": delta.key_dim,
                "linear_value_head_dim": delta.value_dim,
                "linear_conv_kernel_dim": delta.taps,
            }
        return entries

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        return {"rope_parameters": rope_parameters(specs_of(architecture)[0].rope)}

    def layer_types(self, architecture: Architecture) -> list[str]:
        return ["linear_attention" if spec.delta else FULL for spec in specs_of(architecture)]

    def stored_config(self, text_config: ModelConfig) -> ModelConfig:
        outer_type = text_config["model_type"].removesuffix("_text")
        shared = ("dtype", "torch_dtype", "eos_token_id", "tie_word_embeddings")
        outer = {key: text_config[key] for key in shared if key in text_config}
        return {"model_type": outer_type, **outer, "text_config": text_config}

    def change(self, name: str) -> Change | None:
        if name.endswith(".conv1d.weight"):
            return Change(lambda taps: taps.swapaxes(1, 2), lambda taps: taps.swapaxes(1, 2))
        if name.endswith("norm.weight") and ".linear_attn." not in name:
            # mlx-lm stores the whole gain.
            return Change(lambda scale: scale + 1, lambda gain: gain.astype(np.float32) - 1)
        return None


class Qwen3_5MoeInMLX(Qwen3_5InMLX):
    model_types = ("qwen3_5_moe_text",)

    def entries(self, architecture: Architecture) -> ModelConfig:
        experts = specs_of(architecture)[0].experts
        return {
            **super().entries(architecture),
            **expert_counts(architecture, "num_experts"),
            "moe_intermediate_size": experts.mlp_width,
            "shared_expert_intermediate_size": experts.shared_width,
            "norm_topk_prob": True,
        }


class GptOssInMLX(MLXDescription):
    model_types = ("gpt_oss",)
    ignored_keys = ("attention_bias", "mlp_bias")
    fixed_keys: ClassVar = {"tie_word_embeddings": False}
    scalings = ("linear", "llama3", "yarn")
    kinds = (SLIDING, FULL)
    experts_module = "mlp.experts"

    def entries(self, architecture: Architecture) -> ModelConfig:
        entries = super().entries(architecture) | self.window_entries(architecture)
        return entries | expert_counts(architecture, "num_local_experts")

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        """Without any settings for RoPE, transformers would take YaRN."""
        return super().as_computed(architecture) | {"rope_parameters": {"rope_type": "default"}}


class GPT2InMLX(MLXDescription):
    model_types = ("gpt2",)
    activation = ("activation_function", "gelu_new")
    prefixes = (("transformer.", "model."),)

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        return {
            "vocab_size": spec.vocab_size,
            "n_embd": spec.width,
            "n_head": spec.width // spec.head_dim,
            "n_layer": len(architecture.chain.blocks),
            "n_positions": spec.positions,
            "n_ctx": spec.positions,
            "layer_norm_epsilon": spec.epsilon,
        }


class GPTNeoXInMLX(MLXDescription):
    model_types = ("gpt_neox",)
    ignored_keys = ("head_dim", "rms_norm_eps", "attention_bias", "mlp_bias")
    fixed_keys: ClassVar = {"tie_word_embeddings": False}
    activation = ("hidden_act", "gelu_pytorch_tanh")
    prefixes = (
        ("gpt_neox.layers.", "model.h."),
        ("embed_out.", "model.embed_out."),
        ("gpt_neox.", "model."),
    )

    def entries(self, architecture: Architecture) -> ModelConfig:
        spec = specs_of(architecture)[0]
        own = {"layer_norm_eps": spec.epsilon, "use_parallel_residual": spec.parallel}
        return super().entries(architecture) | own

    def rope_entries(self, architecture: Architecture) -> ModelConfig:
        settings = specs_of(architecture)[0].rope.settings
        return {
            "rotary_emb_base": settings["rope_theta"],
            "rotary_pct": settings["partial_rotary_factor"],
        }

    def as_computed(self, architecture: Architecture) -> ModelConfig:
        return super().as_computed(architecture) | {"intermediate_size": 4 * architecture.width}
