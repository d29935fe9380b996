import itertools

import numpy as np
import pytest

import jaxoff
from jaxoff import Config, JaxoffError
from jaxoff.fitting.allocation import Limit, allocate
from jaxoff.fitting.harms import measure_harms
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from tests.tiny import TOKENS, VOCABULARY, assert_same_logits, auto_class, rounded


def allocated(params, **settings):
    return rounded(params, data=TOKENS, symmetric=False, **settings)


def mean_bits(params):
    kernels = [flatten(params)[f"{layer}.kernel"] for layer in grids_of(params)]
    return sum(kernel.bits * kernel.size for kernel in kernels) / sum(
        kernel.size for kernel in kernels
    )


@pytest.mark.parametrize("seed", range(8))
def test_the_allocation_is_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    harm, costs = (
        np.exp(random.normal(size=(6, 4)) * 3),
        random.integers(1, 10**6, (1 + seed % 2, 6, 4)),
    )
    limits, rows = [Limit(cost, int(np.median(cost, axis=1).sum())) for cost in costs], np.arange(6)

    def fits(pick):
        return all(cost[rows, pick].sum() <= budget for cost, budget in limits)

    best = min(
        harm[rows, pick].sum() for pick in filter(fits, itertools.product(range(4), repeat=6))
    )
    choice = allocate(harm, *limits)
    assert fits(choice)
    assert harm[rows, choice].sum() == pytest.approx(best, rel=1e-3 if seed % 2 else 1e-6)


def test_it_beats_the_uniform_model_of_its_size_and_fused_layers_agree(llama):
    mixed, uniform = allocated(llama, average_bits=4), allocated(llama, bits=4)
    assert 3.9 < mean_bits(mixed) <= 4
    assert mixed.nbytes <= uniform.nbytes
    other = np.random.default_rng(1).integers(3, VOCABULARY, TOKENS.shape)
    assert (
        jaxoff.evaluate(mixed, other, reference=llama).kl
        < jaxoff.evaluate(uniform, other, reference=llama).kl
    )
    for block in mixed["model"]["layers"].values():
        assert len({block["self_attn"][f"{name}_proj"]["kernel"].bits for name in "qkv"}) == 1
        assert block["mlp"]["gate_proj"]["kernel"].bits == block["mlp"]["up_proj"]["kernel"].bits


def test_the_harms_count_only_what_the_solve_will_leave(llama, monkeypatch):
    harms = []

    def recording(*arguments, **keywords):
        harms.append(measure_harms(*arguments, **keywords))
        return harms[-1]

    monkeypatch.setattr("jaxoff.fitting.harms.measure_harms", recording)
    for method in ("rtn", "solve"):
        jaxoff.quantize(llama, Config(average_bits=3, method=method, data=TOKENS, symmetric=False))
    (plain, _), (solved, _) = harms
    assert all(0 < solved[layer][0] < 0.99 * plain[layer][0] for layer in plain)


def test_max_size_bounds_the_files_and_transformers_loads_them(tmp_path, llama):
    result = allocated(llama, max_size="115kB")
    assert (
        105_000 < (jaxoff.export(result, tmp_path) / "model.safetensors").stat().st_size <= 115_000
    )
    assert 105_000 * 0.9 < jaxoff.plan(llama, Config(max_size="115kB")).output_bytes <= 115_000
    assert_same_logits(result, auto_class("llama").from_pretrained(tmp_path))


def test_group_sizes_are_chosen_too_unless_one_is_given(llama):
    def sizes(**settings):
        return {
            grid.group_size
            for grid in grids_of(allocated(llama, max_size="115kB", **settings)).values()
        }

    assert (sizes(), sizes(group_size=32), len(sizes(format="gptq"))) == ({32, 64}, {32}, 1)


def test_rules_and_formats_keep_their_say(llama):
    ruled = allocated(llama, average_bits=3.5, rules=[("*.0.*.k_proj", {"bits": 8})])
    assert mean_bits(ruled) <= 3.5
    assert grids_of(ruled)["model.layers.0.self_attn.q_proj"].bits == 8
    assert {
        grid.bits for grid in grids_of(allocated(llama, average_bits=7, format="gptq")).values()
    } == {4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_size": "1kB"}, "even at 2 bits"),
        ({"average_bits": 1.5}, "from 2 to 8"),
        ({"average_bits": 3, "bits": 4}, "Give one"),
        ({"average_bits": 2, "rules": [("*.down_proj", {"bits": 8})]}, "at least"),
    ],
)
def test_sizes_that_cannot_be(llama, settings, message):
    with pytest.raises(JaxoffError, match=message):
        allocated(llama, **settings)
