"""What any release stored opens, and what a later one stored is refused."""

import shutil
from pathlib import Path

import pytest

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.formats.upgrades import upgrade_settings
from jaxoff.formats.zero_pages import sampled_pages
from tests.tiny import assert_same_leaves, edit_json

TESTS = Path(__file__).parents[1]
FIXTURES = TESTS / "fixtures"


@pytest.mark.parametrize(
    ("fixture", "file"),
    [
        ("export-v1/gptq", "jaxoff.json"),
        ("adapter-v1", "jaxoff.json"),
        ("checkpoint-v1-global", "checkpoint.json"),
        ("tree-checkpoint-v1", "jaxoff-tree.json"),
    ],
)
def test_a_later_version_is_refused(tmp_path, fixture, file):
    folder = shutil.copytree(FIXTURES / fixture, tmp_path / "model")
    edit_json(folder / file, version=2)
    with pytest.raises(JaxoffError, match=rf"{file} has version 2.*Upgrade jaxoff"):
        jaxoff.load(folder)


def test_only_a_report_gains_the_settings_of_its_release():
    settings = jaxoff.load(FIXTURES / "export-v1" / "gptq").report.settings
    by_path = settings | {f"training.{name}": each for name, each in settings["training"].items()}
    assert upgrade_settings(by_path) == by_path | {"own_share": 0}
    assert upgrade_settings(by_path | {"own_share": 0.5})["own_share"] == 0.5
    assert upgrade_settings({"bits": 3}) == {"bits": 3}


def test_a_record_with_some_checksums_vouches_for_those_files_alone(tmp_path):
    folder = shutil.copytree(FIXTURES / "export-v1-checksums", tmp_path / "model")
    params = jaxoff.load(FIXTURES / "export-v1" / "gguf")
    assert_same_leaves(jaxoff.load(folder), params)
    with pytest.warns(JaxoffWarning, match="kept-1-Modelfile"):
        jaxoff.export(params, folder, "dense", overwrite=True)
    assert [path.name for path in folder.glob("kept-*")] == ["kept-1-Modelfile"]
    assert not (folder / "model.gguf").exists()


def test_each_fixture_has_a_test():
    sources = "".join(path.read_text() for path in TESTS.rglob("test_*.py"))
    assert [path.name for path in FIXTURES.iterdir() if f'"{path.name}' not in sources] == []


def test_stored_counts_of_zero_pages_keep_their_meaning():
    starts = [0, 208_896, 417_792, 626_688, 835_584, 1_044_480]
    assert sampled_pages(2**20) == [slice(start, start + 4096) for start in starts]
    assert sampled_pages(100) == [slice(0, 100)]
    assert len(sampled_pages(2**32)) == 64
