"""llama.cpp's recipes and types as whole jobs, and the tables that they quantize."""

import re
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from flax import serialization

import jaxoff
from jaxoff import Config, JaxoffError, Parallel
from jaxoff.core.recipes import GGUF_RECIPES, GRID_NAMES
from jaxoff.formats.gguf.blocks import ggml_type
from jaxoff.formats.gguf.names import tensor_name
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from jaxoff.planning.layer_grids import draft_grids
from tests.fitting.test_one_stream import all_wide  # noqa: F401
from tests.formats import llama_cpp
from tests.formats.test_gguf import model_of, needs_llama_cpp
from tests.formats.test_gguf_families import FAMILIES, HYBRID, LATENT
from tests.tiny import (
    EXHAUSTIVE,
    SQUARE,
    TOKENS,
    Crash,
    assert_same_leaves,
    crash_after_block,
    quantized,
    relative_error,
    rounded,
)

WIDE = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_key_value_heads": 4,
}


def types_in(path):
    tensors = gguf.GGUFReader(path).tensors
    return {
        each.name.removesuffix(".weight"): each.tensor_type.name
        for each in tensors
        if each.tensor_type > 1
    }


def types_of_llama_quantize(plain, recipe):
    """From the log of a dry run, since it takes long to fit the codebook types."""
    command = ["llama-quantize", "--dry-run", plain, recipe]
    log = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    found = re.findall(r"\] (\S+)\.weight +- .*-> .*\((\w+)\)", log.stderr)
    return {name: kind.upper() for name, kind in found}


def size_of(params, folder):
    return (jaxoff.export(params, folder, "gguf") / "model.gguf").stat().st_size


def kl_of(params, source):
    """Dense weights give the same, and all grids then share one compiled model."""
    return jaxoff.evaluate(jaxoff.dequantize(params), TOKENS, reference=source).kl


@pytest.mark.filterwarnings("ignore:llama.cpp will cache")
@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("llama", {"num_hidden_layers": 9, "num_key_value_heads": 1, "intermediate_size": 96}),
        ("gpt2", {"n_embd": 256, "n_inner": 256, "n_layer": 3}),
        pytest.param(
            "llama", {"num_hidden_layers": 17, "tie_word_embeddings": True}, marks=EXHAUSTIVE
        ),
        pytest.param("mixtral", {"num_local_experts": 8, "num_hidden_layers": 3}, marks=EXHAUSTIVE),
        pytest.param(
            "qwen3_5_moe_text",
            HYBRID | {"moe_intermediate_size": 256, "num_hidden_layers": 2},
            marks=EXHAUSTIVE,
        ),
        pytest.param(
            "deepseek_v3",
            LATENT | {"num_hidden_layers": 3, "kv_lora_rank": 256, "qk_nope_head_dim": 32},
            marks=EXHAUSTIVE,
        ),
    ],
)
def test_every_recipes_budget_is_llama_quantizes_own_mix(tmp_path, family, sizes):
    source = model_of(family, **(sizes if family == "gpt2" else WIDE | sizes))
    plain = jaxoff.export(source, tmp_path / "plain", "gguf") / "model.gguf"
    for recipe in GGUF_RECIPES:
        if recipe == "MXFP4_MOE" and not source.chain.experts:
            continue
        theirs = types_of_llama_quantize(plain, recipe)
        cfg = Config.from_recipe(recipe, method="rtn")
        ours = {
            tensor_name(source.architecture, layer): ggml_type(grid)
            for layer, grid in draft_grids(source, cfg).grids.items()
        }
        for name, kind in ours.items():
            # Without an importance matrix it widens some tensors, and IQ4_NL is as large as Q4_0.
            is_early = name.startswith(("blk.0.ffn_down", "blk.1.ffn_down"))
            is_wider = (recipe.startswith("IQ4") and is_early) or (
                recipe == "IQ3_XXS" and ("ffn_down" in name or "attn_v" in name or "kv" in name)
            )
            is_as_large = (kind, theirs[name]) == ("IQ4_NL", "Q4_0")
            assert kind == theirs[name] or is_wider or is_as_large, (recipe, name)
        assert ours.keys() == theirs.keys() or family not in ("llama", "gpt2")


