"""Tools in `generate`, and `evaluate` on answers, against transformers' templates and generate."""

import json
from datetime import date
from functools import cache

import numpy as np
import pytest
import torch
import transformers

import jaxoff
from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.cli.differences import side_by_side
from jaxoff.data.calls import CallSyntax
from jaxoff.data.questions import read_questions
from jaxoff.data.sources import Data
from jaxoff.data.template_dates import with_date
from jaxoff.data.tokenizing import Encoder
from jaxoff.data.tools import read_tools, template_options
from jaxoff.data.training import TrainingEncoder
from jaxoff.jobs import answering
from jaxoff.jobs.generate import read_prompts
from jaxoff.runtime.agreement import Difference
from jaxoff_torch import from_torch, to_torch
from tests.data.chat_models import shapes_with, tokenizer_with
from tests.interop.engine import models as other_models
from tests.tiny import EOS, EXHAUSTIVE, SQUARE, case, rounded, tiny_model, tiny_tokenizer

COUNT = 6  # new tokens
CALL = "<call>"
TEMPLATE = (
    "<s>{% for tool in tools or () %}({{ tool.function.name }}){% endfor %}"
    "{% for m in messages %}[{{ m.role[0] }}]{{ m.content }}"
    "{% for call in m.tool_calls %}<call>{{ call.function.name }}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}[a]{{ '!' if shout }}{% endif %}"
)


def tide(port: str):
    """Tell the tide.

    Args:
        port: Its name.
    """


TOOLS = [transformers.utils.get_json_schema(tide)]
QUESTION = {"role": "user", "content": "Tide?"}
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {"port": "A"}}}],
}


