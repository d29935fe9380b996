from functools import partial

import jax
import numpy as np
import pytest

from jaxoff import Parallel
from jaxoff.fitting.rescaling import rescale, rescale_block
from jaxoff.models.names import flatten
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mxfp4 import MXFP4
from jaxoff.quant.qarray import round_to_nearest
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import run_stage
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    assert_same_logits,
    relative_error,
    tiny_model,
)

BIASED = {"attention_bias": True, "mlp_bias": True}


@pytest.mark.parametrize(
    ("family", "overrides", "activation_bits", "changed"),
    [
        ("gemma2", {}, 8, 7),
        ("olmo3", {}, None, 4),
        ("llama", BIASED, 8, 7),
        ("llama", BIASED, None, 5),
        ("gpt2", {}, None, 1),
    ],
)
def test_it_changes_the_weights_and_not_the_block(family, overrides, activation_bits, changed):
    params = from_torch(
        tiny_model(family, **overrides).bfloat16() if family != "gpt2" else tiny_model(family)
    )
    stage, random = params.chain.blocks[0], np.random.default_rng(0)
    hidden = (random.normal(size=(2, 8, 64)) * random.lognormal(size=64)).astype(np.float32)
    flow = {"hidden": hidden, "positions": TOKENS[:2, :8], "mask": np.ones((2, 8), bool)}
    weights = stage.weights(flatten(params))
    grids = {
        name: IntGrid(8, None, True, activation_bits=activation_bits)
        for name in (f"{layer}.kernel" for layer in stage.blueprint.layers)
    }
    after = rescale_block(
        stage.blueprint, weights, grids, Store(submeshes_of(Parallel())[0]).fill([flow])
    )
    assert sum(not np.array_equal(after[name], weights[name]) for name in grids) == changed
    assert (
        relative_error(
            *(run_stage(stage.blueprint, each, flow)["hidden"] for each in (after, weights))
        )
        < 1e-5
    )


def rescaled_for_mxfp4(change=lambda weights: None):
    params = from_torch(tiny_model("llama"))
    stage, hidden = (
        params.chain.blocks[0],
        np.random.default_rng(0).normal(size=(2, 8, 64)).astype(np.float32),
    )
    flow = {"hidden": hidden, "positions": TOKENS[:2, :8], "mask": np.ones((2, 8), bool)}
    weights = {name: np.array(leaf) for name, leaf in stage.weights(flatten(params)).items()}
    change(weights)
    grids = {f"{layer}.kernel": MXFP4.standard() for layer in stage.blueprint.layers}
    after = rescale_block(
        stage.blueprint, weights, grids, Store(submeshes_of(Parallel())[0]).fill([flow])
    )
    assert (
        relative_error(
            *(run_stage(stage.blueprint, each, flow)["hidden"] for each in (after, weights))
        )
        < 1e-5
    )
    return ({name: np.asarray(each[name]) for name in grids} for each in (weights, after))


def on_mxfp4(kernel):
    return np.asarray(round_to_nearest(kernel, MXFP4.standard()).dequantize())


def test_every_layer_lands_nearer_to_mxfp4s_grid():
    before, after = rescaled_for_mxfp4()
    for name in before:
        old, new = (
            np.linalg.norm(on_mxfp4(w) - w) / np.linalg.norm(w) for w in (before[name], after[name])
        )
        assert new < 0.97 * old, name


@pytest.mark.parametrize("peak", [17, 20, 23, 28])
def test_a_huge_weight_lands_on_mxfp4s_grid(peak):
    def plant(weights):
        weights["mlp.down_proj.kernel"][5, 9] = peak

    _, after = rescaled_for_mxfp4(plant)
    kernel = after["mlp.down_proj.kernel"]
    assert on_mxfp4(kernel)[5, 9] == pytest.approx(kernel[5, 9], rel=0.01)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [*FAMILIES, *WITHOUT_EXPERTS, *WITH_EXPERTS])
def test_every_folding_leaves_a_familys_logits_as_they_are(family):
    params = from_torch(model := tiny_model(family))
    leaves, changed = flatten(params), {}
    for stage in params.chain.blocks:
        weights, sublayers = stage.weights(leaves), stage.blueprint.sublayers
        kernels = (f"{layer}.kernel" for layer in stage.blueprint.layers)
        grids = {name: MXFP4.standard() for name in kernels if len(weights[name]) % 32 == 0}
        sizes = [
            np.ones(len(weights[each.readers[0]]))
            for sublayer in sublayers
            for each in sublayer.foldings()
        ]
        after = jax.jit(partial(rescale, sublayers, False, grids))(weights, sizes).weights
        changed |= {
            full: after[own]
            for full, own in stage.leaves.items()
            if own in after and not np.array_equal(after[own], weights[own])
        }
    assert changed
    assert_same_logits(params.with_leaves(changed), model)
