"""Sources in FP8 and MXFP4, beside what PyTorch and transformers make of their bytes."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxoff
from jaxoff import JaxoffError
from jaxoff.models.names import flatten
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    edit_json,
    quantized,
    relative_error,
    rounded,
    stock,
)

# It divides few sizes.
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [24, 24]}
_FLOAT8 = {
    "targets": ["Linear"],
    "weights": {"type": "float", "num_bits": 8, "strategy": "channel"},
}
CHANNELS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": _FLOAT8},
}
PER_TENSOR = {"quant_method": "fp8", "activation_scheme": "static"}


def rewrite(source, folder, tensors, **config):
    shutil.copytree(source, folder)
    save_file(
        {name: each.contiguous() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )
    edit_json(folder / "config.json", **config)
    return folder


def as_fp8(source, root, quantization, tensors=None):
    """The model in FP8, and the same values in float32."""
    dense = tensors or load_file(source / "model.safetensors")
    stored, block = dict(dense), quantization.get("weight_block_size", [0])[0]
    for name, weight in dense.items():
        if "_proj" not in name or "bias" in name:
            continue
        *experts, rows, columns = weight.shape
        shape = (
            (*experts, -(-rows // block), -(-columns // block))
            if block
            else (rows, 1)
            if quantization is CHANNELS
            else ()
        )
        spread = scales = (1 + torch.rand(shape)) / 500
        if block:
            spread = scales.repeat_interleave(block, -2).repeat_interleave(block, -1)[
                ..., :rows, :columns
            ]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored[name + ("_scale" if quantization is CHANNELS else "_scale_inv")] = scales
        stored |= (
            {name.replace(".weight", ".activation_scale"): torch.ones(())}
            if quantization is PER_TENSOR
            else {}
        )
        dense[name] = stored[name].float() * spread
    return rewrite(source, root / "fp8", stored, quantization_config=quantization), rewrite(
        source, root / "dense", dense
    )


@pytest.mark.parametrize("quantization", [BLOCKS, CHANNELS, PER_TENSOR])
def test_fp8_stays_mapped_and_gives_its_values(tmp_path, folder_of, quantization):
    fp8, dense = as_fp8(folder_of("deepseek_v3"), tmp_path, quantization)
    params = jaxoff.load(fp8)
    assert not flatten(params)["model.layers.1.mlp.experts.3.up_proj.kernel"].codes.flags.writeable
    assert_same_leaves(jaxoff.dequantize(params), jaxoff.load(dense))


def test_stacked_experts_in_fp8(tmp_path, folder_of):
    tensors = {name: each.data for name, each in stock(folder_of("qwen3_moe")).named_parameters()}
    fp8, dense = as_fp8(
        folder_of("qwen3_moe"), tmp_path, BLOCKS | {"weight_block_size": [16, 16]}, tensors
    )
    assert_same_leaves(jaxoff.dequantize(jaxoff.load(fp8)), jaxoff.load(dense))


def test_fp8_means_what_it_does_in_transformers(tmp_path, folder_of):
    fp8, _ = as_fp8(folder_of("qwen3_moe"), tmp_path, BLOCKS | {"weight_block_size": [16, 16]})
    assert_same_logits(jaxoff.load(fp8), stock(fp8))  # on a CPU, it decodes the weights as it loads


def test_an_fp8_source_is_quantized_as_its_values_are(tmp_path, folder_of):
    tensors = load_file(folder_of("deepseek_v3") / "model.safetensors") | {
        "model.layers.2.eh_proj.weight": torch.randn(8, 8) / 10
    }
    fp8, dense = as_fp8(folder_of("deepseek_v3"), tmp_path, BLOCKS, tensors)
    settings = {"bits": 4, "group_size": 32, "rules": {"*.o_proj": "skip"}}
    outs = [
        jaxoff.export(rounded(jaxoff.load(each), **settings), tmp_path / f"{each.name}-out")
        for each in (fp8, dense)
    ]
    assert (outs[0] / "model.safetensors").read_bytes() == (
        outs[1] / "model.safetensors"
    ).read_bytes()
    assert_same_logits(
        jaxoff.load(fp8), stock(jaxoff.export(jaxoff.load(fp8), tmp_path / "decoded"))
    )
    planned = jaxoff.plan(fp8, jaxoff.Config(**settings)).output_bytes
    assert planned == sum(each.nbytes for each in load_file(outs[0] / "model.safetensors").values())


def test_the_solve_of_an_fp8_source(tmp_path, folder_of):
    results = [
        quantized(jaxoff.load(each), method="solve")
        for each in as_fp8(folder_of("llama"), tmp_path, BLOCKS)
    ]
    assert_same_leaves(*results)


@pytest.mark.cpu_devices
def test_fp8_in_a_fused_layer_on_several_devices(tmp_path, folder_of):
    fp8, dense = map(
        jaxoff.load, as_fp8(folder_of("phi3"), tmp_path, BLOCKS | {"weight_block_size": [50, 50]})
    )
    shared = jaxoff.apply(fp8, TOKENS[:2, :12], parallel=jaxoff.Parallel(tensor=2))
    assert relative_error(shared, jaxoff.apply(dense, TOKENS[:2, :12])) < 1e-5


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path, folder_of):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = load_file(folder_of("gpt_oss") / "model.safetensors")
    stored = dict(dense)
    for name in [name for name in dense if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, rows, columns = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(
            256, (experts, columns, rows // 32, 16), dtype=torch.uint8
        )
        scales = stored[f"{name}_scales"] = torch.randint(
            120, 123, blocks.shape[:-1], dtype=torch.uint8
        )
        dense[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    params = jaxoff.load(
        rewrite(
            folder_of("gpt_oss"),
            tmp_path / "mxfp4",
            stored,
            quantization_config={"quant_method": "mxfp4"},
        )
    )
    expected = rewrite(folder_of("gpt_oss"), tmp_path / "dense", dense)
    assert_same_logits(params, stock(expected))
    assert_same_leaves(
        *(rounded(each, bits=3, format="dense") for each in (params, jaxoff.load(expected)))
    )
    assert_same_leaves(jaxoff.load(jaxoff.save(params, tmp_path / "checkpoint")), params)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, name: tensors.pop(f"{name}_scale_inv"), "lacks .*q_proj.weight_scale_inv"),
        (
            lambda tensors, name: tensors.update({f"{name}_scale_inv": torch.ones(2, 2)}),
            r"its scales are \[2, 2\]",
        ),
        (
            lambda tensors, name: tensors[name].view(torch.uint8)[3].fill_(0xFF),
            "q_proj.kernel holds NaN",
        ),
        (
            lambda tensors, name: tensors[f"{name}_scale_inv"].fill_(np.inf),
            "q_proj.kernel holds NaN",
        ),
    ],
)
def test_damaged_fp8_is_refused(tmp_path, folder_of, damage, message):
    fp8, _ = as_fp8(folder_of("llama"), tmp_path, BLOCKS)
    damage(
        tensors := load_file(fp8 / "model.safetensors"), "model.layers.1.self_attn.q_proj.weight"
    )
    with pytest.raises(JaxoffError, match=message):
        rounded(jaxoff.load(rewrite(fp8, tmp_path / "damaged", tensors)))
