"""Every walk gives the one-device result, on four CPU devices."""

from functools import cache

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, Offload, Parallel, Training
from jaxoff.core.events import BlockFitted
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch
from tests.parallel.replay import Replay
from tests.tiny import (
    TOKENS,
    batch_for,
    case,
    config,
    inputs_for,
    quantized,
    relative_error,
    rounded,
    tiny_model,
)

pytestmark = pytest.mark.cpu_devices
FOUR_BLOCKS = {"llama": {"num_hidden_layers": 4}, "gpt2": {"n_layer": 4}, "t5": {}}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    @cache
    def folder(family):
        tiny_model(family, **FOUR_BLOCKS[family]).save_pretrained(
            path := tmp_path_factory.mktemp(family)
        )
        return path

    return folder


def results(params, **options):
    family = params.config["model_type"]
    batch = batch_for(family, rows=4)
    decoder_ids = TOKENS[4:8, :7] if family == "t5" else None
    logits = jaxoff.apply(
        params, batch["input_ids"], batch["attention_mask"], decoder_ids, **options
    )
    loss, gradients = jaxoff.loss_and_grads(params, batch, **options)
    return {"logits": logits, "loss": loss} | flatten(gradients)


def assert_close(actual, expected):
    for name, value in expected.items():
        assert relative_error(actual[name], value) < 1e-4, name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        # Each pair of axes, and a fused layer split four ways.
        ("llama", Parallel(data=2, tensor=2)),
        ("gpt2", Parallel(tensor=4)),
        ("gpt2", Parallel(data=2, pipeline=2)),
        case("t5", Parallel(tensor=2, pipeline=2), in_ci=False),
        # More devices than key heads, and a stage for each block.
        case("llama", Parallel(tensor=4), in_ci=False),
        case("llama", Parallel(pipeline=4), in_ci=False),
        case("t5", Parallel(pipeline=4), in_ci=False),
        case("t5", Parallel(data=4), in_ci=False),
    ],
    ids=str,
)
def test_logits_loss_and_gradients_equal_one_devices(deep, family, parallel):
    eager = jaxoff.load(deep(family))
    expected = results(eager)
    assert_close(results(eager, parallel=parallel), expected)
    assert_close(results(jaxoff.load(deep(family), parallel=parallel)), expected)


def test_what_does_not_divide_is_replicated_with_a_note(tmp_path):
    model = tiny_model(
        "llama", vocab_size=257, hidden_size=96, num_attention_heads=6, num_key_value_heads=3
    )
    # 3 groups a row.
    packed, notes = rounded(from_torch(model), bits=4, group_size=32, symmetric=False), []
    assert_close(results(packed, parallel=Parallel(tensor=2)), results(packed))
    jaxoff.loss_and_grads(
        packed, batch_for("llama", 4), parallel=Parallel(tensor=2), on_event=notes.append
    )
    assert "Replicated: 3 KV heads" in str(notes)
    assert "Replicated: 257 vocabulary" in str(notes)
    sharded = jaxoff.load(jaxoff.export(packed, tmp_path / "a"), parallel=Parallel(tensor=2))
    weights = "model.safetensors"
    assert (jaxoff.export(sharded, tmp_path / "b") / weights).read_bytes() == (
        tmp_path / "a" / weights
    ).read_bytes()


each_mesh = pytest.mark.parametrize(
    ("family", "parallel", "batch_size", "tier"),
    [
        case("llama", Parallel(data=4), 1, "host", in_ci=False),  # split by tokens
        ("gpt2", Parallel(data=2, tensor=2), 2, "disk"),
        case("t5", Parallel(tensor=2, pipeline=2), 1, "device", in_ci=False),
    ],
    ids=str,
)


def quantized_on(parallel, tier, params, **settings):
    offload = Offload(weights=tier, activations=tier)
    with jax.transfer_guard_host_to_device("disallow"):
        return quantized(params, parallel=parallel, offload=offload, **settings)


