import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.models.names import flatten, torch_name
from jaxoff.models.parts import attention
from jaxoff.runtime.decoding import LEAST_FOR_LOOP
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    SMOLLM,
    TOKENS,
    VOCABULARY,
    assert_same_logits,
    auto_class,
    case,
    edit_json,
    inputs_for,
    relative_error,
    save_tiny,
    tiny_model,
    torch_logits,
)

LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
SCALINGS = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": LLAMA3,
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 16},
    "dynamic": {"factor": 2.0},
    "longrope": {
        "short_factor": [1.5] * 8,
        "long_factor": [3.0] * 8,
        "original_max_position_embeddings": 16,
    },
}


def assert_loads_like_torch(folder, family, **inputs):
    assert_same_logits(jaxoff.load(folder), auto_class(family).from_pretrained(folder), **inputs)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
        (
            "llama",
            {"head_dim": 24, "num_key_value_heads": 1, "attention_bias": True, "mlp_bias": True},
        ),
        ("llama", {"vocab_size": 9000, "hidden_act": "gelu", "num_hidden_layers": 12}),
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", {"attention_bias": True}),
        (
            "gpt2",
            {"scale_attn_by_inverse_layer_idx": True, "n_inner": 64, "activation_function": "relu"},
        ),
        (
            "gpt2",
            {
                "scale_attn_weights": False,
                "tie_word_embeddings": False,
                "activation_function": "gelu",
            },
        ),
        ("t5", {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 3, "d_kv": 8}),
        ("t5", {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 9}),
    ],
)
def test_logits(tmp_path, family, overrides):
    assert_loads_like_torch(save_tiny(tmp_path, family, **overrides), family)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        (
            "gemma2",
            {"sliding_window": 70, "max_position_embeddings": 400, "attn_implementation": "eager"},
        ),
        ("t5", {"num_layers": 1}),
    ],
)
def test_long_inputs_whose_queries_go_in_runs_and_chunks(family, overrides, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 2**16)
    model, tokens = tiny_model(family, **overrides), TOKENS.reshape(1, -1)[:, :277]
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if family == "t5" else {})
    assert "remat" in str(
        jax.make_jaxpr(lambda params: jaxoff.apply(params, **inputs))(from_torch(model))
    )
    assert_same_gradients(from_torch(model), model, inputs)


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_type", "type"])
def test_rope(tmp_path, kind, spelling):
    save_tiny(tmp_path, "llama", max_position_embeddings=20 if kind == "dynamic" else 64)
    if spelling == "rope_parameters":
        config = {"rope_parameters": {"rope_type": kind, "rope_theta": 500000.0} | SCALINGS[kind]}
    else:
        config = {"rope_theta": 500000.0, "rope_scaling": {spelling: kind} | SCALINGS[kind]}
    edit_json(tmp_path / "config.json", remove=["rope_parameters"], **config)
    for length in (12, 24) if kind in ("dynamic", "longrope") else (24,):
        assert_loads_like_torch(tmp_path, "llama", input_ids=TOKENS[:2, :length])


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("saved_by", [4, 5])
def test_t5_tying(tmp_path, tied, saved_by):
    save_tiny(tmp_path, "t5", tie_word_embeddings=tied)
    tensors = load_file(tmp_path / "model.safetensors")
    if not tied:
        tensors["lm_head.weight"] = torch.randn_like(tensors["shared.weight"])
    if saved_by == 4:
        tensors |= {
            f"{stack}.embed_tokens.weight": tensors["shared.weight"].clone()
            for stack in ("encoder", "decoder")
        }
        tensors.setdefault("lm_head.weight", tensors["shared.weight"].clone())
        edit_json(
            tmp_path / "config.json", remove=["scale_decoder_outputs"], tie_word_embeddings=tied
        )
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert_loads_like_torch(tmp_path, "t5")

    out = jaxoff.export(jaxoff.load(tmp_path), tmp_path / "out")
    tables = [
        name
        for name, tensor in load_file(out / "model.safetensors").items()
        if len(tensor) == VOCABULARY
    ]
    assert len(tables) == (1 if tied else 2)
    assert_same_logits(jaxoff.load(tmp_path), auto_class("t5").from_pretrained(out))


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_on_either_side(folder_of, family):
    mask = np.stack([np.arange(12) < 8, np.arange(12) >= 3]).astype(int)
    inputs = inputs_for(family) | {"attention_mask": mask}
    actual = np.asarray(jaxoff.apply(jaxoff.load(folder_of(family)), **inputs))
    real = slice(None) if family == "t5" else mask == 1
    assert relative_error(actual[real], torch_logits(tiny_model(family), **inputs)[real]) < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients(folder_of, family):
    assert_same_gradients(jaxoff.load(folder_of(family)), tiny_model(family), inputs_for(family))


