import json
import math
import re
from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
import transformers

import jaxoff
import jaxoff_torch
from jaxoff import Config, Finetuning, JaxoffError, JaxoffWarning, Offload, Parallel
from jaxoff.core.compute import Compute
from jaxoff.core.events import Note, Progress, Trained
from jaxoff.models.text_model import special_tokens
from jaxoff.planning.finetuning import draw_steps
from jaxoff.runtime import backward
from jaxoff.runtime.machine import Machine
from tests.tiny import (
    BOS,
    EOS,
    EXHAUSTIVE,
    TOKENS,
    Crash,
    assert_same_logits,
    auto_class,
    case,
    relative_error,
    rounded,
    tiny_model,
    tiny_tokenizer,
)

pytestmark = [
    pytest.mark.filterwarnings(f"ignore:{each}")
    for each in (":UserWarning:peft", "The samples are much")
]
# Counting on from a random token is a task that a tiny model can learn.
COUNTING = (TOKENS[:, :1] % 16 + np.arange(24)) % 16 + 3
CFG, SETTINGS = (
    Config(data=COUNTING),
    Finetuning(rank=4, lr=5e-3, batch_size=6, epochs=2, warmup=0.2),
)


@pytest.fixture
def base(llama):
    return rounded(llama, bits=4)


def train_in_peft(model, params, cfg, settings):
    """Each step's loss, by transformers' schedule and PyTorch's AdamW."""
    steps, losses = draw_steps(Machine.of(params), params, cfg, settings), []
    trained = [each for each in model.eval().parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.peak_rate, weight_decay=settings.weight_decay)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, int(settings.warmup * steps.count), steps.count
    )
    for batches in map(steps.batches_at, range(steps.count)):
        loss = model(
            **{
                name: torch.tensor(np.vstack([x[name] for x in batches])).long()
                for name in batches[0]
            }
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.clip)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def assert_same_adapters(actual, expected, tolerance=0):
    assert actual.losses == pytest.approx(expected.losses, rel=tolerance, abs=0)
    assert actual.held_out_losses == pytest.approx(expected.held_out_losses, rel=tolerance, abs=0)
    for layer, (a, b) in expected.adapters.items():
        assert relative_error(np.matmul(*actual.adapters[layer]), a @ b) <= 100 * tolerance, layer


def named_base(folder):
    return json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"]


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        *(
            pytest.param(name, marks=EXHAUSTIVE)
            for name in (
                "gpt2",
                "t5",
                "mixtral",
                "deepseek_v3",
                "gemma4_text",
                "qwen3_5_text",
                "phi3",
                "gpt_neox",
            )
        ),
    ],
)
def test_it_follows_peft_on_the_dequantized_base(tmp_path, folder_of, family):
    params, settings = (
        rounded(jaxoff.load(folder_of(family)), bits=4),
        replace(SETTINGS, weight_decay=0.5, clip=0.5),
    )
    result = jaxoff.finetune(params, CFG, settings)
    start = jaxoff.finetune(params, CFG, replace(settings, lr=0)).save(tmp_path / "start", "dense")
    model = peft.PeftModel.from_pretrained(jaxoff_torch.to_torch(params), start, is_trainable=True)
    assert result.losses == pytest.approx(train_in_peft(model, params, CFG, settings), rel=2e-4)
    assert result.held_out_losses[10] < result.held_out_losses[0]
    assert_same_logits(jaxoff.load(result.save(tmp_path / "out")), model, 5e-3)


def test_from_lora_ga_it_follows_peft_on_the_shifted_base_and_is_right_on_the_original(
    tmp_path, llama, folder_of
):
    settings = replace(SETTINGS, init="lora_ga", lr=1e-3, validation=0)
    result = jaxoff.finetune(llama, CFG, settings)
    assert (result.rank, result.held_out_losses) == (8, {})
    shifted = auto_class("llama").from_pretrained(
        jaxoff.lora_ga(llama, CFG, rank=4).save(tmp_path / "ga") / "base"
    )
    model = peft.PeftModel.from_pretrained(shifted, tmp_path / "ga", is_trainable=True)
    assert result.losses == pytest.approx(train_in_peft(model, llama, CFG, settings), rel=1e-3)
    assert result.losses[-1] < result.losses[0] - 1

    folder = result.save(tmp_path / "out")
    assert named_base(folder) == str(folder_of("llama").resolve())
    assert_same_logits(jaxoff.load(folder), model, 5e-3)
    assert_same_logits(jaxoff.load(folder), peft.AutoPeftModelForCausalLM.from_pretrained(folder))


