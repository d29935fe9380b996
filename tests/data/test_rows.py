"""The rows of fine-tuning files give the tokens that transformers makes of the same chat."""

import json

import numpy as np
import pandas
import pytest
import torch

import jaxoff
from jaxoff import JaxoffError
from jaxoff.data.sources import Data
from jaxoff_torch import from_torch
from tests.data.samples import TEXTS, rows_of
from tests.tiny import TOKENS, tiny_model, tiny_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% if brief "
    "%}!{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if "
    "'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor "
    "%}{% endif %}{% if m.role == 'judge' %}{{ raise_exception('no such role') }}{% "
    "endif %}{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
FUNCTION, CALL = (
    {"name": "f", "parameters": {"type": "object"}},
    {"name": "f", "arguments": {"x": 1}},
)
TOOLS, CALL_AS_TEXT = [{"type": "function", "function": FUNCTION}], CALL | {"arguments": '{"x": 1}'}


def chat(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


def sharegpt(**values):
    return [{"from": role, "value": value} for role, value in values.items()]


USER, ANSWER, SYSTEM = chat(user="Hi"), chat(assistant="Yes"), chat(system="Be kind")
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": CALL}],
}
WITH_TOOLS = [*USER, CALLING, *chat(tool="2"), *ANSWER], {"tools": TOOLS}
PLAIN = USER + ANSWER, {}
ROWS = {
    "messages with tools": ({"messages": WITH_TOOLS[0], "tools": TOOLS}, WITH_TOOLS),
    "openai calls": (
        {
            "messages": [
                *USER,
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "1", "type": "function", "function": CALL_AS_TEXT}],
                },
                {"role": "tool", "tool_call_id": "1", "content": "2"},
                ANSWER[0] | {"weight": 1, "tool_calls": None},
            ],
            "tools": TOOLS,
            "parallel_tool_calls": False,
        },
        WITH_TOOLS,
    ),
    "openai functions": (
        {
            "messages": [
                *USER,
                {"role": "assistant", "content": None, "function_call": CALL_AS_TEXT},
                *chat(function="2"),
                *ANSWER,
            ],
            "functions": [FUNCTION],
        },
        WITH_TOOLS,
    ),
    "openai parts": (
        {
            "messages": chat(
                user=[{"type": "text", "text": "Hi"}], assistant=[{"type": "text", "text": "Yes"}]
            )
        },
        PLAIN,
    ),
    "openai developer": ({"messages": chat(developer="Be kind") + USER}, (SYSTEM + USER, {})),
    "openai preferences": (
        {"input": {"messages": USER}, "preferred_output": ANSWER, "non_preferred_output": USER},
        PLAIN,
    ),
    "trl completion": ({"prompt": USER, "completion": ANSWER, "label": True}, PLAIN),
    "trl prompt": ({"prompt": USER}, (USER, {"add_generation_prompt": True})),
    "trl preferences": (
        {"prompt": USER, "chosen": ANSWER, "rejected": chat(assistant="No")},
        PLAIN,
    ),
    "trl implicit prompt": ({"chosen": USER + ANSWER, "rejected": USER}, PLAIN),
    "trl repeated prompt": ({"prompt": "Hi", "chosen": USER + ANSWER, "rejected": USER}, PLAIN),
    "trl options": (
        {"messages": USER, "chat_template_kwargs": {"brief": True, "chat_template": "own"}},
        (USER, {"brief": True}),
    ),
    "sharegpt": (
        {"conversations": sharegpt(human="Hi", gpt="Yes"), "system": "Be kind"},
        (SYSTEM + PLAIN[0], {}),
    ),
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                human="Hi", function_call=json.dumps(CALL), observation="2", gpt="Yes"
            ),
            "tools": json.dumps([FUNCTION]),
        },
        WITH_TOOLS,
    ),
    "sharegpt preferences": (
        {"conversations": sharegpt(human="Hi"), "chosen": sharegpt(gpt="Yes")[0]},
        PLAIN,
    ),
    "sharegpt thought": (
        {
            "conversations": sharegpt(
                human="Hi", function_call=f"<think>So</think>\n{json.dumps(CALL)}"
            )
        },
        ([*USER, CALLING | {"content": "<think>So</think>"}], {}),
    ),
    "orca preferences": (
        {"system": "Be kind", "question": "Hi", "chosen": "Yes", "rejected": "No"},
        (SYSTEM + PLAIN[0], {}),
    ),
    "a prompt with an input": (
        {"prompt": "Say", "input": "it", "output": "No"},
        (chat(user="Say\nit", assistant="No"), {}),
    ),
    "plain text under other names": (
        {"messages": USER, "tools": "none", "documents": "a.pdf", "image": "a.png"},
        (USER, {}),
    ),
    "alpaca": ({"instruction": "Hi", "input": "", "output": "Yes"}, PLAIN),
    "alpaca with all": (
        {
            "instruction": "Say",
            "input": "it",
            "output": "No",
            "system": "Be kind",
            "history": [["Hi", "Yes"]],
        },
        (SYSTEM + PLAIN[0] + chat(user="Say\nit", assistant="No"), {}),
    ),
}


