"""Three tokenizers must agree: the source's, llama.cpp's on our file, and the one that we read from
that file.
"""

import json
import warnings

import pytest
import transformers
from tokenizers import AddedToken, normalizers, pre_tokenizers

import jaxoff
from jaxoff.formats.gguf.header import open_file
from jaxoff.formats.gguf.splitting import SPLITTINGS
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.test_gguf import (
    LICENCE,
    MIXED,
    VOCABULARY,
    needs_llama_cpp,
    splitting_tokenizer,
    trained_tokenizer,
)
from tests.formats.test_gguf_reading import rewrite
from tests.tiny import case, edit_json, tiny_model

pytestmark = [pytest.mark.slow, needs_llama_cpp]
HARD = f"{MIXED} HELLO 3.14159\t\ttabs  {LICENCE.read_text()[:1500]}"
LOSS = "other tokens than transformers"
INSTRUCTIONS = (
    "{{ bos_token }}{% for turn in messages %}"
    "{% if turn.role == 'user' %}[INST] {{ turn.content }}[/INST]"
    "{% else %} {{ turn.content }}</s>{% endif %}{% endfor %}"
)


def written(tokenizer, folder, family="llama", vocab_size=VOCABULARY):
    """The file, with none of its export's others beside it."""
    params = from_torch(tiny_model(family, vocab_size=vocab_size), tokenizer)
    return (jaxoff.export(params, folder, "gguf") / "model.gguf").rename(folder / "alone.gguf")


def agreed_header(tokenizer, folder, family="llama", vocab_size=VOCABULARY, text=HARD):
    file = written(tokenizer, folder, family, vocab_size)
    expected = tokenizer.encode(text)
    assert jaxoff.load(file).tokenizer.encode(text) == expected
    if family == "t5":
        expected.pop()  # That program adds no EOS.
    assert llama_cpp.tokens(file, text) == expected
    return open_file(file).entries


def llama_tokenizer(scheme):
    """SentencePiece as transformers has it for Llama 2 and Mistral."""
    tokenizer = trained_tokenizer("sentencepiece")
    tokenizer.backend_tokenizer.normalizer = None
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme=scheme, split=False
    )
    return tokenizer


def with_added(tokenizer, content, **options):
    tokenizer.add_tokens([AddedToken(content, **{"normalized": False} | options)])
    return tokenizer


@pytest.mark.parametrize(
    "splitting",
    [each for each in SPLITTINGS if each.names != ("glm4",)],  # It is written as "llama-bpe".
    ids=lambda splitting: splitting.names[0],
)
def test_each_splitting_is_the_one_that_llama_cpp_knows_by_its_name(tmp_path, splitting):
    name = splitting.names[0]
    text = HARD
    if splitting.approximation:
        text = HARD.replace(" ПриВет ज्वार", "")
    header = agreed_header(splitting_tokenizer(name), tmp_path, text=text)
    assert header["tokenizer.ggml.pre"] == name
    file = tmp_path / "alone.gguf"
    assert jaxoff.load(file).tokenizer.encode(HARD) == llama_cpp.tokens(file, HARD)


@pytest.fixture(scope="module")
def unmergeable(tmp_path_factory):
    """A file with a word that no merges make, and with no say on whether a BOS is added."""
    folder = tmp_path_factory.mktemp("unmergeable")
    file = written(splitting_tokenizer("gpt-2"), folder)
    entries = open_file(file).entries
    changes = {
        "tokenizer.ggml.tokens": [*entries["tokenizer.ggml.tokens"][:-1], "Ġtide"],
        "tokenizer.ggml.token_type": [*entries["tokenizer.ggml.token_type"][:-1].tolist(), 1],
        "tokenizer.ggml.add_bos_token": None,
    }
    return rewrite(file, folder / "word.gguf", changes)


# Later builds of llama.cpp than 9222 take these names as it takes those headers.
CORRECTED = {
    "pixtral": {"tokenizer.ggml.pre": "tekken"},
    "glm4": {"tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.add_bos_token": False},
}


@pytest.mark.parametrize(
    "name", [case(name, in_ci=name in CORRECTED) for each in SPLITTINGS for name in each.names]
)
def test_each_name_in_the_files_of_others_gives_llama_cpps_tokens(unmergeable, tmp_path, name):
    named = rewrite(unmergeable, tmp_path / "named.gguf", {"tokenizer.ggml.pre": name})
    run = rewrite(named, tmp_path / "run.gguf", CORRECTED.get(name))
    text = f"{HARD} tide"
    assert jaxoff.load(named).tokenizer.encode(text) == llama_cpp.tokens(run, text)


