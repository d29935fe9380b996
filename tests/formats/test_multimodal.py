"""Checkpoints with more than a language model: other towers, and layers that predict further
tokens.
"""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError
from jaxoff.jobs.engines import torch_engine_for
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    case,
    edit_json,
    randomized,
    rounded,
    stock,
    tiny_config,
    tiny_model,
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
_IDEFICS3 = {"vision_config": _VISION | _PATCHES, "image_token_id": 2, "pad_token_id": 0}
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
    "idefics3": ("llama", _IDEFICS3),
    "smolvlm": ("llama", _IDEFICS3 | {"tie_word_embeddings": True}),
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


def save_multimodal(folder, kind, text_family=None, **text_settings):
    family, settings = TOWERS[kind]
    text_config = tiny_config(text_family or family, **text_settings).to_dict()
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
    return of_towers(load_file(folder / "model.safetensors"))


def of_towers(tensors):
    return {
        name: each
        for name, each in tensors.items()
        if not re.search("language_model|text_model|lm_head", name)
    }


@pytest.mark.parametrize(
    "kind", [case(kind, in_ci=kind not in ("qwen3_5_moe", "smolvlm")) for kind in TOWERS]
)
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

    towers = of_towers(original.state_dict())
    for model in (stock(out, AUTO), jaxoff_torch.load(out), jaxoff_torch.to_torch(result)):
        assert type(model) is type(original)
        assert_same_logits(result, model, input_ids=ids)
        assert all(torch.equal(model.state_dict()[name], each) for name, each in towers.items())


@pytest.mark.parametrize("kind", [case(kind, in_ci=kind == "gemma3") for kind in TOWERS])
def test_transformers_rounds_the_language_models_cache_by_our_scales(tmp_path, kind):
    unshared = {"num_kv_shared_layers": 0, "attention_k_eq_v": True} if kind == "gemma4" else {}
    source = save_multimodal(tmp_path / "source", kind, **unshared)
    ids = torch.tensor(TOKENS[:8, :4])  # A block with a window keeps no more.
    result = rounded(jaxoff.load(source), bits=8, kv_cache_bits=8, data=ids.numpy())
    out = jaxoff.export(result, tmp_path / "out", "compressed-tensors")
    model, faults = AUTO.from_pretrained(out, output_loading_info=True)
    assert not any(faults.values()), faults

    with_scales = {name: x for name, x in model.named_modules() if hasattr(x, "k_scale")}
    assert with_scales
    assert not of_towers(with_scales)
    exact = jaxoff_torch.to_torch(result)(ids, use_cache=True)
    cache = model(ids, use_cache=True).past_key_values
    for attention in with_scales.values():
        for scale, part in ((attention.k_scale, "keys"), (attention.v_scale, "values")):
            peak = getattr(exact.past_key_values.layers[attention.layer_idx], part).abs().max()
            assert scale.item() == pytest.approx(peak.item() / 448, rel=1e-3)
            codes = getattr(cache.layers[attention.layer_idx], part) / scale
            torch.testing.assert_close(codes, codes.to(torch.float8_e4m3fn).float())

    again = jaxoff.load(jaxoff.save(jaxoff.load(out), tmp_path / "saved"))
    jaxoff.export(again, tmp_path / "again", "compressed-tensors")
    for name in ("model.safetensors", "config.json"):
        assert (tmp_path / "again" / name).read_bytes() == (out / name).read_bytes()
    dense = load_file(jaxoff.export(again, tmp_path / "dense", "dense") / "model.safetensors")
    assert not any(name.endswith(("k_scale", "v_scale")) for name in dense)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_gemma_4s_language_model_alone_loads_with_cache_scales_too(tmp_path):
    params = jaxoff_torch.from_torch(tiny_model("gemma4_text", num_kv_shared_layers=0))
    out = jaxoff.export(rounded(params, bits=8, kv_cache_bits=8, data=TOKENS[:4]), tmp_path)
    stored = load_file(out / "model.safetensors")["model.layers.2.self_attn.k_scale"]
    assert stock(out).model.layers[2].self_attn.k_scale.item() == stored.item()
    assert jaxoff.load(out).architecture == params.architecture


def test_only_a_built_in_class_and_language_model_stay_out_of_pytorch(tmp_path):
    source = save_multimodal(tmp_path, "idefics3")
    config = json.loads((source / "config.json").read_text())
    assert torch_engine_for(source, jaxoff.Config()) is None
    other_text = {"text_config": config["text_config"] | {"model_type": "olmo2"}}
    for changes in (other_text, {"architectures": ["Idefics3Model"]}):
        edit_json(source / "config.json", **config | changes)
        assert torch_engine_for(source, jaxoff.Config()).__name__ == "jaxoff_torch.engine"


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
