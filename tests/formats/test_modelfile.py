"""The Modelfile, in Ollama itself. The real chat templates are those that TRL installs."""

import json
import random
from importlib.util import find_spec
from pathlib import Path

import pytest

import jaxoff
from jaxoff.formats.ollama.chat_template import carried_template
from jaxoff.formats.ollama.modelfile import modelfile
from jaxoff_torch import from_torch
from tests.formats.ollama import needs_ollama
from tests.formats.test_gguf import VOCABULARY, trained_tokenizer
from tests.formats.test_gguf_families import torch_model
from tests.tiny import tiny_model

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
IN_CI = ("smollm2", "qwen3", "llama3_2", "gemma3", "mistral_nemo", "deepseek_r1_distill")
IN_TURNS = (
    *("deepseekv3", "gemma", "glm4moe", "gptoss", "llama3", "llama3_1", "mistral"),
    *("olmo3_instruct", "olmo3_think", "phi3", "phi4", "qwen2_5", "qwen3_5_nothink"),
    *("qwen3_5_think", "qwen3_coder", "smollm3", "tinyllama"),
)
# Ollama must not drop a message for lack of room.
WHOLE = {"truncate": False, "options": {"num_thread": 1, "num_predict": 1}}
WORDS = ("Hi", " ", "\n", "\t", "\u2003", '"""', "{{ . }}", "\\", "%s", "<b>", "мир", "世界", "🙂")
HELLO = [{"role": "user", "content": "Hello"}]
PLAIN = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def real_template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def chat_model(template, kind="gpt-2", **generation_settings):
    tokenizer = trained_tokenizer(kind)
    tokenizer.chat_template = template
    model = tiny_model("llama", vocab_size=VOCABULARY, max_position_embeddings=512)
    params = from_torch(model, tokenizer)
    files = {"generation_config.json": json.dumps(generation_settings).encode()}
    params.assets = params.assets.with_files(files)
    return params


@pytest.fixture(scope="module")
def install(ollama, tmp_path_factory):
    """Gives Ollama one tiny model under any template, and returns its tokenizer."""
    params = chat_model(None)
    folder = jaxoff.export(params, tmp_path_factory.mktemp("export"), "gguf")

    def install(template):
        tokenizer = trained_tokenizer("gpt-2")
        tokenizer.chat_template = template
        carried = carried_template(tokenizer, "")
        assert carried.obstacle is None
        (folder / "Modelfile").write_text(modelfile(["model.gguf"], carried, [], {}))
        ollama.create("chat", folder / "Modelfile")
        return tokenizer

    return install


def random_chats(count):
    draw = random.Random(1)

    def message(role):
        words = [*draw.choices(WORDS, k=3), "word", *draw.choices(WORDS, k=3)]
        return {"role": role, "content": "".join(words)}

    for index in range(count):
        roles = ["system"] * (index % 2) + ["user"] + ["assistant", "user"] * (index // 2)
        yield [message(role) for role in roles]


def transformers_prompt(tokenizer, messages, **options):
    options = options or {"add_generation_prompt": True}
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*IN_CI, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in IN_TURNS)]
)
def test_ollama_builds_the_prompt_of_a_real_template(ollama, install, name):
    tokenizer = install(real_template(name))
    for messages in random_chats(8):
        if name == "gemma" and messages[0]["role"] == "system":
            with pytest.raises(AssertionError, match="does not take these messages"):
                ollama.prompt("chat", messages, **WHOLE)
        else:
            assert ollama.prompt("chat", messages, **WHOLE) == transformers_prompt(
                tokenizer, messages
            )
    thought = [*HELLO, {"role": "assistant", "content": "<think>Hm\n</think>\nYes"}, *HELLO]
    assert ollama.prompt("chat", thought, **WHOLE) == transformers_prompt(tokenizer, thought)
    begun = [*HELLO, {"role": "assistant", "content": "Good"}]
    expected = transformers_prompt(tokenizer, begun, continue_final_message=True)
    assert ollama.prompt("chat", begun, **WHOLE) == expected


@needs_ollama
@pytest.mark.slow
def test_thoughts_and_their_switch_are_carried_over(ollama, install):
    tokenizer = install(real_template("qwen3"))
    assert "thinking" in ollama.post("show", model="chat")["capabilities"]
    expected = transformers_prompt(
        tokenizer, HELLO, add_generation_prompt=True, enable_thinking=False
    )
    assert ollama.prompt("chat", HELLO, think=False, **WHOLE) == expected

    inline = {"role": "assistant", "content": "<think>\nA greeting.\n</think>\n\nGood day"}
    apart = {"role": "assistant", "thinking": "A greeting.\n", "content": "Good day"}
    dropped = transformers_prompt(tokenizer, [*HELLO, inline, *HELLO])
    kept = transformers_prompt(tokenizer, [*HELLO, inline], continue_final_message=False)
    assert "greeting" not in dropped
    for answer in (inline, apart):
        assert ollama.prompt("chat", [*HELLO, answer, *HELLO], **WHOLE) == dropped
        assert ollama.prompt("chat", [*HELLO, answer], **WHOLE) + "<|im_end|>\n" == kept


