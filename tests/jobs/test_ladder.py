"""Several sizes from one calibration, and the folder that they stand in."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import jax.extend
import pytest

import jaxoff
from jaxoff import Config, JaxoffError, JaxoffWarning, Offload, Parallel
from jaxoff.core.events import BlockFitted, Note, Progress, Task
from jaxoff.core.ladder import Sizes, configs_by_tag
from jaxoff.fitting.problems.one_stream import OneStreamSource
from jaxoff.fitting.problems.shared import SharedSource
from jaxoff.models.params import grids_of
from tests.fitting.test_one_stream import all_wide  # noqa: F401
from tests.formats.test_gguf import model_of
from tests.formats.test_gguf_vision import save_source
from tests.tiny import EXHAUSTIVE, SQUARE, TOKENS, Crash, assert_same_leaves, edit_json

ROUNDING = Config(method="rtn")
FAST = Config(effort="fast", data=TOKENS)
FIXTURES = Path(__file__).parents[1] / "fixtures"
pytestmark = pytest.mark.filterwarnings("ignore:There is too little calibration")


@pytest.fixture(scope="module")
def source():
    params = model_of(**SQUARE | {"num_hidden_layers": 2})
    files = {**params.assets.files, "LICENSE": b"Free."}
    params.assets = replace(params.assets, name="lab/Tiny 1.0", files=files)
    return params


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def counted(monkeypatch, owner, name):
    calls = []
    original = getattr(owner, name)

    def counting(*arguments, **keywords):
        calls.append(name)
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    return calls


@pytest.mark.usefixtures("all_wide")
def test_a_later_size_measures_nothing_and_is_the_size_made_alone(tmp_path, source, monkeypatch):
    cfg = replace(FAST, rules=[("*.up_proj", {"grid": "iq4_nl"})])
    jaxoff.quantize_ladder(source, tmp_path / "out", cfg, recipes=["iq4_nl"])
    measured = counted(monkeypatch, OneStreamSource, "_measure")
    solved = counted(monkeypatch, SharedSource, "accept")
    events = []
    ladder = jaxoff.quantize_ladder(
        source, tmp_path / "out", cfg, recipes=["Q4_K_M", "IQ4_NL"], on_event=events.append
    )
    tasks = {event.task for event in events if isinstance(event, Progress)}
    assert not measured and tasks.isdisjoint({Task.WEIGHING, Task.IMPORTANCE})
    assert [size.tag for size in ladder.sizes] == ["IQ4_NL", "Q4_K_M"]
    small, large = (jaxoff.load(ladder.folder / size.file) for size in ladder.sizes)
    changed = [x for x in source.chain.layers if grids_of(small)[x] != grids_of(large)[x]]
    assert 0 < len(solved) == len(changed) < len(source.chain.layers)
    alone = jaxoff.quantize(source, replace(cfg, recipe="Q4_K_M", format="gguf"))
    assert_same_leaves(large, jaxoff.load(jaxoff.export(alone, tmp_path / "alone")))
    assert ladder.sizes[1].report.held_out_kl == alone.report.held_out_kl


@pytest.mark.usefixtures("all_wide")
@pytest.mark.parametrize(
    "parallel", [None, pytest.param(Parallel(data=2, tensor=2), marks=EXHAUSTIVE)], ids=str
)
def test_a_crash_costs_one_block_whatever_becomes_of_the_measurements(
    tmp_path, source, work_root, parallel
):
    sizes = {"recipes": ["IQ4_NL", "Q4_K_M"], "parallel": parallel}
    elsewhere = Offload(dir=tmp_path / "work")
    whole = jaxoff.quantize_ladder(source, tmp_path / "whole", FAST, offload=elsewhere, **sizes)
    fitted = []

    def crash_in_the_second_size(event):
        if isinstance(event, BlockFitted):
            fitted.append(event.name)
            if len(fitted) == 3:
                raise Crash

    with pytest.raises(Crash):
        jaxoff.quantize_ladder(
            source, tmp_path / "out", FAST, on_event=crash_in_the_second_size, **sizes
        )
    assert "IQ4_NL" in (tmp_path / "out" / "README.md").read_text()
    for path in work_root.glob("jaxoff-measured-*/shared-*.safetensors"):
        path.write_bytes(path.read_bytes()[:-4] + b"flaw")
    jaxoff.quantize_ladder(
        source, tmp_path / "out", FAST, on_event=crash_in_the_second_size, **sizes
    )
    assert len(fitted) == 4
    for size in whole.sizes:
        assert (tmp_path / "out" / size.file).read_bytes() == (
            whole.folder / size.file
        ).read_bytes()
    assert [path.name.split("-")[1] for path in work_root.iterdir()] == ["measured"]


def test_the_folder_is_ready_to_publish(tmp_path, source):
    cfg = replace(ROUNDING, data=TOKENS)
    ladder = jaxoff.quantize_ladder(source, tmp_path, cfg, recipes=["Q8_0", "q4_0", "Q4_0"])
    stems = ["Tiny-1.0-Q4_0", "Tiny-1.0-Q8_0"]
    files = [f"{stem}.{kind}" for stem in stems for kind in ("Modelfile", "gguf")]
    documents = ["LICENSE", "README.md", "imatrix.gguf", "jaxoff.json", "sizes.png"]
    assert names_in(tmp_path) == sorted(documents + files)
    card = (tmp_path / "README.md").read_text()
    for size, stem in zip(ladder.sizes, stems, strict=True):
        path = tmp_path / f"{stem}.gguf"
        assert size.files == {path.name: path.stat().st_size}
        assert re.search(rf"\({stem}.gguf\) .* {size.report.held_out_kl:.3g} ", card)
        assert path.with_suffix(".Modelfile").read_text().startswith(f"FROM ./{path.name}\n")
        file_type = gguf.GGUFReader(path).get_field("general.file_type").contents()
        assert gguf.LlamaFileType(file_type).name == f"MOSTLY_{size.tag}"
    assert "| 1 GiB | Q8_0 |" in card and "(sizes.png)" in card
    assert f"-f {stems[1]}.Modelfile`" in card
    assert (tmp_path / "sizes.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(
        JaxoffError, match=rf"several GGUF models: {stems[0]}.gguf, {stems[1]}.gguf\."
    ):
        jaxoff.load(tmp_path)
    with pytest.raises(JaxoffError, match="an importance matrix, and no model"):
        jaxoff.load(tmp_path / "imatrix.gguf")


def test_a_ladder_keeps_its_sizes_and_the_users_files_and_only_overwrite_replaces_it(
    tmp_path, source
):
    first = jaxoff.quantize_ladder(source, tmp_path, ROUNDING, recipes=["Q4_0", "Q8_0"])
    small, large = (tmp_path / size.file for size in first.sizes)
    edited = small.with_suffix(".Modelfile")
    for path in (edited, large, tmp_path / "mine.gguf"):
        path.write_text("mine")
    stamp = small.stat().st_mtime_ns
    notes = []
    with pytest.warns(JaxoffWarning, match=f"kept-1-{large.name}"):
        jaxoff.quantize_ladder(
            source,
            tmp_path,
            ROUNDING,
            recipes=["Q4_0", "Q8_0"],
            overwrite=True,
            on_event=notes.append,
        )
    assert Note(f"Finished already, in {tmp_path}: Q4_0") in notes
    assert small.stat().st_mtime_ns == stamp and large.stat().st_size == first.sizes[1].nbytes

    other = replace(ROUNDING, seed=1)
    with pytest.raises(JaxoffError, match="other data or other settings"):
        jaxoff.quantize_ladder(source, tmp_path, other, recipes=["IQ4_NL"])
    (only,) = jaxoff.quantize_ladder(
        source, tmp_path, other, recipes="IQ4_NL", overwrite=True
    ).sizes
    mine = [f"kept-1-{large.name}", "mine.gguf"]
    assert {path.name for path in tmp_path.glob("*.gguf")} == {only.file, *mine}
    assert [path.read_text() for path in (edited, *map(tmp_path.joinpath, mine))] == ["mine"] * 3
    jaxoff.export(source, tmp_path, "gguf", overwrite=True)
    assert {path.name for path in tmp_path.glob("*.gguf")} == {"model.gguf", *mine}


def test_no_size_keeps_its_compiled_code_beside_the_next(tmp_path, source):
    held = {}

    def count(event):
        if isinstance(event, Note):
            held[event.text] = len(jax.extend.backend.get_backend().live_executables())

    jaxoff.quantize_ladder(source, tmp_path, ROUNDING, recipes=["Q4_0", "Q8_0"], on_event=count)
    assert held["Size 2 of 2: Q8_0"] == 0


def test_a_record_cannot_claim_files_outside_its_folder(tmp_path, source):
    out = tmp_path / "out"
    (size,) = jaxoff.quantize_ladder(source, out, ROUNDING, recipes=["Q4_0"]).sizes
    (tmp_path / "mine.gguf").write_text("mine")
    claim = size.to_json() | {"files": {"../mine.gguf": 4}}
    edit_json(out / "jaxoff.json", sizes=[claim], weights=["../mine.gguf"])
    jaxoff.export(source, out, "gguf", overwrite=True)
    assert (tmp_path / "mine.gguf").exists()


@pytest.mark.parametrize(
    ("settings", "sizes", "message"),
    [
        ({}, {"recipes": ["Q4_0", "Q4_K_X"]}, "'Q4_K_X'; expected one of 'IQ1_S'"),
        ({}, {"recipes": ["Q4_0", "NVFP4"]}, "'NVFP4'; expected one of"),
        ({}, {"recipes": ["Q4_0"], "max_sizes": ["9kB"]}, "9KB: max_size is 9.0 kB"),
        ({}, {"recipes": ["Q4_0"], "max_sizes": ["large"]}, "expected a size such as"),
        ({}, {"recipes": ["Q4_0", "IQ2_XXS"]}, "IQ2_XXS needs rows of a multiple of 256"),
        ({}, {"recipes": ["Q4_0", "MXFP4_MOE"]}, "this model has none"),
        ({}, {"recipes": ["Q4_0"], "split_size": "half"}, "split_size is 'half'"),
        ({}, {}, "at least one"),
        ({"bits": 4}, {"recipes": ["Q4_0"]}, "bits is given too"),
        ({"format": "gptq"}, {"max_sizes": ["1MB", "2MB"]}, "only in the format 'gguf'"),
    ],
)
def test_one_bad_size_refuses_the_whole_ladder(tmp_path, source, settings, sizes, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.quantize_ladder(source, tmp_path, replace(FAST, **settings), **sizes)
    assert not names_in(tmp_path)


def test_sizes_are_tagged_as_people_write_them():
    typed = ["700 mb", "0.7GB", "4.5gib", 12345, "2G", "3.GB"]
    assert list(configs_by_tag(Config(), Sizes(max_size=typed))) == [
        "700MB",
        "4.5GiB",
        "12345B",
        "2GB",
        "3GB",
    ]


def test_a_stored_ladder_takes_another_size(tmp_path):
    folder = shutil.copytree(FIXTURES / "ladder-v1", tmp_path / "ladder")
    source = jaxoff.load(folder / "source.gguf")
    out = folder / "out"
    stored = json.loads((out / "jaxoff.json").read_text())["sizes"]
    ladder = jaxoff.quantize_ladder(source, out, ROUNDING, recipes=["Q8_0"])
    assert json.loads(json.dumps([size.to_json() for size in ladder.sizes[:-1]])) == stored
    assert [size.tag for size in ladder.sizes] == ["Q4_0", "Q8_0"]


def test_one_vision_file_serves_all_the_sizes(tmp_path):
    source = jaxoff.load(save_source(tmp_path / "Tiny", "mistral3"))
    out = tmp_path / "out"
    jaxoff.quantize_ladder(source, out, ROUNDING, recipes=["Q8_0", "Q4_0"])
    vision = out / "mmproj-Tiny.gguf"
    assert list(out.glob("mmproj*")) == [vision]
    assert f"--mmproj {vision.name}" in (out / "README.md").read_text()
    alone = jaxoff.export(source, tmp_path / "alone", "gguf")
    assert vision.read_bytes() == (alone / "mmproj-model.gguf").read_bytes()

    inode = vision.stat().st_ino
    jaxoff.quantize_ladder(source, out, ROUNDING, recipes=["IQ4_NL"])
    assert vision.stat().st_ino == inode
    blind = model_of(**SQUARE)
    jaxoff.quantize_ladder(blind, out, ROUNDING, recipes=["Q8_0"], overwrite=True)
    assert not list(out.glob("*mmproj*"))
