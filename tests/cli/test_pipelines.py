"""`--config`, `--json`, `--quiet`, and the comparison of several models."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import typer

import jaxoff
from jaxoff.cli.commands import app
from tests.tiny import TOKENS, assert_same_leaves, edit_json, rounded, save_tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def tokens(tmp_path):
    np.save(tmp_path / "tokens.npy", TOKENS)
    return tmp_path / "tokens.npy"


@pytest.fixture
def settings_from(run, tmp_path, monkeypatch):
    """The `Config` that a file and flags give to a job, or else the command's message."""

    class Planned(BaseException):
        pass

    def plan(params, cfg, **options):
        raise Planned(cfg)

    def settings_from(content, *flags):
        path = tmp_path / ("run.toml" if isinstance(content, str) else "run.json")
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        with monkeypatch.context() as patch:
            patch.setattr(jaxoff, "plan", plan)
            try:
                code, printed, log = run(
                    "plan", FIXTURES / "stopped-job-v1" / "model", "--config", path, *flags
                )
            except Planned as planned:
                return planned.args[0]
        assert (code, printed, log.count("\n")) == (2, "", 1)
        return log

    return settings_from


def test_flags_override_a_file(settings_from, tokens):
    text = f"""
        bits = 3
        symmetric = false
        data = ["{tokens}", "{tokens}"]
        rules = ["*.q_proj:skip", ["*.down_proj", {{ bits = 8 }}]]
        [training]
        epochs = 4
        weight_lr = 1e-4
        [parallel]
        data = 2
    """
    expected = jaxoff.Config(
        bits=3,
        symmetric=False,
        data=[tokens, tokens],
        rules=[("*.q_proj", "skip"), ("*.down_proj", {"bits": 8})],
        training=jaxoff.Training(epochs=4, weight_lr=1e-4),
        parallel=jaxoff.Parallel(data=2),
    )
    assert settings_from(text) == settings_from("\ufeff" + text.replace("\n", "\r\n")) == expected
    flags = ("--bits", 8, "--symmetric", "--epochs", "auto", "--rule", "*.k_proj:skip")
    changes = {"bits": 8, "symmetric": True, "rules": [("*.k_proj", "skip")]}
    assert settings_from(text, *flags) == expected.override(
        **changes, training=jaxoff.Training(weight_lr=1e-4)
    )
    assert settings_from({"bits": None, "parallel": None}) == jaxoff.Config()


def test_a_flag_also_replaces_what_would_contradict_or_undo_it(settings_from):
    report = jaxoff.Config(bits=4, seed=7).settings()
    for flags, expected in (
        (("--average-bits", 3.5), jaxoff.Config(average_bits=3.5, seed=7)),
        (("--recipe", "Q4_K_M"), jaxoff.Config.from_recipe("Q4_K_M", seed=7)),
        (("--recipe", "efficientqat"), jaxoff.Config.efficientqat(4, seed=7)),
    ):
        assert settings_from(report, *flags).settings() == expected.settings()
    assert settings_from(report, "--grid", "nf4").given_bits is None
    assert settings_from(report, "--effort", "best").chosen_epochs == 1
    assert settings_from(report, "--effort", "fast").chosen_method == "solve"
    assert settings_from({"method": "block_ap"}, "--effort", "fast").chosen_method == "block_ap"


@pytest.mark.parametrize(
    "cfg",
    [
        jaxoff.Config(),
        jaxoff.Config(
            max_size="1GB", effort="best", rules=[("*.o_proj", {"bits": 8})], own_share=0.5
        ),
        jaxoff.Config(effort="best", e2e_epochs=0, method="solve", tuning=jaxoff.Tuning(lr=0.1)),
        jaxoff.Config.efficientqat(2, effort="fast", method="solve"),
        *map(jaxoff.Config.from_recipe, ("Q4_K_M", "NVFP4", "FP8_BLOCK", "W8A8")),
    ],
)
def test_a_reports_settings_come_back(settings_from, cfg):
    assert settings_from(cfg.settings()).settings() == cfg.settings()


def test_a_report_repeats_its_run(run, tmp_path, folder_of, tokens):
    job, first = ("quantize", folder_of("llama"), "--data", tokens), tmp_path / "first"
    code, printed, log = run(
        *job, first, "--bits", 3, "--asymmetric", "--seed", 5, "--json", "--quiet"
    )
    record, size = json.loads(printed), (first / "model.safetensors").stat().st_size
    assert (code, log, record["path"], record["bytes"]) == (0, "", str(first), size)
    assert record["report"] == json.loads((first / "jaxoff.json").read_text())["report"]
    code, _, log = run(*job, tmp_path / "again", "--config", first / "jaxoff.json")
    assert (code, "Resuming" in log) == (0, False)
    assert (tmp_path / "again" / "model.safetensors").read_bytes() == (
        first / "model.safetensors"
    ).read_bytes()


