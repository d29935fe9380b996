"""`LanguageModel` beside transformers and PEFT, with the same changes made to both."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import peft
import pytest
import torch
import transformers
from flax import nnx

import jaxoff
from jaxoff import JaxoffError
from jaxoff.models import LanguageModel
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch, to_torch
from tests.tiny import (
    FAMILIES,
    TOKENS,
    WITH_EXPERTS,
    WITHOUT_EXPERTS,
    assert_same_leaves,
    auto_class,
    case,
    inputs_for,
    randomized,
    relative_error,
    rounded,
    stock,
    tiny_config,
    torch_logits,
)

EVERY_FAMILY = (*FAMILIES, *WITHOUT_EXPERTS, *WITH_EXPERTS)
IDS, MASK = TOKENS[:2, :12], np.stack([np.arange(12) < 9, np.arange(12) >= 3]).astype(int)
HIDDEN = np.random.default_rng(0).normal(size=(2, 12, 64)).astype(np.float32)


def families(*in_ci):
    return pytest.mark.parametrize(
        "family", [case(each, in_ci=each in in_ci) for each in EVERY_FAMILY]
    )


@pytest.fixture
def both(folder_of):
    return lambda family: (
        LanguageModel(jaxoff.load(folder_of(family))),
        stock(folder_of(family), auto_class(family)),
    )


def tensors(inputs):
    return {name: torch.tensor(value) for name, value in inputs.items()}


def call(model, *arguments, **keywords):
    return nnx.jit(lambda model: model(*arguments, **keywords))(model)


def lora(layer, seed=0):
    """With a B that is not 0, so that it shows."""
    wrapper = nnx.LoRA(
        layer.in_features, 2, layer.out_features, base_module=layer, rngs=nnx.Rngs(0)
    )
    rng = np.random.default_rng(seed)
    for factor in (wrapper.lora_a, wrapper.lora_b):
        factor.set_value(jnp.asarray(rng.normal(0, 0.15, factor.shape), jnp.float32))
    return wrapper


def wrap_layers(model, chosen=lambda name: True):
    """The wrappers, by the names of their layers."""
    wrappers = {}
    for path, parent in list(nnx.iter_modules(model)):
        for name, child in list(nnx.iter_children(parent)):
            if isinstance(child, nnx.Linear) and chosen(full := ".".join(map(str, (*path, name)))):
                wrappers[full] = lora(child, len(wrappers))
                setattr(parent, name, wrappers[full])
    return wrappers


def merged(params, wrappers):
    leaves = flatten(params)
    sums = {
        f"{name}.kernel": leaves[f"{name}.kernel"]
        + np.asarray(each.lora_a) @ np.asarray(each.lora_b)
        for name, each in wrappers.items()
    }
    model = to_torch(params.with_leaves(sums))
    model.set_attn_implementation("eager")
    return model


# A block runs by its family's formula, which other tests check. These differ in what the model does
# around its blocks, or in how it holds their experts.
@families(
    "gpt2",
    "t5",
    "gpt_neox",
    "gemma2",
    "granitemoe",
    "qwen3_5_moe_text",
    "gpt_oss",
    "gemma4_text:experts",
)
def test_logits_hidden_states_and_names(folder_of, both, family):
    (model, theirs), inputs = both(family), inputs_for(family) | {"attention_mask": MASK}
    ours = call(model, **inputs, output_hidden_states=True)._asdict()
    with torch.no_grad():
        expected = theirs(**tensors(inputs), output_hidden_states=True)
    assert ours.keys() == {
        name for name in expected if name == "logits" or name.endswith("hidden_states")
    }
    for name, values in ours.items():
        real = slice(None) if family == "t5" and not name.startswith("encoder") else MASK == 1
        pairs = (
            [(values, expected[name])]
            if name == "logits"
            else zip(values, expected[name], strict=True)
        )
        assert (
            max(relative_error(np.asarray(own)[real], other.numpy()[real]) for own, other in pairs)
            < 1e-4
        ), name
    params = jaxoff.load(folder_of(family))
    assert_same_leaves(jaxoff.Params(nnx.state(model), params.config), params)


@families("deepseek_v3")
def test_every_linear_layer_takes_an_adapter_and_its_gradient_is_pytorchs(folder_of, family):
    """All but the first expert keep their place in the stack, and that one has an adapter on each
    layer.
    """
    params, inputs = jaxoff.load(folder_of(family)), inputs_for(family)
    model = LanguageModel(params)
    wrappers = wrap_layers(
        model, lambda name: ".experts." not in f".{name}" or ".experts.0." in name
    )
    assert wrappers.keys() >= params.chain.layers - params.chain.expert_layers
    by_adapters = nnx.DiffState(0, nnx.LoRAParam)
    loss, gradients = nnx.jit(
        nnx.value_and_grad(lambda m: (m(**inputs) ** 2).mean(), argnums=by_adapters)
    )(model)

    theirs = merged(params, wrappers)
    expected = theirs(**tensors(inputs)).logits.square().mean()
    expected.backward()
    assert float(loss) == pytest.approx(expected.item(), rel=1e-4)
    for weight in theirs.parameters():
        weight.data = weight.grad
    by_kernel, gradients = flatten(from_torch(theirs)), flatten(gradients)
    assert len(gradients) == 2 * len(wrappers)
    for name, wrapper in wrappers.items():
        whole, a, b = (
            by_kernel[f"{name}.kernel"],
            np.asarray(wrapper.lora_a),
            np.asarray(wrapper.lora_b),
        )
        for factor, gradient in (("lora_a", whole @ b.T), ("lora_b", a.T @ whole)):
            assert (
                np.abs(gradients[f"{name}.{factor}"] - gradient).max()
                < 1e-3 * np.abs(gradient).max() + 1e-7
            ), name


def test_adapters_on_a_quantized_model_have_pefts_gradients(llama):
    packed = rounded(llama, bits=4, group_size=32)
    model = LanguageModel(packed)
    assert model.model.layers[1].mlp.up_proj.kernel.get_value().bits == 4
    wrappers = wrap_layers(model, lambda name: name.endswith(("q_proj", "down_proj")))
    gradients = flatten(nnx.jit(nnx.grad(lambda model: (model(IDS) ** 2).mean()))(model))
    assert not [
        name for name in gradients if name.startswith("model.layers") and name.endswith("kernel")
    ]
    assert np.abs(gradients["model.layers.0.input_layernorm.scale"]).min() > 0

    theirs = peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q_proj", "down_proj"]), to_torch(packed)
    )
    factors = {
        f"{name}.lora_{letter}": theirs.get_parameter(
            f"{name}.lora_{letter.upper()}.default.weight"
        )
        for name in wrappers
        for letter in "ab"
    }
    for name, weight in factors.items():
        weight.data = torch.tensor(np.asarray(flatten(nnx.state(model))[name]).T)
    theirs(torch.tensor(IDS)).logits.square().mean().backward()
    assert (
        max(relative_error(gradients[name].T, weight.grad) for name, weight in factors.items())
        < 1e-4
    )


@pytest.mark.parametrize("family", ["gpt2", case("gpt_oss", in_ci=False)])
def test_quantized_layers_experts_tables_and_heads(folder_of, family):
    params, inputs = jaxoff.load(folder_of(family)), inputs_for(family)
    packed = rounded(params, bits=4, group_size=32, embedding_bits=8, format="dense")
    model = LanguageModel(packed)
    assert relative_error(call(model, **inputs), jaxoff.apply(packed, **inputs)) < 1e-5
    assert_same_leaves(jaxoff.Params(nnx.state(model), params.config), packed)


def test_the_parts_called_in_turn_are_the_model(both):
    model, theirs = both("llama")
    positions = np.arange(12)[None] * 2
    hidden = model.model.embed_tokens(IDS)
    for block in model.model.layers:
        hidden = block(hidden, attention_mask=MASK, position_ids=positions)
    expected = torch_logits(theirs, input_ids=IDS, attention_mask=MASK, position_ids=positions)
    assert (
        relative_error(model.lm_head(model.model.norm(hidden))[MASK == 1], expected[MASK == 1])
        < 1e-4
    )
    assert len(model.model.layers) == 2 and model.model.layers[-1] is model.model.layers[1] is block


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("llama", "model.layers.1.mlp"),
        ("llama", "model.layers.1.self_attn.k_proj"),
        ("phi3", "model.layers.1.mlp"),
        ("gpt2", "transformer.h.1.mlp"),
        ("gpt2", "transformer.h.1"),
        ("gpt2", "lm_head"),
        ("t5", "decoder.block.1.layer.2.DenseReluDense"),
        ("granitemoe", "model.layers.1.block_sparse_moe"),
    ],
)
def test_a_part_by_itself(both, family, path):
    model, theirs = both(family)
    for name in path.split("."):
        model = model[int(name)] if name.isdigit() else getattr(model, name)
    causal = (
        {"attention_mask": torch.full((12, 12), -1e9).triu(1)[None, None]}
        if path[-1].isdigit()
        else {}
    )
    expected = theirs.get_submodule(path)(torch.tensor(HIDDEN), **causal).detach()
    assert relative_error(call(model, HIDDEN), expected) < 1e-4


class Steered(nnx.Module):
    def __init__(self, block):
        self.block, self.calls = block, nnx.BatchStat(jnp.zeros((), int))

    def __call__(self, hidden_states, **kwargs):
        self.calls[...] += 1
        return self.block(hidden_states, **kwargs) + HIDDEN[0, 0]


@pytest.mark.parametrize(
    ("family", "path"),
    [("llama", "model.layers"), ("t5", "decoder.block"), ("gemma4_text", "model.layers")],
)
def test_wrapped_blocks_get_all_that_they_need_and_keep_their_state(both, family, path):
    (model, theirs), inputs = both(family), inputs_for(family) | {"attention_mask": MASK}
    blocks = getattr(getattr(model, path.split(".")[0]), path.split(".")[1])
    blocks[:] = map(Steered, blocks)
    for block in theirs.get_submodule(path):
        shift = torch.tensor(HIDDEN[0, 0])
        block.register_forward_hook(
            lambda _, __, out, shift=shift: (
                (out[0] + shift, *out[1:]) if family == "t5" else out + shift
            )
        )
    real = slice(None) if family == "t5" else MASK == 1
    assert relative_error(call(model, **inputs)[real], torch_logits(theirs, **inputs)[real]) < 1e-4
    assert [int(block.calls[...]) for block in blocks] == [1] * len(blocks)


def test_blocks_and_mlps_are_moved_dropped_and_replaced(both):
    model, theirs = both("llama")
    first, second = model.model.layers
    model.model.layers = model.model.layers[::-1]
    model.model.layers.insert(1, nnx.clone(first))
    model.model.layers.append(nnx.RMSNorm(64, rngs=nnx.Rngs(0)))
    del model.model.layers[2]
    second.mlp = nnx.Linear(64, 64, rngs=nnx.Rngs(0))

    theirs.model.layers = theirs.model.layers[::-1]
    theirs.model.norm = torch.nn.Sequential(torch.nn.RMSNorm(64, 1e-6), theirs.model.norm)
    theirs.model.layers[0].mlp = linear = torch.nn.Linear(64, 64)
    linear.weight.data, linear.bias.data = (
        torch.tensor(np.asarray(second.mlp.kernel).T),
        torch.zeros(64),
    )
    assert (
        relative_error(call(model, IDS), torch_logits(theirs, input_ids=IDS, use_cache=False))
        < 1e-4
    )


def test_experts_that_are_stored_otherwise_or_moved(folder_of):
    params = jaxoff.load(folder_of("mixtral"))
    packed = rounded(params, bits=4, group_size=32)
    model, dense = LanguageModel(packed), LanguageModel(params)
    experts = model.model.layers[0].block_sparse_moe.experts
    experts[1] = dense.model.layers[0].block_sparse_moe.experts[2]
    experts[3].w2.lora_a, experts[3].w2.lora_b = (
        nnx.Param(jnp.ones((32, 1))),
        nnx.Param(jnp.ones((1, 64)) / 10),
    )

    at, leaves = "model.layers.0.block_sparse_moe.experts", flatten(jaxoff.dequantize(packed))
    leaves |= {f"{at}.1.w{n}.kernel": flatten(params)[f"{at}.2.w{n}.kernel"] for n in (1, 2, 3)}
    leaves[f"{at}.3.w2.kernel"] += 0.1
    assert (
        relative_error(
            call(model, IDS), torch_logits(to_torch(params.with_leaves(leaves)), input_ids=IDS)
        )
        < 1e-4
    )


def test_a_tied_head_follows_its_table_and_can_be_wrapped(both):
    model, theirs = both("gpt2")
    model.transformer.wte = nnx.Embed(128, 64, rngs=nnx.Rngs(0))
    theirs.transformer.wte.weight.data = torch.tensor(np.asarray(model.transformer.wte.embedding))
    model.lm_head = adapter = lora(model.lm_head)
    gradient = nnx.jit(nnx.grad(lambda model: (model(IDS) ** 2).mean()))(
        model
    ).lm_head.base_module.embedding

    outputs = theirs(torch.tensor(IDS), output_hidden_states=True)
    product = torch.tensor(np.asarray(adapter.lora_a) @ np.asarray(adapter.lora_b))
    (outputs.logits + outputs.hidden_states[-1] @ product).square().mean().backward()
    assert relative_error(gradient[...], theirs.transformer.wte.weight.grad) < 1e-4


def test_t5s_shared_tables_are_swapped_for_all_that_read_them(both):
    (model, theirs), inputs = both("t5"), inputs_for("t5")
    attention = model.encoder.block[0].layer[0].SelfAttention
    model.lm_head = model.lm_head
    model.shared = nnx.Sequential(model.shared, jnp.tanh)
    attention.relative_attention_bias = nnx.Sequential(attention.relative_attention_bias, jnp.tanh)
    tables = theirs.encoder.embed_tokens, theirs.decoder.embed_tokens
    for table in {*tables, theirs.encoder.block[0].layer[0].SelfAttention.relative_attention_bias}:
        table.register_forward_hook(lambda _, __, output: output.tanh())
    assert relative_error(call(model, **inputs), torch_logits(theirs, **inputs)) < 1e-4


@pytest.mark.parametrize(
    "name", ["LlamaForSequenceClassification", "GPT2ForTokenClassification", "T5EncoderModel"]
)
def test_other_classes(name):
    family = next(each for each in FAMILIES if name.lower().startswith(each))
    theirs = randomized(
        getattr(transformers, name)(tiny_config(family, architectures=[name])).eval()
    )
    model = LanguageModel(from_torch(theirs))
    expected = theirs(torch.tensor(IDS), output_hidden_states=True)
    output, states = call(model, IDS, output_hidden_states=True)
    assert relative_error(output, expected[0].detach()) < 1e-4
    assert relative_error(states, torch.stack(expected.hidden_states).detach()) < 1e-4


class Tupled(Steered):
    def __call__(self, hidden_states, **kwargs):
        return (self.block(hidden_states, **kwargs),)


class Forgetful(Steered):
    def __call__(self, hidden_states):
        return self.block(hidden_states)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", "model.adapter = other", r"LanguageModel\.adapter was attached"),
        (
            "llama",
            "block.mlp.up_proj.lora = other",
            r"model\.layers\.1\.mlp\.up_proj\.lora was attached",
        ),
        ("llama", "block.mlp.up_proj.lora_b = other.kernel", "lora_b was attached"),
        ("llama", "block.mlp.act_fn = jnp.tanh", "act_fn was attached"),
        ("llama", "block.self_attn.q_norm = other", "q_norm was attached"),
        (
            "llama",
            "block.self_attn = Steered(block.self_attn)",
            "self_attn is a Steered; expected a RotaryAttention",
        ),
        ("llama", "model.model = Steered(model.model)", "model is a Steered"),
        ("llama", "del block.mlp", "mlp is missing"),
        ("llama", "block.mlp.up_proj.kernel = jnp.zeros((64, 96))", "expected an nnx.Variable"),
        ("llama", "model.model.layers[1] = Forgetful(block)", "does not take attention_mask"),
        ("llama", "model.model.layers[1] = Tupled(block)", r"layers\.1 returned a tuple"),
        (
            "llama",
            "block.mlp.up_proj.lora = other; block.mlp.up_proj(HIDDEN)",
            r"^Linear\.lora was attached",
        ),
        ("llama", "block(HIDDEN[0])", r"expected \[batch, length, 64\]"),
        ("llama", "block(HIDDEN, MASK[:, :5])", "attention_mask has shape"),
        ("llama", "block(HIDDEN, past_key_values=())", "takes no past_key_values"),
        ("llama", "model(IDS, decoder_input_ids=IDS)", "takes no decoder_input_ids"),
        (
            "gpt2",
            "model.transformer.wte = nnx.Sequential(model.transformer.wte)",
            "The head is tied",
        ),
        ("t5", "model.encoder.embed_tokens = other", "embed_tokens was attached"),
        ("t5", "del model.encoder.block[0]", "hold 0 modules named relative_attention_bias"),
        ("t5", "model.encoder.block[1].layer.append(other)", r"layer\.2 was attached"),
        ("t5", "model.encoder.block[1](HIDDEN)", "as position_bias="),
        ("t5", "model.decoder.block[0](HIDDEN)", "needs encoder_hidden_states"),
        ("gemma4_text", "del model.model.layers[1]", "which an earlier block leaves"),
        (
            "deepseek_v3",
            "block.mlp.gate = nnx.Linear(64, 8, rngs=nnx.Rngs(0))",
            "e_score_correction_bias",
        ),
        ("deepseek_v3", "block.mlp.experts = block.mlp.experts[:4]", "has 4 experts"),
        ("deepseek_v3", "block.mlp.experts = other", "experts is a Linear"),
        (
            "deepseek_v3",
            "block.mlp.experts[2].up_proj.lora = other",
            r"experts\.2\.up_proj\.lora was attached",
        ),
    ],
)
def test_a_change_that_would_have_no_effect_is_refused(folder_of, family, change, message):
    model = LanguageModel(jaxoff.load(folder_of(family)))
    names = {"model": model, "other": nnx.Linear(64, 64, rngs=nnx.Rngs(0))}
    names |= {"block": model.model.layers[1]} if hasattr(model, "model") else {}
    with pytest.raises(JaxoffError, match=message):
        exec(change, globals() | names)
        nnx.eval_shape(lambda model: model(**inputs_for(family)), model)


def test_it_passes_through_jaxs_own_transforms_and_copies(llama):
    model, expected = LanguageModel(llama), jaxoff.apply(llama, IDS)
    assert relative_error(jax.jit(lambda model: model(IDS))(copy.deepcopy(model)), expected) < 1e-5
    assert nnx.state(model)["model"]["layers"]["1"]["mlp"]["up_proj"]["kernel"].shape == (64, 96)

    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *model.model.layers)
    hidden, _ = jax.lax.scan(
        lambda hidden, block: (block(hidden), None), model.model.embed_tokens(IDS), stack
    )
    assert relative_error(model.lm_head(model.model.norm(hidden)), expected) < 1e-5


def test_the_platform_that_it_is_compiled_for_chooses_the_precision(folder_of):
    model = LanguageModel(jaxoff.load(folder_of("mixtral")))
    with jax.default_matmul_precision("default"):
        traced = jax.jit(lambda model: model(IDS)).trace(model)
    on_gpu, on_cpu = (
        traced.lower(lowering_platforms=(name,)).as_text() for name in ("cuda", "cpu")
    )
    assert "bf16" not in on_cpu
    # Only the routers stay in float32.
    assert sum("bf16" not in line for line in on_gpu.splitlines() if "dot_general" in line) == 2


def test_a_subclass_may_hold_more(llama):
    class WithValueHead(LanguageModel):
        def __init__(self, params):
            super().__init__(params)
            self.value_head = nnx.Linear(64, 1, rngs=nnx.Rngs(0))

        def __call__(self, ids):
            return self.value_head(
                super().__call__(ids, output_hidden_states=True).hidden_states[-1]
            )

    model = WithValueHead(llama)
    assert nnx.eval_shape(lambda model: model(IDS), model).shape == (2, 12, 1)
    model.model.adapter = model.value_head
    with pytest.raises(JaxoffError, match=r"model\.adapter was attached"):
        model(IDS)
