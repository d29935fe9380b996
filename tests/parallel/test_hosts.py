"""Two real processes on 127.0.0.1, with two devices each and no disk in common but the test's
folder.
"""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import transformers

import jaxoff
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    edit_json,
    quantized,
    relative_error,
    save_tiny,
)

pytestmark = [pytest.mark.slow, pytest.mark.cpu_devices]


def start(folder, arguments_of):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    return [
        subprocess.Popen(
            [sys.executable, *map(str, arguments_of(address, rank))],
            cwd=folder,
            env=os.environ
            | {"JAX_NUM_CPU_DEVICES": "2", "XDG_CACHE_HOME": str(folder / f"host-{rank}")},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(2)
    ]


def command(folder, *arguments, second=()):
    def arguments_of(address, rank):
        joining = ("--coordinator", address, "--processes", 2, "--process-id", rank)
        return ("-m", "jaxoff", *arguments, *joining, *(second if rank else ()))

    return start(folder, arguments_of)


def finish(processes):
    try:
        return [(*process.communicate(timeout=300), process.returncode) for process in processes]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.exhaustive
def test_the_command_survives_a_killed_process(tmp_path):
    model = save_tiny(tmp_path / "model", "llama", num_hidden_layers=8)
    np.save(tmp_path / "tokens.npy", TOKENS)
    job = (
        "quantize",
        model,
        "out",
        "--bits",
        3,
        "--asymmetric",
        "--data",
        "tokens.npy",
        "--batch-size",
        2,
    )
    # From plain rounding, since the order of sums can send the solve to other codes.
    job += ("--offload-activations", "disk", "--init", "rtn")
    first, second = command(tmp_path, *job)
    assert any("model.layers.1: held-out" in line for line in first.stderr)
    second.kill()
    (_, message, code), _ = finish([first, second])
    assert (code, "another process of the job has stopped" in message) == (1, True), message

    for entry in tmp_path.glob("host-0/jaxoff/*/block-00000*"):
        entry.unlink()
    (printed, log, code), (other_printed, other_log, other_code) = finish(command(tmp_path, *job))
    assert (code, other_code) == (0, 0), log + other_log
    assert "Devices: 4 in 2 processes, as Parallel(data=2, tensor=2)" in log
    assert "Resuming" in log
    assert "wrote" in printed
    assert other_printed + other_log == ""
    assert not list(tmp_path.glob("host-*/jaxoff/*"))

    result = jaxoff.load(tmp_path / "out")
    assert_same_logits(
        result,
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32),
    )
    alone = quantized(jaxoff.load(model), training=jaxoff.Training(batch_size=2, init="rtn"))
    assert result.report.blocks[0].loss_after == pytest.approx(
        alone.report.blocks[0].loss_after, rel=0.02
    )


def test_a_mistake_is_reported_once(tmp_path):
    edit_json(save_tiny(tmp_path / "model", "llama") / "config.json", num_hidden_layers=3)
    outcomes = finish(command(tmp_path, "generate", "model", "a"))
    assert [(log.count("lacks model.layers.2"), code) for _, log, code in outcomes] == [
        (1, 2),
        (0, 2),
    ]


def test_processes_that_differ_are_refused(folder_of, tmp_path):
    job = ("quantize", folder_of("llama"), "out", "--method", "rtn")
    (_, log, code), _ = finish(command(tmp_path, *job, second=("--bits", 4)))
    assert (code, "Process 1 has another model, data or setting" in log) == (2, True), log


JOIN = """
import sys
import jax, numpy as np
from jaxoff import Parallel

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
)
"""

