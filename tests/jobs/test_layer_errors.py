import numpy as np
import optax
import pytest
import torch

import jaxoff
from jaxoff.models.names import flatten
from jaxoff_torch import to_torch
from tests.tiny import TOKENS, quantized


def test_each_layers_output_error_is_that_of_pytorchs_layer_on_the_quantized_models_inputs(llama):
    row = np.array(TOKENS[:1])
    result = quantized(llama, method="rtn", data=np.repeat(row, 2, axis=0))
    model, exact, expected = to_torch(result, dtype=torch.float32), flatten(llama), {}

    def measure(name):
        def hook(_, inputs, output):
            wanted = inputs[0].numpy() @ np.asarray(exact[f"{name}.kernel"], np.float32)
            expected[name] = np.linalg.norm(output.numpy() - wanted) / np.linalg.norm(wanted)

        return hook

    for name in llama.chain.layers:
        model.get_submodule(name).register_forward_hook(measure(name))
    with torch.no_grad():
        model(torch.tensor(row))
    reported = {
        name: own["output_error"]
        for block in result.report.blocks
        for name, own in block.layers.items()
    }
    assert reported == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.exhaustive)])
def test_a_family_trains_with_the_users_optimizer_and_a_loss_that_is_undefined_on_padding(
    folder_of, family
):
    training = jaxoff.Training(
        init="rtn", optimizer=optax.adam(0.01), loss=optax.cosine_distance, batch_size=4
    )
    result = quantized(jaxoff.load(folder_of(family)), training=training)
    assert all(block.training_gain > 0.02 for block in result.report.blocks)
    assert all(
        0 < own["output_error"] < 1
        for block in result.report.blocks
        for own in block.layers.values()
    )
    assert result.report.settings["training"]["optimizer"] == "custom"
