"""PEFT's own forward pass, with the adapter unmerged, gives the right answers."""

import json
import shutil
import subprocess
import sys

import numpy as np
import peft
import peft.helpers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import jaxoff
from jaxoff import JaxoffError
from jaxoff.core import filemap
from jaxoff_torch import from_torch
from tests.tiny import (
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    assert_same_logits,
    auto_class,
    edit_json,
    inputs_for,
    relative_error,
    rounded,
    save_tiny,
    tiny_model,
    tiny_tokenizer,
    torch_logits,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "error::jaxoff.JaxoffWarning")
TIED = {"tie_word_embeddings": True}


def tuned(model, **settings):
    """With every trainable weight moved, as by training."""
    model = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | settings)
    )
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model.eval()


@pytest.fixture
def adapter(tmp_path, folder_of):
    tuned(auto_class("llama").from_pretrained(folder_of("llama"))).save_pretrained(
        tmp_path / "adapter"
    )
    return tmp_path / "adapter"


@pytest.mark.parametrize(
    ("family", "base", "settings"),
    [
        ("llama", {}, {"lora_alpha": 7, "use_rslora": True}),
        (
            "llama",
            {},
            {
                "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\..*": 6},
                "alpha_pattern": {"0.mlp.up_proj": 32},
            },
        ),
        ("llama", {}, {"use_dora": True}),
        ("llama", {}, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        (
            "llama",
            {},
            {"target_modules": r".*\.(k|down)_proj", "exclude_modules": ["0.mlp.down_proj"]},
        ),
        (
            "llama",
            {},
            {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm", "o_proj"]},
        ),
        (
            "llama",
            {},
            {"trainable_token_indices": {"embed_tokens": TOKENS[0, :2].tolist(), "lm_head": [7]}},
        ),
        ("llama", TIED, {"trainable_token_indices": TOKENS[0, :2].tolist()}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("gpt2", {}, {"use_dora": True, "bias": "all"}),
        (
            "gpt2",
            {},
            {"target_modules": ["c_attn", "wpe"], "modules_to_save": ["c_fc"], "bias": "lora_only"},
        ),
        ("qwen2", {}, {"target_modules": ["q_proj", "v_proj"], "lora_bias": True}),
        ("gemma2", {}, {"target_modules": ["embed_tokens", "q_proj"]}),
        ("t5", {}, {}),
    ],
)
def test_what_pefts_config_can_say(tmp_path, monkeypatch, family, base, settings):
    monkeypatch.setattr(filemap, "_PIECE_BYTES", 5000)  # so that each tensor is merged in several
    source = save_tiny(tmp_path / "base", family, **base)
    model = tuned(
        auto_class(family).from_pretrained(source, attn_implementation="eager"), **settings
    )
    model.save_pretrained(tmp_path / "adapter")
    params = jaxoff.load(tmp_path / "adapter")
    assert_same_logits(params, model)
    assert (
        relative_error(
            *(jaxoff.apply(each, **inputs_for(family)) for each in (jaxoff.load(source), params))
        )
        > 1e-3
    )
    assert_same_logits(from_torch(model), model)
    out = jaxoff.export(params, tmp_path / "out")
    assert_same_logits(params, auto_class(family).from_pretrained(out, attn_implementation="eager"))
    assert (
        jaxoff.load(out).nbytes == jaxoff.formats.loading.load_shapes(tmp_path / "adapter").nbytes
    )


def test_beside_its_base_and_as_an_argument(tmp_path, folder_of, adapter, run):
    beside = shutil.copytree(folder_of("llama"), tmp_path / "beside")
    shutil.copytree(adapter, beside, dirs_exist_ok=True)
    params = jaxoff.load(beside)
    assert_same_logits(params, transformers.AutoModelForCausalLM.from_pretrained(beside))
    assert_same_leaves(jaxoff.load(beside, adapter=beside), params)

    edit_json(adapter / "adapter_config.json", base_model_name_or_path="/on/another/machine")
    with pytest.raises(
        JaxoffError, match="its base '/on/another/machine' cannot be opened.*--adapter"
    ):
        jaxoff.load(adapter)
    assert_same_leaves(jaxoff.load(folder_of("llama"), adapter=adapter), params)
    job = (
        "quantize",
        folder_of("llama"),
        tmp_path / "out",
        "--adapter",
        adapter,
        "--method",
        "rtn",
    )
    assert run(*job)[0] == 0
    assert_same_leaves(jaxoff.load(tmp_path / "out"), rounded(params))
    assert not (tmp_path / "out" / "adapter_config.json").exists()
    code, _, message = run(*job[:2], adapter, *job[3:], "--overwrite")
    assert (code, "never overwritten" in message) == (2, True)


@pytest.mark.parametrize("base", [{}, TIED])
def test_a_resized_table_and_the_adapters_own_tokenizer(tmp_path, base):
    model = auto_class("llama").from_pretrained(save_tiny(tmp_path / "base", "llama", **base))
    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_tokens(["<tool>", "</tool>"])
    model.resize_token_embeddings(len(tokenizer))
    tuned_model = tuned(model)
    tuned_model.save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    params = jaxoff.load(tmp_path / "adapter")
    assert params.tokenizer.convert_tokens_to_ids("</tool>") == VOCABULARY + 1
    assert ("lm_head" in params) == (not base)
    assert_same_logits(params, tuned_model, input_ids=np.array([[5, VOCABULARY, VOCABULARY + 1]]))


def test_a_classifier_that_was_trained_on_a_language_model(tmp_path, folder_of):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder_of("llama"), num_labels=3
    )
    model = tuned(model, task_type="SEQ_CLS")
    model.save_pretrained(tmp_path / "adapter")
    params = jaxoff.load(tmp_path / "adapter")
    assert_same_logits(params, model)
    assert_same_logits(from_torch(model), model)
    out = jaxoff.export(params, tmp_path / "out")
    assert_same_logits(params, transformers.AutoModelForSequenceClassification.from_pretrained(out))


@pytest.mark.parametrize(
    ("family", "name", "settings"),
    [
        ("t5", "T5EncoderModel", {"task_type": "FEATURE_EXTRACTION"}),
        ("llama", "LlamaModel", {}),
        ("llama", "LlamaForSequenceClassification", {"modules_to_save": ["score"]}),
        ("gpt2", "GPT2Model", {"task_type": "FEATURE_EXTRACTION", "target_modules": ["wte"]}),
    ],
)
def test_an_adapter_gives_the_class_that_it_was_trained_on(
    tmp_path, folder_of, family, name, settings
):
    model = tuned(getattr(transformers, name).from_pretrained(folder_of(family)), **settings)
    model.save_pretrained(tmp_path / "adapter")
    out, ids = (
        jaxoff.export(jaxoff.load(tmp_path / "adapter"), tmp_path / "out"),
        torch.tensor(TOKENS[:2]),
    )
    assert json.loads((out / "config.json").read_text())["architectures"] == [name]
    with torch.no_grad():
        assert (
            relative_error(
                getattr(transformers, name).from_pretrained(out)(ids)[0], model(input_ids=ids)[0]
            )
            < 1e-4
        )


def test_an_update_below_the_step_of_a_bf16_base_is_kept(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path / "base")
    model = tuned(
        auto_class("llama").from_pretrained(tmp_path / "base", dtype=torch.float32), lora_alpha=0.05
    )
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(jaxoff.load(tmp_path / "adapter"), model, tolerance=2e-5)


def test_an_adapter_on_a_quantized_base_gives_a_model_that_can_be_quantized(
    tmp_path, llama, adapter
):
    base = jaxoff.export(rounded(llama, bits=4), tmp_path / "packed")
    dense = auto_class("llama").from_pretrained(
        jaxoff.export(jaxoff.load(base), tmp_path / "dense", "dense")
    )
    params = jaxoff.load(base, adapter=adapter)
    assert_same_logits(params, peft.PeftModel.from_pretrained(dense, adapter))
    assert params.report is None
    assert rounded(params).report.bits_per_weight < 9


def test_from_torch_follows_the_state_of_the_module(folder_of, adapter, llama):
    model = tuned(tiny_model("llama"), modules_to_save=["norm"])
    expected = torch_logits(model, **inputs_for("llama"))
    with model.disable_adapter():
        assert_same_leaves(from_torch(model), llama)
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert_same_logits(from_torch(model), model)
    model.merge_adapter()
    assert relative_error(jaxoff.apply(from_torch(model), **inputs_for("llama")), expected) < 1e-4
    assert_same_logits(from_torch(plain := model.merge_and_unload()), plain)
    # It has the adapter, and is no PeftModel.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(adapter)
    assert_same_logits(from_torch(loaded), loaded)
    prompted = peft.get_peft_model(
        tiny_model("llama"), peft.PromptTuningConfig("CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(JaxoffError, match="PROMPT_TUNING"):
        from_torch(prompted)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"use_tomorrows_lora": True}, "sets use_tomorrows_lora"),
        ({"r": 8}, "calls for .* of rank 8"),
        ({"r": "four"}, "r='four' in its config; expected a positive integer"),
        ({"lora_alpha": float("nan")}, "lora_alpha=nan"),
        ({"lora_alpha": 1e45}, "With the adapter, model.layers.0.* holds NaN"),
        ({"use_rslora": "false"}, "use_rslora='false'.*expected true or false"),
        ({"modules_to_save": ["lm_head"]}, "lacks lm_head"),
        ({"trainable_token_indices": [3]}, "no rows for those tokens"),
        ({"use_dora": True}, "magnitude"),
        ({"target_modules": ["q_proj"]}, "does not target"),
        ({"rank_pattern": {"(": 2}}, "expected ranks by regular expression"),
        ({"task_type": "SEQ_CLS"}, "lacks score"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(JaxoffError, match=message):
        jaxoff.load(adapter)


def test_tensors_that_do_not_fit(tmp_path, folder_of, adapter):
    for base, message in (
        ({"num_hidden_layers": 1}, "has no place"),
        ({"intermediate_size": 32}, "trained on"),
    ):
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(save_tiny(tmp_path / message, "llama", **base), adapter=adapter)
    edit_json(adapter / "adapter_config.json", target_modules=".*_proj")
    with pytest.warns(
        jaxoff.JaxoffWarning,
        match="no weights for 7 layers that it targets, such as model.layers.2",
    ):
        jaxoff.load(save_tiny(tmp_path / "deeper", "llama", num_hidden_layers=3), adapter=adapter)
    weights = adapter / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    table = "base_model.model.model.embed_tokens.weight"
    for kept, message in (
        ({}, "holds no tensors"),
        (dict(list(tensors.items())[1:]), "calls for"),
        (tensors | {table: torch.zeros(0)}, "no values in .*embed_tokens.*sharded"),
        (tensors | {table: torch.zeros(())}, "for model.embed_tokens, where this base calls for"),
        (tensors | {table: torch.zeros(VOCABULARY, 64, dtype=torch.int8)}, "expected floats"),
    ):
        save_file(kept, weights)
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(adapter)
    weights.unlink()
    with pytest.raises(JaxoffError, match="but no adapter_model.safetensors"):
        jaxoff.load(adapter)
    with pytest.raises(JaxoffError, match="no adapter of PEFT or mlx-lm"):
        jaxoff.load(folder_of("llama"), adapter=folder_of("gpt2"))


def test_merging_needs_no_torch_and_leaves_no_file(adapter, work_root):
    code = (
        "import sys, jaxoff; p = jaxoff.load(sys.argv[1]); assert 'torch' not in sys.modules; "
        "print(p.nbytes)"
    )
    printed = subprocess.run(
        [sys.executable, "-c", code, adapter], capture_output=True, check=True
    ).stdout
    assert json.loads(printed) == jaxoff.load(adapter).nbytes
    assert not list(work_root.iterdir())
