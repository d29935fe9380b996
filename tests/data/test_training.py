"""A fine-tune learns what TRL would teach it from the same rows, or differs as the docs say."""

import warnings
from datetime import date

import pytest
import transformers

from jaxoff import JaxoffError, JaxoffWarning
from jaxoff.data import templates
from jaxoff.data.endings import Endings
from jaxoff.data.templates import ChatTemplate
from tests.data.chat_models import ours, shapes_with, spelt, theirs, tokenizer_with
from tests.tiny import case

pytestmark = pytest.mark.filterwarnings("ignore:The samples are much alike")


def chat(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


def long_chat(answers):
    """A question may quote an answer, and answers repeat."""
    pairs = (chat(user=f"Is it {at % 3}?", assistant=f"{at % 3}") for at in range(answers))
    return SYSTEM + [message for pair in pairs for message in pair]


SYSTEM = chat(system="Be brief.")
ONE = chat(user="What is it?", assistant="It is high tide.")
TWO = ONE + chat(user="And then?", assistant="Low tide.")
THINKING = chat(
    user="What is it?",
    assistant="<think>\nHm.\n</think>\n\nHigh.",
    user_="And then?",
    assistant_="<think>\nSo.\n</think>\n\nLow.",
)
CALL = {"type": "function", "id": "call00001", "function": {"name": "tide", "arguments": {"at": 5}}}
PARAMETERS = {"type": "object", "properties": {"at": {"type": "integer", "description": "An hour"}}}
TOOL = {"name": "tide", "description": "Gives the tide.", "parameters": PARAMETERS}
WITH_TOOLS = {
    "messages": [
        ONE[0],
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "call00001", "content": "high"},
        ONE[1],
    ],
    "tools": [{"type": "function", "function": TOOL}],
}
CHATS = [{"messages": each} for each in (ONE, TWO, SYSTEM + TWO, long_chat(12))]
COMPLETIONS = [
    {"prompt": ONE[:1], "completion": ONE[1:]},
    {"prompt": SYSTEM + TWO[:3], "completion": TWO[3:]},
    {"prompt": TWO[:1], "completion": TWO[1:]},
]


@pytest.fixture(autouse=True)
def _today(monkeypatch):
    monkeypatch.setattr(templates, "_SOME_DAY", date.today())


def assert_as_in_trl(tokenizer, rows, folder, answers_only=False, seq_len=None):
    expected = theirs(tokenizer, rows, folder, seq_len, assistant_only_loss=answers_only)
    actual = ours(shapes_with(tokenizer), rows, seq_len or "auto", answers_only=answers_only)
    assert spelt(tokenizer, actual) == spelt(tokenizer, expected)
    assert actual == expected


def trained(name, rows, **settings):
    tokenizer = tokenizer_with(name)
    return spelt(tokenizer, ours(shapes_with(tokenizer), rows, **settings))


@pytest.mark.filterwarnings("error:Not all of the data")
@pytest.mark.parametrize(
    ("name", "has_tools"),
    [
        case("qwen2_5", True, in_ci=True),
        case("llama3_1", True, in_ci=False),
        case("llama3_2", True, in_ci=False),
        case("gemma4", True, in_ci=False),
        case("mistral_medium_3_5", True, in_ci=False),
        case("qwen3_instruct_2507", True, in_ci=False),
        *(
            case(name, False, in_ci=False)
            for name in (
                "smollm2",
                "gemma3",
                "phi3_5",
                "phi4",
                "deepseekv3",
                "mistral",
            )
        ),
    ],
)
def test_chats_are_trained_as_in_trl(tmp_path, name, has_tools):
    tokenizer = tokenizer_with(name)
    for answers_only in (False, True):
        for rows in (CHATS, COMPLETIONS, *[[WITH_TOOLS]] * has_tools):
            assert_as_in_trl(tokenizer, rows, tmp_path, answers_only)


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "answers_only"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", True),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", False),
    ],
)
def test_real_tokenizers_give_trls_tokens(tmp_path, name, answers_only):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for rows in (CHATS, COMPLETIONS):
        assert_as_in_trl(tokenizer, rows, tmp_path, answers_only)


def test_texts_and_pairs_end_with_one_eos_as_in_trl(tmp_path):
    tokenizer = tokenizer_with("smollm2")
    texts = ["It is high tide.", "Low tide.<eos>", "It is low. " * 400]
    assert_as_in_trl(tokenizer, [{"text": text} for text in texts], tmp_path)
    pairs = [("It is", " high"), ("It is ", "high"), ("潮", "汐"), ("It is", " low<eos>")]
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in pairs]
    assert_as_in_trl(tokenizer, rows, tmp_path)


def test_a_text_in_several_windows_has_its_eos_at_its_end_alone(tmp_path):
    text = "It is high tide. " * 40
    windows = trained("smollm2", [text], seq_len=32)
    assert (len(windows) > 5, "".join(windows).count("<eos>")) == (True, 1)
    (tmp_path / "running.txt").write_text(text)
    assert "<eos>" not in "".join(trained("smollm2", tmp_path / "running.txt", seq_len=32))


