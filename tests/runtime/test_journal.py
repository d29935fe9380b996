import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxoff
from jaxoff import JaxoffError, Offload
from jaxoff.core.events import BlockFitted
from jaxoff.formats import destination, tensor_files
from jaxoff.models.names import flatten
from jaxoff.runtime import folders, journal, spill
from jaxoff_torch import from_torch
from tests.tiny import (
    TOKENS,
    Crash,
    assert_same_leaves,
    case,
    config,
    crash_after_block,
    quantized,
    rounded,
    save_tiny,
    tiny_model,
)


def fit(params, **settings):
    """The result, and the names of the blocks that this run fitted."""
    events = []
    result = jaxoff.quantize(params, config(**settings), on_event=events.append)
    return result, [event.name for event in events if isinstance(event, BlockFitted)]


@pytest.mark.parametrize(
    ("family", "last"), [("llama", "model.layers.1"), case("t5", "decoder.block.1", in_ci=False)]
)
def test_a_rerun_fits_only_what_is_missing_on_any_tier(folder_of, family, last):
    params = jaxoff.load(folder_of(family))
    expected = quantized(params)

    def stop_before_last(event):
        if isinstance(event, BlockFitted) and event.name == last.replace(".1", ".0"):
            raise Crash

    with pytest.raises(Crash):
        quantized(params, on_event=stop_before_last)
    result, fitted = fit(params, offload=Offload(weights="host", activations="host"))
    assert fitted == [last]
    assert_same_leaves(result, expected)
    assert result.report.held_out_kl == expected.report.held_out_kl


# The functions through which everything reaches the disk: journal and export files, renames, and
# spill.
WRITES = {
    "journal tensors": (journal, "write_tensors"),
    "journal json": (journal, "write_json"),
    "export tensors": (tensor_files, "write_tensors"),
    "export commit": (destination, "replace_model"),
    "spill": (spill, "_save"),
}
# Which of the calls.
STOPS = {"journal tensors": [1, 2, 3], "journal json": [1, 2, 3, 4], "spill": [14]}


@pytest.mark.parametrize(
    ("when", "kind"),
    [
        case(when, kind, in_ci=when == "inside" or kind == "export commit")
        for when in ("before", "inside", "after")
        for kind in WRITES
    ],
)
def test_a_stop_at_any_write_then_a_rerun_gives_the_same_bytes(
    tmp_path, llama, monkeypatch, work_root, kind, when
):
    # Self-written text has a journal entry of its own.
    settings = {"data": None, "samples": 32, "seq_len": 24} if kind == "journal tensors" else {}

    def job(out, activations="auto"):
        result = jaxoff.quantize(
            llama, config(**settings), offload=Offload(activations=activations)
        )
        return (
            jaxoff.export(result, tmp_path / out, overwrite=True) / "model.safetensors"
        ).read_bytes()

    module, name = WRITES[kind]
    write, calls = getattr(module, name), []

    def stopping(path, *arguments):
        calls.append(path)
        if len(calls) != stop_at:
            return write(path, *arguments)
        if when != "before":
            write(path, *arguments)
        if when == "inside":
            for file in (
                [path] if path.is_file() else (file for file in path.rglob("*") if file.is_file())
            ):
                os.truncate(file, file.stat().st_size // 2)
        raise Crash

    expected = job("whole")
    for stop_at in STOPS.get(kind, [1]):  # noqa: B007 - `stopping` reads it
        calls.clear()
        with monkeypatch.context() as patch, pytest.raises(Crash):
            patch.setattr(module, name, stopping)
            job("out", "disk" if kind == "spill" else "auto")
        assert job("out") == expected
        assert not list(work_root.glob("jaxoff-job-*"))


def test_kill_9_then_the_same_command(tmp_path, work_root, monkeypatch, run):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")  # as here: the count of threads follows it
    source = save_tiny(tmp_path / "source", "llama", num_hidden_layers=12)
    np.save(tmp_path / "tokens.npy", TOKENS)
    command = [
        sys.executable,
        "-m",
        "jaxoff",
        "quantize",
        source,
        tmp_path / "out",
        "--bits",
        "3",
        "--asymmetric",
    ]
    command += ["--data", tmp_path / "tokens.npy", "--data-parallel", "1", "--method", "solve"]
    with subprocess.Popen(
        [*command, "--offload-activations", "disk"], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if line.startswith("model.layers.2:"))
        assert [folder.state[:7] for folder in folders.work_folders(work_root)] == ["running"]
        process.send_signal(signal.SIGKILL)
    assert [folder.state[:7] for folder in folders.work_folders(work_root)] == ["stopped"]

    code, _, log = run(*command[3:])  # here, where its steps are compiled already
    assert code == 0
    assert "Resuming" in log
    assert "model.layers.1:" not in log
    assert not list(work_root.iterdir())
    assert_same_leaves(
        jaxoff.load(tmp_path / "out"), quantized(jaxoff.load(source), method="solve")
    )


def test_a_full_disk_keeps_the_finished_blocks(llama, monkeypatch):
    write = journal.write_tensors

    def filling(path, tensors):
        if "00001" in path.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, tensors)

    with (
        monkeypatch.context() as patch,
        pytest.raises(JaxoffError, match="No space left.*goes on from them"),
    ):
        patch.setattr(journal, "write_tensors", filling)
        quantized(llama)
    assert fit(llama)[1] == ["model.layers.1"]


