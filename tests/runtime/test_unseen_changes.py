"""Nothing changes under a run unseen, and two jobs never share a journal or a compiled function."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxoff
from jaxoff import Config, JaxoffError, Offload
from jaxoff.core.events import BlockFitted, Note
from jaxoff.models.params import grids_of
from jaxoff_torch import from_torch
from tests.formats.test_gguf import VOCABULARY, trained_tokenizer
from tests.tiny import (
    TOKENS,
    Crash,
    assert_same_leaves,
    config,
    crash_after_block,
    edit_json,
    quantized,
    rounded,
    save_tiny,
    tiny_model,
)


def after_first_block(action):
    return lambda event: (
        action() if isinstance(event, BlockFitted) and event.name.endswith(".0") else None
    )


def flip_a_bit(path):
    """As a failing disk does, with no change to the file's times."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-9, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-9, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize("change", ["copied over", "cut short"])
def test_a_source_that_changes_under_a_run(tmp_path, folder_of, llama, change):
    weights = shutil.copytree(folder_of("llama"), tmp_path / "model") / "model.safetensors"
    original, other = (
        weights.read_bytes(),
        save_tiny(tmp_path / "other", "llama", seed=1) / "model.safetensors",
    )
    action = {
        "copied over": lambda: shutil.copyfile(other, weights),
        "cut short": lambda: os.truncate(weights, 100),
    }
    params = jaxoff.load(weights.parent)
    with pytest.raises(JaxoffError, match="model.safetensors was changed or cut short"):
        quantized(
            params, offload=Offload(prefetch=False), on_event=after_first_block(action[change])
        )
    for job in (
        lambda: jaxoff.export(params, tmp_path / "out"),
        lambda: jaxoff.apply(params, TOKENS),
        lambda: jaxoff.save(params, tmp_path / "out"),
    ):
        with pytest.raises(JaxoffError, match="was changed or cut short"):
            job()
    assert not (tmp_path / "out").exists()

    weights.write_bytes(original)
    events = []
    assert_same_leaves(
        quantized(jaxoff.load(weights.parent), on_event=events.append), quantized(llama)
    )
    assert [event.name for event in events if isinstance(event, BlockFitted)] == ["model.layers.1"]


def test_a_source_that_is_replaced_by_a_rename_stays_whole(tmp_path, folder_of, llama):
    weights = shutil.copytree(folder_of("llama"), tmp_path / "model") / "model.safetensors"
    other = save_tiny(tmp_path / "other", "llama", seed=1) / "model.safetensors"
    result = quantized(
        jaxoff.load(weights.parent), on_event=after_first_block(lambda: other.replace(weights))
    )
    assert_same_leaves(result, quantized(llama))


