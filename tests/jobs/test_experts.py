"""Every job on mixtures of experts, and on the families whose sublayers pose their problems in ways
of their own.
"""

import json
import warnings

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxoff
import jaxoff_torch
from jaxoff import Config, JaxoffError, JaxoffWarning, Offload, Parallel
from jaxoff.models.names import flatten
from jaxoff.models.params import grids_of
from jaxoff.quant.qarray import is_quantized
from tests.tiny import (
    TOKENS,
    VOCABULARY,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    Crash,
    assert_same_leaves,
    assert_same_logits,
    batch_for,
    case,
    config,
    crash_after_block,
    quantized,
    relative_error,
    rounded,
    stock,
    tiny_model,
    torch_logits,
)

DATA = np.random.default_rng(1).integers(3, VOCABULARY, (96, 24))
IN_BANKS = Offload(experts_per_group=2)
GRID = {"symmetric": True, "group_size": 32, "data": DATA}
pytestmark = pytest.mark.filterwarnings("ignore:export will need a format")
MESH = Parallel(data=2, tensor=2)
# Each has a sublayer that no other test fits. The tests below fit mixtral.
OTHER_SUBLAYERS = (
    "gemma2",
    "olmo3",
    "gemma4_text",
    "phi3",
    "granitemoe",
    "qwen3_5_moe_text",
    "gpt_oss",
    "gemma4_text:experts",
)


@pytest.fixture
def mixtral(folder_of):
    return jaxoff.load(folder_of("mixtral"))


def kl_of(result, params):
    return jaxoff.evaluate(result, TOKENS, reference=params).kl


