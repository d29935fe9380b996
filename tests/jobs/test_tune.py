import jax
import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, Offload, Tuning
from jaxoff.core.events import Progress
from jaxoff.fitting.training.scales import log_scale_gradient
from jaxoff.models.names import flatten
from jaxoff.quant.qarray import is_quantized
from jaxoff.runtime import folders
from jaxoff_torch import from_torch
from tests.jobs.test_finetune import CHAT, with_template
from tests.tiny import (
    EOS,
    FAMILIES_IN_TURNS,
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    config,
    held_out_and_unseen,
    quantized,
    relative_error,
    rounded,
    tiny_model,
)

FAST = Tuning(lr=5e-3)


def kernels_of(params):
    return {name: leaf for name, leaf in flatten(params).items() if is_quantized(leaf)}


@pytest.mark.parametrize("family", FAMILIES_IN_TURNS)
def test_only_the_scales_move_and_kl_falls_on_other_tokens(tmp_path, folder_of, family):
    reference = jaxoff.load(folder_of(family))
    start = jaxoff.load(
        jaxoff.export(
            rounded(reference, bits=3, format="gptq" if family == "gpt2" else "auto"),
            tmp_path,
            "gptq" if family == "gpt2" else "auto",
        )
    )
    tuned = jaxoff.tune(start, config(tuning=FAST), reference)
    other = np.random.default_rng(1).integers(3, VOCABULARY, TOKENS.shape)
    assert (
        jaxoff.evaluate(tuned, other, reference=reference).kl
        < 0.95 * jaxoff.evaluate(start, other, reference=reference).kl
    )
    for (path, old), new in zip(
        jax.tree.leaves_with_path(start), jax.tree.leaves(tuned), strict=True
    ):
        assert old.dtype == new.dtype
        assert (old != new).any() == (path[-1] == jax.tree_util.GetAttrKey("scales")), path
    assert tuned.report.tuned.loss_after < tuned.report.tuned.loss_before
    unseen = (
        TOKENS[np.random.default_rng(0).permutation(32)[:2]]
        if family == "t5"
        else held_out_and_unseen(TOKENS)
    )
    assert tuned.report.held_out_kl == pytest.approx(
        jaxoff.evaluate(tuned, unseen, reference=reference).kl, rel=1e-4
    )


def test_the_scales_gradient_is_autodiffs(llama):
    from dataclasses import replace

    kernel = next(iter(kernels_of(rounded(llama, bits=3, symmetric=False)).values()))
    upstream = np.random.default_rng(0).normal(size=kernel.shape).astype(np.float32)
    expected = jax.grad(
        lambda logs: (
            upstream * replace(kernel, scales=kernel.scales * jax.numpy.exp(logs)).dequantize()
        ).sum()
    )
    assert (
        relative_error(log_scale_gradient(upstream, kernel), expected(np.zeros_like(kernel.scales)))
        < 1e-5
    )


def test_it_never_ends_worse(llama):
    start = rounded(llama, bits=3)
    assert_same_leaves(
        jaxoff.tune(start, config(tuning=Tuning(lr=1e3, accumulate=10)), llama), start
    )


def test_next_token_loss_on_pairs_counts_only_the_answers_and_their_ends(llama):
    start, pairs = rounded(llama, bits=3), [{"source": "What is the answer? ", "target": "Yes"}] * 8
    tuned = jaxoff.tune(start, config(data=pairs, tuning=Tuning(lr=5e-3, accumulate=2)))
    before = jaxoff.evaluate(start, [pairs[0] | {"target": "Yes</s>"}])
    assert (before.tokens, tuned.report.tuned.loss, tuned.report.tuned.steps) == (
        4,
        "next_token",
        4,
    )
    assert (
        tuned.report.tuned.loss_after
        < tuned.report.tuned.loss_before
        == pytest.approx(np.log(before.perplexity))
    )


def test_a_rerun_goes_on_from_the_last_check_with_the_same_result(tmp_path, llama, work_root):
    def stop(event):
        if event == Progress("Tuning scales", 11, 20):
            # The blocks' journal is still held.
            assert not any(map(folders.remove, work_root.iterdir()))
            raise ZeroDivisionError

    cfg, events = (
        config(method="rtn", e2e_epochs=2, own_share=0, tuning=Tuning(lr=5e-3, accumulate=3)),
        [],
    )
    with pytest.raises(ZeroDivisionError):
        jaxoff.quantize(llama, cfg, on_event=stop)
    resumed = jaxoff.quantize(
        llama, cfg, on_event=events.append, offload=Offload(weights="disk", activations="host")
    )
    assert "Resuming: 9 of 20 steps" in str(events)
    assert_same_leaves(
        resumed, jaxoff.quantize(llama, cfg, offload=Offload(dir=tmp_path / "fresh"))
    )
    assert (
        jaxoff.load(jaxoff.export(resumed, tmp_path / "out")).report.tuned == resumed.report.tuned
    )
    assert not list(work_root.iterdir())


def test_another_model_or_recipe_is_another_job(llama, work_root):
    start, other = rounded(llama, bits=3), from_torch(tiny_model("llama", seed=1))
    for params, reference, changes in (
        (start, llama, {}),
        (rounded(other, bits=3), llama, {}),
        (start, other, {}),
        (start, llama, {"e2e_epochs": 2}),
        (start, llama, {"tuning": Tuning(lr=1e-3)}),
    ):
        jaxoff.tune(params, config(**{"tuning": FAST} | changes), reference)
    assert len(list(work_root.iterdir())) == 5


def test_its_own_length_from_a_one_shot_iterable(llama):
    data, tuning = iter(["abcdefghijk" * 23]), Tuning(seq_len=12, accumulate=100)
    report = quantized(
        llama, method="rtn", data=data, seq_len=24, e2e_epochs=1, tuning=tuning
    ).report
    assert (report.calibration["samples"], report.tuned.steps) == (11, 1)


def test_what_cannot_be_tuned(llama):
    with pytest.raises(JaxoffError, match="no quantized layer"):
        jaxoff.tune(llama, config(), llama)
    with pytest.raises(JaxoffError, match="--reference"):
        jaxoff.tune(rounded(llama), config(tuning=Tuning(loss="kl")))


def test_by_the_next_token_it_learns_what_a_fine_tune_does(llama):
    params = rounded(with_template(llama, "{{ m.content }}"), bits=3, symmetric=False)
    end = params.tokenizer.convert_tokens_to_ids(";")

    def tuned_on(muted_answer):
        last = {"role": "assistant", "content": muted_answer, "weight": 0}
        result = jaxoff.tune(params, jaxoff.Config(data=[[*CHAT[:3], last]] * 4, tuning=FAST))
        assert result.assets.generation_config["eos_token_id"] == [EOS, end]
        return result

    one = tuned_on("d")
    assert one.report.tuned.loss_after < one.report.tuned.loss_before
    assert_same_leaves(tuned_on("e"), one)
