"""The work really is shared: what each device holds, and what the compiled programs exchange."""

import re
from collections import Counter

import jax
import numpy as np
import pytest
import transformers

import jaxoff
from jaxoff import Offload, Parallel
from jaxoff.core.compute import Compute
from jaxoff.fitting import stage
from jaxoff.models.names import flatten
from jaxoff.parallel.pipeline import pipeline_ranks
from jaxoff.runtime import backward
from jaxoff.runtime.tiers import Placement
from jaxoff.runtime.walk import Chain, groups_of, run_stage
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    assert_same_leaves,
    batch_for,
    case,
    config,
    inputs_for,
    quantized,
    rounded,
    stock_compiler_options,
    tiny_model,
)

pytestmark = pytest.mark.cpu_devices
COLLECTIVE = re.compile(
    r" (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)(?:-start)?\("
)
WIDE = {
    "llama": {"hidden_size": 128, "intermediate_size": 192, "num_key_value_heads": 4},
    "gpt2": {"n_embd": 128, "n_inner": 192},
    "t5": {"d_model": 128, "d_kv": 32, "d_ff": 192},
}


def bytes_by_device(tree):
    held = Counter()
    for shard in (shard for leaf in jax.tree.leaves(tree) for shard in leaf.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return held


def greatest_share(tree):
    return max(bytes_by_device(tree).values()) / sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


def chain_of(params, tier, parallel):
    placement = Placement(tier, "device", 1, False, parallel)
    return Chain(params, placement, Compute(), groups_of(params.chain.stages, 1))


def compiled_blocks(params, parallel, compiler_options=None):
    flow = params.chain.task.first_flow(inputs_for(params.config["model_type"]))
    for visit in chain_of(params, "disk", parallel):
        if visit.stage.blueprint.is_block:
            yield (
                visit,
                run_stage.lower(visit.blueprint, *visit.prepare_inputs(flow))
                .compile(compiler_options)
                .as_text(),
            )
        flow = visit(flow)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_block_has_one_all_reduce_a_sublayer_and_a_quarter_of_its_weights_a_device(
    family, packed
):
    params = from_torch(tiny_model(family, **WIDE[family]).bfloat16())
    # 2 or 3 groups a row.
    params = rounded(params, bits=4, group_size=64, symmetric=False) if packed else params
    for visit, program in compiled_blocks(params, Parallel(tensor=4)):
        assert COLLECTIVE.findall(program) == ["all-reduce"] * (
            3 if visit.stage.name.startswith("decoder") else 2
        )
        own = {name: visit.weights[name] for name in visit.stage.own}
        assert greatest_share(own) <= 0.3


def test_xla_fuses_the_norms(llama):
    _, program = next(compiled_blocks(llama, Parallel(tensor=2), stock_compiler_options()))
    entry = program[program.index("ENTRY") :]
    assert program.count(" rsqrt(") >= 2
    assert not re.search(r" (rsqrt|multiply)\(", entry)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_block_ap_shards_its_variables_and_moments(monkeypatch):
    shares, step = [], stage.train_step

    def spy(*args):
        shares.append(greatest_share(args[4]))
        return step(*args)

    monkeypatch.setattr(stage, "train_step", spy)
    params = from_torch(tiny_model("llama", num_hidden_layers=1, **WIDE["llama"]))
    quantized(params, data=TOKENS[:8], parallel=Parallel(tensor=4))
    assert len(shares) == 7
    assert max(shares) < 0.3


def test_a_pipeline_device_holds_only_its_stage(tmp_path):
    tiny_model("llama", num_hidden_layers=8, tie_word_embeddings=True).save_pretrained(tmp_path)
    params = jaxoff.load(tmp_path, parallel=Parallel(pipeline=4))
    devices = jax.devices()
    for index, layer in params["model"]["layers"].items():
        assert list(bytes_by_device(layer)) == [devices[int(index) // 2]]
    chain = chain_of(jaxoff.load(tmp_path), "device", Parallel(pipeline=4))
    assert [devices.index(*bytes_by_device(visit.weights)) for visit in chain] == [
        0,
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
        3,
    ]


def test_stages_are_balanced_by_cost():
    def ranks(**sizes):
        chain = from_torch(tiny_model("llama", num_hidden_layers=6, **sizes)).chain
        return list(pipeline_ranks(chain, 2).values())

    assert ranks() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert ranks(vocab_size=1024) == [0, 0, 0, 0, 0, 1, 1, 1]  # the head costs two blocks


def test_micro_batches_enter_every_stage_before_the_first_is_waited_for(llama, monkeypatch):
    log, vjp, wait = [], backward._vjp, jax.block_until_ready

    def spy(*args):
        log.append(next(iter(args[4]["mask"].devices())).id)
        return vjp(*args)

    monkeypatch.setattr(backward, "_vjp", spy)
    monkeypatch.setattr(
        jax, "block_until_ready", lambda tree: (log.append("wait") if log else None, wait(tree))[1]
    )
    jaxoff.loss_and_grads(llama, batch_for("llama", rows=4), parallel=Parallel(pipeline=2))
    assert log[:8] == [1, 1, 0, 0] * 2


@pytest.mark.parametrize("family", [case(family, in_ci=family == "gpt2") for family in FAMILIES])
def test_random_weights_do_not_depend_on_the_mesh(family):
    model_config = tiny_model(family).config
    eager = jaxoff.init(model_config, seed=3)
    lazy = jaxoff.init(model_config, seed=3, parallel=Parallel(tensor=2, pipeline=2))
    assert_same_leaves(lazy, eager)
    assert greatest_share(lazy) < 0.36
    kernels = [np.asarray(leaf) for name, leaf in flatten(eager).items() if name.endswith("kernel")]
    assert len({kernel.tobytes() for kernel in kernels}) == len(kernels)
    assert np.std(kernels[0]) == pytest.approx(
        getattr(model_config, "initializer_range", len(kernels[0]) ** -0.5), rel=0.1
    )
    assert (
        flatten(jaxoff.init(model_config))[eager.architecture.embedding][0, 0]
        != flatten(eager)[eager.architecture.embedding][0, 0]
    )


def test_sizes_and_ranks():
    parallel = Parallel(data=2, tensor=2)
    assert dict(parallel.mesh.shape) == {"pipeline": 1, "data": 2, "tensor": 2}
    assert [(parallel.size(axis), parallel.rank(axis)) for axis in ("tensor", "pipeline")] == [
        (2, 0),
        (1, 0),
    ]


def test_the_plan_is_per_device(tmp_path):
    transformers.LlamaConfig(dtype="bfloat16").save_pretrained(tmp_path)  # 7B

    def planned(**sizes):
        cfg = config(
            method="block_ap",
            data=np.tile(TOKENS, (4, 80)),
            offload=Offload(activations="device"),
            parallel=Parallel(**sizes),
        )
        return jaxoff.plan(tmp_path, cfg, accelerator=True)

    one, by_tensor, by_data = planned(), planned(tensor=8), planned(data=8)
    assert by_data.device_bytes < one.device_bytes / 2
    assert by_tensor.device_bytes < one.device_bytes - 2e9
    assert "8, as Parallel(tensor=8)" in repr(by_tensor)