def turns(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


ROWS = [
    *(
        {"messages": turns(f"Tide {n * 37}?", "High"[: n % 4 + 1]), "tools": TOOLS}
        for n in range(9)
    ),
    *({"messages": turns(word, "Yes", word[::-1], "No")} for word in ("ab", "Moon", "x y")),
    {"messages": [QUESTION, CALLING, {"role": "tool", "content": "low"}], "tools": TOOLS},
    {"messages": turns("Only asked"), "chat_template_kwargs": {"shout": True}},
]


@cache
def chat_tokenizer():
    tokenizer = tiny_tokenizer("llama")
    tokenizer.add_special_tokens({"additional_special_tokens": [CALL]})
    tokenizer.chat_template = TEMPLATE
    return tokenizer


@cache
def torch_model(family="llama"):
    """It is inclined to call and to stop, so that some of its answers do either."""
    sizes = SQUARE | {"vocab_size": len(chat_tokenizer())}
    if family == "llama":
        model = tiny_model(family, **sizes)
    else:
        model = other_models.make(family, **other_models.TEXT | sizes)
        model.lm_head.weight.data[-1] *= -2
    model.lm_head.weight.data[[EOS, chat_tokenizer().convert_tokens_to_ids(CALL)]] *= -2
    return model


@pytest.fixture(scope="module")
def reference():
    return from_torch(torch_model(), chat_tokenizer())


@pytest.fixture(scope="module")
def quantized(reference):
    return rounded(reference, bits=5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, reference, quantized):
    folder = tmp_path_factory.mktemp("answers")
    jaxoff.export(reference, folder / "reference")
    jaxoff.export(quantized, folder / "quantized")
    (folder / "chats.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in ROWS))
    (folder / "tools.json").write_text(json.dumps(TOOLS, indent=2))
    return folder


def prompt_of(messages, tools=None, chat_template_kwargs=None, opens=True, tokenizer=None):
    return (tokenizer or chat_tokenizer()).apply_chat_template(
        messages, tools=tools, add_generation_prompt=opens, **chat_template_kwargs or {}
    )["input_ids"]


def written_by(model, prompt):
    ids = torch.tensor([prompt])
    whole = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=COUNT)
    return whole[0, len(prompt) :].tolist()


def spelt(tokens):
    return chat_tokenizer().decode([token for token in tokens if token != EOS])


def kls_on(model, prompt, answer):
    with torch.no_grad():
        ours, theirs = (
            each(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for each in (model, torch_model())
        )
    return (theirs.exp() * (theirs - ours)).sum(-1).tolist()


@pytest.fixture(scope="module")
def expected(quantized):
    """The figures by transformers alone, in which both models write every answer."""
    model = to_torch(quantized)
    kls = []
    pairs = []
    differences = []
    for row in ROWS:
        messages = row["messages"]
        options = {key: value for key, value in row.items() if key != "messages"}
        for turn in range(1, len(messages) + 1, 2):
            prompt = prompt_of(messages[:turn], **options)
            theirs, ours = (written_by(each, prompt) for each in (torch_model(), model))
            pairs.append((theirs, ours))
            given = prompt_of(messages[: turn + 1], **options, opens=False)[len(prompt) :]
            kls += kls_on(model, prompt, given if turn < len(messages) else theirs)
            if theirs != ours:
                place = next(at for at in range(COUNT) if theirs[at] != ours[at])
                kl = kls_on(model, prompt, theirs)[place]
                differences.append((CALL in spelt(theirs), kl, spelt(theirs), spelt(ours)))
    calls = [theirs == ours for theirs, ours in pairs if CALL in spelt(theirs)]
    figures = {
        "tokens": len(kls),
        "kl": np.mean(kls),
        "answers": len(pairs),
        "same_answers": np.mean([theirs == ours for theirs, ours in pairs]),
        "tool_calls": len(calls),
        "same_tool_calls": np.mean(calls),
        "unfinished_answers": sum(theirs[-1] != EOS for theirs, _ in pairs),
    }
    # Otherwise a wrong count could pass.
    assert 0 < figures["same_tool_calls"] != figures["same_answers"] < 1, figures
    assert 0 < len(calls) < len(pairs) and 0 < figures["unfinished_answers"] < len(pairs), figures
    return figures, sorted(differences, reverse=True)[:3]


def assert_as_expected(record, expected):
    figures, worst = expected
    assert {name: record[name] for name in figures} == pytest.approx(figures, rel=2e-3)
    shown = [(x["is_tool_call"], x["kl"], x["reference"], x["model"]) for x in record["worst"]]
    assert shown == [(call, pytest.approx(kl, rel=0.01), *texts) for call, kl, *texts in worst]


def evaluating(folder, *models):
    files = ["--reference", folder / "reference", "--data", folder / "chats.jsonl"]
    names = [folder / name for name in models]
    return ["evaluate", *names, *files, "--answers", "--max-new-tokens", COUNT, "--quiet"]


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_the_figures_are_those_of_both_models_writing(run, folder, expected, engine):
    arguments = evaluating(folder, "quantized", "reference")
    code, printed, log = run(*arguments, "--json", "--engine", engine)
    assert (code, log) == (0, "")
    ours, itself = json.loads(printed)
    assert_as_expected(ours, expected)
    assert (itself["same_answers"], itself["same_tool_calls"], itself["worst"]) == (1, 1, [])


def test_the_gates_fail_after_the_result_is_printed(run, folder, expected):
    figures, worst = expected
    share = figures["same_tool_calls"]
    code, printed, log = run(*evaluating(folder, "quantized"), "--min-same-tool-calls", 1)
    assert code == 1 and f"quantized has {share:.4g}" in log
    assert f"of {figures['tool_calls']} ({share:.1%})" in printed
    assert printed.count("where they part") == len(worst)
    least = ["--min-same-tool-calls", share, "--min-same-answers", figures["same_answers"]]
    assert run(*evaluating(folder, "quantized"), *least)[0] == 0


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=EXHAUSTIVE),
        pytest.param({"offload": jaxoff.Offload(activations="disk")}, marks=EXHAUSTIVE),
        pytest.param(
            {"parallel": jaxoff.Parallel(data=2)}, marks=[*EXHAUSTIVE, pytest.mark.cpu_devices]
        ),
    ],
)
def test_groups_parts_and_placements_change_nothing(
    reference, quantized, expected, monkeypatch, options
):
    monkeypatch.setattr(answering, "_SHORT", 8)
    monkeypatch.setattr(answering, "_TOKENS_AT_ONCE", 200)
    result = jaxoff.evaluate(
        quantized, ROWS, reference=reference, answers=True, max_new_tokens=COUNT, **options
    )
    assert_as_expected(vars(result) | {"worst": list(map(vars, result.worst))}, expected)


