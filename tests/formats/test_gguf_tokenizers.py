"""Three tokenizers must agree: the source's, llama.cpp's on our file, and the one that we read from
that file.
"""

import pytest
import transformers
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

import jaxoff
from jaxoff.formats.gguf.header import open_file
from jaxoff.formats.gguf.splitting import DIGITS, SPLITTINGS, WORDS
from jaxoff_torch import from_torch
from tests.formats import llama_cpp
from tests.formats.test_gguf import LICENCE, TEXT, VOCABULARY, needs_llama_cpp, trained_tokenizer
from tests.tiny import tiny_model

pytestmark = [pytest.mark.slow, needs_llama_cpp]
HARD = f"{TEXT} HELLO World'S camelCase 3.14159 a/b\t\ttabs \r\n 日本語の文 😀 $x=1;</s> then  "
HARD += LICENCE.read_text()[:1500]


def agreed_header(tokenizer, folder, family="llama", vocab_size=VOCABULARY, text=HARD):
    params = from_torch(tiny_model(family, vocab_size=vocab_size), tokenizer)
    file = (jaxoff.export(params, folder, "gguf") / "model.gguf").rename(folder / "alone.gguf")
    expected, again = tokenizer.encode(text), jaxoff.load(file).tokenizer
    # That program adds no EOS.
    assert llama_cpp.tokens(file, text) == (expected[:-1] if family == "t5" else expected)
    assert again.encode(text) == expected
    return open_file(file).entries


def step_of(step):
    if step == WORDS:
        return pre_tokenizers.ByteLevel(add_prefix_space=False)
    return (
        pre_tokenizers.Digits(True)
        if step == DIGITS
        else pre_tokenizers.Split(Regex(step), "isolated")
    )


@pytest.mark.parametrize("splitting", SPLITTINGS, ids=lambda splitting: splitting.names[0])
def test_each_splitting_is_the_one_that_llama_cpp_knows_by_its_name(tmp_path, splitting):
    """The merges are trained on unsplit text, so that any cut in the wrong place shows."""
    tokenizer = trained_tokenizer("gpt-2")
    plain_bytes = tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        False, use_regex=False
    )
    tokenizer = tokenizer.train_new_from_iterator([HARD[:130]], VOCABULARY, show_progress=False)
    steps = [*map(step_of, splitting.steps), *([] if WORDS in splitting.steps else [plain_bytes])]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.backend_tokenizer.model.ignore_merges = splitting.ignores_merges
    assert agreed_header(tokenizer, tmp_path)["tokenizer.ggml.pre"] == splitting.names[0]


def test_qwen3_5s_splitting_is_known(tmp_path):
    tokenizer = trained_tokenizer("gpt-2")
    tokenizer.backend_tokenizer.pre_tokenizer = (
        transformers.Qwen3_5Tokenizer().backend_tokenizer.pre_tokenizer
    )
    assert agreed_header(tokenizer, tmp_path)["tokenizer.ggml.pre"] == "qwen35"


def test_sentencepiece_as_llama_and_gemma_have_it(tmp_path):
    tokenizer = trained_tokenizer("sentencepiece")
    assert agreed_header(tokenizer, tmp_path / "llama")["tokenizer.ggml.add_space_prefix"]
    gemma, backend = transformers.GemmaTokenizer().backend_tokenizer, tokenizer.backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = gemma.normalizer, gemma.pre_tokenizer
    assert not agreed_header(tokenizer, tmp_path / "gemma")["tokenizer.ggml.add_space_prefix"]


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
