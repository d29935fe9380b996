"""Exports for MLX, run by mlx-lm."""

import json
import warnings

import numpy as np
import pytest
from huggingface_hub import ModelCard
from safetensors import safe_open

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning
from jaxoff.models.params import grids_of
from tests.formats.mlx_runtime import (
    FAMILIES,
    IDS,
    assert_mlx_agrees,
    logits_of,
    mlx_lm,
    mlx_logits,
    mx,
    save_for_mlx,
    save_with_towers,
)
from tests.formats.test_multimodal import TOWERS
from tests.tiny import (
    SMOLLM,
    SQUARE,
    TOKENS,
    case,
    edit_json,
    quantized,
    relative_error,
    rounded,
    save_tiny,
    stock,
    tiny_config,
    tiny_model,
    torch_logits,
)

_IN_CI = ("llama", "qwen3_5_moe_text", "gpt_oss")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_key_value_heads": 4}
    folder = tmp_path_factory.mktemp("llama")
    return jaxoff.load(save_tiny(folder, "llama", num_hidden_layers=1, **sizes))


def for_mlx(params, **settings):
    return rounded(params, format="mlx", **settings)


def modes_in(folder):
    model, _ = mlx_lm.load(str(folder))
    modules = ((name, each) for name, each in model.named_modules() if hasattr(each, "bits"))
    return {name: (each.mode, each.bits, each.group_size) for name, each in modules}


@pytest.mark.parametrize("family", [case(x, in_ci=x in _IN_CI) for x in FAMILIES])
def test_mlx_lm_computes_each_family_and_jaxoff_reads_it_back(family, tmp_path):
    source = jaxoff.load(save_for_mlx(tmp_path / "source", family))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "mlx-lm ignores this model's window")
        warnings.filterwarnings("ignore", "mlx-lm always takes")
        params = for_mlx(source, bits=4)
        folder = jaxoff.export(params, tmp_path / "out")
    logits = jaxoff.apply(params, IDS)
    assert relative_error(mlx_logits(folder), logits) < 1e-4
    assert relative_error(logits, jaxoff.apply(source, IDS)) > 0.01

    kept_dense = {x for x in source.chain.layers if x.endswith("kv_b_proj")}
    tables = {x.removesuffix(".kernel") for x in source.chain.all_tables}
    assert grids_of(params).keys() == source.chain.layers - kept_dense | tables
    loaded = jaxoff.load(folder)
    assert grids_of(loaded) == grids_of(params)
    assert relative_error(jaxoff.apply(loaded, IDS), logits) < 1e-5
    assert_mlx_agrees(params, jaxoff.export(loaded, tmp_path / "again"))
    # The keys that are spelled out for mlx-lm mean the same to transformers.
    dense = stock(jaxoff.export(loaded, tmp_path / "dense", "dense"))
    assert relative_error(torch_logits(dense, input_ids=IDS), logits) < 1e-4


@pytest.mark.parametrize("kind", [case(x, in_ci=x == "mistral3") for x in TOWERS])
def test_a_multimodal_model_is_written_as_its_language_model(kind, tmp_path):
    source = jaxoff.load(save_with_towers(tmp_path / "source", kind))
    with pytest.warns(JaxoffWarning, match="holds only the language model"):
        params = for_mlx(source, bits=8)
        folder = jaxoff.export(params, tmp_path / "out")
    assert_mlx_agrees(params, folder)
    assert_mlx_agrees(jaxoff.load(folder), folder)


@pytest.mark.parametrize(
    ("bits", "group_size"),
    [
        case(bits, size, in_ci=(bits, size) in ((3, 32), (5, 128)))
        for bits in (2, 3, 4, 5, 6, 8)
        for size in (32, 64, 128)
    ],
)
def test_each_width_and_group_size(llama, bits, group_size, tmp_path):
    params = for_mlx(llama, bits=bits, group_size=group_size)
    folder = jaxoff.export(params, tmp_path)
    assert_mlx_agrees(params, folder)
    assert list(modes_in(folder).values()) == [("affine", bits, group_size)] * 9


@pytest.mark.parametrize(
    ("grid", "group_size"), [case("mxfp4", 32, in_ci=False), case("nvfp4", 16, in_ci=True)]
)
def test_the_fp4_modes(llama, grid, group_size, tmp_path):
    params = quantized(llama, format="mlx", grid=grid, bits="auto", symmetric=True, effort="fast")
    folder = jaxoff.export(params, tmp_path / "ours")
    assert_mlx_agrees(params, folder)
    modes = modes_in(folder)
    assert modes["model.layers.0.mlp.up_proj"] == (grid, 4, group_size)
    assert modes["lm_head"] == ("affine", 4, 64)