@pytest.mark.cpu_devices
@pytest.mark.parametrize(
    "family", [case(family, in_ci=False) for family in ("deepseek_v3", *OTHER_SUBLAYERS)]
)
def test_the_solve_and_training_beat_rounding_on_several_devices(tmp_path, folder_of, family):
    params = jaxoff.load(folder_of(family))
    plain = rounded(params, bits=3, group_size=32)
    trained = quantized(params, parallel=MESH, **GRID)
    assert kl_of(trained, params) < 0.85 * kl_of(plain, params)
    assert all(block.loss_after < block.loss_before for block in trained.report.blocks)
    only_dense = family in ("granitemoe", "gpt_oss", "gemma4_text:experts")  # in transformers
    exported = jaxoff.export(trained, tmp_path, "dense" if only_dense else "auto")
    assert_same_logits(trained, stock(exported))
    kept = (
        "router",
        "gate.",
        "expert_gate",
        "conv1d",
        "A_log",
        "dt_bias",
        "in_proj_a",
        "in_proj_b",
        "sinks",
    )
    names = [
        name
        for name in flatten(params)
        if any(part in name for part in kept) and "input_gate" not in name
    ]
    assert_same_leaves(
        *({name: flatten(each)[name] for name in names} for each in (trained, params))
    )


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
@pytest.mark.parametrize("family", [*WITHOUT_EXPERTS, *WITH_EXPERTS])
def test_several_devices_give_the_logits_of_one(folder_of, family):
    packed = rounded(jaxoff.load(folder_of(family)), bits=3, group_size=32)
    ids = TOKENS[:2, :12]
    expected = jaxoff.apply(packed, ids)
    assert relative_error(jaxoff.apply(packed, ids, parallel=MESH), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
@pytest.mark.filterwarnings("ignore::jaxoff.JaxoffWarning")
def test_sizes_tuning_and_own_text_on_several_devices():
    """Its one block has a recurrent state, routed experts and a shared one."""
    model = tiny_model("qwen3_5_moe_text", num_hidden_layers=1, layer_types=["linear_attention"])
    params = jaxoff_torch.from_torch(model)
    cfg = Config(
        average_bits=4,
        method="solve",
        e2e_epochs=3,
        samples=32,
        seq_len=16,
        parallel=MESH,
        training=jaxoff.Training(validation=0.25),
    )
    result = jaxoff.quantize(params, cfg)
    assert result.report.tuned.loss_after < result.report.tuned.loss_before
    assert kl_of(result, params) < kl_of(rounded(params, bits=3), params)


def test_banks_and_a_crash_change_no_result(mixtral):
    whole = quantized(mixtral, **GRID)
    with pytest.raises(Crash):
        jaxoff.quantize(mixtral, config(on_event=crash_after_block(0), **GRID))
    resumed = quantized(mixtral, offload=IN_BANKS, **GRID)
    assert_same_leaves(resumed, whole)
    assert [block.routing for block in resumed.report.blocks] == [
        block.routing for block in whole.report.blocks
    ]

    batch = batch_for("mixtral")
    assert_same_leaves(
        *(jaxoff.loss_and_grads(whole, batch, offload=each)[1] for each in (IN_BANKS, None))
    )
    assert_same_leaves(
        *(
            jaxoff.generate(whole, TOKENS[0, :4], max_new_tokens=4, offload=each)
            for each in (IN_BANKS, None)
        )
    )


def test_the_report_has_pytorchs_counts_and_rerouting(mixtral, folder_of):
    import torch

    result = quantized(mixtral, **GRID)
    order = np.random.default_rng(0).permutation(len(DATA))
    models = stock(folder_of("mixtral")), jaxoff_torch.to_torch(result)

    def choices(model, rows):
        logits = model(torch.tensor(DATA[rows]), output_router_logits=True).router_logits
        return np.stack([each.topk(2).indices.numpy() for each in logits])

    exact, own = (choices(model, order[:6]) for model in models)
    for block, trained, pair in zip(
        result.report.blocks,
        choices(models[1], order[6:]),
        zip(exact, own, strict=True),
        strict=True,
    ):
        assert block.routing["tokens"] == np.bincount(trained.ravel()).tolist()
        assert (
            0
            < block.routing["rerouted"]
            == pytest.approx((pair[1][:, :, None] != pair[0][:, None]).all(axis=2).mean())
        )
    assert len(result.report.plot().axes[2].get_yticks()) == 7
    assert "rerouted" in repr(result.report) and "tokens an expert" in str(result.report.blocks[0])


def test_an_expert_without_tokens_is_fitted_to_the_layers():
    model = tiny_model("mixtral", num_hidden_layers=1)
    # So that the inputs have directions that matter.
    model.model.embed_tokens.weight.data[:, 8:] *= 0.05
    model.model.embed_tokens.weight.data[:, 0] = 0.3
    model.model.layers[0].self_attn.o_proj.weight.data *= 0.01
    model.model.layers[0].mlp.gate.weight.data[3, 0] = -100
    params, inputs = jaxoff_torch.from_torch(model), []
    model.model.layers[0].mlp.register_forward_pre_hook(
        lambda _, given: inputs.append(given[0].numpy())
    )
    torch_logits(model, input_ids=TOKENS)

    def outputs(tree):
        own = {
            name: layer["kernel"]
            for name, layer in jaxoff.dequantize(tree)["model"]["layers"]["0"]["block_sparse_moe"][
                "experts"
            ]["3"].items()
        }
        return jax.nn.silu(inputs[0] @ own["w1"]) * (inputs[0] @ own["w3"]) @ own["w2"]

    solved, plain = (quantized(params, method=method, **GRID) for method in ("block_ap", "rtn"))
    assert solved.report.blocks[0].routing["tokens"][3] == 0
    assert np.linalg.norm(outputs(solved) - outputs(params)) < 0.7 * np.linalg.norm(
        outputs(plain) - outputs(params)
    )


@pytest.mark.cpu_devices
@pytest.mark.slow
@pytest.mark.exhaustive
def test_devices_share_the_experts(mixtral):
    batch = batch_for("mixtral")
    alone = flatten(jaxoff.loss_and_grads(mixtral, batch)[1])
    shared = flatten(jaxoff.loss_and_grads(mixtral, batch, parallel=MESH)[1])
    assert max(relative_error(shared[name], alone[name]) for name in alone) < 1e-4


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
def test_devices_fit_the_experts_as_well_as_one(mixtral):
    alone = quantized(mixtral, **GRID)
    shared = quantized(mixtral, parallel=MESH, **GRID)
    assert kl_of(shared, mixtral) == pytest.approx(kl_of(alone, mixtral), rel=0.1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_size_gives_experts_a_width_of_their_own_and_tuning_moves_their_scales(tmp_path, mixtral):
    result = quantized(mixtral, bits="auto", average_bits=3.5, method="solve", **GRID)
    grids = grids_of(result)
    assert (
        len({grid for layer, grid in grids.items() if ".experts." in layer})
        == 1
        < len(set(grids.values()))
    )
    tuned = jaxoff.tune(result, Config(data=DATA, e2e_epochs=1), reference=mixtral)
    name = "model.layers.0.block_sparse_moe.experts.3.w2.kernel"
    assert (flatten(tuned)[name].scales != flatten(result)[name].scales).any()
    assert kl_of(tuned, mixtral) < kl_of(result, mixtral)
    assert_same_logits(tuned, stock(jaxoff.export(tuned, tmp_path)))


@pytest.mark.parametrize(
    ("rules", "in_transformers"),
    [
        ({"*.experts.*": {"bits": 3}}, True),
        ({"*.experts.*": "skip"}, True),
        ({"*.self_attn.*": "skip"}, True),
        ({"*.layers.0.*.experts.*": "skip"}, True),
        ({"*.self_attn.*": {"symmetric": False}}, True),
        ({"*.layers.0.*.experts.*": {"bits": 3}}, False),
        ({"*.experts.*": {"symmetric": False}}, False),
    ],
)
def test_rules_for_experts(tmp_path, mixtral, rules, in_transformers):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = rounded(mixtral, bits=4, group_size=32, rules=rules)
        packed = jaxoff.export(result, tmp_path / "packed", "compressed-tensors")
    if in_transformers:
        auto = jaxoff.export(result, tmp_path / "auto")
        assert "quantization_config" in json.loads((auto / "config.json").read_text())
        assert_same_logits(result, stock(auto))
    else:
        with pytest.raises(JaxoffError, match="use --format compressed-tensors"):
            jaxoff.export(result, tmp_path / "auto")
        assert_same_logits(result, stock(jaxoff.export(result, tmp_path / "dense", "dense")))
    assert_same_logits(result, jaxoff_torch.load(packed))
    assert_same_leaves(jaxoff.load(packed), result)
    assert ("Do not load" in (packed / "README.md").read_text()) != in_transformers
    assert any("Do not load" in str(each.message) for each in caught) != in_transformers


def test_a_shared_expert_is_not_taken_for_a_routed_one(tmp_path, folder_of):
    rules = {"*.experts.*": {"bits": 3, "symmetric": True}}
    result = rounded(
        jaxoff.load(folder_of("deepseek_v3")), bits=4, group_size=32, symmetric=False, rules=rules
    )
    assert_same_logits(result, stock(jaxoff.export(result, tmp_path, "compressed-tensors")))


def test_a_rule_for_one_expert_is_refused(mixtral):
    with pytest.raises(JaxoffError, match=r"experts.1.w1 otherwise than .*'\*.experts.\*'"):
        rounded(mixtral, rules={"*.experts.1.*": "skip"})


def test_experts_that_transformers_cannot_unpack_are_still_packed_for_vllm(tmp_path, folder_of):
    result = rounded(jaxoff.load(folder_of("granitemoe")), bits=4, group_size=32)
    with pytest.warns(JaxoffWarning, match="Do not load this model with transformers"):
        jaxoff.export(result, tmp_path, "compressed-tensors")
    assert "model.layers.1.block_sparse_moe.experts.3.gate_proj.weight_packed" in load_file(
        tmp_path / "model.safetensors"
    )
    assert_same_leaves(jaxoff.load(tmp_path), result)
    assert_same_logits(result, jaxoff_torch.load(tmp_path))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_5_moe_text", "granitemoe"])
def test_both_layouts_on_disk(tmp_path, folder_of, family):
    model = stock(folder_of(family))
    model.config.save_pretrained(tmp_path)
    stacked = {name: weight.detach().numpy() for name, weight in model.named_parameters()}
    save_file(stacked, tmp_path / "model.safetensors")
    assert stacked.keys() != load_file(folder_of(family) / "model.safetensors").keys()
    assert_same_leaves(jaxoff.load(tmp_path), jaxoff.load(folder_of(family)))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_in_bf16(folder_of):
    params = jaxoff.load(folder_of("qwen3_5_moe_text"))
    with jax.default_matmul_precision("bfloat16"):
        result = quantized(params, **GRID)
        written = jaxoff.generate(result, TOKENS[0, :4], max_new_tokens=50)
    assert kl_of(result, params) < 0.85 * kl_of(rounded(params, bits=3, group_size=32), params)
    assert written[0] == jaxoff.apply(result, TOKENS[0, :4])[-1].argmax()


@pytest.mark.cpu_devices
def test_a_pipeline_of_banks(mixtral):
    batch = batch_for("mixtral")
    staged = flatten(
        jaxoff.loss_and_grads(mixtral, batch, parallel=Parallel(pipeline=2), offload=IN_BANKS)[1]
    )
    alone = flatten(jaxoff.loss_and_grads(mixtral, batch)[1])
    assert max(relative_error(staged[name], alone[name]) for name in alone) < 1e-4


def test_a_plan_cuts_a_block_that_exceeds_the_card(tmp_path):
    sizes = {
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_hidden_layers": 4,
    }
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "deepseek_v3", "vocab_size": 128, "dtype": "bfloat16"} | sizes)
    )
    cfg = Config(bits=4, data=DATA, offload=Offload(device_memory="24GB", host_memory="64GB"))
    plan = jaxoff.plan(tmp_path, cfg, accelerator=True)
    assert 1 < plan.placement.experts_per_group < 256 and plan.device_bytes <= 24e9
    with pytest.raises(JaxoffError, match="The smallest budget"):
        jaxoff.plan(tmp_path, cfg.override(offload=Offload(device_memory="2GB")), accelerator=True)


