import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import jaxoff
from jaxoff.models.names import flatten
from tests.tiny import assert_same_leaves, edit_json, rounded, tiny_model


@pytest.fixture
def folder(tmp_path, folder_of):
    return shutil.copytree(folder_of("llama"), tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "sharded", max_shard_size="100KB")
    return tmp_path / "sharded"


def assert_refused(source, message):
    with pytest.raises(jaxoff.JaxoffError, match=message):
        jaxoff.load(source)


def test_shards_load_as_read_only_maps(sharded, llama):
    params = jaxoff.load(sharded)
    assert_same_leaves(params, llama)
    assert not any(leaf.flags.owndata or leaf.flags.writeable for leaf in flatten(params).values())


def test_an_index_that_names_a_tensor_its_shard_lacks(sharded):
    index = sharded / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    wrong = weight_map["model.embed_tokens.weight"]
    edit_json(index, weight_map=weight_map | {"model.norm.weight": wrong})
    assert_refused(sharded, f"{wrong} lacks model.norm.weight")
    edit_json(index, weight_map=weight_map | {"model.norm.weight": "../elsewhere.safetensors"})
    assert_refused(sharded, "beside the index")


def test_a_missing_shard(sharded):
    shard = next(sharded.glob("model-00002*"))
    shard.unlink()
    assert_refused(sharded, shard.name)


def test_a_file_cut_off_anywhere(folder):
    weights = folder / "model.safetensors"
    whole = weights.read_bytes()
    for length in (
        0,
        5,
        100,
        len(whole) - 1,
        *np.random.default_rng(0).integers(0, len(whole), 10),
    ):
        weights.write_bytes(whole[:length])
        assert_refused(folder, "model.safetensors is cut off")


def test_a_git_lfs_pointer(folder):
    (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    )
    assert_refused(folder, "model.safetensors is a Git LFS pointer")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' is not built in"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral' is not supported"),
        ({"rope_parameters": {"rope_type": "linear"}}, "lacks its 'factor'"),
        ({"hidden_act": "sine"}, "'sine' is not supported"),
        ({"hidden_size": "64"}, "hidden_size='64'"),
        ({"rms_norm_eps": "small"}, "wrong kind"),
        ({"num_hidden_layers": 1}, "unexpected model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"intermediate_size": 32}, r"has shape \(96, 64\)"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
    ],
)
def test_a_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    assert_refused(folder, message)


def test_an_unexpected_tensor(folder):
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | {"model.norm.bias": torch.ones(64)}, folder / "new")
    (folder / "new").replace(weights)
    assert_refused(folder, "unexpected model.norm.bias")


def test_a_record_from_a_later_release(tmp_path, llama):
    edit_json(jaxoff.export(llama, tmp_path) / "jaxoff.json", version=2)
    assert_refused(tmp_path, "Upgrade jaxoff")


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_a_quantization_config_that_contradicts_the_tensors(tmp_path, llama, format):
    config = jaxoff.export(rounded(llama, bits=4), tmp_path, format) / "config.json"
    config.write_text(config.read_text().replace('bits": 4', 'bits": 3'))
    assert_refused(tmp_path, "config calls for")


@pytest.mark.parametrize(
    ("error", "message"), [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "spelling")]
)
def test_hub_errors(monkeypatch, error, message):
    def fail(*_, **__):
        raise getattr(huggingface_hub.errors, error)(
            "no", response=SimpleNamespace(headers={}, request=None)
        )

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    assert_refused("some-owner/some-model", message)


def test_paths_that_are_no_model(tmp_path, folder):
    assert_refused(tmp_path / "missing", "no folder")
    assert_refused(tmp_path, "no config.json")
    assert_refused(folder / "config.json", "is a file")
    (folder / "model.safetensors").unlink()
    assert_refused(folder, "no weights")
