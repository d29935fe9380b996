import jax
import numpy as np
import pytest
from flax import nnx

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning, QArray, Training
from jaxoff.fitting import solve
from jaxoff.models import tasks
from jaxoff.models.params import grids_of
from jaxoff.planning.method import ANNEALING_STEPS, method_of
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    FAMILIES_IN_TURNS,
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    held_out_and_unseen,
    inputs_for,
    quantized,
    relative_error,
    rounded,
    tiny_model,
)


@pytest.mark.parametrize("family", FAMILIES)
def test_fitting_beats_plain_rounding(folder_of, family, monkeypatch):
    # So that both start alike.
    monkeypatch.setitem(ANNEALING_STEPS, "solve", ANNEALING_STEPS["block_ap"])
    params = jaxoff.load(folder_of(family))
    data = np.random.default_rng(1).integers(3, VOCABULARY, TOKENS.shape)
    results = [
        quantized(params, method=method, data=data) for method in ("rtn", "solve", "block_ap")
    ]
    rtn, solved, block_ap = (
        jaxoff.evaluate(result, TOKENS, reference=params).kl for result in results
    )
    assert max(solved, block_ap) < 0.9 * rtn
    first = [result.report.blocks[0] for result in results]
    assert first[0].loss_before == first[0].loss_after > first[1].loss_after >= first[2].loss_after
    assert set(grids_of(results[2])) == set(params.chain.layers)


def test_the_reported_kl_is_that_of_the_packed_model():
    params = from_torch(tiny_model("gpt2").bfloat16())  # scales, norms and biases are all rounded
    result, unseen = quantized(params), held_out_and_unseen(TOKENS)
    assert result.report.held_out_kl == pytest.approx(
        jaxoff.evaluate(result, unseen, reference=params).kl, rel=1e-2
    )


def test_the_defaults_need_no_data_and_are_seeded(llama, tmp_path):
    # Each in a folder of its own, or the second would only read the first's journal.
    first, again, other = (
        jaxoff.quantize(
            llama,
            Config(samples=16, seq_len=24, seed=seed, offload=jaxoff.Offload(dir=tmp_path / name)),
        )
        for name, seed in (("first", 0), ("again", 0), ("other", 1))
    )
    assert {str(grid) for grid in grids_of(first).values()} == {"8 bits, symmetric, per channel"}
    assert_same_leaves(first, again)
    assert first.report.calibration["tokens"] == 16 * 24
    assert first.report.calibration != other.report.calibration


def test_t5_asks_for_data(folder_of):
    with pytest.raises(JaxoffError, match='Pass data .* method="rtn"'):
        jaxoff.quantize(jaxoff.load(folder_of("t5")), Config())


def test_the_input_is_left_alone_and_the_result_is_plain(llama):
    params = jax.device_put(llama)
    result = quantized(params)
    assert_same_leaves(params, llama)
    assert all(
        isinstance(leaf, np.ndarray) or leaf.sharding.memory_kind == "device"
        for leaf in jax.tree.leaves(result)
    )
    assert_same_leaves(result["lm_head"], llama["lm_head"])


def test_plain_trees_come_back_as_they_went_in(llama, folder_of):
    expected = rounded(llama)
    plain = rounded(dict(llama), model=folder_of("llama"))
    assert type(plain) is dict
    assert_same_leaves(jaxoff.Params(plain, llama.config), expected)

    state = nnx.State(jax.tree.map(nnx.Param, dict(llama)))
    result = rounded(
        state, model=tiny_model("llama").config, tokenizer=folder_of("llama"), data=["some text"]
    )
    assert isinstance(result, nnx.State)
    assert_same_leaves(result, expected)
    with pytest.raises(JaxoffError, match=r"Config\(model="):
        quantized(dict(llama))


@pytest.mark.parametrize("family", FAMILIES_IN_TURNS)
def test_padding_changes_no_result(folder_of, family, monkeypatch):
    params, rows = (
        jaxoff.load(folder_of(family)),
        [row[: 24 - index % 9] for index, row in enumerate(TOKENS)],
    )
    plain = quantized(params, data=rows)
    real = tasks.pad_rows
    monkeypatch.setattr(tasks, "pad_rows", lambda rows, filler=77: real(rows, filler))
    assert_same_leaves(quantized(params, data=rows), plain)