def test_a_long_chat_stays_whole_or_its_cut_is_counted(tmp_path):
    tokenizer = tokenizer_with("smollm2")
    rows = [{"messages": long_chat(60)}, {"messages": ONE}]
    length = len(tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"])
    assert length > 1100
    assert_as_in_trl(tokenizer, rows, tmp_path)
    message = f"1 of 2 samples are longer than 1100 tokens, and lose {length - 1100} tokens"
    with pytest.warns(JaxoffWarning, match=message):
        cut = ours(shapes_with(tokenizer, positions=1100), rows)
    assert cut == theirs(tokenizer, rows, tmp_path, max_length=1100)


def test_each_answer_follows_the_prompt_that_the_model_would_get():
    """Qwen3's template drops the thoughts of earlier answers."""
    tokenizer = tokenizer_with("qwen3")
    expected = [
        tokenizer.apply_chat_template(THINKING[:turn], tokenize=False, add_generation_prompt=True)
        + f"«{THINKING[turn]['content']}<|im_end|>\n»"
        for turn in (1, 3)
    ]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Not all of the data")
        assert sorted(trained("qwen3", [THINKING], answers_only=True)) == sorted(expected)


def test_what_a_template_writes_only_into_a_prompt_or_never_is_kept():
    assert sorted(trained("mistral_nemo", [SYSTEM + TWO], answers_only=True)) == [
        "<bos>[INST]Be brief.\n\nWhat is it?[/INST]«It is high tide.<eos>»",
        "<bos>[INST]What is it?[/INST]It is high tide.<eos>[INST]Be brief.\n\nAnd then?[/INST]"
        "«Low tide.<eos>»",
    ]
    (text,) = trained("deepseek_r1_distill", [THINKING[:2]], answers_only=True)
    assert "<think>\n«Hm.\n</think>\n\nHigh.<" in text


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("smollm2", {"<|im_end|>"}),
        ("phi3", {"<|end|>"}),
        ("mistral_nemo", set()),
        ("llama3_1_v2", {"<|eot_id|>"}),
        ("qwen3", {"<|im_end|>"}),
        ("gemma4", {"<turn|>", "<|tool_response>"}),
        ("glm4moe", {"<|user|>", "<|observation|>"}),
        ("gptoss", {"<|return|>", "<|call|>"}),
    ],
)
def test_the_tokens_that_end_a_turn(name, stops):
    params = shapes_with(tokenizer_with(name))
    found = Endings(params, ChatTemplate(params.tokenizer)).stops
    assert set(params.tokenizer.convert_ids_to_tokens(list(found))) == {"<eos>", *stops}


def test_every_trained_answer_ends_with_a_stop_token():
    (text,) = trained("glm4moe", [TWO])
    assert text.endswith("Low tide.<|user|>»")
    with pytest.warns(JaxoffWarning, match="1 row .* no token that could stop the model"):
        texts = trained("gptoss", [TWO])
    assert sorted(text.partition("«")[2] for text in texts) == [
        f"<|channel|>final<|message|>{TWO[turn]['content']}<|return|>»" for turn in (1, 3)
    ]


def test_a_turn_of_weight_0_is_read_but_not_predicted():
    weighted = [TWO[0], TWO[1] | {"weight": 0}, TWO[2], TWO[3] | {"weight": 1}]
    first = "It is high tide.<|im_end|>\n"
    (whole,) = trained("smollm2", [TWO])
    assert trained("smollm2", [weighted]) == [whole.replace(first, f"»{first}«")]
    (answers,) = trained("smollm2", [TWO], answers_only=True)
    expected = answers.replace(f"«{first}»", first)
    assert trained("smollm2", [weighted], answers_only=True) == [expected]
    with pytest.warns(JaxoffWarning, match="weight 0 cannot be left out alone"):
        (text,) = trained("qwen3", [weighted])
    assert text.partition("«")[2] == "<think>\n\n</think>\n\nLow tide.<|im_end|>\n»"
    with pytest.raises(JaxoffError, match="weight 0.5; expected 0"):
        trained("smollm2", [[ONE[0], ONE[1] | {"weight": 0.5}]])


def test_answers_only_says_where_it_finds_no_turns():
    with pytest.warns(JaxoffWarning, match="1 of 3 samples are plain text"):
        trained("smollm2", [ONE, ("It is", " low"), "It is high tide."], answers_only=True)


def test_a_greeting_is_an_answer_too():
    (text,) = trained("smollm2", [chat(assistant="Hello.") + ONE], answers_only=True)
    assert "assistant\n«Hello.<|im_end|>\n»" in text


@pytest.mark.filterwarnings("ignore:Not all of the data")
@pytest.mark.parametrize(("name", "answers"), [("smollm2", 60), case("qwen3", 100, in_ci=False)])
def test_the_work_on_a_chat_is_in_proportion_to_its_turns(monkeypatch, name, answers):
    params = shapes_with(tokenizer_with(name))
    rendered = []
    render = params.tokenizer.apply_chat_template

    def counting(self, messages, **options):
        rendered.append(len(messages))
        return render(messages, **options)

    monkeypatch.setattr(type(params.tokenizer), "apply_chat_template", counting)
    counts = []
    for count in (answers, 3 * answers):
        rendered.clear()
        texts = spelt(params.tokenizer, ours(params, [long_chat(count)], answers_only=True))
        assert "".join(texts).count("«") == count
        counts.append(sum(rendered))
    assert counts[1] < 3.5 * counts[0]
