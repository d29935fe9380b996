"""A folder means what transformers takes it to mean."""

import io
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import jax
import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from tests.tiny import (
    TOKENS,
    assert_same_leaves,
    assert_same_logits,
    auto_class,
    edit_json,
    rounded,
    tiny_model,
)


@pytest.fixture
def copy_of(tmp_path, folder_of):
    return lambda family: shutil.copytree(folder_of(family), tmp_path / family)


def edit_tensors(folder, **changes):
    save_file(load_file(folder / "model.safetensors") | changes, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"is_causal": False}),
        ("gpt2", {"is_causal": False}),
        ("mistral", {"is_causal": False, "sliding_window": 3}),
        ("gpt2", {"num_attention_heads": 2}),  # an alias counts for more than the key beside it
        ("t5", {"num_attention_heads": 4, "num_heads": 2, "head_dim": 16, "d_kv": 32}),
    ],
)
def test_config_keys_and_their_aliases(tmp_path, copy_of, family, changes):
    edit_json((folder := copy_of(family)) / "config.json", **changes)
    params = jaxoff.load(folder)
    for each in (folder, jaxoff.export(params, tmp_path / "out")):
        assert_same_logits(params, auto_class(family).from_pretrained(each))


def test_a_model_that_is_not_causal_writes_no_text(copy_of):
    edit_json((folder := copy_of("llama")) / "config.json", is_causal=False)
    with pytest.raises(JaxoffError, match="is_causal"):
        jaxoff.generate(jaxoff.load(folder), "a")
    with pytest.raises(JaxoffError, match="cannot write its own"):
        jaxoff.plan(folder)


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "per_layer_config", {"1": {"hidden_act": "relu"}}),
        ("llama", "configuration_files", ["config.4.0.0.json"]),
        ("llama", "transformers_weights", "../other.safetensors"),
        ("gpt2", "add_cross_attention", True),
        ("t5", "is_causal", False),
    ],
)
def test_other_keys_are_refused_by_name(copy_of, family, key, value):
    edit_json((folder := copy_of(family)) / "config.json", **{key: value})
    with pytest.raises(JaxoffError, match=key):
        jaxoff.load(folder)


def test_the_config_may_name_the_weights(tmp_path, copy_of):
    folder = copy_of("llama")
    tiny_model("llama", seed=1).save_pretrained(tmp_path / "other")
    shutil.copy(tmp_path / "other" / "model.safetensors", folder / "best.safetensors")
    edit_json(folder / "config.json", transformers_weights="best.safetensors")
    params = jaxoff.load(folder)
    for each in (folder, jaxoff.export(params, tmp_path / "out")):
        assert_same_logits(params, auto_class("llama").from_pretrained(each))


def test_tensors_that_transformers_passes_over(copy_of, llama):
    folder = copy_of("llama")
    buffers = {"model.rotary_emb.cos_cached": torch.ones(2, dtype=torch.float64)}
    edit_tensors(folder, **buffers, **{"v_head.summary.weight": torch.ones(1, 64)})
    with pytest.warns(JaxoffWarning, match="has v_head, which is no part of a LlamaForCausalLM"):
        assert_same_leaves(jaxoff.load(folder), llama)
    edit_json(folder / "config.json", architectures=["LlamaForRewardModel"])
    with pytest.raises(JaxoffError, match="'LlamaForRewardModel' is not supported"):
        jaxoff.load(folder)


def test_what_the_folder_says_wrongly_and_transformers_never_needs(tmp_path, copy_of, llama):
    edit_json(
        (folder := copy_of("llama")) / "config.json",
        architectures=["LlamaForSequenceClassification"],
    )
    (folder / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.warns(JaxoffWarning, match="has no score.*taken for a LlamaForCausalLM"):
        out = jaxoff.export(jaxoff.load(folder), tmp_path / "out")
    assert_same_logits(llama, auto_class("llama").from_pretrained(out))
    assert not (out / "tokenizer.model").exists()


def test_an_index_may_name_the_tied_copies(tmp_path, folder_of):
    tiny_model("t5").save_pretrained(tmp_path, max_shard_size="100KB")
    index = tmp_path / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")
    edit_json(index, weight_map=files | dict.fromkeys(copies, files["shared.weight"]))
    assert_same_logits(jaxoff.load(tmp_path), auto_class("t5").from_pretrained(tmp_path))


def test_plan_goes_by_the_weights_where_the_config_is_wrong(tmp_path, copy_of):
    edit_json(
        (folder := copy_of("llama")) / "config.json", tie_word_embeddings=True, dtype="bfloat16"
    )
    stored = (
        jaxoff.export(rounded(jaxoff.load(folder)), tmp_path / "out") / "model.safetensors"
    ).read_bytes()
    planned = jaxoff.plan(folder, jaxoff.Config(method="rtn"))
    assert planned.output_bytes == len(stored) - 8 - int.from_bytes(stored[:8], "little")


@pytest.mark.parametrize(
    ("family", "file", "options"),
    [
        (
            "llama",
            "tokenizer.model",
            {"model_type": "bpe", "byte_fallback": True, "vocab_size": 400},
        ),
        (
            "t5",
            "spiece.model",
            {"vocab_size": 120, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        ),
    ],
)
def test_a_tokenizer_that_is_only_a_sentencepiece_model(tmp_path, family, file, options):
    tiny_model(family).save_pretrained(tmp_path / "source")
    lines, trained = (Path(__file__).parents[2] / "LICENSE").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=trained, minloglevel=2, **options
    )
    (tmp_path / "source" / file).write_bytes(trained.getvalue())
    name = {"llama": "LlamaTokenizer", "t5": "T5Tokenizer"}[family]
    edit_json(tmp_path / "source" / "config.json", tokenizer_class=name)
    out = jaxoff.export(jaxoff.load(tmp_path / "source"), tmp_path / "out")
    expected = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()).encode(
        "the Licensor shall"
    )
    assert (
        jaxoff.load(out).tokenizer.encode("the Licensor shall", add_special_tokens=False)
        == expected
    )


