"""An export to a path that ends in .gguf is that file, in a folder that stays the user's."""

import json
from pathlib import Path

import gguf
import pytest

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from tests.formats.test_gguf import model_of
from tests.tiny import Crash, assert_same_leaves, rounded

OWN = {"README.md": b"my card", "Modelfile": b"FROM other", "config.json": b"{}"}


@pytest.fixture(scope="module")
def model():
    return model_of()


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    for name, content in OWN.items():
        (tmp_path / "project" / name).write_bytes(content)
    return tmp_path / "project"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_the_command_writes_the_file_and_the_others_open_it(run, tmp_path, project, model):
    source = jaxoff.export(model, tmp_path / "source")
    out = project / "my model.gguf"
    code, printed, _ = run("quantize", source, out, "--recipe", "Q8_0", "--method", "rtn", "--json")
    assert (code, json.loads(printed)["bytes"]) == (0, out.stat().st_size)
    assert gguf.GGUFReader(out).fields["general.file_type"].contents() == 7  # It stands for Q8_0.
    found = contents(project)
    assert found.keys() == {*OWN, "my model.gguf", "my model.Modelfile"}
    assert OWN.items() <= found.items()
    assert b"FROM ./my model.gguf\n" in found["my model.Modelfile"]
    assert str(tmp_path).encode() not in found["my model.gguf"]

    (tmp_path / "text.txt").write_text("the work and the licence " * 20)
    assert "8 bits, symmetric, groups of 32" in run("inspect", out)[1]
    assert "perplexity" in run("evaluate", out, "--data", tmp_path / "text.txt")[1]
    text = jaxoff.generate(jaxoff.load(out), "the", max_new_tokens=2)
    assert run("generate", out, "the", "--max-new-tokens", 2)[1] == f"{text}\n"


def test_the_printed_line_names_the_file_itself(run, tmp_path, model):
    source = jaxoff.export(model, tmp_path / "source")
    _, printed, _ = run("export", source, tmp_path / "a.gguf")
    assert printed.rstrip().endswith(f"llama-cli -m {tmp_path / 'a.gguf'}")


def test_it_is_the_file_that_a_folder_would_hold(tmp_path, model):
    folder = jaxoff.export(model, tmp_path / "folder", "gguf")
    file = jaxoff.export(model, tmp_path / "new" / "alone.GGUF")
    assert file.read_bytes() == (folder / "model.gguf").read_bytes()


def test_overwrite_replaces_the_model_and_keeps_an_edited_modelfile(project, model):
    out = jaxoff.export(model, project / "a.gguf")
    with pytest.raises(JaxoffError, match="a.gguf exists.*--overwrite"):
        jaxoff.export(model, out)
    jaxoff.export(model, out, overwrite=True)
    assert contents(project).keys() == {*OWN, "a.gguf", "a.Modelfile"}
    (project / "a.Modelfile").write_text("edited")
    packed = rounded(model, format="gguf")
    with pytest.warns(JaxoffWarning, match="kept-1-a.Modelfile"):
        jaxoff.export(packed, out, overwrite=True)
    assert (project / "kept-1-a.Modelfile").read_text() == "edited"
    assert jaxoff.load(out).nbytes < model.nbytes


@pytest.mark.parametrize("stop_at", [1, 2, 3, 4])
def test_a_stop_among_the_last_renames_leaves_the_old_model(project, model, monkeypatch, stop_at):
    out = jaxoff.export(model, project / "a.gguf")
    out.write_bytes(b"the old model")
    before = contents(project)
    rename = Path.replace
    calls = []

    def stopping(path, target):
        calls.append(path)
        if len(calls) == stop_at:
            raise Crash
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", stopping)
    with pytest.raises(Crash):
        jaxoff.export(model, out, overwrite=True)
    assert contents(project) == before


def test_a_file_may_lie_beside_its_source_and_never_replaces_it(tmp_path, model):
    first = jaxoff.export(model, tmp_path / "first.gguf")
    loaded = jaxoff.load(first)
    assert_same_leaves(jaxoff.load(jaxoff.export(loaded, tmp_path / "second.gguf")), model)
    with pytest.raises(JaxoffError, match="source model's file"):
        jaxoff.export(loaded, first, overwrite=True)
    folder = jaxoff.export(model, tmp_path / "folder", "gguf")
    with pytest.raises(JaxoffError, match="part of the export"):
        jaxoff.export(model, folder / "model.gguf", overwrite=True)


def test_a_folder_of_such_a_name_stays_a_folder(tmp_path, model):
    (tmp_path / "out.gguf").mkdir()
    assert (jaxoff.export(model, tmp_path / "out.gguf", "gguf") / "model.gguf").is_file()


@pytest.mark.parametrize(
    ("command", "name", "flags", "message"),
    [
        ("quantize", "a.gguf", ["--recipe", "W4A16"], "'compressed-tensors' is asked for"),
        ("export", "a.gguf", ["--push-to-hub", "me/a"], "Give a folder"),
        ("export", "a.safetensors", [], "is the name of a file"),
        ("lora-ga", "a.gguf", [], "is the name of a file"),
    ],
)
def test_what_needs_a_folder_is_refused_before_the_work(
    run, tmp_path, folder_of, command, name, flags, message
):
    code, _, log = run(command, folder_of("llama"), tmp_path / name, *flags)
    assert (code, log.count("\n")) == (2, 1)
    assert message in log
    assert not list(tmp_path.iterdir())


def test_a_file_of_integer_types_stays_gguf_in_a_folder(tmp_path):
    params = jaxoff.quantize(model_of(), jaxoff.Config.from_recipe("Q8_0", method="rtn"))
    read = jaxoff.load(jaxoff.export(params, tmp_path / "lone.gguf"))
    assert (jaxoff.export(read, tmp_path / "out") / "model.gguf").is_file()
