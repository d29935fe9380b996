"""The fixture and its logits were written by FlaxGPT2LMHeadModel of transformers 4.46."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import serialization
from flax.core import FrozenDict

import jaxoff
from tests.tiny import assert_same_leaves, relative_error

FIXTURE = Path(__file__).parents[1] / "fixtures" / "flax-gpt2"
IDS = np.array([[3, 1, 4, 1, 5]])


def tree_in(folder):
    return serialization.msgpack_restore((folder / "flax_model.msgpack").read_bytes())


def test_the_file_is_read_and_written_as_transformers_did(tmp_path):
    params = jaxoff.load(FIXTURE)
    assert relative_error(jaxoff.apply(params, IDS), np.load(FIXTURE / "logits.npy")) < 1e-5
    assert_same_leaves(tree_in(jaxoff.export(params, tmp_path, "flax")), tree_in(FIXTURE))


@pytest.mark.parametrize("named", [True, False])
def test_its_tree_comes_back_as_it_was_given(tmp_path, named):
    tree, config = FrozenDict(tree_in(FIXTURE)), json.loads((FIXTURE / "config.json").read_text())
    result = jaxoff.quantize(
        tree, jaxoff.Config(bits=4, method="rtn", model=config if named else None)
    )
    expected = jaxoff.quantize(jaxoff.load(FIXTURE), jaxoff.Config(bits=4, method="rtn"))
    assert isinstance(result, FrozenDict)
    assert_same_leaves(jaxoff.Params(result, config), expected)
    assert_same_leaves(
        jax.jit(jaxoff.dequantize)(result), tree_in(jaxoff.export(expected, tmp_path, "flax"))
    )


def test_a_cut_off_file_and_other_families_are_refused(tmp_path, llama):
    folder = shutil.copytree(FIXTURE, tmp_path / "cut")
    (folder / "flax_model.msgpack").write_bytes(
        (FIXTURE / "flax_model.msgpack").read_bytes()[:2000]
    )
    with pytest.raises(jaxoff.JaxoffError, match="flax_model.msgpack is cut off"):
        jaxoff.load(folder)
    with pytest.raises(jaxoff.JaxoffError, match="is FlaxGPT2's"):
        jaxoff.export(llama, tmp_path / "out", "flax")
