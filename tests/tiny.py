"""Tiny random models made by transformers, and the comparisons that many tests share."""

import copy
import json
import os
import string

import jax
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import jaxoff
from jaxoff.core.events import BlockFitted
from jaxoff.models.names import flatten

FAMILIES = ("llama", "gpt2", "t5")
WITHOUT_EXPERTS = (
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "phi3",
    "gpt_neox",
    "granite",
    "qwen3_5_text",
    "olmo3",
    "smollm3",
    "ministral3",
)
WITH_EXPERTS = (
    "mixtral",
    "granitemoe",
    "qwen3_moe",
    "deepseek_v3",
    "glm4_moe",
    "qwen3_5_moe_text",
    "gpt_oss",
    "gemma4_text:experts",
)
# Families whose blocks are those of another, with other options.
LIKE_ANOTHER = ("gemma3_text", "granite", "smollm3", "qwen3_5_text", "qwen3_moe", "glm4_moe")
EXHAUSTIVE = [pytest.mark.slow, pytest.mark.exhaustive]
VOCABULARY = 128
PAD, EOS, BOS = 0, 1, 2
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (32, 24))
# A Llama of one block whose layers all have one shape, so that fitting it compiles the least.
SQUARE = {"num_hidden_layers": 1, "intermediate_size": 64, "num_key_value_heads": 4}

_CONFIGS = {
    "llama": {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "bos_token_id": BOS,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": BOS},
    "t5": {
        "d_model": 64,
        "d_kv": 16,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": PAD,
    },
}
_CONFIGS |= {
    relative: _CONFIGS["llama"] | {"head_dim": 16} for relative in ("mistral", "qwen2", "qwen3")
}
# Caps so low that they bend these small scores and logits.
_CAPS = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0}
_CONFIGS["gemma2"] = (
    _CONFIGS["mistral"] | _CAPS | {"sliding_window": 5, "query_pre_attn_scalar": 24}
)
_CONFIGS["mixtral"] = _CONFIGS["llama"] | {"num_local_experts": 4, "intermediate_size": 32}

# Each of these leaves most of its options' defaults.
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 500.0,
}
_BASE = _CONFIGS["mistral"] | {"rms_norm_eps": 1e-3}
_WINDOW_FIRST = {
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
    "attention_bias": True,
}
_ROPE_BY_KIND = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    "full_attention": _YARN,
}
_GRANITE = {
    "embedding_multiplier": 3,
    "logits_scaling": 2,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.1,
}
_EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
_GROUPED = {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "n_shared_experts": 2,
}
_GROUPED |= {
    "moe_intermediate_size": 32,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "attention_bias": True,
}
_HYBRID = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
}
_HYBRID |= {"linear_conv_kernel_dim": 3, "layer_types": ["linear_attention", "full_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 3.0],
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
_GEMMA4 = _BASE | _WINDOW_FIRST | {"global_head_dim": 32, "final_logit_softcapping": 2.0}
_CONFIGS |= {
    "gemma3_text": _BASE
    | _WINDOW_FIRST
    | {"rope_parameters": _ROPE_BY_KIND, "query_pre_attn_scalar": 24}
    | _CAPS,
    "gemma4_text": _GEMMA4
    | {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    }
    | {"num_kv_shared_layers": 1, "use_double_wide_mlp": True}
    | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text:experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    "phi3": _BASE
    | {
        "rope_parameters": _LONGROPE | {"partial_rotary_factor": 0.5},
        "original_max_position_embeddings": 32,
    }
    | {"sliding_window": 5},
    "gpt_neox": _CONFIGS["llama"]
    | {"rotary_pct": 0.5, "rotary_emb_base": 500, "layer_norm_eps": 1e-3},
    "granite": _BASE | _GRANITE | {"attention_bias": True, "mlp_bias": True},
    "granitemoe": _BASE
    | _GRANITE
    | {"num_local_experts": 4, "intermediate_size": 32, "tie_word_embeddings": True},
    "qwen3_moe": _BASE
    | _EXPERTS
    | {"num_experts": 4, "mlp_only_layers": [0], "attention_bias": True},
    "deepseek_v3": _BASE
    | _GROUPED
    | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 24}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 12, "head_dim": 8}
    | {"rope_parameters": _YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}},
    "glm4_moe": _BASE | _GROUPED | {"use_qk_norm": True, "norm_topk_prob": False},
    "qwen3_5_text": _BASE | _HYBRID | {"attention_bias": True},
    "qwen3_5_moe_text": _BASE
    | _HYBRID
    | _EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "gpt_oss": _BASE
    | _WINDOW_FIRST
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "swiglu_limit": 1.0,
    },
    "olmo3": _BASE | _WINDOW_FIRST | {"rope_parameters": _ROPE_BY_KIND},
    "smollm3": _BASE
    | {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "mlp_bias": True,
    },
    "ministral3": _BASE
    | {
        "rope_parameters": _YARN
        | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.5}
    },
}


def case(*values, in_ci, **options):
    """Of a parametrized test. CI leaves out those that only combine what other cases show."""
    return pytest.param(*values, marks=() if in_ci else EXHAUSTIVE, **options)


# For a test that fits a model: most of its time is compiling, which each family pays again.
FAMILIES_IN_TURNS = [case(family, in_ci=family == "llama") for family in FAMILIES]