@pytest.mark.exhaustive
def test_by_default_an_answer_has_up_to_256_tokens():
    model = tiny_model("llama", vocab_size=129, max_position_embeddings=512, **SQUARE)
    model.lm_head.weight.data[EOS] = 0  # so that it never stops
    params = from_torch(model, chat_tokenizer())
    result = jaxoff.evaluate(params, [turns("Hi")], reference=params, answers=True)
    assert (result.tokens, result.unfinished_answers, result.same_answers) == (256, 1, 1)


def test_chats_that_are_too_long_are_counted_and_samples_are_chats(reference, quantized):
    rows = [turns("x" * 60, "y"), turns("Hi", "Yes")]
    options = {"reference": reference, "answers": True, "max_new_tokens": COUNT}
    with pytest.warns(JaxoffWarning, match=r"1 row \(Item 1 of the data\): An answer is not"):
        assert jaxoff.evaluate(quantized, rows, **options).answers == 1
    assert jaxoff.evaluate(quantized, [rows[1]] * 5, samples=1, **options).answers == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (["Plain text."], {}, "needs chats"),
        ([turns("x" * 60)], {}, r"(?s)no question that can be answered.*--seq-len"),
        (ROWS, {"reference": None}, "needs reference="),
        (ROWS, {"answers": False}, "Add answers=True"),
        (ROWS, {"max_new_tokens": 0}, "max_new_tokens is 0"),
    ],
)
def test_a_mistake_is_refused(reference, data, options, message):
    options = {"reference": reference, "answers": True, "max_new_tokens": COUNT} | options
    with pytest.raises(JaxoffError, match=message):
        jaxoff.evaluate(reference, data, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("evaluate M --data D --answers", "--answers needs"),
        ("evaluate M --data D --reference R --min-same-answers 0.5", "Add --answers"),
        ("evaluate M --data D --reference R --answers --min-same-tool-calls 90", "from 0 to 1"),
        ("generate M Hi --tools tools.json", "Add --chat"),
        ("generate M Hi --chat --tools missing.json", "cannot be read"),
        ("generate M Hi --chat --chat-template-kwargs shout=1", "not JSON"),
        ("generate M Hi --chat --chat-template-kwargs [1]", "variables by name"),
    ],
)
def test_a_mistake_in_the_flags_is_refused_before_a_model_is_opened(run, arguments, message):
    code, printed, log = run(*arguments.split())
    assert (code, printed) == (2, "") and message in log


def test_what_is_shown_stays_text_and_reaches_the_difference():
    start = "same " * 100
    difference = Difference("a\x1b[2J", 2, "[red]\n", True, 1, f"{start}潮\x1b[0m", f"{start}\nlow")
    (text,) = side_by_side("model\x07", [difference])
    assert not set(text) & set("\x1b\x07")
    assert all(part in text for part in ("> [red]\\n", "潮\\x1b[0m", "\\nlow"))


@pytest.mark.parametrize("family", ["llama", "Olmo2ForCausalLM"])
def test_the_command_offers_tools_and_keeps_the_tokens_of_a_call(run, folder, family):
    torch_model(family).save_pretrained(folder / family)
    chat_tokenizer().save_pretrained(folder / family)
    texts = [f"Tide {n}?" for n in range(6)]
    prompts = [prompt_of(turns(text), TOOLS, {"shout": True}) for text in texts]
    answers = [spelt(written_by(torch_model(family), prompt)) for prompt in prompts]
    assert any(CALL in answer for answer in answers)
    flags = [
        "--chat",
        "--tools",
        folder / "tools.json",
        "--chat-template-kwargs",
        '{"shout": true}',
    ]
    flags += ["--max-new-tokens", COUNT, "--json"]
    code, printed, _ = run("generate", folder / family, *texts, *flags)
    assert (code, [each["text"] for each in json.loads(printed)]) == (0, answers)


