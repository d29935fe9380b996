"""A `QArray` in code that was written for arrays."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn, nnx, serialization

import jaxoff
from benchmarks.own_models import LinenModel, NNXModel
from jaxoff import Config, JaxoffError, QArray
from jaxoff.models.names import flatten
from tests.tiny import case, relative_error

RTN = Config(bits=4, method="rtn")
RANDOM = np.random.default_rng(0)
WEIGHT, X = (RANDOM.standard_normal(shape, np.float32) for shape in ((64, 24), (5, 64)))
TOKENS = RANDOM.integers(0, 96, (2, 5))


def rounded(weight, cfg=RTN, name="kernel"):
    return jaxoff.quantize({name: weight}, cfg)[name]


def dense_shapes(function, *arguments):
    """Of the float matrices that products read, in the program that is left once `jit` has dropped
    what is unused.
    """
    dots = re.findall(r"dot_general .*: \((.*)\) ->", jax.jit(function).lower(*arguments).as_text())
    return {
        tuple(map(int, shape.split("x")))
        for dot in dots
        for shape in re.findall(r"<([\dx]+)xf32>", dot)
    }


@pytest.mark.parametrize(
    "use",
    [
        lambda w: X @ w,
        lambda w: w.T @ jnp.asarray(X).T,
        lambda w: jnp.einsum("ti,io->ot", X, w) + jnp.dot(X, w).T,
        lambda w: (1 - w * 2 + w / 3)[3:9].astype(jnp.bfloat16).reshape(-1),
        lambda w: 1.0 * (w == 0) + 2.0 * (w > 0.5) + (w != w[0, 0]),
        lambda w: jnp.take(w, jnp.array([3, 1]), axis=0) + w[5] - w.mean() + len(w) * w.ndim,
    ],
)
def test_it_gives_what_its_dense_array_gives(use):
    q = rounded(WEIGHT)
    expected = use(q.dequantize())
    for result in (use(q), jax.jit(use)(q), jax.jit(jaxoff.keep_packed(use))(q)):
        assert result.dtype == expected.dtype
        assert relative_error(result, expected) < 1e-5
    np.testing.assert_array_equal(np.asarray(q), q.dequantize())
    assert (q.dtype, q.ndim, q.size) == (np.float32, 2, WEIGHT.size)


# Seeds 0 and 2 have the weights on the right, and 4 has them on the left. Only 2 has many tokens.
@pytest.mark.parametrize("seed", [case(seed, in_ci=seed in (0, 2, 4)) for seed in range(8)])
def test_any_einsum_over_its_input_axes_reads_the_packed_words(seed):
    random, sizes = (
        np.random.default_rng(seed),
        dict(zip("tijkl", (1 + seed % 3, 4, 8, 3, 5), strict=True)),
    )
    x_axes, w_axes, out_axes = (
        "".join(random.permutation(list(axes))) for axes in ("tij", "ijkl", "tkl")
    )
    x, matrix = (
        random.standard_normal(shape, np.float32)
        for shape in ([sizes[a] for a in x_axes], (32, 15))
    )
    cfg = replace(RTN, bits=2 + seed % 7, symmetric=bool(seed % 2))
    input_axes = tuple(map(w_axes.index, "ij"))
    q = rounded(matrix, cfg).reshape_parts(tuple(sizes[a] for a in w_axes), input_axes)

    def use(x, w):
        formula, operands = ([x_axes, w_axes], [x, w]) if seed < 4 else ([w_axes, x_axes], [w, x])
        return jnp.einsum(f"{','.join(formula)}->{out_axes}", *operands)

    packed = jaxoff.keep_packed(use)
    assert relative_error(jax.jit(packed)(x, q), use(x, q.dequantize())) < 1e-5
    assert any(np.prod(shape) == q.size for shape in dense_shapes(packed, x, q)) == (sizes["t"] > 2)


def test_other_products_and_transforms_stay_right():
    stack, x = rounded(np.stack([WEIGHT, -2 * WEIGHT])), X[:1]

    def use(stack, x):
        by_layer = jax.vmap(lambda w: x @ w)(stack)
        backward = jax.grad(lambda x: (x @ stack[1]).sum())(x)
        branch = jax.lax.cond(x.sum() > 0, lambda: x @ stack[0], lambda: x @ stack[1])
        coarse = x @ jnp.asarray(stack[0]).astype(jnp.float8_e4m3fn).astype(jnp.float32)
        return (
            by_layer,
            backward,
            branch,
            coarse,
            jnp.einsum("ti,lio->lto", x, stack),
            jnp.einsum("li,lio->lo", X[:2], stack),
        )

    results = jax.jit(jaxoff.keep_packed(use))(stack, x)
    for ours, expected in zip(results, jax.jit(use)(stack.dequantize(), x), strict=True):
        assert relative_error(ours, expected) < 1e-5


@pytest.mark.parametrize("grid", ["int", "nf4"])
def test_a_stack_can_be_scanned_however_it_was_made(grid):
    weights, cfg = RANDOM.standard_normal((3, 64, 64), np.float32), Config(grid=grid, method="rtn")
    layers = [rounded(each, cfg) for each in weights]
    expected = X @ layers[0].dequantize() @ layers[1].dequantize() @ layers[2].dequantize()
    stacks = (
        rounded(weights, cfg),
        jax.tree.map(lambda *parts: jnp.stack(parts), *layers),
        jax.vmap(lambda each: rounded(each, cfg))(weights),
    )
    for stack in stacks:
        assert (stack.shape, stack.input_axes) == ((3, 64, 64), (1,))
        assert (
            relative_error(jax.lax.scan(lambda x, w: (x @ w, None), X, stack)[0], expected) < 1e-5
        )
        assert [(type(each), each.shape) for each in stack] == [(QArray, (64, 64))] * 3
    restored = serialization.from_bytes(
        rounded(0 * weights, cfg), serialization.to_bytes(stacks[1])
    )
    np.testing.assert_array_equal(restored.dequantize(), stacks[0].dequantize())


def test_a_leaf_that_the_first_release_stored_along_other_axes_opens():
    weights = RANDOM.standard_normal((2, 32, 8), np.float32)
    # By the name "out", its first two axes are the inputs.
    stored = {"out": {"kernel": rounded(weights)}}
    template = jaxoff.quantize({"out": {"kernel": weights}}, RTN)
    assert template["out"]["kernel"].input_axes != stored["out"]["kernel"].input_axes
    restored = serialization.from_bytes(template, serialization.to_bytes(stored))
    np.testing.assert_array_equal(
        restored["out"]["kernel"].dequantize(), stored["out"]["kernel"].dequantize()
    )


def randomized(shapes):
    """Flax's initializers take longer to compile than the models do."""
    random = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: jnp.float32(random.normal(0, 0.2, leaf.shape)), shapes)


