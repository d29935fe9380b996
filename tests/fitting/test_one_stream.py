"""The solve of wide models: one pass of one stream, sketches, and what each effort then buys."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

import jaxoff
from jaxoff import Config, Offload, Parallel, Training
from jaxoff.core import effort
from jaxoff.core.compute import Compute
from jaxoff.core.events import Progress
from jaxoff.fitting import solve
from jaxoff.fitting.problems import family
from jaxoff.fitting.problems.moments import Sketch, add_to_sketch, sketch_rank, sum_parts
from jaxoff.models.names import flatten
from jaxoff.models.parts.sublayer import Terms
from jaxoff.planning import durations
from jaxoff.planning.resolve import resolve
from jaxoff.quant.grids.base import Latent
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.quant.hessians import RESOLVENT_PENALTY, LowRankHessian
from jaxoff.quant.solver import output_hessian, sketched_hessian, solve_layer
from jaxoff.runtime.machine import Machine
from tests.jobs.test_plan import LLAMA_70B
from tests.tiny import (
    EXHAUSTIVE,
    TOKENS,
    WITHOUT_EXPERTS,
    Crash,
    config,
    crash_after_block,
    quantized,
    rounded,
)

GRID = IntGrid(3, 32, False)
SMOLLM_1_7B = LLAMA_70B | {
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
}


@pytest.fixture
def all_wide(monkeypatch):
    """Tiny models count as wide, and a layer's inputs are sketched from 1.5 times the width on."""
    monkeypatch.setattr(effort, "LEAST_WIDE", 1)
    monkeypatch.setattr(family, "_LEAST_WIDENING", 1.5)
    monkeypatch.setattr(family, "_LEAST_TOKENS_FOR_WHOLE", 100)


def sketch_of(x, compute):
    rank = sketch_rank(x.shape[1])
    shapes = (1, x.shape[1]), (rank, x.shape[1]), (rank, rank)
    zeros = Sketch(*(jnp.zeros((1, *shape)) for shape in shapes))
    terms = Terms(x[None], x[None], np.ones((1, len(x))))
    energies, products, core = map(sum_parts, add_to_sketch(zeros, terms, compute)[:3])
    return sketched_hessian(energies[0], products, core, 0.5)


def test_a_low_rank_resolvent_is_the_inverse_that_numpy_finds():
    random = np.random.default_rng(0)
    factor = random.normal(size=(5, 40)).astype("f")
    matrix = factor.T @ factor + np.diag(random.uniform(0.1, 9, 40))
    root = np.sqrt(np.diag(matrix))
    expected = np.linalg.inv(np.eye(40) + matrix / root / root[:, None] / RESOLVENT_PENALTY)
    hessian = LowRankHessian.of(jnp.diag(matrix), jnp.asarray(factor))
    np.testing.assert_allclose(hessian.resolve_rows(jnp.eye(40)), expected, atol=1e-5)


def test_blocks_of_directions_act_as_the_whole_matrix_that_they_make():
    gradients = np.random.default_rng(0).normal(size=(3, 5, 8)).astype("f")
    blocks = gradients.mT @ gradients
    whole = torch.block_diag(*torch.tensor(blocks)).numpy()
    by_blocks = output_hessian(blocks).resolve_columns(jnp.eye(24))
    np.testing.assert_allclose(by_blocks, output_hessian(whole).resolvent, atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("huge", [1, 3000], ids=["plain", "a huge token"])
def test_a_sketch_makes_up_for_errors_along_the_strong_directions(precision, huge):
    random = np.random.default_rng(0)
    x = random.normal(size=(900, 6)) @ random.normal(size=(6, 160)) + random.normal(size=(900, 160))
    x[0, ::7] *= huge
    weight = random.normal(size=(160, 64)).astype("f")
    compute = Compute(precision=precision)
    inputs = sketch_of(x.astype("f"), compute).astype(compute.dtype)
    solved = solve_layer(weight, None, inputs, None, 0.5, 6, GRID)
    by_diagonal = Latent.of(weight, GRID.search(weight, (x**2).sum(axis=0)))
    ours, theirs = ((x @ (GRID.fake_quant(each) - weight)) ** 2 for each in (solved, by_diagonal))
    assert ours.mean() < 0.5 * theirs.mean()
    assert ours[1:].mean() < theirs[1:].mean()


@pytest.mark.parametrize("tokens", [0, 3])
def test_a_sketch_of_next_to_nothing_leaves_the_weights_near(tokens):
    random = np.random.default_rng(0)
    x = random.normal(size=(3, 96)).astype("f") * (np.arange(3) < tokens)[:, None]
    weight = random.normal(size=(96, 8)).astype("f")
    solved = solve_layer(weight, None, sketch_of(x.astype("f"), Compute()), None, 0.5, 6, GRID)
    assert np.mean((GRID.fake_quant(solved) - weight) ** 2) < 0.2


@pytest.mark.usefixtures("all_wide")
def test_the_rescaled_sums_are_those_of_pytorchs_inputs(llama, folder_of, monkeypatch):
    """X W is the same whatever the rescaling, so W^T H W must be PyTorch's Gram matrix of it."""
    grams = []

    def noting(problem):
        name = "mlp.gate_proj.kernel"
        if name in problem.weights:
            upper = np.array(problem.sums.gram[0])
            weight = np.array(problem.weights[name])
            grams.append(weight.T @ (np.triu(upper) + np.triu(upper, 1).T) @ weight)
        return invert_inputs(problem)

    invert_inputs = solve._invert_inputs
    monkeypatch.setattr(solve, "_invert_inputs", noting)
    quantized(llama, effort="fast", training=Training(validation=0))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder_of("llama"))
    outputs = []
    for block in model.model.layers:
        block.mlp.gate_proj.register_forward_hook(lambda *call: outputs.append(call[2].detach()))
    model(torch.tensor(TOKENS))
    for ours, output in zip(grams, outputs, strict=True):
        rows = output.flatten(0, 1).numpy()
        np.testing.assert_allclose(ours, rows.T @ rows, atol=1e-3 * ours.max())


