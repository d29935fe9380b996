"""What can be quantized beside the blocks' weights."""

import jax
import numpy as np
import pytest
import transformers

import jaxoff
import jaxoff_torch
from jaxoff import JaxoffError, Parallel
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    quantized,
    relative_error,
    rounded,
    tiny_model,
    torch_logits,
)

W8A8 = {"bits": 8, "symmetric": True, "activation_bits": 8}


def test_w8a8_smooths_outliers_and_transformers_computes_the_same(tmp_path):
    model = tiny_model("llama")
    for block in model.model.layers:
        block.post_attention_layernorm.weight.data[3] *= 100
        for layer in (block.mlp.gate_proj, block.mlp.up_proj):
            layer.weight.data[:, 3] /= 100
    params = from_torch(model)
    fitted, plain = quantized(params, **W8A8), quantized(params, **W8A8, method="rtn")
    assert fitted.report.held_out_kl < plain.report.held_out_kl / 5

    stock = transformers.AutoModelForCausalLM.from_pretrained(
        jaxoff.export(plain, tmp_path / "plain")
    )
    for model in (stock, jaxoff_torch.load(tmp_path / "plain")):
        expected = torch_logits(model, input_ids=TOKENS[:, :1])
        ours, weights_only = (
            np.abs(jaxoff.apply(each, TOKENS[:, :1]) - expected).max(axis=(1, 2))
            for each in (plain, jaxoff.dequantize(plain))
        )
        # A negative peak lies just between two levels, so the last bit of a float sends some tokens
        # another way.
        assert (ours < 1e-4).mean() > 0.25
        assert ours.max() < weights_only.max()
        assert weights_only.min() > 1e-3
    for write in (jaxoff.export, jaxoff.save):
        assert_same_leaves(jaxoff.load(write(fitted, tmp_path / write.__name__)), fitted)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.cpu_devices
def test_quantized_tables_work_in_every_walk(tmp_path, tied):
    source = from_torch(tiny_model("llama", tie_word_embeddings=tied))
    params = quantized(source, embedding_bits=4, format="dense", method="solve")
    assert params["model"]["embed_tokens"]["embedding"].bits == 4
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        jaxoff.export(params, tmp_path / "dense", "dense")
    )
    assert_same_logits(params, stock)
    assert_same_logits(
        jaxoff.load(jaxoff.save(params, tmp_path / "saved"), parallel=Parallel(tensor=2)), stock
    )
    assert (
        relative_error(
            jax.jit(jaxoff.apply)(params, TOKENS[:2, :12]), jaxoff.apply(params, TOKENS[:2, :12])
        )
        < 1e-5
    )
    ours, expected = (
        flatten(jaxoff.loss_and_grads(each, {"input_ids": TOKENS[:2, :12]})[1])
        for each in (params, jaxoff.dequantize(params))
    )
    assert all(relative_error(ours[name], expected[name]) < 1e-5 for name in params.chain.tables)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"activation_bits": 8, "bits": 4}, "needs symmetric 8-bit weights"),
        ("llama", {"activation_bits": 8, "format": "gptq"}, "quantized activations"),
        ("t5", {"activation_bits": 8}, "without its quantized activations"),
        ("gpt2", {"activation_bits": 8}, "No format holds"),
        ("llama", {"embedding_bits": 8}, "cannot hold a quantized embedding"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(folder_of, family, settings, message):
    with pytest.raises(JaxoffError, match=message):
        rounded(jaxoff.load(folder_of(family)), **settings)
