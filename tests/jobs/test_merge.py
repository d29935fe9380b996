import math
from dataclasses import replace

import numpy as np
import peft
import pytest

import jaxoff
from jaxoff import Config, Finetuning
from jaxoff.core.events import BlockFitted, Note
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from tests.formats.test_gguf import model_of
from tests.tiny import (
    EXHAUSTIVE,
    TOKENS,
    Crash,
    assert_same_leaves,
    assert_same_logits,
    crash_after_block,
    rounded,
)

pytestmark = pytest.mark.filterwarnings("ignore:The samples are much", "ignore:The rules give")
COUNTING = (TOKENS[:, :1] % 16 + np.arange(24)) % 16 + 3
CFG, SETTINGS = (
    Config(data=COUNTING),
    Finetuning(rank=4, lr=5e-3, batch_size=6, epochs=2, warmup=0.2),
)


def share_of_gain(model, result):
    losses, held_out = (
        result.held_out_losses,
        COUNTING[np.random.default_rng(0).permutation(32)[:2]],
    )
    loss = math.log(jaxoff.evaluate(model, held_out).perplexity)
    return (losses[0] - loss) / (losses[0] - losses[len(result.losses)])


def has_codes_of(model, base):
    ours, theirs = flatten(model), flatten(base)
    return all(
        np.array_equal(ours[f"{x}.kernel"].codes, theirs[f"{x}.kernel"].codes)
        for x in grids_of(base)
    )


def test_on_a_dense_base_it_is_pefts_merge(tmp_path, llama):
    result = jaxoff.finetune(llama, CFG, SETTINGS)
    assert_same_logits(
        result.merge(), peft.AutoPeftModelForCausalLM.from_pretrained(result.save(tmp_path))
    )


def test_an_update_that_rounding_would_drop_is_kept(tmp_path, llama, work_root):
    base = rounded(llama, bits=4)
    result = jaxoff.finetune(base, CFG, replace(SETTINGS, lr=3e-4))
    merged = result.merge()
    assert grids_of(merged) == grids_of(base) and has_codes_of(merged, base)
    assert share_of_gain(jaxoff.load(jaxoff.export(merged, tmp_path / "merged")), result) > 0.6
    assert not list(work_root.glob("jaxoff-job-*"))
    assert (
        share_of_gain(rounded(jaxoff.load(result.save(tmp_path / "adapter")), bits=4), result) < 0.3
    )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "settings",
    [
        {"bits": 8, "activation_bits": 8, "positive_scales": True},
        {
            "bits": 4,
            "format": "dense",
            "embedding_bits": 8,
            "rules": [("*.o_proj", "skip"), ("*.up*", {"bits": 6})],
        },
        {"grid": "nvfp4", "activation_bits": 4, "kv_cache_bits": 8, "data": TOKENS},
        {"grid": "nf4"},
        {"recipe": "Q4_K_M"},
    ],
)
def test_a_large_update_gets_new_codes_on_the_bases_grids(tmp_path, settings):
    sizes = (
        {"hidden_size": 256, "intermediate_size": 256}
        if "recipe" in settings
        else {"intermediate_size": 128}
    )
    base = rounded(model_of(**sizes), **settings)
    result = jaxoff.finetune(base, CFG, replace(SETTINGS, lr=1e-2))
    merged = result.merge()
    assert grids_of(merged) == grids_of(base)
    assert (
        share_of_gain(
            jaxoff.load(jaxoff.export(merged, tmp_path, settings.get("format", "auto"))), result
        )
        > 0.9
    )
    if "positive_scales" in settings:
        assert not has_codes_of(merged, base)
        assert all(
            (flatten(merged)[f"{layer}.kernel"].scales > 0).all() for layer in grids_of(merged)
        )


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=EXHAUSTIVE) for name in ("gpt2", "t5", "mixtral")]
)
def test_other_families_keep_their_gain_and_go_on_after_a_crash(folder_of, family):
    base, events = rounded(jaxoff.load(folder_of(family)), bits=4), []
    with pytest.raises(Crash):
        jaxoff.finetune(base, CFG, SETTINGS, on_event=crash_after_block(0)).merge()
    result = jaxoff.finetune(base, CFG, SETTINGS, on_event=events.append)
    merged = result.merge()
    assert sum(isinstance(each, BlockFitted) for each in events) == len(base.chain.blocks) - 1
    assert any(
        "10 of 10 steps are finished" in each.text for each in events if isinstance(each, Note)
    )
    assert share_of_gain(merged, result) > 0.9
    assert_same_leaves(result.merge(), merged)
