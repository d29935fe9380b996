"""What a job does about a card: one that JAX cannot use, its pools, its memory running out, and the
traffic to it.
"""

import os

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning, Offload
from jaxoff.core import cards
from jaxoff.core.compute import Compute
from jaxoff.core.events import BlockFitted
from jaxoff.fitting import stage
from jaxoff.planning.placing import place_phases
from jaxoff.planning.resolve import resolve
from jaxoff.runtime.machine import Machine
from jaxoff.runtime.store import Store
from tests.tiny import TOKENS, assert_same_leaves, config, quantized

GIB = 2**30


@pytest.fixture
def t4(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla T4, 15360, 550.54.15'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setattr(os, "environ", os.environ | {"PATH": str(tmp_path)})
    cards.nvidia_cards.cache_clear()
    yield
    cards.nvidia_cards.cache_clear()


@pytest.mark.cpu_devices
def test_a_card_that_jax_cannot_use_is_named_with_the_remedy(llama, t4):
    chosen = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", None)
    try:
        with pytest.warns(JaxoffWarning, match=r"Tesla T4, driver 550.*jax\[cuda12\]"):
            jaxoff.apply(llama, TOKENS[:2, :12])
    finally:
        jax.config.update("jax_platforms", chosen)


@pytest.mark.filterwarnings("ignore:This machine has a card")
def test_the_command_keeps_the_pools_within_its_budgets(run, folder_of, t4):
    assert (
        run("plan", folder_of("llama"), "--device-memory", "7.5GiB", "--host-memory", "12GiB")[0]
        == 0
    )
    assert (os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"], os.environ[cards.PINNED_LIMIT]) == (
        "0.5",
        "9",
    )
    assert (
        "device_memory is 'lots'" in run("plan", folder_of("llama"), "--device-memory", "lots")[2]
    )


@pytest.mark.cpu_devices
def test_a_plan_counts_the_pinned_pool_as_it_grows_and_the_time_of_the_spill(llama):
    def planned(tier):
        cfg = jaxoff.Config(samples=2**17, seq_len=64, offload=Offload(activations=tier))
        return jaxoff.plan(llama, cfg, accelerator=True)

    on_host, on_disk = planned("host"), planned("disk")
    assert 9 * GIB < on_disk.disk_bytes < 11 * GIB
    assert 16 * GIB < on_host.host_bytes < 18 * GIB
    assert on_disk.seconds > on_host.seconds + 2 * on_disk.disk_bytes / 2e9


def running_out(monkeypatch, times, message="Out of memory while trying to allocate 1.0GiB"):
    """In the middle of the second block's training."""
    events, step, failures = [], stage.train_step, iter(range(times))

    def failing_step(*arguments):
        if (
            any(isinstance(event, BlockFitted) for event in events)
            and next(failures, None) is not None
        ):
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {message}")
        return step(*arguments)

    monkeypatch.setattr(stage, "train_step", failing_step)
    return events


@pytest.mark.usefixtures("small_heap")
def test_a_job_that_runs_out_of_memory_goes_on_from_its_journal_with_less(llama, monkeypatch):
    expected, events = quantized(llama), running_out(monkeypatch, 1)
    assert_same_leaves(quantized(llama, on_event=events.append), expected)
    assert (
        "The job goes on with weights on disk, activations on device, 1 block at a time, without "
        "prefetch" in str(events)
    )
    assert [event.name for event in events if isinstance(event, BlockFitted)] == [
        "model.layers.0",
        "model.layers.1",
    ]


@pytest.mark.usefixtures("small_heap")
def test_with_no_smaller_placement_it_fails_with_a_remedy_and_keeps_its_blocks(llama, monkeypatch):
    events = running_out(monkeypatch, 100)
    with monkeypatch.context() as patch:
        patch.setattr(Compute, "for_device", lambda _: Compute("gpu"))
        with pytest.raises(
            JaxoffError, match=r"device memory ran out .*allocate 1.0GiB.*--seq-len"
        ):
            quantized(llama, on_event=events.append)
    assert "goes on with weights on disk, activations on host" in str(events)
    monkeypatch.setattr(stage, "train_step", lambda *arguments: arguments[4])
    quantized(llama, on_event=events.append)
    assert "Resuming: 1 blocks" in str(events)


def test_the_planned_traffic_is_what_the_stores_see(llama, monkeypatch):
    moved, keep, read = [], Store._keep, Store.__iter__

    def counted(batch):
        moved.append(sum(leaf.nbytes for leaf in jax.tree.leaves(batch)))
        return batch

    monkeypatch.setattr(Compute, "for_device", lambda _: Compute("gpu"))
    monkeypatch.setattr(Store, "_keep", lambda store, batch: keep(store, counted(batch)))
    monkeypatch.setattr(Store, "__iter__", lambda store: map(counted, read(store)))
    cfg = config(
        data=np.random.default_rng(0).integers(3, 128, (256, 24)),
        training=jaxoff.Training(batch_size=2),
    )
    machine = Machine.of(llama)
    planned = place_phases(machine, llama, resolve(machine, llama, cfg)).blocks.needs.traffic
    jaxoff.quantize(llama, cfg)
    assert sum(moved) == pytest.approx(planned, rel=0.12)
