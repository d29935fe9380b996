import gc

import jax
import pytest

import jaxoff
from jaxoff.core.events import BlockFitted, Progress
from jaxoff_torch import from_torch
from tests.tiny import TOKENS, case, quantized, tiny_model

HOST = jaxoff.Offload(weights="host", activations="host", prefetch=False)


def live_bytes(kind):
    buffers = {
        shard.data.unsafe_buffer_pointer(): shard.data.nbytes
        for array in jax.live_arrays()
        if array.sharding.memory_kind == kind
        for shard in array.addressable_shards
    }
    return sum(buffers.values())


def peaks(job, depth):
    """The most bytes on the device and in pinned memory at any event of the job."""
    params = from_torch(tiny_model("llama", num_hidden_layers=depth))
    seen = []
    gc.collect()
    job(params, lambda _: seen.append((live_bytes("device"), live_bytes("pinned_host"))))
    return tuple(map(max, zip(*seen, strict=True)))


@pytest.mark.parametrize(
    "job",
    [
        lambda params, listener: quantized(params, offload=HOST, on_event=listener),
        lambda params, listener: jaxoff.evaluate(params, TOKENS, offload=HOST, on_event=listener),
        lambda params, listener: jaxoff.generate(
            params, TOKENS[0], max_new_tokens=3, offload=HOST, on_event=listener
        ),
    ],
    ids=["quantize", "evaluate", "generate"],
)
def test_device_bytes_do_not_grow_with_depth(job, small_heap):
    peaks(job, 2)  # compiled functions keep their constants
    (shallow, shallow_host), (deep, deep_host) = peaks(job, 2), peaks(job, 6)
    assert deep <= shallow
    assert deep_host > shallow_host


# A traced index; two stacks and a shared table.
@pytest.mark.parametrize("family", ["gpt2", case("t5", in_ci=False)])
def test_a_second_block_compiles_nothing(family):
    log = []

    def on_duration(name, seconds, **_):
        if "compile" in name:
            log.append("compiled")

    jax.monitoring.register_event_duration_secs_listener(on_duration)
    try:
        # A length that no other test uses, so that the first block does compile.
        quantized(from_torch(tiny_model(family)), data=TOKENS[:, :18], on_event=log.append)
    finally:
        jax.monitoring.unregister_event_duration_listener(on_duration)
    log = [entry for entry in log if not isinstance(entry, Progress)]
    for index, entry in enumerate(log):
        if isinstance(entry, BlockFitted):
            assert (log[index - 1] == "compiled") == entry.name.endswith(".0"), entry.name


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_nothing_moves_implicitly(llama, tier):
    with jax.transfer_guard("disallow"):
        result = quantized(llama, offload=jaxoff.Offload(weights=tier, activations=tier))
    assert result.report.held_out_kl > 0