def test_qwen3_5s_splitting_is_known(tmp_path):
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.pre_tokenizer = (
        transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer
    )
    assert agreed_header(tokenizer, tmp_path)["tokenizer.ggml.pre"] == "qwen35"


def test_sentencepiece_as_llama_and_gemma_have_it(tmp_path):
    tokenizer = trained_tokenizer("sentencepiece")
    assert agreed_header(tokenizer, tmp_path / "llama")["tokenizer.ggml.add_space_prefix"]
    gemma = splitting_tokenizer("sentencepiece")
    assert not agreed_header(gemma, tmp_path / "gemma")["tokenizer.ggml.add_space_prefix"]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_a_sentencepiece_chat_has_no_space_added_after_its_special_tokens(tmp_path, scheme):
    tokenizer = llama_tokenizer(scheme)
    tokenizer.add_tokens([AddedToken(each, normalized=False) for each in ("[INST]", "[/INST]")])
    tokenizer.chat_template = INSTRUCTIONS
    chat = "[INST] the Work[/INST] the License</s>[INST] shall[/INST]"
    with pytest.warns(jaxoff.JaxoffWarning, match=f"{LOSS} for the first word of a text"):
        agreed_header(tokenizer, tmp_path, text=chat)


def test_a_tokenizers_class_overrules_its_file(tmp_path):
    """The file puts a space after each special token, and the class only before a text."""
    source = tmp_path / "source"
    tiny_model("llama", vocab_size=VOCABULARY).save_pretrained(source)
    tokenizer = trained_tokenizer("sentencepiece")
    tokenizer.chat_template = INSTRUCTIONS
    tokenizer.save_pretrained(source)
    edit_json(source / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", legacy=False)
    file = jaxoff.export(jaxoff.load(source), tmp_path / "out", "gguf") / "model.gguf"
    text = "</s>the Work"
    expected = transformers.AutoTokenizer.from_pretrained(source).encode(text)
    assert llama_cpp.tokens(file, text) == expected


def with_nfc():
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def byte_level_with(**options):
    return with_added(trained_tokenizer("gpt-2"), "<x>", **options)


@pytest.mark.parametrize(
    ("make", "text", "subject"),
    [
        (lambda: llama_tokenizer("first"), " the", "a space at the start of a text"),
        (lambda: llama_tokenizer("first"), "</s>the", "a word right after an added token"),
        (lambda: llama_tokenizer("always"), "</s> the", "a space after an added token"),
        (lambda: byte_level_with(lstrip=True), "the <x>", "a space before an added token"),
        (lambda: byte_level_with(rstrip=True), "<x> the", "a space after an added token"),
        (lambda: byte_level_with(single_word=True), "the<x>", "an added token right after a word"),
        (with_nfc, "cafe\u0301", "accents that are typed apart"),
        (lambda: splitting_tokenizer("tekken"), "a ज्वार", "some scripts other than Latin"),
    ],
)
def test_what_gguf_cannot_say_is_named_before_the_work_and_on_the_card(
    tmp_path, make, text, subject
):
    tokenizer = make()
    params = from_torch(tiny_model("llama", vocab_size=VOCABULARY), tokenizer)
    with pytest.warns(jaxoff.JaxoffWarning, match=f"{LOSS}.*{subject}"):
        jaxoff.plan(params, jaxoff.Config(format="gguf"))
    file = jaxoff.export(params, tmp_path, "gguf") / "model.gguf"
    assert subject in (tmp_path / "README.md").read_text()
    assert llama_cpp.tokens(file, text) != tokenizer.encode(text)


@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
def test_a_tokenizer_that_gguf_holds_whole_gets_no_warning(tmp_path, kind):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", f".*{LOSS}")
        agreed_header(with_added(trained_tokenizer(kind), "<x>"), tmp_path, text=f" {HARD}<x> a")


@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens_keep_spellings_of_their_own(tmp_path, kind, normalized):
    tokenizer = splitting_tokenizer(kind)
    for content in ("x▁y", "x y", "[PAD511]", "z\0a", "z\0b"):
        with_added(tokenizer, content, normalized=normalized)
    text = "the x y[PAD511]"
    if kind == "sentencepiece" and normalized:
        # To transformers the first two are now one spelling, and it may give either id.
        file = written(tokenizer, tmp_path)
        start, *_, token, _ = llama_cpp.tokens(file, text)
        assert start == tokenizer.bos_token_id
        assert token in tokenizer.convert_tokens_to_ids(["x▁y", "x y"])
    else:
        agreed_header(tokenizer, tmp_path, text=f"{text}x▁y")


def test_a_token_without_a_row_is_left_out_unless_prompts_use_it(tmp_path):
    tokenizer = trained_tokenizer("gpt-2")
    size = len(tokenizer)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    header = agreed_header(tokenizer, tmp_path / "padded", vocab_size=size)
    assert len(header["tokenizer.ggml.tokens"]) == size
    assert header["tokenizer.ggml.padding_token_id"] < size
    tokenizer.chat_template = "{% for turn in messages %}[PAD]{{ turn.content }}{% endfor %}"
    with pytest.raises(jaxoff.JaxoffError, match=f"uses '.PAD.', whose id is {size}"):
        written(tokenizer, tmp_path / "chat", vocab_size=size)
    with pytest.raises(jaxoff.JaxoffError, match="Give the model its own tokenizer"):
        written(tokenizer, tmp_path / "other", vocab_size=size - 1)


@pytest.mark.parametrize(
    "spellings",
    [
        ["<|end|>", "<|user|>"],
        ["<|end|>", "<|return|>", "<|call|>"],
        ["<|end|>", "<|flush|>", "<|calls|>"],
        ["<turn|>", "<|tool_response>", "<eos>"],
        [
            *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<end_of_turn>", "<end_of_utterance>"),
            *("<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
            *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
        ],
    ],
    ids=["phi", "gpt-oss", "solar", "gemma4", "others"],
)
def test_a_file_is_read_to_stop_where_llama_cpp_does(unmergeable, tmp_path, spellings):
    """The header lists none of them, and has them as ordinary tokens."""
    entries = open_file(unmergeable).entries
    tokens = entries["tokenizer.ggml.tokens"]
    types = entries["tokenizer.ggml.token_type"].tolist()
    tokens[480 : 480 + len(spellings)] = spellings
    types[480 : 480 + len(spellings)] = [1] * len(spellings)
    changes = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.eos_token_id": 0,
    }
    file = rewrite(unmergeable, tmp_path / "stops.gguf", changes)
    params = jaxoff.load(file)
    assert set(params.assets.generation_setting("eos_token_id")) == llama_cpp.stop_tokens(file)
    text = " ".join(spellings)
    assert params.tokenizer.encode(text) == llama_cpp.tokens(file, text)


def test_a_gemma4_vocabulary_of_llama_cpps_converter_always_starts_with_a_bos(tmp_path):
    tokenizer = splitting_tokenizer("sentencepiece")
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    changes = {
        "tokenizer.ggml.model": "gemma4",
        "tokenizer.ggml.merges": list(map(" ".join, merges)),
        "tokenizer.ggml.add_bos_token": False,
    }
    file = rewrite(written(tokenizer, tmp_path), tmp_path / "theirs.gguf", changes)
    assert jaxoff.load(file).tokenizer.encode(HARD) == llama_cpp.tokens(file, HARD)


def test_the_name_says_phi3_only_where_tokens_drop_the_spaces_after_them(tmp_path):
    """With another tokenizer, such as Phi-4's, llama.cpp would abort."""
    assert (
        agreed_header(trained_tokenizer("gpt-2"), tmp_path / "4", "phi3")["general.name"] == "phi 3"
    )
    tokenizer = trained_tokenizer("sentencepiece")
    tokenizer.add_tokens(
        [
            AddedToken("<|endoftext|>", normalized=False),
            AddedToken("<|end|>", rstrip=True, normalized=False),
        ],
        True,
    )
    assert (
        "Phi-3"
        in agreed_header(tokenizer, tmp_path / "3", text="the<|end|>\n Work")["general.name"]
    )


def test_t5s_unigram(tmp_path):
    assert agreed_header(trained_tokenizer("unigram"), tmp_path, "t5")[
        "tokenizer.ggml.add_eos_token"
    ]


def test_a_tokenizer_that_changes_its_text_is_refused(tmp_path):
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    with pytest.raises(jaxoff.JaxoffError, match="splits text by .*Lowercase"):
        agreed_header(tokenizer, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.download
@pytest.mark.parametrize(
    ("model", "family"),
    [
        ("openai-community/gpt2", "llama"),
        ("HuggingFaceTB/SmolLM2-135M", "llama"),
        ("google-t5/t5-small", "t5"),
    ],
)
def test_published_tokenizers(tmp_path, model, family):
    agreed_header(
        tokenizer := transformers.AutoTokenizer.from_pretrained(model),
        tmp_path,
        family,
        len(tokenizer),
    )
