import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxoff
from jaxoff import Config, JaxoffError
from jaxoff.models.names import flatten
from tests.tiny import assert_same_leaves

FIXTURE = Path(__file__).parents[1] / "fixtures" / "tree-checkpoint-v1"
WEIGHTS = np.sin(np.arange(2 * 32 * 4, dtype=np.float32)).reshape(2, 32, 4)


def own_tree():
    tree = {
        "scan": {"kernel": WEIGHTS, "bias": WEIGHTS[:, 0].astype(jnp.bfloat16)},
        "mean": np.float64(0.5),
    }
    tree |= {"a: b/ü": [np.arange(3), np.zeros((0, 2), bool), jnp.asarray(WEIGHTS[0]).T]}
    return jaxoff.quantize(tree, Config(bits=3, symmetric=False, method="rtn")) | {
        "step": 7,
        "name": "x",
    }


def assert_same_tree(loaded, tree):
    assert jax.tree.structure(loaded) == jax.tree.structure(tree)
    jax.tree.map(
        lambda ours, theirs: np.testing.assert_array_equal(ours, theirs, strict=True), loaded, tree
    )


def test_a_tree_comes_back_with_its_report(tmp_path):
    tree = own_tree()
    folder = jaxoff.save(tree, tmp_path / "out")
    loaded = jaxoff.load(folder, like=tree)
    assert_same_tree(loaded, tree)
    assert flatten(jaxoff.load(folder)).keys() == flatten(tree).keys()
    # JSON has lists where the report had tuples.
    assert json.dumps(jaxoff.report(loaded).to_json()) == json.dumps(jaxoff.report(tree).to_json())
    assert jaxoff.report(loaded).blocks[0].layers["scan"]["bits"] == 3
    assert jaxoff.report(jax.tree.map(lambda leaf: leaf, tree)) is None


def test_version_1_opens():
    assert_same_tree(jaxoff.load(FIXTURE, like=own_tree()), own_tree())


def test_a_module_comes_back_from_its_shapes_alone(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(32, 4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))

    model, x = jaxoff.quantize(build(), Config(method="rtn")), WEIGHTS[0].T
    loaded = jaxoff.load(jaxoff.save(model, tmp_path), like=nnx.eval_shape(build))
    assert nnx.graphdef(loaded) == nnx.graphdef(model)
    assert jaxoff.report(loaded).bits_per_weight == jaxoff.report(model).bits_per_weight == 9
    np.testing.assert_array_equal(loaded(x), model(x))


def test_either_kind_of_model_replaces_the_other_only_when_asked(llama, tmp_path):
    jaxoff.export(llama, tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(JaxoffError, match="not empty"):
        jaxoff.save(own_tree(), tmp_path)
    jaxoff.save(own_tree(), tmp_path, overwrite=True)
    assert {path.name for path in tmp_path.iterdir()} == {
        "jaxoff-tree.json",
        "jaxoff-tree.safetensors",
        "notes.txt",
    }
    jaxoff.save(jaxoff.load(tmp_path, like=own_tree()), tmp_path, overwrite=True)
    assert_same_tree(jaxoff.load(tmp_path, like=own_tree()), own_tree())
    assert_same_leaves(jaxoff.load(jaxoff.export(llama, tmp_path, overwrite=True)), llama)


def test_mistakes_and_damage_are_named(tmp_path, folder_of, run):
    for tree, message in (
        ({"f": print}, "cannot be saved"),
        ("model", "expected Params"),
        ({"a.b": 1, "a": {"b": 2}}, "same"),
    ):
        with pytest.raises(JaxoffError, match=message):
            jaxoff.save(tree, tmp_path)
    jaxoff.save(tree := own_tree(), tmp_path)
    for like, message in (
        (tree | {"more": 1}, "has the leaf more"),
        (tree | {"mean": np.zeros(2)}, "has shape"),
    ):
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(tmp_path, like=like)
    with pytest.raises(JaxoffError, match="like is for"):
        jaxoff.load(folder_of("llama"), like=tree)
    for command in (["inspect", tmp_path], ["generate", tmp_path, "Hello"]):
        code, _, message = run(*command)
        assert code == 2 and "a model of your own" in message

    manifest, weights = tmp_path / "jaxoff-tree.json", tmp_path / "jaxoff-tree.safetensors"
    text, data = manifest.read_text(), weights.read_bytes()
    for old, new, message in (
        ('"bits": 3', '"bits": 4', "do not fit"),
        ("layout", "x", "damaged"),
    ):
        manifest.write_text(text.replace(old, new))
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(tmp_path)
    manifest.write_text(text)
    weights.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(JaxoffError, match="has changed"):
        jaxoff.load(tmp_path)
