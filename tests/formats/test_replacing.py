"""A new model removes only the one that the user named, and arrives whole or not at all."""

import ast
import errno
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.core import disk
from jaxoff.formats import exporting
from jaxoff.jobs.lora_ga import LoraGA
from tests.tiny import Crash, assert_same_leaves, case, edit_json, rounded

FIXTURES = Path(__file__).parents[1] / "fixtures"
KEPT = "ignore:.*no part of a model"


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.fixture
def older(llama):
    layer = min(llama.chain.layers)
    rows, columns = llama.chain.shapes[f"{layer}.kernel"]
    pair = (np.full((rows, 1), 0.1, np.float32), np.full((1, columns), 0.1, np.float32))
    return LoraGA(llama, {layer: pair}, 1, 1.0)


@pytest.fixture
def newer(older):
    return replace(older, base=rounded(older.base), alpha=2.0)


@pytest.mark.parametrize("how", ["export", "copy", "link", "replaced", "retrained", "named"])
def test_a_users_model_in_base_is_safe(tmp_path, run, folder_of, llama, older, how):
    project = tmp_path / "project"
    base = project / "base"
    if how == "copy":
        shutil.copytree(folder_of("llama"), base)
    elif how == "link":
        older.save(project)
        base.symlink_to(base.rename(tmp_path / "elsewhere"))
    elif how == "replaced":
        older.save(project)
        jaxoff.export(rounded(llama), base, overwrite=True)
    elif how == "retrained":
        weights = older.save(project) / "base" / "model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + b"mine")
    elif how == "named":  # The adapter was trained on the user's model, and wrote no base.
        edit_json(older.save(project) / "jaxoff.json", remove=["base"])
    else:
        jaxoff.export(llama, base)
    before = contents(tmp_path)
    with pytest.raises(JaxoffError, match="did not write"):
        older.save(project, overwrite=True)
    code, _, log = run("lora-ga", folder_of("llama"), project, "--overwrite")
    assert code == 2
    assert "did not write" in log
    assert contents(tmp_path) == before


def test_an_adapters_own_base_is_replaced_but_for_what_the_user_wrote(tmp_path, older, newer):
    older.save(tmp_path)
    (tmp_path / "base" / "README.md").write_text("my card")
    (tmp_path / "base" / "notes.txt").write_text("my notes")
    with pytest.warns(JaxoffWarning, match="kept-1-README.md"):
        newer.save(tmp_path, overwrite=True)
    assert [path.read_text() for path in tmp_path.rglob("kept-*")] == ["my card"]
    assert (tmp_path / "base" / "notes.txt").read_text() == "my notes"
    assert json.loads((tmp_path / "adapter_config.json").read_text())["lora_alpha"] == 2


def test_the_base_of_an_earlier_releases_adapter_is_kept_whole(tmp_path, older, newer):
    (older.save(tmp_path) / "jaxoff.json").unlink()
    before = contents(tmp_path / "base")
    with pytest.warns(JaxoffWarning, match="kept-1-base"):
        newer.save(tmp_path, overwrite=True)
    assert contents(tmp_path / "kept-1-base") == before
    jaxoff.load(tmp_path)


def test_an_edited_modelfile_is_kept_and_an_unedited_one_is_not(tmp_path):
    params = jaxoff.load(FIXTURES / "export-v1" / "gguf")
    jaxoff.export(params, tmp_path, "gguf")
    jaxoff.export(params, tmp_path, "dense", overwrite=True)
    assert not list(tmp_path.glob("*Modelfile"))
    jaxoff.export(params, tmp_path, "gguf", overwrite=True)
    (tmp_path / "Modelfile").write_text("SYSTEM mine")
    with pytest.warns(JaxoffWarning, match="kept-1-Modelfile"):
        jaxoff.export(params, tmp_path, "gguf", overwrite=True)
    assert [path.read_text() for path in tmp_path.glob("kept-*")] == ["SYSTEM mine"]


@pytest.mark.filterwarnings(KEPT)
@pytest.mark.parametrize("job", ["export", "save", "adapter"])
def test_edited_and_added_companions_are_kept(tmp_path, llama, older, job):
    def write(**options):
        if job == "adapter":
            return older.save(tmp_path, **options)
        return getattr(jaxoff, job)(llama, tmp_path, **options)

    write()
    names = (
        "config.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "Modelfile",
        "model.gguf",
    )
    for name in names:
        (tmp_path / name).write_text(f"my {name}")
    write(overwrite=True)
    for name in names:
        assert (tmp_path / f"kept-1-{name}").read_text() == f"my {name}"