@pytest.fixture(scope="module")
def model():
    tokenizer = tiny_tokenizer("llama")
    tokenizer.chat_template = TEMPLATE
    return from_torch(tiny_model("llama", max_position_embeddings=512), tokenizer)


@pytest.mark.parametrize("name", ROWS)
def test_each_format_in_each_kind_of_file(tmp_path, model, name):
    row, (messages, options) = ROWS[name]
    expected = model.tokenizer.apply_chat_template(messages, **options)["input_ids"]
    frame = pandas.DataFrame([row, row])
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 2)
    frame.to_json(tmp_path / "rows.json")
    frame.to_parquet(tmp_path / "rows.parquet")
    frame.to_csv(tmp_path / "rows.csv")
    with pytest.warns(jaxoff.JaxoffWarning, match="much alike"):
        assert rows_of(model, [row] * 5, seq_len=256) == [expected] * 5
    for data in (frame, *tmp_path.iterdir()):
        assert rows_of(model, data, seq_len=256) == [expected] * 2, data


def test_pairs_of_text(model, folder_of):
    pair = [{"source": "Hi", "target": " you"}]
    for row in (
        {"prompt": "Hi", "completion": " you"},
        {"prompt": "Hi", "chosen": " you", "rejected": " me"},
    ):
        for column in ("input_ids", "labels"):
            assert rows_of(model, [row], column=column) == rows_of(model, pair, column=column)
    assert rows_of(model, pair, column="labels") == [
        model.tokenizer.encode(" you", add_special_tokens=False)
    ]
    assert rows_of(model, [{"prompt": "Hi", "completions": [" a", "b"]}]) == rows_of(
        model, [("Hi", "a\nb")]
    )
    t5 = jaxoff.load(folder_of("t5"))  # it has no chat template
    assert rows_of(t5, [{"instruction": "Say", "input": "it", "output": "No"}]) == [
        t5.tokenizer.encode("Say\nit")
    ]


def test_a_table_of_mixed_rows(model):
    rows = [
        {"text": "plain"},
        {"prompt": "Q ", "completion": '{"role": "a", "content": "b"}'},
        {"messages": USER},
    ]
    expected = rows_of(model, ["plain", tuple(rows[1].values()), USER], seq_len=64)
    for data in (pandas.DataFrame(rows), pandas.DataFrame(rows, index=[3, 4, 5]).to_dict("series")):
        assert rows_of(model, data, seq_len=64) == expected


def test_a_template_that_needs_its_arguments_as_a_string(llama):
    llama.tokenizer.chat_template = "{{ 'f' + messages[-1].tool_calls[0].function.arguments }}"
    row = {"messages": [{"role": "assistant", "tool_calls": [{"function": CALL_AS_TEXT}]}]}
    expected = [llama.tokenizer.encode('f{"x": 1}', add_special_tokens=False)]
    assert rows_of(llama, [row]) == rows_of(llama, [[CALLING]]) == expected


