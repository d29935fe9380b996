"""What the sublayers ask of the solver, on a stream that has drifted from the
full-precision one.
"""

import numpy as np
import pytest

import jaxoff
from jaxoff.models.names import flatten
from tests.tiny import relative_error

HIDDEN, DRIFT = np.random.default_rng(0).normal(size=(2, 2, 8, 64)).astype(np.float32)
EVERY_TOKEN = np.ones((2, 8), bool)
EXACT = {"hidden": HIDDEN, "positions": np.tile(np.arange(8), (2, 1)), "mask": EVERY_TOKEN}
DRIFTED = EXACT | {"hidden": HIDDEN + 0.01 * DRIFT}

each_formula = pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "granite", "phi3"])


def first_block(folder):
    params = jaxoff.load(folder)
    stage = params.chain.blocks[0]
    return stage.blueprint.bind(stage.weights(flatten(params)))


@each_formula
def test_layers_that_read_aim_at_the_full_precision_inputs(folder_of, family):
    for sublayer in first_block(folder_of(family)).sublayers():
        for terms in sublayer.problems[0].pose(DRIFTED, EXACT):
            assert relative_error(terms.inputs + terms.target, sublayer.normalize(EXACT)) < 1e-5


@each_formula
def test_a_layer_that_gives_its_target_is_asked_for_no_change(folder_of, family):
    block = first_block(folder_of(family))
    for sublayer in block.sublayers():
        problems = sublayer.problems[-1]
        posed = problems.pose(EXACT, sublayer(EXACT), sublayer.inner(EXACT), EVERY_TOKEN)
        for (layer,), terms in zip(problems.layers, posed, strict=True):
            assert relative_error(terms.target, terms.inputs @ block.part(layer).kernel[...]) < 1e-4


@each_formula
def test_layers_that_write_their_targets_undo_the_drift(folder_of, family):
    block = first_block(folder_of(family))
    for sublayer in block.sublayers():
        problems, inner, after = sublayer.problems[-1], sublayer.inner(DRIFTED), sublayer(EXACT)
        miss = np.linalg.norm(sublayer(DRIFTED)["hidden"] - after["hidden"])
        for (name,), terms in zip(
            problems.layers, problems.pose(DRIFTED, after, inner, EVERY_TOKEN), strict=True
        ):
            # With 16 tokens and more inputs than that, a kernel can give its target exactly.
            inputs, target = (np.asarray(each, np.float64).reshape(16, -1) for each in terms[:2])
            block.part(name).kernel.set_value(np.linalg.lstsq(inputs, target)[0].astype(np.float32))
        left = np.linalg.norm(sublayer.finish(DRIFTED, inner)["hidden"] - after["hidden"]) / miss
        # No output can change its own size behind a norm.
        assert left < (0.3 if family == "gemma2" else 1e-3)
