import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import jaxoff
from jaxoff.core.config import recipe_of
from jaxoff.core.recipes import RECIPES
from tests.tiny import TOKENS, assert_same_leaves, config, quantized, rounded


@pytest.fixture
def tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    return tmp_path / "tokens.npy"


def test_every_command_in_turn(run, tmp_path, folder_of, tokens, llama):
    source, out = folder_of("llama"), tmp_path / "out"
    code, summary, log = run("quantize", source, out, "--bits", 3, "--asymmetric", "--data", tokens)
    assert code == 0
    assert all(
        word in summary
        for word in ("size", "bits per weight", "held-out KL", "time", "from_pretrained")
    )
    assert "model.layers.1: held-out loss" in log
    assert_same_leaves(jaxoff.load(out), quantized(llama))

    figures = json.loads(run("evaluate", out, "--data", tokens, "--reference", source, "--json")[1])
    assert figures["kl"] == jaxoff.evaluate(jaxoff.load(out), TOKENS, reference=llama).kl
    assert run("generate", out, "Hi")[1] == jaxoff.generate(jaxoff.load(out), "Hi") + "\n"
    assert (
        "model.layers.{0-1}.mlp.down_proj     96 x 64, 3 bits, asymmetric, groups of 32"
        in run("inspect", out)[1]
    )
    assert run("export", out, tmp_path / "gptq", "--format", "gptq")[0] == 0
    assert len(json.loads(run("inspect", tmp_path / "gptq", "--json")[1])["quantized_layers"]) == 14


def test_flags_reach_the_config_and_gpt2_points_to_gptq(run, tmp_path, folder_of):
    flags = [
        "--recipe",
        "efficientqat",
        "--epochs",
        5,
        "--rule",
        "*.c_fc:bits=4,symmetric=true",
        "--method",
        "rtn",
    ]
    assert "--format gptq" in run("quantize", folder_of("gpt2"), tmp_path, *flags)[1]
    settings = jaxoff.load(tmp_path).report.settings
    assert (
        settings["symmetric"],
        settings["training"]["epochs"],
        settings["training"]["loss"],
    ) == (False, 5, "mse")
    assert settings["rules"] == [["*.c_fc", {"bits": 4, "symmetric": True}]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--bits", 9], "bits is 9"),
        (["--group-size", "big"], "group_size is 'big'"),
        (["--rule", "*.q_proj"], "--rule is"),
        (["--recipe", "awq"], "recipe is 'awq'"),
        (["--data", "missing.txt"], "missing.txt does not exist"),
        (["--recipe", "Q8_0", "--recipe", "W8A8"], "A recipe of a ladder is 'W8A8'"),
        (["--bits=3", "--bits", 4], "Several widths make a ladder only in the format 'mlx'"),
        (["--adapter", "a", "--adapter", "b"], "--adapter is given 2 times"),
        (["--symmetric", "--asymmetric"], "--symmetric/--asymmetric is given 2 times"),
        (["--rule", "*.q_proj:bits=3,bits=4"], "gives a setting twice"),
    ],
)
def test_a_mistake_is_one_message(run, tmp_path, folder_of, flags, message):
    code, output, log = run("quantize", folder_of("llama"), tmp_path / "out", *flags)
    assert (code, output, log.count("\n")) == (2, "", 1)
    assert message in log
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "text", ['{"bits": 3, "bits": 4}', '{"training.epochs": 1, "training": {"epochs": 2}}']
)
def test_a_file_of_settings_may_not_give_one_twice(run, tmp_path, folder_of, text):
    (tmp_path / "run.json").write_text(text)
    code, _, log = run("plan", folder_of("llama"), "--config", tmp_path / "run.json")
    assert (code, "twice" in log) == (2, True)


def test_the_card_and_the_report_name_the_recipe(run, tmp_path, folder_of, work_root):
    flags = ("--recipe", "w4a16", "--method", "rtn", "--quiet", "--quiet")
    assert "W4A16" in run("quantize", folder_of("llama"), tmp_path, *flags)[1]
    assert "| recipe | W4A16 |" in (tmp_path / "README.md").read_text()
    assert json.loads((tmp_path / "jaxoff.json").read_text())["report"]["recipe"] == "W4A16"
    assert not list(work_root.iterdir())


def test_each_recipe_is_known_by_its_settings():
    for name in (*RECIPES, "efficientqat"):
        assert recipe_of(jaxoff.Config.from_recipe(name).settings()) == name
    for other in (jaxoff.Config(), jaxoff.Config.from_recipe("W4A16", bits=3)):
        assert recipe_of(other.settings()) is None