def test_the_first_releases_reports(run, settings_from, tmp_path, folder_of, llama):
    folders = (
        folder
        for folder in FIXTURES.iterdir()
        if not folder.name.startswith(("adapter-", "ladder-", "mlx-ladder-"))
    )
    paths = (path for folder in folders for path in folder.rglob("jaxoff.json"))
    records = {path: json.loads(path.read_text()) for path in paths}
    assert len(records) >= 5
    for record in records.values():
        cfg = settings_from(record)
        assert cfg == settings_from(record["report"]["settings"])
        assert (cfg.bits, cfg.symmetric, cfg.method, cfg.own_share) == (3, False, "rtn", 0)
    assert run(
        "quantize",
        folder_of("llama"),
        tmp_path / "out",
        "--config",
        FIXTURES / "export-v1/gptq/jaxoff.json",
    )[1]
    assert_same_leaves(
        jaxoff.load(tmp_path / "out"), rounded(llama, bits=3, symmetric=False, format="gptq")
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bit = 4", "unknown setting 'bit'. Did you mean bits?"),
        ("seq-len = 4", "Did you mean seq_len or tuning.seq_len?"),
        ("epochs = 4", "Did you mean training.epochs?"),
        ("[training]\nbits = 4", "unknown setting 'training.bits'"),
        ("push_to_hub = 'me/tiny'", "unknown setting 'push_to_hub'"),
        ("training = 4", "expected a table"),
        ("", "holds no settings"),
        ("bits = ", "not valid TOML"),
        ("bits = '4'", "bits is '4'"),
        ("data = [[1, 2]]", "expected the names of files"),
        ("tokenizer = 1", "expected a string"),
        ("model = 'gpt2'", "only in Python"),
        ([1], "expected a JSON object"),
        ({"version": 1, "report": None}, "has no report"),
    ],
)
def test_a_mistake_in_the_file_is_one_message(settings_from, content, message):
    assert message in settings_from(content)


def test_a_report_with_code_of_its_own_is_refused_unless_a_flag_stands_in(settings_from):
    def report_with(**training):
        return jaxoff.Config(training=jaxoff.Training(**training)).settings()

    assert "training.optimizer is 'custom'" in settings_from(report_with(optimizer=optax.sgd(0.1)))
    assert "training.loss is 'custom'" in settings_from(report_with(loss=optax.huber_loss))
    assert settings_from(report_with(loss=optax.huber_loss), "--loss", "mse").training.loss == "mse"


def test_a_report_does_not_repeat_a_later_tuning(settings_from):
    with pytest.warns(jaxoff.JaxoffWarning, match="do not repeat that step"):
        settings_from({"settings": jaxoff.Config().settings(), "tuned": {"steps": 3}})


def test_generate_has_a_table_of_its_own_and_names_what_it_does_not_use(
    run, tmp_path, folder_of, llama
):
    (tmp_path / "run.toml").write_text(
        "seed = 3\nbits = 4\n[generation]\ntemperature = 2\nmax_new_tokens = 9"
    )
    job = (
        "generate",
        folder_of("llama"),
        "Hi",
        "--config",
        tmp_path / "run.toml",
        "--max-new-tokens",
        5,
    )
    code, printed, log = run(*job)
    assert (code, printed) == (
        0,
        jaxoff.generate(llama, "Hi", temperature=2, max_new_tokens=5, seed=3) + "\n",
    )
    assert log.endswith("run.toml: bits.\n")
    assert run(*job, "--quiet") == (0, printed, "")


