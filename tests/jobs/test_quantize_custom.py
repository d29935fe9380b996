import json
import warnings
from collections import namedtuple
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn, nnx, serialization

import jaxoff
from jaxoff import Architecture, Config, JaxoffError, QArray
from jaxoff.core.events import BlockFitted
from jaxoff.models.custom.kernels import guess_axes
from jaxoff.models.custom.opaque import own_model
from jaxoff.models.names import flatten
from jaxoff.planning.own_training import describe_training
from jaxoff.tracing.taps import run_tapped
from tests.tiny import assert_same_leaves, relative_error, rounded

# Correlated channels, as real inputs have. Plain rounding makes no use of that.
INPUTS = np.random.default_rng(0).standard_normal((164, 6, 4)) @ np.random.default_rng(
    1
).standard_normal((4, 32))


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
    settings["training"] = jaxoff.Training(batch_size=4, epochs=4, init="rtn")
    fitted, rounded = (
        jaxoff.quantize(params, Config(method=method, **settings)) for method in ("block_ap", "rtn")
    )
    fitted_error, rounded_error = (
        jnp.mean((run(each) - run(params)) ** 2) for each in (fitted, rounded)
    )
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


def test_the_solve_halves_the_error_of_training_from_rounding(params):
    settings = {"bits": 2, "model": Architecture.sequential(STAGES), "data": INPUTS[:100]}
    solved, trained = (
        jaxoff.quantize(
            params,
            Config(
                method=method,
                training=jaxoff.Training(batch_size=4, epochs=4, init="rtn"),
                **settings,
            ),
        )
        for method in ("solve", "block_ap")
    )
    solved_error, trained_error = (
        jnp.mean((run(each) - run(params)) ** 2) for each in (solved, trained)
    )
    assert solved_error < 0.5 * trained_error

    report = jaxoff.report(solved)
    assert [block.name for block in report.blocks] == ["b0", "b1", "head"]
    assert report.bytes_after == sum(leaf.nbytes for leaf in jax.tree.leaves(solved))
    # The inputs have four directions, so the solve moves the weights far where that changes no
    # output.
    query = report.blocks[0].layers["b0.attention.query"]
    assert 0 < query["output_error"] < 0.5 * query["error"]


@pytest.mark.slow
@pytest.mark.cpu_devices
@pytest.mark.exhaustive
def test_the_solve_shares_its_samples_among_devices_and_spills_them(params):
    stages = Architecture.sequential(STAGES[1:])
    cfg = Config(bits=2, model=stages, data=INPUTS[:100], training=jaxoff.Training(batch_size=4))
    offload = jaxoff.Offload(weights="host", activations="disk")
    alone, shared = (
        jaxoff.quantize(params, cfg),
        jaxoff.quantize(params, cfg, parallel=jaxoff.Parallel(data=2), offload=offload),
    )
    alone, shared = (jaxoff.report(each).blocks[0] for each in (alone, shared))
    assert shared.loss_after == pytest.approx(alone.loss_after, rel=0.3)
    assert shared.loss_after < 0.3 * shared.loss_before


def test_taps_are_the_inputs_of_products_and_convolutions():
    """A kernel is solved for its taps, so they must give what its layer gives."""
    layers = {
        "strided": nn.Conv(5, (3, 2), strides=2, kernel_dilation=(1, 2)),
        "general": nn.DenseGeneral((2, 3), axis=(-2, -1)),
        "rematerialized": nn.remat(nn.Dense)(7),
        "grouped": nn.Conv(4, (2, 2), feature_group_count=2),
    }
    images = np.random.default_rng(0).standard_normal((2, 6, 5, 4), np.float32)
    for name, layer in layers.items():
        tree = layer.init(jax.random.key(0), images)
        axes = {"params.kernel": guess_axes(flatten(tree))["params.kernel"].inputs}
        own = own_model(Architecture.sequential([("params", layer)]), tree, axes)
        (stage,) = own.chain.stages
        weights, (kernel,) = stage.weights(own.leaves), stage.blueprint.kernels

        def run(kernels, stage=stage, weights=weights):
            return stage.blueprint.bind(weights | kernels)({"value": images})

        output, taps = run_tapped(run, {kernel: weights[kernel]}, {})
        assert (kernel in taps.inputs) == (name != "grouped")
        for inputs in taps.inputs.get(kernel, ()):
            assert (
                relative_error(
                    (inputs @ weights[kernel]).reshape(output["value"].shape), output["value"]
                )
                < 1e-5
            )