def test_the_biases_are_free_and_the_fit_beats_mlx_lms_rounding(llama, tmp_path):
    params = quantized(llama, format="mlx", bits=3)
    ours = jaxoff.export(params, tmp_path / "ours")
    assert_mlx_agrees(params, ours)
    tensors = mx.load(str(ours / "model.safetensors"))
    layer = "model.layers.0.mlp.up_proj"
    zero_points = np.array(tensors[f"{layer}.biases"] / tensors[f"{layer}.scales"])
    assert np.abs(zero_points - zero_points.round()).mean() > 0.15

    model, _, config = mlx_lm.load(str(llama.assets.folders[0]), return_config=True)
    exact = logits_of(model, TOKENS[:4])
    mlx_lm.utils.quantize_model(model, config, 64, 3)
    errors = [
        np.square(logits - exact).mean()
        for logits in (mlx_logits(ours, TOKENS[:4]), logits_of(model, TOKENS[:4]))
    ]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize(
    "size", [case({"max_size": 66_000}, in_ci=True), case({"average_bits": 3.5}, in_ci=False)]
)
def test_a_size_mixes_widths(llama, size, tmp_path):
    params = quantized(llama, format="mlx", bits="auto", effort="fast", **size)
    folder = jaxoff.export(params, tmp_path)
    assert_mlx_agrees(params, folder)
    modes = modes_in(folder)
    assert len(modes) == 9 and len({bits for _, bits, _ in modes.values()}) > 1
    if "max_size" in size:
        assert 58_000 < (folder / "model.safetensors").stat().st_size <= 66_000
    else:
        assert 3.3 < np.mean([bits for x, (_, bits, _) in modes.items() if ".0." in x]) <= 3.5
    # Other loaders than mlx-lm go by the config alone.
    config = json.loads((folder / "config.json").read_text())["quantization"]
    for name, mode in modes.items():
        own = config.get(name, config)
        assert (own["mode"], own["bits"], own["group_size"]) == mode


@pytest.mark.parametrize("family", [case(x, in_ci=False) for x in ("mixtral", "gpt_oss")])
def test_a_size_gives_each_stack_of_experts_one_grid(family, tmp_path):
    source = jaxoff.load(save_for_mlx(tmp_path / "source", family))
    params = quantized(source, format="mlx", bits="auto", average_bits=3.5, effort="fast")
    assert_mlx_agrees(params, jaxoff.export(params, tmp_path / "out"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_gemma_4s_table_for_each_layer_is_rounded_beside_a_fit(tmp_path):
    source = jaxoff.load(save_for_mlx(tmp_path / "source", "gemma4_text"))
    params = quantized(source, format="mlx", bits="auto", max_size="170kB", effort="fast")
    folder = jaxoff.export(params, tmp_path / "out")
    assert_mlx_agrees(params, folder)
    assert modes_in(folder)["model.embed_tokens_per_layer"] == ("affine", 4, 32)
    assert jaxoff.evaluate(params, TOKENS[:4], reference=source).kl < 0.3
    written = jaxoff.generate(params, IDS, max_new_tokens=1)
    assert written[0, -1] == mlx_logits(folder)[0, -1].argmax()
    tuned = jaxoff.tune(params, Config(data=TOKENS), reference=source)
    assert grids_of(tuned) == grids_of(params)


def test_other_formats_refuse_gemma_4s_table_for_each_layer():
    params = jaxoff.init(tiny_config("gemma4_text", **FAMILIES["gemma4_text"]).to_dict())
    rules = [("model.embed_tokens_per_layer.embedding", {"bits": 8})]
    with pytest.raises(JaxoffError, match="per_layer.embedding quantized. Use the format 'mlx'"):
        jaxoff.plan(params, Config.from_recipe("Q8_0", rules=rules))


@pytest.mark.parametrize(
    ("family", "skipped"),
    [case("gpt2", "*.c_attn", in_ci=True), case("gpt_oss", "*.experts.*", in_ci=False)],
)
def test_layers_and_tables_that_a_rule_skips_stay_dense(family, skipped, tmp_path):
    source = jaxoff.load(save_for_mlx(tmp_path / "source", family))
    rules = [(skipped, "skip"), (source.architecture.embedding, "skip")]
    params = for_mlx(source, bits=4, rules=rules)
    folder = jaxoff.export(params, tmp_path / "out")
    assert_mlx_agrees(params, folder)
    assert_mlx_agrees(jaxoff.load(folder), folder)
    assert not any(word in x for x in modes_in(folder) for word in ("embed", "wte", "c_attn"))


def test_keys_that_mean_nothing_to_the_family_do_not_reach_mlx_lm(tmp_path):
    source = save_tiny(tmp_path / "source", "llama")
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    edit_json(source / "config.json", rope_traditional=True, **windows)
    params = for_mlx(jaxoff.load(source), bits=4)
    assert_mlx_agrees(params, jaxoff.export(params, tmp_path / "out"))


def test_a_layer_that_no_group_fits_stays_dense(tmp_path):
    source = jaxoff.load(save_tiny(tmp_path / "source", "llama", intermediate_size=48))
    params = for_mlx(source, bits=4, embedding_bits=6)
    folder = jaxoff.export(params, tmp_path / "out")
    assert_mlx_agrees(params, folder)
    modes = modes_in(folder)
    assert "model.layers.0.mlp.down_proj" not in modes
    assert modes["lm_head"] == modes["model.embed_tokens"] == ("affine", 6, 64)


@pytest.mark.parametrize("settings", [{}, {"bits": 3, "symmetric": False}])
def test_a_model_on_the_integer_grid_is_written_as_it_is(llama, settings, tmp_path):
    params = rounded(llama, **settings)
    assert_mlx_agrees(params, jaxoff.export(params, tmp_path, "mlx"))


def test_zero_points_that_bfloat16_would_move_are_refused(tmp_path):
    tiny_model("llama", **SQUARE).bfloat16().save_pretrained(tmp_path / "source")
    params = rounded(jaxoff.load(tmp_path / "source"), symmetric=False)
    with pytest.raises(JaxoffError, match="too coarse for the zero points"):
        jaxoff.export(params, tmp_path / "out", "mlx")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"bits": 7}, "has 7 bits, and MLX takes 2, 3, 4, 5, 6, 8"),
        ({"group_size": 16}, "MLX takes groups of 32, 64, 128"),
        ({"group_size": "channel"}, "MLX takes groups of 32, 64, 128"),
        ({"grid": "nf4"}, "cannot hold the grid 'nf4'"),
        ({"activation_bits": 8}, "activation_bits"),
        ({"grid": "mxfp4", "activation_bits": 4}, "activation_bits"),
        ({"kv_cache_bits": 8}, "kv_cache_bits needs the format"),
    ],
)
def test_grids_that_mlx_lacks_are_refused_by_the_plan(llama, settings, words):
    with pytest.raises(JaxoffError, match=words):
        jaxoff.plan(llama, Config(format="mlx", **settings))