def test_generate_takes_several_chats_and_stop_strings(run, folder_of, llama):
    whole = jaxoff.generate(llama, ["[user]Hi", "[user]Ho"])
    stop = whole[0][5:7]
    printed = run(
        "generate",
        folder_of("llama"),
        "Hi",
        "Ho",
        "--chat",
        "--stop",
        stop,
        "--stop",
        "never",
        "--json",
    )[1]
    texts = [text.partition(stop)[0] for text in whole]
    assert json.loads(printed) == [
        {"prompt": "Hi", "text": texts[0]},
        {"prompt": "Ho", "text": texts[1]},
    ]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_quiet_process_prints_nothing_but_its_json(tmp_path, folder_of):
    (tmp_path / "rows.jsonl").write_text('{"text": "the cat sat"}\n')
    task = {
        "task": "ours",
        "dataset_path": "json",
        "test_split": "test",
        "output_type": "loglikelihood",
    }
    task |= {
        "dataset_kwargs": {
            "data_files": {"test": str(tmp_path / "rows.jsonl")},
            "cache_dir": str(tmp_path / "c"),
        }
    }
    task |= {
        "doc_to_text": "Say:",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "ours.yaml").write_text(json.dumps(task))

    def result_of(*arguments):
        command = [sys.executable, "-m", "jaxoff", *map(str, arguments), "--json", "--quiet"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert done.stderr == ""
        return json.loads(done.stdout)

    out = result_of("quantize", folder_of("llama"), tmp_path / "out", "--method", "rtn")["path"]
    dense, packed = result_of(
        "evaluate", folder_of("llama"), out, "--tasks", tmp_path / "ours.yaml"
    )
    assert (packed["model"], packed["bytes"] < dense["bytes"]) == (out, True)
    assert (
        0
        < abs(np.log(packed["tasks"]["ours"]["perplexity"] / dense["tasks"]["ours"]["perplexity"]))
        < 0.5
    )


def test_every_command_takes_json_and_quiet():
    for command in typer.main.get_command(app).commands.values():
        assert {"--json", "--quiet"} <= {name for each in command.params for name in each.opts}


def test_stdout_is_strict_json_whatever_a_library_prints(run, folder_of, tokens, monkeypatch):
    from jaxoff.runtime.scoring import Evaluation

    def score(*arguments):
        print("a library's chatter")
        return Evaluation(3, float("inf"))

    monkeypatch.setattr("jaxoff.jobs.evaluate.score", score)
    assert (
        run("evaluate", folder_of("llama"), "--data", tokens, "--json")[1]
        == '{"tokens": 3, "perplexity": null}\n'
    )
    assert run("cache", "--json", "--quiet") == (0, "[]\n", "")
    code, printed, log = run(
        "evaluate", folder_of("llama"), "--data", "missing.txt", "--json", "--quiet"
    )
    assert (code, printed, log.startswith("Error: ")) == (2, "", True)


def test_several_models_side_by_side(run, tmp_path, folder_of, llama, tokens):
    models = {bits: rounded(llama, bits=bits, symmetric=False) for bits in (3, 8)}
    folders = [jaxoff.export(params, tmp_path / f"w{bits}") for bits, params in models.items()]
    job = ("evaluate", *folders, "--data", tokens, "--reference", folder_of("llama"))
    code, printed, log = run(*job, "--json")
    assert (code, log.count("Evaluating the reference: 0/")) == (0, 1)
    for record, folder, params in zip(json.loads(printed), folders, models.values(), strict=True):
        alone = jaxoff.evaluate(params, TOKENS, reference=llama)
        assert record == {"model": str(folder), "bytes": params.nbytes, **vars(alone)}
    rows = {line.split()[0]: line.split()[1:] for line in run(*job)[1].splitlines()}
    assert (rows["model"], rows["size"][1::2]) == (list(map(str, folders)), ["kB", "kB"])
    assert rows["kl_standard_error"][1] == f"{alone.kl_standard_error:.5g}"


def test_models_with_other_tokenizers_are_not_compared_silently(run, tmp_path, folder_of, llama):
    (text := tmp_path / "text.txt").write_text("abc cab " * 20)
    other = shutil.copytree(folder_of("llama"), tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    edit_json(
        other / "tokenizer.json",
        normalizer={"type": "Replace", "pattern": {"String": "ab"}, "content": "b"},
    )
    with pytest.warns(jaxoff.JaxoffWarning, match="split text differently"):
        jaxoff.evaluate(llama, text, reference=jaxoff.load(other))
    with pytest.warns(jaxoff.JaxoffWarning, match="no tokenizer with the reference"):
        jaxoff.evaluate(llama, text, reference=jaxoff.Params(llama, llama.config))

    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    for models in ([other], ["--reference", other]):
        code, printed, log = run("evaluate", folder_of("llama"), *models, "--data", text)
        assert (code, printed, "is 'a' and 'b'" in log, "Evaluating" in log) == (2, "", True, False)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_models_are_compared_on_windows_that_all_of_them_hold(run, tmp_path, folder_of):
    (text := tmp_path / "text.txt").write_text("abc cab " * 20)
    short = save_tiny(tmp_path / "short", "llama", max_position_embeddings=21)
    first, second = json.loads(
        run("evaluate", folder_of("llama"), short, "--data", text, "--json")[1]
    )
    assert (
        first["perplexity"]
        == second["perplexity"]
        == jaxoff.evaluate(jaxoff.load(short), text).perplexity
    )


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tune_takes_its_epochs_from_the_file(run, tmp_path, folder_of, llama, tokens):
    (tmp_path / "run.json").write_text(json.dumps({"e2e_epochs": 2, "data": str(tokens)}))
    job = (
        "tune",
        jaxoff.export(rounded(llama, bits=3), tmp_path / "w3"),
        tmp_path / "out",
        "--overwrite",
        "--json",
    )

    def steps(*flags):
        return json.loads(run(*job, *flags)[1])["report"]["tuned"]["steps"]

    from_file = ("--config", tmp_path / "run.json")
    assert (
        steps(*from_file) / 2
        == steps(*from_file, "--e2e-epochs", 1)
        == steps("--data", tokens)
        == 30
    )