def test_labels_with_gaps_give_transformers_loss(llama):
    ids, counted = TOKENS[:2], np.isin(np.arange(24), [3, 4, 5, 11, 12, 20])
    labels = np.where(counted, ids, -100)
    expected = tiny_model("llama")(torch.tensor(ids), labels=torch.tensor(labels)).loss.item()
    for data in (
        {"input_ids": ids, "labels": labels},
        [{"input_ids": row, "assistant_masks": counted * 1} for row in ids],
    ):
        result = jaxoff.evaluate(llama, data)
        assert (result.tokens, np.log(result.perplexity)) == (12, pytest.approx(expected, rel=1e-5))


def test_column_says_what_to_read(tmp_path, llama, folder_of, run):
    (path := tmp_path / "reviews.csv").write_text("text,source,target\nA long review,imdb,1\n")
    code, _, message = run("plan", folder_of("llama"), "--data", path)
    assert (code, "line 2" in message, "--column text" in message) == (2, True, True)
    assert (
        json.loads(
            run("plan", folder_of("llama"), "--data", path, "--column", "text", "--json")[1]
        )["seq_len"]
        == 14
    )
    assert rows_of(llama, Data(path, "text")) == rows_of(llama, ["A long review"])
    assert rows_of(llama, Data(path, "Source, text")) == rows_of(llama, [("imdb", "A long review")])
    assert rows_of(llama, [{"text": "ab cd", "source": "ab", "target": "cd"}]) == rows_of(
        llama, [("ab", "cd")]
    )
    for data in ({"body": TEXTS}, [{"body": text, "text": "other"} for text in TEXTS]):
        assert rows_of(llama, Data(data, "body")) == rows_of(llama, TEXTS)
    assert rows_of(llama, Data([{"dialog": USER}], "dialog")) == rows_of(llama, [USER])
    assert jaxoff.evaluate(llama, [{"ids": TOKENS[0]}], column="ids") == jaxoff.evaluate(
        llama, TOKENS[:1]
    )
    for data, column in (
        (TEXTS, "text"),
        ([{"text": "ab"}], "body"),
        (path, "body"),
        (TOKENS, "a"),
        (path, "a,b,c"),
    ):
        with pytest.raises(JaxoffError, match="column"):
            rows_of(llama, Data(data, column))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": chat(judge="Hi")}, "chat template refuses: no such role"),
        ({"messages": chat(user=[{"type": "image_url", "image_url": {}}])}, "type 'image_url'"),
        ({"messages": chat(user="<image>"), "images": ["a.png"]}, "a place for its image"),
        ({"prompt": "a", "solution": "b"}, "--column"),
        ({"input_ids": [5, 6], "labels": [[5], [6, 7]]}, "differ in length"),
        ({"messages": chat(user=5)}, "int as a message's content"),
        ({"messages": USER, "tools": "[{"}, "where a list was expected"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "history"),
        ({"input_ids": [5, 6], "completion_mask": ["0", "1"]}, "other values than numbers"),
        ({"input_ids": [5, 6], "attention_mask": [None, 1]}, "other values than numbers"),
        ({"input_ids": [5, 999]}, "token id 999"),
        ({"input_ids": [5, 6], "labels": [5]}, "2 input_ids and 1 labels"),
        ({"question": "a", "answer": "b"}, "--column"),
    ],
)
def test_errors_give_the_line(tmp_path, model, row, message):
    (path := tmp_path / "rows.jsonl").write_text(f'{{"text": "fine"}}\n\n{json.dumps(row)}\n')
    with pytest.raises(JaxoffError, match=message) as refusal:
        rows_of(model, path)
    assert "rows.jsonl, line 3," in str(refusal.value)


@pytest.mark.filterwarnings("error::jaxoff.JaxoffWarning")  # which spares the job
def test_too_little_data_names_one_count(llama):
    with pytest.raises(jaxoff.JaxoffWarning, match="191 tokens.*at least 192 tokens"):
        jaxoff.quantize(
            llama,
            jaxoff.Config(
                method="solve", bits=3, symmetric=False, data=[*TOKENS[:7], TOKENS[7, :23]]
            ),
        )