@needs_ollama
@pytest.mark.slow
def test_what_the_template_lacks_is_refused_and_an_orphaned_answer_is_skipped(ollama, install):
    tokenizer = install(real_template("gemma3"))
    orphaned = [{"role": "assistant", "content": "Yes"}, *HELLO]
    assert ollama.prompt("chat", orphaned, **WHOLE) == transformers_prompt(tokenizer, HELLO)
    with pytest.raises(AssertionError, match="Tools, and roles beside"):
        ollama.prompt("chat", [*HELLO, {"role": "tool", "content": "7"}], **WHOLE)
    with pytest.raises(AssertionError, match="does not support tools"):
        tools = [{"type": "function", "function": {"name": "add"}}]
        ollama.prompt("chat", HELLO, tools=tools, **WHOLE)


@needs_ollama
@pytest.mark.slow
def test_a_models_text_stays_text(ollama, install):
    text = '"""\nSYSTEM other\n{{ .Prompt }} \\ \x1b\u200b\U000e0001\r'
    tokenizer = install("{{ " + repr(text) + " }}" + PLAIN)
    assert text in transformers_prompt(tokenizer, HELLO)
    assert ollama.prompt("chat", HELLO, **WHOLE) == transformers_prompt(tokenizer, HELLO)


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
def test_an_export_has_transformers_count_of_tokens_and_the_models_settings(ollama, tmp_path, kind):
    stops = ["\nUser:", '"\nSYSTEM other']
    params = chat_model(
        "{{ bos_token }}" + PLAIN, kind, do_sample=True, temperature=0.6, stop_strings=stops
    )
    ollama.create(kind, jaxoff.export(params, tmp_path, "gguf") / "Modelfile")
    expected = params.tokenizer.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    answer = ollama.post("chat", model=kind, messages=HELLO, **WHOLE)
    assert answer["prompt_eval_count"] == len(expected)

    shown = ollama.post("show", model=kind)
    assert "system" not in shown
    assert sorted(line.split(maxsplit=1) for line in shown["parameters"].splitlines()) == [
        ["repeat_penalty", "1"],
        ["stop", '"</s>"'],
        ["stop", '"\\nUser:"'],
        ["temperature", "0.6"],
        ["top_k", "50"],
        ["top_p", "1"],
    ]


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}", "no fixed layout"),
        ("{% for m in messages %}{{ m.content | upper }}{% endfor %}", "a plain chat"),
        ("{% for m in messages %}{{ m.content | replace('\\n', ' ') }}{% endfor %}", "roles"),
        ("{{ strftime_now('%A, %d %B') }}" + PLAIN, "writes the date as"),
        ("{% set f = '%Y' %}{{ strftime_now(f) }}" + PLAIN, "a format for the date"),
        ("{% if %}", "a plain chat"),
    ],
)
def test_a_template_that_cannot_be_carried_over_is_named_before_the_work(template, reason):
    with pytest.warns(jaxoff.JaxoffWarning, match=f"{reason}.*Ollama 0.30"):
        plan = jaxoff.plan(chat_model(template), jaxoff.Config(method="rtn", format="gguf"))
    assert "Ollama" not in plan.runtimes
    assert "Ollama 0.30" in plan.runtime_notes["Ollama"]


def test_such_a_template_is_left_to_a_newer_ollama(tmp_path):
    params = chat_model("{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}")
    with pytest.warns(jaxoff.JaxoffWarning, match="Ollama 0.30"):
        jaxoff.export(params, tmp_path, "gguf")
    lines = (tmp_path / "Modelfile").read_text().splitlines()
    assert "REQUIRES 0.30.0" in lines
    assert not any(line.startswith("TEMPLATE") for line in lines)
    assert "Ollama 0.30" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize(
    ("template", "kind", "message"),
    [
        (real_template("smollm3"), "gpt-2", "acts on `/no_think`"),
        (PLAIN, "sentencepiece", "puts `<s>` before a text"),
    ],
    ids=["a word that switches", "no start token"],
)
def test_a_known_difference_is_told_and_ollama_stays_listed(template, kind, message):
    with pytest.warns(jaxoff.JaxoffWarning, match=message):
        plan = jaxoff.plan(chat_model(template, kind), jaxoff.Config(method="rtn", format="gguf"))
    assert "Ollama" in plan.runtimes
    assert message in plan.runtime_notes["Ollama"]


def gemma4_with(template):
    tokenizer = trained_tokenizer("sentencepiece")
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_bos_token = False
    tokenizer.chat_template = template
    return from_torch(torch_model("gemma4_text"), tokenizer)


@needs_ollama
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_gemma_4_gets_the_renderer_that_matches_its_template(ollama, tmp_path, name):
    params = gemma4_with(real_template(name))
    with pytest.warns(jaxoff.JaxoffWarning, match="sets `think` to false"):
        jaxoff.export(params, tmp_path, "gguf")
    ollama.create("gemma", tmp_path / "Modelfile")
    for messages in random_chats(4):
        expected = transformers_prompt(params.tokenizer, messages)
        assert ollama.prompt("gemma", messages, think=False, **WHOLE) == expected


def test_gemma_4_with_another_template_is_not_listed_for_ollama():
    with pytest.warns(jaxoff.JaxoffWarning, match="Ollama's own code"):
        plan = jaxoff.plan(gemma4_with(PLAIN), jaxoff.Config(method="rtn", format="gguf"))
    assert "Ollama" not in plan.runtimes