@pytest.mark.parametrize("name", ["block-00000.safetensors", "block-00000.json"])
def test_a_damaged_entry_is_fitted_again_with_all_after_it(llama, work_root, name):
    expected, _ = fit(llama)
    (path,) = work_root.glob(f"*/{name}")
    content = path.read_bytes()
    path.write_bytes(
        content.replace(b'"bits": 3', b'"bits": 2')
        if name.endswith("json")
        else content[:-1] + b"?"
    )
    result, fitted = fit(llama)
    assert len(fitted) == 2
    assert_same_leaves(result, expected)


def test_a_job_finds_only_its_own_work(llama, work_root):
    fit(llama)
    other_model = from_torch(tiny_model("llama", seed=1))
    for params, settings in (
        (other_model, {}),
        (llama, {"seed": 1}),
        (llama, {"data": TOKENS[::-1]}),
        (llama, {"method": "solve"}),
        (llama, {"method": "solve", "rules": {"*.down_proj": "skip"}}),
        (llama, {"method": "solve", "training": jaxoff.Training(validation=0.25)}),
    ):
        assert len(fit(params, **settings)[1]) == 2
    assert len(list(work_root.iterdir())) == 7


def test_only_the_journal_is_needed_on_a_new_host(tmp_path, llama, folder_of, work_root):
    with pytest.raises(Crash):
        quantized(llama, on_event=crash_after_block(0))
    moved = jaxoff.load(shutil.copytree(folder_of("llama"), tmp_path / "model"))
    assert fit(moved, offload=Offload(dir=shutil.copytree(work_root, tmp_path / "work")))[1] == [
        "model.layers.1"
    ]


def test_a_second_job_runs_beside_the_first_but_the_same_job_does_not(llama, work_root):
    other_model, nested = from_torch(tiny_model("llama", seed=1)), []
    offload = Offload(activations="disk")

    def meanwhile(event):
        if isinstance(event, BlockFitted) and not nested:
            nested.append(quantized(other_model, offload=offload))
            with pytest.raises(JaxoffError, match="running already"):
                quantized(llama)
            assert not folders.remove(next(work_root.iterdir()))

    assert_same_leaves(quantized(llama, offload=offload, on_event=meanwhile), quantized(llama))
    assert_same_leaves(nested[0], quantized(other_model))


def test_the_journal_stays_until_the_export_and_the_result_outlives_it(
    tmp_path, llama, work_root, monkeypatch
):
    monkeypatch.setattr("jaxoff.runtime.journal.SMALL_RESULT", 0)
    sizes = []
    for _ in range(3):
        result, _ = fit(llama)
        sizes.append(folders.bytes_in(work_root))
    assert sizes[0] == sizes[2] > 0
    assert not result["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"].codes.flags.owndata
    jaxoff.export(result, tmp_path)
    assert not list(work_root.iterdir())
    assert_same_leaves(result, quantized(llama))


def test_a_host_budget_maps_a_result_that_is_otherwise_read(llama, monkeypatch):
    monkeypatch.setattr("jaxoff.runtime.journal._SMALL_RESULT_IN_BUDGET", 0)
    read, mapped = quantized(llama), quantized(llama, offload=Offload(host_memory="64GB"))
    assert_same_leaves(read, mapped)
    owners = [
        each["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"].codes.flags.owndata
        for each in (read, mapped)
    ]
    assert owners == [True, False]


def test_finished_jobs_expire_and_stopped_ones_do_not(llama, work_root):
    fit(llama, seed=1)
    with pytest.raises(Crash):
        quantized(llama, on_event=crash_after_block(0))
    for path in work_root.rglob("*"):
        os.utime(path, (0, 0))
    rounded(llama)
    assert [folder.state for folder in folders.work_folders(work_root)] == [
        "stopped, 1 of 2 blocks"
    ]


def test_an_old_job_that_is_run_again_keeps_its_work(llama, work_root):
    fit(llama)
    for path in work_root.rglob("*"):
        os.utime(path, (0, 0))
    assert fit(llama)[1] == []


def test_an_unusable_work_folder_is_refused(tmp_path, llama, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(JaxoffError, match="cannot be written"):
        quantized(llama, offload=Offload(dir=tmp_path / "file"))
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(JaxoffError, match="1.0 kB free"):
        quantized(llama)


def test_a_journal_of_version_1_still_opens(tmp_path):
    fixtures = Path(__file__).parents[1] / "fixtures"
    opened = journal.Journal(shutil.copytree(fixtures / "journal-v1", tmp_path / "job"), None, 1)
    assert [block.name for block in opened.blocks] == ["model.layers.0"]
    assert opened.result()["held_out_kl"] > 0
    expected = flatten(jaxoff.load(fixtures / "export-v1" / "compressed-tensors"))
    assert_same_leaves(
        opened.block(0), {name: leaf for name, leaf in expected.items() if ".layers." in name}
    )
