"""The accelerators' kernels are chosen by a value, so they run here too, on whatever device there
is.
"""

import json
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff.core.compute import Compute
from jaxoff_torch import from_torch
from tests.tiny import (
    TOKENS,
    Crash,
    batch_for,
    config,
    crash_after_block,
    inputs_for,
    quantized,
    relative_error,
    tiny_model,
    torch_logits,
)

HOPPER = Compute("gpu", "bfloat16", (9, 0))


@pytest.fixture
def compute_as(monkeypatch):
    """Returns the calls of cuDNN's attention, for which JAX's own stands in with the same
    arguments.
    """
    calls, plain = [], jax.nn.dot_product_attention

    def stand_in(*arrays, implementation, **options):
        calls.append(options)
        return plain(*arrays, **options)

    def switch(compute):
        monkeypatch.setattr(Compute, "for_device", lambda device: compute)
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
        return calls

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


@pytest.mark.parametrize(
    ("family", "overrides", "padding", "by_cudnn"),
    [
        ("llama", {}, "right", True),
        ("llama", {}, "left", False),
        ("mistral", {"sliding_window": 5}, "right", True),
        ("llama", {"is_causal": False}, "right", True),
        ("gemma2", {"attn_implementation": "eager"}, "right", False),
        ("t5", {}, "right", False),
    ],
)
def test_the_accelerators_attention_gives_pytorchs_logits(
    family, overrides, padding, by_cudnn, compute_as
):
    model, mask = tiny_model(family, **overrides), np.arange(13) < np.array([[13], [6]])
    mask = mask if padding == "right" else mask[:, ::-1].copy()
    inputs, real = (
        inputs_for(family, 13) | {"attention_mask": mask.astype(int)},
        slice(None) if family == "t5" else mask,
    )
    calls = compute_as(HOPPER)
    logits = np.asarray(jaxoff.apply(from_torch(model), **inputs))
    assert relative_error(logits[real], torch_logits(model, **inputs)[real]) < 0.03
    assert bool(calls) == by_cudnn


def test_every_walk_in_the_accelerators_bf16(llama, compute_as):
    def results():
        gradients = jaxoff.loss_and_grads(llama, batch_for("llama"))[1]["model"]["layers"]["0"][
            "self_attn"
        ]["k_proj"]
        token = jaxoff.generate(llama, TOKENS[0], max_new_tokens=2).tolist()
        return (
            jaxoff.apply(llama, **inputs_for("llama")),
            gradients["kernel"],
            token,
            quantized(llama).report,
        )

    *exact, exact_tokens, exact_report = results()
    compute_as(HOPPER)
    *coarse, tokens, report = results()
    assert all(1e-4 < relative_error(*pair) < 5e-2 for pair in zip(coarse, exact, strict=True))
    assert tokens == exact_tokens
    assert report.blocks[-1].loss_after == pytest.approx(
        exact_report.blocks[-1].loss_after, rel=0.2
    )


@pytest.mark.cpu_devices
@pytest.mark.parametrize(("bits", "arithmetic"), [(4, "bfloat16"), (8, "float32")])
def test_a_few_fine_layers_leave_a_cpu_in_bf16(llama, tmp_path, monkeypatch, bits, arithmetic):
    (tmp_path / "cpuinfo").write_text("flags: avx2 avx512_bf16")
    monkeypatch.setattr("jaxoff.core.compute.Path", lambda _: tmp_path / "cpuinfo")
    monkeypatch.setattr("jaxoff.core.compute._LEAST_WIDTH", 1)
    rules = [("*.down_proj", {"bits": 8})]
    report = quantized(llama, bits=bits, rules=rules, method="rtn").report
    assert report.versions["arithmetic"].startswith(arithmetic)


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


def test_under_a_callers_jit_a_t4_gets_no_bf16(llama, compute_as):
    compute_as(Compute("gpu", "float32", (7, 5)))
    traced = jax.jit(jaxoff.apply).trace(llama, TOKENS[:2, :11])
    assert "bf16" not in traced.lower(lowering_platforms=("cuda",)).as_text()