def tiny_config(family, **overrides):
    """What follows a colon in `family` names a variant."""
    settings = (
        {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": EOS}
        | _CONFIGS[family]
        | overrides
    )
    return transformers.AutoConfig.for_model(family.partition(":")[0], **copy.deepcopy(settings))


def auto_class(family):
    return (
        transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    )


def tiny_model(family, seed=0, **overrides):
    torch.manual_seed(seed)
    return randomized(auto_class(family).from_config(tiny_config(family, **overrides)).eval())


def randomized(model):
    """The stock start has norms of 1 and biases of 0, which would hide a mix-up among them."""
    buffers = (
        pair
        for pair in model.named_buffers()
        if pair[0].endswith(("correction_bias", "layer_scalar"))
    )
    for name, weight in (*model.named_parameters(), *buffers):
        if weight.ndim == 1:
            weight.data += 0.2 * torch.randn_like(weight)
        else:
            weight.data.normal_(
                std=1.0 if "relative_attention" in name or "conv1d" in name else 0.1
            )
    return model


def tiny_tokenizer(family):
    """One token a character."""
    symbols = ["<pad>", "</s>", "<s>", "<unk>", *string.printable, *"éèüñ"]
    symbols += [f"<{number}>" for number in range(VOCABULARY - len(symbols))]
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer.decoder = decoders.Fuse()
    template = {"llama": "<s> $A", "t5": "$A </s>"}.get(family, "$A")
    tokenizer.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    chat = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        **{"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"},
        chat_template=chat if family == "llama" else None,
    )


def save_tiny(folder, family, **overrides):
    tiny_model(family, **overrides).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return folder


def edit_json(path, remove=(), **changes):
    content = {
        key: value for key, value in json.loads(path.read_text()).items() if key not in remove
    }
    path.write_text(json.dumps(content | changes))


def inputs_for(family, length=12):
    inputs = {"input_ids": TOKENS[:2, :length]}
    return inputs | {"decoder_input_ids": TOKENS[2:4, :7]} if family == "t5" else inputs


def batch_for(family, rows=2, ids=None):
    """With padding, and labels that are left out."""
    ids, mask = TOKENS[:rows, :12] if ids is None else ids, np.ones((rows, 12), int)
    mask[0, 9:] = 0
    labels = TOKENS[rows : 2 * rows, :7].copy() if family == "t5" else np.where(mask, ids, -100)
    labels[1, 2:4] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def torch_logits(model, **inputs):
    with torch.no_grad():
        return (
            model(**{name: torch.tensor(value) for name, value in inputs.items()})
            .logits.float()
            .numpy()
        )


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.abs(actual - expected).max() / np.abs(expected).max()


def stock(folder, auto=transformers.AutoModelForCausalLM):
    """A loader that passes over a tensor only logs it."""
    model, faults = auto.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not faults["missing_keys"] and not faults["mismatched_keys"], faults
    return model


def assert_same_logits(params, model, tolerance=1e-4, **inputs):
    inputs = inputs or inputs_for(params.config["model_type"])
    assert relative_error(jaxoff.apply(params, **inputs), torch_logits(model, **inputs)) < tolerance


def assert_same_leaves(actual, expected):
    """Bit for bit."""
    actual, expected = flatten(actual), flatten(expected)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, left), right in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (left.dtype, left.shape) == (right.dtype, right.shape), path
        assert np.asarray(left).tobytes() == np.asarray(right).tobytes(), path


def config(**settings):
    """One scheme and one shape of data unless told otherwise, so that the tests share their
    compilations.
    """
    return jaxoff.Config(**{"bits": 3, "symmetric": False, "data": TOKENS} | settings)


def quantized(params, **settings):
    """A fresh run: it leaves no journal for the next to resume from."""
    result = jaxoff.quantize(params, config(**settings))
    for forget in result.after_export:
        forget()
    return result


def rounded(params, **settings):
    return jaxoff.quantize(params, jaxoff.Config(method="rtn", **settings))


class Crash(BaseException):
    """Like Ctrl-C, which pytest would take for its own."""


def crash_after_block(number):
    def listener(event):
        if isinstance(event, BlockFitted) and event.name.endswith(f".{number}"):
            raise Crash

    return listener


def first_blocks(params, count):
    """A Llama cut off after `count` blocks."""
    layers = {str(index): params["model"]["layers"][str(index)] for index in range(count)}
    tree = dict(params) | {"model": params["model"] | {"layers": layers}}
    return jaxoff.Params(tree, params.config | {"num_hidden_layers": count})


def held_out_and_unseen(ids):
    """The two rows of 32 that the seed 0 holds out, without the labels whose 16 tokens before the
    others have too.
    """
    rows = ids[np.random.default_rng(0).permutation(32)]

    def context(row, place):
        return tuple(row[max(place - 16, 0) : place])

    seen = {context(row, place) for row in rows[2:] for place in range(len(row) + 1)}
    labels = [
        [-100 if context(row, place) in seen else token for place, token in enumerate(row)]
        for row in rows[:2]
    ]
    return {"input_ids": rows[:2], "labels": np.array(labels)}


def stock_compiler_options():
    """Users have XLA's newer emitters, which CI turns off to compile sooner."""
    emitters = "xla_cpu_use_fusion_emitters"
    return {emitters: True} if emitters in os.environ.get("XLA_FLAGS", "") else None
