from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff import Training
from jaxoff.core.compute import Compute
from jaxoff.fitting import block_ap
from jaxoff.fitting.method import BlockTraining
from jaxoff.planning.method import ANNEALING_STEPS, method_of
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.matmul import matmul
from jaxoff.quant.qarray import plain_latent
from jaxoff_torch import from_torch
from tests.tiny import (
    SMOLLM,
    TOKENS,
    Crash,
    assert_same_leaves,
    crash_after_block,
    first_blocks,
    quantized,
    relative_error,
    tiny_model,
)


@pytest.fixture(scope="module")
def smollm_start():
    """Its first block, and real prose that every Python has: the language reference."""
    from pydoc_data.topics import topics

    params = jaxoff.load(SMOLLM)
    ids = params.tokenizer(
        " ".join(" ".join(topics.values()).split())[:200_000], verbose=False
    ).input_ids
    starts = np.linspace(0, len(ids) - 128, 64).astype(int)
    return first_blocks(params, 1), np.stack([ids[start : start + 128] for start in starts])


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("bits", "ratio"), [(3, 0.5), (8, 0.95)])
def test_training_alone_lowers_the_loss_of_a_real_block(smollm_start, bits, ratio):
    params, tokens = smollm_start
    (block,) = quantized(
        params, bits=bits, data=tokens, training=Training(init="rtn")
    ).report.blocks
    assert block.loss_after < ratio * block.loss_before


def test_it_changes_weights_scales_zero_points_norms_and_biases(folder_of):
    params = jaxoff.load(folder_of("gpt2"))
    start, trained = (
        quantized(params, method=method, training=Training(init="rtn"))
        for method in ("rtn", "block_ap")
    )
    before, after = (
        jax.tree.leaves_with_path(each["transformer"]["h"]["0"]) for each in (start, trained)
    )
    assert len(before) == 4 * (3 + 1) + 2 * 2  # codes, scales, zero points and bias; scale and bias
    for (path, old), (_, new) in zip(before, after, strict=True):
        assert (old != new).any(), path


def test_a_step_rounds_the_activations_as_the_stored_layer_does():
    inputs, weight = np.random.default_rng(0).normal(size=(2, 32, 32)).astype(np.float32)
    grid, compute, outputs = IntGrid(8, None, True, activation_bits=4), Compute(), []
    start = {"kernel": plain_latent(weight, grid)}
    recipe = block_ap.Recipe(
        (("kernel", grid),), (), BlockTraining(1, 1e-3, 1e-3), "mse", 1, compute
    )
    anchors = block_ap.anchors_of({}, start)
    state, flow = (
        block_ap.first_state(recipe, anchors, start),
        {"hidden": inputs[None], "mask": np.ones((1, 32), bool)},
    )

    def forward(weights):
        hidden = matmul(flow["hidden"], weights["kernel"], compute)
        jax.debug.callback(outputs.append, hidden)
        return flow | {"hidden": hidden}

    block_ap.step(recipe, anchors, state, forward, flow, None)
    forward(block_ap.pack_block(recipe, anchors, state[0]))
    jax.effects_barrier()
    assert relative_error(*outputs) < 1e-5


def test_a_diverging_run_keeps_the_best_state(llama, monkeypatch):
    monkeypatch.setitem(ANNEALING_STEPS, "solve", ANNEALING_STEPS["block_ap"])
    wild = quantized(llama, training=Training(weight_lr=1e6, quant_lr=1e6))
    assert_same_leaves(wild, quantized(llama, method="solve"))


def test_early_stop_ends_a_block_that_does_not_improve(llama, monkeypatch):
    epochs, pack = [], block_ap.pack_block
    monkeypatch.setattr(
        block_ap, "pack_block", lambda *arguments: epochs.append(1) or pack(*arguments)
    )
    quantized(
        first_blocks(llama, 1), training=Training(epochs=9, early_stop=2, weight_lr=0, quant_lr=0)
    )
    assert len(epochs) == 2


def test_the_efficientqat_recipe(llama):
    cfg = jaxoff.Config.efficientqat(3, 32, data=TOKENS)
    assert (
        cfg.symmetric,
        cfg.training.weight_lr,
        jaxoff.Config.efficientqat(2).training.weight_lr,
    ) == (
        False,
        1e-5,
        2e-5,
    )
    blocks = jaxoff.quantize(llama, replace(cfg, data=np.tile(TOKENS, (4, 1)))).report.blocks
    assert all(block.loss_after < block.loss_before for block in blocks)


def test_training_that_gains_nothing_pauses_and_a_rerun_pauses_alike():
    params, idle = (
        from_torch(tiny_model("llama", num_hidden_layers=8)),
        Training(weight_lr=0, quant_lr=0),
    )
    with pytest.raises(Crash):
        quantized(params, training=idle, on_event=crash_after_block(3))
    gains = [block.training_gain for block in quantized(params, training=idle).report.blocks]
    assert gains == [0, 0, None, None, None, None, 0, None]
    assert method_of("block_ap", idle, 32, 24).after([0, 0, None, None, None, None, 0.1]).trains
    assert all(
        method_of("block_ap", each, 32, 24).after([0, 0]).trains
        for each in (Training(epochs=1), Training(init="rtn"))
    )
