import json
import re
import shutil

import peft
import pytest

import jaxoff
from jaxoff.models.params import grids_of
from jaxoff_torch import from_torch
from tests.data.chat_models import tokenizer_with
from tests.formats import llama_cpp
from tests.formats.ollama import needs_ollama
from tests.parallel.test_hosts import command, finish
from tests.tiny import assert_same_logits, rounded, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:The samples are much", "ignore:There is too little")


@pytest.fixture
def task(tmp_path):
    rows = (
        {"prompt": f"What is {number} + 11?", "completion": f"{number + 11} it is."}
        for number in range(10, 42)
    )
    (tmp_path / "task.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "task.jsonl"


def test_the_defaults_write_an_adapter_that_peft_loads(run, tmp_path, folder_of, task, work_root):
    code, out, err = run("finetune", folder_of("llama"), tmp_path / "out", "--data", task, "--json")
    record = json.loads(out)
    assert (code, record["base"], len(record["layers"])) == (
        0,
        str(folder_of("llama").resolve()),
        14,
    )
    assert record["held_out_losses"]["4"] < record["held_out_losses"]["0"]
    assert "Step 4 of 4: loss" in err
    assert_same_logits(
        jaxoff.load(tmp_path / "out"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out"),
    )
    assert not list(work_root.glob("jaxoff-job-*"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_merge_writes_a_model_on_the_bases_grids(run, tmp_path, llama, task):
    base = jaxoff.export(rounded(llama, bits=4), tmp_path / "base")
    (tmp_path / "lora.toml").write_text(
        '[finetuning]\nlr = 1e-2\ntargets = ["v_proj", "*.mlp.*"]\ninit = "lora_ga"'
    )
    flags = [
        "--data",
        task,
        "--config",
        tmp_path / "lora.toml",
        "--lr",
        "1e-3",
        "--epochs",
        2,
        "--merge",
    ]
    code, out, _ = run("finetune", base, tmp_path / "out", *flags)
    assert code == 0 and "rank 16 on 8 layers" in out
    before, after = jaxoff.load(base), jaxoff.load(tmp_path / "out")
    assert grids_of(after) == grids_of(before)
    assert jaxoff.evaluate(after, task).perplexity < 0.7 * jaxoff.evaluate(before, task).perplexity


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--merge", "--format", "gptq"], "this model is dense"),
        (["--merge", "--format", "gguf"], "tokenizer"),
        (["--format", "gguf"], "PEFT cannot load"),
        (["--target", "wq"], "matches nothing"),
        (["--lr", "fast"], "lr is 'fast'"),
    ],
)
def test_mistakes_are_refused_before_the_work(
    run, tmp_path, folder_of, task, work_root, flags, message
):
    code, _, err = run("finetune", folder_of("llama"), tmp_path / "out", "--data", task, *flags)
    assert code == 2 and message in err
    assert not work_root.exists() and not (tmp_path / "out").exists()


@pytest.mark.parametrize("flags", [[], ["--merge"]])
@pytest.mark.parametrize("out", ["full", "file", "file/below", "old.gguf", "the data's"])
def test_a_folder_that_cannot_take_the_result_is_refused_before_the_work(
    run, tmp_path, folder_of, task, work_root, out, flags
):
    for name in ("full/notes.txt", "file", "old.gguf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    if out == "the data's":
        (tmp_path / out).mkdir()
        task = task.rename(tmp_path / out / "config.json")
    if out != "full":
        flags = [*flags, "--overwrite"]
    code, _, err = run("finetune", folder_of("llama"), tmp_path / out, "--data", task, *flags)
    assert (code, work_root.exists()) == (2, False), err


@pytest.mark.slow
@pytest.mark.skipif(not llama_cpp.INSTALLED, reason="llama.cpp is not installed")
@needs_ollama
def test_llama_cpp_and_ollama_stop_where_the_trained_turns_end(run, ollama, tmp_path):
    """They do not know this token by its spelling, and the model lists three others."""
    tokenizer = tokenizer_with("cohere")
    model = tiny_model("llama", vocab_size=len(tokenizer), eos_token_id=[1, 4, 5])
    base = jaxoff.export(from_torch(model, tokenizer), tmp_path / "base")
    chat = [
        {"role": "user", "content": "What is it?"},
        {"role": "assistant", "content": "low tide"},
    ]
    (data := tmp_path / "chats.json").write_text(json.dumps([{"messages": chat}] * 4))
    flags = ["--data", data, "--answers-only", "--lr", 0.02, "--steps", 40, "--merge"]
    code, _, err = run("finetune", base, tmp_path / "out.gguf", *flags)
    assert code == 0, err
    prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
    options = ["-no-cnv", "--no-display-prompt", "--temp", "0", "-n", "12", "-t", "1"]
    completion = ["llama-completion", "-m", tmp_path / "out.gguf", "-p", prompt, *options]
    assert llama_cpp.whole_output(*completion, ending="[end of text]") == "low tide [end of text]"
    assert jaxoff.generate(jaxoff.load(tmp_path / "out.gguf"), chat[:1]) == "low tide"

    ollama.create("tuned", tmp_path / "out.Modelfile")
    greedy = {"temperature": 0, "num_predict": 12, "num_thread": 1}
    reply = ollama.post("chat", model="tuned", messages=chat[:1], options=greedy)
    assert (reply["message"]["content"], reply["done_reason"]) == ("low tide", "stop")
    assert reply["prompt_eval_count"] == len(tokenizer.encode(prompt, add_special_tokens=False))


def smallest_budget(run, *job):
    code, _, err = run(*job, "--device-memory", "1KB")
    assert code == 2
    return re.search(r"\d+MiB", err)[0]


def test_a_merge_that_will_not_fit_is_refused_before_the_training(run, tmp_path, task, work_root):
    wide = from_torch(tiny_model("llama", intermediate_size=1024), tiny_tokenizer("llama"))
    base = jaxoff.export(rounded(wide, bits=4), tmp_path / "base")
    job = ("finetune", base, tmp_path / "out", "--data", task)
    code, _, err = run(*job, "--merge", "--device-memory", smallest_budget(run, *job))
    assert (code, "The merge would not fit" in err, "Step" in err) == (2, True, False)
    assert not list(work_root.glob("jaxoff-job-*"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_budget_that_passes_the_check_is_enough_for_the_merge(run, tmp_path, task):
    wide = from_torch(tiny_model("llama", intermediate_size=1024), tiny_tokenizer("llama"))
    base = jaxoff.export(rounded(wide, bits=4), tmp_path / "base")
    job = ("finetune", base, tmp_path / "out", "--data", task, "--merge")
    budget = "1KB"
    for _ in range(5):  # Each of the job's phases may ask for more than those before it.
        code, _, err = run(*job, "--device-memory", budget)
        if code == 0:
            break
        assert "Step" not in err
        budget = re.search(r"\d+MiB", err)[0]
    assert code == 0


def test_a_disk_without_room_for_the_merge_is_noticed_before_the_training(
    run, tmp_path, folder_of, task, work_root, monkeypatch
):
    out = tmp_path / "out"
    usage = shutil.disk_usage(tmp_path)

    def disk_usage(path):
        return usage if path.is_relative_to(tmp_path) else usage._replace(free=200_000)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    code, _, err = run("finetune", folder_of("llama"), out, "--data", task, "--rank", 1, "--merge")
    assert (code, "The merge would not fit" in err, "Step" in err) == (2, True, False)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
def test_two_processes_train_the_adapter_that_one_does(run, tmp_path, folder_of, task):
    flags = ("--data", task, "--lr", "1e-2", "--steps", 2, "--json")
    processes = command(tmp_path, "finetune", folder_of("llama"), "a", *flags)
    (out, log, code), (_, other_log, other_code) = finish(processes)
    assert (code, other_code) == (0, 0), log + other_log
    alone = json.loads(run("finetune", folder_of("llama"), tmp_path / "b", *flags)[1])
    assert json.loads(out)["held_out_losses"] == pytest.approx(alone["held_out_losses"], rel=1e-4)
    assert_same_logits(
        jaxoff.load(tmp_path / "a"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "b"),
        1e-2,
    )
