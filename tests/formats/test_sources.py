"""Sources that hold more or less than a plain save: code, templates, scales, damaged settings."""

import json
import os
import shutil
from types import SimpleNamespace

import gguf
import huggingface_hub
import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from tests.formats.test_folders import edit_tensors
from tests.formats.test_gguf import model_of
from tests.formats.test_published import CHANNELS, as_fp8
from tests.tiny import assert_same_leaves, config, edit_json, rounded, stock

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
CHAT = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def copy_of(tmp_path, folder_of):
    return lambda family: shutil.copytree(folder_of(family), tmp_path / "source")


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "code.Own"), ("llama", "code.LlamaForCausalLM"), ("phi3", "owner/name--code.Own")],
)
def test_a_model_with_code_of_its_own_is_refused_unless_it_is_said_to_be_plain(
    run, tmp_path, copy_of, folder_of, family, name
):
    source = copy_of(family)
    edit_json(source / "config.json", auto_map={"AutoModelForCausalLM": name})
    plain = jaxoff.load(folder_of(family))
    for job in (
        lambda: jaxoff.load(source),
        lambda: jaxoff.plan(source),
        lambda: rounded(dict(plain), model=source),
    ):
        with pytest.raises(JaxoffError, match=f"{name}.*--ignore-code"):
            job()
    assert_same_leaves(jaxoff.load(source, ignore_code=True), plain)
    assert jaxoff.plan(source, jaxoff.Config(ignore_code=True)).output_bytes
    for command in (["inspect", source], ["export", source, tmp_path / "out"], ["plan", source]):
        assert run(*command)[0] == 2
        assert run(*command, "--ignore-code")[0] == 0


def test_code_that_transformers_has_taken_in_needs_no_flag(copy_of):
    source = copy_of("phi3")
    auto_map = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    edit_json(source / "config.json", auto_map=auto_map)
    assert type(stock(source)) is transformers.Phi3ForCausalLM
    with pytest.warns(JaxoffWarning, match="taken for transformers' Phi3ForCausalLM"):
        jaxoff.load(source)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processor_s_chat_template_is_the_model_s(tmp_path, name):
    source = jaxoff.export(model_of(), tmp_path / "source")
    (source / "chat_template.jinja").unlink(missing_ok=True)
    (source / name).write_text(json.dumps({"chat_template": TEMPLATE}))
    params = jaxoff.load(source)
    assert params.tokenizer.apply_chat_template(CHAT, tokenize=False) == "<user>Hi"
    header = gguf.GGUFReader(jaxoff.export(params, tmp_path / "out.gguf")).fields
    assert header["tokenizer.chat_template"].contents() == TEMPLATE


def test_a_fine_tune_s_tokenizer_replaces_a_template_only_with_one_of_its_own(copy_of):
    source = copy_of("gpt2")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assets = jaxoff.load(source).assets
    saved = transformers.AutoTokenizer.from_pretrained(source)
    assert assets.with_tokenizer(saved).tokenizer.chat_template == TEMPLATE
    with_own = assets.with_files({"chat_template.jinja": b"own"})
    assert "chat_template.json" not in with_own.files  # The processor would prefer it.
    in_config = with_own.with_files({"tokenizer_config.json": b'{"chat_template": "newer"}'})
    assert in_config.tokenizer.chat_template == "newer"


def rounding_tensors(attention="model.layers.0.self_attn"):
    tensors = {}
    for letter in "qkv":
        tensors[f"{attention}.{letter}_scale"] = torch.ones(1)
        tensors[f"{attention}.{letter}_zero_point"] = torch.zeros(1).to(torch.float8_e4m3fn)
    return tensors