def test_a_count_that_the_batch_does_not_divide_uses_every_sample(llama, monkeypatch):
    grams, real = [], solve.input_hessian
    monkeypatch.setattr(
        solve,
        "input_hessian",
        lambda gram, *rest: grams.append(np.array(gram)) or real(gram, *rest),
    )
    one, seven = (
        quantized(llama, method="solve", training=Training(batch_size=size)) for size in (1, 7)
    )
    assert relative_error(grams[len(grams) // 2], grams[0]) < 1e-5
    assert seven.report.blocks[0].loss_before == pytest.approx(
        one.report.blocks[0].loss_before, rel=1e-4
    )


@pytest.mark.parametrize(
    ("settings", "samples", "length", "expected"),
    [
        ({}, 64, 256, 4),
        ({}, 128, 2048, 1),
        ({}, 32, 8, 2),
        ({}, 3, 8, 1),
        ({"training": Training(init="rtn")}, 64, 256, 1),
        ({"training": Training(batch_size=1)}, 64, 256, 1),
    ],
)
def test_short_samples_share_a_step_after_the_solve(settings, samples, length, expected):
    assert method_of("block_ap", Config(**settings).training, samples, length).rows == expected


def test_one_short_sentence_and_a_dead_channel(llama):
    norm = llama["model"]["layers"]["0"]["input_layernorm"]
    norm["scale"] = norm["scale"] * (np.arange(64) > 3)
    with pytest.warns(JaxoffWarning, match="too little"):
        result = quantized(llama, data=["One very short sentence"])
    assert np.isfinite(jaxoff.apply(result, TOKENS[:2, :12])).all()


def test_activations_beyond_float16():
    model = tiny_model("t5")
    model.encoder.block[0].layer[1].DenseReluDense.wo.weight.data[3] = 1e6
    result = quantized(from_torch(model))
    assert np.isfinite(jaxoff.apply(result, **inputs_for("t5"))).all()
    assert np.isfinite(result.report.held_out_kl)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_bf16_on_request(llama):
    with jax.default_matmul_precision("bfloat16"):
        logits, result = jaxoff.apply(llama, TOKENS[:2, :12]), quantized(llama)
    assert 1e-4 < relative_error(logits, jaxoff.apply(llama, TOKENS[:2, :12])) < 5e-2
    assert result.report.blocks[-1].loss_after == pytest.approx(
        quantized(llama).report.blocks[-1].loss_after, rel=0.2
    )


def test_rules_apply_in_order_and_a_skipped_layer_stays_exact(llama):
    rules = [("model.layers.0.mlp.*", "skip"), ("*.down_proj", {"bits": 8})]
    layers = quantized(llama, rules=rules, training=Training(init="rtn"))["model"]["layers"]
    assert_same_leaves(layers["0"]["mlp"], llama["model"]["layers"]["0"]["mlp"])
    down, up = (layers["1"]["mlp"][name]["kernel"] for name in ("down_proj", "up_proj"))
    assert isinstance(down, QArray)
    assert [(down.bits, down.group_size), (up.bits, up.group_size)] == [(8, None), (3, 64)]


def test_a_skipped_block_passes_the_streams_on(llama):
    first, second = quantized(llama, rules={"model.layers.0.*": "skip"}).report.blocks
    assert first.loss_after == 0 < second.loss_after < second.loss_before


def test_a_rule_that_splits_fused_layers_gets_a_warning(llama):
    with pytest.warns(JaxoffWarning, match="fuses"):
        rounded(llama, rules=[("*.k_proj", {"bits": 4})])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 1}, "from 2 to 8"),
        ({"bits": 4.0}, "bits is 4.0"),
        ({"symmetric": "no"}, "symmetric is 'no'"),
        ({"method": "awq"}, "'rtn', 'solve', 'block_ap'"),
        (
            {"group_size": 64},
            "96 inputs of model.layers.0.mlp.down_proj. Sizes that work for this model: 32, 16",
        ),
        ({"rules": [("*.wq", "skip")]}, "matches no layer"),
        ({"rules": [("*", "skip")]}, "nothing to quantize"),
        ({"rules": [("*", {"width": 4})]}, "not understood"),
        ({"rules": [("*", {"bits": 9})]}, "from 2 to 8"),
    ],
)
def test_bad_settings(llama, settings, message):
    with pytest.raises(JaxoffError, match=message):
        quantized(llama, **settings)


def test_bad_models(llama):
    with pytest.raises(JaxoffError, match="quantized already"):
        rounded(rounded(llama))
    llama["model"]["layers"]["1"]["mlp"]["up_proj"]["kernel"] = np.full(
        (64, 96), np.nan, np.float32
    )
    with pytest.raises(JaxoffError, match="model.layers.1.mlp.up_proj.kernel holds NaN"):
        rounded(llama)


def test_without_a_tokenizer_ids_work_and_text_says_why_not(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    result = quantized(jaxoff.load(tmp_path))
    assert jaxoff.load(jaxoff.export(result, tmp_path / "out")).tokenizer is None
    for needs_text in (jaxoff.generate, lambda params, text: jaxoff.evaluate(params, [text])):
        with pytest.raises(JaxoffError, match="tokenizer.* is missing"):
            needs_text(result, "text")
