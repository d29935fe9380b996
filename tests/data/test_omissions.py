"""Whatever part of a row does not reach the model is named and counted, in every job."""

import re
import warnings

import pandas
import pytest

from jaxoff import JaxoffWarning
from jaxoff.data.sources import Data
from tests.data.chat_models import ours, shapes_with, tokenizer_with
from tests.data.samples import rows_of
from tests.data.test_training import ONE, SYSTEM, THINKING, WITH_TOOLS, chat

pytestmark = pytest.mark.filterwarnings("ignore:The samples are much alike")


@pytest.fixture(scope="module")
def phi():
    """Its template writes the turns of three roles, and nothing else."""
    return shapes_with(tokenizer_with("phi3"))


def calibrated(params, data):
    return rows_of(params, data, seq_len=512)


def answers(params, data):
    return ours(params, data, answers_only=True)


@pytest.mark.filterwarnings("error:Not all of the data")
@pytest.mark.parametrize("read", [calibrated, ours, answers])
def test_other_spellings_of_a_role_give_the_same_tokens(phi, read):
    for roles in (("User", "ASSISTANT"), ("human", "gpt"), (" user", "model")):
        respelt = [turn | {"role": role} for turn, role in zip(ONE, roles, strict=True)]
        assert read(phi, [respelt]) == read(phi, [ONE])
    shared = [{"from": "Human", "value": "a"}, {"from": "GPT", "value": "b"}]
    assert read(phi, [{"conversations": shared}]) == read(phi, [chat(user="a", assistant="b")])


def test_a_template_with_roles_of_its_own_gets_them(llama):
    llama.tokenizer.chat_template = (
        "{% for m in messages if m.role == 'User' %}{{ m.content }}{% endfor %}"
    )
    assert rows_of(llama, [chat(User="abc")]) == [llama.tokenizer("abc").input_ids[1:]]


@pytest.mark.parametrize("read", [calibrated, ours, answers])
@pytest.mark.parametrize(
    ("row", "told"),
    [
        ({"messages": chat(critic="a") + ONE}, "the text of a turn with the role 'critic'"),
        ({"messages": [ONE[0], ONE[1] | {"thinking": "a"}]}, "the field 'thinking' of a turn"),
        ({"messages": [ONE[0], ONE[1] | {"train": False}]}, "the field 'train' of a turn"),
        (WITH_TOOLS, "a tool call"),
        (WITH_TOOLS, "the list of tools"),
        (WITH_TOOLS, "the text of a turn with the role 'tool'"),
        ({"messages": ONE, "documents": [{"title": "a", "text": "bc"}]}, "the documents"),
        ({"messages": ONE, "chat_template_kwargs": {"brief": True}}, "'brief' of chat_template"),
        ({"messages": ONE, "id": 3, "reasoning": "a"}, "Not read: 'reasoning'."),
        ({"messages": SYSTEM + ONE, "system": "Be kind."}, "Not read: 'system'."),
        ({"prompt": "Something else", "chosen": ONE}, "Not read: 'prompt'."),
        ({"prompt": "a", "completion": ""}, "The row is skipped"),
        ({"instruction": "a", "output": None}, "The row is skipped"),
        (("a", " "), "The row is skipped"),
    ],
)
def test_what_is_left_out_is_counted(phi, read, row, told):
    expected = rf"- 2 rows \(such as Item [23] of the data\): .*{re.escape(told)}"
    with pytest.warns(JaxoffWarning, match=expected):
        read(phi, [{"messages": ONE}, row, row])


@pytest.mark.parametrize("read", [calibrated, ours])
def test_dropped_thoughts_are_counted(read):
    with pytest.warns(JaxoffWarning, match="1 row .*an answer's thoughts"):
        read(shapes_with(tokenizer_with("qwen3")), [THINKING, THINKING[:2]])


def test_unread_columns_are_named_in_every_kind_of_table(tmp_path, phi):
    frame = pandas.DataFrame({"text": ["2 + 2?", "3 + 3?"], "answer": [4, 6]})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.json")
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (frame, frame.to_dict("list"), *tmp_path.iterdir()):
        with pytest.warns(JaxoffWarning, match="2 rows .*Not read: 'answer'. --column"):
            calibrated(phi, data)
        with warnings.catch_warnings(action="error", category=JaxoffWarning):
            calibrated(phi, Data(data, "text"))


def test_a_prompt_stays_before_a_completion_that_starts_with_a_question(phi):
    assert calibrated(phi, [{"prompt": SYSTEM, "completion": ONE}]) == calibrated(
        phi, [SYSTEM + ONE]
    )


def test_answers_under_another_role_are_not_passed_over_in_silence():
    with pytest.warns(JaxoffWarning, match="role 'bot' is not predicted"):
        answers(shapes_with(tokenizer_with("smollm2")), [ONE + chat(user="a", bot="b")])


def test_rows_with_nothing_to_predict_are_counted(phi):
    rows = [[ONE[0], ONE[1] | {"weight": 0}], ONE, {"input_ids": [5, 6], "labels": [-100, -100]}]
    with pytest.warns(JaxoffWarning, match="2 of the data's samples have no token to predict"):
        assert len(answers(phi, rows)) == 1


def test_a_row_beyond_what_is_tokenized_is_counted(phi, monkeypatch):
    monkeypatch.setattr("jaxoff.data.records.MOST_CHARACTERS", 200)
    with pytest.warns(JaxoffWarning, match="2 rows .*characters of a chat or a pair"):
        ours(phi, [("a", "word " * 50), chat(user="a", assistant="word " * 50)])
