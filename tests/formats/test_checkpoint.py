import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from orbax.checkpoint import v1 as orbax

import jaxoff
from jaxoff import JaxoffError, Parallel
from jaxoff_torch import from_torch
from tests.tiny import assert_same_leaves, edit_json, rounded, tiny_model

MESH = Parallel(tensor=2, pipeline=2)


@pytest.fixture(scope="module")
def packed(folder_of):
    return rounded(jaxoff.load(folder_of("llama")), bits=3, group_size=32, symmetric=False)


@pytest.fixture(scope="module")
def saved(packed, tmp_path_factory):
    return jaxoff.save(packed, tmp_path_factory.mktemp("saved"))


@pytest.mark.cpu_devices
def test_a_global_checkpoint_loads_on_any_mesh_or_none(packed, saved, tmp_path):
    sharded = jaxoff.load(saved, parallel=MESH)
    assert len(sharded["model"]["embed_tokens"]["embedding"].devices()) == 2
    folder = jaxoff.save(sharded, tmp_path / "second one")
    for parallel in (None, Parallel(tensor=4), Parallel(data=2)):
        loaded = jaxoff.load(folder, parallel=parallel)
        assert_same_leaves(loaded, packed)
        assert (loaded.report, loaded.tokenizer.encode("ab")) == (
            packed.report,
            packed.tokenizer.encode("ab"),
        )
    stock = orbax.load(folder / "weights")
    np.testing.assert_array_equal(stock["model"]["norm"]["scale"], packed["model"]["norm"]["scale"])


@pytest.mark.cpu_devices
def test_a_local_checkpoint_loads_only_where_it_was_saved(tmp_path):
    params = from_torch(tiny_model("gpt2", vocab_size=257).to(torch.bfloat16))
    first = jaxoff.load(jaxoff.save(params, tmp_path / "first", "local", parallel=MESH))
    folder = jaxoff.save(first, tmp_path / "second", "local")
    assert_same_leaves(jaxoff.load(folder, parallel=MESH), params)
    with pytest.raises(JaxoffError, match=r'Parallel\(tensor=2, pipeline=2\).*layout="global"'):
        jaxoff.load(folder, parallel=Parallel(tensor=2))


def test_nothing_is_overwritten_unasked_or_left_to_hide_the_new_model(llama, packed, tmp_path):
    jaxoff.export(llama, tmp_path)
    with pytest.raises(JaxoffError, match="not empty"):
        jaxoff.save(packed, tmp_path)
    with pytest.raises(JaxoffError, match="would hide"):
        jaxoff.save(packed, tmp_path, "local", overwrite=True)
    for write, params in ((jaxoff.save, llama), (jaxoff.save, packed), (jaxoff.export, llama)):
        assert_same_leaves(jaxoff.load(write(params, tmp_path, overwrite=True)), params)
    assert not (tmp_path / "weights").exists()


def test_a_folder_of_weights_loses_only_what_a_checkpoint_put_there(tmp_path, llama):
    (jaxoff.save(llama, tmp_path) / "weights" / "mine.bin").write_text("mine")
    jaxoff.export(llama, tmp_path, overwrite=True)
    with pytest.raises(JaxoffError, match="no part of a checkpoint"):
        jaxoff.save(llama, tmp_path, overwrite=True)
    assert [path.name for path in (tmp_path / "weights").iterdir()] == ["mine.bin"]


def flip_a_byte(folder):
    data = max(
        (path for path in (folder / "weights").rglob("*") if path.is_file()),
        key=lambda p: p.stat().st_size,
    )
    content = bytearray(data.read_bytes())
    content[len(content) // 2] ^= 1
    data.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_byte, "has changed since it was saved"),
        (lambda folder: shutil.rmtree(folder / "weights"), "are damaged"),
        (
            lambda folder: edit_json(folder / "config.json", num_hidden_layers=3),
            "lacks model.layers.2",
        ),
        (
            lambda folder: edit_json(folder / "config.json", num_hidden_layers=1),
            "unexpected model.layers.1",
        ),
        (
            lambda folder: edit_json(folder / "config.json", vocab_size=100),
            "do not match its config|the config asks for",
        ),
        (lambda folder: edit_json(folder / "checkpoint.json", leaves=None), "is damaged"),
    ],
)
@pytest.mark.cpu_devices
def test_damage_is_named(saved, tmp_path, damage, message):
    damage(shutil.copytree(saved, tmp_path, dirs_exist_ok=True))
    for parallel in (None, Parallel(tensor=2)):
        with pytest.raises(JaxoffError, match=message):
            jaxoff.load(tmp_path, parallel=parallel)


@pytest.mark.parametrize("name", ["checkpoint-v1-global", "checkpoint-v1-local"])
@pytest.mark.cpu_devices
def test_version_1_opens(name):
    fixtures = Path(__file__).parents[1] / "fixtures"
    loaded = jaxoff.load(fixtures / name)
    assert_same_leaves(
        jax.device_get(loaded), jaxoff.load(fixtures / "export-v1" / "compressed-tensors")
    )
