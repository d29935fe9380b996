"""Each family's file: in llama.cpp, read back, and beside the file that llama.cpp's own converter writes."""

import json
import sys
from importlib.util import find_spec
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest

import jaxoff
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.test_gguf import LLAMA3, TEXT, VOCABULARY, model_of, needs_llama_cpp, trained_tokenizer
from tests.tiny import TOKENS, relative_error, rounded, tiny_model, torch_logits

pytestmark = [
    pytest.mark.filterwarnings("ignore:llama.cpp will cache"),
    pytest.mark.filterwarnings("ignore:llama.cpp rounds the ends"),
]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 500.0}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
NO_BIAS = {"attention_bias": False}
GEMMA = NO_BIAS | {"query_pre_attn_scalar": 16}
HYBRID = NO_BIAS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
LATENT = NO_BIAS | {"rms_norm_eps": 1e-6, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}
# What each tiny model must change for llama.cpp to have it. What follows a comma names a variant.
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "granitemoe": {},
    "llama": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3, "attention_bias": True},
    "mistral": {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.5}},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"tie_word_embeddings": True},
    "gpt_neox,serial": {"use_parallel_residual": False, "rotary_pct": 1.0},
    "granite": {},
    "mixtral": {},
    "smollm3": {"mlp_bias": False, "use_sliding_window": False, "no_rope_layer_interval": 4, "num_hidden_layers": 4},
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "olmo3": NO_BIAS | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}},
    "phi3": {"sliding_window": None, "original_max_position_embeddings": 16},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"attn_logit_softcapping": None},
    "gemma4_text": NO_BIAS | {"vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text:experts": NO_BIAS,
    "qwen3_moe": NO_BIAS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "deepseek_v3": LATENT,
    "deepseek_v3,plain": LATENT | {"q_lora_rank": None, "rope_parameters": PLAIN, "n_group": 1, "topk_group": 1},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": PLAIN},
    "t5": {},
    "t5,gated": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1},
}
IN_CI = ("gpt2", "gpt_neox", "granitemoe")


def cases(names, in_ci=IN_CI):
    return [pytest.param(name, marks=() if name in in_ci else pytest.mark.exhaustive) for name in names]


def torch_model(case):
    return tiny_model(case.partition(",")[0], vocab_size=VOCABULARY, **FAMILIES[case])


def params_of(case, model):
    return from_torch(model, trained_tokenizer("unigram" if case.startswith("t5") else "gpt-2"))


def inputs_of(params):
    prompt = {"input_ids": np.array([params.tokenizer.encode(TEXT)])}
    return prompt | {"decoder_input_ids": TOKENS[:1, :20]} if params.architecture.prompt_stages else prompt


def logits_in_llama_cpp(file, inputs):
    if "decoder_input_ids" in inputs:
        assert llama_cpp.tokens(file, TEXT) == inputs["input_ids"][0, :-1].tolist()  # that program adds no EOS
        return llama_cpp.last_decoder_logits(file, *(ids[0] for ids in inputs.values()), VOCABULARY)
    ids, logits = llama_cpp.tokens_and_last_logits(file, TEXT)
    assert ids.tolist() == inputs["input_ids"][0].tolist()
    return logits


def assert_same_weights(actual, expected):
    actual, expected = flatten(actual), flatten(expected)
    assert actual.keys() == expected.keys()
    for name, leaf in expected.items():
        assert getattr(actual[name], "grid", None) == getattr(leaf, "grid", None), name
        for left, right in zip(jax.tree.leaves(actual[name]), jax.tree.leaves(leaf), strict=True):
            # Some vectors come back through float32 arithmetic.
            np.testing.assert_allclose(left, right, rtol=0, atol=3e-7 * (right.ndim == 1), err_msg=name)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", cases(FAMILIES))
