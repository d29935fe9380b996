"""FP8, FP4 and NF4 exports, beside stock transformers, compressed-tensors' own presets, and
bitsandbytes.
"""

import json
from contextlib import suppress

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jaxoff
from jaxoff import Config, JaxoffError
from jaxoff.models.names import flatten
from tests.tiny import (
    EXHAUSTIVE,
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    case,
    relative_error,
    save_tiny,
    stock,
    torch_logits,
)

INPUTS = {"input_ids": TOKENS[:2, :12]}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its layers have whole blocks of 128 inputs, and some have only part of a block of outputs."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    return jaxoff.load(save_tiny(tmp_path_factory.mktemp("wide"), "llama", **sizes))


def in_float32(folder):
    """The first pass unpacks FP4, always into bfloat16. That holds our weights exactly, and is then
    cast.
    """
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with suppress(RuntimeError):
        torch_logits(model, **INPUTS)
    return torch.nn.Module.float(model)


def by_recipe(params, name, **changes):
    return jaxoff.quantize(params, Config.from_recipe(name, **{"method": "rtn"} | changes))


@pytest.mark.parametrize(
    "recipe", ["FP8_DYNAMIC", "FP8_BLOCK", case("NVFP4A16", in_ci=False), "NVFP4", "MXFP4"]
)
def test_transformers_gives_our_logits_under_the_preset_of_that_name(tmp_path, wide, recipe):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    ours = by_recipe(wide, recipe.lower(), **({"data": TOKENS[:4]} if recipe == "NVFP4" else {}))
    folder = jaxoff.export(ours, tmp_path / "out")
    written = json.loads((folder / "config.json").read_text())["quantization_config"]
    (scheme,), preset = (
        QuantizationConfig(**written).config_groups.values(),
        preset_name_to_scheme(recipe, ["Linear"]),
    )
    for role in ("weights", "input_activations"):
        own, theirs = (getattr(each, role) for each in (scheme, preset))
        assert (own and own.model_dump(exclude={"observer", "zp_dtype"})) == (
            theirs and theirs.model_dump(exclude={"observer", "zp_dtype"})
        )
    assert_same_leaves(jaxoff.load(folder), ours)

    model = stock(folder)
    # As it is loaded it computes in bfloat16, whose noise tips the rounding of activations.
    if "FP4" in recipe:
        assert_same_logits(ours, model, 0.05 if recipe.endswith("A16") else 0.6, **INPUTS)
        model = in_float32(folder)
    assert_same_logits(ours, model, **INPUTS)
    if recipe != "NVFP4A16":
        assert (
            relative_error(
                jaxoff.apply(jaxoff.dequantize(ours), **INPUTS), torch_logits(model, **INPUTS)
            )
            > 5e-3
        )