def test_stages_that_hide_their_layers_or_their_gradients_are_still_fitted():
    random, events = np.random.default_rng(0), []
    shapes = {"first": (32, 32), "scanned": (2, 32, 32), "last": (32, 8)}
    tree = {
        name: {"kernel": random.standard_normal(shape, np.float32) / 6}
        for name, shape in shapes.items()
    }
    stages = [
        ("first", lambda own, x: (x @ own["kernel"], x.argmax(axis=-1))),
        (
            (),
            lambda pair: (
                jax.lax.while_loop(lambda y: y.max() > 99, lambda y: y / 2, pair[0]),
                pair[1],
            ),
        ),
        (
            "scanned",
            lambda own, pair: (
                jax.lax.scan(lambda y, w: (y @ w, None), pair[0], own["kernel"])[0],
                pair[1],
            ),
        ),
        ("last", lambda own, pair: pair[0] @ own["kernel"] + pair[1][..., None]),
    ]

    def apply(tree, x=INPUTS[100:]):
        for name, function in stages:
            x = function(tree[name], x) if name else function(x)
        return x

    cfg = Config(
        bits=3, model=Architecture.sequential(stages), data=INPUTS[:64], on_event=events.append
    )
    fitted, rounded = (
        apply(jaxoff.quantize(tree, each)) for each in (cfg, Config(bits=3, method="rtn"))
    )
    assert jnp.mean((fitted - apply(tree)) ** 2) < 0.3 * jnp.mean((rounded - apply(tree)) ** 2)
    assert any(
        str(event).startswith("Not solved") and str(event).endswith(": scanned.kernel")
        for event in events
    )


def test_a_stage_with_a_callback_is_trained_from_rounding_on_samples_of_one_number():
    def stage(own, times):
        shape = jax.ShapeDtypeStruct((len(times), 32), jnp.float32)
        return (
            jax.pure_callback(lambda t: np.outer(t, np.arange(32, dtype=np.float32)), shape, times)
            @ own.kernel
        )

    layer, events = namedtuple("Layer", "kernel")(INPUTS[:32, 0].astype(np.float32)), []
    tree = namedtuple("Model", "layer")(layer)
    cfg = Config(bits=3, model=Architecture.sequential([("layer", stage)]), data=INPUTS[:32, 0, 0])
    block = jaxoff.report(jaxoff.quantize(tree, cfg, on_event=events.append)).blocks[0]
    assert block.loss_after < block.loss_before
    assert any("starts from plain rounding" in str(event) for event in events)


def test_the_users_optimizer_and_loss_do_the_training():
    tree = {"kernel": np.random.default_rng(0).standard_normal((32, 2), np.float32)}
    stages = Architecture.sequential([("", lambda own, x: x @ own["kernel"])])

    def errors(**training):
        """Of each of the two outputs, over that of plain rounding."""
        training = jaxoff.Training(init="rtn", epochs=8, batch_size=4, **training)
        fitted, rounded = (
            jaxoff.quantize(
                tree, Config(bits=2, method=method, model=stages, data=INPUTS, training=training)
            )
            for method in ("block_ap", "rtn")
        )
        json.dumps(jaxoff.report(fitted).to_json())
        first, second = (
            ((INPUTS @ (np.asarray(x["kernel"]) - tree["kernel"])) ** 2).sum((0, 1))
            for x in (fitted, rounded)
        )
        return (first / second).tolist()

    assert errors(optimizer=optax.sgd(0.0)) == [1, 1]
    first, second = errors(
        optimizer=optax.adamw(0.01, weight_decay=0),
        loss=lambda output, target: (output - target)[0] ** 2,
    )
    assert first < 0.5 and second == 1


