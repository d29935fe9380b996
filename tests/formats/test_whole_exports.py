"""What travels with an export, what it replaces, and its card."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from tests.tiny import (
    TOKENS,
    Crash,
    assert_same_leaves,
    assert_same_logits,
    edit_json,
    rounded,
    tiny_model,
)

CODE = {
    "modeling_own.py": (
        "import os\nfrom .parts import Base\nos.environ['OWN_CODE_RAN'] = '1'\nclass Own(Base): "
        "...\n"
    ),
    "parts.py": "from transformers import LlamaForCausalLM as Base\n",
}


@pytest.fixture
def source(tmp_path, folder_of):
    return shutil.copytree(folder_of("llama"), tmp_path / "source")


def test_a_models_own_code_is_copied_and_never_run(tmp_path, source, llama, monkeypatch):
    for name, text in (CODE | {"train.py": "secret"}).items():
        (source / name).write_text(text)
    edit_json(
        source / "config.json",
        auto_map={"AutoModelForCausalLM": "modeling_own.Own"},
        architectures=["Own"],
    )
    monkeypatch.setenv("OWN_CODE_RAN", "")
    params = rounded(jaxoff.load(source, ignore_code=True), data=["some text to tokenize"] * 8)
    out = jaxoff.export(params, tmp_path / "out")
    assert not os.environ["OWN_CODE_RAN"]
    assert {path.name: path.read_text() for path in out.glob("*.py")} == CODE

    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(out, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    assert_same_logits(params, model)
    with pytest.warns(JaxoffWarning, match="code of its own"):
        assert_same_leaves(jaxoff.load(out), params)
    assert not list(jaxoff.export(llama, out, overwrite=True).glob("*.py"))


def test_overwrite_spares_the_users_documents_and_removes_the_old_models(tmp_path, source, llama):
    (source / "LICENSE").write_text("the model's")
    (source / "NOTICE").write_text("the model's")
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out")
    (out / "LICENSE").write_text("mine")
    (out / "LICENSE-code.txt").write_text("mine too")
    (out / "README.md").write_text("my card")
    with pytest.warns(JaxoffWarning, match="kept-1-README.md"):
        jaxoff.export(llama, out, overwrite=True)
    assert not (out / "NOTICE").exists()
    with pytest.warns(JaxoffWarning, match="kept-1-LICENSE"):
        jaxoff.export(jaxoff.load(source), out, overwrite=True)
    names = ("LICENSE", "kept-1-LICENSE", "LICENSE-code.txt", "kept-1-README.md")
    assert [(out / name).read_text() for name in names] == [
        "the model's",
        "mine",
        "mine too",
        "my card",
    ]


@pytest.mark.filterwarnings("ignore:.*no part of a model")
@pytest.mark.parametrize("has_model", [True, False])
def test_overwrite_loses_no_file_whose_name_is_only_like_a_models(tmp_path, llama, has_model):
    if has_model:
        jaxoff.export(llama, tmp_path)
    names = (
        "vocab.txt",
        "tokenizer.model.bak",
        "my.tiktoken",
        "consolidated_notes.safetensors",
        "src/train.py",
    )
    own = {name: f"my {name}" for name in names} | {
        "modules.json": '[{"name": "my code", "path": "src"}]'
    }
    (tmp_path / "src").mkdir()
    for name, text in own.items():
        (tmp_path / name).write_text(text)
    jaxoff.export(llama, tmp_path, overwrite=True)
    assert {text.encode() for text in own.values()} <= {
        path.read_bytes() for path in tmp_path.rglob("*.*")
    }
    assert (tmp_path / "src" / "train.py").exists()


def test_overwrite_leaves_nothing_of_another_programs_model(tmp_path, llama):
    (model := tiny_model("gpt2")).config.save_pretrained(out := tmp_path / "out")
    torch.save(model.state_dict(), out / "pytorch_model.bin")
    for name in ("LICENSE", "merges.txt", "quantize_config.json", "notes.txt"):
        (out / name).write_text(name)
    with pytest.warns(JaxoffWarning, match="kept-1-LICENSE"):  # nothing says whose it is
        jaxoff.export(llama, out, overwrite=True)
    fresh = {path.name for path in jaxoff.export(llama, tmp_path / "fresh").iterdir()}
    assert {path.name for path in out.iterdir()} == fresh | {"kept-1-LICENSE", "notes.txt"}


@pytest.mark.parametrize("job", ["export", "save", "lora_ga"])
def test_after_a_stop_among_the_last_renames_the_same_call_finishes(
    tmp_path, llama, monkeypatch, job
):
    adapters = job == "lora_ga" and jaxoff.lora_ga(
        llama, jaxoff.Config(data=TOKENS[:1]), rank=1, targets="q_proj"
    )
    write = adapters.save if adapters else lambda folder: getattr(jaxoff, job)(llama, folder)
    rename, calls = Path.replace, []

    def stopping(path, target):
        calls.append(path)
        if len(calls) == stop_at:
            raise Crash
        return rename(path, target)

    def names_in(folder):
        return sorted(
            path.relative_to(folder) for path in folder.rglob("*") if "weights" not in path.parts
        )

    monkeypatch.setattr(Path, "replace", stopping)
    stop_at, whole = 0, tmp_path / "whole"
    write(whole)
    for stop_at in range(1, len(calls) + 1, 1 if job == "export" else 4):
        calls.clear()
        try:
            write(tmp_path / str(stop_at))
        except Crash:
            pass
        else:
            # The number of Orbax's files varies, so this save may have ended before the stop.
            assert job == "save" and len(calls) < stop_at
            break
        assert names_in(write(tmp_path / str(stop_at))) == names_in(whole)
        assert_same_leaves(jaxoff.load(tmp_path / str(stop_at), adapter=None), jaxoff.load(whole))
    with pytest.raises(JaxoffError, match="--overwrite"):
        write(tmp_path / str(stop_at))


@pytest.mark.parametrize(
    ("front_matter", "expected"),
    [
        ("\ufeff---\r\nlicense: mit\r\n---\r\n", {"license": "mit"}),
        (
            "---\nlicense: other\nlicense_link: >-\n  https://example.org/terms\n---\n",
            {"license": "other", "license_link": "https://example.org/terms"},
        ),
        (
            "---\nlicense: [mit,\n  apache-2.0]\nmodel-index: 3\n---\n",
            {"license": ["mit", "apache-2.0"]},
        ),
        ("# No front matter\n\nlicense: mit\n", {}),
    ],
)
def test_the_card_keeps_the_licence_and_text_stays_text(tmp_path, source, front_matter, expected):
    (source / "README.md").write_bytes(front_matter.encode())
    source = source.rename(tmp_path / "a\ngated: true\n---\n<b>[x](y)")
    card = ModelCard.load(
        jaxoff.export(rounded(jaxoff.load(source)), tmp_path / "b\n```\n# c") / "README.md"
    )
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["jaxoff"]} | expected
    assert r"from a gated: true --- \<b>\[x\](y), whose" in card.text
    assert [line for line in card.text.splitlines() if line.startswith(("#", "`" * 3))] == [
        r"# b \`\`\` \# c",
        "```",
        "```",
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('{"a": ', "not valid JSON"),
    ],
)
def test_a_damaged_tokenizer_is_refused_before_the_work(
    tmp_path, source, work_root, content, message
):
    (source / "tokenizer.json").write_text(content)
    params = jaxoff.load(source)
    for job in (
        rounded,
        lambda params: jaxoff.export(params, tmp_path / "out"),
        lambda params: jaxoff.save(params, tmp_path / "out"),
    ):
        with pytest.raises(JaxoffError, match=f"tokenizer.json.*{message}"):
            job(params)
    assert not work_root.exists()
    assert not (tmp_path / "out").exists()


def test_a_given_tokenizer_costs_no_report(llama, folder_of):
    packed = rounded(llama, bits=3, tokenizer=folder_of("gpt2"))
    assert packed.report.settings["bits"] == 3
    tuned = jaxoff.tune(packed, jaxoff.Config(data=TOKENS[:2], tokenizer=folder_of("gpt2")), llama)
    assert tuned.report.tuned.steps == 1