OVERTAKING = """
from jax.sharding import PartitionSpec as P
from jaxoff.parallel.moves import fetch_whole, move_array
from jaxoff.parallel.submesh import submeshes_of

(everywhere,) = submeshes_of(Parallel(data=2, tensor=2))
_, stage = submeshes_of(Parallel(tensor=2, pipeline=2))
values = np.arange(256, dtype=np.float32)
on_stage = move_array(values, stage.sharding(P("tensor")))

@jax.jit
@jax.shard_map(mesh=everywhere.mesh, in_specs=P("data"), out_specs=P(), check_vma=False)
def late_gather(steps):
    work = jax.lax.fori_loop(0, steps[0], lambda _, x: jax.numpy.cos(x), np.ones(64, np.float32))
    return jax.lax.all_gather(work, "data")

# The first round compiles. In the second, process 0 reaches its gather late.
for steps in (0, 10**6):
    late_gather(move_array(np.array([steps, 0], np.int32), everywhere.sharding(P("data"))))
    assert (fetch_whole(on_stage) == values).all()
"""


def test_a_gather_on_one_stage_does_not_overtake_work_on_all_devices(tmp_path):
    for _, log, code in finish(
        start(tmp_path, lambda address, rank: ("-c", JOIN + OVERTAKING, address, rank))
    ):
        assert code == 0, log


SCRIPT = """
import jaxoff
from jaxoff.runtime import spill

model = sys.argv[3]
tokens, mesh = np.load("tokens.npy"), Parallel(tensor=2, pipeline=2)
assert (mesh.rank("tensor"), mesh.rank("data")) == (rank, 0)

params = jaxoff.load(model, parallel=mesh)
leaves = jax.tree.leaves(params)
held = sum(shard.data.nbytes for leaf in leaves for shard in leaf.addressable_shards)
assert held < 0.6 * params.nbytes
loss, gradients = jaxoff.loss_and_grads(params, {"input_ids": tokens[:4]})
jaxoff.export(gradients, "gradients")

try:
    jaxoff.loss_and_grads(params, {"input_ids": tokens[4 * rank :][:4]})
    sys.exit("each process had a batch of its own")
except jaxoff.JaxoffError as error:
    assert "another batch" in str(error)

sizes, write = [], spill.Spill.write
spill.Spill.write = lambda self, data: (sizes.append(len(data)), write(self, data))[1]
on_disk = jaxoff.Offload(activations="disk")
jaxoff.evaluate(params, tokens, parallel=Parallel(data=4), offload=on_disk)
assert 0.5 <= max(sizes) / (tokens.size * 64 * 4) < 0.55

cfg = jaxoff.Config(bits=4, method="solve", data=tokens[:8], e2e_epochs=1)
packed = jaxoff.quantize(params, cfg)
assert packed.report.blocks[0].loss_after < 0.8 * packed.report.blocks[0].loss_before
jaxoff.export(packed, "mapped", "gptq")
sharded = jaxoff.load(jaxoff.save(packed, "first"), parallel=mesh)
jaxoff.save(sharded, "global")
jaxoff.export(jaxoff.load(jaxoff.save(sharded, "local", "local")), "from-local", "gptq")
"""


@pytest.mark.exhaustive
def test_gradients_checkpoints_and_exports_with_layers_split_across_processes(folder_of, tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    model = folder_of("gpt2")
    for _, log, code in finish(
        start(tmp_path, lambda address, rank: ("-c", JOIN + SCRIPT, address, rank, model))
    ):
        assert code == 0, log
    _, expected = jaxoff.loss_and_grads(jaxoff.load(model), {"input_ids": TOKENS[:4]})
    for ours, theirs in zip(
        *map(jax.tree.leaves, (jaxoff.load(tmp_path / "gradients"), expected)), strict=True
    ):
        assert relative_error(ours, theirs) < 1e-4
    assert_same_leaves(jaxoff.load(tmp_path / "from-local"), jaxoff.load(tmp_path / "mapped"))
    assert_same_leaves(jaxoff.load(tmp_path / "global"), jaxoff.load(tmp_path / "first"))
    with pytest.raises(jaxoff.JaxoffError, match="local checkpoint of 2 process"):
        jaxoff.load(tmp_path / "local")
