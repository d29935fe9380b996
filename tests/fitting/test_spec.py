import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxoff
from jaxoff import Config, Finetuning, Offload, Tuning
from jaxoff.models.names import flatten
from tests.tiny import config, quantized, relative_error

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_plan_shows_what_the_report_stores_and_nothing_is_left_open(llama, tmp_path):
    planned = jaxoff.plan(llama, config())
    stored = jaxoff.load(jaxoff.export(quantized(llama), tmp_path)).report.spec
    assert planned.spec == stored
    assert "auto" not in json.dumps(stored)
    assert "block_ap: a solve of 20 steps, then 1 epoch of Block-AP" in repr(planned)


@pytest.mark.parametrize(
    ("entry", "settings"),
    [("table-0", {"embedding_bits": 4, "format": "dense"}), ("cache-peaks", {"kv_cache_bits": 8})],
)
def test_an_export_leaves_no_kind_of_entry_behind(llama, tmp_path, work_root, entry, settings):
    result = jaxoff.quantize(llama, config(method="solve", **settings))
    assert list(work_root.glob(f"*/{entry}.json"))
    jaxoff.export(result, tmp_path, settings.get("format", "auto"))
    assert not list(work_root.iterdir())


def tuned_scales(params, cfg):
    tuned = jaxoff.tune(params, cfg)
    scales = [leaf.scales for leaf in flatten(tuned).values() if hasattr(leaf, "scales")]
    return np.concatenate(scales, axis=None).astype(np.float32)


def adapters(params, cfg):
    settings = Finetuning(rank=1, steps=8, batch_size=2, targets="q_proj", lr=0.01)
    (pair,) = jaxoff.finetune(params, cfg, settings).adapters.values()
    return np.concatenate(pair, axis=None)


@pytest.mark.parametrize("train", [tuned_scales, adapters])
def test_a_training_that_a_release_left_stopped_goes_on_to_the_same_result(train, tmp_path):
    params = jaxoff.load(FIXTURES / "export-v1" / "compressed-tensors")
    data = np.arange(16 * 12).reshape(16, 12) ** 2 // 5 % 8
    stopped = shutil.copytree(FIXTURES / "stopped-training-v1", tmp_path / "stopped")
    events = []
    results = [
        train(params, Config(data=data, tuning=Tuning(lr=0.01), offload=offload, on_event=listener))
        for offload, listener in ((Offload(dir=stopped), events.append), (Offload(), None))
    ]
    assert "Resuming: 4 of" in str(events)
    assert relative_error(*results) < 1e-3
