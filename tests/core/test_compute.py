"""The accelerators' kernels are chosen by a value, so they run here too, on whatever device there is."""

import json
from types import SimpleNamespace

import jax
import pytest

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff.models.parts.attention import Attention
from jaxoff.quant import matmul
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    Crash,
    assert_same_logits,
    batch_for,
    config,
    crash_after_block,
    inputs_for,
    quantized,
    relative_error,
    tiny_model,
)

HOPPER = Compute("gpu", "bfloat16", (9, 0))


@pytest.fixture
def compute_as(monkeypatch):
    def refuse(*_):
        raise AssertionError("a kernel for CPUs was traced")

    def switch(compute):
        monkeypatch.setattr(Compute, "for_device", lambda device: compute)
        monkeypatch.setattr(Attention, "_by_matmuls", refuse)
        monkeypatch.setattr(matmul, "_bf16_on_cpu", refuse)

    return switch


@pytest.mark.parametrize(
    ("capability", "asked", "expected"),
    [
        ("9.0", None, HOPPER),
        ("9.0", "highest", Compute("gpu", "float32", (9, 0))),
        ("7.5", None, Compute("gpu", "float32", (7, 5))),  # a T4 has no bf16
        ("gfx942", None, Compute("gpu", "bfloat16")),
    ],
)
def test_the_card_and_the_callers_wish_decide_the_precision(capability, asked, expected):
    card = SimpleNamespace(platform="gpu", compute_capability=capability)
    with jax.default_matmul_precision(asked):
        assert Compute.for_device(card) == expected


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_the_accelerators_attention_gives_pytorchs_logits(family, compute_as):
    model = tiny_model(family, **{"sliding_window": 5} if family == "mistral" else {})
    compute_as(Compute("gpu", "float32"))
    assert_same_logits(from_torch(model), model)


def test_every_walk_in_the_accelerators_bf16(llama, compute_as):
    def results():
        gradients = jaxoff.loss_and_grads(llama, batch_for("llama"))[1]["model"]["layers"]["0"]["self_attn"]["k_proj"]
        token = jaxoff.generate(llama, TOKENS[0], max_new_tokens=2).tolist()
        return jaxoff.apply(llama, **inputs_for("llama")), gradients["kernel"], token, quantized(llama).report

    *exact, exact_tokens, exact_report = results()
    compute_as(HOPPER)
    *coarse, tokens, report = results()
    assert all(1e-4 < relative_error(*pair) < 5e-2 for pair in zip(coarse, exact, strict=True))
    assert tokens == exact_tokens
    assert report.blocks[-1].loss_after == pytest.approx(exact_report.blocks[-1].loss_after, rel=0.2)


def test_a_job_moves_to_another_compute_and_its_journal_says_so(llama, compute_as, work_root):
    with pytest.raises(Crash):
        quantized(llama, on_event=crash_after_block(0))
    compute_as(HOPPER)
    jaxoff.quantize(llama, config(), on_event=(events := []).append)
    assert "Resuming: 1 blocks" in str(events)
    recorded = json.loads(next(work_root.glob("*/job.json")).read_text())["arithmetic"]
    assert recorded == [f"float32 matmuls on {jax.default_backend()}", "bfloat16 matmuls on gpu"]


@pytest.mark.parametrize(("platform", "in_bf16"), [("cpu", False), ("cuda", True)])
def test_under_a_callers_jit_the_platform_that_is_compiled_for_decides(llama, platform, in_bf16):
    with jax.default_matmul_precision(None):
        traced = jax.jit(jaxoff.apply).trace(llama, TOKENS[:2, :12])
        assert ("bf16" in traced.lower(lowering_platforms=(platform,)).as_text()) == in_bf16
