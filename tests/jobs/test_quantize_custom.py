from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx, serialization

import jaxoff
from jaxoff import Architecture, Config, JaxoffError, QArray
from jaxoff.core.events import BlockFitted
from jaxoff.models.names import flatten
from tests.tiny import assert_same_leaves, relative_error

# Correlated channels, as real inputs have. Plain rounding makes no use of that.
INPUTS = np.random.default_rng(0).standard_normal((164, 6, 4)) @ np.random.default_rng(1).standard_normal((4, 32))


class Mixer(nn.Module):
    @nn.compact
    def __call__(self, x):
        x += nn.MultiHeadDotProductAttention(4, use_bias=False, name="attention")(nn.LayerNorm()(x))
        return x + nn.Conv(32, (3,), name="conv")(x)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(5, name="head")(Mixer(name="b1")(Mixer(name="b0")(x)).mean(axis=1))


STAGES = [("b0", Mixer()), ("b1", Mixer()), ((), lambda x: x.mean(axis=1)), ("head", nn.Dense(5))]


@pytest.fixture(scope="module")
def params():
    return jax.jit(Net().init)(jax.random.key(0), INPUTS[:1])["params"]


@jax.jit
def run(params):
    return Net().apply({"params": jaxoff.dequantize(params)}, INPUTS[100:])


def test_rounding_needs_nothing_but_the_tree(params):
    result = jaxoff.quantize({"params": params, "step": 7}, Config(method="rtn"))
    axes = {
        name[10:-7]: leaf.input_axes
        for name, leaf in flatten(result).items()
        if isinstance(leaf, QArray) and "b0" in name
    }
    assert axes == {"conv": (0, 1), "attention.out": (0, 1)} | {
        f"attention.{x}": (0,) for x in ("query", "key", "value")
    }
    assert result["step"] == 7
    assert 0 < relative_error(run(result["params"]), run(params)) < 0.03


def test_block_ap_beats_rounding_and_resumes(params):
    settings = {"bits": 2, "model": Architecture.sequential(STAGES), "data": INPUTS[:100]}
    settings["training"] = jaxoff.Training(batch_size=4, epochs=4)
    fitted, rounded = (jaxoff.quantize(params, Config(method=method, **settings)) for method in ("block_ap", "rtn"))
    fitted_error, rounded_error = (jnp.mean((run(each) - run(params)) ** 2) for each in (fitted, rounded))
    assert fitted_error < 0.7 * rounded_error

    def interrupt(event):
        if isinstance(event, BlockFitted):
            raise KeyboardInterrupt

    def fitted_stages(**changes):
        events = []
        result = jaxoff.quantize(params, Config(**settings | changes), on_event=events.append)
        return result, [event.name for event in events if isinstance(event, BlockFitted)]

    with pytest.raises(KeyboardInterrupt):
        jaxoff.quantize(params, Config(**settings), on_event=interrupt)
    other_code = Architecture.sequential([*STAGES[:2], ((), lambda x: x.max(axis=1)), STAGES[3]])
    for other_job in ({"model": other_code}, {"data": INPUTS[1:101]}, {"seed": 1}):
        assert fitted_stages(**other_job)[1] == ["b0", "b1", "head"]
    resumed, names = fitted_stages()
    assert names == ["b1", "head"]
    assert_same_leaves(resumed, fitted)


def test_an_nnx_model_with_statistics_and_tuples():
    rngs = nnx.Rngs(0)
    first = nnx.Sequential(nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
    model = nnx.Sequential(first, nnx.Linear(32, 8, rngs=rngs))
    _, state = nnx.split(model)
    stages = [((), lambda pair: pair[0] * pair[1]), ("layers.0", first), ("layers.1", model.layers[1])]
    data = INPUTS[:33], np.ones((33, 1, 1))
    cfg = Config(bits=6, model=Architecture.sequential(stages), data=data, training=jaxoff.Training(batch_size=4))
    result = jaxoff.quantize(state, cfg)
    assert isinstance(result, nnx.State)
    model.eval()
    graph = nnx.graphdef(model)
    np.testing.assert_array_equal(flatten(result)["layers.0.layers.1.var"], np.ones(32))
    assert 0 < relative_error(nnx.merge(graph, jaxoff.dequantize(result))(INPUTS[100:]), model(INPUTS[100:])) < 0.06


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stages": [("b7", Mixer())]}, "the params have"),
        ({"stages": [("b0", nn.Dense(3))]}, "The stage 'b0' failed on inputs of shape"),
        ({"stages": [("b0", lambda params, x: {"x": x})]}, "expected a float array"),
        ({"stages": ["b0"]}, "is not understood"),
        ({"data": None}, "needs its first stage's inputs"),
        ({"data": "text.txt"}, "needs its first stage's inputs"),
        ({"data": INPUTS * np.nan}, "NaN"),
        ({"method": "solve"}, "cannot be solved"),
        ({"e2e_epochs": 1}, "only to the built-in"),
    ],
)
def test_mistakes_are_named_before_the_work(params, settings, message, work_root):
    settings = {"data": INPUTS} | settings
    with pytest.raises(JaxoffError, match=message):
        jaxoff.quantize(params, Config(model=Architecture.sequential(settings.pop("stages", STAGES)), **settings))
    assert not work_root.exists()


def test_stacked_layers_and_other_libraries_names():
    weights = np.random.default_rng(0).standard_normal((3, 32, 16)).astype(np.float32) * [[[1]], [[100]], [[1]]]
    weights = weights.astype(jnp.bfloat16)
    tree = {"scan": {"kernel": weights, "bias": np.zeros((3, 16))}, "bare": {"kernel": weights}}
    tree |= {"haiku": {"w": weights[0]}, "equinox": {"weight": weights[0]}}
    result = jaxoff.quantize(tree, Config(method="rtn"))
    assert (result["haiku"]["w"].input_axes, result["equinox"]["weight"].input_axes) == ((0,), (1,))
    for name in ("scan", "bare"):
        restored = jaxoff.dequantize(result, jnp.bfloat16)[name]["kernel"]
        assert restored.dtype == jnp.bfloat16
        assert relative_error(restored[0], weights[0]) < 0.02


def test_flax_serialization_holds_the_result():
    def rounded(value, bits=3):
        return jaxoff.quantize({"kernel": value * np.eye(2, dtype=np.float32)}, Config(method="rtn", bits=bits))

    stored = (Path(__file__).parents[1] / "fixtures" / "qarray-v1.msgpack").read_bytes()
    for data in (stored, serialization.to_bytes(rounded(2))):
        assert_same_leaves(serialization.from_bytes(rounded(0), data), rounded(2))
    with pytest.raises(ValueError, match="the same Config"):
        serialization.from_bytes(rounded(0, bits=4), stored)