def test_a_bit_that_flips_in_a_finished_block(tmp_path, llama, work_root, monkeypatch):
    def flip():
        flip_a_bit(next(work_root.glob("*/block-00000.safetensors")))

    expected = quantized(llama)
    with pytest.raises(JaxoffError, match="block-00000.safetensors has changed"):
        quantized(llama, on_event=after_first_block(flip))
    # A large result is mapped from the journal.
    monkeypatch.setattr("jaxoff.runtime.journal.SMALL_RESULT", 0)
    result = jaxoff.quantize(llama, config())
    assert_same_leaves(result, expected)
    flip()
    with pytest.raises(JaxoffError, match="block-00000.safetensors was changed"):
        jaxoff.export(result, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_job_that_goes_on_in_another_precision_says_so(llama):
    with jax.default_matmul_precision("bfloat16"), pytest.raises(Crash):
        quantized(llama, method="rtn", on_event=crash_after_block(0))
    events, platform = [], jax.default_backend()
    result = quantized(llama, method="rtn", on_event=events.append)
    assert (
        Note(
            f"The job began with bfloat16 matmuls on {platform}, and goes on with float32 matmuls "
            f"on {platform}."
        )
        in events
    )
    assert (
        result.report.versions["arithmetic"]
        == f"bfloat16 matmuls on {platform}, then float32 matmuls on {platform}"
    )
    assert (
        quantized(llama, method="rtn").report.versions["arithmetic"]
        == f"float32 matmuls on {platform}"
    )


@pytest.mark.filterwarnings("ignore:GGUF stores layers")
def test_two_allocations_have_two_journals(work_root):
    params = from_torch(
        tiny_model("llama", vocab_size=VOCABULARY).half(), trained_tokenizer("gpt-2")
    )
    settings = {"average_bits": 4.5, "group_size": 32, "method": "rtn", "data": TOKENS[:2]}

    def run(format):
        events = []
        result = jaxoff.quantize(params, Config(format=format, **settings), on_event=events.append)
        return {grid.bits for grid in grids_of(result).values()}, sum(
            isinstance(each, BlockFitted) for each in events
        )

    with pytest.raises(Crash):
        jaxoff.quantize(params, Config(format="gguf", **settings), on_event=crash_after_block(0))
    assert run("auto")[1] == 2
    widths, fitted = run("gguf")
    assert (widths <= {4, 5, 8}, fitted) == (True, 1)
    assert len(list(work_root.iterdir())) == 2


def test_jobs_that_differ_in_their_first_token_or_their_scales_have_their_own_journals(
    tmp_path, folder_of, llama, work_root
):
    edit_json(
        shutil.copytree(folder_of("llama"), tmp_path / "other") / "generation_config.json",
        bos_token_id=7,
    )
    own_text = config(data=None, samples=32, seq_len=24, method="solve")
    results = [jaxoff.quantize(each, own_text) for each in (llama, jaxoff.load(tmp_path / "other"))]
    assert results[0].report.calibration != results[1].report.calibration
    for positive in (False, True):
        jaxoff.quantize(llama, config(method="rtn", positive_scales=positive))
    assert len(list(work_root.glob("jaxoff-job-*"))) == 4


def test_a_job_that_cannot_use_a_released_journal_says_so_and_keeps_it(llama, work_root):
    with pytest.raises(Crash):
        quantized(llama, method="rtn", on_event=crash_after_block(0))
    (job,) = work_root.glob("*/job.json")
    edit_json(job, remove=["defaults"])
    events = []
    quantized(llama, method="rtn", data=TOKENS[::-1], on_event=events.append)
    assert any("starts afresh" in str(event) and str(job.parent) in str(event) for event in events)
    assert job.exists()


@pytest.mark.parametrize(
    "changes", [{"eos_token_id": 9}, {"max_position_embeddings": 32}, {"id2label": {0: "a"}}]
)
def test_two_models_through_one_jit_keep_their_configs(llama, changes):
    models, through = (
        [jaxoff.Params(llama, llama.config | each) for each in ({}, changes)],
        jax.jit(lambda tree: tree),
    )
    assert [through(each).config for each in models] == [each.config for each in models]


def test_a_size_holds_over_the_default_width_and_refuses_any_other():
    with pytest.raises(JaxoffError, match="Give one of them"):
        Config(bits=4, average_bits=3)
    with pytest.warns(jaxoff.JaxoffWarning, match="average_bits holds"):
        cfg = replace(Config(bits=4), bits=8, average_bits=3)
    assert cfg.allocates
    assert replace(Config(), average_bits=3) == Config(average_bits=3)
    assert json.dumps(Config().settings()["bits"]) == "8"


def test_a_path_is_printed_as_it_is(run, tmp_path, folder_of):
    np.save(tmp_path / "tokens.npy", TOKENS)
    work = tmp_path / ":smile:[red]"
    with pytest.raises(Crash):
        rounded(
            jaxoff.load(folder_of("llama")),
            data=TOKENS,
            offload=Offload(dir=work),
            on_event=crash_after_block(0),
        )
    job = (
        "quantize",
        folder_of("llama"),
        tmp_path / "out",
        "--method",
        "rtn",
        "--data",
        tmp_path / "tokens.npy",
    )
    assert f"finished already, in {work}/" in run(*job, "--offload-dir", work)[2]


def test_a_full_temporary_folder_is_one_message(run, tmp_path, folder_of, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    code, _, message = run("generate", folder_of("llama"), "Hi")
    assert (code, message.count("\n"), "TMPDIR" in message) == (2, 1, True)


@pytest.mark.slow
def test_a_disk_that_fills_at_a_spill_and_in_the_compile_cache(tmp_path, folder_of, work_root):
    """A limit on the size of files stands in for the full disk."""
    np.save(tmp_path / "tokens.npy", TOKENS)
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_FSIZE, (1500, 1500)); "
        "runpy.run_module('jaxoff')"
    )
    job = (
        "evaluate",
        folder_of("llama"),
        "--data",
        tmp_path / "tokens.npy",
        "--offload-activations",
        "disk",
    )
    env = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    env["PYTHONDONTWRITEBYTECODE"] = "1"
    full = subprocess.run(
        [sys.executable, "-c", limited, *job], capture_output=True, text=True, env=env
    )
    lines = [
        line for line in full.stderr.splitlines() if not line.startswith(("Device: ", "Evaluating"))
    ]
    assert (full.returncode, len(lines), "Writing activations" in lines[0]) == (2, 1, True), (
        full.stderr
    )
    after = subprocess.run(
        [sys.executable, "-m", "jaxoff", *job], capture_output=True, text=True, env=env, check=True
    )
    assert {line.split(":")[0] for line in after.stderr.splitlines()} == {
        "Device",
        "Evaluating",
        "Scoring",
    }
