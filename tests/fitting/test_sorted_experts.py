"""Routed experts are fitted from tokens that are sorted once a block."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, Offload, Parallel
from jaxoff.core import effort
from jaxoff.core.compute import Compute
from jaxoff.fitting.problems.expert_terms import ExpertTerms, Tile, Versions
from jaxoff.fitting.problems.moments import Moments
from jaxoff.fitting.solve import solve_experts
from jaxoff.fitting.sorted_stream import SortedStream
from jaxoff.models.names import flatten, kernel_of
from jaxoff.parallel.experts import in_turns
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.quant.grids.integer import IntGrid
from jaxoff.runtime.rows import TokenRows
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import run_stage
from tests.jobs.test_experts import DATA, GRID, kl_of
from tests.tiny import assert_same_leaves, quantized, relative_error, rounded


@pytest.fixture
def mixtral(folder_of):
    return jaxoff.load(folder_of("mixtral"))


@pytest.mark.parametrize("seed", range(3))
def test_sorted_tokens_get_the_outputs_of_a_plain_pass(mixtral, seed):
    submesh = submeshes_of(Parallel())[0]
    bank = mixtral.chain.blocks[0].in_banks(4)[2]
    weights = submesh.weights(bank.blueprint, bank.weights(flatten(mixtral)))
    random = np.random.default_rng(seed)
    shares = random.permutation([1e-9, 0.1, 0.3, 0.6])  # no tile, part of one, and several

    def flow():
        chosen = [random.choice(4, 2, replace=False, p=shares / shares.sum()) for _ in range(48)]
        states = random.standard_normal((2, 2, 24, mixtral.architecture.width), np.float32)
        return {
            "hidden": states[0],
            "normed": states[1],
            "chosen": np.array(chosen, np.int32).reshape(2, 24, 2),
            "gates": random.random((2, 24, 2), np.float32),
            "mask": random.random((2, 24)) < 0.8,
        }

    flows = Store(submesh).fill(flow() for _ in range(5))
    stream = SortedStream.of(bank.blueprint, flows)
    stacks = {name: weights[name] for name in bank.blueprint.stacked}
    for experts, own in in_turns(stacks, 0, submesh.sizes):
        stream.add_outputs(experts, own)
    for before, after in zip(flows, stream.finished(), strict=True):
        expected = run_stage(bank.blueprint, weights, before)["hidden"]
        expected = np.where(before["mask"][..., None], expected, before["hidden"])
        assert relative_error(after["hidden"], expected) < 1e-6


def test_banks_read_no_more_activations_and_the_disk_changes_no_result(mixtral, monkeypatch):
    reads = []
    iterate = Store.__iter__
    monkeypatch.setattr(Store, "__iter__", lambda store: reads.append(1) or iterate(store))
    counts = []
    for bank in (4, 1):
        reads.clear()
        in_memory = quantized(mixtral, offload=Offload(experts_per_group=bank), **GRID)
        counts.append(len(reads))
    assert counts[0] == counts[1] > 0
    assert_same_leaves(quantized(mixtral, offload=Offload(activations="disk"), **GRID), in_memory)


def test_rows_on_disk_leave_no_file_and_name_a_folder_that_fails(tmp_path):
    rows = TokenRows(5, 3, np.float32, tmp_path)
    rows[np.array([4, 1])] += np.arange(6).reshape(2, 3)
    assert rows[np.array([[1, 0, 4]])].tolist() == [[[3, 4, 5], [0, 0, 0], [0, 1, 2]]]
    assert not list(tmp_path.iterdir())
    with pytest.raises(JaxoffError, match=r"Writing activations to .*gone failed"):
        TokenRows(5, 3, np.float32, tmp_path / "gone")


def test_tokens_with_huge_activations_do_not_wreck_the_expert_that_makes_them(mixtral):
    """One inner channel fires on a few tokens, and is a tenth off in the quantized stream."""
    spec = mixtral.chain.experts
    width, inner = mixtral.architecture.width, spec.mlp_width
    random = np.random.default_rng(0)
    gate, up = random.standard_normal((2, width, inner), np.float32) / width**0.5
    down = random.standard_normal((inner, width), np.float32)
    gate[0] = up[0] = np.arange(inner) == 0
    inputs = random.standard_normal((512, width), np.float32)
    exact = inputs + 0.1 * random.standard_normal(inputs.shape, np.float32)
    inputs[:8, 0] = 40
    exact[:8, 0] = 40 + 2 * random.standard_normal(8)
    weights = dict(zip(map(kernel_of, spec.layers), (gate, up, down), strict=True))
    ones = np.ones(len(inputs), np.float32)
    sums = ExpertTerms(spec, Compute(), "relative").add_inner(
        Moments(jnp.zeros((1, inner, inner)), jnp.zeros((1, inner, width))),
        Versions(weights, weights),
        Tile(inputs, ones, ones, exact),
    )
    expert = jax.tree.map(lambda each: each[None], ({"down": down}, sums, np.float32(1)))
    grids = (("down", IntGrid(8, 32, False, "float32")),)
    kernels, _ = solve_experts(grids, 8, jnp.float32, True, False, expert)
    solved = jax.tree.map(lambda part: part[0], kernels["down"]).dequantize()
    assert float(np.linalg.norm(solved - down) / np.linalg.norm(down)) < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["mixtral", pytest.param("deepseek_v3", marks=pytest.mark.exhaustive)]
)
def test_one_stream_beats_rounding(folder_of, monkeypatch, family):
    monkeypatch.setattr(effort, "LEAST_WIDE", 1)
    params = jaxoff.load(folder_of(family))
    result = quantized(params, effort="fast", **GRID)
    assert not result.report.spec["second_stream"]
    per_token = params.chain.experts.routing.per_token
    assert sum(result.report.blocks[-1].routing["tokens"]) == per_token * DATA[6:].size
    assert kl_of(result, params) < 0.9 * kl_of(rounded(params, bits=3, group_size=32), params)