def linen_model():
    model = LinenModel()
    params = randomized(jax.eval_shape(model.init, jax.random.key(0), TOKENS))
    cfg = replace(RTN, rules=[("params.embed.embedding", {"bits": 8})])
    return model.apply, jaxoff.keep_packed(model.apply), jaxoff.quantize(params, cfg)


def nnx_model():
    """Its layers are NNX's own, so it needs no `keep_packed`."""
    apply = jax.jit(NNXModel.__call__)
    return apply, apply, jaxoff.quantize(randomized(jax.eval_shape(NNXModel)), RTN)


@pytest.mark.parametrize("make", [linen_model, nnx_model], ids=["linen", "nnx"])
def test_a_model_runs_unchanged_under_jit_grad_and_scan(make):
    apply, packed, qparams = make()
    dense = jaxoff.dequantize(qparams)

    def outputs(function, params):
        loss = jax.value_and_grad(lambda nudge: (function(params, TOKENS, nudge) ** 2).mean())
        return function(params, TOKENS[:1, :1]), *loss(jnp.zeros(32))

    expected = jax.jit(outputs, static_argnums=0)(apply, dense)
    for function in {apply, packed}:
        for ours, theirs in zip(
            jax.jit(outputs, static_argnums=0)(function, qparams), expected, strict=True
        ):
            assert relative_error(ours, theirs) < 1e-4
    assert max(map(np.prod, dense_shapes(apply, dense, TOKENS[:1, :1]))) >= 32 * 32
    assert max(map(np.prod, dense_shapes(packed, qparams, TOKENS[:1, :1]))) < 32 * 32


@pytest.mark.parametrize("use_bias", [False, True])
def test_scanned_layers_are_recognized_with_and_without_biases(use_bias):
    shapes = jax.eval_shape(LinenModel(use_bias=use_bias).init, jax.random.key(0), TOKENS)["params"]
    leaves = flatten(jax.eval_shape(lambda params: jaxoff.quantize(params, RTN), shapes))
    found = {
        name: (leaf.stack, leaf.input_axes)
        for name, leaf in leaves.items()
        if isinstance(leaf, QArray)
    }
    for name, axes in {
        "attention.key.kernel": (0,),
        "attention.out.kernel": (0, 1),
        "up.kernel": (0,),
        "w": (0,),
    }.items():
        assert found[f"first.{name}"] == ((), axes)
        assert found[f"blocks.{name}"] == ((3,), tuple(axis + 1 for axis in axes))


