"""Each family's file: in llama.cpp, read back, and beside the file that llama.cpp's own converter
writes.
"""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import gguf
import jax
import numpy as np
import pytest
import torch
import transformers

import jaxoff
from jaxoff.core.plugins import descendants
from jaxoff.formats.exporting import export_bytes
from jaxoff.formats.gguf import GGUF
from jaxoff.formats.gguf.blocks import grid_of_type
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.models.families import architecture_for
from jaxoff.models.gguf.description import GGUFDescription
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.test_gguf import (
    LLAMA3,
    TEXT,
    VOCABULARY,
    model_of,
    needs_llama_cpp,
    trained_tokenizer,
)
from tests.formats.test_gguf_reading import rewrite
from tests.tiny import (
    TOKENS,
    randomized,
    relative_error,
    rounded,
    tiny_config,
    tiny_model,
    torch_logits,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:llama.cpp will cache"),
    pytest.mark.filterwarnings("ignore:llama.cpp rounds the ends"),
]
YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "rope_theta": 500.0,
}
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
NO_BIAS = {"attention_bias": False}
GEMMA = NO_BIAS | {"query_pre_attn_scalar": 16}
HYBRID = NO_BIAS | {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "head_dim": 32}
LATENT = NO_BIAS | {
    "rms_norm_eps": 1e-6,
    "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
}
# What each tiny model must change for llama.cpp to have it. What follows a comma names a variant.
FAMILIES = {
    "gpt2": {},
    "gpt_neox": {},
    "granitemoe": {},
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5} | LLAMA3,
        "attention_bias": True,
    },
    "llama,linear": {"mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    "mistral": {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.5}},
    "qwen2": {"rope_parameters": YARN},
    "qwen3": {"tie_word_embeddings": True},
    "gpt_neox,serial": {"use_parallel_residual": False, "rotary_pct": 1.0},
    "gpt_neox,pythia": {"rotary_emb_base": 10000},
    "granite": {},
    "mixtral": {},
    "smollm3": {
        "mlp_bias": False,
        "use_sliding_window": False,
        "no_rope_layer_interval": 4,
        "num_hidden_layers": 4,
    },
    "ministral3": {
        "rope_parameters": YARN
        | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0}
    },
    "olmo3": NO_BIAS | {"rope_parameters": {"sliding_attention": PLAIN, "full_attention": YARN}},
    "phi3": {"sliding_window": None, "original_max_position_embeddings": 16},
    "gemma2": GEMMA,
    "gemma3_text": GEMMA | {"attn_logit_softcapping": None},
    "gemma3_text,six": GEMMA
    | {"attn_logit_softcapping": None, "num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": NO_BIAS | {"vocab_size_per_layer_input": VOCABULARY},
    "gemma4_text:experts": NO_BIAS,
    "qwen3_moe": NO_BIAS | {"mlp_only_layers": [], "norm_topk_prob": True},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID,
    "deepseek_v3": LATENT,
    "deepseek_v3,plain": LATENT
    | {"q_lora_rank": None, "rope_parameters": PLAIN, "n_group": 1, "topk_group": 1},
    "glm4_moe": {},
    "gpt_oss": {"swiglu_limit": 7.0, "rope_parameters": PLAIN},
    "t5": {},
    "t5,gated": {
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        "num_decoder_layers": 1,
    },
}


def cases(names, in_ci):
    return [
        pytest.param(name, marks=() if name in in_ci else pytest.mark.exhaustive) for name in names
    ]


def test_every_family_is_tried():
    described = {
        name for kind in descendants(GGUFDescription) for name in vars(kind).get("model_types", ())
    }
    tried = {re.split("[,:]", case)[0] for case in FAMILIES}
    assert tried == described


def torch_model(case):
    return tiny_model(case.partition(",")[0], vocab_size=VOCABULARY, **FAMILIES[case])


def params_of(case, model):
    return from_torch(model, trained_tokenizer("unigram" if case.startswith("t5") else "gpt-2"))


def inputs_of(params):
    prompt = {"input_ids": np.array([params.tokenizer.encode(TEXT)])}
    return prompt | {"decoder_input_ids": TOKENS[:1, :20]} if params.chain.prompt_stages else prompt