def test_another_optimizer_or_loss_is_another_job():
    trainings = [{"optimizer": optax.sgd(rate)} for rate in (0.1, 0.1, 0.2)]
    trainings += [{"loss": partial(optax.huber_loss, delta=delta)} for delta in (1, 1, 2)]
    names = [str(describe_training(jaxoff.Training(**each), 8)) for each in trainings]
    assert [names.index(name) for name in names] == [0, 0, 2, 3, 3, 5]
    for wrong in (
        {"optimizer": "adam"},
        {"optimizer": optax.sgd(1), "weight_lr": 0.1},
        {"loss": "huber"},
    ):
        with pytest.raises(JaxoffError):
            jaxoff.Training(**wrong)


def test_an_nnx_model_with_statistics_and_tuples():
    rngs = nnx.Rngs(0)
    first = nnx.Sequential(
        nnx.Linear(32, 32, rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    )
    model = nnx.Sequential(first, nnx.Linear(32, 8, rngs=rngs))
    stages = [
        ((), lambda pair: pair[0] * pair[1][:, None, None]),
        ("layers.0", first),
        ("layers.1", model.layers[1]),
    ]
    data = INPUTS[:33], np.ones(33)
    cfg = Config(bits=6, model=Architecture.sequential(stages), data=data)
    result, state = (jaxoff.quantize(each, cfg) for each in (model, nnx.state(model)))
    assert isinstance(state, nnx.State)
    assert_same_leaves(
        *(
            {name: x for name, x in flatten(each).items() if "rngs" not in name}
            for each in (result, state)
        )
    )
    model.eval()
    result.eval()
    np.testing.assert_array_equal(flatten(result)["layers.0.layers.1.var"], np.ones(32))
    assert 0 < relative_error(result(INPUTS[100:]), model(INPUTS[100:])) < 0.06


def looping(params, x):
    return jax.lax.while_loop(lambda y: y.max() < 1, lambda y: y + 1, x @ params["kernel"])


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
        ({"stages": [("head", looping)], "method": "solve"}, "no reverse-mode gradient"),
        ({"training": jaxoff.Training(loss=lambda output: output)}, "The loss failed"),
        ({"training": jaxoff.Training(optimizer=optax.lbfgs())}, "The optimizer failed"),
        ({"e2e_epochs": 1}, "only to the built-in"),
    ],
)
def test_mistakes_are_named_before_the_work(params, settings, message, work_root):
    settings = {"data": INPUTS} | settings
    with pytest.raises(JaxoffError, match=message):
        jaxoff.quantize(
            params,
            Config(model=Architecture.sequential(settings.pop("stages", STAGES)), **settings),
        )
    assert not work_root.exists()


def test_stacked_layers_and_other_libraries_names():
    weights = np.random.default_rng(0).standard_normal((3, 32, 16)).astype(np.float32) * [
        [[1]],
        [[100]],
        [[1]],
    ]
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
        return jaxoff.quantize(
            {"kernel": value * np.eye(2, dtype=np.float32)}, Config(method="rtn", bits=bits)
        )

    stored = (Path(__file__).parents[1] / "fixtures" / "qarray-v1.msgpack").read_bytes()
    for data in (stored, serialization.to_bytes(rounded(2))):
        assert_same_leaves(serialization.from_bytes(rounded(0), data), rounded(2))
    with pytest.raises(ValueError, match="the same Config"):
        serialization.from_bytes(rounded(0, bits=4), stored)


def test_matrices_of_other_names_are_named():
    matrix = np.ones((32, 32), np.float32)
    tree = {"w": matrix, "w_up": matrix, "w_down": matrix, "embedding": matrix, "bias": matrix}
    with pytest.warns(jaxoff.JaxoffWarning, match="weight: w_down, w_up. A rule"):
        rounded(tree)
    with warnings.catch_warnings(action="error"):
        packed = rounded(tree, rules={"w_up": {"bits": 4}, "w_down": "skip"})
    assert (packed["w_up"].bits, type(packed["w_down"])) == (4, np.ndarray)
