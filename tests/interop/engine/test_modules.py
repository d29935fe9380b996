"""Modules that know nothing of transformers, and what the engine finds in them."""

import numpy as np
import pytest
import torch
from torch import nn

import jaxoff_torch
from jaxoff import JaxoffError
from jaxoff.core.compute import Compute
from jaxoff.core.events import ignore
from jaxoff_torch.engine.batches import Batch
from jaxoff_torch.engine.layers import find_layers
from jaxoff_torch.engine.opening import model_of
from jaxoff_torch.engine.parking import Parking
from jaxoff_torch.engine.survey import survey_model
from jaxoff_torch.engine.weighing import weigh
from jaxoff_torch.engine.weights import Supply
from tests.interop.engine.models import TEXT, config, make
from tests.tiny import TOKENS

GENERATOR = torch.Generator().manual_seed(0)
# Correlated channels, as a real model's inputs have.
INPUTS = torch.randn(40, 24, 8, generator=GENERATOR) @ torch.randn(8, 64, generator=GENERATOR)


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.first = nn.Linear(64, 64)
        self.second = nn.Linear(64, 64)
        self.habit = habit

    def forward(self, x):
        return x + self.second(self.habit(self, x).tanh())


def plainly(block, x):
    return block.first(x)


def from_the_left(block, x):
    return (block.first.weight @ x.mT).mT


def by_einsum(block, x):
    return torch.einsum("bti,oi->bto", x, block.first.weight)


def by_halves(block, x):
    return torch.cat([x @ half.T for half in block.first.weight.chunk(2)], dim=-1)


def with_a_state(block, x):
    block.kept = x
    return block.first(x) + block.kept


def at_random(block, x):
    return block.first(x) + torch.randn_like(x)


def changing_its_weight(block, x):
    block.first.weight.mul_(2)
    return block.first(x)


def stack(habit):
    torch.manual_seed(0)
    return nn.Sequential(Block(habit), Block(habit))


def error_of(result, module):
    with torch.no_grad():
        return float((result.to_module()(INPUTS[32:]) - module.eval()(INPUTS[32:])).norm())


@pytest.mark.parametrize("habit", [plainly, from_the_left, by_einsum])
def test_any_product_with_a_whole_weight_is_solved(habit):
    module = stack(habit)
    solved = jaxoff_torch.quantize(module, config(data=INPUTS[:32]))
    rounded = jaxoff_torch.quantize(module, config(data=None, method="rtn"))
    assert all("output_error" in x for block in solved.report.blocks for x in block.layers.values())
    assert error_of(solved, module) < 0.6 * error_of(rounded, module)
    weight = solved.to_module()[1].first.weight
    np.testing.assert_array_equal(weight.T, solved.layers["1.first"].dequantize())


def test_a_weight_that_is_read_in_parts_is_rounded_and_the_job_says_so():
    events = []
    jaxoff_torch.quantize(stack(by_halves), config(data=INPUTS, on_event=events.append))
    assert "Plainly rounded, since no whole product reads it: 0.first" in str(events)


def test_pytorchs_own_transformer_is_solved_from_a_list_of_batches():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    module = nn.TransformerEncoder(layer, 2)
    solved = jaxoff_torch.quantize(module, config(data=list(INPUTS[:32].split(4))))
    rounded = jaxoff_torch.quantize(module, config(data=None, method="rtn"))
    assert module.training and len(solved.layers) == 8
    assert error_of(solved, module) < 0.7 * error_of(rounded, module)
    with pytest.raises(JaxoffError, match="no model of transformers"):
        solved.export("nowhere")


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        (with_a_state, "other outputs when its batches take turns"),
        (at_random, "other outputs when its batches take turns"),
        (changing_its_weight, r"changes its weight 0\.first\.weight"),
    ],
)
def test_a_model_that_cannot_be_streamed_is_refused(habit, message, work_root):
    with pytest.raises(JaxoffError, match=message):
        jaxoff_torch.quantize(stack(habit), config(data=INPUTS))
    assert not list(work_root.glob("*/block-*"))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "needs its inputs"),
        ([], "empty"),
        ((INPUTS, INPUTS[:3]), "same number of samples"),
        (INPUTS[..., :5], "fails on its samples"),
    ],
)
def test_wrong_inputs_are_named(data, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff_torch.quantize(stack(plainly), config(data=data))


@pytest.mark.parametrize(
    ("class_name", "together", "addends"),
    [
        ("LlamaForCausalLM", ["k_proj", "v_proj", "up_proj"], {"o_proj": 1, "down_proj": 1}),
        ("GPTNeoXForCausalLM", [], {"dense": 1, "dense_4h_to_h": 2}),  # both add to one input
        ("BertModel", ["key", "value"], {"dense": 1}),
        ("Olmo2ForCausalLM", ["k_proj", "v_proj", "up_proj"], {}),  # a norm comes between
    ],
)
def test_the_survey_finds_shared_inputs_and_residual_streams(class_name, together, addends):
    model = model_of(make(class_name, **TEXT), config())
    batch = Batch({"input_ids": torch.tensor(TOKENS[:1])})
    survey, _ = survey_model(model, find_layers(model)[0], [batch])
    followers = [role for role, leader in survey.leaders.items() if role != leader]
    assert [role.rpartition(".")[2] for role in followers] == 2 * together
    assert {role.rpartition(".")[2]: len(x) for role, x in survey.addends.items()} == addends


def test_the_weighing_finds_the_gauss_newton_matrix():
    """The output is the first layer's times the second's weight W, so that matrix is W^T W."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))
    model = model_of(module, config())
    batches = [Batch(args=(INPUTS,))] * 20
    found = weigh(model, find_layers(model)[0], batches, 64, Supply(Compute(), 1e9), 0, ignore)
    expected = (module[1].weight.T @ module[1].weight).detach().numpy()
    expected /= np.diag(expected).mean()
    assert np.linalg.norm(found["0"][0] - expected) < 0.1 * np.linalg.norm(expected)


def test_of_a_pooled_model_the_weighing_finds_the_positions_that_count():
    class FirstToken(nn.Sequential):
        def forward(self, x):
            return super().forward(x)[:, 0]

    model = model_of(FirstToken(nn.Linear(64, 64)), config())
    batches = [Batch(args=(INPUTS,))]
    found = weigh(model, find_layers(model)[0], batches, 64, Supply(Compute(), 1e9), 0, ignore)
    assert list(found) == ["0:24"]
    np.testing.assert_allclose(found["0:24"], [12.5] + 23 * [0.5])


@pytest.mark.parametrize("on_disk", [False, True])
def test_parked_tensors_come_back_as_they_were(tmp_path, on_disk):
    generator = np.random.default_rng(0)
    parking = Parking(room=20_000, folder=tmp_path if on_disk else None)
    pairs = []
    for _ in range(200):
        pairs.append((tensor := torch.randn(int(generator.choice([1024, 3000]))), tensor.clone()))
        parking.track(tensor, ())
        chosen, expected = pairs[generator.integers(len(pairs))]
        parking.fetch(chosen)
        assert torch.equal(chosen.add_(1), expected.add_(1))
        if generator.random() < 0.5:
            del pairs[generator.integers(len(pairs))]
        parking.settle()
        assert sum(each.untyped_storage().nbytes() for each, _ in pairs) <= 20_000
    parking.close()
    assert all(torch.equal(*pair) for pair in pairs)
