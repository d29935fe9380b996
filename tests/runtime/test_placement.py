import gc
import itertools
from functools import cache

import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, Offload
from jaxoff.core.events import Note, Progress
from jaxoff.jobs.plan import plan_job
from jaxoff.planning.workloads import workload_of
from jaxoff.runtime import spill
from jaxoff.runtime.machine import Machine
from jaxoff_torch import from_torch
from tests.tiny import (
    TOKENS,
    Crash,
    assert_same_leaves,
    case,
    config,
    crash_after_block,
    quantized,
    tiny_model,
)

TIERS = ("device", "host", "disk")
IN_MEMORY = Offload(weights="device", activations="device", prefetch=False)
# Every pair of tiers, and with each tier every group size and both prefetch settings.
PLACEMENTS = [
    Offload(
        weights=TIERS[w],
        activations=TIERS[a],
        blocks_per_group=1 + (w + a) % 3,
        prefetch=(w + a) % 2 == 0,
    )
    for w, a in itertools.product(range(3), repeat=2)
]
IN_CI = (("device", "host"), ("host", "device"), ("host", "host"), ("disk", "disk"))


@pytest.fixture(scope="module")
def deep():
    return from_torch(tiny_model("llama", num_hidden_layers=3))


@pytest.fixture(scope="module")
def results(deep):
    @cache
    def results(offload):
        notes = []
        result = quantized(deep, offload=offload, on_event=notes.append)
        assert f"weights on {offload.weights}, activations on {offload.activations}" in str(notes)
        return result, [
            result.report.held_out_kl,
            jaxoff.evaluate(result, TOKENS, reference=deep, offload=offload),
            jaxoff.generate(result, TOKENS[0], max_new_tokens=3, offload=offload).tolist(),
            np.asarray(jaxoff.apply(result, TOKENS[:2, :12], offload=offload)).tobytes(),
        ]

    return results


@pytest.mark.parametrize(
    "offload",
    [case(each, in_ci=(each.weights, each.activations) in IN_CI) for each in PLACEMENTS],
    ids=lambda offload: f"{offload.weights}-{offload.activations}",
)
def test_placement_changes_no_result(results, offload):
    (actual, figures), (expected, expected_figures) = results(offload), results(IN_MEMORY)
    assert_same_leaves(actual, expected)
    assert figures == expected_figures


@pytest.mark.slow
@pytest.mark.exhaustive
def test_t5_spills_in_several_chunks_to_a_relative_path_with_spaces(
    folder_of, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(spill, "CHUNK_BYTES", 120_000)
    t5, seen = jaxoff.load(folder_of("t5")), set()

    def look(event):
        seen.update(
            path.parent.name for path in tmp_path.glob("my spill/*/spill/*/_CHECKPOINT_METADATA")
        )

    assert_same_leaves(
        quantized(t5, offload=Offload(activations="disk", dir="my spill"), on_event=look),
        quantized(t5),
    )
    assert len(seen) > 8
    assert not list((tmp_path / "my spill").iterdir())


@pytest.mark.parametrize("damage", ["flip", case("cut", in_ci=False), "remove"])
def test_damaged_spill_is_computed_again(llama, work_root, damage, small_heap):
    events = []

    def sabotage(event):
        events.append(event)
        if (
            event in (Progress("Quantizing", 1, 2), Progress("Scoring", 0, 1))
            and events.count(event) == 1
        ):
            spill_writes_finished()
            for chunk in work_root.glob("*/spill/*"):
                data = max(
                    (path for path in chunk.rglob("*") if path.is_file()),
                    key=lambda path: path.stat().st_size,
                )
                content = bytearray(data.read_bytes())
                content[len(content) // 2] ^= 1
                data.unlink()
                if damage != "remove":
                    data.write_bytes(content if damage == "flip" else content[:100])

    def spill_writes_finished():
        for each in gc.get_objects():
            if type(each) is spill.Spill and each.folder.exists():
                each._writer.submit(int).result()

    offload = Offload(activations="disk")
    for job, check in (
        (lambda **options: quantized(llama, **options), assert_same_leaves),
        (lambda **options: jaxoff.evaluate(llama, TOKENS, **options), np.testing.assert_equal),
    ):
        events.clear()
        check(job(offload=offload, on_event=sabotage), job())
        assert any(isinstance(event, Note) and "computed again" in event.text for event in events)


def test_spill_is_removed_as_the_walk_goes_on(deep, work_root):
    chunks = []
    offload = Offload(activations="disk")
    quantized(
        deep,
        offload=offload,
        on_event=lambda _: chunks.append(len(list(work_root.glob("*/spill/*")))),
    )
    # Two streams, training and held out, and the last ones on their way out.
    assert 0 < max(chunks) <= 6


def test_a_killed_run_s_spill_goes_even_if_the_next_needs_no_disk(llama, work_root):
    with pytest.raises(Crash):
        quantized(llama, on_event=crash_after_block(0))
    (job,) = work_root.glob("jaxoff-job-*")
    (job / "spill" / "0").mkdir(parents=True)
    left = []
    quantized(llama, offload=IN_MEMORY, on_event=lambda _: left.append((job / "spill").exists()))
    assert not left[-1]


def test_auto_takes_the_fastest_placement_that_fits(llama):
    cfg = config(data=np.tile(TOKENS, (1000, 1)))
    workload = workload_of(Machine.of(llama), llama, cfg)  # read once

    def planned(**budgets):
        return plan_job(Machine.of(llama, Offload(**budgets)), llama, cfg, workload)

    roomy = planned()
    small_device = planned(device_memory=roomy.device_bytes - 1)
    small_host = planned(host_memory=roomy.host_bytes // 2 + 500_000_000)
    assert (roomy.placement.activations, roomy.placement.prefetch) == ("device", True)
    assert (small_device.placement.activations, small_device.placement.prefetch) == (
        "device",
        False,
    )
    assert planned(device_memory="100MB").placement.activations == "host"
    assert small_host.placement.activations == "disk"
    assert small_host.disk_bytes > 100 * roomy.disk_bytes


@pytest.mark.parametrize("memory", ["device", "host"])
def test_a_budget_that_cannot_work_names_the_smallest_that_can(llama, memory, work_root):
    with pytest.raises(JaxoffError, match="smallest budget that works") as refusal:
        quantized(llama, offload=Offload(**{f"{memory}_memory": "10kB"}))
    assert not work_root.exists()
    smallest = int(str(refusal.value).split("works is ")[1].split("MiB")[0])
    planned = jaxoff.plan(llama, config(offload=Offload(**{f"{memory}_memory": f"{smallest}MiB"})))
    assert (smallest - 1) * 2**20 < getattr(planned, f"{memory}_bytes") <= smallest * 2**20


@pytest.mark.parametrize(
    "settings", [{"weights": "ram"}, {"host_memory": "lots"}, {"device_memory": 0}, {"dir": 3}]
)
def test_bad_settings(settings):
    with pytest.raises(JaxoffError, match=f"{next(iter(settings))} is"):
        Offload(**settings)
