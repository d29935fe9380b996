"""Checkpoints with more than a language model: other towers, and layers that predict further
tokens.
"""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    case,
    randomized,
    rounded,
    stock,
    tiny_config,
    tiny_tokenizer,
)

AUTO = transformers.AutoModelForImageTextToText
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_PATCHES = {"image_size": 8, "patch_size": 4}
_QWEN = {
    "vision_config": {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "out_hidden_size": 64,
        "patch_size": 2,
        "num_position_embeddings": 4,
    }
}
TOWERS = {
    "gemma3": ("gemma3_text", {"vision_config": _VISION | _PATCHES, "mm_tokens_per_image": 4}),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": _VISION
            | {
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 2,
                "position_embedding_size": 4,
            }
        },
    ),
    "mistral3": (
        "ministral3",
        {
            "vision_config": _VISION | _PATCHES | {"model_type": "pixtral", "head_dim": 16},
            "image_token_index": 2,
            "tie_word_embeddings": False,
        },
    ),
    "qwen3_5": ("qwen3_5_text", _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe_text", _QWEN),
}
PROCESSOR = b'{"image_processor_type": "SomeImageProcessor"}'


def save_multimodal(folder, kind, text_family=None):
    family, settings = TOWERS[kind]
    text_config = tiny_config(text_family or family).to_dict()
    torch.manual_seed(0)
    randomized(
        AUTO.from_config(
            transformers.AutoConfig.for_model(kind, text_config=text_config, **settings)
        )
    ).save_pretrained(folder)
    tiny_tokenizer(family).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_bytes(PROCESSOR)
    return folder


def add_tensors(folder, tensors):
    save_file(
        load_file(folder / "model.safetensors") | tensors,
        folder / "model.safetensors",
        {"format": "pt"},
    )


def others_in(folder):
    tensors = load_file(folder / "model.safetensors")
    return {
        name: each
        for name, each in tensors.items()
        if "language_model" not in name and "lm_head" not in name
    }


@pytest.mark.parametrize("kind", [case(kind, in_ci=kind != "qwen3_5_moe") for kind in TOWERS])
def test_the_language_model_is_quantized_and_the_rest_is_carried(tmp_path, kind):
    source = save_multimodal(tmp_path / "source", kind)
    if kind.startswith("qwen"):
        add_tensors(source, {"mtp.fc.weight": np.ones((4, 8), np.float32)})
    params, original, ids = jaxoff.load(source), stock(source, AUTO), TOKENS[:2, :12]
    assert_same_logits(params, original, input_ids=ids)
    assert_same_leaves(jaxoff_torch.from_torch(original), params)

    result = rounded(params, bits=4, group_size=32)
    out = jaxoff.export(jaxoff.load(jaxoff.save(result, tmp_path / "checkpoint")), tmp_path / "out")
    assert (
        json.loads((out / "config.json").read_text())["quantization_config"]["format"]
        == "pack-quantized"
    )
    assert len(others_in(source)) > 4
    assert_same_leaves(others_in(out), others_in(source))
    assert (out / "preprocessor_config.json").read_bytes() == PROCESSOR
    assert "AutoModelForImageTextToText" in (out / "README.md").read_text()
    assert_same_leaves(jaxoff.load(out), result)
    planned = jaxoff.plan(source, jaxoff.Config(bits=4, group_size=32, method="rtn")).output_bytes
    assert planned == sum(each.nbytes for each in load_file(out / "model.safetensors").values())

    towers = {
        name: each
        for name, each in original.state_dict().items()
        if "language_model" not in name and "lm_head" not in name
    }
    for model in (stock(out, AUTO), jaxoff_torch.load(out), jaxoff_torch.to_torch(result)):
        assert type(model) is type(original)
        assert_same_logits(result, model, input_ids=ids)
        assert all(torch.equal(model.state_dict()[name], each) for name, each in towers.items())


def test_gptq_would_lose_a_tower_and_refuses_it(tmp_path):
    params = jaxoff.load(save_multimodal(tmp_path, "mistral3", "mistral"))
    with pytest.raises(JaxoffError, match="other towers"):
        rounded(params, format="gptq")


def test_an_adapter_on_the_language_model_is_merged(tmp_path):
    import peft

    source = save_multimodal(tmp_path / "source", "gemma3")
    targets = r".*language_model.*\.(q|down)_proj"
    model = peft.get_peft_model(
        stock(source, AUTO), peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "adapter")
    merged = jaxoff.load(source, adapter=tmp_path / "adapter")
    assert_same_logits(merged, model, input_ids=TOKENS[:2, :12])
    assert_same_leaves(others_in(jaxoff.export(merged, tmp_path / "out")), others_in(source))


def test_a_prediction_layer_is_carried_and_a_block_too_many_is_refused(tmp_path, folder_of):
    source = shutil.copytree(folder_of("deepseek_v3"), tmp_path / "source")
    extra = {"model.layers.2.self_attn.o_proj.weight": np.ones((4, 8), np.float32)}
    add_tensors(source, extra)
    result = rounded(jaxoff.load(source), bits=4, group_size=32)
    out = jaxoff.export(result, tmp_path / "out")
    assert_same_leaves({name: load_file(out / "model.safetensors")[name] for name in extra}, extra)
    assert_same_logits(result, jaxoff_torch.load(out))
    add_tensors(source, {"model.layers.3.self_attn.o_proj.weight": np.ones((4, 8), np.float32)})
    with pytest.raises(JaxoffError, match="unexpected model.layers.3"):
        jaxoff.load(source)
