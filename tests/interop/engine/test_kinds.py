"""A few of the kinds of `benchmarks/kinds.py`, which tries them all against stock transformers."""

from pathlib import Path

import pytest

from tests.tiny import case


@pytest.fixture
def try_kind(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    from kinds import try_kind

    return try_kind


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        case("qwen3_next", "packed", in_ci=True),  # linear attention, and experts that are stacked
        case("falcon_h1", "packed", in_ci=True),  # a module makes the buffers of others
        case("llama4_text", "packed", in_ci=True),  # its experts are stored otherwise when packed
        case("openai-gpt", "dense", in_ci=False),  # its matrices are [in, out]
        case("mamba", "packed", in_ci=False),  # it multiplies by a layer's weight itself
        case("olmo_hybrid", "packed", in_ci=False),  # it joins tensors as it loads
        case("lara_mini", "packed", in_ci=False),  # it splits them
        case("gemma3n_text", "packed", in_ci=False),  # each block has inputs of its own
        case("zamba", "packed", in_ci=False),  # blocks share weights
        case("nemotron_h", "packed", in_ci=False),
        case("lfm2_moe", "packed", in_ci=False),
    ],
)
def test_stock_transformers_gives_the_logits_of_the_fitted_model(try_kind, tmp_path, kind, outcome):
    figures = try_kind(kind, tmp_path, writes_text=False)
    assert figures["outcome"] == outcome, figures
    assert figures["change"] > 100 * figures["error"]
    assert figures["loss_over_plain_rounding"] < 1