def logits_in_llama_cpp(file, inputs):
    if "decoder_input_ids" in inputs:
        # That program adds no EOS.
        assert llama_cpp.tokens(file, TEXT) == inputs["input_ids"][0, :-1].tolist()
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
            np.testing.assert_allclose(
                left, right, rtol=0, atol=3e-7 * (right.ndim == 1), err_msg=name
            )


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", FAMILIES)
def test_llama_cpp_gives_transformers_logits_for_a_model_that_is_not_quantized(tmp_path, case):
    params = params_of(case, model := torch_model(case))
    file, inputs = jaxoff.export(params, tmp_path, "gguf") / "model.gguf", inputs_of(params)
    model.set_attn_implementation("eager")  # the others leave out Gemma 2's cap
    error = relative_error(logits_in_llama_cpp(file, inputs), torch_logits(model, **inputs)[0, -1])
    assert error < 3e-3  # its GELU is a table of float16


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("case", cases(FAMILIES, in_ci=("granitemoe",)))
def test_a_quantized_model_runs_in_llama_cpp_and_comes_back_with_its_codes(tmp_path, case):
    params = rounded(params_of(case, torch_model(case)), bits=5, embedding_bits=8, format="gguf")
    file, inputs = jaxoff.export(params, tmp_path, "gguf") / "model.gguf", inputs_of(params)
    logits = jaxoff.apply(params, **inputs)
    error = relative_error(logits_in_llama_cpp(file, inputs), logits[0, -1])
    assert error < 0.05  # it rounds each layer's inputs to 8 bits

    grids, tensors = (
        grids_of(params),
        {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors},
    )
    for layer, grid in grids.items():
        assert tensors[f"{tensor_name(params.architecture, layer)}.weight"] == f"Q{grid.bits}_0"
    assert 0 <= export_bytes(params, grids, "gguf") - file.stat().st_size < 4096

    again = jaxoff.load(file.rename(tmp_path / "alone.gguf"))
    assert relative_error(jaxoff.apply(again, **inputs), logits) < 1e-4
    assert again.tokenizer.encode(TEXT) == params.tokenizer.encode(TEXT)
    if case != "t5":  # whose last norm now has the scale of the logits
        assert_same_weights(again, params)


class WithNewerNames:
    """The converter names architectures that the released gguf package does not have yet."""

    def __init__(self, known):
        self._known = known

    def __getattr__(self, name):
        return getattr(self._known, name, name)


def convert_with_llama_cpp(folder, file, monkeypatch, no_mtp=True):
    """By its converter, of which auto-round carries a copy.

    That knows tokenizers by their checksums, so not ours.
    """
    monkeypatch.syspath_prepend(
        Path(find_spec("auto_round").origin).parent / "export" / "export_to_gguf"
    )
    for name in ("MODEL_ARCH", "MODEL_TENSOR"):
        monkeypatch.setattr(gguf, name, WithNewerNames(getattr(gguf, name)))
    from conversion import get_model_class

    config = json.loads((folder / "config.json").read_text())
    family = get_model_class(config["architectures"][0])
    family = getattr(family, "Ministral3Model", family)

    class Converter(family):
        model_arch = family.model_arch

        def set_vocab(self):
            self.gguf_writer.add_tokenizer_model("none")

        def _create_vocab_sentencepiece(self):
            return [range(VOCABULARY)]

    Converter.no_mtp = no_mtp
    (folder / "tokenizer.model").touch()
    # Published configs have these keys, and transformers no longer writes them.
    older_keys = {
        "gpt2": {"n_ctx": 64},
        "gpt_neox": {"rotary_pct": 0.5},
        "deepseek_v3": {"scoring_func": "sigmoid"},
        **{name: {"full_attention_interval": 2} for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    }.get(config["model_type"], {})
    Converter(folder, gguf.LlamaFileType.ALL_F32, file, hparams=older_keys | config).write()


# Its files lose these models' base of RoPE, attention factor, order of windows, or scale of the
# logits.
LOST_IN_CONVERSION = ("gpt_neox", "gpt_neox,serial", "mistral", "gemma3_text", "t5")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", cases([name for name in FAMILIES if name not in LOST_IN_CONVERSION], in_ci=())
)
def test_the_files_of_llama_cpps_converter_are_read(tmp_path, monkeypatch, case):
    (model := torch_model(case)).save_pretrained(tmp_path)
    convert_with_llama_cpp(tmp_path, tmp_path / "theirs.gguf", monkeypatch)
    with pytest.warns(jaxoff.JaxoffWarning, match="takes only token ids"):
        params = jaxoff.load(tmp_path / "theirs.gguf")
    inputs = {"input_ids": TOKENS[:1]} | (
        {"decoder_input_ids": TOKENS[1:2]} if case.startswith("t5") else {}
    )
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
        (
            "gemma3_text",
            {"layer_types": ["full_attention", "sliding_attention"]},
            "layers.1 another",
        ),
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