def test_a_recipe_moves_bits_to_where_they_matter_and_a_stopped_one_goes_on(tmp_path):
    source = model_of(**WIDE)
    faint = "model.layers.0.self_attn.o_proj.kernel"
    source = source.with_leaves({faint: np.asarray(flatten(source)[faint]) / 1000})
    mix = jaxoff.quantize(source, Config.from_recipe("q3_k_s", method="rtn"))
    cfg = Config.from_recipe("q3_k_s", method="solve", data=TOKENS)
    early_tasks = {"Weighing layers", "Fitting the token table"}
    tasks = set()

    def listen(event):
        tasks.add(getattr(event, "task", None))

    def listen_and_crash(event):
        listen(event)
        crash_after_block(0)(event)

    with pytest.raises(Crash):
        jaxoff.quantize(source, cfg, on_event=listen_and_crash)
    assert early_tasks <= tasks
    tasks.clear()
    ours = jaxoff.quantize(source, cfg, on_event=listen)
    assert early_tasks.isdisjoint(tasks)
    kinds = {layer.rpartition(".")[2]: grid.kind for layer, grid in grids_of(ours).items()}
    assert {kinds[f"{letter}_proj"] for letter in "qkvo"} == {"q2_k"} and kinds[
        "down_proj"
    ] > "q3_k"
    assert 0.95 < size_of(ours, tmp_path / "ours") / size_of(mix, tmp_path / "mix") <= 1
    assert kl_of(ours, source) < 0.5 * kl_of(mix, source)


def test_a_recipe_of_integer_grids_is_exported_as_gguf_too(tmp_path):
    ours = jaxoff.quantize(model_of(), Config.from_recipe("q8_0", method="rtn"))
    assert set(types_in(jaxoff.export(ours, tmp_path) / "model.gguf").values()) == {"Q8_0"}


def test_a_size_chooses_among_the_types_that_fit_the_rows(tmp_path):
    source = model_of(**SQUARE)
    rules = [("*.0.mlp.up_proj", {"grid": "q4_1"})]
    with pytest.raises(JaxoffError, match="even in GGUF's smallest types"):
        jaxoff.plan(source, Config(max_size="50kB", format="gguf"))
    ours = rounded(source, max_size="83kB", format="gguf", rules=rules, data=TOKENS)
    assert 77_500 < size_of(ours, tmp_path) <= 83_000
    types = types_in(tmp_path / "model.gguf")
    assert types.pop("blk.0.ffn_up") == "Q4_1" and {"token_embd", "output"} <= types.keys()
    assert len(set(types.values())) > 1 and set(types.values()) <= {
        "IQ4_NL",
        "Q5_0",
        "Q5_1",
        "Q8_0",
    }


def test_a_table_that_is_fitted_with_data_loses_less(llama):
    # As in real models, a few directions of the residual stream count for much more than the
    # others.
    mixing = (
        np.eye(64, dtype=np.float32)
        + np.outer(*np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32)) / 4
    )
    layers = {
        key: leaf
        for key, leaf in flatten(llama).items()
        if key.endswith(".kernel") and ".layers." in key
    }
    writers = ("o_proj.kernel", "down_proj.kernel")
    source = llama.with_leaves(
        {key: x @ mixing if key.endswith(writers) else mixing @ x for key, x in layers.items()}
    )
    rules = [("*.1.*.o_proj", {"bits": 3}), ("*", "skip")]  # The blocks are not compared.
    fitted, plain = (
        flatten(quantized(source, embedding_bits=3, method=method, format="dense", rules=rules))
        for method in ("solve", "rtn")
    )
    for name in ("model.embed_tokens.embedding", "lm_head.kernel"):
        fitted_kl, plain_kl = (
            kl_of(source.with_leaves({name: each[name]}), source) for each in (fitted, plain)
        )
        assert fitted_kl < 0.8 * plain_kl, name