def test_the_held_out_loss_is_that_of_the_saved_adapter_on_samples_that_no_step_reads(
    tmp_path, base
):
    cfg, events = Config(data=TOKENS), []
    with pytest.warns(JaxoffWarning, match="held-out loss rose"):
        result = jaxoff.finetune(base, cfg, replace(SETTINGS, lr=0.05), on_event=events.append)
    steps = draw_steps(Machine.of(base), base, cfg, SETTINGS)
    read = [
        row
        for step in range(5, 10)
        for batch in steps.batches_at(step)
        for row in batch["input_ids"].tolist()
    ]
    held_out = steps.held_out.columns["input_ids"]
    assert sorted(read + held_out.tolist()) == sorted(TOKENS.tolist())
    for step, model in ((0, base), (10, jaxoff.load(result.save(tmp_path)))):
        loss = math.log(jaxoff.evaluate(model, held_out).perplexity)
        assert result.held_out_losses[step] == pytest.approx(loss, rel=1e-4)
    assert {
        each.step: each.held_out_loss for each in events if isinstance(each, Trained)
    } == result.held_out_losses
    assert [each.done for each in events if isinstance(each, Progress)] == list(range(11))


def test_the_adapter_names_a_folder_only_if_that_holds_its_very_base(tmp_path, base):
    # `base` still knows the dense folder.
    folder = jaxoff.finetune(base, CFG, SETTINGS).save(tmp_path / "in memory")
    assert named_base(folder) == str(folder / "base")
    assert_same_logits(jaxoff.load(folder), peft.AutoPeftModelForCausalLM.from_pretrained(folder))

    result = jaxoff.finetune(
        jaxoff.load(export := jaxoff.export(base, tmp_path / "export")), CFG, SETTINGS
    )
    folder = result.save(tmp_path / "stored")
    assert named_base(folder) == str(export) and not (folder / "base").exists()
    assert_same_logits(
        jaxoff.load(folder), peft.PeftModel.from_pretrained(jaxoff_torch.load(export), folder)
    )
    for taken, message in ((export, "source model's folder"), (folder, "not empty")):
        with pytest.raises(JaxoffError, match=message):
            result.save(taken)


@pytest.mark.parametrize("init", ["random", pytest.param("lora_ga", marks=EXHAUSTIVE)])
def test_a_stopped_run_goes_on_to_the_same_result(tmp_path, base, work_root, init):
    def crash(event):
        if event == Progress("Training", 7, 10):
            raise Crash

    settings, events = replace(SETTINGS, init=init), []
    whole = jaxoff.finetune(base, CFG, settings, offload=Offload(dir=tmp_path / "other"))
    with pytest.raises(Crash):
        jaxoff.finetune(base, CFG, settings, on_event=crash)
    assert jaxoff.finetune(base, CFG, replace(settings, lr=1e-3)).losses[2:6] != whole.losses[2:6]
    resumed = jaxoff.finetune(base, CFG, settings, on_event=events.append)
    assert_same_adapters(resumed, whole)
    assert [each.done for each in events if isinstance(each, Progress)] == [6, 7, 8, 9, 10]
    resumed.save(tmp_path / "out")
    assert len(list(work_root.glob("jaxoff-job-*"))) == 1  # the other rate's


