"""Families whose sublayers have other formulas than Llama's, and of which no code outside `models/` knows."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError
from jaxoff.models.names import flatten
from tests.tiny import (
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    assert_same_logits,
    batch_for,
    edit_json,
    quantized,
    relative_error,
    rounded,
    save_tiny,
    tiny_model,
)

both = pytest.mark.parametrize("family", ["gemma2", "mixtral"])


def stock(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("gemma2", {}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"], "tie_word_embeddings": False}),
        ("mixtral", {}),
        ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1, "sliding_window": 5}),
    ],
)
def test_logits(tmp_path, family, overrides):
    assert_same_logits(jaxoff.load(save_tiny(tmp_path, family, **overrides)), stock(tmp_path))


@pytest.mark.parametrize(
    ("family", "absent"),
    [
        ("gemma2", ["layer_types", "hidden_activation", "query_pre_attn_scalar", "final_logit_softcapping"]),
        ("mixtral", ["rope_parameters", "rms_norm_eps", "sliding_window", "num_experts_per_tok"]),
    ],
)
def test_keys_that_a_config_leaves_out_mean_what_they_do_in_transformers(tmp_path, family, absent):
    edit_json(save_tiny(tmp_path, family) / "config.json", remove=absent, hidden_act="relu")
    assert_same_logits(jaxoff.load(tmp_path), stock(tmp_path))


@both
def test_generation_and_gradients_are_pytorchs(folder_of, family):
    params, model, batch = jaxoff.load(folder_of(family)), stock(folder_of(family)), batch_for(family)
    expected = model.generate(torch.tensor(TOKENS[:1, :6]), max_new_tokens=6)[0, 6:].tolist()
    assert jaxoff.generate(params, TOKENS[0, :6], max_new_tokens=6).tolist() == expected

    model(**{name: torch.tensor(value) for name, value in batch.items()}).loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    with jaxoff.OffloadContext(params, cut := {}, no_split_module_classes=[]) as context:
        context.backward(batch)
    for name, gradient in flatten(jaxoff_torch.from_torch(model)).items():
        assert relative_error(cut[name], gradient) < 1e-4, name


@both
def test_every_method_and_the_dense_export(tmp_path, folder_of, family):
    params, data = jaxoff.load(folder_of(family)), np.random.default_rng(1).integers(3, VOCABULARY, (96, 24))
    results = [quantized(params, method=method, data=data) for method in ("rtn", "solve", "block_ap")]
    rtn, solved, trained = (jaxoff.evaluate(result, TOKENS, reference=params).kl for result in results)
    assert max(solved, trained) < 0.8 * rtn
    assert_same_logits(results[2], stock(jaxoff.export(results[2], tmp_path)))
    assert_same_logits(results[2], jaxoff_torch.load(tmp_path))
    assert_same_logits(results[2], jaxoff_torch.to_torch(results[2]))


def test_an_expert_without_tokens_is_rounded_and_the_router_is_not():
    model = tiny_model("mixtral", num_experts_per_tok=1)
    model.model.layers[0].mlp.gate.weight.data[3] = model.model.layers[0].mlp.gate.weight.data[2]  # it loses every tie
    params = jaxoff_torch.from_torch(model)
    before, after = (
        each["model"]["layers"]["0"]["block_sparse_moe"] for each in (params, quantized(params, method="solve"))
    )
    assert_same_leaves(after["gate"], before["gate"])
    for layer in ("w1", "w2", "w3"):
        assert (
            relative_error(after["experts"]["3"][layer]["kernel"].dequantize(), before["experts"]["3"][layer]["kernel"])
            < 0.3
        )


@both
@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "gguf", "flax"])
def test_packed_formats_refuse_them(folder_of, family, format):
    with pytest.raises(JaxoffError, match=f"a {family} model"):
        rounded(jaxoff.load(folder_of(family)), format=format)


def test_only_the_models_and_the_formats_name_a_family():
    root = Path(jaxoff.__file__).parent
    naming = {
        path.relative_to(root).parts[0]
        for path in root.rglob("*.py")
        if re.search(r"(?i)gemma|mixtral|\bt5", path.read_text())
    }
    assert naming == {"models", "formats"}