def test_llama_cpp_gives_transformers_logits_for_a_model_that_is_not_quantized(tmp_path, case, record_property):
    params = params_of(case, model := torch_model(case))
    file, inputs = jaxoff.export(params, tmp_path, "gguf") / "model.gguf", inputs_of(params)
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's cap
    error = relative_error(logits_in_llama_cpp(file, inputs), torch_logits(model, **inputs)[0, -1])
    record_property("error", error)
    assert error < 3e-3  # its GELU is a table of float16


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", cases(FAMILIES, in_ci=("granitemoe",)))
def test_a_quantized_model_runs_in_llama_cpp_and_comes_back_with_its_codes(tmp_path, case, record_property):
    params = rounded(params_of(case, torch_model(case)), bits=5, embedding_bits=8, format="gguf")
    file, inputs = jaxoff.export(params, tmp_path, "gguf") / "model.gguf", inputs_of(params)
    logits = jaxoff.apply(params, **inputs)
    error = relative_error(logits_in_llama_cpp(file, inputs), logits[0, -1])
    record_property("error", error)
    assert error < 0.05  # it rounds each layer's inputs to 8 bits

    grids, tensors = grids_of(params), {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    for layer, grid in grids.items():
        assert tensors[f"{tensor_name(params.architecture, layer)}.weight"] == f"Q{grid.bits}_0"
    assert 0 <= export_bytes(params, grids, "gguf") - file.stat().st_size < 4096

    again = jaxoff.load(file.rename(tmp_path / "alone.gguf"))
    assert relative_error(jaxoff.apply(again, **inputs), logits) < 1e-4
    assert again.tokenizer.encode(TEXT) == params.tokenizer.encode(TEXT)
    if case != "t5":  # whose last norm now has the scale of the logits
        assert_same_weights(again, params)


def convert_with_llama_cpp(folder, file, monkeypatch):
    """By its converter, of which auto-round carries a copy. That knows tokenizers by their checksums, so not ours."""
    monkeypatch.syspath_prepend(Path(find_spec("auto_round").origin).parent / "export" / "export_to_gguf")
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    family = get_model_class(config["architectures"][0])
    if config["model_type"] == "ministral3":
        family = family.Ministral3Model

    class Converter(family):
        model_arch = family.model_arch

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")

    older_keys = {"n_ctx": config.get("n_positions"), "rotary_pct": 0.5} if "gpt" in config["model_type"] else {}
    Converter(folder, gguf.LlamaFileType.ALL_F32, file, hparams=older_keys | config).write()
    assert "conversion" in sys.modules


@pytest.mark.slow
@pytest.mark.parametrize("case", cases([name for name in FAMILIES if name not in ("gpt_neox,serial",)], in_ci=()))
def test_the_files_of_llama_cpps_converter_are_read(tmp_path, monkeypatch, case):
    (model := torch_model(case)).save_pretrained(tmp_path)
    trained_tokenizer("gpt-2").save_pretrained(tmp_path)
    convert_with_llama_cpp(tmp_path, tmp_path / "theirs.gguf", monkeypatch)
    with pytest.warns(jaxoff.JaxoffWarning, match="takes only token ids"):
        params = jaxoff.load(tmp_path / "theirs.gguf")
    inputs = {"input_ids": TOKENS[:1]} | ({"decoder_input_ids": TOKENS[1:2]} if case.startswith("t5") else {})
    model.set_attn_implementation("eager")
    assert relative_error(jaxoff.apply(params, **inputs), torch_logits(model, **inputs)) < 1e-4


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "another scale_by_depth"),
        ("gpt_neox", {"tie_word_embeddings": True}, "has a head of its own"),
        ("qwen2", {"head_dim": 32}, "heads that divide the width"),
        ("gemma2", {"query_pre_attn_scalar": 24}, "another score_scale"),
        ("gemma2", {"final_logit_softcapping": None}, "cap its logits at 30"),
        ("gemma3_text", {"layer_types": ["full_attention", "sliding_attention"]}, "layers.1 another"),
        ("smollm3", {"no_rope_layer_interval": 2}, "layers.1 another RoPE"),
        ("qwen3_moe", {"norm_topk_prob": False}, "another routing"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "layers.0 another MLP"),
        ("qwen3_5_text", {"linear_key_head_dim": 8}, "another delta"),
        ("gpt_oss", {"swiglu_limit": 1.0}, "another activation"),
        ("deepseek_v3", {"rope_parameters": YARN}, "scale the scores differently"),
        ("t5", {"relative_attention_max_distance": 64}, "another max_distance"),
    ],
)
def test_options_that_llama_cpp_lacks_are_refused(tmp_path, case, changes, message):
    params = model_of(case, **FAMILIES[case] | changes)
    with pytest.raises(jaxoff.JaxoffError, match=message):
        jaxoff.export(params, tmp_path / "out", "gguf")
    assert not (tmp_path / "out").exists()
