import pytest

from tests.test_notebooks import executed

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive  # test_quantize_custom.py shows the same on a smaller model
def test_the_solve_beats_training_alone_on_the_vision_transformer(tmp_path):
    check = (
        "assert errors['block_ap'] < 0.5 * errors['training alone'] < 0.4 * errors['rtn'], errors"
    )
    cells = executed("own_flax_model", "depth, steps, epochs, seed = 1, 100, 2, 0", tmp_path, check)
    assert "block_ap" in cells[-1].outputs[-1]["text"]


@pytest.mark.exhaustive
def test_training_through_fake_quant_beats_rounding(tmp_path):
    check = "assert losses['trained through it'] < 0.7 * losses['rounded'], losses"
    executed("quantization_aware_training", "width, steps = 32, 300", tmp_path, check)