def test_a_bad_destination_fails_before_the_first_block(run, tokens, folder_of):
    for out, message in (
        (tokens.parent, "not empty"),
        (tokens, "is a file"),
        (tokens / "out", "cannot be written"),
    ):
        code, _, log = run("quantize", folder_of("llama"), out)
        assert (code, log.count("\n")) == (2, 1)
        assert message in log


def test_overwrite_spares_a_source_inside_the_folder(run, tmp_path, folder_of, llama):
    source = shutil.copytree(folder_of("llama"), tmp_path / "weights")
    (tmp_path / "checkpoint.json").write_text('{"epoch": 3}')
    for _ in range(2):  # the second time, there is a model to replace
        assert run("quantize", source, tmp_path, "--method", "rtn", "--overwrite")[0] == 0
    assert_same_leaves(jaxoff.load(source), llama)
    assert_same_leaves(jaxoff.load(tmp_path), rounded(llama))
    assert (tmp_path / "checkpoint.json").read_text() == '{"epoch": 3}'


@pytest.mark.parametrize("read", ["data", "tokenizer", "linked source"])
def test_overwrite_refuses_to_replace_what_the_job_reads(run, tmp_path, folder_of, read):
    out, links = shutil.copytree(folder_of("llama"), tmp_path / "out"), tmp_path / "links"
    links.mkdir()
    for path in out.iterdir():
        (links / path.name).symlink_to(path)
    (out / "README.md").write_text("some text to calibrate on")
    flags = {"data": ["--data", out / "README.md"], "tokenizer": ["--tokenizer", out]}.get(read, [])
    before = {path.name: path.read_bytes() for path in out.iterdir()}
    code, _, log = run(
        "quantize", folder_of("llama") if flags else links, out, "--overwrite", *flags
    )
    assert (code, "This job reads" in log) == (2, True)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == before


def test_a_job_that_the_first_release_left_stopped_is_finished(run, tmp_path, work_root):
    stopped = Path(__file__).parents[1] / "fixtures" / "stopped-job-v1"
    shutil.copytree(stopped / "work", work_root)
    (own_text,) = (path.parent for path in work_root.glob("*/samples-0.json"))
    (job,) = set(work_root.iterdir()) - {own_text}
    first_block = load_file(job / "block-00000.safetensors")
    np.save(tmp_path / "tokens.npy", load_file(own_text / "samples-0.safetensors")["tokens"])
    command = (
        "quantize",
        stopped / "model",
        tmp_path / "out",
        "--bits",
        3,
        "--asymmetric",
        "--overwrite",
    )
    # The model now writes better text.
    code, _, log = run(*command, "--samples", 8, "--seq-len", 16)
    assert (
        code,
        f"starts afresh. An earlier jaxoff left a job on this model in {own_text}" in log,
    ) == (0, True)
    code, _, log = run(*command, "--data", tmp_path / "tokens.npy")
    assert (code, "Resuming: 1 blocks" in log, "model.layers.1: held-out" in log) == (0, True, True)
    assert list(work_root.glob("jaxoff-job-*")) == [own_text]
    codes = jaxoff.load(tmp_path / "out")["model"]["layers"]["0"]["mlp"]["up_proj"]["kernel"].codes
    np.testing.assert_array_equal(codes, first_block["model.layers.0.mlp.up_proj.kernel:codes"])


def test_a_terminal_gets_bars(run, tmp_path, folder_of, monkeypatch):
    monkeypatch.setitem(os.environ, "TTY_COMPATIBLE", "1")
    monkeypatch.setitem(os.environ, "TERM", "xterm")
    assert "━" in run("quantize", folder_of("llama"), tmp_path, "--method", "rtn")[2]