def test_fp8_with_what_a_server_needs_to_round_activations(tmp_path, folder_of):
    fp8, dense = as_fp8(folder_of("llama"), tmp_path, CHANNELS)
    layer = "model.layers.0.self_attn.k_proj"
    extra = {
        f"{layer}.{name}": torch.ones(1)
        for name in ("input_scale", "input_zero_point", "output_scale", "k_scale")
    }
    offsets = f"{layer}.weight_zero_point"
    extra[offsets] = torch.zeros(32, 1).to(torch.float8_e4m3fn)
    edit_tensors(fp8, **extra, **rounding_tensors())
    assert_same_leaves(jaxoff.dequantize(jaxoff.load(fp8)), jaxoff.load(dense))
    edit_tensors(fp8, **{offsets: torch.ones(32, 1).to(torch.float8_e4m3fn)})
    with pytest.raises(JaxoffError, match=f"{offsets} is not zero"):
        jaxoff.load(fp8)


def test_a_packed_source_passes_on_only_the_cache_scales_that_an_export_describes(tmp_path, llama):
    packed = rounded(llama)
    source = jaxoff.export(packed, tmp_path / "source")
    zeros = {"model.layers.0.mlp.up_proj.weight_zero_point": torch.zeros(96, 1, dtype=torch.int8)}
    edit_tensors(source, **zeros, **rounding_tensors())
    quantization = json.loads((source / "config.json").read_text())["quantization_config"]

    def exported_with(**scheme):
        edit_json(
            source / "config.json", quantization_config=quantization | {"kv_cache_scheme": scheme}
        )
        params = jaxoff.load(source)
        assert_same_leaves(params, packed)
        out = jaxoff.export(params, tmp_path / scheme["type"])
        return {name[-7:] for name in load_file(out / "model.safetensors") if "attn.k_s" in name}

    assert exported_with(type="float", num_bits=8, strategy="tensor") == {"k_scale"}
    with pytest.warns(JaxoffWarning, match="kv_cache_scheme"):
        assert exported_with(type="int", num_bits=8, strategy="tensor") == set()


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gemma4_text", "1.self_attn.k_", "2.self_attn.k_"),
        ("gemma4_text", "1.self_attn.v_", "2.self_attn.v_"),
        ("gemma4_text:experts", "1.self_attn.k_proj", "1.self_attn.v_proj"),
    ],
)
def test_gemma_4_may_store_keys_and_values_that_it_shares(copy_of, folder_of, family, old, new):
    source = copy_of(family)
    tensors = load_file(source / "model.safetensors")
    unused = {name.replace(old, new): -each for name, each in tensors.items() if old in name}
    assert unused and not unused.keys() & tensors.keys()
    edit_tensors(source, **unused)
    assert not unused.keys() & stock(source).state_dict().keys()
    assert_same_leaves(jaxoff.load(source), jaxoff.load(folder_of(family)))


@pytest.fixture
def unlisted(tmp_path, monkeypatch, folder_of):
    """A Hub that cannot list owner/model, of which the cache has only the config and the weights.

    It gives the set of the files that the Hub serves, or refuses all if that is empty.
    """
    from huggingface_hub import constants, errors, hf_api

    repository = tmp_path / "models--owner--model"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(folder_of("llama") / name, snapshot)
    served = set(os.listdir(folder_of("llama")))  # noqa: PTH208
    response = SimpleNamespace(headers={}, request=None, status_code=503)

    def fail(*_, **__):
        raise errors.HfHubHTTPError("503", response=response)

    def fetch(repo_id, filename, **_):
        if not served:
            fail()
        if filename not in served:
            raise errors.RemoteEntryNotFoundError("404", response=response)
        return shutil.copy(folder_of("llama") / filename, snapshot)

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(hf_api.HfApi, "repo_info", fail)
    monkeypatch.setattr(hf_api.HfApi, "list_repo_tree", fail)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fetch)
    return served


def test_without_a_listing_the_small_files_are_fetched_by_name(unlisted, llama):
    assert jaxoff.load("owner/model").assets.files == llama.assets.files


def test_without_the_hub_a_missing_tokenizer_is_named(unlisted, llama):
    unlisted.clear()
    with pytest.warns(JaxoffWarning, match="cache lacks the tokenizer, .*chat_template.jinja"):
        assert_same_leaves(jaxoff.load("owner/model"), llama)