def test_only_what_is_stacked_is_taken_for_a_stack():
    def layouts(**shapes):
        tree = {
            name.replace("_", "."): jax.ShapeDtypeStruct(shape, jnp.float32)
            for name, shape in shapes.items()
        }
        leaves = jax.eval_shape(lambda tree: jaxoff.quantize(tree, RTN), tree).values()
        return {(leaf.stack, leaf.rows) for leaf in leaves if isinstance(leaf, QArray)}

    assert layouts(gate_kernel=(256, 2, 64), up_kernel=(256, 2, 64)) == {((), 512)}
    assert layouts(a_kernel=(7, 7, 1, 8), b_kernel=(7, 7, 1, 8)) == {((), 49)}
    assert (
        layouts(weight=(3, 8, 16), bias=(3, 8)) == layouts(w=(3, 16, 8), b=(3, 8)) == {((3,), 16)}
    )


def test_unboxing_takes_off_flaxs_boxes_and_leaves_the_weights_packed():
    layer = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "model")))
    boxed = jaxoff.quantize(layer.init(jax.random.key(0), X), RTN)
    unboxed = nn.unbox(boxed)
    assert type(unboxed["params"]["kernel"]) is QArray
    for params in (boxed, unboxed):
        np.testing.assert_array_equal(
            layer.apply(params, X), layer.apply(jaxoff.dequantize(boxed), X)
        )


def test_what_a_module_shares_stays_shared(tmp_path):
    class Tied(nnx.Module):
        def __init__(self):
            self.first = self.second = nnx.Linear(64, 64, rngs=nnx.Rngs(0))
            self.w = jnp.asarray(WEIGHT)

    model = jaxoff.quantize(Tied(), RTN)
    assert jaxoff.report(model).bytes_after == sum(
        each.nbytes for each in jax.tree.leaves(nnx.state(model))
    )
    loaded = jaxoff.load(jaxoff.save(model, tmp_path), like=Tied())
    for each in (model, loaded, nnx.jit(lambda model: jaxoff.quantize(model, RTN))(Tied())):
        assert each.first is each.second and isinstance(each.w, QArray)
        np.testing.assert_allclose(
            each.second(X) @ each.w, model.first(X) @ model.w.dequantize(), rtol=1e-5
        )


@pytest.mark.cpu_devices
def test_in_the_callers_mesh():
    layer, by_rows = nnx.Linear(64, 8, rngs=nnx.Rngs(0)), jax.P("data", None)
    expected = jaxoff.dequantize(jaxoff.quantize(layer, RTN))(X[:2])
    with jax.set_mesh(jax.make_mesh((2,), ("data",))):
        model = jaxoff.quantize(layer, RTN)
        for outputs in (
            model(jax.device_put(X[:2], by_rows)),
            model(jnp.asarray(X[:2]), out_sharding=by_rows),
        ):
            assert jax.typeof(outputs).sharding.spec == by_rows
            assert relative_error(outputs, expected) < 1e-5


def test_a_module_keeps_its_state_and_its_own_dtype():
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(
            nnx.Linear(64, 8, dtype=jnp.bfloat16, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        )

    source = build()
    model = jaxoff.quantize(source, RTN)
    dense = jaxoff.dequantize(model)
    assert model.layers[0](X).dtype == jnp.bfloat16
    assert relative_error(nnx.jit(lambda model: model(X))(model), dense(X)) < 0.02
    assert relative_error(model.layers[1].mean[...], dense.layers[1].mean[...]) < 0.02
    assert nnx.graphdef(source) == nnx.graphdef(build()) and not source.layers[1].mean[...].any()


@pytest.mark.parametrize(
    "damage",
    [
        lambda q: jax.tree.map(lambda x: x.astype(jnp.bfloat16), q),
        lambda q: replace(q, bits=2),
        lambda q: replace(q, group_size=32),
        lambda q: replace(q, group_size=48),
        lambda q: replace(q, scales=q.scales[:, :1]),
        lambda q: replace(q, scales=None),
        lambda q: replace(q, shape=(64, 12)),
        lambda q: replace(q, kind="unknown"),
    ],
)
def test_parts_that_do_not_fit_the_grid_are_an_error(damage, tmp_path):
    q = damage(rounded(WEIGHT))
    uses = (
        lambda: X @ q,
        q.dequantize,
        lambda: serialization.to_bytes(q),
        lambda: jaxoff.save({"w": q}, tmp_path / "out"),
    )
    for use in uses:
        with pytest.raises(JaxoffError, match="do not fit its grid"):
            use()
    assert not (tmp_path / "out").exists()