@pytest.mark.parametrize("tier", ["host", pytest.param("disk", marks=EXHAUSTIVE)])
def test_offload_changes_nothing_and_no_kernel_gets_a_gradient(tmp_path, base, monkeypatch, tier):
    settings, differentiated, vjp = replace(SETTINGS, epochs=1, steps=2), set(), backward._vjp
    expected = jaxoff.finetune(base, CFG, settings)
    monkeypatch.setattr(
        backward, "_vjp", lambda *given: differentiated.update(given[1]) or vjp(*given)
    )
    offload, events = Offload(weights="disk", activations=tier, dir=tmp_path), []
    assert_same_adapters(
        jaxoff.finetune(base, CFG, settings, offload=offload, on_event=events.append), expected
    )
    assert any(
        f"weights on disk, activations on {tier}" in each.text
        for each in events
        if isinstance(each, Note)
    )
    assert {name.rpartition(".")[2] for name in differentiated} == {"lora_a", "lora_b"}


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.cpu_devices
@pytest.mark.parametrize(
    ("family", "parallel"),
    [
        ("gpt2", Parallel(data=2, tensor=2)),
        ("llama", Parallel(pipeline=2, tensor=2)),
        ("mixtral", Parallel(tensor=2)),
    ],
)
def test_sharding_changes_only_the_order_of_sums(tmp_path, folder_of, family, parallel):
    params = rounded(jaxoff.load(folder_of(family)), bits=4)
    sharded = jaxoff.finetune(
        params, CFG, SETTINGS, parallel=parallel, offload=Offload(dir=tmp_path)
    )
    assert_same_adapters(sharded, jaxoff.finetune(params, CFG, SETTINGS), 1e-4)


def predicted_text(params, data, **settings):
    """What the one sample's labels spell, with a _ for each token that is not predicted."""
    steps = draw_steps(Machine.of(params), params, Config(data=data), Finetuning(**settings))
    return "".join(
        "_" if x == -100 else params.tokenizer.decode([x])
        for x in steps.training.columns["labels"][0]
    )


CHAT = [
    {"role": role, "content": text}
    for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)
]


def with_template(params, turn, ending="{% if add_generation_prompt %}A:{% endif %}"):
    """It closes turns with a token at which the model does not stop."""
    tokenizer = params.tokenizer
    tokenizer.add_tokens([";"], special_tokens=True)
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{{{{ m.role[0] | upper }}}}:{turn};{{% endfor %}}{ending}"
    )
    return jaxoff.Params(params, params.config, tokenizer)


def test_what_is_predicted(llama):
    assert predicted_text(llama, [("ab", "cd")]) == "___ cd</s>"
    assert predicted_text(llama, [("ab", "cd</s>")]) == "___ cd</s>"
    params = with_template(llama, "{{ m.content }}")
    assert predicted_text(params, [CHAT]) == "U:a;A:b;U:c;A:d;"
    assert predicted_text(params, [CHAT], answers_only=True) == "______b;______d;"
    params = with_template(
        llama, "{{ m.content }}", "{{ 'A:' if add_generation_prompt else eos_token }}"
    )
    assert predicted_text(params, [CHAT], answers_only=True) == "______b;______d;</s>"


def test_a_chat_without_an_answer_is_refused(llama):
    with pytest.raises(JaxoffError, match="no assistant's turn"):
        predicted_text(llama, [CHAT[:1]], answers_only=True)


@pytest.mark.parametrize("has_settings", [case(True, in_ci=False), False])
def test_the_result_stops_at_the_token_that_ends_the_trained_turns(tmp_path, llama, has_settings):
    params = with_template(llama, "{{ m.content }}")
    if has_settings:
        settings = {"generation_config.json": b'{"eos_token_id": 1, "bos_token_id": 2, "top_k": 7}'}
        params.assets = params.assets.with_files(settings)
    end = params.tokenizer.convert_tokens_to_ids(";")
    result = jaxoff.finetune(params, Config(data=[CHAT] * 6), replace(SETTINGS, lr=0.02, epochs=30))
    merged = jaxoff.export(result.merge(), tmp_path / "merged")
    model = transformers.AutoModelForCausalLM.from_pretrained(merged)
    assert model.generation_config.eos_token_id == [EOS, end]
    assert model.generation_config.bos_token_id == BOS
    assert (model.generation_config.top_k == 7) == has_settings
    prompt = params.tokenizer.apply_chat_template(
        CHAT[:1], add_generation_prompt=True, return_tensors="pt"
    )
    assert params.tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0]) == "U:a;A:b;"
    for saved in (merged, result.save(tmp_path / "adapter")):
        assert jaxoff.generate(jaxoff.load(saved), CHAT[:1]) == "b"
    assert end not in special_tokens(params, "eos_token_id")


