import numpy as np
import pytest

from jaxoff import Parallel
from jaxoff.models.names import flatten
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.grids.mxfp4 import MXFP4
from jaxoff.quant.qarray import round_to_nearest
from jaxoff.runtime.fitting.block import rescale_block
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import run_stage
from jaxoff_torch import from_torch
from tests.tiny import TOKENS, relative_error, tiny_model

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
    params = from_torch(tiny_model(family, **overrides).bfloat16() if family != "gpt2" else tiny_model(family))
    stage, random = params.architecture.blocks[0], np.random.default_rng(0)
    hidden = (random.normal(size=(2, 8, 64)) * random.lognormal(size=64)).astype(np.float32)
    flow = {"hidden": hidden, "positions": TOKENS[:2, :8], "mask": np.ones((2, 8), bool)}
    weights = stage.weights(flatten(params))
    grids = {
        name: IntGrid(8, None, True, activation_bits=activation_bits)
        for name in (f"{layer}.kernel" for layer in stage.blueprint.layers)
    }
    after = rescale_block(stage.blueprint, weights, grids, Store(submeshes_of(Parallel())[0]).fill([flow]))
    assert sum(not np.array_equal(after[name], weights[name]) for name in grids) == changed
    assert relative_error(*(run_stage(stage.blueprint, each, flow)["hidden"] for each in (after, weights))) < 1e-5


def test_the_largest_weight_of_a_dominant_channel_lands_on_mxfp4s_grid():
    params, grid = from_torch(tiny_model("llama")), MXFP4.standard()
    stage, hidden = params.architecture.blocks[0], np.random.default_rng(0).normal(size=(2, 8, 64)).astype(np.float32)
    flow = {"hidden": hidden, "positions": TOKENS[:2, :8], "mask": np.ones((2, 8), bool)}
    weights = {name: np.array(leaf) for name, leaf in stage.weights(flatten(params)).items()}
    grids = {f"{layer}.kernel": grid for layer in stage.blueprint.layers}
    weights["mlp.up_proj.kernel"][:, 5] *= 1000
    for peak in (17, 20, 23, 28):
        weights["mlp.down_proj.kernel"][5, 9] = peak
        after = rescale_block(stage.blueprint, weights, grids, Store(submeshes_of(Parallel())[0]).fill([flow]))
        kernel = np.asarray(after["mlp.down_proj.kernel"])
        assert float(round_to_nearest(kernel, grid).dequantize()[5, 9]) == pytest.approx(kernel[5, 9], rel=0.01)
        assert relative_error(*(run_stage(stage.blueprint, each, flow)["hidden"] for each in (after, weights))) < 1e-5