@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(x, marks=EXHAUSTIVE) for x in ("gpt2", "t5", *WITHOUT_EXPERTS))],
)
def test_one_stream_beats_plain_rounding(folder_of, name):
    params = jaxoff.load(folder_of(name))
    result = quantized(params, effort="fast")
    assert not result.report.spec["second_stream"]
    ours, plain = (
        jaxoff.evaluate(each, TOKENS, reference=params).kl
        for each in (result, rounded(params, bits=3, symmetric=False))
    )
    assert ours < 0.8 * plain


@pytest.mark.usefixtures("all_wide")
def test_a_second_stream_gains_with_sketches_too(llama, monkeypatch):
    def last_loss():
        return quantized(llama, effort="fast").report.blocks[-1].loss_after

    with_one = last_loss()
    with_two = effort.WIDE_EFFORTS["fast"]._replace(second_stream_from=0)
    monkeypatch.setitem(effort.WIDE_EFFORTS, "fast", with_two)
    assert last_loss() < with_one


@pytest.mark.usefixtures("all_wide")
def test_a_crash_and_the_disk_change_no_code(llama):
    whole = flatten(quantized(llama, effort="fast"))
    cfg = config(effort="fast", offload=Offload(activations="disk"))
    with pytest.raises(Crash):
        jaxoff.quantize(llama, cfg, on_event=crash_after_block(0))
    resumed = flatten(jaxoff.quantize(llama, cfg))
    name = "model.layers.1.mlp.down_proj.kernel"
    np.testing.assert_array_equal(resumed[name].codes, whole[name].codes)


@pytest.mark.usefixtures("all_wide")
def test_another_effort_is_another_job(llama):
    def identity(name):
        cfg = config(effort=name, method="solve")
        return resolve(Machine.of(llama), llama, cfg).identity

    assert identity("fast") != identity("normal") != identity("best")


@pytest.mark.usefixtures("all_wide")
def test_a_base_under_adapters_keeps_its_channels(llama):
    start = jaxoff.lora_ga(llama, config(effort="fast"), rank=2, quantize_base=True)
    name = "model.layers.0.post_attention_layernorm.scale"
    assert not start.base.report.spec["second_stream"]
    np.testing.assert_array_equal(flatten(start.base)[name], flatten(llama)[name])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_several_devices_lose_as_little_as_one(folder_of, name):
    params = jaxoff.load(folder_of(name))
    alone, shared = (
        quantized(params, effort="fast", parallel=parallel).report.blocks[-1].loss_after
        for parallel in (Parallel(), Parallel(data=2, tensor=2))
    )
    assert shared == pytest.approx(alone, rel=0.15)


def planned(tmp_path, model, accelerator=False, **settings):
    (tmp_path / "config.json").write_text(json.dumps(model))
    return jaxoff.plan(tmp_path, Config(**settings), accelerator=accelerator)


@pytest.mark.parametrize(
    ("settings", "method", "second_stream", "samples"),
    [
        ({"bits": 4}, "solve", True, 64),
        ({"bits": 4, "samples": 32}, "solve", False, 32),
        ({"bits": 4, "effort": "fast", "samples": 999}, "solve", False, 999),
        ({"bits": 4, "effort": "best"}, "solve", True, 256),
        ({"bits": 4, "method": "block_ap"}, "block_ap", True, 64),
        ({"bits": 4, "training": Training(epochs=2)}, "block_ap", True, 64),
        ({"bits": 2}, "block_ap", True, 64),
        ({"max_size": "1.4GB"}, "solve", True, 64),
        ({}, "solve", False, 16),
        ({"activation_bits": 8}, "block_ap", True, 128),
    ],
)
def test_a_wide_model_gets_what_pays(tmp_path, settings, method, second_stream, samples):
    spec = planned(tmp_path, SMOLLM_1_7B, offload=Offload(host_memory="32GB"), **settings).spec
    assert (spec["method"], spec["second_stream"], spec["samples"]) == (
        method,
        second_stream,
        samples,
    )


@pytest.mark.parametrize(("device", "host"), [("16GB", "56GB"), ("80GB", "200GB")])
def test_a_model_that_streams_writes_in_a_small_part_of_its_job(tmp_path, device, host):
    offload = Offload(device_memory=device, host_memory=host)
    tokens = np.ones((128, 2048), int)
    without, given = (
        planned(tmp_path, LLAMA_70B, True, bits=4, offload=offload, data=data).seconds
        for data in (None, tokens)
    )
    assert without < 1.5 * given


def test_a_long_job_says_so_first_and_names_a_flag(llama, monkeypatch):
    def stop(event):
        if isinstance(event, Progress):
            raise Crash

    monkeypatch.setattr(durations, "_first_matmul_rate", lambda compute: 1e3)
    warning = pytest.warns(jaxoff.JaxoffWarning, match=r"roughly .* h\. --effort fast shortens")
    with warning, pytest.raises(Crash):
        jaxoff.quantize(llama, config(), on_event=stop)