def assert_same_gradients(params, model, inputs):
    gradients = jax.jit(jax.grad(lambda params: (jaxoff.apply(params, **inputs) ** 2).mean()))(
        params
    )
    model(
        **{name: torch.tensor(value) for name, value in inputs.items()}
    ).logits.square().mean().backward()
    for name, gradient in flatten(gradients).items():
        expected = model.get_parameter(torch_name(name)).grad
        assert (
            relative_error(
                gradient.T if params.architecture.names.is_transposed(name) else gradient, expected
            )
            < 1e-4
        )


@pytest.mark.parametrize("count", [10, LEAST_FOR_LOOP + 3])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("early_loop")
def test_greedy_generation_from_prompts_of_mixed_length(folder_of, family, count):
    prompts = [TOKENS[0, :9], TOKENS[1, :4]]
    written = jaxoff.generate(jaxoff.load(folder_of(family)), prompts, max_new_tokens=count)
    for prompt, row in zip(prompts, written, strict=True):
        expected = (
            tiny_model(family)
            .generate(torch.tensor(prompt[None]), max_new_tokens=count)[0]
            .tolist()
        )
        expected = expected[1 if family == "t5" else len(prompt) :]
        assert row[: len(expected)].tolist() == expected


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    [
        SMOLLM,
        *(case(name, in_ci=False) for name in ("openai-community/gpt2", "google-t5/t5-small")),
        case("google/flan-t5-small", in_ci=False),
    ],
)
def test_pretrained_models(name, monkeypatch):
    params = jaxoff.load(name)
    family = params.config["model_type"]
    model = auto_class(family).from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    text = "translate English to German: The old house by the river is"
    ids = np.array([tokenizer(text).input_ids])
    assert_same_logits(
        params, model, input_ids=ids, **{"decoder_input_ids": ids[:, :5]} if family == "t5" else {}
    )

    expected = model.generate(torch.tensor(ids), max_new_tokens=8)[
        0, 1 if family == "t5" else ids.size :
    ]
    assert jaxoff.generate(params, ids[0], max_new_tokens=8).tolist() == expected.tolist()
    assert jaxoff.generate(params, text, max_new_tokens=8) == tokenizer.decode(
        expected, skip_special_tokens=True
    )

    # A T4's arithmetic.
    monkeypatch.setattr(Compute, "for_device", lambda _: Compute.for_platform("gpu", (7, 5)))
    assert_same_logits(
        params, model, input_ids=ids, **{"decoder_input_ids": ids[:, :5]} if family == "t5" else {}
    )


def test_a_sliding_window_holds_in_the_cache_too(tmp_path):
    folder = save_tiny(tmp_path, "mistral", sliding_window=4, eos_token_id=None)
    expected = (
        auto_class("mistral")
        .from_pretrained(folder)
        .generate(torch.tensor(TOKENS[:1, :6]), max_new_tokens=8)
    )
    assert (
        jaxoff.generate(jaxoff.load(folder), TOKENS[0, :6], max_new_tokens=8).tolist()
        == expected[0, 6:].tolist()
    )