@pytest.mark.slow
@pytest.mark.exhaustive
@needs_llama_cpp
def test_llama_cpp_gives_the_vector_of_t5s_encoder(tmp_path):
    model = randomized(transformers.T5EncoderModel(tiny_config("t5", vocab_size=VOCABULARY)).eval())
    params = params_of("t5", model)
    file, ids = (
        jaxoff.export(params, tmp_path, "gguf") / "model.gguf",
        params.tokenizer.encode("the Work"),
    )
    options = [
        "--pooling",
        "mean",
        "--embd-normalize",
        "-1",
        "--embd-output-format",
        "array",
        "-t",
        "1",
    ]
    command = ["llama-embedding", "-m", file, "-p", "the Work", *options]
    vector = json.loads(llama_cpp.whole_output(*command, ending="]]"))[0]
    expected = model(torch.tensor([ids]))[0][0].detach().numpy()
    assert relative_error(vector, expected.mean(axis=0)) < 3e-3
    assert relative_error(jaxoff.apply(jaxoff.load(file), ids), expected) < 1e-4


def test_keys_that_a_gemma4_file_stores_for_blocks_that_share_them_are_passed_over(tmp_path):
    params = model_of("gemma4_text", **FAMILIES["gemma4_text"])
    file = jaxoff.export(params, tmp_path / "out", "gguf") / "model.gguf"
    spare = {
        each.name.replace("blk.1.", "blk.2."): each.data
        for each in gguf.GGUFReader(file).tensors
        if re.fullmatch(r"blk\.1\.attn_(k|v|k_norm)\.weight", each.name)
    }
    assert len(spare) == 3
    assert_same_weights(jaxoff.load(rewrite(file, tmp_path / "spare.gguf", tensors=spare)), params)


def test_gpt_oss_warns_that_llama_cpp_rounds_its_yarn(tmp_path):
    params = model_of("gpt_oss", swiglu_limit=7.0)
    with pytest.warns(jaxoff.JaxoffWarning, match="rounds the ends of YaRN's ramp"):
        again = jaxoff.load(jaxoff.export(params, tmp_path, "gguf"))
    assert again.chain.blocks[0].blueprint.spec.rope == params.chain.blocks[0].blueprint.spec.rope


def test_grids_that_one_tensor_cannot_hold_are_refused():
    experts = model_of("mixtral").architecture
    grids = dict.fromkeys(experts.chain.layers, grid_of_type("Q4_0"))
    with pytest.raises(jaxoff.JaxoffError, match="go into one tensor"):
        GGUF().check(
            experts, grids | {"model.layers.1.block_sparse_moe.experts.2.w1": grid_of_type("Q8_0")}
        )
    # llama.cpp has these heads in another order, and a block of 256 would hold two of them.
    sizes = HYBRID | {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    hybrid = architecture_for(tiny_config("qwen3_5_text", **sizes).to_dict())
    GGUF().check(hybrid, {"model.layers.0.linear_attn.out_proj": grid_of_type("IQ4_NL")})
    with pytest.raises(jaxoff.JaxoffError, match="runs of 128 inputs"):
        GGUF().check(hybrid, {"model.layers.0.linear_attn.out_proj": grid_of_type("Q4_K")})


@pytest.mark.slow
@pytest.mark.exhaustive
@needs_llama_cpp
@pytest.mark.parametrize("case", ["gpt_neox", "granitemoe", "gpt_oss"])
def test_k_quants_survive_the_reordering_and_splitting_of_their_outputs(tmp_path, case):
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    params = rounded(model_of(case, **FAMILIES[case] | sizes), recipe="Q4_K_M", format="gguf")
    assert "q4_k" in {grid.kind for grid in grids_of(params).values()}
    file, inputs = jaxoff.export(params, tmp_path, "gguf") / "model.gguf", inputs_of(params)
    error = relative_error(logits_in_llama_cpp(file, inputs), jaxoff.apply(params, **inputs)[0, -1])
    assert error < 0.05
    assert_same_weights(jaxoff.load(file), params)
