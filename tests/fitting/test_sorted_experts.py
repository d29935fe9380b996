"""Routed experts are fitted from tokens that are sorted once a block."""

import numpy as np
import pytest
import torch

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError, Offload, Parallel
from jaxoff.core import effort
from jaxoff.fitting.sorted_stream import SortedStream
from jaxoff.models.names import flatten
from jaxoff.parallel.experts import in_turns
from jaxoff.parallel.submesh import submeshes_of
from jaxoff.runtime.rows import TokenRows
from jaxoff.runtime.store import Store
from jaxoff.runtime.walk import run_stage
from tests.jobs.test_experts import DATA, GRID, kl_of
from tests.tiny import assert_same_leaves, quantized, relative_error, rounded, tiny_model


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


@torch.no_grad()
def test_a_token_with_huge_activations_does_not_wreck_the_expert_that_makes_them():
    """One inner channel of each expert fires on one rare token, as real ones do on a first token."""
    model = tiny_model("mixtral", num_hidden_layers=1)
    rare = 3
    table = model.model.embed_tokens.weight
    table[:, 0] = 0
    table[rare, 0] = 10 * table.std() * table.shape[1] ** 0.5
    experts = model.model.layers[0].mlp.experts
    experts.gate_up_proj[:, :, 0] = 0
    experts.gate_up_proj[:, [0, experts.gate_up_proj.shape[1] // 2], 0] = 30
    params = jaxoff_torch.from_torch(model)
    result = quantized(params, method="solve", **GRID)
    layers = result.report.blocks[0].layers
    assert (DATA == rare).any()
    assert max(own["error"] for name, own in layers.items() if name.endswith("w2")) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", ["mixtral", pytest.param("deepseek_v3", marks=pytest.mark.exhaustive)]
)
def test_one_stream_beats_rounding(folder_of, monkeypatch, family):
    monkeypatch.setattr(effort, "LEAST_WIDE", 1)
    params = jaxoff.load(folder_of(family))
    result = quantized(params, effort="fast", **GRID)
    assert not result.report.spec["second_stream"]
    assert sum(result.report.blocks[-1].routing["tokens"]) == 2 * DATA[6:].size
    assert kl_of(result, params) < 0.9 * kl_of(rounded(params, bits=3, group_size=32), params)
