import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import jaxoff
from jaxoff import JaxoffError, Offload, OffloadContext
from jaxoff.models.families import architecture_for
from jaxoff.models.names import flatten, nest, torch_name
from jaxoff.planning.footprint import Footprint
from jaxoff.runtime import backward, objectives
from jaxoff.runtime.machine import Machine
from jaxoff_torch import from_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    VOCABULARY,
    assert_same_leaves,
    batch_for,
    inputs_for,
    relative_error,
    rounded,
    tiny_model,
)

STREAMED = Offload(weights="host", activations="host")


def torch_gradients(model, params, *batches):
    for batch in batches:
        loss = model(**{name: torch.tensor(value) for name, value in batch.items()}).loss
        loss.backward()
    architecture = params.architecture
    gradients = {
        name: model.get_parameter(torch_name(name)).grad for name in architecture.chain.shapes
    }
    return loss.item(), {
        name: grad.T if architecture.names.is_transposed(name) else grad
        for name, grad in gradients.items()
    }


def assert_close(actual, expected):
    assert actual.keys() == expected.keys()
    for name, gradient in actual.items():
        assert gradient.dtype == np.float32
        assert relative_error(gradient, expected[name]) < 1e-4, name


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_pytorchs_at_every_split(family):
    model = tiny_model(family)
    params, batch = from_torch(model), batch_for(family)
    expected_loss, expected = torch_gradients(model, params, batch)
    for offload in (
        STREAMED,
        Offload(blocks_per_group=2),
        Offload(activations="disk", prefetch=False),
    ):
        loss, gradients = jaxoff.loss_and_grads(params, batch, offload=offload)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        assert jax.tree.structure(gradients) == jax.tree.structure(params)
        assert_close(flatten(gradients), expected)
    with OffloadContext(params, cut := {}, quant_flag=True, no_split_module_classes=[]) as context:
        context.backward(batch)
    assert_close(cut, expected)


