"""Rounding inside JAX's transformations, and the rules that select leaves."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxoff
from jaxoff import Config, JaxoffError, QArray
from jaxoff.models.names import flatten
from jaxoff_torch import from_torch
from tests.formats.test_gguf import VOCABULARY, trained_tokenizer
from tests.tiny import TOKENS, assert_same_leaves, relative_error, tiny_model

RANDOM = np.random.default_rng(0)
TREE = {
    "dense": {
        "kernel": RANDOM.standard_normal((64, 8), np.float32),
        "bias": RANDOM.standard_normal(8, np.float32),
    },
    "embed": {"embedding": RANDOM.standard_normal((10, 32), np.float32).astype(jnp.bfloat16)},
    "step": np.int32(3),
}
RTN = Config(bits=3, method="rtn")


def packed_names(tree):
    return {name for name, leaf in flatten(tree).items() if isinstance(leaf, QArray)}


@pytest.mark.parametrize(
    "settings", [{}, {"bits": 3, "symmetric": False}, {"grid": "nf4"}, {"grid": "nvfp4"}]
)
def test_traced_rounding_and_fake_quant_are_the_plain_ones(settings):
    cfg = Config(method="rtn", rules=[("embed.embedding", {"bits": 4})], **settings)
    expected = jaxoff.quantize(TREE, cfg)
    assert_same_leaves(jax.jit(lambda tree: jaxoff.quantize(tree, cfg))(TREE), expected)
    assert_same_leaves(jax.jit(lambda: jaxoff.quantize(TREE, cfg))(), expected)
    assert jax.eval_shape(lambda tree: jaxoff.quantize(tree, cfg), TREE)["dense"][
        "kernel"
    ].nbytes == (expected["dense"]["kernel"].nbytes)
    faked = jaxoff.fake_quant(TREE, replace(cfg, method="block_ap"))
    jax.tree.map(np.testing.assert_array_equal, faked, jaxoff.dequantize(expected))


def test_a_family_is_rounded_under_jit_and_trained_through_fake_quant(llama):
    cfg = Config(bits=4, method="rtn", embedding_bits=8, format="dense")
    expected = jaxoff.quantize(llama, cfg)
    assert_same_leaves(jax.jit(lambda params: jaxoff.quantize(params, cfg))(llama), expected)

    gradient = jax.jit(
        jax.grad(lambda params, rounding: (jaxoff.apply(rounding(params), TOKENS[:1]) ** 2).mean()),
        static_argnums=1,
    )
    through = flatten(gradient(llama, lambda params: jaxoff.fake_quant(params, cfg)))
    for name, at_rounded in flatten(
        gradient(jaxoff.dequantize(expected), lambda params: params)
    ).items():
        assert relative_error(through[name], at_rounded) < 1e-4


def test_training_through_fake_quant_beats_rounding_afterwards():
    inputs = RANDOM.standard_normal((256, 4), np.float32) @ RANDOM.standard_normal(
        (4, 64), np.float32
    )
    params, optimizer = (
        {"kernel": TREE["dense"]["kernel"]},
        optax.adam(optax.cosine_decay_schedule(0.02, 200)),
    )
    targets = inputs @ params["kernel"]

    def loss(params):
        return ((inputs @ params["kernel"] - targets) ** 2).mean()

    def step(_, state):
        updates, moments = optimizer.update(
            jax.grad(lambda params: loss(jaxoff.fake_quant(params, RTN)))(state[0]), state[1]
        )
        return optax.apply_updates(state[0], updates), moments

    trained, _ = jax.lax.fori_loop(0, 200, step, (params, optimizer.init(params)))
    assert loss(jaxoff.quantize(trained, RTN)) < 0.5 * loss(jaxoff.quantize(params, RTN))


def test_a_modules_statistics_and_random_keys_move_on_through_fake_quant():
    rngs, x = nnx.Rngs(0), TREE["dense"]["kernel"].T
    model = nnx.Sequential(
        nnx.Linear(64, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    kernel = model.layers[0].kernel[...]
    step = nnx.jit(nnx.value_and_grad(lambda model: (jaxoff.fake_quant(model, RTN)(x) ** 3).sum()))
    (first, gradients), (second, _) = step(model), step(model)
    assert (
        first != second
        and model.layers[1].mean[...].any()
        and gradients["layers"][0]["kernel"][...].any()
    )
    np.testing.assert_array_equal(model.layers[0].kernel[...], kernel)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_under_jit_a_broken_weight_stays_broken(value):
    kernel = jnp.asarray(TREE["dense"]["kernel"]).at[3, 2].set(value)
    for function in (jaxoff.quantize, jaxoff.fake_quant):
        result = jax.jit(lambda kernel, function=function: function({"kernel": kernel}, RTN))(
            kernel
        )
        assert not np.isfinite(np.asarray(result["kernel"])[3, 2])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "cannot be traced"),
        ({"method": "rtn", "average_bits": 3}, "measured on data"),
        ({"method": "rtn", "grid": "nvfp4"}, "outside jit"),
    ],
)
def test_what_cannot_be_traced_says_so(llama, settings, message):
    with pytest.raises(JaxoffError, match=message):
        jax.eval_shape(lambda params: jaxoff.quantize(params, Config(**settings)), llama)


def test_a_full_name_selects_any_leaf_and_a_glob_only_kernels():
    def selected(*rules):
        return packed_names(jaxoff.quantize(TREE, replace(RTN, rules=rules)))

    assert selected(("*", {"bits": 4})) == {"dense.kernel"}
    assert selected(("*", "skip"), ("embed.embedding", {"bits": 4})) == {"embed.embedding"}
    assert selected(("dense.kernel", "skip"), ("dense.bias", {"bits": 8})) == {"dense.bias"}
    for rule, message in (("*.embedding", "matches no layer"), ("step", "no array of floats")):
        with pytest.raises(JaxoffError, match=message):
            selected((rule, {"bits": 4}))


@pytest.mark.parametrize("table", ["model.embed_tokens.embedding", "lm_head.kernel"])
def test_a_rule_can_name_one_token_table(table, tmp_path):
    params = from_torch(
        tiny_model("llama", vocab_size=VOCABULARY, tie_word_embeddings=False),
        trained_tokenizer("gpt-2"),
    )
    rules = [(table, {"bits": 8}), ("model.layers.0.mlp.down_proj.kernel", "skip")]
    result = jaxoff.quantize(params, Config(bits=4, method="rtn", rules=rules, format="gguf"))
    names = packed_names(result)
    assert names & set(params.chain.tables) == {table} and rules[1][0] not in names
    loaded = jaxoff.load(jaxoff.export(result, tmp_path, "gguf"))
    assert packed_names(loaded) == names
    np.testing.assert_array_equal(
        flatten(loaded)[table].dequantize(), flatten(result)[table].dequantize()
    )


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (("model.norm.scale", {"bits": 8}), "only linear layers"),
        (("model.embed_tokens.embedding", {"symmetric": False}), "takes 'skip', or bits"),
    ],
)
def test_a_family_refuses_rules_that_no_runtime_could_follow(llama, rule, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.quantize(llama, Config(method="rtn", rules=[rule]))