@pytest.mark.parametrize(
    "grid",
    [name if name == "q2_k" else pytest.param(name, marks=EXHAUSTIVE) for name in GRID_NAMES[1:]],
)
def test_every_method_fits_the_grid_and_every_store_holds_it(tmp_path, grid):
    source = model_of(**WIDE)
    plain, fitted = (
        jaxoff.quantize(source, Config(grid=grid, method=name, data=TOKENS))
        for name in ("rtn", "block_ap")
    )
    assert kl_of(fitted, source) < 0.9 * kl_of(plain, source)
    # A few outputs are made four times too large, which every grid can store and tuning must undo.
    name = "model.layers.0.mlp.down_proj.kernel"
    kernel = flatten(plain)[name]
    ratios = np.ones(256, np.float32)
    ratios[:8] = 4
    kernel = kernel.with_parts(kernel.grid.multiply_scales(kernel.parts, ratios))
    stretched = source.with_leaves({name: kernel})
    tuned = jaxoff.tune(stretched, Config(data=TOKENS, tuning=jaxoff.Tuning(lr=0.1)), source)
    assert kl_of(tuned, source) < 0.7 * kl_of(stretched, source)
    assert_same_leaves(jaxoff.load(jaxoff.save(fitted, tmp_path / "saved")), fitted)
    assert_same_leaves(
        serialization.from_bytes(dict(plain), serialization.to_bytes(dict(fitted))), dict(fitted)
    )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"recipe": "Q3_K_M"},
        {"grid": "q4_k"},
        {"grid": "nvfp4", "activation_bits": 4},
        {"grid": "mxfp4"},
        {"grid": "fp8", "group_size": 128},
    ],
    ids=str,
)
def test_a_mesh_fits_the_grid_as_well_as_one_device(tmp_path, settings):
    source, cfg = model_of(**WIDE), Config(data=TOKENS, **settings)
    # Which ends its journal.
    jaxoff.export(alone := jaxoff.quantize(source, cfg), tmp_path / "alone")
    sharded = jaxoff.quantize(source, replace(cfg, parallel=Parallel(data=2, tensor=2)))
    # The models stay packed here, since dense ones would not round their activations.
    alone_kl = jaxoff.evaluate(alone, TOKENS, reference=source).kl
    sharded_kl = jaxoff.evaluate(sharded, TOKENS, reference=source).kl
    assert sharded_kl == pytest.approx(alone_kl, rel=0.2)
    read_back = jaxoff.load(jaxoff.export(sharded, tmp_path / "out"))
    assert jaxoff.evaluate(read_back, TOKENS, reference=sharded).kl < 0.1 * alone_kl


@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"recipe": "Q2_K_S"}, "block_ap"),
        ({"recipe": "IQ2_M"}, "solve"),
        ({"max_size": "260kB"}, "solve"),
        ({"recipe": "IQ2_M", "method": "block_ap"}, "block_ap"),
    ],
)
def test_a_wide_model_trains_no_codebooks_unless_it_is_asked_to(settings, method):
    cfg = Config(format="gguf", data=TOKENS, **settings)
    assert jaxoff.plan(model_of(**WIDE), cfg).spec["method"] == method


@pytest.mark.exhaustive
@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.filterwarnings("ignore:There is too little calibration")
@pytest.mark.parametrize(("recipe", "kind"), [("IQ2_M", "IQ"), ("MXFP4_MOE", "MXFP4")])
def test_experts_are_solved_on_a_recipes_types_and_llama_cpp_runs_them(tmp_path, recipe, kind):
    source = model_of("qwen3_moe", **WIDE, **FAMILIES["qwen3_moe"], moe_intermediate_size=256)
    plain = jaxoff.quantize(source, Config.from_recipe(recipe, method="rtn"))
    solved = jaxoff.quantize(source, Config.from_recipe(recipe, method="solve", data=TOKENS))
    assert kl_of(solved, source) < kl_of(plain, source)
    path = jaxoff.export(solved, tmp_path / "model.gguf")
    experts = [found for name, found in types_in(path).items() if name.endswith("_exps")]
    assert len(experts) == 3 and all(found.startswith(kind) for found in experts)
    ids, logits = llama_cpp.tokens_and_last_logits(path, "The capital of France")
    assert relative_error(logits, jaxoff.apply(solved, ids[None])[0, -1]) < 0.08


def test_a_rule_keeps_a_table_out_of_a_recipe():
    params = model_of(**SQUARE)
    table = params.architecture.embedding
    cfg = Config.from_recipe("Q8_0", method="rtn", rules=[(table, "skip")])
    grids = grids_of(jaxoff.quantize(params, cfg))
    assert table not in grids and grids.keys() >= params.chain.layers