@pytest.mark.parametrize("content", ["", "null", "[" * 100_000], ids=["empty", "null", "deep"])
@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer_config.json", "modules.json"]
)
def test_damaged_settings_give_one_message(run, tmp_path, copy_of, name, content):
    source = copy_of("llama")
    (source / name).write_text(content)
    code, _, log = run("export", source, tmp_path / "out")
    assert (code, log.count("\n")) == (2, 1)
    assert name in log


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config.json", "eos_token_id", "1"),
        ("generation_config.json", "eos_token_id", [1, 2.0]),
        ("generation_config.json", "temperature", "0.7"),
        ("generation_config.json", "top_k", 2**40),
        ("generation_config.json", "top_p", float("nan")),
        ("generation_config.json", "do_sample", "false"),
        ("tokenizer_config.json", "model_max_length", "64"),
    ],
)
def test_a_number_that_a_runtime_would_not_take_is_refused(tmp_path, copy_of, name, key, value):
    source = copy_of("llama")
    edit_json(source / name, **{key: value})
    with pytest.raises(JaxoffError, match=f"{name} .* has {key}="):
        jaxoff.export(jaxoff.load(source), tmp_path / "out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_that_windows_saved_are_exported_as_transformers_reads_them(
    tmp_path, copy_of, llama, encoding
):
    source = copy_of("llama")
    for path in source.glob("*.json"):
        path.write_bytes(path.read_text().encode(encoding))
    (source / "README.md").write_bytes("---\r\nlicense: mit\r\n---\r\n".encode(encoding))
    assert jaxoff.load(source).assets.licence == {"license": "mit"}
    assert jaxoff.load(source).tokenizer.encode("é") == llama.tokenizer.encode("é")
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(out).encode("é") == llama.tokenizer.encode(
        "é"
    )
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == 1


@pytest.mark.parametrize("change", [{"seconds": "long"}, {"settings": []}, {"blocks": [3]}])
def test_a_record_with_wrong_figures_gives_one_message(tmp_path, llama, change):
    record = jaxoff.export(rounded(llama), tmp_path) / "jaxoff.json"
    edit_json(record, report=json.loads(record.read_text())["report"] | change)
    with pytest.raises(JaxoffError, match="jaxoff.json is damaged"):
        jaxoff.load(tmp_path)


@pytest.mark.parametrize(("start", "stop"), [(0.5, 1), (0.3, 0.7)])
def test_zeros_that_a_broken_download_left_in_our_safetensors_are_noticed(
    tmp_path, llama, start, stop
):
    path = jaxoff.export(llama, tmp_path) / "model.safetensors"
    data = np.fromfile(path, np.uint8)
    data[int(start * len(data)) : int(stop * len(data))] = 0
    data.tofile(path)
    with pytest.raises(JaxoffError, match="model.safetensors is damaged, with zeros"):
        jaxoff.load(tmp_path)


def test_a_model_of_zeros_is_not_damaged(tmp_path, llama):
    zeros = jax.tree.map(np.zeros_like, llama)
    assert_same_leaves(jaxoff.load(jaxoff.export(zeros, tmp_path)), zeros)


def test_a_folder_whose_name_is_not_utf_8(tmp_path, llama):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    for params, format in ((llama, "dense"), (model_of(), "gguf")):
        loaded = jaxoff.load(jaxoff.export(params, folder / format, format))
        assert_same_leaves(loaded, params)
    lone = (folder / "gguf" / "model.gguf").rename(tmp_path / f"{folder.name}.gguf")
    assert_same_leaves(jaxoff.load(jaxoff.export(jaxoff.load(lone), tmp_path / "a.gguf")), params)
    named = jaxoff.export(llama, folder / folder.name)
    assert_same_leaves(jaxoff.load(jaxoff.export(jaxoff.load(named), tmp_path / "again")), llama)
    saved = jaxoff.save(llama, tmp_path / "saved").rename(folder / "saved")
    spilling = config(offload=jaxoff.Offload(dir=folder, activations="disk"))
    for job in (
        lambda: jaxoff.save(llama, folder / "checkpoint"),
        lambda: jaxoff.load(saved),
        lambda: jaxoff.quantize(llama, spilling),
    ):
        with pytest.raises(JaxoffError, match="not UTF-8"):
            job()