REAL_TEMPLATES = [
    *(case(name, in_ci=True) for name in ("qwen3", "llama3_1")),
    *(
        case(name, in_ci=False)
        for name in ("qwen2_5", "qwen3_coder", "gemma4", "gptoss", "glm4moe", "muse_spark")
    ),
]


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_a_real_template_gets_the_tools_and_its_calls_are_known(name):
    tokenizer = tokenizer_with(name)
    model = shapes_with(tokenizer)
    variables = {"enable_thinking": False} if name == "qwen3" else {}
    (ids,), _, _ = read_prompts([QUESTION], model, template_options([tide], variables))
    assert ids == prompt_of([QUESTION], [tide], variables, tokenizer=tokenizer)

    def is_call(answer):
        text = tokenizer.apply_chat_template([QUESTION, answer], tokenize=False)
        return CallSyntax(Encoder(model)).is_call(text.partition("Tide?")[2], ["tide"])

    assert is_call(CALLING | {"tool_calls": [CALLING["tool_calls"][0] | {"id": "call00001"}]})
    assert not is_call({"role": "assistant", "content": 'The tide is {"name": "high"}.'})


@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_each_answer_is_asked_for_as_a_real_template_asks(name):
    tokenizer = tokenizer_with(name)
    calling = CALLING | {"tool_calls": [CALLING["tool_calls"][0] | {"id": "call00001"}]}
    result = {"role": "tool", "name": "tide", "tool_call_id": "call00001", "content": "low"}
    answer = {"role": "assistant", "content": "Low."}
    messages = [QUESTION, calling, result, answer, QUESTION, answer | {"weight": 0}, QUESTION]
    data = Data([{"messages": messages, "tools": TOOLS}])
    encoder = TrainingEncoder(shapes_with(tokenizer), answers_only=True)
    questions, _ = read_questions(encoder, data, "auto", 0, 2**14, COUNT)
    tokenizer.chat_template = with_date(tokenizer.chat_template, date(2025, 6, 2))
    assert [(each.turn, each.is_answered, each.prompt.tolist()) for each in questions] == [
        (turn, turn < 8, prompt_of(messages[: turn - 1], TOOLS, tokenizer=tokenizer))
        for turn in (2, 4, 8)
    ]


def test_a_call_that_the_template_leaves_out_of_a_prompt_is_named():
    tokenizer = tokenizer_with("lfm2")
    # OpenAI's client gives every message all the fields, some as None.
    chat = [QUESTION | {"tool_calls": None}, CALLING, {"role": "tool", "content": "low"}]
    with pytest.warns(JaxoffWarning, match="leaves out a tool call"):
        read_prompts(chat, shapes_with(tokenizer), template_options(TOOLS, None))


@pytest.mark.parametrize(
    ("template", "prompt", "options", "message"),
    [
        ("smollm2", [QUESTION], {"tools": TOOLS}, "leaves them out"),
        ("qwen3", "Tide?", {"tools": TOOLS}, "is no chat"),
        ("qwen3", [1, 2], {"chat_template_kwargs": {"enable_thinking": False}}, "is no chat"),
        ("qwen3", [QUESTION], {"chat_template_kwargs": {"think": False}}, "'think', which is no"),
        ("qwen3", [QUESTION], {"chat_template_kwargs": {"chat_template": ""}}, "which is no"),
        ("qwen3", [QUESTION], {"tools": TOOLS[0]}, "expected a list"),
        ("qwen3", [QUESTION], {"tools": ["tide"]}, "has no name"),
        ("qwen3", [QUESTION], {"tools": [lambda port: port]}, "needs type hints"),
        ("qwen3", [QUESTION], {"tools": [{"name": "a", "inputSchema": {}}]}, "'parameters'"),
    ],
)
def test_what_the_model_would_not_see_is_refused(template, prompt, options, message):
    tokenizer = tokenizer_with(template)
    params = from_torch(tiny_model("llama", vocab_size=512, **SQUARE), tokenizer)
    with pytest.raises(JaxoffError, match=message):
        jaxoff.generate(params, prompt, **options)


def test_chats_whose_tools_the_template_drops_are_not_evaluated(llama):
    with pytest.raises(JaxoffError, match="Item 1 of the data has tools"):
        jaxoff.evaluate(llama, ROWS, reference=llama, answers=True, max_new_tokens=COUNT)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (json.dumps(TOOLS * 2, indent=2), "utf-16"),
        (json.dumps({"model": "any", "tools": TOOLS * 2}), "utf-8-sig"),
        (f"{json.dumps(TOOLS[0])}\r\n\r\n" * 2, "utf-8"),
    ],
)
def test_tools_are_read_as_they_are_saved(tmp_path, text, encoding):
    (path := tmp_path / "tools.json").write_text(text, encoding)
    assert read_tools(path) == TOOLS * 2