@pytest.mark.slow
@each_mesh
def test_a_sharded_solve_is_posed_the_problems_of_one_device(
    folder_of, family, parallel, batch_size, tier
):
    params = jaxoff.load(folder_of(family))
    settings = {"method": "solve", "training": Training(batch_size=batch_size, validation=0.25)}
    replay = Replay()
    with replay.recording():
        expected = quantized(params, **settings)
    with replay.checking():
        actual = quantized_on(parallel, tier, params, **settings)
    assert len(replay.flipped) == len(replay.layers)
    for ours, theirs in zip(actual.report.blocks, expected.report.blocks, strict=True):
        assert ours.loss_before == pytest.approx(theirs.loss_before, rel=1e-4)
        assert ours.loss_after == pytest.approx(theirs.loss_after, rel=1e-4)
    # On one device, so that weights which came back in another order would show.
    inputs = inputs_for(family)
    assert relative_error(jaxoff.apply(actual, **inputs), jaxoff.apply(expected, **inputs)) < 1e-4


@pytest.mark.slow
@each_mesh
def test_sharded_training_reaches_the_loss_of_one_device(
    folder_of, family, parallel, batch_size, tier
):
    """Only the scales and no codes move, so the loss is smooth in the order of sums."""
    params = jaxoff.load(folder_of(family))
    training = Training(init="rtn", weight_lr=0, batch_size=batch_size, validation=0.25)
    expected = quantized(params, symmetric=True, training=training)
    actual = quantized_on(parallel, tier, params, symmetric=True, training=training)
    for ours, theirs in zip(actual.report.blocks, expected.report.blocks, strict=True):
        assert theirs.loss_after < 0.99 * theirs.loss_before
        assert ours.loss_after == pytest.approx(theirs.loss_after, rel=1e-4)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("parallel", [Parallel(tensor=2, pipeline=2), Parallel(data=2)], ids=str)
def test_tuning_evaluation_generation_and_adapters(folder_of, tmp_path, parallel):
    params = jaxoff.load(folder_of("gpt2"))
    packed = rounded(params, bits=3, group_size=32)

    def figures(name, parallel, tier):
        options = {
            "parallel": parallel,
            "offload": Offload(weights=tier, activations=tier, dir=tmp_path / name),
        }
        cfg = config(data=TOKENS[:8], tuning=jaxoff.Tuning(accumulate=2, lr=3e-3))
        tuned = jaxoff.tune(packed, cfg, params, **options)
        assert tuned.report.tuned.loss_after < tuned.report.tuned.loss_before
        adapters = jaxoff.lora_ga(
            params, jaxoff.Config(data=TOKENS[:4]), rank=2, **options
        ).adapters
        return {
            "tuned": tuned.report.tuned.loss_after,
            "kl": jaxoff.evaluate(tuned, TOKENS[:5], reference=params, **options).kl,
            "text": jaxoff.generate(tuned, TOKENS[:2, :5], max_new_tokens=3, **options),
            "adapter": np.abs(adapters["transformer.h.0.attn.c_attn"][1]),
        }

    expected = figures("one", Parallel(), "device")
    for tier in ("device", "disk"):
        for name, value in figures(tier, parallel, tier).items():
            assert relative_error(value, expected[name]) < 2e-3, name


@pytest.mark.slow
def test_a_job_resumes_on_another_device_count(llama):
    def interrupt(event):
        if isinstance(event, BlockFitted):
            raise KeyboardInterrupt

    replay = Replay()
    with replay.recording():
        expected = quantized(llama, method="solve")
    with pytest.raises(KeyboardInterrupt):
        quantized(llama, method="solve", on_event=interrupt)
    events = []
    with jax.default_device(None), replay.checking():
        resumed = quantized(llama, method="solve", on_event=events.append)
    assert "Devices: 4, as Parallel(data=2, tensor=2)" in str(events)
    assert "Resuming: 1 blocks" in str(events)
    assert resumed.report.held_out_kl == pytest.approx(expected.report.held_out_kl, rel=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Parallel(data=0), "data is 0"),
        (lambda: Parallel(data=8), "takes 8 devices, and JAX finds 4"),
        (lambda: Parallel(pipeline=3), "only 2 blocks"),
        (lambda: 2, "expected a jaxoff.Parallel"),
    ],
)
def test_impossible_settings_are_refused_before_the_work(llama, make, message, work_root):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.quantize(llama, config(), parallel=make())
    assert not work_root.exists()
