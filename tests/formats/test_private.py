"""Nothing private is in what jaxoff writes, and nothing in a model's files steers the terminal."""

import getpass
import json
import os
import shutil
import socket
import sys

import numpy as np
import pytest
import transformers
from huggingface_hub import ModelCard

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.models.private import without_private
from tests.formats.test_multimodal import save_multimodal
from tests.tiny import TOKENS, config, edit_json, rounded

SECRET = "s3cret"
LICENCES = ("LICENSE", "license.txt", "LICENSE-MODEL.md", "Notice", "USE_POLICY.md", "LICENSE_ACME")
LOOKALIKES = ("license_key.txt", "license.key", "LICENSE.bak", "license_server.py", "NOTICE_hr.txt")
ESCAPE = "\x1b]0;title\x07\x9b2J\u202e"


@pytest.fixture
def source(tmp_path, folder_of):
    return shutil.copytree(folder_of("llama"), tmp_path / SECRET / "source")


def assert_nothing_private(folder, *more):
    words = [SECRET, f"/{getpass.getuser()}", *more]
    if len(socket.gethostname()) > 8:  # A shorter one may be among the weights by chance.
        words.append(socket.gethostname())
    for path in filter(os.path.isfile, folder.rglob("*")):
        assert [word for word in words if word.encode() in path.read_bytes()] == [], path


