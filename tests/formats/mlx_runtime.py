"""mlx-lm itself, and tiny models with only the options that it has."""

import numpy as np
import pytest
import torch
import transformers

import jaxoff
from tests.formats.test_multimodal import AUTO, TOWERS
from tests.tiny import TOKENS, randomized, relative_error, save_tiny, tiny_config, tiny_tokenizer

mx = pytest.importorskip("mlx.core")
mlx_lm = pytest.importorskip("mlx_lm")

IDS = TOKENS[:1, :12]
_NO_BIASES = {"attention_bias": False}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_LONG = [2.0, 3.0, 4.0, 5.0]
FAMILIES = {
    "llama": {"rope_parameters": _YARN | {"rope_theta": 500.0, "attention_factor": 1.4}},
    "mistral": {"sliding_window": None, "rope_parameters": {"rope_theta": 70.0}},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 90.0}},
    "qwen3": {"tie_word_embeddings": True},
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 256, "hidden_act": "gelu_new"},
    "gemma2": {"sliding_window": 64},
    "gemma3_text": _NO_BIASES | {"final_logit_softcapping": None},
    "gemma4_text": _NO_BIASES,
    "gemma4_text:experts": _NO_BIASES,
    "phi3": {
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "longrope",
            "short_factor": _LONG,
            "long_factor": _LONG,
            "partial_rotary_factor": 0.5,
        },
    },
    "granite": {},
    "granitemoe": {},
    "mixtral": {},
    "qwen3_moe": _NO_BIASES,
    "deepseek_v3": {"qk_nope_head_dim": 32},
    "glm4_moe": {},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": {},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": _YARN | {"rope_theta": 500.0}},
    "olmo3": {
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": _YARN | {"rope_theta": 500.0},
        }
    },
    "smollm3": {},
    "ministral3": {},
}


def save_for_mlx(folder, family, **overrides):
    return save_tiny(folder, family, **FAMILIES[family] | overrides)


def logits_of(model, ids=IDS):
    return np.array(model(mx.array(ids)).astype(mx.float32))


def mlx_logits(folder, ids=IDS, **options):
    model, _ = mlx_lm.load(str(folder), **options)
    return logits_of(model, ids)


def assert_mlx_agrees(params, folder, tolerance=1e-4, **options):
    assert relative_error(mlx_logits(folder, **options), jaxoff.apply(params, IDS)) < tolerance


def save_with_towers(folder, kind):
    family, settings = TOWERS[kind]
    text_config = tiny_config(family, **FAMILIES[family]).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text_config, **settings)
    torch.manual_seed(0)
    randomized(AUTO.from_config(config)).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    return folder