def test_help_imports_nothing_heavy():
    code = (
        "import sys, jaxoff.cli.commands; print(sorted({'jax', 'numpy', 'torch', "
        "'transformers'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_cache_whose_path_is_not_utf_8_keeps_no_compiled_code(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / os.fsdecode(b"caf\xe9")))
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    assert run("cache")[0] == 0
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


def test_help_writes_nothing(work_root):
    assert "quantize" in subprocess.check_output(
        [sys.executable, "-m", "jaxoff", "--help"], text=True
    )
    assert not list(work_root.parent.iterdir())


def test_plan(run, folder_of):
    assert (
        "activations on disk" in run("plan", folder_of("llama"), "--offload-activations", "disk")[1]
    )
    assert json.loads(run("plan", folder_of("llama"), "--samples", 5, "--json")[1])["samples"] == 5


def test_cache_lists_and_removes_only_what_jaxoff_made(run, llama, work_root):
    jaxoff.quantize(llama, config())
    (job,) = work_root.iterdir()
    (job / "notes.txt").write_text("mine")
    (work_root / "jaxoff-job-notes").mkdir()
    assert run("cache")[1].endswith("finished, not exported\n")
    assert run("cache", "--clean")[1].endswith("removed\n")
    assert sorted(path.name for path in work_root.rglob("*")) == sorted(
        [job.name, "notes.txt", "jaxoff-job-notes"]
    )


def test_a_size_then_tune_then_lora_ga(run, tmp_path, folder_of, tokens):
    source, mixed = folder_of("llama"), tmp_path / "mixed"
    assert (
        run(
            "quantize",
            source,
            mixed,
            "--average-bits",
            3,
            "--asymmetric",
            "--method",
            "rtn",
            "--data",
            tokens,
        )[0]
        == 0
    )
    assert (
        len(
            {
                line.split(", ")[1]
                for line in run("inspect", mixed)[1].splitlines()
                if "_proj" in line
            }
        )
        > 1
    )
    code, _, log = run(
        "tune",
        mixed,
        tmp_path / "tuned",
        "--data",
        tokens,
        "--reference",
        source,
        "--e2e-accumulate",
        15,
    )
    assert (code, "E2E-QP: held-out kl loss" in log) == (0, True)
    assert run("lora-ga", source, tmp_path / "lora", "--data", tokens, "--rank", 2)[0] == 0
    assert json.loads((tmp_path / "lora" / "adapter_config.json").read_text())["r"] == 2


def test_plots(run, tmp_path, folder_of, tokens):
    job = (
        "quantize",
        folder_of("llama"),
        tmp_path / "out",
        "--bits",
        3,
        "--asymmetric",
        "--data",
        tokens,
    )
    code, _, log = run(*job, "--plot", tmp_path / "absent" / "run.png")
    assert (code, "folder that exists" in log, "held-out" in log) == (2, True, False)
    assert run(*job, "--plot", tmp_path / "run.png")[0] == 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")

    params = jaxoff.load(tmp_path / "out")
    losses, _, errors, widths, *_ = params.report.plot().axes
    assert list(losses.lines[1].get_ydata()) == [block.loss_after for block in params.report.blocks]
    assert (widths.images[0].get_array() == np.full((7, 2), 3)).all()
    ours, theirs = (
        each["model"]["layers"]["1"]["self_attn"]["k_proj"]["kernel"]
        for each in (params, jaxoff.load(job[1]))
    )
    figures = params.report.blocks[1].layers["model.layers.1.self_attn.k_proj"]
    assert errors.images[0].get_array()[1, 1] == figures["output_error"]
    distance = np.linalg.norm(ours.dequantize() - theirs) / np.linalg.norm(theirs)
    assert figures["error"] == pytest.approx(distance, rel=1e-4)
    assert (
        '<td style="text-align: left">model.layers.{0-1}.mlp.down_proj</td>' in params._repr_html_()
    )


@pytest.mark.slow
def test_lm_eval_on_a_task_file(run, tmp_path, folder_of, llama):
    packed, texts = rounded(llama, bits=3), ["the cat sat", "on a mat"]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in texts)
    )
    task = {
        "task": "ours",
        "dataset_path": "json",
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "cache"),
        },
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "Say:",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))
    code, printed, log = run(
        "evaluate",
        jaxoff.export(packed, tmp_path / "out"),
        "--tasks",
        tmp_path / "ours.yaml",
        "--json",
    )
    assert code == 0, log

    def log_likelihood(text):
        ids = np.array(llama.tokenizer.encode("Say:" + text))
        return jax.nn.log_softmax(jaxoff.apply(packed, ids))[np.arange(len(ids) - 1), ids[1:]][
            4:
        ].sum()

    assert np.log(json.loads(printed)["ours"]["perplexity"]) == pytest.approx(
        -np.mean(list(map(log_likelihood, texts))), rel=1e-4
    )


def test_the_command_starts_again_with_huge_pages_unless_a_program_has_called_it(monkeypatch):
    from jaxoff.cli import launch, main

    started = []
    monkeypatch.setattr(launch.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(os, "execve", lambda _, words, more: started.append(more["GLIBC_TUNABLES"]))
    monkeypatch.setattr(main, "main", lambda: None)
    monkeypatch.setattr(sys, "argv", ["__main__.py", "cache"])
    for words, given in (
        (["python", "-m", "jaxoff", "cache"], "glibc.malloc.check=1"),
        (["python", "-m", "jaxoff", "cache"], "glibc.malloc.hugetlb=0"),
        (["python", "-m", "ipykernel", "-f", "kernel.json"], ""),
    ):
        monkeypatch.setattr(sys, "orig_argv", words)
        monkeypatch.setenv("GLIBC_TUNABLES", given)
        launch.launch()
    assert started == ["glibc.malloc.check=1:glibc.malloc.hugetlb=1"]