def test_a_cache_that_another_client_filled_is_enough_offline(
    tmp_path, monkeypatch, folder_of, llama
):
    """The Hub's client knows the repository's files, and the cache lacks one of them."""
    from huggingface_hub import _snapshot_download, constants

    commit, repository = "a" * 40, tmp_path / "models--owner--model"
    snapshot = shutil.copytree(folder_of("llama"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    entry = _snapshot_download.TreeCacheEntry(size=1, blob_id="0")
    listing = dict.fromkeys(["README.md", *(path.name for path in snapshot.iterdir())], entry)
    monkeypatch.setattr(_snapshot_download, "read_tree_cache", lambda *_: listing)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(huggingface_hub.errors.IncompleteSnapshotError):
        huggingface_hub.snapshot_download("owner/model")
    with pytest.warns(JaxoffWarning, match="cache lacks some of the small files"):
        assert_same_leaves(jaxoff.load("owner/model"), llama)
    (snapshot / "model.safetensors").unlink()
    with pytest.warns(JaxoffWarning), pytest.raises(JaxoffError, match="could not be fetched"):
        jaxoff.load("owner/model")


@pytest.mark.parametrize("statuses", [(404, 200), (404, 503), (503, 200)])
def test_a_mirror_that_names_a_commit_which_it_cannot_list(
    tmp_path, monkeypatch, folder_of, llama, statuses
):
    """`statuses` answer the listings of the commit that it names, and of the one whose files it
    serves.
    """
    from huggingface_hub import _snapshot_download, constants, hf_api

    named, served, files = "a" * 40, "b" * 40, folder_of("llama")
    snapshot = tmp_path / "models--owner--model" / "snapshots" / served

    def list_tree(self, repo_id, *, revision, **_):
        if (status := statuses[revision == served]) != 200:
            response = SimpleNamespace(headers={}, request=None, status_code=status)
            raise huggingface_hub.errors.HfHubHTTPError(str(status), response=response)
        return [
            hf_api.RepoFile(path=path.name, size=path.stat().st_size, oid="0")
            for path in files.iterdir()
        ]

    def fetch(repo_id, filename, **_):
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(files / filename, snapshot)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hf_api.HfApi, "repo_info", lambda *_, **__: SimpleNamespace(sha=named))
    monkeypatch.setattr(hf_api.HfApi, "list_repo_tree", list_tree)
    for module in (huggingface_hub, _snapshot_download):
        monkeypatch.setattr(module, "hf_hub_download", fetch)
    if 503 in statuses:
        with pytest.raises(JaxoffError, match=r"could not be fetched.*503"):
            jaxoff.load("owner/model")
    else:
        assert_same_leaves(loaded := jaxoff.load("owner/model"), llama)
        assert loaded.tokenizer.encode("the Licensor") == llama.tokenizer.encode("the Licensor")


def test_a_nan_weight_is_refused_by_its_name(tmp_path, copy_of, llama, run):
    edit_tensors(
        folder := copy_of("llama"),
        **{"model.layers.1.input_layernorm.weight": torch.full((64,), np.nan)},
    )
    broken, message = jaxoff.load(folder), "model.layers.1.input_layernorm.scale holds NaN"
    on_device = jaxoff.load(folder, parallel=jaxoff.Parallel())
    for job in (
        lambda: jaxoff.evaluate(llama, TOKENS, reference=broken),
        lambda: jaxoff.generate(on_device, "a"),
    ):
        with pytest.raises(JaxoffError, match=message):
            job()
    np.save(tmp_path / "tokens.npy", TOKENS)
    assert run("evaluate", folder, "--data", tmp_path / "tokens.npy", "--json") == (
        2,
        "",
        f"Device: {jax.devices()[0].device_kind}\nError: {message} or infinity, so the model is "
        "broken.\n",
    )


def test_a_pytorch_model_is_pointed_to_from_torch():
    model = tiny_model("llama")
    for job in (
        lambda: jaxoff.quantize(model),
        lambda: jaxoff.quantize(model.state_dict(), jaxoff.Config(method="rtn")),
        lambda: jaxoff.quantize(model.state_dict(), jaxoff.Config(model=model.config)),
        lambda: jaxoff.plan(model),
        lambda: jaxoff.export(model, "out"),
        lambda: jaxoff.OffloadContext(model=model, named_grads={}),
    ):
        with pytest.raises(JaxoffError, match="jaxoff_torch.from_torch"):
            job()
