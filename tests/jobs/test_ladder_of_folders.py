"""A ladder for MLX, whose sizes are subfolders."""

import json
import shutil
from pathlib import Path

import pytest

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning
from tests.formats.mlx_runtime import assert_mlx_agrees
from tests.tiny import SQUARE, TOKENS, assert_same_leaves, save_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
ROUNDING = Config(format="mlx", method="rtn")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return jaxoff.load(save_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama", **SQUARE))


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def test_each_size_is_a_whole_export_and_stays_as_others_join(source, tmp_path):
    ladder = jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[8, 4])
    assert [size.path for size in ladder.sizes] == ["tiny-4bit", "tiny-8bit"]
    assert_mlx_agrees(jaxoff.load(tmp_path / "tiny-4bit"), tmp_path / "tiny-4bit")
    before = files_in(tmp_path / "tiny-4bit")
    assert {"README.md", "jaxoff.json", "config.json", "tokenizer.json"} <= before.keys()

    ladder = jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[6])
    assert [size.tag for size in ladder.sizes] == ["4bit", "6bit", "8bit"]
    assert files_in(tmp_path / "tiny-4bit") == before
    card = (tmp_path / "README.md").read_text()
    assert "library_name: mlx" in card and "mlx_lm.generate --model tiny-6bit" in card
    assert all(f"]({size.path})" in card for size in ladder.sizes)


def test_another_ladder_replaces_the_sizes_and_none_of_the_users_files(source, tmp_path):
    jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[4, 6])
    jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[8])
    (tmp_path / "tiny-6bit" / "notes.txt").write_text("mine")
    (tmp_path / "tiny-8bit" / "README.md").write_text("edited")
    other = Config(format="mlx", method="rtn", group_size=32)
    with pytest.raises(JaxoffError, match="holds a ladder of another"):
        jaxoff.quantize_ladder(source, tmp_path, other, bits=[8])
    with pytest.warns(JaxoffWarning, match="kept-1-README.md"):
        jaxoff.quantize_ladder(source, tmp_path, other, bits=[8], overwrite=True)
    assert not (tmp_path / "tiny-4bit").exists()
    assert files_in(tmp_path / "tiny-6bit") == {"notes.txt": b"mine"}
    assert (tmp_path / "tiny-8bit" / "kept-1-README.md").read_text() == "edited"
    config = json.loads((tmp_path / "tiny-8bit" / "config.json").read_text())
    assert config["quantization"]["group_size"] == 32


def test_a_size_whose_weights_are_gone_is_made_again(source, tmp_path):
    jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[4, 8])
    weights = tmp_path / "tiny-4bit" / "model.safetensors"
    before = weights.read_bytes()
    weights.unlink()
    jaxoff.quantize_ladder(source, tmp_path, ROUNDING, bits=[4, 8])
    assert weights.read_bytes() == before


@pytest.mark.slow
@pytest.mark.exhaustive
def test_mixes_are_those_made_alone(source, tmp_path):
    cfg = Config(format="mlx", effort="fast", data=TOKENS)
    sizes = {"bits": [3], "average_bits": [4.5], "max_sizes": ["40kB"]}
    ladder = jaxoff.quantize_ladder(source, tmp_path / "out", cfg, **sizes)
    assert [size.tag for size in ladder.sizes] == ["3bit", "40KB", "mixed-4.5bit"]
    assert ladder.sizes[1].nbytes <= 40_000 and (tmp_path / "out" / "sizes.png").exists()
    alone = jaxoff.quantize(source, cfg.override(average_bits=4.5))
    assert_same_leaves(jaxoff.load(ladder.folder / ladder.sizes[2].path), alone)


@pytest.mark.parametrize(
    ("cfg", "sizes", "words"),
    [
        (ROUNDING, {"bits": [4, 7]}, "7bit: .* has 7 bits"),
        (ROUNDING, {"recipes": ["Q4_0"]}, "and no recipe"),
        (Config(), {"bits": [4, 8]}, "only in the format 'mlx'"),
        (ROUNDING, {"bits": [4], "split_size": "1GB"}, "split_size is for GGUF"),
    ],
)
def test_what_cannot_be_made_is_refused_before_the_work(source, tmp_path, cfg, sizes, words):
    with pytest.raises(JaxoffError, match=words):
        jaxoff.quantize_ladder(source, tmp_path / "out", cfg, **sizes)
    assert not (tmp_path / "out").exists()


def test_a_stored_ladder_opens_and_takes_another_size(tmp_path):
    folder = shutil.copytree(FIXTURES / "mlx-ladder-v1", tmp_path / "ladder")
    before = files_in(folder / "source-4bit")
    assert_mlx_agrees(jaxoff.load(folder / "source-4bit"), folder / "source-4bit")
    source = jaxoff.load(FIXTURES / "ladder-v1" / "source.gguf")
    ladder = jaxoff.quantize_ladder(source, folder, ROUNDING, bits=[8])
    assert [size.tag for size in ladder.sizes] == ["4bit", "8bit"]
    assert files_in(folder / "source-4bit") == before