@pytest.mark.parametrize("format", ["compressed-tensors", "checkpoint"])
def test_what_a_trainer_left_in_the_source_is_not_published(tmp_path, source, format):
    left = {
        "_name_or_path": f"{SECRET}/run",
        "output_dir": f"runs/{SECRET}",
        "trained": [{"on": [f"~/{SECRET}"], "from": f"C:\\Users\\{SECRET}"}],
        "dataset": f"{SECRET}.jsonl",
        "use_auth_token": SECRET,
        "arguments": {"push_to_hub_token": SECRET, "env": {"HF_TOKEN": SECRET}},
        "command": f"train.py --data=/srv/{SECRET}",
        "login": "hf_" + SECRET * 6,
    }
    for name in ("config.json", "generation_config.json", "tokenizer_config.json"):
        edit_json(source / name, **left)
    edit_json(source / "tokenizer_config.json", special_tokens_map_file=str(source / "map.json"))
    (source / "README.md").write_text(
        f"---\nlicense: other\nlicense_key: {SECRET}\nlicense_link: ./LICENSE_ACME\n---\n"
    )
    (source / "modules.json").write_text('[{"idx": 1, "type": "a.b.Pooling", "path": "1_Pooling"}]')
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling" / "config.json").write_text("{}")
    for name in (*LOOKALIKES, "vocab.txt", ".env", "1_Pooling/.env", "1_Pooling/notes.txt"):
        (source / name).write_text(SECRET)
    for name in LICENCES:
        (source / name).write_text("terms")
    data = source.parent / f"{SECRET}.npy"
    np.save(data, TOKENS)
    with pytest.warns(JaxoffWarning, match="Exports leave out .*license_key.txt"):
        loaded = jaxoff.load(source)
    offload = jaxoff.Offload(dir=source.parent / "work")
    params = rounded(loaded, data=data, offload=offload)
    if format == "checkpoint":
        out = jaxoff.save(params, tmp_path / "out")
    else:
        out = jaxoff.export(params, tmp_path / "out", format)
    assert_nothing_private(out, str(tmp_path))
    assert all((out / name).is_file() for name in (*LICENCES, "1_Pooling/config.json"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert tokenizer.encode("some text") == loaded.tokenizer.encode("some text")


def test_a_calibrated_report_names_no_data(tmp_path, source):
    data = source.parent / f"{SECRET}.npy"
    np.save(data, TOKENS)
    params = jaxoff.quantize(jaxoff.load(source), config(data=data, tokenizer=source))
    assert_nothing_private(jaxoff.export(params, tmp_path / "out"), str(tmp_path))


def test_a_tower_s_config_and_the_processor_s_lose_their_paths(tmp_path):
    source = save_multimodal(tmp_path / "source", "gemma3")
    vision = json.loads((source / "config.json").read_text())["vision_config"]
    edit_json(source / "config.json", vision_config=vision | {"_name_or_path": f"/{SECRET}/clip"})
    edit_json(source / "preprocessor_config.json", cache_dir=f"/{SECRET}")
    assert_nothing_private(jaxoff.export(jaxoff.load(source), tmp_path / "out"))


def test_a_home_folder_s_name_is_its_user_s(tmp_path, folder_of, monkeypatch):
    home = shutil.copytree(folder_of("llama"), tmp_path / SECRET)
    monkeypatch.setenv("HOME", str(home))
    assert_nothing_private(jaxoff.export(jaxoff.load(home), tmp_path / "out"))


def test_a_model_s_own_text_is_no_path():
    settings = {
        "additional_special_tokens": ["/think", "/nothink"],
        "added_tokens_decoder": {"7": {"content": "/*"}},
        "eos_token": "/end",
        "id2label": {"0": "/Arts/Music"},
        "chat_template": "/system {{ messages }}",
        "auto_map": {"AutoTokenizer": ["owner/name--code.Own", None]},
        "fast_tokenizer_files": ["tokenizer.4.0.json"],
        "license_link": "https://example.org/terms.txt",
        "drop_path": 0.1,
        "system_prompt": "Answer in m/s, and/or say /no_think.",
    }
    assert without_private(settings) == settings


@pytest.mark.parametrize(
    "front_matter",
    [
        "license: " + "[" * 5000 + "]" * 5000,
        "license: " + "[" * 200 + "]" * 200,
        "license: &self [*self]",
        "license: {a: b",
        "- license",
    ],
    ids=["deep", "nested", "endless", "cut off", "a list"],
)
def test_front_matter_that_names_no_licence_costs_only_that(tmp_path, source, front_matter):
    (source / "README.md").write_text(f"---\n{front_matter}\n---\n")
    with pytest.warns(JaxoffWarning, match="will name none"):
        out = jaxoff.export(jaxoff.load(source), tmp_path / "out")
    assert ModelCard.load(out / "README.md").data.license is None


def assert_shown_as_text(result, code):
    assert result[0] == code
    printed = result[1] + result[2]
    assert printed.replace("\n", "").isprintable()
    assert r"\x1b]0;title\x07\x9b2J\u202e" in printed


def test_control_characters_are_shown_as_text(run, tmp_path, source, work_root):
    source = source.rename(tmp_path / f"model{ESCAPE}")
    out = tmp_path / f"out{ESCAPE}"
    assert_shown_as_text(run("quantize", source, out, "--method", "rtn"), 0)
    assert "\x1b" not in (out / "README.md").read_text()

    report = json.loads((out / "jaxoff.json").read_text())["report"]
    report["blocks"][0]["name"] = ESCAPE
    edit_json(out / "jaxoff.json", report=report)
    assert_shown_as_text(run("inspect", out), 0)

    (work_root / "jaxoff-scratch-0").mkdir(parents=True)
    (work_root / "jaxoff-scratch-0" / "job.json").write_text(json.dumps({"model": ESCAPE}))
    assert_shown_as_text(run("cache"), 0)

    (source / "config.json").write_text("{")
    assert_shown_as_text(run("inspect", source), 2)
    with pytest.raises(JaxoffError) as raised:
        jaxoff.load(source)
    assert str(raised.value).isprintable()
    assert str(JaxoffWarning(ESCAPE)).isprintable()


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, "a\\x1b[2J\n"), (False, "a\x1b[2J\n")])
def test_a_model_s_text_is_exact_except_in_a_terminal(
    run, folder_of, monkeypatch, is_terminal, shown
):
    monkeypatch.setattr(jaxoff, "generate", lambda *_, on_text, **__: on_text("a\x1b[2J"))
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: is_terminal, raising=False)
    assert run("generate", folder_of("llama"), "Hi")[1] == shown
