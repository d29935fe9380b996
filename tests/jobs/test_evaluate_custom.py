"""`evaluate` on a user's own model, against plain calls of the two models."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx, serialization

import jaxoff
from jaxoff import Architecture, JaxoffError, Offload, Parallel
from tests.jobs.test_quantize_custom import STAGES, Net
from tests.tiny import EXHAUSTIVE, TOKENS, rounded

# Their number leaves the last batch partly filled.
INPUTS = np.random.default_rng(0).standard_normal((41, 6, 32)).astype(np.float32)
MLP = nn.Sequential([nn.Dense(32), nn.gelu, nn.Dense(5)])
MLP_STAGES = [("params.layers_0", nn.Dense(32)), ((), nn.gelu), ("params.layers_2", nn.Dense(5))]


@pytest.fixture(scope="module")
def pair():
    variables = jax.jit(MLP.init)(jax.random.key(0), INPUTS)
    return rounded(variables, bits=3), variables


def relative(ours, theirs):
    return np.linalg.norm(np.ravel(ours - theirs)) / np.linalg.norm(np.ravel(theirs))


def assert_figures_of(result, ours, theirs):
    kl = optax.losses.kl_divergence(jax.nn.log_softmax(ours), jax.nn.softmax(theirs)).mean()
    expected = {
        "samples": len(ours),
        "relative_error": relative(ours, theirs),
        "kl": float(kl),
        "top1_agreement": float(np.mean(ours.argmax(-1) == theirs.argmax(-1))),
    }
    assert kl > 1e-4
    assert {name: getattr(result, name) for name in expected} == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (MLP, {}),
        (Architecture.sequential(MLP_STAGES), {"offload": Offload(activations="disk")}),
        pytest.param(jaxoff.keep_packed(MLP.apply), {}, marks=EXHAUSTIVE),
        pytest.param(
            Architecture.sequential(MLP_STAGES),
            {"parallel": Parallel(data=2, pipeline=2)},
            marks=[*EXHAUSTIVE, pytest.mark.cpu_devices],
        ),
    ],
)
def test_logits_get_the_figures_of_plain_calls(pair, model, options):
    ours, theirs = pair
    result = jaxoff.evaluate(ours, INPUTS, reference=theirs, model=model, logits=True, **options)
    assert_figures_of(result, *(jax.jit(MLP.apply)(each, INPUTS) for each in pair))


def test_an_nnx_module_runs_itself_in_eval_mode():
    rngs = nnx.Rngs(0)
    layers = [nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs)]
    module = nnx.Sequential(*layers, nnx.Dropout(0.5, rngs=rngs), nnx.Linear(32, 5, rngs=rngs))
    module(INPUTS)  # so that its statistics are not those of a new one
    quantized = rounded(module, bits=3)
    result = jaxoff.evaluate(quantized, INPUTS, reference=module, logits=True)
    assert not module.layers[2].deterministic
    module.eval()
    quantized.eval()
    assert_figures_of(result, quantized(INPUTS), module(INPUTS))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [Net(), Architecture.sequential(STAGES)])
def test_attention_and_convolutions_as_they_were_fitted(model):
    params = jax.jit(Net().init)(jax.random.key(0), INPUTS)["params"]
    cfg = jaxoff.Config(bits=3, method="solve", model=Architecture.sequential(STAGES), data=INPUTS)
    fitted = jaxoff.quantize(params, cfg)
    result = jaxoff.evaluate(fitted, INPUTS, reference=params, model=model, logits=True)
    assert_figures_of(result, *(Net().apply({"params": x}, INPUTS) for x in (fitted, params)))


def test_any_output_gets_a_relative_error_alone(pair):
    def model(variables, batch):
        y = MLP.apply(variables, batch["x"])
        return {"all": y, "best": y.argmax(axis=-1), "sum": y.sum(axis=(1, 2)) * batch["gain"]}

    def floats(variables):
        outputs = jax.jit(model)(variables, data)
        return np.concatenate([outputs["all"].ravel(), outputs["sum"]])

    data = {"x": INPUTS, "gain": np.arange(len(INPUTS))}
    result = jaxoff.evaluate(pair[0], data, reference=pair[1], model=model)
    assert result.relative_error == pytest.approx(relative(*map(floats, pair)), rel=1e-3)
    assert (result.kl, result.top1_agreement) == (None, None)


@pytest.mark.exhaustive
def test_a_class_that_is_ruled_out_does_not_count(pair):
    def model(variables, x):
        return MLP.apply(variables, x).at[..., 0].set(-jnp.inf)

    result = jaxoff.evaluate(pair[0], INPUTS, reference=pair[1], model=model, logits=True)
    assert_figures_of(result, *(MLP.apply(each, INPUTS)[..., 1:] for each in pair))


@pytest.mark.exhaustive
def test_the_batches_shrink_to_the_smallest_budget(pair):
    def model(variables, x):
        wide = jnp.sort(MLP.apply(variables, x)[..., None] * jnp.linspace(-1, 2, 2**13), axis=-1)
        return wide[..., -1]

    def evaluate(budget):
        events = []
        options = {"offload": Offload(device_memory=budget), "on_event": events.append}
        result = jaxoff.evaluate(pair[0], INPUTS, reference=pair[1], model=model, **options)
        return result.relative_error, events[-1].total

    with pytest.raises(JaxoffError, match="The smallest budget") as refusal:
        evaluate("100kB")
    error, batches = evaluate(re.search(r"works is (\w+)", str(refusal.value))[1])
    assert error == pytest.approx(relative(*(model(each, INPUTS) for each in pair)), rel=1e-3)
    assert batches > evaluate(None)[1]


@pytest.mark.exhaustive
def test_a_bare_tree_of_a_family_goes_by_its_config():
    folder = Path(__file__).parents[1] / "fixtures" / "flax-gpt2"
    tree = serialization.msgpack_restore((folder / "flax_model.msgpack").read_bytes())
    params = jaxoff.load(folder)
    ids = TOKENS[:4, :8] % params.config["vocab_size"]
    quantized = rounded(tree, bits=3, model=params.config)
    result = jaxoff.evaluate(quantized, ids, reference=tree, model=params.config)
    expected = jaxoff.evaluate(rounded(params, bits=3), ids, reference=params)
    assert 0 < result.kl == pytest.approx(expected.kl, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "give what runs it as model="),
        ({"reference": None}, "as reference="),
        ({"seq_len": 8}, "seq_len is given"),
        ({"answers": True}, "only to the built-in"),
        ({"data": [INPUTS]}, "leading axis of samples"),
        ({"data": INPUTS[..., :3]}, "failed on inputs of shape"),
        ({"model": lambda _, x: x.mean()}, "expected floats with a leading axis"),
        ({"model": lambda _, x: x[:, 0, 0], "logits": True}, "classes on its last axis"),
    ],
)
def test_a_mistake_is_refused(pair, options, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.evaluate(pair[0], **{"data": INPUTS, "reference": pair[1], "model": MLP} | options)