@pytest.mark.filterwarnings(KEPT)
def test_nothing_is_removed_or_written_through_a_link(tmp_path, folder_of):
    source = shutil.copytree(folder_of("llama"), tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tools.jinja").write_text("old")
    out = jaxoff.export(jaxoff.load(source), tmp_path / "out")
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for name in ("additional_chat_templates", "README.md", "model.safetensors"):
        (out / name).symlink_to((out / name).rename(elsewhere / name))
    before = contents(elsewhere)
    (source / "additional_chat_templates" / "tools.jinja").write_text("new")
    jaxoff.export(rounded(jaxoff.load(source)), out, overwrite=True)
    assert contents(elsewhere) == before
    assert (out / "additional_chat_templates" / "tools.jinja").read_text() == "new"


@pytest.mark.filterwarnings(KEPT)
@pytest.mark.parametrize(
    "name", ["export-v1/gguf", "export-v1/gptq", "checkpoint-v1-global", "tree-checkpoint-v1"]
)
def test_an_earlier_releases_folder_is_replaced_without_a_loss(tmp_path, llama, name):
    out = shutil.copytree(FIXTURES / name, tmp_path / "out")
    (out / "chat_template.jinja").write_text("my template")
    before = contents(out)
    jaxoff.export(llama, out, overwrite=True)
    assert_same_leaves(jaxoff.load(out), llama)
    after = contents(out)
    fresh = contents(jaxoff.export(llama, tmp_path / "fresh"))
    assert {name for name in after if not name.startswith("kept-")} == fresh.keys()
    editable = {"chat_template.jinja", "Modelfile", "README.md", "tokenizer_config.json"}
    for companion in before.keys() & editable:
        assert before[companion] in after.values()


def test_a_failure_while_the_base_is_written_leaves_the_older_adapter(
    tmp_path, older, newer, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(older.save(tmp_path))
    monkeypatch.setattr(exporting, "write_card", full)
    with pytest.raises(JaxoffError, match="No space left"):
        newer.save(tmp_path, overwrite=True)
    assert contents(tmp_path) == before
    jaxoff.load(tmp_path)


@pytest.mark.filterwarnings(KEPT)
@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize("first", [1, case(2, in_ci=False), case(3, in_ci=False)])
def test_a_failure_at_any_move_loses_nothing(tmp_path, older, newer, monkeypatch, killed, first):
    """A case stops at every third move, and at the last."""
    (older.save(tmp_path / "older") / "base" / "README.md").write_text("my card")
    before = contents(tmp_path / "older")
    move = Path.replace
    calls = []

    def stopping(path, target):
        calls.append(path)
        if len(calls) == stop_at or (killed and 0 < stop_at < len(calls)):
            raise Crash
        return move(path, target)

    monkeypatch.setattr(Path, "replace", stopping)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # It is slow, and only a power cut needs it.
    stop_at = 0
    whole = newer.save(shutil.copytree(tmp_path / "older", tmp_path / "whole"), overwrite=True)
    assert len(calls) > len(before)  # Each old file leaves by a move, and each new one arrives.
    for step in sorted({*range(first, len(calls), 3), len(calls)}):
        out = shutil.copytree(tmp_path / "older", tmp_path / str(step))
        calls.clear()
        stop_at = step
        with pytest.raises(Crash):
            newer.save(out, overwrite=True)
        if not killed:
            assert contents(out) == before
            continue
        assert set(before.values()) <= set(contents(out).values())
        stop_at = 0
        newer.save(out, overwrite=not (out / disk.UNFINISHED).exists())
        assert contents(out).keys() == contents(whole).keys()


_METHODS = {
    "unlink",
    "rmdir",
    "rmtree",
    "rename",
    "write_text",
    "write_bytes",
    "tofile",
    "truncate",
}
_FUNCTIONS = {
    "os": {"remove", "removedirs", "renames", "replace", "ftruncate", *_METHODS},
    "shutil": {"move", "copy", "copy2", "copyfile", "copytree", *_METHODS},
    "np": {"save", "savez", "savetxt"},
    "safetensors.numpy": {"save_file"},
}


def destroys(node):
    if isinstance(node, ast.ImportFrom):
        return any(alias.name in _FUNCTIONS.get(node.module, ()) for alias in node.names)
    if isinstance(node, ast.Attribute):
        return node.attr in _FUNCTIONS.get(ast.unparse(node.value), ())
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func).rpartition(".")[2]
    if name == "open":
        arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
        modes = [str(each.value) for each in arguments if isinstance(each, ast.Constant)]
        return any(set(mode) <= set("rwabt+") and set(mode) & set("w+") for mode in modes)
    if not isinstance(node.func, ast.Attribute):
        return False
    if name == "replace":  # A string's takes two arguments, and a dataclass's takes keywords.
        return len(node.args) == 1 and not node.keywords
    return name in _METHODS


def destroying_lines(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if destroys(node)]


@pytest.mark.parametrize(
    "source",
    [
        "p.unlink()",
        "p.replace(q)",
        "os.replace(p, q)",
        "from shutil import move",
        "open(p, 'w')",
        "p.write_text(t)",
    ],
)
def test_the_search_finds_a_remover(source):
    assert destroying_lines(source)


def test_only_one_module_removes_renames_or_overwrites_files():
    root = Path(jaxoff.__file__).parents[1]
    paths = [*root.glob("jaxoff/**/*.py"), *root.glob("interop/**/*.py")]
    found = {path: lines for path in paths if (lines := destroying_lines(path.read_text()))}
    assert found.pop(Path(disk.__file__))
    assert not found