_LINEAR = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}
_SHORT_AND_LONG = FAMILIES["phi3"]["rope_parameters"] | {"short_factor": [1.0] * 4}
_UNROUNDED = FAMILIES["gpt_oss"]["rope_parameters"] | {"truncate": False}


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("t5", {}, "mlx-lm has no T5ForConditionalGeneration"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"]}, "mlx-lm has no Llama"),
        ("llama", {"hidden_act": "relu"}, "activation"),
        ("qwen3_moe", _LINEAR, "RoPE"),
        ("qwen3", {"attention_bias": True}, "attention's biases"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "always caps"),
        ("gemma3_text", {"final_logit_softcapping": 2.0}, "cap on the logits"),
        ("gpt_oss", {"swiglu_limit": 1.0}, "experts"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_by_depth"),
        ("olmo3", {"layer_types": ["full_attention"] * 2}, "needs a block with sliding"),
    ],
)
def test_a_model_that_mlx_lm_would_compute_otherwise_is_refused(family, changes, words):
    config = tiny_config(family, **FAMILIES.get(family, {}) | changes).to_dict()
    with pytest.raises(JaxoffError, match=words):
        jaxoff.plan(jaxoff.init(config), Config(format="mlx", method="rtn"))


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        case("mistral", {"sliding_window": 5}, "beyond 5 tokens", in_ci=True),
        case("gpt_neox", {"hidden_act": "gelu"}, "approximates this model's GELU", in_ci=False),
        case("phi3", {"rope_parameters": _SHORT_AND_LONG}, "more than 32 tokens", in_ci=False),
        case("gpt_oss", {"rope_parameters": _UNROUNDED}, "YaRN's ramp", in_ci=False),
    ],
)
def test_where_mlx_lm_departs_from_a_published_family_is_said(family, changes, words, tmp_path):
    source = jaxoff.load(save_for_mlx(tmp_path / "source", family, **changes))
    with pytest.warns(JaxoffWarning, match=words):
        params = for_mlx(source)
        folder = jaxoff.export(params, tmp_path / "out")
    assert words in (folder / "README.md").read_text()
    assert relative_error(mlx_logits(folder), jaxoff.apply(params, IDS)) > 2e-5


def test_the_plan_and_the_card_name_mlx(llama, tmp_path):
    plan = jaxoff.plan(llama, Config(format="mlx", method="rtn", bits=4))
    assert "MLX" in plan.runtimes
    assert jaxoff.plan(llama, Config()).summary()["MLX"] == "no: it needs --format mlx"
    folder = jaxoff.export(for_mlx(llama, bits=4), tmp_path / "my model")
    assert 0 <= (folder / "model.safetensors").stat().st_size - plan.output_bytes < 4000
    card = ModelCard.load(folder / "README.md")
    assert (card.data.library_name, card.data.pipeline_tag) == ("mlx", "text-generation")
    assert "mlx" in card.data.tags
    assert "mlx_lm.generate --model 'my model'" in card.text
    with safe_open(folder / "model.safetensors", "numpy") as file:
        assert file.metadata()["format"] == "mlx"


@pytest.mark.download
@pytest.mark.slow
def test_smollm2_in_bfloat16(tmp_path):
    params = for_mlx(jaxoff.load(SMOLLM), bits=4)
    model, tokenizer = mlx_lm.load(str(jaxoff.export(params, tmp_path)))
    ids = np.array([tokenizer.encode("The capital of France is")])
    ours = np.asarray(jaxoff.apply(params, ids))
    assert model(mx.array(ids[:, :1])).dtype == mx.bfloat16
    model.set_dtype(mx.float32)
    assert relative_error(logits_of(model, ids), ours) < 1e-4