@pytest.mark.parametrize("keep_logits", [True, False])
def test_a_tied_head_in_several_pieces(monkeypatch, keep_logits):
    monkeypatch.setattr(objectives, "KEPT_LOGITS_BYTES", 2**30 * keep_logits)
    model = tiny_model("llama", vocab_size=9000, tie_word_embeddings=True)
    params, batch = from_torch(model), batch_for("llama", ids=9000 - TOKENS[:2, :12] * 20)
    assert_close(
        flatten(jaxoff.loss_and_grads(params, batch)[1]), torch_gradients(model, params, batch)[1]
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_loss_of_ones_own_on_a_quantized_model_equals_jax_grad(folder_of, family):
    def loss(logits, batch):
        return optax.softmax_cross_entropy(logits, batch["soft"]).mean()

    params, inputs = (
        jax.device_put(rounded(jaxoff.load(folder_of(family)), bits=4)),
        inputs_for(family),
    )
    batch = inputs | {"soft": jax.nn.softmax(jnp.arange(VOCABULARY) / 30)}
    expected = jax.jit(jax.grad(lambda params: loss(jaxoff.apply(params, **inputs), batch)))(
        jaxoff.dequantize(params)
    )
    assert_close(flatten(jaxoff.loss_and_grads(params, batch, loss=loss)[1]), flatten(expected))


def test_a_subset(llama):
    everything = flatten(jaxoff.loss_and_grads(llama, {"input_ids": TOKENS[:2, :12]})[1])
    some = flatten(
        jaxoff.loss_and_grads(
            llama, {"input_ids": TOKENS[:2, :12]}, wrt=["*.1.*.q_proj.*", "lm_head.*"]
        )[1]
    )
    assert_close(
        some,
        {
            name: everything[name]
            for name in ("model.layers.1.self_attn.q_proj.kernel", "lm_head.kernel")
        },
    )


def test_a_block_that_exceeds_the_budget_is_cut(llama, monkeypatch):
    whole = Footprint.of(Machine.of(llama), llama, 2, 12).backward(2)
    parts, vjp = set(), backward._vjp
    monkeypatch.setattr(
        backward,
        "_vjp",
        lambda blueprint, *rest: parts.add(blueprint.part) or vjp(blueprint, *rest),
    )
    jaxoff.loss_and_grads(
        llama, batch_for("llama"), offload=Offload(device_memory=whole.working + whole.block - 1)
    )
    assert parts == {None, 0, 1}


@pytest.mark.parametrize("gradient_offload", [True, False])
def test_the_context_sums_over_batches(llama, gradient_offload):
    batches = [batch_for("llama"), batch_for("llama", ids=TOKENS[4:6, :12])]
    with OffloadContext(llama, named := {}, enable_gradient_offload=gradient_offload) as context:
        losses = [context.backward(batch) for batch in batches]
    last_loss, expected = torch_gradients(tiny_model("llama"), llama, *batches)
    assert losses[-1] == pytest.approx(last_loss, rel=1e-5)
    assert_close(named, expected)
    assert all(isinstance(gradient, np.ndarray) == gradient_offload for gradient in named.values())


def device_matrices():
    """The bytes of weights and gradients on the device: activations have three axes."""
    arrays = (
        array
        for array in jax.live_arrays()
        if array.sharding.memory_kind == "device" and array.ndim == 2
    )
    return sum(
        {
            array.unsafe_buffer_pointer(): array.nbytes for array in arrays if array.size > 1000
        }.values()
    )


@pytest.mark.parametrize(
    ("origin", "quant", "ratio"), [("bf16", "int8", 2), ("fp16", "nf4", 4), ("fp32", "int4", 8)]
)
def test_the_device_holds_only_the_quantized_models_share(monkeypatch, origin, quant, ratio):
    params, seen, vjp = from_torch(tiny_model("llama", num_hidden_layers=8)), [], backward._vjp
    monkeypatch.setattr(
        backward, "_vjp", lambda *arguments: seen.append(device_matrices()) or vjp(*arguments)
    )
    gc.collect()
    before = device_matrices()
    with OffloadContext(params, {}, True, origin, quant) as context:
        context.backward(batch_for("llama"))
        assert device_matrices() == before
    blocks = sum(leaf.nbytes for leaf in jax.tree.leaves(params["model"]["layers"]))
    assert 0.45 * blocks / ratio < max(seen) - before <= blocks / ratio


def test_an_exception_frees_the_device_and_leaves_the_params(llama, folder_of):
    gc.collect()
    before, named = device_matrices(), {}
    with (
        pytest.raises(ZeroDivisionError) as caught,
        OffloadContext(llama, named, loss=lambda *_: 1 / 0) as context,
    ):
        context.backward(batch_for("llama"))
    assert caught.traceback  # still refers to the frames of the walk
    assert device_matrices() == before
    assert not named
    assert_same_leaves(llama, jaxoff.load(folder_of("llama")))
    with pytest.raises(JaxoffError, match="outside its context"):
        context.backward(batch_for("llama"))


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (TOKENS, "expected a dict"),
        ({"input_ids": [[1, 2], [3]]}, "differ in length"),
        ({"input_ids": TOKENS, "position_ids": TOKENS}, "position_ids"),
        ({"input_ids": TOKENS, "labels": TOKENS[:, :3]}, "labels is"),
        ({"input_ids": TOKENS, "labels": TOKENS + 200}, "labels has the token id"),
        ({"input_ids": TOKENS, "labels": 0 * TOKENS - 100}, "no token to predict"),
    ],
)
def test_bad_batches(llama, batch, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.loss_and_grads(llama, batch)


def test_the_host_budget_counts_the_gradients(llama):
    config = llama.config | {"vocab_size": 2**22}  # two tables of 1 GB
    leaves = {
        name: jax.ShapeDtypeStruct(shape, np.float32)
        for name, shape in architecture_for(config).chain.shapes.items()
    }
    with pytest.raises(JaxoffError, match="of host memory"):
        jaxoff.loss_and_grads(
            jaxoff.Params(nest(leaves), config),
            batch_for("llama"),
            offload=Offload(host_memory="2GB"),
        )


@pytest.mark.parametrize(
    ("family", "names", "stages"),
    [
        ("gpt2", ["GPT2TransformerBlock"], 4),
        ("gpt2", "FlaxGPT2Block", 4),
        ("qwen2", ["Qwen2DecoderLayer"], 4),
        ("gpt2", ["LlamaDecoderLayer"], 6),
    ],
)
def test_a_block_stays_whole_by_any_of_its_names(folder_of, family, names, stages):
    context = OffloadContext(
        model=jaxoff.load(folder_of(family)), named_grads={}, no_split_module_classes=names
    )
    assert len(context._stages) == stages