def test_nvfp4s_static_scales_cover_pytorchs_activations_and_fused_layers_share_theirs(
    tmp_path, wide
):
    leaves = flatten(wide)
    louder = {
        name: 9 * leaf
        for name, leaf in leaves.items()
        if name.endswith(("k_proj.kernel", "up_proj.kernel"))
    }
    source = wide.with_leaves(louder)
    ours = by_recipe(source, "NVFP4", data=TOKENS[:4], kv_cache_bits=8)
    folder = jaxoff.export(ours, tmp_path / "out")
    tensors = {
        name.removeprefix("model.layers.0."): each
        for name, each in load_file(folder / "model.safetensors").items()
    }
    for fused in (
        ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ["mlp.gate_proj", "mlp.up_proj"],
    ):
        for part in ("weight_global_scale", "input_global_scale"):
            assert len({tensors[f"{layer}.{part}"].item() for layer in fused}) == 1
    # A quiet layer must survive the scale of the loud one that it is fused with.
    for quiet in ("self_attn.q_proj", "mlp.gate_proj"):
        name = f"model.layers.0.{quiet}.kernel"
        assert relative_error(flatten(ours)[name].dequantize(), flatten(source)[name]) < 0.17

    model, peaks = stock(jaxoff.export(ours, tmp_path / "dense", "dense")), {}
    for name, layer in model.model.layers[0].named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, inputs, name=name: peaks.update({name: inputs[0].abs().max()})
            )
    cache = model(torch.tensor(TOKENS[:4])).past_key_values.layers[0]
    assert len(peaks) == 7
    for name, peak in peaks.items():
        assert 0.15 < peak * tensors[f"{name}.input_global_scale"] / (448 * 6) < 0.75
    for letter, states in (("k", cache.keys), ("v", cache.values)):
        assert tensors[f"self_attn.{letter}_scale"].item() == pytest.approx(
            states.abs().max().item() / 448, rel=0.15
        )

    assert not any(
        name.endswith("_scale") for name in load_file(tmp_path / "dense" / "model.safetensors")
    )
    assert (
        stock(folder).model.layers[0].self_attn.k_scale.item()
        == tensors["self_attn.k_scale"].bfloat16().item()
    )
    again = jaxoff.export(
        jaxoff.load(jaxoff.save(jaxoff.load(folder), tmp_path / "saved")), tmp_path / "again"
    )
    for name in ("model.safetensors", "config.json"):
        assert (again / name).read_bytes() == (folder / name).read_bytes()


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=EXHAUSTIVE)])
def test_bitsandbytes_runs_our_nf4_codes(tmp_path, wide, folder_of, family):
    import bitsandbytes

    source, skipped = (
        (wide, "*.o_proj")
        if family == "llama"
        else (jaxoff.load(folder_of(family)), "*.mlp.c_proj")
    )
    ours = jaxoff.quantize(source, Config(grid="nf4", method="rtn", rules=[(skipped, "skip")]))
    folder = jaxoff.export(ours, tmp_path / "out")
    assert_same_leaves(jaxoff.load(folder), ours)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu")
    layers = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, bitsandbytes.nn.Linear4bit)
    }
    assert len(layers) == 6
    for name, layer in layers.items():
        theirs = bitsandbytes.functional.dequantize_4bit(
            layer.weight.data, layer.weight.quant_state
        )
        np.testing.assert_allclose(
            theirs.T, flatten(ours)[f"{name}.kernel"].dequantize(), rtol=1e-6
        )
    assert_same_logits(ours, model, 2e-2, **INPUTS)  # on some CPUs it multiplies in bfloat16


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:Do not load")
@pytest.mark.parametrize("recipe", ["NVFP4", "MXFP4A16", "FP8_DYNAMIC"])
def test_experts_on_float_grids_are_read_back(tmp_path, folder_of, recipe):
    ours = by_recipe(jaxoff.load(folder_of("qwen3_moe")), recipe, data=TOKENS, method="solve")
    assert_same_leaves(
        jaxoff.load(jaxoff.export(ours, tmp_path / "out", "compressed-tensors")), ours
    )


@pytest.mark.filterwarnings("ignore:export will need a format")
@pytest.mark.parametrize(
    ("settings", "is_packed"),
    [
        ({"grid": "nvfp4"}, False),
        pytest.param({"grid": "mxfp4"}, True, marks=EXHAUSTIVE),
        pytest.param({"grid": "fp8"}, True, marks=EXHAUSTIVE),
        pytest.param({"grid": "fp8", "group_size": 128}, False, marks=EXHAUSTIVE),
    ],
)
def test_experts_on_float_grids_are_packed_only_where_transformers_reads_them_rightly(
    tmp_path, settings, is_packed
):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    sizes |= {"head_dim": 32, "num_key_value_heads": 4}
    sizes |= {"num_hidden_layers": 1, "mlp_only_layers": []}
    source = jaxoff.load(save_tiny(tmp_path / "source", "qwen3_moe", **sizes))
    ours = jaxoff.quantize(source, Config(method="rtn", **settings))
    if not is_packed:
        with pytest.raises(JaxoffError, match="use --format compressed-tensors"):
            jaxoff.export(ours, tmp_path / "out")
    folder = jaxoff.export(ours, tmp_path / "out", "auto" if is_packed else "dense")
    assert_same_logits(ours, in_float32(folder), **INPUTS)
    assert ("quantization_config" in json.loads((folder / "config.json").read_text())) == is_packed


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grid": "q4_k"}, "multiple of 256 inputs, and model.layers.0.self_attn.q_proj has 64"),
        ({"grid": "nvfp4", "bits": 8}, "bits is 8, and the grid nvfp4 has 4"),
        ({"grid": "fp8", "group_size": 32}, "has 'channel' or 128"),
        ({"grid": "mxfp4", "symmetric": False}, "symmetric is False"),
        ({"grid": "mxfp4", "activation_bits": 8}, "does not go with a layer on the grid mxfp4"),
        ({"grid": "fp8", "format": "gptq"}, "cannot hold the grid 'fp8'"),
        ({"grid": "fp8", "max_size": "1GB"}, "max_size is for the grid 'int'"),
        (
            {"grid": "fp8", "kv_cache_bits": 8, "format": "dense"},
            "needs the format 'compressed-tensors'",
        ),
        ({"recipe": "Q4_K_M", "bits": 4}, "chooses each layer's grid, and bits is given too"),
        ({"rules": [("*", {"grid": "q7_k"})]}, "grid is 'q7_k'; expected one of"),
    ],
)
def test_settings_that_do_not_go_together_are_refused_before_the_work(llama, settings, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.plan(llama, Config(**settings))