def test_a_whole_model_under_jit_and_grad(mixtral):
    result, ids = rounded(mixtral, bits=4, group_size=32), TOKENS[:2, :12]
    dense = jaxoff.dequantize(result)
    assert relative_error(jax.jit(jaxoff.apply)(result, ids), jaxoff.apply(dense, ids)) < 1e-5

    def loss(table, tree):
        return (
            jaxoff.apply(tree.with_leaves({"model.embed_tokens.embedding": table}), ids) ** 2
        ).mean()

    table = flatten(mixtral)["model.embed_tokens.embedding"]
    assert any(map(is_quantized, flatten(result).values()))
    assert relative_error(*(jax.grad(loss)(table, tree) for tree in (result, dense))) < 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_each_token_reaches_each_of_its_experts_once(seed):
    from jaxoff.models.parts.dispatch import add_expert_outputs

    generator = np.random.default_rng(seed)
    weights, rows = (
        generator.normal(size=(5, 3, 2)).astype(np.float32),
        generator.normal(size=(37, 3)).astype(np.float32),
    )
    shares = generator.permutation([0, 0.1, 0.3, 0.7, 1])[:, None]  # no tile, part of one, and many
    gates = (generator.random((5, 37)) * (generator.random((5, 37)) < shares)).astype(np.float32)

    def tiled(weights, rows):
        return add_expert_outputs(
            lambda w, x, g: g[:, None] * (x @ w),
            8,
            np.ones((37, 2), np.float32),
            weights,
            rows,
            gates,
        )

    def plain(weights, rows):
        return 1 + jax.numpy.einsum("et,ti,eio->to", gates, rows, weights)

    (actual, back), (expected, plain_back) = (
        jax.vjp(jax.jit(each), weights, rows) for each in (tiled, plain)
    )
    for left, right in zip(
        (actual, *back(expected)), (expected, *plain_back(expected)), strict=True
    ):
        assert relative_error(left, right) < 1e-5
