import fractions
import subprocess
import sys

import pytest
import torch
import transformers

import jaxoff
import jaxoff_torch
from jaxoff_torch import from_torch, to_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    edit_json,
    rounded,
    tiny_model,
    tiny_tokenizer,
)


def assert_same_state(actual, expected):
    assert actual.state_dict().keys() == expected.state_dict().keys()
    for name, tensor in expected.state_dict().items():
        assert actual.state_dict()[name].dtype == tensor.dtype
        assert torch.equal(actual.state_dict()[name], tensor)


def is_tied(model):
    return model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [True, False])
def test_the_round_trip_is_bit_exact(family, dtype, tied):
    model = tiny_model(family, tie_word_embeddings=tied)
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    params = from_torch(model.to(dtype))
    back = to_torch(params)
    assert_same_state(back, model)
    assert is_tied(back) == tied == ("lm_head" not in params)
    assert_same_logits(params, back.float())


def test_mixed_precision_survives():
    model = tiny_model("llama")
    model.model.embed_tokens.bfloat16()
    assert_same_state(to_torch(from_torch(model)), model)


def test_weights_come_in_without_a_copy_and_go_out_with_one():
    model = tiny_model("llama").bfloat16()
    params = from_torch(model)
    address = params["model"]["norm"]["scale"].ctypes.data
    assert (
        address
        == model.model.norm.weight.data_ptr()
        != to_torch(params).model.norm.weight.data_ptr()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantized_model_goes_back(family):
    params = rounded(from_torch(tiny_model(family), tiny_tokenizer(family)), bits=4)
    assert_same_logits(params, to_torch(params))
    assert params.tokenizer("ab").input_ids == tiny_tokenizer(family)("ab").input_ids


def test_pytorch_model_bin(tmp_path, folder_of):
    model = tiny_model("gpt2")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_leaves(jaxoff.load(tmp_path), jaxoff.load(folder_of("gpt2")))

    torch.save(
        model.state_dict() | {"extra": fractions.Fraction(1, 3)}, tmp_path / "pytorch_model.bin"
    )
    with pytest.raises(jaxoff.JaxoffError, match="never unpickled"):
        jaxoff.load(tmp_path)


def test_modules_without_usable_weights_are_refused():
    with pytest.raises(jaxoff.JaxoffError, match="transformers model"):
        from_torch(torch.nn.Linear(2, 2))
    with pytest.raises(jaxoff.JaxoffError, match="meta device"):
        from_torch(tiny_model("llama").to("meta"))


@pytest.mark.filterwarnings("ignore:The rules give")
@pytest.mark.parametrize(
    ("family", "format", "settings"),
    [
        (
            "llama",
            "auto",
            {
                "bits": 3,
                "symmetric": False,
                "rules": [("*.0.*.o_proj", {"bits": 7}), ("*.1.*.up*", "skip")],
            },
        ),
        ("llama", "dense", {"bits": 4, "embedding_bits": 4}),
        ("qwen2", "gptq", {"bits": 2, "symmetric": False}),
        ("qwen3", "auto", {"bits": 5}),
        ("gpt2", "gptq", {"bits": 3}),
        ("t5", "auto", {"bits": 6, "symmetric": False}),
    ],
)
def test_load_keeps_every_export_packed(tmp_path, folder_of, family, format, settings):
    params = rounded(jaxoff.load(folder_of(family)), format=format, **settings)
    model = jaxoff_torch.load(jaxoff.export(params, tmp_path, format, shard_bytes=50_000))
    assert_same_logits(params, model)
    model.generate(torch.tensor(TOKENS[:1]), max_new_tokens=2)
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert format == "dense" or held < 1.1 * params.nbytes


def test_load_refuses_a_model_that_is_not_whole(tmp_path, llama):
    folder = jaxoff.export(rounded(llama, bits=4), tmp_path)
    with pytest.raises(jaxoff.JaxoffError, match="as random ones"):
        jaxoff_torch.load(folder).save_pretrained(tmp_path / "again")
    for changes in (
        {"num_hidden_layers": 3},
        {"num_hidden_layers": 1},
        {"num_hidden_layers": 2, "intermediate_size": 64},
    ):
        edit_json(folder / "config.json", **changes)
        with pytest.raises(jaxoff.JaxoffError, match="do not match its config"):
            jaxoff_torch.load(folder)


def test_a_config_that_transformers_refuses_is_a_plain_error(tmp_path, llama):
    edit_json(jaxoff.export(llama, tmp_path) / "config.json", initializer_range="small")
    for read in (jaxoff_torch.load, lambda folder: to_torch(jaxoff.load(folder))):
        with pytest.raises(jaxoff.JaxoffError, match="initializer_range"):
            read(tmp_path)


@pytest.mark.slow
def test_load_imports_no_jax(tmp_path, llama):
    jaxoff.export(rounded(llama, bits=4), tmp_path)
    script = (
        "import sys; sys.modules['jax'] = None; import jaxoff_torch; "
        "print(jaxoff_torch.load(sys.argv[1]))"
    )
    assert "PackedLinear" in subprocess.check_output(
        [sys.executable, "-c", script, tmp_path], text=True
    )


def test_a_class_of_the_checkpoints_own_code_is_refused(folder_of, llama):
    own = type("Own", (transformers.LlamaForCausalLM,), {})
    model = own.from_pretrained(folder_of("llama"))
    own.__module__ = "transformers_modules.someone.modeling_own"
    model.config.auto_map = {"AutoModelForCausalLM": "modeling_own.Own"}
    with pytest.raises(jaxoff.JaxoffError, match="code of its own.*ignore_code=True"):
        from_torch(model)
    assert_same_leaves(from_torch(model, ignore_code=True), llama)
