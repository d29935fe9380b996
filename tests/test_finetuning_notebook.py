import pytest

from tests.test_notebooks import executed

pytestmark = pytest.mark.slow


@pytest.mark.exhaustive
def test_the_quantized_model_keeps_what_it_was_taught(tmp_path, folder_of):
    check = """
base, fine_tuned, quantized = (jaxoff.evaluate(each, test).perplexity for each in models.values())
assert fine_tuned < 0.7 * base and quantized < 1.1 * fine_tuned, (base, fine_tuned, quantized)
"""
    sizes = f"model_id, samples, lr = {str(folder_of('llama'))!r}, 64, 1e-2"
    assert (
        "4 bits: "
        in executed("finetune_then_quantize", sizes, tmp_path, check)[-1].outputs[-1]["text"]
    )
    assert (tmp_path / "orders-adapter" / "adapter_config.json").is_file()