def test_short_samples_are_not_padded_to_the_longest(llama):
    rows = [list(range(3, 63)), *([[5, 6, EOS]] * 7)]
    steps = draw_steps(
        Machine.of(llama), llama, Config(data=rows), Finetuning(batch_size=2, validation=0)
    )
    batches = [batch for step in range(4) for batch in steps.batches_at(step)]
    assert sorted(batch["labels"].shape for batch in batches) == [(2, 32)] * 3 + [(2, 60)]
    assert sum(batch["attention_mask"].sum() for batch in batches) == sum(map(len, rows))


def stop_at_the_data(event):
    if isinstance(event, Note) and event.text.startswith("Data:"):
        raise Crash(event.text)


def test_long_rows_are_cut_only_as_far_as_the_memory_asks():
    model = tiny_model("llama", max_position_embeddings=8192)
    params = jaxoff_torch.from_torch(model, tiny_tokenizer("llama"))
    settings = Finetuning(validation=0)

    def start(data, budget, **cfg):
        offload = Offload(device_memory=budget)
        jaxoff.finetune(
            params, Config(data=data, **cfg), settings, offload=offload, on_event=stop_at_the_data
        )

    rows = [("Say", "abc" * 2500), ("Say", "no"), ("Say", "yes")]
    with pytest.raises(Crash, match="3 samples of up to 7506 tokens"):
        start(rows, None)
    with pytest.raises(JaxoffError, match="smallest budget") as refusal:
        start(rows, "1MB", seq_len=2048)
    budget = re.search(r"\d+MiB", str(refusal.value))[0]
    with (
        pytest.warns(JaxoffWarning, match="1 of 3 .* longer than 2048 tokens, and lose 5,458"),
        pytest.raises(Crash, match="3 samples of up to 2048 tokens"),
    ):
        start(rows, budget)
    with pytest.raises(Crash, match="2 samples of up to 2048 tokens"):
        start(["abc" * 1364], budget)


def test_one_long_row_does_not_make_short_ones_go_one_at_a_time():
    model = tiny_model("llama", max_position_embeddings=8192)
    params = jaxoff_torch.from_torch(model)
    machine = replace(Machine.of(params), compute=Compute.for_platform("gpu"))
    rows = [[5] * 4096, *[[5] * 600] * 15]
    steps = draw_steps(machine, params, Config(data=rows), Finetuning(validation=0))
    shapes = {batch["labels"].shape for step in range(2) for batch in steps.batches_at(step)}
    assert shapes == {(1, 4096), (4, 1024)}


@pytest.mark.parametrize(
    ("cfg", "settings", "message"),
    [
        ({"data": None}, {}, "needs data"),
        ({"bits": 4}, {}, "leaves the base dense"),
        ({"training": jaxoff.Training(epochs=3)}, {}, "Use Finetuning's"),
        ({}, {"targets": "wq"}, "matches nothing"),
        ({}, {"targets": None}, "expected globs"),
        ({}, {"init": "lora_ga", "rank": 17}, "from 1 to 16"),
        ({}, {"alpha": 0}, "alpha is 0"),
        ({}, {"epochs": 2, "steps": 5}, "Give one of them"),
    ],
)
def test_bad_input_is_refused_before_the_work(llama, work_root, cfg, settings, message):
    with pytest.raises(JaxoffError, match=message):
        jaxoff.finetune(llama, replace(CFG, **cfg), Finetuning(**settings))
    assert not work_root.exists()


def test_a_training_that_diverges_gives_no_adapter(base):
    with pytest.raises(JaxoffError, match="not finite after .* smaller rate"):
        jaxoff.finetune(base, CFG, replace(SETTINGS, lr=1e30))
